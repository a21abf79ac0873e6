"""`fedmdd server` and `fedmdd site`: the coordinator's commands. They act on the server's directory."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from fedmdd.cli import dashboard
from fedmdd.cli.options import JsonOption, LogFormatOption, ServerHomeOption
from fedmdd.cli.output import print_json, print_table, start_logging, stderr, stdout
from fedmdd.default_directories import DEFAULT_SERVER_HOME
from fedmdd_common.errors import FedmddError
from fedmdd_common.formatting import format_time
from fedmdd_common.runtime.user_name import get_user_name

app = typer.Typer(no_args_is_help=True, help="Set up and run the coordinator's server.")
site_app = typer.Typer(no_args_is_help=True, help="Invite, list and revoke hospitals.")
SiteNameArgument = Annotated[str, typer.Argument(help="The site's name.", show_default=False)]


@app.command("init")
def init_server(
    address: Annotated[str, typer.Option(metavar="HOST:PORT", help="The address that nodes connect to.")],
    home: ServerHomeOption = DEFAULT_SERVER_HOME,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where to listen, if that differs.")
    ] = None,
) -> None:
    """Create the federation's certificate authority, event store and default analysis plan."""
    from fedmdd_server import home as server

    server.ServerHome.create(home, address, listen)
    stdout.print(
        f"Made the server's directory {home}, with a default analysis plan: `fedmdd plan show` prints it.\n"
        "Next: `fedmdd server start` and `fedmdd site invite NAME`."
    )


@app.command("start")
def start_server(
    home: ServerHomeOption = DEFAULT_SERVER_HOME,
    address: dashboard.AddressOption = None,
    url: dashboard.UrlOption = None,
    certificate: dashboard.CertificateOption = None,
    key: dashboard.KeyOption = None,
    no_dashboard: Annotated[
        bool, typer.Option("--no-dashboard", help="Serve no pages, API, metrics or health endpoint.")
    ] = False,
    log_format: LogFormatOption = "text",
) -> None:
    """Run the server and its dashboard until stopped. It resumes any run that was in progress."""
    from fedmdd_common.web.endpoint import Endpoint
    from fedmdd_server import home as server
    from fedmdd_server.monitoring.dashboard.launch import Dashboard
    from fedmdd_server.monitoring.event_log import log_store_events
    from fedmdd_server.serve import run_server

    start_logging(log_format)
    server_home = server.ServerHome(home)
    dashboard_server = (
        None
        if no_dashboard
        else Dashboard(home, Endpoint(address, url, certificate, key), show_link=_print_link_to_terminal)
    )
    with suppress(KeyboardInterrupt), log_store_events(server_home.store):
        run_server(server_home, dashboard_server)


def _print_link_to_terminal(link: str) -> None:
    """Print the login `link`, unless the output goes to a file or a journal, which must hold no token."""
    if sys.stderr.isatty():
        stderr.print(f"Log in at {link}")


@app.command("backup")
def back_up_server(
    file: Annotated[Path, typer.Option("--out", metavar="FILE", help="The backup to write.")],
    home: ServerHomeOption = DEFAULT_SERVER_HOME,
) -> None:
    """Write the server's directory as one file. The server may be running."""
    from fedmdd_server import home as server
    from fedmdd_server.backup import write_backup

    write_backup(server.ServerHome(home), file)
    stdout.print(f"Wrote {file}. Keep it secret: it holds the authority's key.")


@app.command("restore")
def restore_server(
    file: Annotated[Path, typer.Argument(help="From `fedmdd server backup`.", show_default=False)],
    home: ServerHomeOption = DEFAULT_SERVER_HOME,
) -> None:
    """Replace the server's directory with a backup. Stop the server first."""
    from fedmdd_server import backup

    backup.restore_from_backup(file, home, by=get_user_name())
    stdout.print(
        f"Restored {home}. Unfinished runs have ended. Check `fedmdd site list` once the nodes are back."
    )


@app.command("link")
def print_dashboard_link(home: ServerHomeOption = DEFAULT_SERVER_HOME) -> None:
    """Print the login link of the running server's dashboard."""
    from fedmdd_server import home as server
    from fedmdd_server.monitoring.dashboard.launch import read_login_link

    stdout.print(read_login_link(server.ServerHome(home).directory))


@app.command("log")
def print_admin_log(home: ServerHomeOption = DEFAULT_SERVER_HOME, as_json: JsonOption = False) -> None:
    """List the administrative actions: who invited, revoked, started and stopped what."""
    from fedmdd_server import home as server
    from fedmdd_server.store import events

    event_types = (
        events.PlanSet,
        events.UserAdded,
        events.UserRevoked,
        events.SiteInvited,
        events.SiteEnrolled,
        events.CertificateRenewed,
        events.SiteRevoked,
        events.StoreRolledBack,
        events.RunQueued,
        events.RunStopped,
    )
    admin_events = server.ServerHome(home).store.list_events(*event_types)
    if as_json:
        print_json({"events": [event.to_json() for event in admin_events]})
    else:
        rows = [
            [
                format_time(event.time),
                event.data.kind,
                event.site or event.run or getattr(event.data, "name", ""),
                getattr(event.data, "by", ""),
            ]
            for event in admin_events
        ]
        print_table(["Time", "Action", "Of", "By"], rows)


@site_app.command("invite")
def invite_site(
    name: SiteNameArgument,
    file: Annotated[Path, typer.Option("--out", metavar="FILE", help="The invitation to write.")],
    home: ServerHomeOption = DEFAULT_SERVER_HOME,
    hours: Annotated[float, typer.Option(min=0.0001, max=24 * 90, help="How long it is valid.")] = 72,
) -> None:
    """Write a single-use invitation for a hospital."""
    from fedmdd_common.storage.files import write_atomically
    from fedmdd_server import home as server
    from fedmdd_server.enrolment.registry import format_invitation
    from fedmdd_server.store.plans import get_plan

    if file.exists():
        raise FedmddError(f"{file} already exists. Choose another name, or remove it.")
    server_home = server.ServerHome(home)
    with server_home.store.open_transaction():  # an invitation that cannot be written replaces none
        invitation = server_home.registry.invite_site(name, by=get_user_name(), hours=hours)
        write_atomically(file, format_invitation(invitation).encode(), private=True)
    stdout.print(
        f"Wrote {file}, valid for one use within {hours:g} hours. Send it to {name} by a private channel.\n"
        f"It names the analysis plan {get_plan(server_home.store).compute_digest()[:12]}.\n"
        f"There they run: fedmdd node join {file.name} --data DATA"
    )


@site_app.command("list")
def list_sites(home: ServerHomeOption = DEFAULT_SERVER_HOME, as_json: JsonOption = False) -> None:
    """List the sites, and why any is excluded."""
    from fedmdd_server import home as server

    sites = server.ServerHome(home).list_site_statuses()
    if as_json:
        print_json({"sites": [site.to_json() for site in sites]})
        return
    rows = [
        [
            site.name,
            site.state if site.state != "enrolled" else "online" if site.online else "offline",
            "now" if site.online else format_time(site.last_seen),
            site.release or "",
            format_time(site.invitation_expires if site.state == "invited" else site.certificate_expires),
            site.detail,
        ]
        for site in sites
    ]
    print_table(["Site", "State", "Last seen", "Release", "Expires", "Left out because"], rows)


@site_app.command("revoke")
def revoke_site(name: SiteNameArgument, home: ServerHomeOption = DEFAULT_SERVER_HOME) -> None:
    """Revoke a site's access immediately. Only a new invitation restores it."""
    from fedmdd_server import home as server

    server.ServerHome(home).registry.revoke_site(name, by=get_user_name())
    stdout.print(f"Revoked {name}.")
