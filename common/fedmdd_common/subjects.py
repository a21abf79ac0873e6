"""The subjects of a cohort as its directory lists them, before any recording is opened."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Literal

from fedmdd_common.data_settings import DataSettings
from fedmdd_common.formatting import format_name_list
from fedmdd_common.questionnaires import QUESTIONNAIRES

SYNTHETIC_MARKER = "SYNTHETIC.txt"
Severity = Literal["error", "warning", "note"]

# Why a listed subject is not usable. Unlike a problem's message, this category may leave a site.
AttritionReason = Literal["unlabelled", "unrecorded", "unreadable", "lacking", "unsound", "copied"]
# The standard numeric columns of a subject table.
COVARIATES = ("age", "sex", *QUESTIONNAIRES)
TARGET_COLUMN = "derived target"  # the key in `Subject.values` of a study's outcome, or other numeric target


@dataclass(frozen=True)
class Visit:
    """The recordings and values of one subject's rows for one visit. The fields are those of `Subject`."""

    recordings: Mapping[str, tuple[Path, ...]] = field(default_factory=dict)
    label: str | None = None
    scores: Mapping[str, float] = field(default_factory=dict)
    values: Mapping[str, float] = field(default_factory=dict)
    recording_date: date | None = None


@dataclass(frozen=True)
class Subject:
    """One subject's id, label, recording paths and values from the subject table.

    With `visits`, the recordings are those of all visits, and the rest is that of the first recorded visit.
    """

    id: str
    label: str | None
    recordings: dict[str, tuple[Path, ...]]  # by signal
    site: str | None = None
    age: float | None = None
    sex: Literal["F", "M"] | None = None
    scores: Mapping[str, float] = field(default_factory=dict)  # by questionnaire
    # The table's other numeric columns, by lower-case header. A non-numeric cell is NaN.
    values: Mapping[str, float] = field(default_factory=dict)
    recording_date: date | None = None
    # By normalised name, in chronological order, after "" for rows without one. Empty if none is named.
    visits: Mapping[str, Visit] = field(default_factory=dict)

    def get_target(self, name: str) -> float | None:
        """Return the numeric target `name` of a subject from `select_visits`, or None if it is missing."""
        value = self.scores.get(name) if name in QUESTIONNAIRES else self.values.get(TARGET_COLUMN)
        return None if value is None or math.isnan(value) else value

    def get_numeric_values(self) -> dict[str, float]:
        """Return the subject's covariates and other numeric values by column. Sex is 1 for F and 0 for M."""
        covariates = {"age": self.age, "sex": self.sex and self.sex == "F", **self.scores, **self.values}
        return {
            name: float(value)
            for name, value in covariates.items()
            if value is not None and name != TARGET_COLUMN
        }


@dataclass(frozen=True)
class Problem:
    """A diagnostic for a site's own staff. An error means that a recording or a subject is left out."""

    path: str | None
    subject: str | None
    severity: Severity
    message: str

    def __str__(self) -> str:
        location = (
            f"{self.path} ({self.subject})" if self.path and self.subject else self.path or self.subject
        )
        return f"{location}: {self.message}" if location else self.message


@dataclass(frozen=True)
class Cohort:
    """The subjects of a DATA directory, with its settings and the problems found while listing them."""

    directory: Path
    subjects: tuple[Subject, ...]
    problems: tuple[Problem, ...] = ()
    synthetic: bool = False
    settings: DataSettings = field(default_factory=DataSettings)
    columns: Mapping[str, str] = field(default_factory=dict)  # table header by standard column name
    other_headers: tuple[str, ...] = ()


def merge_similar_problems(problems: Iterable[Problem]) -> list[Problem]:
    """Merge the `problems` that have the same severity and message, and return one for each group.

    It is the group's first problem, with the subject ids or file names of the others appended to its message.
    """
    groups = defaultdict(list)
    for problem in problems:
        groups[problem.severity, problem.message].append(problem)
    merged_problems = []
    for first, *duplicates in groups.values():
        names = list(
            dict.fromkeys(problem.subject or Path(problem.path or "").name for problem in duplicates)
        )
        merged_problems.append(
            replace(first, message=f"{first.message} Likewise {format_name_list(names, 8)}.")
            if duplicates
            else first
        )
    return merged_problems
