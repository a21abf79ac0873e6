"""`fedmdd data`: create, check and split directories of recordings."""

from pathlib import Path
from typing import Annotated

import typer

import fedmdd
from fedmdd.cli.options import DataArgument, JsonOption, NodeHomeOption, SchemeOption, SeedOption, StudyOption
from fedmdd.cli.output import print_json, show_progress_bar, stderr, stdout
from fedmdd.default_directories import DEFAULT_NODE_HOME
from fedmdd_common.errors import FedmddError

app = typer.Typer(no_args_is_help=True, help="Make, check and split directories of recordings.")


@app.command("check")
def check_data(
    data: DataArgument,
    study: StudyOption = None,
    as_json: JsonOption = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a page with spectra.")] = None,
    home: NodeHomeOption = DEFAULT_NODE_HOME,
) -> None:
    """Report which subjects and recordings will be used, which will not, and how to fix them."""
    from fedmdd.api.data_check.summary import format_data_check

    with show_progress_bar() as progress:
        result = fedmdd.check(data, study=study, html=html, home=home, progress=progress)
    if as_json:
        print_json(result.to_json())
    else:
        stdout.print(
            format_data_check(result).encode(stdout.encoding, "backslashreplace").decode(stdout.encoding)
        )
    if html:
        stderr.print(f"Wrote {html}.")
    if not result.people:
        raise FedmddError(f"{data} has no usable subject.")


@app.command("init")
def init_subject_table(
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="A directory of recordings.", show_default=False)
    ],
) -> None:
    """Draft DIR/subjects.csv from the names of the recordings."""
    from fedmdd_common.datasets.cohort.draft import draft_table
    from fedmdd_common.datasets.cohort.read import find_subject_tables
    from fedmdd_common.storage.spreadsheets import encode_csv

    if existing_tables := find_subject_tables(directory):
        raise FedmddError(f"{existing_tables[0]} already exists. Move it away to draft another.")
    table = draft_table(directory)
    content = encode_csv(table)
    with (directory / "subjects.csv").open("xb") as file:
        file.write(content)
    subject_ids, labelled_ids = {row[0] for row in table[1:]}, {row[0] for row in table[1:] if row[1]}
    stdout.print(
        f"Drafted {directory / 'subjects.csv'}: {len(table) - 1} recordings of {len(subject_ids)} subjects, "
        f"{len(subject_ids - labelled_ids)} without a label.\nSubjects and labels are guessed from names. "
        "Give each subject one id and the right label, then run `fedmdd data check`."
    )


@app.command("synth")
def synthesize_data(
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="A new or empty directory.", show_default=False)
    ],
    subjects: Annotated[int, typer.Option(min=2, max=19_998, help="How many subjects.")] = 80,
    hospitals: Annotated[
        int,
        typer.Option(
            min=0, max=1000, metavar="N", help="How many differing hospitals; 0 for MODMA's formats."
        ),
    ] = 0,
    effect: Annotated[
        float,
        typer.Option(min=0, max=10, help="How far the classes differ; 0 for not at all."),
    ] = 1.0,
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same recordings.")] = 0,
    eeg_seconds: Annotated[int, typer.Option(min=0, max=7200, help="Length of each EEG; 0 for none.")] = 60,
    audio_files: Annotated[int, typer.Option(min=0, max=99, help="Audio files per subject; 0 for none.")] = 3,
    audio_seconds: Annotated[int, typer.Option(min=1, max=600, help="Length of each audio file.")] = 5,
    response_effect: Annotated[
        float | None,
        typer.Option(
            min=0, max=10, help="Add arms and a visit at week 8. How far responders differ at baseline."
        ),
    ] = None,
    follow_up_effect: Annotated[
        float, typer.Option(min=0, max=10, help="How far responders differ at week 8.")
    ] = 1.0,
) -> None:
    """Write a synthetic cohort, in MODMA's file formats or as several hospitals would record it."""
    with show_progress_bar() as progress:
        fedmdd.synthesize(
            directory,
            subjects=subjects,
            hospitals=hospitals,
            effect=effect,
            seed=seed,
            eeg_seconds=eeg_seconds,
            audio_files=audio_files,
            audio_seconds=audio_seconds,
            response_effect=response_effect,
            follow_up_effect=follow_up_effect,
            progress=progress,
        )
    stdout.print(f"Wrote {subjects} synthetic subjects to {directory}.")


@app.command("split")
def split_data(
    data: DataArgument,
    directory: Annotated[Path, typer.Option("--out", metavar="DIR", help="A new or empty directory.")],
    sites: Annotated[
        int | None, typer.Option(min=1, max=1000, help="How many sites, unless --scheme site decides.")
    ] = None,
    scheme: SchemeOption = "iid",
    seed: SeedOption = None,
    study: StudyOption = None,
) -> None:
    """Copy the usable subjects into one self-contained DATA directory for each site."""
    from fedmdd_common.datasets.cohort.read import read_cohort

    with show_progress_bar() as progress:
        class_counts_by_directory = fedmdd.split(
            data, sites=sites, out=directory, scheme=scheme, study=study, seed=seed, progress=progress
        )
    for site_directory, class_counts in class_counts_by_directory.items():
        site_suffix = f" ({read_cohort(site_directory).subjects[0].site})" if scheme == "site" else ""
        counts_text = ", ".join(f"{count} {class_name}" for class_name, count in class_counts.items())
        stdout.print(f"{site_directory}{site_suffix}: {counts_text}")


@app.command("fetch")
def fetch_weights(
    directory: Annotated[
        Path | None, typer.Option("--out", metavar="DIR", help="Write a copy here, for FEDMDD_WEIGHTS.")
    ] = None,
) -> None:
    """Download the weights of the pretrained speech encoders, unless this machine has them."""
    from fedmdd_common.signals.speech.pretrained import list_pinned_weights
    from fedmdd_common.storage.weight_files import copy_weights, locate_weights

    for weights in list_pinned_weights():
        path = copy_weights(weights, directory) if directory else locate_weights(weights, download=True)
        stdout.print(f"The weights of {weights.repository} are at {path}.")
