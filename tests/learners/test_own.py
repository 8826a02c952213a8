import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fedfrag
from fedfrag import FedfragError
from fedfrag.learners import families, registry

EXAMPLE = Path(__file__).parents[2] / "clients" / "my_learner.py"


@pytest.fixture(autouse=True)
def _knowing_no_learner():
    families.learner_named.cache_clear()
    shutil.copy(EXAMPLE, "mine.py")


def test_the_example_works_in_a_simulation_and_then_needs_no_torch(small, command, class_folders):
    options = "--dataset", small, "--clients", 4, "--window", 24, "--split", "classes:6", "--epochs", 4, "--out", "own"
    result = json.loads(command("simulate", "--learner", "mine.py:TinyNet,cnn", *options, "--json").stdout)
    assert result["worst_member"] > 0.35 and fedfrag.members("own")[0].learner.startswith("own:TinyNet-")
    program = (
        "import sys, fedfrag; sys.modules['torch'] = None; fedfrag.export('own', 'own.onnx');"
        "print(fedfrag.load('own').predict(sys.argv[1])[0].label)"
    )
    Path("mine.py").unlink()
    ran = subprocess.run([sys.executable, "-c", program, class_folders / "trouser"], capture_output=True, text=True)
    assert ran.stdout == "Trouser\n"


def test_a_site_runs_only_the_code_that_its_operator_named(found, command, monkeypatch, tmp_path):
    federation = found(learner="mine.py:TinyNet", window="24")
    site = "join", federation.invite("north"), "--dataset", federation.images(range(100)), "--offline", "a.member", "-y"
    assert "mine" not in site[1].read_text()
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("FEDFRAG_STATE", str(tmp_path / "north"))
        assert "is not known on this machine" in command(*site).stderr
        Path("theirs.py").write_bytes(b"# Saved on Windows.\r\n" + EXAMPLE.read_bytes().replace(b"\n", b"\r\n"))
        assert "theirs.py:TinyNet" in command("learners", "theirs.py:TinyNet").stdout
        assert command(*site).returncode == 0
    assert fedfrag.add(federation.folder, "a.member").outcomes == {"members": "stored"}


def test_a_study_file_names_no_code_and_an_edit_makes_another_learner():
    Path("study.toml").write_text('learners = ["mine.py:TinyNet"]')
    with pytest.raises(FedfragError, match="can't name code"):
        fedfrag.simulate(study="study.toml")
    name = registry.register("mine.py:TinyNet")
    Path("mine.py").write_text(EXAMPLE.read_text().replace("nn.ReLU", "nn.Sigmoid"))
    with pytest.raises(FedfragError, match="has been edited"):
        registry.factory(name)
    assert registry.register("mine.py:TinyNet") != name
    with pytest.raises(FedfragError, match="is not a learner's name"):
        registry.factory("own:../../kit")


def test_an_entry_point_needs_no_registering(monkeypatch, tmp_path):
    (info := tmp_path / "nets-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: nets\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[fedfrag.learners]\ntiny = mine:TinyNet\n")
    monkeypatch.syspath_prepend(tmp_path)
    name = registry.resolved("tiny", may_import=False)
    monkeypatch.setenv("FEDFRAG_STATE", str(tmp_path / "elsewhere"))
    assert registry.factory(name).__name__ == "TinyNet" and fedfrag.list_learners()["tiny"] == "mine:TinyNet"
    del sys.modules["mine"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def Net():\n    pass", "called with channels, height, width and classes"),
        ("def Net(*sizes):\n    return 3", "no torch.nn.Module"),
        ("import torch\ndef Net(*sizes):\n    return torch.nn.Linear(5, 5)", "fails on 23x23 pixels"),
    ],
)
def test_a_wrong_module_is_named_before_training(small, body, message):
    Path("wrong.py").write_text(body)
    with pytest.raises(FedfragError, match=message):
        fedfrag.simulate(small, learner="wrong.py:Net")
