"""Polling a run in the event store, and reporting it through the log and a progress callback."""

import logging
import time
from collections.abc import Callable

from fedmdd_common.errors import FedmddError
from fedmdd_common.formatting import format_duration, format_name_list, format_time
from fedmdd_common.runtime.progress import ProgressCallback
from fedmdd_server.home import ServerHome
from fedmdd_server.monitoring.monitor import Monitor, Overview, RunView
from fedmdd_server.store.runs import TERMINAL_STATES, RunRecord

log = logging.getLogger(__name__)
# A wait is logged only after this delay, so that sites connecting in turn or a brief outage log nothing.
_WAIT_MESSAGE_DELAY_SECONDS = 3.0
_SLOW_REPLY_SECONDS = 15.0
_TRANSIENT_WARNING_KINDS = ("quorum", "server-down")


def watch_run(
    run: RunRecord,
    progress: ProgressCallback,
    check_health: Callable[[], None] = lambda: None,
    *,
    home: ServerHome | None = None,
) -> None:
    """Log the events of `run` and call `progress` until it ends. Raise `FedmddError` unless it finished.

    `check_health` is called after each poll, and may raise to abort the wait. With the server's `home`,
    warnings about the server and the certificates are logged too.
    """
    monitor, message_filter, last_event_id = Monitor(run.store, home), StatusMessageFilter(), 0
    timestamp_cutoff = time.time() - _WAIT_MESSAGE_DELAY_SECONDS  # older events are logged with their time
    while True:
        overview = monitor.build_overview(monitor.get_history(run.id))
        assert overview.run
        status = overview.run
        for event in run.store.list_events(run=run.id, after=last_event_id):
            last_event_id = event.id
            if event.data.kind not in (*TERMINAL_STATES, "waiting") and (message := event.describe()):
                log.info(
                    "%s", f"{format_time(event.time)} {message}" if event.time < timestamp_cutoff else message
                )
        for message in message_filter.take_due_messages(overview, time.monotonic()):
            log.warning("%s", message)
        progress(_describe_progress(status), status.round, status.rounds)
        if status.state in TERMINAL_STATES:
            break
        check_health()
        time.sleep(0.1)
    if status.state != "finished":
        raise FedmddError(f"Run {run.id} {status.state}. {status.detail}".strip())


class StatusMessageFilter:
    """A filter that debounces and deduplicates a run's warning and waiting messages."""

    def __init__(self) -> None:
        self._start_times: dict[object, float] = {}
        self._reported_keys: set[object] = set()

    def take_due_messages(self, overview: Overview, now: float) -> list[str]:
        """Return the unreported messages of `overview` whose delay has elapsed, and mark them as reported.

        `now` is a monotonic time in seconds. A transient message is returned again if it clears and recurs.
        """
        active_messages = _get_active_messages(overview)
        self._start_times = {key: self._start_times.get(key, now) for key in active_messages}
        # Tuple keys never expire, or a loss that oscillates around a threshold would warn repeatedly.
        self._reported_keys = {
            key for key in self._reported_keys if key in active_messages or isinstance(key, tuple)
        }
        due_messages = {
            key: message
            for key, (message, delay) in active_messages.items()
            if key not in self._reported_keys and now - self._start_times[key] >= delay
        }
        self._reported_keys |= due_messages.keys()
        return list(due_messages.values())


def _get_active_messages(overview: Overview) -> dict[object, tuple[str, float]]:
    """Return (text, delay in seconds) by key for each warning or waiting message in `overview`.

    The delay is how long the message must persist before it is logged. The key of a transient message is its
    text, and that of any other warning is (kind, site). A quorum or server-down warning suppresses the
    waiting message.
    """
    assert overview.run
    status, messages = overview.run, dict[object, tuple[str, float]]()
    for warning in overview.warnings:
        message = f"Warning: {warning.message}"
        if warning.kind in _TRANSIENT_WARNING_KINDS:
            messages[message] = message, _WAIT_MESSAGE_DELAY_SECONDS
        else:
            messages[warning.kind, warning.site] = message, 0.0
    if any(warning.kind in _TRANSIENT_WARNING_KINDS for warning in overview.warnings):
        return messages
    if status.state == "waiting":
        messages[status.detail] = status.detail, _WAIT_MESSAGE_DELAY_SECONDS
    elif status.awaiting:
        message = f"Waiting for {format_name_list(status.awaiting)} to answer ({status.stage})."
        messages[message] = message, _SLOW_REPLY_SECONDS
    return messages


def _describe_progress(status: RunView) -> str:
    """Return the label of the progress bar, such as "Training: 20 s left, waiting for North"."""
    remaining_text = f"{format_duration(status.seconds_left)} left" if status.seconds_left else ""
    waiting_text = f"waiting for {format_name_list(status.awaiting)}" if status.awaiting else ""
    if status.state == "waiting":
        return status.detail
    details = ", ".join(filter(None, (remaining_text, waiting_text)))
    return ": ".join(filter(None, ((status.stage or status.state).capitalize(), details)))
