"""Reading of a BIDS EEG dataset: `participants.tsv`, `phenotype/` and `sub-*/[ses-*/]eeg`.

A recording's sidecar files are read later, with the recording.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedmdd_common.data_settings import SETTINGS_FILE
from fedmdd_common.datasets.cohort.builder import CohortBuilder
from fedmdd_common.datasets.cohort.cells import normalise_name, strip_zero_decimals
from fedmdd_common.datasets.cohort.covariates import SEX_SPELLINGS
from fedmdd_common.datasets.cohort.exclusions import ExclusionCell, parse_yes_no
from fedmdd_common.datasets.cohort.files import find_recordings, is_system_file
from fedmdd_common.datasets.cohort.sheet import Sheet, read_sheet
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals.eeg.readers.sidecars import read_json
from fedmdd_common.tasks.labels import parse_depression_class

PARTICIPANTS_FILE = "participants.tsv"
_RESTING_TASK = re.compile(r"^rest|rest$|resting|eyes|^(rs)?e[co]$|^rs(eeg)?$")


def read_bids(directory: Path, builder: CohortBuilder) -> None:
    """Add the table rows and resting-state EEG recordings of the BIDS dataset `directory` to `builder`."""
    subject_directories = [path for path in sorted(directory.glob("sub-*")) if path.is_dir()]
    directory_names = {subject_directory.name for subject_directory in subject_directories}
    names_by_key = {
        _normalise_participant_id(subject_directory.name): subject_directory.name
        for subject_directory in subject_directories
    }

    def resolve_id(table_id: str) -> str | None:
        """Return the name of the `sub-*` directory that `table_id` refers to, or None."""
        return (
            table_id if table_id in directory_names else names_by_key.get(_normalise_participant_id(table_id))
        )

    for sheet in _read_sheets(directory, builder):
        for row in sheet.rows:
            builder.add_row(row, resolve_id(row.cells.get("subject", "")))
        builder.add_exclusions(
            replace(cell, subject_id=resolve_id(cell.subject_id) or cell.subject_id)
            for cell in sheet.exclusion_cells
        )
    for subject_directory in subject_directories:
        _add_session_rows(subject_directory, builder)
    paths_by_directory = {
        subject_directory: [
            path
            for eeg_directory in (subject_directory / "eeg", *sorted(subject_directory.glob("*/eeg")))
            for path in find_recordings(eeg_directory, "eeg", on_unsupported=builder.report_unsupported_file)
        ]
        for subject_directory in subject_directories
    }
    resting_tasks = _select_resting_tasks(
        {_get_task_name(path) for paths in paths_by_directory.values() for path in paths}, directory, builder
    )
    for subject_directory, paths in paths_by_directory.items():
        builder.add_recordings(
            subject_directory.name, "eeg", [path for path in paths if _get_task_name(path) in resting_tasks]
        )


def _add_session_rows(subject_directory: Path, builder: CohortBuilder) -> None:
    """Add the rows of a subject's `_sessions.tsv`, if there is one, as their visits."""
    if not (table := subject_directory / f"{subject_directory.name}_sessions.tsv").is_file():
        return
    settings = builder.settings.model_copy(
        update={"columns": {**builder.settings.columns, "subject": "session_id", "visit": ""}}
    )
    sheet = read_sheet(table, settings, allow_subject_only=True)
    builder.add_exclusions(replace(cell, subject_id=subject_directory.name) for cell in sheet.exclusion_cells)
    for row in sheet.rows:
        builder.add_row(
            replace(row, cells=row.cells | {"visit": row.cells.get("subject", "")}), subject_directory.name
        )


def _read_sheets(directory: Path, builder: CohortBuilder) -> Iterator[Sheet]:
    """Yield `participants.tsv`, then each phenotype table. An unreadable phenotype table is a warning."""
    yield _read_sheet_with_levels(directory / PARTICIPANTS_FILE, builder)
    for table in sorted(directory.glob("phenotype/*.tsv")):
        try:
            if not is_system_file(table.name):
                yield _read_sheet_with_levels(table, builder)
        except FedmddError as error:
            builder.report_problem("warning", f"A phenotype table is not used. {error}")


def _read_sheet_with_levels(table: Path, builder: CohortBuilder) -> Sheet:
    """Read the BIDS `table`, and decode its label, sex and exclusion codes by its JSON sidecar.

    A code is replaced by its description under the sidecar's "Levels". The table's headers and problems are
    recorded in `builder`.
    """
    instrument = "" if table.name == PARTICIPANTS_FILE else table.stem
    sheet = builder.load_table(table, instrument=instrument, allow_subject_only=True)
    sidecar_path = table.with_suffix(".json")
    sidecar = read_json(sidecar_path) if sidecar_path.exists() else {}
    label_levels, sex_levels = (
        _parse_levels(sidecar.get(sheet.columns.get(key, ""))) for key in ("label", "sex")
    )
    replacements = {
        # A level is often a sentence, so it replaces a code only if that is a number or it means HC or MDD.
        "label": {
            code: parse_depression_class(level) or level
            for code, level in label_levels.items()
            if code not in map(normalise_name, builder.settings.labels)
            and (code.isdigit() or parse_depression_class(level))
        },
        "sex": {code: level for code, level in sex_levels.items() if level.casefold() in SEX_SPELLINGS},
    }
    rows = []
    for row in sheet.rows:
        cells = {
            key: replacements.get(key, {}).get(normalise_name(text), text) for key, text in row.cells.items()
        }
        rows.append(replace(row, cells=cells))
    exclusion_cells = [_decode_exclusion(cell, sidecar.get(cell.header)) for cell in sheet.exclusion_cells]
    return replace(sheet, rows=rows, exclusion_cells=exclusion_cells)


def _decode_exclusion(cell: ExclusionCell, sidecar_entry: Any) -> ExclusionCell:
    """Return `cell` with its code replaced by the code's description, if that means yes or no.

    The description is under "Levels" in `sidecar_entry`, the column's entry in the BIDS JSON sidecar.
    Otherwise `cell` is returned unchanged.
    """
    level = _parse_levels(sidecar_entry).get(normalise_name(cell.text), "")
    return cell if parse_yes_no(level) is None else replace(cell, text=level)


def _parse_levels(sidecar_entry: Any) -> dict[str, str]:
    """Return the description of each level in a column's `sidecar_entry`, by normalised code."""
    levels = sidecar_entry.get("Levels") if isinstance(sidecar_entry, dict) else None
    return {
        normalise_name(strip_zero_decimals(code)): str(
            level.get("Description", code) if isinstance(level, dict) else level
        ).strip()
        for code, level in (levels.items() if isinstance(levels, dict) else ())
    }


def _select_resting_tasks(tasks: set[str], directory: Path, builder: CohortBuilder) -> set[str]:
    """Return those of `tasks` to use: the `bids_task` setting, the resting-state ones, or the only one.

    Raises `FedmddError` if there are tasks and none qualifies.
    """
    configured_task, task_list = builder.settings.bids_task, ", ".join(sorted(tasks))
    selected_tasks = (
        tasks & {configured_task.lower()} if configured_task else set(filter(_RESTING_TASK.search, tasks))
    )
    if not (selected_tasks or configured_task) and len(tasks) == 1:
        if tasks != {"unnamed"}:
            builder.report_problem(
                "warning",
                f"The only task, {task_list}, is not named as a resting task. To confirm it, "
                f"set bids_task in {SETTINGS_FILE}.",
            )
        return tasks
    if tasks and not selected_tasks:
        raise FedmddError(
            f"{directory} has the tasks {task_list}. Name the resting one as bids_task in {SETTINGS_FILE}."
        )
    if tasks - selected_tasks:
        builder.report_problem(
            "note",
            f"Only the task {', '.join(sorted(selected_tasks))} is used, "
            f"not {', '.join(sorted(tasks - selected_tasks))}.",
        )
    return selected_tasks


def _get_task_name(path: Path) -> str:
    """Return the lower-case BIDS task in the name of `path` or of its parent, or "unnamed"."""
    match = re.search(r"task-([^_/]+)", f"{path.name}/{path.parent.name}")
    return match[1].lower() if match else "unnamed"


def _normalise_participant_id(participant_id: str) -> str:
    return normalise_name(participant_id.lower().removeprefix("sub-"))
