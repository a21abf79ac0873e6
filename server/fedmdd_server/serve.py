"""The server process: it accepts connections, executes queued runs, and delivers finished models."""

import functools
import logging
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from flwr.app import Context, RecordDict
from flwr.serverapp import Grid

from fedmdd_common.storage.files import hold_directory_lock
from fedmdd_common.storage.sqlite import is_storage_error
from fedmdd_server import signed_state
from fedmdd_server.app import app
from fedmdd_server.home import ServerHome
from fedmdd_server.jobs.delivery import deliver_models
from fedmdd_server.store.runs import get_next_run
from fedmdd_server.transport.exchange import Exchange
from fedmdd_server.transport.grpc_grid import GrpcGrid
from fedmdd_server.transport.service import run_grpc_server

log = logging.getLogger(__name__)


def run_server(home: ServerHome, dashboard: AbstractContextManager[object] | None = None) -> None:
    """Run the server of `home` until interrupted. An interrupted run resumes at the next start.

    `dashboard` is a context manager that stays entered while the server runs. Raises FedmddError if the store
    is corrupt or another server holds the directory lock.
    """
    stop_event = threading.Event()
    home.store.verify_integrity()
    with (
        hold_directory_lock(home.directory, "server"),
        _truncate_log_at_exit(home),
        run_grpc_server(home) as grid,
        dashboard or nullcontext(),
    ):
        log.info("Listening on %s. Hospitals connect to %s.", home.settings.listen, home.settings.address)
        threading.Thread(target=_monitor_sessions, args=(home, grid, stop_event), daemon=True).start()
        exchange, attempted_deliveries = Exchange(home, grid), set[tuple[str, int]]()
        try:
            while True:
                with _suppress_storage_errors():
                    if get_next_run(home.store):
                        execute_next_run(home, grid)
                        grid.disconnect_busy_sites()
                    else:
                        deliver_models(exchange, attempted_deliveries)
                        time.sleep(0.1)
        finally:
            log.info("Stopping the server.")
            stop_event.set()


def execute_next_run(home: ServerHome, grid: Grid) -> None:
    """Execute the next queued run of `home` over `grid`, calling the ServerApp as Flower's runtime does."""
    app(grid, Context(1, 1, {}, RecordDict(), {"home": str(home.directory)}))


@contextmanager
def _truncate_log_at_exit(home: ServerHome) -> Iterator[None]:
    try:
        yield
    finally:
        with suppress(OSError, sqlite3.OperationalError):
            home.store.truncate_log()


def _monitor_sessions(home: ServerHome, grid: GrpcGrid, stop_event: threading.Event) -> None:
    """Disconnect revoked sites and broadcast each new signed server state, until `stop_event` is set.

    It polls the store, because commands modify the store from other processes.
    """
    announced_event = None
    while not stop_event.wait(0.5):
        with suppress(sqlite3.OperationalError):
            grid.disconnect_revoked_sites()
            if (
                event := home.store.get_latest_event(*signed_state.STATE_CHANGE_EVENTS)
            ) != announced_event and (state := signed_state.build_server_state(home)):
                grid.broadcast_server_state(signed_state.sign_server_state(home, state))
                announced_event = event


@contextmanager
def _suppress_storage_errors() -> Iterator[None]:
    """Log and suppress I/O errors, such as a full disk, and sleep for a second after each.

    A run resumes from the store once the store is writable again.
    """
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        if not is_storage_error(error):
            raise
        _log_storage_error(str(error), int(time.monotonic() // 600))
        time.sleep(1)


@functools.lru_cache(maxsize=1)
def _log_storage_error(cause: str, period_index: int) -> None:
    """Log an error that the server cannot write to its directory because of `cause`.

    `period_index` identifies the current 10-minute period and serves only as a cache key: the cache
    suppresses consecutive calls with the same `cause` and `period_index`.
    """
    log.error("The server cannot write to its directory: %s. It waits until it can.", cause)
