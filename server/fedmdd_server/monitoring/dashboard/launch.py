"""The dashboard as a subprocess of the server, so that rendering pages never holds the server's GIL.

The subprocess starts on the first request, so an unused dashboard costs nothing. It runs at a lower priority,
restarts on demand after a crash, and exits with the server, even if the server is killed.
"""

import json
import logging
import select
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Self

from fedmdd_common.errors import FedmddError
from fedmdd_common.storage.files import is_locked, write_atomically
from fedmdd_common.web.endpoint import Endpoint
from fedmdd_common.web.tokens import Tokens

log = logging.getLogger(__name__)
_LINK_FILENAME = "dashboard-link"


class Dashboard:
    """A context manager that serves the dashboard of the server directory `home` at `endpoint`.

    Inside the context, `link` is the login URL, which is passed to `show_link` and written to `home`.
    `was_opened` becomes true at the first connection.
    """

    def __init__(
        self,
        home: Path,
        endpoint: Endpoint,
        *,
        read_only: bool = False,
        show_link: Callable[[str], None] = lambda link: None,
    ) -> None:
        self._home = home
        self._endpoint = endpoint
        self._read_only = read_only
        self._show_link = show_link
        self.was_opened = False

    def __enter__(self) -> Self:
        tokens = Tokens.from_directory(self._home)
        self._listener = self._endpoint.create_listener()
        self.link = self._endpoint.build_login_link(self._listener, tokens.login)
        write_atomically(self._home / _LINK_FILENAME, self.link.encode(), private=True)
        log.info("Dashboard: %s (log in with `fedmdd server link`)", self.link.partition("login?")[0])
        self._show_link(self.link)
        if exposure_warning := self._endpoint.get_exposure_warning():
            log.warning("%s", exposure_warning)
        # The child socket becomes readable when the parent socket closes, also if this process is killed.
        # The supervisor thread and the subprocess both treat that as the shutdown signal.
        self._parent_socket, self._child_socket = socket.socketpair()
        self._supervisor_thread = threading.Thread(target=self._supervise_subprocess, daemon=True)
        self._supervisor_thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        (self._home / _LINK_FILENAME).unlink(missing_ok=True)
        self._parent_socket.close()
        self._supervisor_thread.join()
        self._child_socket.close()
        self._listener.close()

    def _supervise_subprocess(self) -> None:
        """Start the subprocess whenever a connection is pending and none is running, until shutdown."""
        endpoint, listener_descriptor = self._endpoint, self._listener.fileno()
        arguments = {
            "home": str(self._home),
            "listener": listener_descriptor,
            "read_only": self._read_only,
            "endpoint": {"url": endpoint.url, "certificate": endpoint.certificate, "key": endpoint.key},
        }
        command = [
            sys.executable,
            "-P",
            "-m",
            "fedmdd_server.monitoring.dashboard",
            json.dumps(arguments, default=str),
        ]
        while self._child_socket not in select.select([self._child_socket, self._listener], [], [])[0]:
            self.was_opened = True
            # A separate process group ensures that only the server receives Ctrl-C.
            result = subprocess.run(
                command, stdin=self._child_socket.fileno(), pass_fds=[listener_descriptor], process_group=0
            )
            if not select.select([self._child_socket], [], [], 1)[0]:
                log.error("The dashboard exited with status %d. It restarts on demand.", result.returncode)


def read_login_link(home: Path) -> str:
    """Return the dashboard login link of the server that is running from the directory `home`.

    Raises `FedmddError` if no server with a dashboard is running there.
    """
    if not (is_locked(home) and (home / _LINK_FILENAME).exists()):
        raise FedmddError(
            f"No server with a dashboard is running from {home}. "
            "Use `fedmdd server start`, or `fedmdd dashboard` to view its runs without starting it."
        )
    return (home / _LINK_FILENAME).read_text()
