"""`fedmdd user`: the named users of the coordinator's dashboard and API."""

from contextlib import suppress
from typing import Annotated

import typer

from fedmdd.cli.options import JsonOption, ServerHomeOption
from fedmdd.cli.output import print_json, print_table, stderr, stdout
from fedmdd.default_directories import DEFAULT_SERVER_HOME
from fedmdd_common.errors import FedmddError
from fedmdd_common.runtime.user_name import get_user_name
from fedmdd_common.web.users import Role

app = typer.Typer(no_args_is_help=True, help="Add, list and revoke the users of the dashboard and the API.")
NameArgument = Annotated[str, typer.Argument(help="The user's name.", show_default=False)]


@app.command("add")
def add_user(
    name: NameArgument,
    role: Annotated[
        Role, typer.Option(help="A viewer reads, a researcher also runs jobs, an admin also manages sites.")
    ] = "viewer",
    home: ServerHomeOption = DEFAULT_SERVER_HOME,
    as_json: JsonOption = False,
) -> None:
    """Add a user, and print their token. It is shown only once."""
    from fedmdd_server import home as server
    from fedmdd_server.monitoring.dashboard.launch import read_login_link
    from fedmdd_server.users import UserRegistry

    token, address = (
        UserRegistry(server.ServerHome(home)).add_user(name, role, by=get_user_name()),
        "DASHBOARD/",
    )
    if as_json:
        print_json({"name": name, "role": role, "token": token})
        return
    with suppress(FedmddError):  # the server is not running
        address = read_login_link(home).partition("login?")[0]
    stderr.print(
        f"Added {name} as {role}. Send them this token by a private channel. Their login link is "
        f"{address}login?token=TOKEN."
    )
    stdout.print(token)


@app.command("list")
def list_users(home: ServerHomeOption = DEFAULT_SERVER_HOME, as_json: JsonOption = False) -> None:
    """List the users and their roles."""
    from fedmdd_server import home as server
    from fedmdd_server.users import UserRegistry

    users = UserRegistry(server.ServerHome(home)).list_users()
    if as_json:
        print_json({"users": list(map(vars, users))})
    else:
        print_table(["User", "Role"], [[user.name, user.role] for user in users])


@app.command("revoke")
def revoke_user(name: NameArgument, home: ServerHomeOption = DEFAULT_SERVER_HOME) -> None:
    """End a user's token and logins immediately."""
    from fedmdd_server import home as server
    from fedmdd_server.users import UserRegistry

    UserRegistry(server.ServerHome(home)).revoke_user(name, by=get_user_name())
    stdout.print(f"Revoked {name}.")
