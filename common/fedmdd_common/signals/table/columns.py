"""The study's `[table]` settings, and the selection of a subject's numeric columns by them."""

import fnmatch
import functools
import re
from collections.abc import Iterable
from typing import Annotated, Self

import numpy as np
from pydantic import Field, StringConstraints, model_validator

from fedmdd_common.arrays import Floats
from fedmdd_common.questionnaires import QUESTIONNAIRES
from fedmdd_common.settings import Section
from fedmdd_common.subjects import Subject

MAX_COLUMNS = 10_000
ColumnName = Annotated[
    str, StringConstraints(to_lower=True, min_length=1, max_length=120, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")
]


class TableSettings(Section):
    """The study's `[table]` settings: which numeric columns of the subject table are model inputs."""

    columns: tuple[ColumnName, ...] = Field(
        (), max_length=MAX_COLUMNS, description="Names, or patterns with * and ?, in any letter case."
    )
    found: tuple[ColumnName, ...] = Field(
        (),
        max_length=MAX_COLUMNS,
        description="Set by a run: the matching columns that the sites have in common.",
    )

    @model_validator(mode="after")
    def _validate_columns(self) -> Self:
        if not self.columns:
            raise ValueError('columns must name the columns to use, such as ["age", "lab.*"].')
        if self.found != match_columns(dict.fromkeys(self.found), self.columns):
            raise ValueError("found must list distinct names that match columns. Omit it: a run sets it.")
        return self


def match_columns(names: Iterable[str], patterns: tuple[str, ...]) -> tuple[str, ...]:
    """Return the `names` that equal or match one of the glob `patterns`, in their original order.

    A questionnaire score leaks the label, so only its exact name selects it, never a wildcard.
    """
    exact_names, glob_regex = _compile_patterns(patterns)
    return tuple(
        name
        for name in names
        if name in exact_names or (name not in QUESTIONNAIRES and glob_regex.match(name))
    )


def list_matching_columns(subjects: Iterable[Subject], settings: TableSettings) -> tuple[str, ...]:
    """Return the sorted numeric column names of `subjects` that match `settings.columns`.

    Names that are not printable or exceed 120 characters are omitted.
    """
    names = {name for subject in subjects for name in subject.get_numeric_values()}
    return match_columns(
        sorted(name for name in names if name.isprintable() and len(name) <= 120), settings.columns
    )


def extract_table_row(subject: Subject, settings: TableSettings) -> Floats | None:
    """Return the subject's selected columns as one window of one frame: float32 (1, 1, n_columns).

    A missing value is NaN. Return None if every value is missing.
    """
    numeric_values = subject.get_numeric_values()
    names = settings.found or match_columns(numeric_values, settings.columns)
    row = np.array([numeric_values.get(name, np.nan) for name in names], np.float32)
    return row[None, None] if np.isfinite(row).any() else None


def get_feature_names(settings: TableSettings) -> list[str]:
    """Return "family: column" for each of `settings.found`.

    The family is the column name up to its first period, underscore, space or colon.
    """
    return [f"{re.split(r'[._ :]', name)[0]}: {name}" for name in settings.found]


@functools.lru_cache(maxsize=8)
def _compile_patterns(patterns: tuple[str, ...]) -> tuple[set[str], re.Pattern[str]]:
    """Return `patterns` as a set of exact names, and one regex for those that contain * or ?."""
    glob_regexes = [
        fnmatch.translate(pattern.replace("[", "[[]"))
        for pattern in patterns
        if "*" in pattern or "?" in pattern
    ]
    return set(patterns), re.compile("|".join(glob_regexes) or "(?!)")
