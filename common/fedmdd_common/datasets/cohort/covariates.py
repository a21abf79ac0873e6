"""Parsing of a subject's site, age, sex and questionnaire scores from all their rows."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from fedmdd_common.data_settings import SETTINGS_FILE, DataSettings
from fedmdd_common.datasets.cohort.cells import is_blank, normalise_name
from fedmdd_common.datasets.cohort.sheet import Row
from fedmdd_common.formatting import format_name_list
from fedmdd_common.questionnaires import QUESTIONNAIRES
from fedmdd_common.subjects import Problem

SEX_SPELLINGS = dict.fromkeys(("f", "female", "woman", "w", "女"), "F") | dict.fromkeys(
    ("m", "male", "man", "男"), "M"
)
_MAX_VALUES = {"age": 130, **{name: scale.high for name, scale in QUESTIONNAIRES.items()}}
_MAX_YEARS_BETWEEN_VISITS = 5


class CovariateReader:
    """A parser of subjects' covariates. It collects problems, so that each column's are reported once."""

    def __init__(self, settings: DataSettings) -> None:
        self._sex_by_code = SEX_SPELLINGS | {normalise_name(code): sex for code, sex in settings.sex.items()}

        self._site_spellings: dict[str, str] = {}  # the first spelling, by normalised name
        self._invalid_rows: dict[str, dict[int, Row]] = defaultdict(dict)  # by column and id()
        self._conflicting_ids: dict[str, dict[str, None]] = defaultdict(dict)
        self._averaged_ids: dict[str, dict[str, None]] = defaultdict(dict)

    def read_covariates(
        self, subject_id: str, rows: Sequence[Row], recorded_rows: Sequence[Row]
    ) -> dict[str, Any]:
        """Return the site, age, sex and scores in the `rows` of `subject_id`, as arguments for `Subject`.

        `recorded_rows` take precedence. The others only fill in missing values.
        """
        values = {
            column: self._merge_column(subject_id, rows, recorded_rows, column)
            for column in ("site", "age", "sex")
        }
        return values | {"scores": self.read_scores(subject_id, rows, recorded_rows)}

    def read_scores(
        self, subject_id: str, rows: Sequence[Row], recorded_rows: Sequence[Row] = ()
    ) -> dict[str, float]:
        """Return the scores in `rows` by questionnaire. The arguments are those of `read_covariates`."""
        return {
            name: score
            for name in QUESTIONNAIRES
            if any(name in row.cells for row in rows)
            and (score := self._merge_column(subject_id, rows, recorded_rows, name)) is not None
        }

    def iter_problems(self) -> Iterator[Problem]:
        """Yield the problems that were collected while reading covariates, one per column and kind.

        Invalid values and conflicting values are warnings, and averaged values are notes.
        """
        for column, rows in self._invalid_rows.items():
            first_row, *other_rows = rows.values()
            allowed_values = "F or M" if column == "sex" else f"a number from 0 to {_MAX_VALUES[column]}"
            message = (
                f"row {first_row.row_number}: {column} is {first_row.cells[column]!r}, "
                f"not {allowed_values}, and is ignored."
            )
            if other_rows:
                message += f" So are the values of {len(other_rows)} more rows."
            if column == "sex":
                message += f" Give the codes under [sex] in {SETTINGS_FILE}."
            yield Problem(str(first_row.table), None, "warning", message)
        for column, subject_ids in self._conflicting_ids.items():
            yield Problem(
                None,
                None,
                "warning",
                f"The rows of {format_name_list([*subject_ids])} have conflicting "
                f"values of {column}, so none is used.",
            )
        for column, subject_ids in self._averaged_ids.items():
            yield Problem(
                None,
                None,
                "note",
                f"The rows of {format_name_list([*subject_ids])} differ in {column}, and their mean is used.",
            )

    def _merge_column(
        self, subject_id: str, rows: Sequence[Row], recorded_rows: Sequence[Row], column: str
    ) -> Any:
        """Return the subject's value of `column` in `rows`: the only one, a mean of close ones, or None.

        Values in `recorded_rows`, the visits with a recording, take precedence. Averaged and conflicting
        values are recorded under `subject_id` for `iter_problems`.
        """
        row_values = [(row, value) for row in rows if (value := self._parse_cell(row, column)) is not None]
        preferred_row_ids = set(map(id, recorded_rows))
        values = {value for row, value in row_values if id(row) in preferred_row_ids} or {
            value for _, value in row_values
        }
        if len(values) <= 1:
            return next(iter(values), None)
        if _can_average(column, values):
            self._averaged_ids[column][subject_id] = None
            return fmean(values)
        self._conflicting_ids[column][subject_id] = None
        return None

    def _parse_cell(self, row: Row, column: str) -> Any:
        """Return the value of `column` in `row`, or None if it is blank or invalid."""
        if is_blank(text := row.cells.get(column, "")):
            return None
        if column == "site":  # two spellings would count as two sites in site-stratified metrics
            return self._site_spellings.setdefault(normalise_name(text).rstrip("."), text)
        value = (
            self._sex_by_code.get(normalise_name(text))
            if column == "sex"
            else _parse_number(text, _MAX_VALUES[column])
        )
        if value is None:
            self._invalid_rows[column][id(row)] = row
        return value


def _can_average(column: str, values: set[Any]) -> bool:
    """Return whether one subject's differing `values` of `column` may be replaced by their mean.

    Ages may if they are at most 5 years apart, and questionnaire scores if all are on the same side of the
    depression cut-off.
    """
    if column == "age":
        return bool(max(values) - min(values) <= _MAX_YEARS_BETWEEN_VISITS)
    return (
        column in QUESTIONNAIRES
        and len({value >= QUESTIONNAIRES[column].depression_cutoff for value in values}) == 1
    )


def _parse_number(text: str, max_value: float) -> float | None:
    """Return `text` as a number from 0 to `max_value`, or None."""
    try:
        # Every maximum is below 1,000, so a comma can only be a decimal separator.
        number = float(unicodedata.normalize("NFKC", text).replace(",", "."))
    except ValueError:
        return None
    return number if 0 <= number <= max_value else None
