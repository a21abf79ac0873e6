"""The worker processes of a simulation, which exit when the parent does, even if it is killed.

A launcher process imports their modules once, while the parent prepares the data. It then forks one process
of nodes for each core, and one for the server.
"""

import json
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Self

from fedmdd_common.errors import FedmddError
from fedmdd_common.runtime.process import configure_process
from fedmdd_common.runtime.resources import build_core_limit_env, get_core_count


class Workers:
    """A context manager for the processes that run simulated nodes and, optionally, the server."""

    def __init__(self, site_count: int, *, with_server: bool = False) -> None:
        """Start the launcher, dividing the cores between `site_count` sites.

        `with_server` must be true for `start` to run a server.
        """
        roles = ["site", "server"] if with_server else ["site"]
        self._launcher = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *roles],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env=os.environ | build_core_limit_env(site_count),
            start_new_session=True,  # so that Ctrl-C reaches only the parent, which stops these in order
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._launcher.terminate()
        self._launcher.communicate()

    def start(self, homes: Sequence[Path], server_home: Path | None = None) -> None:
        """Start a node for each directory in `homes`, and the server in `server_home` if given.

        Call this only once.
        """
        assert self._launcher.stdin is not None
        assignments = [("server", [server_home])] if server_home else []
        assignments += [
            ("site", list(homes[offset :: get_core_count()]))
            for offset in range(min(len(homes), get_core_count()))
        ]
        self._launcher.stdin.write(json.dumps(assignments, default=str).encode() + b"\n")
        self._launcher.stdin.flush()

    def check_alive(self) -> None:
        """Raise `FedmddError` if the launcher has exited, as it does when any worker exits."""
        if self._launcher.poll() is not None:
            raise FedmddError(
                "A process of the federation ended unexpectedly. If it logged no cause, "
                "the machine may be out of memory."
            )


def _run_launcher(roles: Sequence[str]) -> None:
    """Import the modules of `roles`, then fork a worker for each [role, directories] pair read from stdin.

    When any worker exits or stdin closes, kill all workers and exit.
    """
    runners = {role: _load_server_runner() if role == "server" else _load_node_runner() for role in roles}
    assignments = json.loads(sys.stdin.readline() or "[]")
    processes = [
        multiprocessing.get_context("fork").Process(target=_run_worker, args=(runners[role], homes))
        for role, homes in assignments
    ]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        for process in processes:
            process.start()
        # stdin closes when the parent exits.
        wait([sys.stdin.fileno(), *(process.sentinel for process in processes)])
    finally:
        for child in (children := multiprocessing.active_children()):
            child.kill()
        for child in children:
            child.join()
        os._exit(0)  # skips the libraries' slow teardown


def _load_server_runner() -> Callable[[Path], None]:
    """Import the server, and return a function that runs it in a server directory."""
    from fedmdd_server.home import ServerHome
    from fedmdd_server.serve import run_server

    return lambda home: run_server(ServerHome(home))


def _load_node_runner() -> Callable[[Path], None]:
    """Import the client, and return a function that runs a node in a node directory.

    The nodes of one process handle one message at a time.
    """
    from fedmdd_client.app import app
    from fedmdd_client.home import NodeHome
    from fedmdd_client.node.process import Node
    from fedmdd_common.runtime.tensorflow_loader import load_tensorflow

    load_tensorflow()  # before the fork, so that all sites share one import and its memory
    client_lock = threading.Lock()

    def handle_message(message: Any, context: Any) -> Any:
        threading.current_thread().name = Path(context.node_config["home"]).name
        with client_lock:
            return app(message, context)

    return lambda home: Node(NodeHome(home), handle_message).run()


def _run_worker(run_home: Callable[[Path], None], homes: list[str]) -> None:
    """Call `run_home` on each of `homes` in its own thread, and exit the process when any call ends."""

    def run_and_exit(home: Path) -> None:
        try:
            run_home(home)
        except Exception:
            logging.exception("The server or node failed.")
        os._exit(1)

    logging.basicConfig(level=logging.ERROR, format="%(threadName)s: %(message)s")
    first_home, *other_homes = map(Path, homes)
    for home in other_homes:
        threading.Thread(target=run_and_exit, args=(home,), name=home.name, daemon=True).start()
    threading.current_thread().name = first_home.name
    run_and_exit(first_home)


if __name__ == "__main__":
    configure_process()
    _run_launcher(sys.argv[1:])
