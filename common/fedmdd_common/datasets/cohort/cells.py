"""Parsing of hand-typed cells of a subject table: blanks, ids and numbers."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence

_BLANK_VALUES = {
    "n/a",
    "na",
    "n.a.",
    "nan",
    "null",
    "-",
    "--",
    "\u2013",
    "\u2014",
    "?",
    ".",
    "unknown",
    "unk",
}
_BLANK_VALUES |= {"missing", "not available", "not applicable", "not known", "n/k", "tbd", "pending", "<na>"}
_BLANK_VALUES |= {"#n/a", "#null!", "#ref!", "#value!", "#div/0!", "#name?", "#num!"}  # Excel errors
_NUMBER_WITH_COMMA = re.compile(r"[+-]?\d*,\d+([eE][+-]?\d+)?")
_POSSIBLE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_INTEGER_WITH_DECIMALS = re.compile(r"(-?\d+)[.,]0+")
_MAX_MAGNITUDE = 1e9
_BOOLEAN_VALUES = dict.fromkeys(("yes", "y", "true", "checked", "ja", "oui", "是"), 1.0)
_BOOLEAN_VALUES |= dict.fromkeys(("no", "n", "false", "unchecked", "nein", "non", "nee", "否"), 0.0)


def is_blank(text: str) -> bool:
    """Return whether `text` is empty, a spelling of a missing value such as "n/a", or a spreadsheet error."""
    return not text or text.casefold() in _BLANK_VALUES


def strip_zero_decimals(text: str) -> str:
    """Return `text` without the zero decimals of an integer: "24.0" becomes "24". Other text is unchanged."""
    return match[1] if text.endswith("0") and (match := _INTEGER_WITH_DECIMALS.fullmatch(text)) else text


def normalise_name(name: str) -> str:
    """Return a comparison key for the id or file name `name`.

    It ignores what spreadsheets and other systems change: letter case, Unicode form, and an integer's leading
    zeros and zero decimals.
    """
    text = strip_zero_decimals(unicodedata.normalize("NFKC", name).casefold())
    return (text.lstrip("0") or "0") if text.isdigit() else text


def parse_numeric_cells(rows: Sequence[Mapping[str, str]]) -> list[dict[str, float]]:
    """Return the non-blank cells of each of `rows` as floats, for the columns that are at least half numeric.

    Yes and no are 1 and 0, and other text in those columns becomes NaN. "1,234" is a number only if another
    cell shows that the table uses decimal commas.
    """
    texts_with_comma = (text.strip() for row in rows for text in row.values() if "," in text)
    has_decimal_commas = any(
        _NUMBER_WITH_COMMA.fullmatch(text) and not _POSSIBLE_THOUSANDS.fullmatch(text)
        for text in texts_with_comma
    )
    parsed_rows = [
        {
            name: number
            for name, text in row.items()
            if (number := _parse_number(text, has_decimal_commas)) is not None
        }
        for row in rows
    ]
    cell_counts = Counter(name for row in parsed_rows for name in row)
    non_numeric_counts = Counter(
        name for row in parsed_rows for name, number in row.items() if math.isnan(number)
    )
    text_columns = {name for name, count in non_numeric_counts.items() if 2 * count > cell_counts[name]}
    return [{name: number for name, number in row.items() if name not in text_columns} for row in parsed_rows]


def _parse_number(text: str, has_decimal_commas: bool) -> float | None:
    """Return `text` as a float, None if it is blank, or NaN if it is not a number or is too large."""
    try:
        if abs(number := float(text)) < _MAX_MAGNITUDE:
            return number
    except ValueError:
        pass
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").strip().lstrip("'")
    if is_blank(text):
        return None
    if text.casefold() in _BOOLEAN_VALUES:
        return _BOOLEAN_VALUES[text.casefold()]
    try:
        number = float(text.replace(",", ".") if has_decimal_commas else text)
    except ValueError:
        return math.nan
    return number if abs(number) < _MAX_MAGNITUDE else math.nan
