"""Formatting of numbers, times and lists for display. `FILTERS` holds those that templates can use."""

import time
from collections.abc import Callable, Sequence

_MISSING_VALUE = "\N{EN DASH}"


def format_number(value: float | None, digits: int = 2) -> str:
    """Return `value` with thousands separators and `digits` decimals, or a dash if it is None."""
    return _MISSING_VALUE if value is None else f"{value:,.{digits}f}"


def format_epsilon(epsilon: float) -> str:
    """Return a privacy budget with three significant digits or, from 100, as a whole number."""
    return f"{epsilon:,.0f}" if epsilon >= 100 else f"{epsilon:.3g}"


def format_duration(seconds: float | None) -> str:
    """Return `seconds` in days, hours, minutes or seconds, or a dash if it is None or negative."""
    if seconds is None or seconds < 0:
        return _MISSING_VALUE
    for unit, unit_seconds in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{seconds:.{0 if seconds >= 10 else 1 if seconds >= 1 else 2}f} s"


def format_timestamp(timestamp: float | None) -> str:
    """Return the Unix `timestamp` as a local date and time with its zone, or a dash if it is None or 0."""
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(timestamp)) if timestamp else _MISSING_VALUE


def format_time(timestamp: float | None) -> str:
    """Return the Unix `timestamp` as a local date and time, or "" if it is None or 0.

    It is for a terminal, where the time zone is the reader's own and is omitted.
    """
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(timestamp)) if timestamp else ""


def format_name_list(names: Sequence[str], max_count: int = 4) -> str:
    """Return the first `max_count` of `names`, joined by commas, and the count of any others."""
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix


def align_columns(rows: Sequence[Sequence[object]]) -> list[str]:
    """Return `rows` as lines of left-aligned columns.

    Lines are never truncated to the terminal's width, so that ids can be copied and searched for.
    """
    lines = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def format_repeat_count(count: int) -> str:
    """Return `count` as "1 time" or "N times"."""
    return "1 time" if count == 1 else f"{count} times"


# Jinja filters, by their names in templates.
FILTERS: dict[str, Callable[..., str]] = {
    "number": format_number,
    "epsilon": format_epsilon,
    "duration": format_duration,
    "moment": format_timestamp,
    "some": format_name_list,
}
