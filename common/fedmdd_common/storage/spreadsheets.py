"""CSV output that spreadsheets cannot interpret as formulas."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence

from fedmdd_common.errors import FedmddError

FORMULA_START = r"'*[=+\-@]"


def encode_csv(rows: Iterable[Sequence[str | float]]) -> bytes:
    """Return `rows` as CSV that Excel opens as UTF-8, with formula-like text escaped by an apostrophe.

    Raises `FedmddError` if a cell, such as a file name, is not valid Unicode.
    """
    buffer = io.StringIO()
    csv.writer(buffer).writerows(
        [f"'{cell}" if isinstance(cell, str) and re.match(FORMULA_START, cell) else cell for cell in row]
        for row in rows
    )
    if invalid_line := re.search(r"^.*[\ud800-\udfff].*", buffer.getvalue(), re.MULTILINE):
        raise FedmddError(
            f"A file's name is not valid Unicode, so no table can list it. Rename it: {invalid_line[0]!a}"
        )
    return buffer.getvalue().encode("utf-8" if buffer.getvalue().isascii() else "utf-8-sig")


def encode_records(
    records: Sequence[Mapping[str, str | float]], leading_headers: Sequence[str] = ()
) -> bytes:
    """Return `records`, each with its cells by header, as by `encode_csv`. A missing cell is empty."""
    header = list(dict.fromkeys([*leading_headers, *(name for record in records for name in record)]))
    return encode_csv([header, *([record.get(name, "") for name in header] for record in records)])
