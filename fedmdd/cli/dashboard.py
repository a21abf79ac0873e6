"""`fedmdd dashboard`, and the address and TLS options that it shares with `fedmdd server start`."""

from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Annotated

import typer

from fedmdd.cli.options import ServerHomeOption
from fedmdd.cli.output import stderr, stdout
from fedmdd.default_directories import DEFAULT_SERVER_HOME
from fedmdd_common.storage.scratch import create_scratch_directory

app = typer.Typer()
AddressOption = Annotated[
    str | None,
    typer.Option(
        "--dashboard",
        metavar="HOST:PORT",
        envvar="FEDMDD_DASHBOARD",
        help="Where the dashboard listens. Without it: 127.0.0.1, on port 8780 if that is free.",
    ),
]
UrlOption = Annotated[
    str | None,
    typer.Option(
        "--dashboard-url",
        metavar="URL",
        envvar="FEDMDD_DASHBOARD_URL",
        help="Where browsers reach the dashboard, if through a proxy or a published port.",
    ),
]
CertificateOption = Annotated[
    Path | None,
    typer.Option("--dashboard-certificate", metavar="PEM", help="Serve the dashboard over TLS with this."),
]
KeyOption = Annotated[
    Path | None, typer.Option("--dashboard-key", metavar="PEM", help="That certificate's key.")
]


@app.command("dashboard")
def show_dashboard(
    directories: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[DIRECTORY]...",
            help="Finished RUNs and evaluations, or one server's directory.",
            show_default=False,
        ),
    ] = None,
    home: ServerHomeOption = DEFAULT_SERVER_HOME,
    address: AddressOption = None,
    url: UrlOption = None,
    certificate: CertificateOption = None,
    key: KeyOption = None,
) -> None:
    """View finished RUNs, or a server's directory, in the browser."""
    from fedmdd_common.web.endpoint import Endpoint
    from fedmdd_common.web.tokens import Tokens
    from fedmdd_server import home as server
    from fedmdd_server.monitoring.dashboard.app import serve_dashboard
    from fedmdd_server.monitoring.dashboard.archive import add_run_directory
    from fedmdd_server.monitoring.monitor import Monitor
    from fedmdd_server.store.database import Store

    endpoint = Endpoint(address, url, certificate, key)
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        if not directories or (len(directories) == 1 and (directories[0] / "server.toml").exists()):
            server_home = server.ServerHome(directories[0] if directories else home)
            monitor, tokens = (
                Monitor(server_home.store, server_home),
                Tokens.from_directory(server_home.directory),
            )
        else:
            scratch_directory = stack.enter_context(create_scratch_directory())
            monitor, tokens = (
                Monitor(stack.enter_context(closing(Store(scratch_directory / "store.db", create=True)))),
                Tokens(),
            )
            for run_directory in directories:
                add_run_directory(monitor.store, run_directory)
        listener = stack.enter_context(endpoint.create_listener())
        stderr.print(endpoint.get_exposure_warning() or "Open this link. Ctrl-C ends the dashboard.")
        stdout.print(endpoint.build_login_link(listener, tokens.login))
        serve_dashboard(monitor, tokens, endpoint, listener)
