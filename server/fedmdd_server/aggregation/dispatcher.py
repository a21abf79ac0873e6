"""Request dispatch from a run to its sites, with waits that `fedmdd run stop` can interrupt."""

import time
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

from fedmdd_common.protocol.messages import MessageKind, Packet
from fedmdd_server.aggregation.recorder import RunRecorder
from fedmdd_server.store.runs import RunRecord
from fedmdd_server.transport.exchange import ClientFailure, Exchange

T = TypeVar("T")
ClientFailures = dict[str, ClientFailure]  # by site name
OFFLINE_FAILURE = ClientFailure("offline", "it is not connected.")
_MAX_BACKOFF_SECONDS = 10.0


class RunStoppedError(Exception):
    """The run was ended externally, such as by `fedmdd run stop`."""


class ClientDispatcher:
    """The sender of one run's requests, which also records each exchange in the store."""

    def __init__(self, run: RunRecord, exchange: Exchange) -> None:
        self.run = run
        self.recorder = RunRecorder(run)
        self.exchange = exchange
        self._deferred_tasks: list[Callable[[], None]] = []

    def query_clients(
        self,
        step: MessageKind,
        packet: Packet | Callable[[str], Packet],
        sites: Collection[str],
        timeout_seconds: float,
        parse_reply: Callable[[str, Packet], T],
    ) -> tuple[dict[str, T], ClientFailures]:
        """Send `packet` to `sites`, and return the parsed replies and the failures, both by site name.

        `packet` may be a function that builds the packet for a site name. `parse_reply(name, reply)` is
        called on each reply that arrives within `timeout_seconds`, and a ValueError from it marks the reply
        as malformed. Raises RunStoppedError if the run ends in the meantime.
        """
        node_ids, parsed_replies = self.exchange.get_online_sites(), {}
        failures = {name: OFFLINE_FAILURE for name in sites if name not in node_ids}
        packets = {
            name: packet(name) if callable(packet) else packet for name in sorted(sites) if name in node_ids
        }

        def handle_reply(name: str, reply: Packet) -> None:
            try:
                parsed_replies[name] = parse_reply(name, reply)
            except ValueError as error:
                cause = str(error) if type(error) is ValueError else "it does not follow the protocol"
                failures[name] = ClientFailure("malformed", f"its answer was discarded: {cause}.")

        def report_progress(pending_sites: list[str], elapsed_seconds: float) -> None:
            self.sleep_and_check_stop(0)
            self.recorder.set_slow_sites(pending_sites if elapsed_seconds > 1 else [])

        replies = self.exchange.query_sites(
            step, packets, node_ids, timeout_seconds, handle_reply, report_progress
        )
        failures |= replies.failures
        self.recorder.record_exchange(packets, replies, failures)
        return parsed_replies, failures

    def defer_task(self, task: Callable[[], None]) -> None:
        """Schedule `task` to run while the sites process their next request, or before the next sleep."""
        self._deferred_tasks.append(task)

    def run_deferred_tasks(self) -> None:
        """Run all deferred tasks in order, in one store transaction."""
        if self._deferred_tasks:
            with self.run.store.open_transaction():
                while self._deferred_tasks:
                    self._deferred_tasks.pop(0)()

    def sleep_and_check_stop(self, seconds: float) -> None:
        """Run the deferred tasks and sleep for `seconds`. Raises RunStoppedError if the run has ended."""
        self.run_deferred_tasks()
        if seconds:
            time.sleep(seconds)
        if self.run.has_ended():
            raise RunStoppedError

    def wait_before_retry(self, retry_count: int, failures: ClientFailures) -> None:
        """Sleep with exponential backoff in `retry_count`. Raises RunStoppedError if the run has ended.

        If all `failures` are offline sites, the delay stays at 0.1 s, so that they are retried as soon as
        they reconnect.
        """
        all_offline = all(failure.condition == "offline" for failure in failures.values())
        self.sleep_and_check_stop(
            0.1 if all_offline else min(0.1 * 2 ** min(retry_count, 10), _MAX_BACKOFF_SECONDS)
        )


def format_failures(failures: Mapping[str, ClientFailure]) -> str:
    """Return `failures` as text of the form "site-1, site-2: reason", with the sites grouped by reason."""
    sites_by_reason: dict[str, list[str]] = {}
    for name, failure in sorted(failures.items()):
        sites_by_reason.setdefault(failure.reason, []).append(name)
    return " ".join(f"{', '.join(names)}: {reason}" for reason, names in sites_by_reason.items())
