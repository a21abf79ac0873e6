"""Merging of table rows and recordings into one `Subject` for each subject id."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path

from fedmdd_common.data_settings import SETTINGS_FILE, DataSettings
from fedmdd_common.datasets.cohort.cells import (
    is_blank,
    normalise_name,
    strip_zero_decimals,
)
from fedmdd_common.datasets.cohort.columns import COLUMNS_SETTING_HINT
from fedmdd_common.datasets.cohort.consistency import find_inconsistencies
from fedmdd_common.datasets.cohort.dates import parse_date_column
from fedmdd_common.datasets.cohort.exclusions import ExclusionCell, describe_exclusion
from fedmdd_common.datasets.cohort.files import get_recording_columns
from fedmdd_common.datasets.cohort.merging import SubjectMerger, list_labels
from fedmdd_common.datasets.cohort.sheet import Row, Sheet, read_sheet
from fedmdd_common.datasets.cohort.visit_rows import group_by_visit
from fedmdd_common.errors import FedmddError
from fedmdd_common.formatting import format_name_list
from fedmdd_common.questionnaires import QUESTIONNAIRES
from fedmdd_common.subjects import SYNTHETIC_MARKER, Cohort, Problem, Severity, Subject
from fedmdd_common.tasks.labels import unify_label_spellings

# Labels that count as missing unless [labels] maps them. "None" is ambiguous: it may also mean healthy.
# The abbreviations are HL7's null flavours, which REDCap writes.
_MISSING_LABEL = re.compile(
    r"-\d+|9+[789]|888|777|none|not (assessed|asked|done|recorded|answered)|no "
    r"(answer|information|data)|n/?d|"
    r"refused|declined|unclear|undetermined|do(n.t| not) know|prefer "
    r"not.*|ni|inv|nask|asku|navu?|msk|np|qs|qi|trc|unc|der|[pn]inf|oth",
    re.IGNORECASE,
)
# How a spreadsheet stores or shows an id such as 1-2 after taking it for a date.
_MONTHS = "(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_DATE_ID = re.compile(
    rf"\d{{4}}-\d\d-\d\d 00:00:00|\d\d?[-. ]+{_MONTHS}(-\d+)?|{_MONTHS}-\d\d|\d\d?/\d\d?/20\d\d"
)
MISSING_AGE_CODE = "99"  # it is a missing-value code if nobody else is 90 or older


@dataclass
class _SubjectEntry:
    """The rows and recordings collected for one subject."""

    id: str
    rows: list[Row] = field(default_factory=list)
    recordings: list[tuple[str, Path, str]] = field(default_factory=list)  # signal, path and visit cell


class CohortBuilder:
    """An accumulator of the rows, recordings and problems of a DATA directory, which builds a `Cohort`."""

    def __init__(self, settings: DataSettings, *, include_excluded: bool = False) -> None:
        self._include_excluded = include_excluded
        self.settings = settings
        self.problems: list[Problem] = []
        self._entries: dict[str, _SubjectEntry] = {}
        self._exclusions: dict[str, list[ExclusionCell]] = {}  # by normalised subject id
        self._columns: dict[str, str] = {}
        self._other_headers: list[str] = []
        self._missing_codes = {strip_zero_decimals(str(code)).casefold() for code in settings.missing}
        self._missing_code_counts = Counter[str]()  # by column

    def report_problem(
        self, severity: Severity, message: str, path: Path | None = None, subject_id: str | None = None
    ) -> None:
        """Record a problem, optionally about the file `path` or the subject `subject_id`."""
        self.problems.append(Problem(str(path) if path else None, subject_id, severity, message))

    def report_unsupported_file(self, path: Path, cause: str) -> None:
        """Record a warning that `path`, which may be a recording, is not used because of `cause`."""
        self.report_problem("warning", cause, path)

    def load_table(self, table: Path, *, instrument: str = "", allow_subject_only: bool = False) -> Sheet:
        """Read `table`, and record its headers and problems. The keywords are as for `identify_columns`.

        The caller passes its rows to `add_row` and its exclusion cells to `add_exclusions`.
        """
        sheet = read_sheet(table, self.settings, instrument=instrument, allow_subject_only=allow_subject_only)
        self.problems += sheet.problems
        self._columns |= {key: header for key, header in sheet.columns.items() if key not in self._columns}
        self._other_headers += sheet.other_headers
        return sheet

    def add_row(self, row: Row, subject_id: str | None = None) -> str | None:
        """Add `row` to the subject `subject_id`, by default the id in the row, and return that subject's id.

        Reports an error and returns None if the id is missing or was rounded by a spreadsheet.
        """
        subject_id = subject_id or strip_zero_decimals(row.cells.get("subject", ""))
        if is_blank(subject_id) or re.fullmatch(r"-\d+|none|`+", subject_id, re.IGNORECASE):
            detail = f", only {subject_id!r}" if subject_id else ""
            self.report_problem(
                "error", f"row {row.row_number} has no subject{detail}, and is left out.", row.table
            )
        elif re.fullmatch(r"\d[.,]\d+E\+\d+", subject_id, re.IGNORECASE):
            message = (
                f"row {row.row_number}: a spreadsheet rounded the id to "
                f"{subject_id}. Format the column as text."
            )
            self.report_problem("error", message, row.table)
        elif subject_id.casefold().rstrip(":") in ("total", "mean", "average", "median", "sum"):
            self.report_problem(
                "note", f"row {row.row_number} is a summary of the others, and is left out.", row.table
            )
        elif _DATE_ID.fullmatch(subject_id):
            message = (
                f"row {row.row_number}: a spreadsheet converted the id to the date "
                f"{subject_id.removesuffix(' 00:00:00')}, "
                "so it is left out. Format the column as text, and type the id again."
            )
            self.report_problem("error", message, row.table)
        else:
            entry = self._get_or_create_entry(subject_id)
            entry.rows.append(self._remove_missing_codes(row))
            return entry.id
        return None

    def add_exclusions(self, cells: Iterable[ExclusionCell]) -> None:
        """Mark as excluded the subject of each of `cells` that is not blank or "no", or has a defect.

        The subject's other rows cannot override that. It does nothing if the builder has `include_excluded`.
        """
        for cell in cells:
            if cell.excludes_subject and not self._include_excluded:
                self._exclusions.setdefault(normalise_name(cell.subject_id), []).append(cell)

    def add_recordings(self, subject_id: str, signal: str, paths: Iterable[Path], visit: str = "") -> None:
        """Add `paths` to the recordings of `signal` of `subject_id`, at the `visit` of their row."""
        self._get_or_create_entry(subject_id).recordings += [(signal, path, visit) for path in paths]

    def build_cohort(self, directory: Path) -> Cohort:
        """Return the cohort of `directory` from everything added so far, with its subjects sorted by id.

        Raises `FedmddError` if no table has a column that the settings name.
        """
        if missing_headers := [
            name for key, name in self.settings.columns.items() if name and key not in self._columns
        ]:
            raise FedmddError(
                f"{directory}: no table has the column {missing_headers[0]!r}, "
                f"which is named {COLUMNS_SETTING_HINT}. "
                f"The other headers are {format_name_list(self._other_headers, 24)}."
            )
        if column_sources := [
            f"{key} from {header}"
            for key, header in self._columns.items()
            if key in ("label", *QUESTIONNAIRES) and header.casefold().replace("-", "") != key
        ]:
            self.report_problem("note", f"Columns are read as follows: {', '.join(column_sources)}.")
        subjects = self._build_subjects(directory)
        rows_by_subject = {entry.id: entry.rows for entry in self._entries.values()}
        for message in find_inconsistencies(subjects, rows_by_subject, self._columns.get("label")):
            self.report_problem("warning", message)
        if self._missing_code_counts:
            self.report_problem(
                "note" if "missing" in self.settings.model_fields_set else "warning",
                f"{self._missing_code_counts.total()} cells of "
                f"{format_name_list([*self._missing_code_counts])} "
                "hold a code for a missing value, and count as empty. "
                f"If one is a value, set missing in {SETTINGS_FILE}, or for a class [labels].",
            )
        return Cohort(
            directory,
            subjects,
            tuple(dict.fromkeys(self.problems)),
            (directory / SYNTHETIC_MARKER).is_file(),
            self.settings,
            self._columns,
            tuple(dict.fromkeys(self._other_headers)),
        )

    def _build_subjects(self, directory: Path) -> tuple[Subject, ...]:
        """Return a `Subject` for each id in the DATA `directory`, sorted by id.

        A subject who is excluded or has conflicting labels is omitted, and reported as a problem.
        """
        entries = sorted(self._entries.values(), key=lambda entry: entry.id)
        rows = [row for entry in entries for row in entry.rows]
        self._remove_age_codes(rows)
        dates_by_text, subjects = self._parse_dates(rows), []
        merger = SubjectMerger(self.settings, rows, self._normalise_labels(rows))
        for entry in entries:
            if exclusion_cells := self._exclusions.get(normalise_name(entry.id)):
                self.problems.append(describe_exclusion(entry.id, exclusion_cells))
                continue
            visits = group_by_visit(entry.rows, entry.recordings, directory, self.settings, dates_by_text)
            try:
                subjects.append(merger.build_subject(entry.id, visits))
            except FedmddError as error:
                self.report_problem("error", str(error), entry.rows[0].table, entry.id)
        self.problems += merger.covariates.iter_problems()
        return tuple(subjects)

    def _parse_dates(self, rows: list[Row]) -> dict[str, date]:
        """Return the date of each text in the `recording_date` column of `rows`, and warn of unused ones."""
        rows_by_text = {
            text: row for row in rows if not is_blank(text := row.cells.get("recording_date", ""))
        }
        try:
            dates_by_text = parse_date_column(rows_by_text)
        except FedmddError as error:
            table = next(iter(rows_by_text.values())).table
            self.report_problem("warning", f"The recording dates are ignored: {error}", table)
            return {}
        if invalid_texts := [text for text in rows_by_text if text not in dates_by_text]:
            message = (
                f"These recording dates are not dates, and are ignored: {format_name_list(invalid_texts)}."
            )
            self.report_problem("warning", message, rows_by_text[invalid_texts[0]].table)
        return dates_by_text

    def _normalise_labels(self, rows: list[Row]) -> dict[str, str]:
        """Return the class of each label in `rows`, and report renamed labels and numeric classes."""
        classes_by_label = unify_label_spellings(list_labels(rows), self.settings.labels)
        if renamed_labels := [
            f"{label} as {class_name}"
            for label, class_name in classes_by_label.items()
            if label.casefold() != class_name.casefold()
        ]:
            self.report_problem("note", f"Labels are read as follows: {', '.join(renamed_labels)}.")
        if any(
            class_name.isdigit() and label not in self.settings.labels
            for label, class_name in classes_by_label.items()
        ):
            self.report_problem(
                "warning",
                "Labels are numbers other than 0 and 1, which may mean something else at another site. "
                f"Give each its class under [labels] in {SETTINGS_FILE}.",
            )
        return classes_by_label

    def _remove_missing_codes(self, row: Row) -> Row:
        """Return `row` without the cells that hold a missing-value code, and count those by column."""

        def is_missing_code(text: str) -> bool:
            return strip_zero_decimals(text).strip().casefold() in self._missing_codes

        coded_standard_columns = [
            key
            for key, text in row.cells.items()
            if key not in ("subject", "excluded", *get_recording_columns().values()) and is_missing_code(text)
        ]
        if label := strip_zero_decimals(row.cells.get("label", "")):
            coded_standard_columns = [key for key in coded_standard_columns if key != "label"]
            if (is_missing_code(label) or _MISSING_LABEL.fullmatch(label)) and label.casefold() not in map(
                str.casefold, self.settings.labels
            ):
                coded_standard_columns.append("label")
        coded_other_columns = [key for key, text in row.other_cells.items() if is_missing_code(text)]
        if not (coded_columns := coded_standard_columns + coded_other_columns):
            return row
        self._missing_code_counts.update(coded_columns)
        return replace(
            row,
            cells={key: text for key, text in row.cells.items() if key not in coded_columns},
            other_cells={key: text for key, text in row.other_cells.items() if key not in coded_columns},
        )

    def _remove_age_codes(self, rows: list[Row]) -> None:
        """Remove an age of 99 from `rows`, with a warning, if it lies far above all other ages."""
        ages = [(row, strip_zero_decimals(row.cells["age"])) for row in rows if "age" in row.cells]
        coded_rows = [row for row, age in ages if age == MISSING_AGE_CODE]
        if (
            not coded_rows
            or "missing" in self.settings.model_fields_set
            or any(age != MISSING_AGE_CODE and re.match(r"(9\d|1[01]\d)\b", age) for _, age in ages)
        ):
            return
        for row in coded_rows:
            del row.cells["age"]
        message = (
            f"The age {MISSING_AGE_CODE}, in {len(coded_rows)} of {len(ages)} rows, may be a code for a "
            "missing "
            "value, and counts as empty. "
            f"If it is an age, set missing in {SETTINGS_FILE}."
        )
        self.report_problem("warning", message, coded_rows[0].table)

    def _get_or_create_entry(self, subject_id: str) -> _SubjectEntry:
        """Return the entry for `subject_id`, with a warning if it was first added under another spelling."""
        entry = self._entries.setdefault(normalise_name(subject_id), _SubjectEntry(subject_id))
        if entry.id != subject_id:
            self.report_problem(
                "warning", f"is also written {subject_id}. Both count as one subject.", subject_id=entry.id
            )
        return entry
