"""Reading of a DATA directory whose subject table lists the recordings."""

import os
import re
from functools import cache
from pathlib import Path

from fedmdd_common.datasets.cohort.builder import CohortBuilder
from fedmdd_common.datasets.cohort.cells import is_blank, normalise_name
from fedmdd_common.datasets.cohort.files import detect_signal, find_recordings, get_recording_columns
from fedmdd_common.signals import SIGNALS


def read_table(table: Path, builder: CohortBuilder) -> None:
    """Add the rows of the subject table `table`, and the recordings that they list, to `builder`.

    If the table has no column of recordings, a file belongs to the id that starts its name. Other recordings
    under the table's directory are reported to `builder` as warnings.
    """
    resolver, ids_by_key = _PathResolver(table.parent), dict[str, str]()
    listed_paths = {Path(sample.file) for sample in builder.settings.interviewers}
    sheet = builder.load_table(table)
    builder.add_exclusions(sheet.exclusion_cells)
    for row in sheet.rows:
        if subject_id := builder.add_row(row):
            ids_by_key[normalise_name(subject_id)] = subject_id
        for signal, column in get_recording_columns().items():
            if is_blank(cell := row.cells.get(column, "")):
                continue
            try:
                path = resolver.resolve_path(cell)
            except UnicodeEncodeError:
                message = f"lists {cell}, which this system's locale cannot encode. Set LANG=C.UTF-8."
                builder.report_problem("error", message, table, subject_id)
                continue
            is_directory = os.access(path, os.F_OK) and path.is_dir()
            paths = (
                find_recordings(path, signal, on_unsupported=builder.report_unsupported_file)
                if is_directory
                else [path]
            )
            if not paths:
                builder.report_problem(
                    "error", f"holds no {SIGNALS[signal].title} file that can be read.", path, subject_id
                )
            if subject_id:
                builder.add_recordings(subject_id, signal, paths, row.cells.get("visit", ""))
            listed_paths.update(paths)
    unlisted_paths = [
        path for path in find_recordings(table.parent) if path not in listed_paths and path != table
    ]
    lists_recordings = not sheet.columns.keys().isdisjoint(get_recording_columns().values())
    hint = (
        ""
        if lists_recordings
        else " Start its name with its subject's id, or list it in a column eeg or audio."
    )
    for path in unlisted_paths:
        owner_id = None if lists_recordings else _find_owner(path.relative_to(table.parent), ids_by_key)
        if owner_id and (file_signal := detect_signal(path)):
            builder.add_recordings(owner_id, file_signal, [path])
        else:
            builder.report_problem(
                "warning", f"is not listed in {table.name}, so it is not used.{hint}", path
            )


def _find_owner(relative_path: Path, ids_by_key: dict[str, str]) -> str | None:
    """Return the id that starts the name of a part of `relative_path`, or None unless there is exactly one.

    In each part the longest id counts. A file that is only a number in a subject's directory names nobody.
    """
    owners: list[str] = []
    for name in relative_path.parts:
        if owners and name == relative_path.name and relative_path.stem.isdigit():
            break
        prefixes = [normalise_name(name[: match.start()]) for match in re.finditer(r"[\W_]|$", name)]
        owners += [ids_by_key[prefix] for prefix in prefixes if prefix in ids_by_key][-1:]
    return owners[0] if len(set(owners)) == 1 else None


class _PathResolver:
    """A resolver of paths in table cells that tolerates backslashes, letter case and lost leading zeros."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._list_names_by_key = cache(_list_names_by_key)

    def resolve_path(self, cell: str) -> Path:
        """Return the one existing path that `cell` matches, or else the path as written."""
        literal_path = Path(os.path.normpath(self._directory / cell.strip('"').replace("\\", "/")))
        if os.access(literal_path, os.F_OK):
            return literal_path
        path = Path(literal_path.anchor)
        for part in literal_path.parts[1:]:
            matches = (
                [part]
                if os.access(path / part, os.F_OK)
                else self._list_names_by_key(path).get(normalise_name(part), [])
            )
            if len(matches) != 1:
                return literal_path
            path /= matches[0]
        return path


def _list_names_by_key(directory: Path) -> dict[str, list[str]]:
    """Return the names in `directory`, grouped by `normalise_name`. Empty if it is not readable."""
    names: dict[str, list[str]] = {}
    if os.access(directory, os.R_OK) and directory.is_dir():
        for path in directory.iterdir():
            names.setdefault(normalise_name(path.name), []).append(path.name)
    return names
