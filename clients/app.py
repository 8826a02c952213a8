"""The ClientApp for `flwr run`."""

from fedfrag.deployment.flower_runtime import client_app as app

__all__ = ["app"]
