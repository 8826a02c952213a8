"""Flower messages as bytes. The only module that touches parts of Flower that are not public."""

from flwr.app import Message
from flwr.common import serde
from flwr.proto import message_pb2
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

RUN_ID = 1


def start_run() -> Run:
    """Flower makes no `Message` until its runtime has set these ids, and on our grids we are its runtime."""
    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, RUN_ID, 1
    return Run.create_empty(RUN_ID)


def stamp(message: Message, message_id: str) -> None:
    """Give a message the id that its reply will name."""
    vars(message.metadata)["_message_id"] = message_id


def encode(message: Message) -> bytes:
    encoded: bytes = serde.message_to_proto(message).SerializeToString()
    return encoded


def decode(encoded: bytes) -> Message:
    return serde.message_from_proto(message_pb2.Message.FromString(encoded))


__all__ = ["RUN_ID", "Run", "decode", "encode", "stamp", "start_run"]
