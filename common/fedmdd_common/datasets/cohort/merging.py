"""Merging one subject's rows into a `Subject`, and into one `Visit` for each named visit."""

import math
from collections.abc import Iterable, Mapping, Sequence

from fedmdd_common.data_settings import DataSettings
from fedmdd_common.datasets.cohort.cells import is_blank, parse_numeric_cells, strip_zero_decimals
from fedmdd_common.datasets.cohort.covariates import CovariateReader
from fedmdd_common.datasets.cohort.files import get_recording_columns
from fedmdd_common.datasets.cohort.sheet import Row
from fedmdd_common.datasets.cohort.visit_rows import VisitRows
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals import SIGNALS
from fedmdd_common.subjects import Subject, Visit


class SubjectMerger:
    """A builder of the subjects of one cohort, whose rows are `all_rows`."""

    def __init__(
        self, settings: DataSettings, all_rows: Sequence[Row], classes_by_label: Mapping[str, str]
    ) -> None:
        self.covariates, self._classes_by_label = CovariateReader(settings), classes_by_label
        self._values_by_row = dict(
            zip(map(id, all_rows), parse_numeric_cells([row.other_cells for row in all_rows]), strict=True)
        )

    def build_subject(self, subject_id: str, visits: Mapping[str, VisitRows]) -> Subject:
        """Return the subject with the `visits` of `group_by_visit`. Raises FedmddError if labels conflict.

        The rows of the first recorded visit take precedence, and the others fill in missing values.
        """
        rows = [row for visit in visits.values() for row in visit.rows]
        named_visits = [visit for name, visit in visits.items() if name]
        undated_rows = visits[""].rows if "" in visits else []
        first = next(
            (visit for visit in named_visits if visit.recordings),
            named_visits[0] if named_visits else VisitRows(),
        )
        recorded_rows = first.rows or [
            row
            for row in undated_rows
            if any(not is_blank(row.cells.get(column, "")) for column in get_recording_columns().values())
        ]
        recordings = {
            signal: tuple(
                dict.fromkeys(path for visit in visits.values() for path in visit.recordings.get(signal, ()))
            )
            for signal in SIGNALS
        }
        return Subject(
            subject_id,
            self._merge_labels(undated_rows + first.rows) or self._merge_labels(rows),
            {signal: paths for signal, paths in recordings.items() if paths},
            values=self._merge_values(rows) | self._merge_values(first.rows),
            recording_date=first.recording_date
            or min(filter(None, (visit.recording_date for visit in visits.values())), default=None),
            visits={
                name: self._build_visit(subject_id, visit) for name, visit in visits.items() if named_visits
            },
            **self.covariates.read_covariates(subject_id, rows, recorded_rows),
        )

    def _build_visit(self, subject_id: str, visit: VisitRows) -> Visit:
        return Visit(
            {signal: tuple(paths) for signal, paths in visit.recordings.items()},
            self._merge_labels(visit.rows),
            self.covariates.read_scores(subject_id, visit.rows),
            self._merge_values(visit.rows),
            visit.recording_date,
        )

    def _merge_labels(self, rows: Iterable[Row]) -> str | None:
        if len(labels := sorted({self._classes_by_label[label] for label in list_labels(rows)})) > 1:
            raise FedmddError(f"has conflicting labels ({', '.join(labels)}), and is left out.")
        return labels[0] if labels else None

    def _merge_values(self, rows: Iterable[Row]) -> dict[str, float]:
        """Return the numeric values of `rows` by column. Conflicting values become NaN."""
        values: dict[str, float] = {}
        for row_values in (self._values_by_row[id(row)] for row in rows):
            values |= (
                {
                    name: value if values.get(name, value) == value else math.nan
                    for name, value in row_values.items()
                }
                if values
                else row_values
            )
        return values


def list_labels(rows: Iterable[Row]) -> list[str]:
    """Return the non-blank label of each of `rows`."""
    return [strip_zero_decimals(text) for row in rows if not is_blank(text := row.cells.get("label", ""))]
