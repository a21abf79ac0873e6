"""Grouping one subject's rows and recordings by visit."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path

from fedmdd_common.data_settings import DataSettings
from fedmdd_common.datasets.cohort.cells import is_blank
from fedmdd_common.datasets.cohort.sheet import Row
from fedmdd_common.visit_names import find_visit_in_path, get_visit_rank


@dataclass
class VisitRows:
    """The rows of one visit, its recordings by signal, and its earliest date."""

    rows: list[Row] = field(default_factory=list)
    recordings: dict[str, dict[Path, None]] = field(default_factory=dict)
    recording_date: date | None = None


def group_by_visit(
    rows: Sequence[Row],
    recordings: Sequence[tuple[str, Path, str]],
    directory: Path,
    settings: DataSettings,
    dates_by_text: Mapping[str, date],
) -> dict[str, VisitRows]:
    """Return the visits by normalised name, in chronological order after "", which has what names none.

    Each of `recordings` is a signal, a path and its row's visit cell. A visit in the path below `directory`
    counts if the row names none, or if it is the visit of another of `rows`.
    """

    def resolve_visit(text: str) -> str:
        return "" if is_blank(text) else settings.resolve_visit(text)

    visits = defaultdict[str, VisitRows](VisitRows)
    for row in rows:
        visit = visits[resolve_visit(row.cells.get("visit", ""))]
        visit.rows.append(row)
        visit.recording_date = min(
            filter(None, [visit.recording_date, dates_by_text.get(row.cells.get("recording_date", ""))]),
            default=None,
        )
    row_names, prefix = set(visits), f"{directory.as_posix()}/"
    for signal, path, cell in recordings:
        text = path.as_posix()
        path_name = resolve_visit(
            find_visit_in_path(text.removeprefix(prefix) if text.startswith(prefix) else path.name)
        )
        row_name = resolve_visit(cell)
        name = path_name if path_name and (path_name in row_names or not row_name) else row_name
        visits[name].recordings.setdefault(signal, {})[path] = None
    has_all_dates = all(visit.recording_date for name, visit in visits.items() if name)
    return dict(
        sorted(
            visits.items(),
            key=lambda item: (
                bool(item[0]),
                has_all_dates and str(item[1].recording_date),
                get_visit_rank(item[0]),
            ),
        )
    )
