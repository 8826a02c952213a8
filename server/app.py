"""The ServerApp for `flwr run`."""

from fedfrag.deployment.flower_runtime import server_app as app

__all__ = ["app"]
