"""The withdrawal and exclusion columns of a subject table.

They fail closed: a cell excludes its subject unless it is blank or a known spelling of "no".
"""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fedmdd_common.data_settings import SETTINGS_FILE
from fedmdd_common.datasets.cohort.cells import strip_zero_decimals
from fedmdd_common.subjects import Problem

# Matches a whole normalised header, so a symptom such as `alcohol_withdrawal` excludes nobody.
EXCLUSION_HEADER = re.compile(
    r"(is|has|date(of)?|reason(for)?)?(subject|participant|patient|study|consent)?"
    r"(withdraw(n|al)?|withdrew|exclu(ded?|sion))"
    r"((of)?consent|from(the)?study)?(date|on|at|reason|status|flag|yn|yesno)?\d*"
)
# Matches part of a header that may mean the same. Such a column is reported, and not read.
POSSIBLE_EXCLUSION_HEADER = re.compile(
    r"withdr|exclu[ds](?!iv)|opt(ed)?.?out|drop(ped)?.?out|revok|widerruf|ausgeschl|ausschluss", re.IGNORECASE
)

_YES_VALUES = {"yes", "y", "x", "1", "true", "checked", "excluded", "withdrawn"}
_NO_VALUES = {"no", "n", "0", "false", "unchecked", "none", "not excluded", "not withdrawn"}
_NO_VALUES |= {"nein", "non", "nee", "否", "falsch", "faux", "falso"}  # Excel translates FALSE in a CSV file
# How BIDS, R, pandas, SQL and typists write an empty cell. This is narrower than for other columns:
# "?", "unknown", a missing-value code and a spreadsheet error all leave consent in doubt.
_BLANK_VALUES = {"", "n/a", "na", "n.a.", "not applicable", "nan", "nat", "<na>", "null"}
_BLANK_VALUES |= {"-", "--", "\N{EN DASH}", "\N{EM DASH}"}


@dataclass(frozen=True)
class ExclusionCell:
    """One non-empty or unreadable cell of a withdrawal or exclusion column."""

    table: Path
    subject_id: str
    header: str  # empty if the formatting of the row is the mark
    text: str
    worksheet: str = ""  # empty unless the workbook has several tables
    defect: str = ""  # why the cell cannot be trusted, and the remedy; it then excludes whatever `text` is

    @property
    def excludes_subject(self) -> bool:
        """Whether the cell leaves its subject out of the cohort."""
        return bool(self.defect) or not is_blank_or_no(self.text)


def parse_yes_no(text: str) -> bool | None:
    """Return True for a known spelling of "yes", False for one of "no", and None for any other `text`."""
    value = _normalise_value(text)
    if value in _YES_VALUES:
        return True
    return False if value in _NO_VALUES else None


def is_blank_or_no(text: str) -> bool:
    """Return whether `text` in an exclusion column keeps its subject in the cohort."""
    value = _normalise_value(text)
    return value in _BLANK_VALUES or value in _NO_VALUES


def describe_exclusion(subject_id: str, cells: Sequence[ExclusionCell]) -> Problem:
    """Return why `cells`, which all exclude `subject_id`, leave that subject out.

    It is a note if any cell is a plain "yes", and otherwise an error that says how to keep the subject.
    """
    confirmed = [cell for cell in cells if not cell.defect and parse_yes_no(cell.text)]
    cell = (confirmed or cells)[0]
    column = f"the column {cell.header}" if cell.header else "the formatting"
    if cell.worksheet:
        column += f" of the worksheet {cell.worksheet!r}"
    if confirmed:
        return Problem(str(cell.table), subject_id, "note", f"is marked in {column}, and is left out.")
    cause = cell.defect or (
        f"it holds {cell.text[:60]!r}, which is neither yes nor no. To keep the subject, write no or clear "
        "the cell. To confirm the exclusion, write yes. If the column means something else, rename it, "
        f'or set excluded = "" under [columns] in {SETTINGS_FILE}.'
    )
    message = f"may be marked in {column}, and is left out: {cause}"
    return Problem(str(cell.table), subject_id, "error", message)


def _normalise_value(text: str) -> str:
    """Return `text` in lower case and NFKC form, with single spaces and without zero decimals."""
    return strip_zero_decimals(" ".join(unicodedata.normalize("NFKC", text).casefold().split()))
