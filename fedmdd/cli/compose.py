"""`fedmdd compose`: a federation in containers on this machine."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedmdd.cli.options import (
    DataArgument,
    JsonOption,
    RoundsOption,
    RunDirectoryOption,
    SchemeOption,
    SeedOption,
    StudyOption,
)
from fedmdd.cli.output import print_summary, show_progress_bar, stderr
from fedmdd_common.errors import FedmddError
from fedmdd_common.storage.directories import require_outside_data

if TYPE_CHECKING:
    from fedmdd_deploy.project import Project

app = typer.Typer(no_args_is_help=True, help="Run a federation in containers on this machine.")
FederationNameOption = Annotated[
    str, typer.Option(help="A name that distinguishes federations on one machine.")
]


@app.command("up")
def start_containers(
    data: DataArgument,
    # Each site has its own network, and Docker's default address pools hold about 30 networks.
    sites: Annotated[int, typer.Option(min=1, max=24, help="How many hospitals.")] = 4,
    out: RunDirectoryOption = Path("run"),
    scheme: SchemeOption = "iid",
    study: StudyOption = None,
    rounds: RoundsOption = None,
    seed: SeedOption = None,
    name: FederationNameOption = "local",
    base_image: Annotated[
        str | None, typer.Option(envvar="FEDMDD_BASE_IMAGE", help="Overrides Debian's slim image.")
    ] = None,
    wheels: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, metavar="DIR", help="Build offline from these wheels."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Split DATA between hospitals in containers, and train them together."""
    from fedmdd.arguments import resolve_study
    from fedmdd.simulation.federation import partition_cohort
    from fedmdd.simulation.homes import build_simulation_policy
    from fedmdd_common.evaluation.summary import Summary
    from fedmdd_deploy.engine import connect_to_docker
    from fedmdd_deploy.health import ContainerHealth
    from fedmdd_deploy.images import build_image
    from fedmdd_deploy.project import Project
    from fedmdd_deploy.start import LocalFederationConfig, start_federation

    require_outside_data(out, data)
    resolved_study = resolve_study(study, seed=seed, rounds=rounds)
    with connect_to_docker() as docker:
        project = Project(docker, name)
        project.require_unused()
        with show_progress_bar() as progress:
            partition = partition_cohort(data, resolved_study, sites, scheme, progress)
        # Restore the study's connection timeout: all sites connect before the run is queued, and a
        # restarted server should not wait an hour for a dead site.
        container_study = partition.study.copy_with_changes(
            federation={"gather_seconds": resolved_study.federation.gather_seconds}
        )
        hospitals = LocalFederationConfig(
            partition.cohort, container_study, build_simulation_policy(container_study), partition.shards
        )
        out.mkdir(parents=True, exist_ok=True)
        for role in ("server", "node"):
            stderr.print(f"Building the {role} image. The first time takes minutes.")
            build_image(role, base_image=base_image, wheel_directory=wheels)
        monitor = ContainerHealth(project)
        start_federation(project, hospitals, out, monitor)
        try:
            monitor.stream_run_log()
            _save_finished_runs(project)
        finally:
            stderr.print(
                f"The containers stay up. `{project.down_command}` saves what is finished and removes them."
            )
    print_summary(Summary.from_bytes((out / "summary.json").read_bytes(), out), out, as_json=as_json)


@app.command("down")
def remove_containers(
    name: FederationNameOption = "local",
    save: Annotated[bool, typer.Option(help="First save finished runs that are not yet saved.")] = True,
) -> None:
    """Remove the containers, their networks and volumes, and their copies of DATA."""
    from fedmdd_deploy.engine import connect_to_docker
    from fedmdd_deploy.project import Project

    with connect_to_docker() as docker:
        project = Project(docker, name)
        if not project.directory.exists():
            stderr.print(f"There is no federation {project.name} to remove.")
            return
        try:
            if save:
                _save_finished_runs(project)
        except (FedmddError, OSError) as error:
            raise FedmddError(
                f"{error}\nThe results could not be saved, so nothing was removed. "
                f"To discard them: {project.down_command} --no-save"
            ) from error
        project.remove()
    stderr.print(f"Removed the federation {project.name}.")


def _save_finished_runs(project: "Project") -> None:
    """Save each finished run of `project` that is not yet saved, and print the state of unfinished ones."""
    from fedmdd_deploy.results import list_unsaved_runs, save_run

    for run in list_unsaved_runs(project):
        if run["state"] == "finished":
            stderr.print(f"Saved run {run['id']} in {save_run(project, run['id'])}.")
        else:
            stderr.print("Run {id} has no model: it is {state}, at round {round} of {rounds}.".format(**run))
