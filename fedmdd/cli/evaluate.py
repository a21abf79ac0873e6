"""`fedmdd evaluate`, `fedmdd reproduce` and `fedmdd score`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import fedmdd
from fedmdd.cli.options import (
    DataArgument,
    JsonOption,
    ModelArgument,
    NodeHomeOption,
    RoundsOption,
    SeedOption,
    SitesOption,
    StudyOption,
)
from fedmdd.cli.output import print_json, print_table, show_progress_bar, stderr, stdout
from fedmdd.default_directories import DEFAULT_NODE_HOME
from fedmdd_common.config.schemes import PartitionScheme

app = typer.Typer()
OutputDirectoryOption = Annotated[
    Path, typer.Option("--out", metavar="DIR", help="The directory for the report, CSV and JSON.")
]
RepeatsOption = Annotated[int, typer.Option(min=1, max=1000, help="Repeats, each with new folds and sites.")]
WorkersOption = Annotated[
    int | None,
    typer.Option(min=1, max=256, help="Parallel training runs.", show_default="one per core, up to 8"),
]
ShuffledOption = Annotated[bool, typer.Option("--shuffled", help="Add a control with shuffled labels.")]
_MODES = ("pooled", "federated", "alone")
_STRATEGIES = ("fedavg", "fedprox", "fedadam", "fedavgm")


@app.command("evaluate")
def evaluate_study(
    data: DataArgument,
    output_directory: OutputDirectoryOption,
    sites: Annotated[
        int | None, typer.Option(min=1, max=1000, help="How many sites.", show_default="4")
    ] = None,
    modes: Annotated[str, typer.Option(metavar="LIST", help="The modes to compare.")] = ",".join(_MODES),
    repeats: RepeatsOption = 1,
    folds: Annotated[
        int | None,
        typer.Option(min=2, help="Folds of subjects.", show_default="5; with --scheme site, one per site"),
    ] = None,
    scheme: Annotated[
        PartitionScheme,
        typer.Option(help="How the sites differ; site takes them from the table."),
    ] = "iid",
    strategies: Annotated[
        str | None,
        typer.Option(metavar="LIST", help=f"Also federate with: {', '.join(_STRATEGIES)}, or all."),
    ] = None,
    shuffled: ShuffledOption = False,
    study: StudyOption = None,
    rounds: RoundsOption = None,
    seed: SeedOption = None,
    workers: WorkersOption = None,
    as_json: JsonOption = False,
) -> None:
    """Cross-validate by subject: pooled, federated and each site alone, against simple baselines."""
    with show_progress_bar() as progress:
        evaluation = fedmdd.evaluate(
            data,
            out=output_directory,
            sites=sites,
            modes=_parse_name_list(modes, _MODES),
            repeats=repeats,
            folds=folds,
            scheme=scheme,
            strategies=[] if strategies is None else _parse_name_list(strategies, _STRATEGIES),
            shuffled=shuffled,
            study=study,
            rounds=rounds,
            seed=seed,
            workers=workers,
            progress=progress,
        )
    _print_evaluation(evaluation, output_directory, as_json=as_json)


@app.command("reproduce")
def reproduce_paper(
    data: DataArgument,
    output_directory: OutputDirectoryOption,
    sites: SitesOption = 4,
    repeats: RepeatsOption = 1,
    folds: Annotated[int, typer.Option(min=2, help="Folds of subjects, and of windows.")] = 5,
    scheme: Annotated[
        Literal["size-skew", "label-skew"], typer.Option(help="How the non-IID sites differ.")
    ] = "size-skew",
    shuffled: ShuffledOption = False,
    study: StudyOption = "gupta-2024",
    rounds: RoundsOption = None,
    seed: SeedOption = None,
    workers: WorkersOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run the comparison of Gupta et al. (2024), split by subject and, with leakage, by window."""
    with show_progress_bar() as progress:
        evaluation = fedmdd.reproduce(
            data,
            out=output_directory,
            sites=sites,
            repeats=repeats,
            folds=folds,
            scheme=scheme,
            shuffled=shuffled,
            study=study,
            rounds=rounds,
            seed=seed,
            workers=workers,
            progress=progress,
        )
    _print_evaluation(evaluation, output_directory, as_json=as_json)


@app.command("score")
def score_model(
    model: ModelArgument,
    data: DataArgument,
    output_directory: Annotated[
        Path | None, typer.Option("--out", metavar="DIR", help="Also write a report, CSV and JSON.")
    ] = None,
    alone: Annotated[bool, typer.Option(help="Compare with a model trained on DATA alone.")] = True,
    folds: Annotated[int, typer.Option(min=2, help="Folds for the model of DATA alone.")] = 5,
    home: NodeHomeOption = DEFAULT_NODE_HOME,
    workers: WorkersOption = None,
    as_json: JsonOption = False,
) -> None:
    """Evaluate a saved model on the unseen subjects in DATA, against a model trained on DATA alone."""
    with show_progress_bar() as progress:
        evaluation = fedmdd.score(
            model,
            data,
            out=output_directory,
            alone=alone,
            folds=folds,
            home=home,
            workers=workers,
            progress=progress,
        )
    _print_evaluation(evaluation, output_directory, as_json=as_json)


def _parse_name_list(text: str, all_names: tuple[str, ...]) -> list[Any]:
    """Return the distinct lower-case names in the comma-separated `text`, or `all_names` if it is "all"."""
    names = list(dict.fromkeys(name.strip().lower() for name in text.split(",")))
    return list(all_names) if names == ["all"] else names


def _print_evaluation(
    evaluation: "fedmdd.Evaluation", output_directory: Path | None, *, as_json: bool
) -> None:
    from fedmdd_common.reports import evaluation_tables

    for note in evaluation.notes:
        stderr.print(f"Note: {note}")
    if as_json:
        print_json(evaluation.to_json())
        return
    stdout.print(f"{evaluation_tables.format_heading(evaluation)} Intervals are 95%, over subjects.")
    if evaluation.leaking:
        stdout.print(f"Balanced accuracy. {evaluation.leaking.warning}")
        tables = [evaluation_tables.build_paper_rows(evaluation)]
    else:
        metric_names = (
            evaluation.task.report_columns.headline
            if evaluation.design
            else evaluation.task.report_columns.subgroup
        )
        tables = [
            evaluation_tables.build_result_rows(evaluation, metric_names),
            evaluation_tables.build_pooled_rows(evaluation),
            evaluation_tables.build_difference_rows(evaluation),
        ]
    for header, *rows in tables:
        if rows:
            print()
            print_table(header, rows)
    if output_directory:
        stdout.print(f"\nReport: {output_directory / 'report.html'}")
