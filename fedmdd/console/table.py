"""The page on which a data manager says what the table's columns and codes, and the EEG channels, mean."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request, Response

from fedmdd.console.rendering import WorkspaceDependency, render_console_page
from fedmdd_client.governance import decisions
from fedmdd_common.config.study import DEPRESSION_CLASSES
from fedmdd_common.data_settings import DataSettings
from fedmdd_common.datasets.cohort.bids import PARTICIPANTS_FILE
from fedmdd_common.datasets.cohort.cells import is_blank, strip_zero_decimals
from fedmdd_common.datasets.cohort.columns import STANDARD_COLUMNS
from fedmdd_common.datasets.cohort.files import get_recording_columns
from fedmdd_common.datasets.cohort.modma import find_modma_tables
from fedmdd_common.datasets.cohort.read import find_subject_tables, read_cohort
from fedmdd_common.datasets.cohort.sheet import read_raw_rows
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals.eeg.preview import list_channel_names
from fedmdd_common.signals.eeg.readers.channels import normalize_electrode_name, parse_channel_name
from fedmdd_common.signals.eeg.settings import CANDIDATE_CHANNELS
from fedmdd_common.subjects import Cohort, merge_similar_problems
from fedmdd_common.tasks.labels import get_diagnosis

router = APIRouter()
_TABLES = ("columns", "labels", "sex", "channels")
_UNUSED = "(not used)"  # a form omits an empty value, which disables a column
_PREVIEW_ROW_COUNT, _MAX_CODE_COUNT, _MAX_CHANNEL_COUNT, _MAX_OPENED_FILE_COUNT = 8, 30, 64, 100


@router.get("/table")
def render_table_page(request: Request, workspace: WorkspaceDependency, preview: bool = False) -> Response:
    """Render the stored choices and their result or, with `preview`, those in the query."""
    stored = decisions.read_decisions(workspace.home)
    draft = stored.model_copy(update={"tables": _parse_choices(request.query_params)}) if preview else stored
    directory, cohort, error = workspace.data_directory, None, ""
    settings = draft.apply_to_settings(directory)
    try:
        cohort = workspace.exclude_withdrawn(read_cohort(directory, settings=settings))
    except FedmddError as cohort_error:
        error = str(cohort_error)
    tables = [
        *find_subject_tables(directory),
        *directory.glob(PARTICIPANTS_FILE),
        *find_modma_tables(directory),
    ]
    header, *rows = (tables and read_raw_rows(tables[0], settings)) or [[]]
    columns = dict(cohort.columns) if cohort else settings.columns

    def list_codes(column: str) -> list[tuple[str, int]]:
        indices = [index for index, name in enumerate(header) if name and name == columns.get(column)]
        cells = (strip_zero_decimals(row[index]) for row in rows for index in indices if index < len(row))
        return Counter(cell for cell in cells if not is_blank(cell)).most_common(_MAX_CODE_COUNT)

    return render_console_page(
        request,
        "table.html",
        error=error,
        cohort=cohort,
        subjects=cohort.subjects[:_PREVIEW_ROW_COUNT] if cohort else (),
        class_counts=Counter(
            subject.label or get_diagnosis(subject).upper() or "no label"
            for subject in (cohort.subjects if cohort else ())
        ),
        problems=merge_similar_problems(cohort.problems)[:_PREVIEW_ROW_COUNT] if cohort else (),
        header=[*filter(None, header)],
        columns={
            name: columns.get(name, "")
            for name in (*STANDARD_COLUMNS[:2], *get_recording_columns().values(), *STANDARD_COLUMNS[2:])
        },
        codes={
            "labels": list_codes("label"),
            "sex": list_codes("sex"),
            "channels": _list_unknown_channels(cohort, settings) if cohort else [],
        },
        options={"labels": DEPRESSION_CLASSES, "sex": ("F", "M"), "channels": CANDIDATE_CHANNELS},
        choices={
            f"{table}.{key}": value or _UNUSED
            for table, entries in draft.tables.items()
            for key, value in entries.items()
        },
        unused=_UNUSED,
        has_changes=draft != stored,
    )


@router.post("/table")
def save_table_choices(request: Request, workspace: WorkspaceDependency) -> dict[str, Any]:
    """Store the choices in the query in place of the earlier ones, if the table can be read with them."""
    choices, directory = _parse_choices(request.query_params), workspace.data_directory
    read_cohort(directory, settings=decisions.Decisions(tables=choices).apply_to_settings(directory))

    def replace_choices(stored: decisions.Decisions) -> None:
        stored.tables.clear()
        stored.tables.update(choices)

    decisions.update_decisions(workspace.home, replace_choices, kind="table", by=workspace.actor)
    return {"url": "/"}


def _parse_choices(query: Mapping[str, str]) -> dict[str, dict[str, str]]:
    """Return the non-empty fields "TABLE.KEY" of `query` as tables of the data settings."""
    tables: dict[str, dict[str, str]] = {}
    for name, value in query.items():
        table, _, key = name.partition(".")
        if table in _TABLES and key and value:
            tables.setdefault(table, {})[key] = "" if value == _UNUSED else value
    return tables


def _list_unknown_channels(cohort: Cohort, settings: DataSettings) -> list[tuple[str, int]]:
    """Return the channel names that are no standard electrode, each with its number of recordings."""
    known, counts = set(map(normalize_electrode_name, CANDIDATE_CHANNELS)), Counter[str]()
    paths = [path for subject in cohort.subjects for path in subject.recordings.get("eeg", ())]
    for path in paths[:: 1 + len(paths) // _MAX_OPENED_FILE_COUNT]:
        with suppress(Exception):  # the data check reports a file that cannot be opened
            counts.update(
                name
                for name in list_channel_names(path, settings)
                if parse_channel_name(name)[0] not in known and not name.endswith("Annotations")
            )
    return list(counts.items())[:_MAX_CHANNEL_COUNT]
