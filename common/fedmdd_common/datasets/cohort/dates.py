"""Parsing of a column of hand-typed dates."""

import re
import unicodedata
from collections.abc import Iterable
from datetime import date, datetime, timedelta

from dateutil import parser

from fedmdd_common.errors import FedmddError

_SPREADSHEET_EPOCH = date(1899, 12, 30)
_DISTINCT_DEFAULTS = (datetime(2000, 1, 1), datetime(2001, 2, 1))  # to notice a missing year or month


def parse_date_column(texts: Iterable[str]) -> dict[str, date]:
    """Return the date of each of `texts` that holds one.

    Whether the day or the month comes first follows from the dates that allow only one order, and from dots,
    with which the day comes first. Raises FedmddError if the order matters and the column does not show it.
    """
    readings = {text: pair for text in set(texts) if (pair := _parse_in_both_orders(text))}
    orders = set()
    for text, (month_first, day_first) in readings.items():
        match = re.match(r"(\d\d?)([-/.]) ?\d\d?\D", text)
        if match and (match[2] == "." or (month_first == day_first and day_first.day > 12)):
            orders.add(int(match[1]) == day_first.day)
    ambiguous_texts = sorted(text for text, (first, second) in readings.items() if first != second)
    if ambiguous_texts and len(orders) != 1:
        raise FedmddError(
            f"{ambiguous_texts[0]!r} may have the day or the month first. Write the dates as YYYY-MM-DD."
        )
    return {text: pair[True in orders] for text, pair in readings.items()}


def _parse_in_both_orders(text: str) -> tuple[date, date] | None:
    """Return `text` read with the month first and with the day first, or None without a year and a month."""
    text = re.sub("[年月日]", " ", unicodedata.normalize("NFKC", text))
    if re.fullmatch(r"[2-6]\d{4}([.,]\d+)?", text):  # a spreadsheet's day number, from 1954 to 2091
        return (day := _SPREADSHEET_EPOCH + timedelta(int(text[:5]))), day
    is_year_first = bool(re.match(r"\d{4}", text))
    try:
        month_first, other_default = (
            parser.parse(text, default=default, ignoretz=True).date() for default in _DISTINCT_DEFAULTS
        )
        day_first = parser.parse(
            text, default=_DISTINCT_DEFAULTS[0], ignoretz=True, dayfirst=not is_year_first
        )
    except (ValueError, OverflowError):
        return None
    return (month_first, day_first.date()) if month_first == other_default else None
