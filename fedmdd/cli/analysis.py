"""`fedmdd biomarkers` and `fedmdd analyze`."""

from pathlib import Path
from typing import Annotated

import typer

import fedmdd
from fedmdd.cli.evaluate import OutputDirectoryOption
from fedmdd.cli.options import DataArgument, JsonOption, StudyOption
from fedmdd.cli.output import print_json, print_table, show_progress_bar, stderr, stdout

app = typer.Typer()


@app.command("biomarkers")
def write_biomarkers(
    data: DataArgument,
    out: Annotated[
        Path, typer.Option(metavar="FILE.csv", help="The table to write, with a row for each subject.")
    ],
    study: StudyOption = None,
) -> None:
    """Write each subject's EEG and speech biomarkers, and print their split-half reliability."""
    with show_progress_bar() as progress:
        result = fedmdd.biomarkers(data, out=out, study=study, progress=progress)
    header, *rows = result.list_reliability_rows()
    print_table([name.capitalize() for name in header], rows)
    stdout.print(
        f"Wrote {len(result.values)} subjects to {out}. It names them, so keep it inside the hospital."
    )


@app.command("analyze")
def run_analysis(
    data: DataArgument, out: OutputDirectoryOption, study: StudyOption = None, as_json: JsonOption = False
) -> None:
    """Estimate the adjusted effect of the diagnosis, or of a score, on each biomarker."""
    from fedmdd_common.reports.analysis import format_analysis_headline

    with show_progress_bar() as progress:
        analysis = fedmdd.analyze(data, out=out, study=study, progress=progress)
    for note in analysis.notes:
        stderr.print(f"Note: {note}")
    if as_json:
        print_json(analysis.to_json())
    else:
        stdout.print(f"{format_analysis_headline(analysis)}\nReport: {out / 'report.html'}")
