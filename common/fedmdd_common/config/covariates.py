"""The `[covariates]` table of a plan or a study: further columns for Table 1 and the confound tests."""

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer

from fedmdd_common.signals.table.columns import ColumnName
from fedmdd_common.subjects import COVARIATES

_Bound = Annotated[float, Field(ge=-1e9, le=1e9)]
_Ranges = tuple[tuple[ColumnName, tuple[_Bound, _Bound]], ...]
BINARY_RANGE = (0, 1)


def _validate_ranges(ranges: _Ranges) -> _Ranges:
    for name, (low, high) in ranges:
        if name in COVARIATES:
            raise ValueError(f"{name} is always described, so leave it out.")
        if low >= high:
            raise ValueError(f"{name} must be [lowest, highest], not [{low:g}, {high:g}].")
    return tuple(sorted(dict(ranges).items()))


# A table in TOML and JSON, and a tuple of (column, range) pairs in Python. Noise needs a public range.
CovariateRanges = Annotated[
    _Ranges,
    BeforeValidator(lambda table: list(table.items()) if isinstance(table, dict) else table),
    AfterValidator(_validate_ranges),
    PlainSerializer(dict),
    Field(
        max_length=20,
        exclude_if=lambda ranges: not ranges,
        description="Further columns for Table 1 and the confound tests, each with its range, such as "
        "{ medication = [0, 1], education = [0, 30] }. The range [0, 1] is for yes or no.",
    ),
]
