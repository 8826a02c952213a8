"""Loading the user's own code, named as `module:name` or `file.py:name`."""

import runpy
import sys
from collections.abc import Container
from importlib import import_module
from itertools import chain, count
from pathlib import Path
from typing import Any

from fedfrag.errors import FedfragError


def load_object(spec: str) -> Any:
    source, _, name = spec.rpartition(":")
    # A console script, unlike `python`, does not look in the working folder.
    sys.path.append(str(Path.cwd()))
    try:
        names = runpy.run_path(source) if source.endswith(".py") else vars(import_module(source))
    except Exception as error:
        raise FedfragError(
            f"{spec} could not be loaded ({type(error).__name__}: {error}). "
            "Write module:name or path/to/file.py:name, and check that the file runs."
        ) from error
    finally:
        sys.path.remove(str(Path.cwd()))
    if name not in names:
        raise FedfragError(f'{source} has nothing called "{name}". Check the name after the colon.')
    return names[name]


def unused_name(given: object, taken: Container[str]) -> str:
    """A name for the user's function or object. Two lambdas, or their own `soft`, must not hide another."""
    name = getattr(given, "__name__", type(given).__name__)
    numbered = (f"{name}-{number}" for number in count(2))
    return next(candidate for candidate in chain([name], numbered) if candidate not in taken)
