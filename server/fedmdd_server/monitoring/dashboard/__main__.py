"""The dashboard subprocess that `launch.Dashboard` starts. It exits when its standard input closes."""

import json
import os
import socket
import sys
import threading
from pathlib import Path


def _exit_on_stdin_close() -> None:
    """Block until the server closes this process's standard input, then exit immediately."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)  # the dashboard writes only in SQLite transactions, so no cleanup is needed


def main(home: str, listener: int, read_only: bool, endpoint: dict[str, str | None]) -> None:
    """Serve the dashboard of the server directory `home` on the inherited socket descriptor `listener`.

    `endpoint` holds fields of `Endpoint`. `read_only` disables the routes that change state.
    """
    threading.Thread(target=_exit_on_stdin_close, daemon=True).start()  # before the slow imports
    from pydantic import TypeAdapter

    from fedmdd_common.web.endpoint import Endpoint
    from fedmdd_common.web.tokens import Tokens
    from fedmdd_server.home import ServerHome
    from fedmdd_server.monitoring.dashboard.app import serve_dashboard
    from fedmdd_server.monitoring.monitor import Monitor

    server_home = ServerHome(Path(home))
    serve_dashboard(
        Monitor(server_home.store, server_home),
        Tokens.from_directory(server_home.directory),
        TypeAdapter(Endpoint).validate_python(endpoint),
        socket.socket(fileno=listener),
        read_only=read_only,
    )


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
