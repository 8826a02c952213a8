"""Sets up compose.yaml: a study, and for each site a kit and a third of the sample's training images."""

import sys
from importlib.resources import files
from pathlib import Path

import numpy as np

import fedfrag

SITES = ["north", "south", "east"]

if not Path("study/study.toml").exists():
    fedfrag.init("study", like="sample", sites=len(SITES), allow=["stack", "fedavg"])
with (files("fedfrag") / "data/sample/fashion-mnist.npz").open("rb") as file, np.load(file) as sample:
    for number, name in enumerate(SITES):
        if not Path(name, "site.kit").exists():
            own = slice(number, None, len(SITES))
            np.savez(Path(name, "images.npz"), x=sample["x_train"][own], y=sample["y_train"][own])
            fedfrag.invite("study", name, address=sys.argv[1], out=Path(name, "site.kit"))
