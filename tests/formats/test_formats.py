"""A study folder in each stored format, with the answers that it gave. Add to these; never regenerate one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import fedfrag

HERE = Path(__file__).parent


@pytest.mark.parametrize("version", ["1", "2", "3"])
def test_a_stored_study_still_gives_its_answers(version, test):
    pool = fedfrag.load(shutil.copytree(HERE / version, "study"))
    for rule, expected in json.loads((HERE / f"{version}-answers.json").read_text()).items():
        found = [list(answer.probabilities.values()) for answer in pool.predict(test.pixels[:4], rule)]
        np.testing.assert_allclose(found, expected, atol=1e-3)


def test_an_upgraded_pool_has_its_history_and_can_be_changed(test):
    study = shutil.copytree(HERE / "1", "study")
    admitted = [event.version for event in fedfrag.audit(study) if event.action == "admit"]
    assert admitted == [own.version for own in fedfrag.versions(study)] != []
    assert [event.action for event in fedfrag.withdraw(study, 0).already_left] == ["stack"]
    assert fedfrag.load(study).predict(test.pixels[:1])[0].rule == "stacked"
