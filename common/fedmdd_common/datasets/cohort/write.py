"""Writing of a subset of a cohort as a separate DATA directory."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import tomli_w

from fedmdd_common.data_settings import SETTINGS_FILE, TABLE_SETTING_KEYS
from fedmdd_common.datasets.cohort.builder import MISSING_AGE_CODE
from fedmdd_common.datasets.cohort.files import get_recording_columns
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals import SIGNALS
from fedmdd_common.storage.directories import require_outside_data
from fedmdd_common.storage.spreadsheets import encode_records
from fedmdd_common.subjects import SYNTHETIC_MARKER, Cohort, Subject, Visit


def write_cohort(subjects: Sequence[Subject], directory: Path, *, source: Cohort, copy: bool) -> None:
    """Write `subjects` of the cohort `source` as a subject table and settings in `directory`.

    With `copy`, the recordings are copied too. Otherwise the table lists their original paths. Raises
    `FedmddError` unless `directory` is new or empty, and outside the directory of `source`.
    """
    require_new_directory(directory, outside=source.directory)
    directory.mkdir(parents=True, exist_ok=True)
    records = [
        record
        for subject_number, subject in enumerate(subjects, 1)
        # Numbered, because an id need not be a valid file name.
        for record in _build_records(
            subject,
            partial(_copy_recording, directory=directory, subject_number=f"{subject_number:04}")
            if copy
            else lambda path, signal: path.absolute(),
        )
    ]

    # The table is in UTF-8, with its labels already mapped. Numbered classes must stay numbers.
    settings = source.settings.model_dump(
        exclude=TABLE_SETTING_KEYS - {"missing"}, exclude_unset=True, exclude_none=True
    )
    if numeric_labels := {label: label for subject in subjects if (label := subject.label or "").isdigit()}:
        settings["labels"] = numeric_labels
    if any(
        subject.age == int(MISSING_AGE_CODE) for subject in subjects
    ):  # among fewer subjects, it might be taken for a code
        settings["missing"] = source.settings.missing
    if settings:
        (directory / SETTINGS_FILE).write_text(tomli_w.dumps(settings), encoding="utf-8")
    if source.synthetic:
        shutil.copyfile(source.directory / SYNTHETIC_MARKER, directory / SYNTHETIC_MARKER)
    # Written last, so that an incomplete directory is not valid DATA.
    (directory / "subjects.csv").write_bytes(
        encode_records(records, ["subject", "label", *get_recording_columns().values()])
    )


def _build_records(
    subject: Subject, locate_recording: Callable[[Path, str], Path]
) -> Iterator[dict[str, Any]]:
    """Yield the cells by header of a row for each recording of `subject`, or each visit without one."""
    locations = {
        path: locate_recording(path, signal).as_posix()
        for signal, paths in subject.recordings.items()
        for path in paths
    }
    visits = subject.visits or {
        "": Visit(subject.recordings, subject.label, subject.scores, subject.values, subject.recording_date)
    }
    for name, visit in visits.items():
        cells = {
            "subject": subject.id,
            "visit": name or None,
            "label": visit.label,
            "site": subject.site,
            "age": subject.age,
            "sex": subject.sex,
            "recording_date": visit.recording_date,
            **visit.scores,
            **visit.values,
        }
        recording_cells = [
            {SIGNALS[signal].column: locations[path]}
            for signal, paths in visit.recordings.items()
            for path in paths
            if path in locations
        ]
        for recording_cell in recording_cells or [{}]:
            yield {header: cell for header, cell in cells.items() if cell is not None} | recording_cell


def require_new_directory(directory: Path, *, outside: Path | None = None) -> None:
    """Raise `FedmddError` if `directory` is inside `outside`, or exists and is not an empty directory."""
    if outside:
        require_outside_data(directory, outside)
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise FedmddError(
            f"{directory} already exists and is not an empty directory. Choose another, or remove it."
        )


def _copy_recording(path: Path, signal: str, directory: Path, subject_number: str) -> Path:
    """Copy the recording `path` and its sidecar files into a subject's subdirectory of `directory`.

    Return the copy's path relative to `directory`. `subject_number` names the subdirectory. The files keep
    their names, because they may refer to each other, so a name collision adds a numbered subdirectory.
    """
    files, subject_directory = (
        [path, *SIGNALS[signal].find_sidecar_files(path)],
        Path(SIGNALS[signal].column, subject_number),
    )
    # A recording format that is a directory, such as .mff, keeps that directory's name.
    container_name = (
        path.parent.name if path.parent.suffix.lower() == SIGNALS[signal].get_format_suffix(path) else ""
    )
    target, attempt = subject_directory / container_name, 1
    while any((directory / target / file.name).exists() for file in files):
        attempt += 1
        target = subject_directory / str(attempt) / container_name
    (directory / target).mkdir(parents=True, exist_ok=True)
    for file in reversed(files):  # of two sidecars with one name, the nearer one applies
        shutil.copyfile(file, directory / target / file.name)
    return target / path.name
