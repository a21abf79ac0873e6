"""The commands of `fedmdd run` that queue a job. Each is derived from its job's definition."""

from abc import abstractmethod
from inspect import Parameter, Signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import click
import typer
from typer.core import TyperGroup

from fedmdd.cli.options import (
    JsonOption,
    ModelArgument,
    RoundsOption,
    SeedOption,
    ServerHomeOption,
    StudyOption,
)
from fedmdd.default_directories import DEFAULT_SERVER_HOME
from fedmdd_common.config.job_registry import JOBS
from fedmdd_common.runtime.user_name import get_user_name

if TYPE_CHECKING:
    from fedmdd_common.jobs.definition import JobDefinition
    from fedmdd_server.store.runs import RunRecord

# By a job's `model_source`: the name, annotation and default of the parameter that gives its model.
_MODEL_PARAMETERS: dict[str, tuple[str, Any, Any]] = {
    "optional file": (
        "model",
        Annotated[
            Path | None,
            typer.Option("--from", metavar="MODEL", help="Warm-start from this model of an earlier run."),
        ],
        None,
    ),
    "file": ("model", ModelArgument, Parameter.empty),
    "run": (
        "model_run_id",
        Annotated[
            str | None, typer.Argument(metavar="[ID]", help="The training run. Without it, the latest.")
        ],
        None,
    ),
}


class JobCommandGroup(TyperGroup):
    """A group with a command for each registered job. It imports a definition only when that is needed."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        """Return the command names: one for each registered job, followed by the group's other commands."""
        return [*_map_commands_to_jobs(), *super().list_commands(ctx)]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        """Return the command of this name, building it if it is a job's."""
        job_name = _map_commands_to_jobs().get(cmd_name)
        return self._build_command(cmd_name, job_name) if job_name else super().get_command(ctx, cmd_name)

    @abstractmethod
    def follow_run(self, run: "RunRecord", home: Path, *, wait: bool, as_json: bool) -> None:
        """Print that `run` was queued in the server directory `home`, and wait for it if `wait`.

        With `as_json`, the run's status is printed as JSON.
        """

    def _build_command(self, command_name: str, job_name: str) -> click.Command:
        definition: JobDefinition = JOBS[job_name].load("definition")

        def queue_run(*, home: Path, wait: bool, as_json: bool, **arguments: Any) -> None:
            from fedmdd.api.runs import build_run_request
            from fedmdd_server import home as server
            from fedmdd_server.jobs.requests import queue_job

            options = {name: arguments.pop(name) for name in definition.options.model_fields}
            request = build_run_request(**arguments)
            run = queue_job(server.ServerHome(home).store, job_name, request, options, by=get_user_name())
            self.follow_run(run, home, wait=wait, as_json=as_json)

        parameters = _list_parameters(definition)
        queue_run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        queue_run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        app = typer.Typer(add_completion=False)
        app.command(command_name, help=definition.summary)(queue_run)
        return typer.main.get_command(app)


def _map_commands_to_jobs() -> dict[str, str]:
    return {registration.command or name: name for name, registration in JOBS.items()}


def _list_parameters(definition: "JobDefinition") -> list[Parameter]:
    """Return the parameters of a job's command, annotated for Typer."""
    parameters = [_MODEL_PARAMETERS[definition.model_source]] if definition.model_source else []
    parameters.append(("home", ServerHomeOption, DEFAULT_SERVER_HOME))
    if (
        definition.model_source != "run" and not definition.compares_runs
    ):  # an earlier run has a study already
        parameters.append(("study", StudyOption, None))
    if definition.has_rounds:
        parameters += [("rounds", RoundsOption, None), ("seed", SeedOption, None)]
    for name, field in definition.options.model_fields.items():
        minimum, maximum = (
            next(
                (getattr(constraint, bound) for constraint in field.metadata if hasattr(constraint, bound)),
                None,
            )
            for bound in ("ge", "le")
        )
        create_option = typer.Argument if field.is_required() else typer.Option
        option = create_option(help=field.description, min=minimum, max=maximum)
        default = Parameter.empty if field.is_required() else field.default
        parameters.append((name, Annotated[field.annotation, option], default))
    wait_annotation = Annotated[bool, typer.Option(help="Follow the run until it ends.")]
    parameters += [("wait", wait_annotation, definition.waits_by_default), ("as_json", JsonOption, False)]
    return [
        Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
        for name, annotation, default in parameters
    ]
