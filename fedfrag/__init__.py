"""Federated image classification in one upload.

>>> import fedfrag
>>> result = fedfrag.simulate(clients=20, split="dirichlet:0.1")
>>> pool = fedfrag.load(result.study)
>>> pool.predict("shoe.png")[0].label
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

# Flower and ONNX Runtime report to their makers unless these are set before they load.
os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from fedfrag.errors import FedfragError
    from fedfrag.pool.prediction import Pool, load
    from fedfrag.simulation.compare import compare
    from fedfrag.simulation.simulate import simulate
    from fedfrag.study import Settings

__all__ = ["FedfragError", "Pool", "Settings", "compare", "load", "simulate"]

_HOMES = {
    "FedfragError": "errors",
    "Pool": "pool.prediction",
    "Settings": "study",
    "compare": "simulation.compare",
    "load": "pool.prediction",
    "simulate": "simulation.simulate",
}


def __getattr__(name: str) -> object:
    # Loading on first use keeps `fedfrag --help` quick and `predict` free of Flower.
    if name not in _HOMES:
        raise AttributeError(f"module 'fedfrag' has no attribute {name!r}")
    return getattr(import_module(f"fedfrag.{_HOMES[name]}"), name)
