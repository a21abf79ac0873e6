"""Every use of Flower's private API. Check this module whenever the pinned version of flwr changes."""

import logging

from flwr.app import Message
from flwr.supercore.run import Run as Run
from flwr.supercore.task_identity import TaskIdentity


def initialise_flower_runtime() -> None:
    """Set the process-wide ids that Flower's runtime would set, and limit Flower's log to errors.

    A `Message` cannot be constructed without these ids.
    """
    TaskIdentity.run_id = TaskIdentity.task_id = TaskIdentity.node_id = 1
    logging.getLogger("flwr").setLevel(logging.ERROR)


def set_message_id(message: Message, message_id: str) -> None:
    """Set the id of `message`, which is read-only in Flower's public API."""
    message.metadata.__dict__["_message_id"] = message_id
