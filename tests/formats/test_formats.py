"""A study folder in each stored format, with the answers that it gave. Add to these; never regenerate one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import fedfrag

HERE = Path(__file__).parent


@pytest.mark.parametrize("version", ["1"])
def test_a_stored_study_still_gives_its_answers(version, test):
    pool = fedfrag.load(shutil.copytree(HERE / version, "study"))
    for rule, expected in json.loads((HERE / f"{version}-answers.json").read_text()).items():
        found = [list(answer.probabilities.values()) for answer in pool.predict(test.pixels[:4], rule)]
        np.testing.assert_allclose(found, expected, atol=1e-3)
