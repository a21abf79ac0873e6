"""The server's log of store events: one log record per event, whichever process recorded it."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from fedmdd_server.store.database import Store
from fedmdd_server.store.events import Event, ModelDeliveryFailed, RunFailed, SiteDisconnected, SiteFailed

log = logging.getLogger(__name__)
_LOG_LEVELS = dict[type, int].fromkeys(
    (SiteDisconnected, SiteFailed, ModelDeliveryFailed), logging.WARNING
) | {RunFailed: logging.ERROR}


@contextmanager
def log_store_events(store: Store) -> Iterator[None]:
    """Log each new event of `store` from a background thread while the context is active."""
    stop_requested = threading.Event()
    latest_event_id = store.get_latest_event_id()
    polling_thread = threading.Thread(
        target=_poll_events, args=(store, latest_event_id, stop_requested), daemon=True
    )
    polling_thread.start()
    try:
        yield
    finally:
        stop_requested.set()
        polling_thread.join()


def _poll_events(store: Store, last_event_id: int, stop_requested: threading.Event) -> None:
    """Log the events after `last_event_id` until `stop_requested` is set, then poll one final time."""
    is_final_poll = False
    while not is_final_poll:
        is_final_poll = stop_requested.wait(0.25)
        for event in store.list_events(after=last_event_id):
            last_event_id = event.id
            _log_event(event)


def _log_event(event: Event) -> None:
    """Log `event` with its structured fields, unless its description is empty."""
    if message := event.describe():
        event_json = event.to_json()
        fields = {"event": event_json["kind"]} | {
            name: event_json[name] for name in ("id", "run", "site", "data")
        }
        log.log(_LOG_LEVELS.get(type(event.data), logging.INFO), "%s", message, extra={"fields": fields})
