"""Headers of two rows, in which a cell such as "PHQ-9" spans several below it, such as "Q1" and "Total"."""

import itertools
import re
from collections.abc import Sequence

from fedmdd_common.datasets.cohort.columns import is_standard_header

_TOTAL_NAME = re.compile(r"total( score)?|sum|score", re.IGNORECASE)
_PART_NAME = re.compile(rf"(q|item|question)?\W*\d+|{_TOTAL_NAME.pattern}", re.IGNORECASE)


def is_second_header_row(header: Sequence[str], cells: Sequence[str], subject_index: int) -> bool:
    """Return whether `cells`, the row below `header`, subdivide its columns. Both rows hold a merged cell."""
    pairs = list(itertools.zip_longest(header, cells, fillvalue=""))
    spanned = {index for index, (upper, lower) in enumerate(pairs) if lower and not upper}
    return bool(spanned) and all(
        lower in ("", upper)
        or _TOTAL_NAME.fullmatch(lower)
        or (index != subject_index and not spanned.isdisjoint((index, index + 1)))
        for index, (upper, lower) in enumerate(pairs)
    )


def join_header_rows(upper_row: Sequence[str], lower_row: Sequence[str], *, may_be_title: bool) -> list[str]:
    """Return one header for each column. If `upper_row` `may_be_title`, it prefixes only items and totals."""
    headers, group = [], ""
    for upper, lower in itertools.zip_longest(upper_row, lower_row, fillvalue=""):
        group = upper or group
        if lower in ("", upper):
            headers.append(lower if may_be_title else upper)
        elif _PART_NAME.fullmatch(lower) or not (may_be_title or is_standard_header(lower)):
            headers.append(f"{group} {lower}".strip())
        else:
            headers.append(lower)
    return headers
