"""`fedmdd plan`: the coordinator's analysis plan."""

from pathlib import Path
from typing import Annotated

import typer

from fedmdd.cli.options import JsonOption, ServerHomeOption
from fedmdd.cli.output import print_json, stdout
from fedmdd.default_directories import DEFAULT_SERVER_HOME
from fedmdd_common.errors import FedmddError
from fedmdd_common.runtime.user_name import get_user_name

app = typer.Typer(no_args_is_help=True, help="Show or set the analysis plan that hospitals approve.")


@app.command("show")
def show_plan(home: ServerHomeOption = DEFAULT_SERVER_HOME, as_json: JsonOption = False) -> None:
    """Print the analysis plan as TOML, which you can edit and pass to `fedmdd plan set`."""
    from fedmdd_common.settings import format_documented_toml
    from fedmdd_server import home as server
    from fedmdd_server.store.plans import get_plan

    plan = get_plan(server.ServerHome(home).store)
    if as_json:
        print_json(plan.model_dump(mode="json") | {"hash": plan.compute_digest()})
    else:
        stdout.print(f"# Hash {plan.compute_digest()}\n\n{format_documented_toml(plan)}")


@app.command("set")
def set_plan(
    file: Annotated[
        Path,
        typer.Argument(help="A TOML file. A setting that it omits gets its default.", show_default=False),
    ],
    home: ServerHomeOption = DEFAULT_SERVER_HOME,
) -> None:
    """Replace the analysis plan. Each hospital must approve the new one before its next run."""
    from fedmdd_common.config.job_registry import JOBS
    from fedmdd_common.config.plan import AnalysisPlan
    from fedmdd_common.settings import parse_nonempty_toml, read_toml, validate_settings
    from fedmdd_server import home as server
    from fedmdd_server.store import plans

    store = server.ServerHome(home).store
    plan = validate_settings(AnalysisPlan, read_toml(file, parse_nonempty_toml), str(file))
    if unknown_jobs := [name for name in plan.jobs if name not in JOBS]:
        raise FedmddError(f"{file} has {unknown_jobs[0]!r} under jobs; expected any of {', '.join(JOBS)}.")
    if plan.is_expired():
        raise FedmddError(f"{file} has expires = {plan.expires}; expected today or a later date.")
    if plan == plans.get_plan(store):
        stdout.print(f"The plan is unchanged: {plan.compute_digest()}")
        return
    plans.set_plan(store, plan, by=get_user_name())
    stdout.print(
        f"Set the plan {plan.compute_digest()}.\n"
        "New invitations name it. A hospital that has joined approves it with `fedmdd node approve`."
    )
