"""Checking and writing an evaluation's output directory."""

from pathlib import Path

from fedmdd.arguments import PathLike
from fedmdd_common.evaluation.results import Evaluation
from fedmdd_common.reports import evaluation_tables
from fedmdd_common.reports.evaluation import build_evaluation_files
from fedmdd_common.storage.directories import (
    archive_existing_outputs,
    require_outside_data,
    require_writable_directory,
)
from fedmdd_common.storage.files import write_atomically
from fedmdd_common.storage.spreadsheets import encode_csv

_OUTPUT_FILE_NAMES = (
    "evaluation.json",
    "results.csv",
    "differences.csv",
    "predictions.csv",
    "paper.csv",
    "table-1.csv",
    "flow.csv",
    "report.html",
)


def check_output_directory(output_directory: PathLike | None, *, data: PathLike) -> None:
    """Create `output_directory` and check that it is writable, or do nothing if it is None.

    Raise `FedmddError` if it is inside the directory `data`, and `OSError` if it is not writable.
    """
    if output_directory is not None:
        require_outside_data(Path(output_directory), Path(data))
        require_writable_directory(Path(output_directory))


def write_evaluation(evaluation: Evaluation, output_directory: PathLike | None) -> None:
    """Write the report, CSV tables and JSON of `evaluation` to `output_directory`, unless that is None.

    Existing results are moved to `earlier/`. `predictions.csv` names subjects, so only its owner can read it.
    """
    if output_directory is None:
        return
    directory = Path(output_directory)
    archive_existing_outputs(directory, _OUTPUT_FILE_NAMES)
    for file_name, content in build_evaluation_files(evaluation).items():
        write_atomically(directory / file_name, content)
    write_atomically(
        directory / "predictions.csv",
        encode_csv(evaluation_tables.iter_prediction_csv_rows(evaluation)),
        private=True,
    )
    if evaluation.leaking:
        write_atomically(
            directory / "paper.csv", encode_csv(evaluation_tables.iter_paper_csv_rows(evaluation))
        )
