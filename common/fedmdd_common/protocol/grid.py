"""The base class of fedmdd's implementations of Flower's `Grid`."""

import itertools
import threading
import time
from abc import abstractmethod
from collections.abc import Iterable

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedmdd_common.protocol import flower

_PULL_TIMEOUT_SECONDS = 0.2


class NamedGrid(Grid):
    """A `Grid` that maps site names to node ids. Subclasses list the sites and transport the messages."""

    def __init__(self) -> None:
        flower.initialise_flower_runtime()
        self._run = flower.Run.create_empty(1)
        self._message_ids = itertools.count(1)
        self._replies: dict[str, Message] = {}
        self._pending_ids: set[str] = set()
        self._reply_condition = threading.Condition()

    @abstractmethod
    def get_available_sites(self) -> dict[str, int]:
        """Return the node id of each site that is ready for a message, by site name."""

    @abstractmethod
    def send_message(self, message: Message) -> None:
        """Send `message` to its destination node, and pass the reply to `receive_reply` when it arrives."""

    def receive_reply(self, message_id: str, reply: Message) -> None:
        """Store `reply` for `pull_messages`, or discard it if `message_id` is not from the last push."""
        with self._reply_condition:
            if message_id in self._pending_ids:
                self._replies[message_id] = reply
                self._reply_condition.notify_all()

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Send `messages` and return the ids assigned to them.

        Replies to earlier pushes are discarded, because a run has only one exchange in progress at a time.
        """
        batch = {str(next(self._message_ids)): message for message in messages}
        with self._reply_condition:
            self._pending_ids, self._replies = set(batch), {}
        for message_id, message in batch.items():
            flower.set_message_id(message, message_id)
            self.send_message(message)
        return list(batch)

    def pull_messages(  # type: ignore[override]  # without Flower's deprecated alias `message_ids`
        self, reply_to_message_ids: Iterable[str] | None = None
    ) -> list[Message]:
        """Remove and return the replies to `reply_to_message_ids`, or to the whole last push if None.

        It blocks for up to `_PULL_TIMEOUT_SECONDS` until the first reply arrives, so callers need not sleep.
        """
        with self._reply_condition:
            requested_ids = set(self._pending_ids if reply_to_message_ids is None else reply_to_message_ids)
            self._reply_condition.wait_for(
                lambda: not requested_ids.isdisjoint(self._replies), _PULL_TIMEOUT_SECONDS
            )
            return [self._replies.pop(message_id) for message_id in requested_ids & self._replies.keys()]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        """Send `messages`, and return the replies that arrive within `timeout` seconds (None: no limit)."""
        message_ids, start_time = self.push_messages(messages), time.monotonic()
        replies: list[Message] = []
        while len(replies) < len(message_ids) and (
            timeout is None or time.monotonic() - start_time < timeout
        ):
            replies += self.pull_messages(message_ids)
        return replies

    def get_node_ids(self) -> list[int]:
        """Return the node ids of the sites that are ready for a message."""
        return list(self.get_available_sites().values())

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        """Return a message with `content` for the node `dst_node_id`, without sending it."""
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def set_run(self, run: flower.Run) -> None:
        """Set the Flower run that this grid belongs to."""
        self._run = run

    @property
    def run(self) -> flower.Run:
        """The Flower run that this grid belongs to. It is an empty placeholder until `set_run`."""
        return self._run
