"""`fedmdd demo` and `fedmdd simulate`."""

from pathlib import Path
from typing import Annotated

import typer

import fedmdd
from fedmdd.cli.options import (
    DataArgument,
    JsonOption,
    RoundsOption,
    RunDirectoryOption,
    SchemeOption,
    SeedOption,
    SitesOption,
    StudyOption,
)
from fedmdd.cli.output import print_summary, show_progress_bar

app = typer.Typer()


@app.command("demo")
def run_demo(
    out: RunDirectoryOption = Path("fedmdd-demo"),
    study: StudyOption = None,
    rounds: RoundsOption = None,
    seed: SeedOption = None,
    effect: Annotated[
        float, typer.Option(min=0, max=10, help="How far the classes differ; 0 for not at all.")
    ] = 1,
    as_json: JsonOption = False,
) -> None:
    """Train four hospitals together on synthetic EEG and speech."""
    with show_progress_bar() as progress:
        summary = fedmdd.demo(
            out=out, effect=effect, study=study, rounds=rounds, seed=seed, progress=progress
        )
    print_summary(summary, out, as_json=as_json)


@app.command("simulate")
def run_simulation(
    data: DataArgument,
    out: RunDirectoryOption,
    sites: SitesOption = 4,
    scheme: SchemeOption = "iid",
    cross_validate: Annotated[
        bool, typer.Option(help="Cross-validate, then train on every subject. Best for a small cohort.")
    ] = False,
    study: StudyOption = None,
    rounds: RoundsOption = None,
    seed: SeedOption = None,
    as_json: JsonOption = False,
) -> None:
    """Split DATA between sites, and train them together over gRPC on this machine."""
    with show_progress_bar() as progress:
        summary = fedmdd.simulate(
            data,
            out=out,
            sites=sites,
            scheme=scheme,
            cross_validate=cross_validate,
            study=study,
            rounds=rounds,
            seed=seed,
            progress=progress,
        )
    print_summary(summary, out, as_json=as_json)
