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
    from fedfrag.deployment.coordinator.backups import backup, restore
    from fedfrag.deployment.coordinator.commands import add, request, revoke
    from fedfrag.deployment.coordinator.founding import init
    from fedfrag.deployment.coordinator.inviting import invite
    from fedfrag.deployment.coordinator.status import status
    from fedfrag.deployment.service.serving import serve
    from fedfrag.deployment.site.joining import join
    from fedfrag.deployment.site.remote import RemotePool, connect
    from fedfrag.errors import FedfragError
    from fedfrag.pool.prediction import Pool, load
    from fedfrag.simulation.compare import compare
    from fedfrag.simulation.simulate import simulate
    from fedfrag.study import Settings

__all__ = [
    "FedfragError",
    "Pool",
    "RemotePool",
    "Settings",
    "add",
    "backup",
    "compare",
    "connect",
    "init",
    "invite",
    "join",
    "load",
    "request",
    "restore",
    "revoke",
    "serve",
    "simulate",
    "status",
]

_HOMES = {
    "FedfragError": "errors",
    "Pool": "pool.prediction",
    "RemotePool": "deployment.site.remote",
    "Settings": "study",
    "add": "deployment.coordinator.commands",
    "backup": "deployment.coordinator.backups",
    "compare": "simulation.compare",
    "connect": "deployment.site.remote",
    "init": "deployment.coordinator.founding",
    "invite": "deployment.coordinator.inviting",
    "join": "deployment.site.joining",
    "load": "pool.prediction",
    "request": "deployment.coordinator.commands",
    "restore": "deployment.coordinator.backups",
    "revoke": "deployment.coordinator.commands",
    "serve": "deployment.service.serving",
    "simulate": "simulation.simulate",
    "status": "deployment.coordinator.status",
}


def __getattr__(name: str) -> object:
    # Loading on first use keeps `fedfrag --help` quick and `predict` free of Flower.
    if name not in _HOMES:
        raise AttributeError(f"module 'fedfrag' has no attribute {name!r}")
    return getattr(import_module(f"fedfrag.{_HOMES[name]}"), name)
