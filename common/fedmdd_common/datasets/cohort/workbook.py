"""Reading of an xlsx workbook as text, with the formatting that can mean a withdrawal."""

import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedmdd_common import limits
from fedmdd_common.errors import FedmddError

_NAMESPACE = "{http://schemas.openxmlformats.org/spreadsheetml/2006/main}"
_MAX_ROWS, _MAX_COLUMNS = 2**20, 16_384  # Excel's own limits


@dataclass(frozen=True)
class Formatting:
    """What the values of a worksheet do not show. Rows are numbered from 1, and columns are indices."""

    hidden_rows: set[int] = field(default_factory=set)
    struck_cells: set[tuple[int, int]] = field(default_factory=set)
    uncached_formulas: set[tuple[int, int]] = field(default_factory=set)
    # The left column of the merged range, by each of its cells in other columns.
    merged_cells: dict[tuple[int, int], int] = field(default_factory=dict)


def read_worksheets(path: Path) -> Iterator[tuple[str, list[list[str]], Formatting]]:
    """Yield the title, the rows as text, and the formatting of each visible worksheet at `path`.

    A merged range has its text in each of its rows. Raises `FedmddError` if the workbook is unreadable or too
    large.
    """
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            unpacked_size = sum(member.file_size for member in archive.infolist())
            limits.check_upper_limit(unpacked_size, 4 * limits.MAX_TABLE_BYTES, "bytes when unpacked")
            trust_cached_values = not _has_placeholder_values(archive)
        with warnings.catch_warnings(action="ignore"):  # about unsupported styles and extensions
            workbook = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
            for worksheet in workbook.worksheets:
                if worksheet.sheet_state == "visible":
                    worksheet.reset_dimensions()  # some writers state a wrong size
                    rows = itertools.islice(worksheet.iter_rows(values_only=True), _MAX_ROWS)
                    grid = [
                        ["" if cell is None else str(cell) for cell in row[:_MAX_COLUMNS]] for row in rows
                    ]
                    yield worksheet.title, grid, _read_formatting(grid, worksheet, trust_cached_values)
    except FedmddError:
        raise
    except Exception as error:  # openpyxl raises arbitrary exception types for a corrupt file
        raise FedmddError(
            f"is not a readable xlsx workbook ({error}). Save it again, without a password."
        ) from error


def _has_placeholder_values(archive: zipfile.ZipFile) -> bool:
    """Return whether the workbook in `archive` asks to be recalculated when it is opened.

    Libraries that cannot calculate set this flag, and XlsxWriter caches 0 for every formula.
    """
    return any(
        re.search(rb"""fullCalcOnLoad=["'](1|true)""", archive.read(name))
        for name in archive.namelist()
        if name.endswith("workbook.xml")
    )


def _read_formatting(grid: list[list[str]], worksheet: Any, trust_cached_values: bool) -> Formatting:
    """Return the formatting of the read-only `worksheet`, and fill its merged ranges in `grid`.

    openpyxl's read-only mode has no public access to any of this.
    """
    from openpyxl.utils import coordinate_to_tuple
    from openpyxl.xml.functions import iterparse

    workbook, formatting, row_number = worksheet.parent, Formatting(), 0
    struck_styles = {
        str(index)
        for index, style in enumerate(workbook._cell_styles)
        if workbook._fonts[style.fontId].strike
    }
    with worksheet._get_source() as source:
        for _, element in iterparse(source):
            if element.tag == f"{_NAMESPACE}row":
                row_number, column_index = int(float(element.get("r", row_number + 1))), -1
                if element.get("hidden") in ("1", "true"):
                    formatting.hidden_rows.add(row_number)
                for cell in element:
                    column_index = (
                        coordinate_to_tuple(cell.get("r"))[1] - 1 if cell.get("r") else column_index + 1
                    )
                    if cell.get("s") in struck_styles:
                        formatting.struck_cells.add((row_number, column_index))
                    if cell.find(f"{_NAMESPACE}f") is not None:
                        value = cell.findtext(f"{_NAMESPACE}v")  # the result may be ""
                        if not (trust_cached_values and (value or (value == "" and cell.get("t") == "str"))):
                            formatting.uncached_formulas.add((row_number, column_index))
                element.clear()
            elif element.tag == f"{_NAMESPACE}mergeCell":
                _fill_merged_range(grid, element.get("ref"), formatting)
    return formatting


def _fill_merged_range(grid: list[list[str]], reference: str, formatting: Formatting) -> None:
    """Copy the text of the merged range `reference` down its left column, and record its other cells."""
    from openpyxl.utils import range_boundaries

    left, top, right, bottom = range_boundaries(reference)  # from 1, inclusive
    if not (left and top and right and bottom) or top > len(grid) or left > len(grid[top - 1]):
        return
    row_numbers = range(top, min(bottom, len(grid)) + 1)
    limits.check_upper_limit(
        len(formatting.merged_cells) + len(row_numbers) * (right - left), 10**6, "merged cells"
    )
    for row_number in row_numbers:
        row = grid[row_number - 1]
        row += [""] * (left - len(row))
        row[left - 1] = grid[top - 1][left - 1]
        formatting.merged_cells.update({(row_number, index): left - 1 for index in range(left, right)})
        if (top, left - 1) in formatting.uncached_formulas:
            formatting.uncached_formulas.add((row_number, left - 1))
