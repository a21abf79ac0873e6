"""Reading of a CSV, TSV or xlsx subject table, with any title rows, delimiter, encoding or worksheets."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from fedmdd_common import limits
from fedmdd_common.data_settings import SETTINGS_FILE, DataSettings
from fedmdd_common.datasets.cohort.columns import COLUMNS_SETTING_HINT, ColumnIndices, identify_columns
from fedmdd_common.datasets.cohort.exclusions import ExclusionCell, is_blank_or_no
from fedmdd_common.datasets.cohort.headers import is_second_header_row, join_header_rows
from fedmdd_common.datasets.cohort.items import check_total, detect_item_offset
from fedmdd_common.datasets.cohort.workbook import Formatting, read_worksheets
from fedmdd_common.errors import FedmddError
from fedmdd_common.formatting import format_name_list
from fedmdd_common.questionnaires import QUESTIONNAIRES
from fedmdd_common.settings import ENCODINGS, decode_text
from fedmdd_common.storage.spreadsheets import FORMULA_START
from fedmdd_common.subjects import Problem
from fedmdd_common.tasks.labels import parse_depression_class

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")
_MAX_HEADER_SEARCH_ROWS = 50
_SCORE_AT_VISIT = re.compile(
    r"(phq|bdi|ham.?d|hdrs|madrs|qids).{0,12}(pre|post|base|week|wk|visit|follow).*", re.I
)
_UNCACHED_FORMULA = "<formula without a cached value>"

_SKIPPED_WORKSHEET_TITLE = re.compile(
    r"exclu|ausgeschl|consent|drop|withdr|\bold|back.?up|copy|screen|fail|pilot|test|example|templ", re.I
)
_Grid = Iterable[list[str]]
_HeaderMatcher = Callable[[Sequence[str]], ColumnIndices | None]


@dataclass(frozen=True)
class Row:
    """One data row of a subject table."""

    table: Path
    row_number: int  # from 1, counting title and header rows
    cells: dict[str, str]  # the non-empty cells of standard columns, by column name
    other_cells: dict[str, str] = field(default_factory=dict)  # other non-empty cells, by lower-case header
    alternative_cells: dict[str, str] = field(default_factory=dict)  # unused id or label cells, by header
    item_cells: dict[str, list[str]] = field(default_factory=dict)  # by questionnaire


@dataclass(frozen=True)
class Sheet:
    """The parsed rows, headers and problems of one table or of several joined worksheets."""

    rows: list[Row]
    columns: dict[str, str]  # table header by standard column name
    other_headers: list[str]
    problems: list[Problem]
    # Also those of rows and worksheets that are not in `rows`, so that skipping one hides no withdrawal.
    exclusion_cells: list[ExclusionCell]
    unread_exclusion_headers: list[str]  # of other columns that may mark a withdrawal


def read_sheet(
    path: Path, settings: DataSettings, *, instrument: str = "", allow_subject_only: bool = False
) -> Sheet:
    """Return the table at `path`, read with `settings`. The keywords are as for `identify_columns`.

    Raises `FedmddError`, naming `path`, if the file is malformed, too large or has no header row.
    """
    match_header = partial(
        identify_columns,
        configured_headers=settings.columns,
        instrument=instrument,
        allow_subject_only=allow_subject_only,
    )
    problems: list[Problem] = []
    try:
        limits.check_file_size(path, limits.MAX_TABLE_BYTES)
        if path.suffix.lower() == ".xlsx":
            worksheets = {
                title: _parse_grid(path, grid, match_header, formatting)
                for title, grid, formatting in read_worksheets(path)
            }
            sheet = _join_worksheets(
                path, {title: table for title, table in worksheets.items() if table}, settings.sheets
            )
        else:
            sheet = _parse_grid(
                path, _read_delimited_rows(path, settings, match_header, problems), match_header, Formatting()
            )
        if not sheet:
            raise FedmddError(
                "has no header row. It needs the columns subject, label, and eeg or audio. "
                f"Name other headers {COLUMNS_SETTING_HINT}."
            )
    except csv.Error as error:
        raise FedmddError(f"{path}: is not valid CSV ({error}). Look for a stray quote.") from error
    except FedmddError as error:
        raise FedmddError(f"{path}: {error}") from error
    if sheet.unread_exclusion_headers:
        message = (
            f"The column {format_name_list(sheet.unread_exclusion_headers)} leaves nobody out. "
            f"If it marks withdrawals or exclusions, name it as excluded {COLUMNS_SETTING_HINT}."
        )
        is_configured = "excluded" in settings.columns
        problems.append(Problem(str(path), None, "note" if is_configured else "warning", message))
    return replace(sheet, problems=problems + sheet.problems)


def read_raw_rows(path: Path, settings: DataSettings) -> list[list[str]]:
    """Return the header and the rows of the table at `path` as text, whether or not its columns are known."""
    limits.check_file_size(path, limits.MAX_TABLE_BYTES)
    if path.suffix.lower() == ".xlsx":
        grid = next((rows for _, rows, _ in read_worksheets(path)), [])
    else:
        columns = ColumnIndices({}, {}, [], [], [], [])
        try:
            grid = list(
                _read_delimited_rows(path, settings, lambda cells: columns if len(cells) > 1 else None, [])
            )
        except csv.Error:
            return []
    rows = [list(map(_clean_cell, row)) for row in grid if any(row)]
    widths = [sum(map(bool, row)) for row in rows[:_MAX_HEADER_SEARCH_ROWS]]
    return rows[widths.index(max(widths)) :] if rows else []


def _read_delimited_rows(
    path: Path, settings: DataSettings, match_header: _HeaderMatcher, problems: list[Problem]
) -> _Grid:
    """Return the rows of the text file `path`, split at the first delimiter that gives a header row.

    There are no rows if none does. A guessed legacy encoding adds a note to `problems`.
    """
    text, encoding = decode_text(path.read_bytes(), (settings.encoding,) if settings.encoding else ENCODINGS)
    if not encoding.startswith("utf") and encoding != settings.encoding:
        message = f"is read as {encoding}. If names look wrong, set encoding in {SETTINGS_FILE}."
        problems.append(Problem(str(path), None, "note", message))
    leading_lines = text[:100_000].splitlines()[:_MAX_HEADER_SEARCH_ROWS]
    delimiters = sorted(",;\t|", key=lambda delimiter: delimiter != "\t" and path.suffix.lower() == ".tsv")
    for delimiter in delimiters:
        create_reader = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
        if _find_header(
            [list(map(_clean_cell, next(create_reader([line]), []))) for line in leading_lines], match_header
        ):
            # Strict, since an unclosed quote would consume the rows after it.
            return create_reader(io.StringIO(text, newline=""), strict=True)
    return []


def _join_worksheets(path: Path, sheets: dict[str, Sheet], configured_titles: Sequence[str]) -> Sheet | None:
    """Return the worksheets `configured_titles` of `sheets` as one sheet, or None if there are none.

    Without `configured_titles`, it joins the first worksheet and those with the same columns and different
    subjects, skipping titles such as "Excluded". Titles that name the classes replace a missing label column.
    Exclusions come from all of `sheets`. Raises `FedmddError` if a configured title is not in `sheets`.
    """
    titles_by_key = {title.casefold(): title for title in sheets}
    if missing_titles := [name for name in configured_titles if name.casefold() not in titles_by_key]:
        raise FedmddError(
            f"has no worksheet {missing_titles[0]!r} with a header row. It "
            f"has {format_name_list([*sheets], 12)}."
        )
    if not sheets:
        return None
    used_titles, seen_ids = [titles_by_key[name.casefold()] for name in configured_titles], set[str | None]()
    if not configured_titles:
        candidate_titles = [title for title in sheets if not _SKIPPED_WORKSHEET_TITLE.search(title)]
        for title in candidate_titles or [*sheets][:1]:
            subject_ids = {row.cells.get("subject") for row in sheets[title].rows} - {None}
            if not used_titles or (
                sheets[title].columns.keys() == sheets[used_titles[0]].columns.keys()
                and seen_ids.isdisjoint(subject_ids)
            ):
                used_titles.append(title)
                seen_ids |= subject_ids
    used_sheets = [sheets[title] for title in used_titles]
    problems = [problem for sheet in used_sheets for problem in sheet.problems]
    unused_titles = [repr(title) for title in sheets if title not in used_titles and sheets[title].rows]
    if not configured_titles and (unused_titles or len(used_titles) > 1):
        selection = format_name_list(list(map(repr, used_titles)), 12)
        if unused_titles:
            selection += f", and not {format_name_list(unused_titles)}"
        message = f"is read from the worksheet {selection}. To choose, set sheets in {SETTINGS_FILE}."
        problems.append(Problem(str(path), None, "warning", message))
    columns = {column: header for sheet in reversed(used_sheets) for column, header in sheet.columns.items()}
    rows = [row for sheet in used_sheets for row in sheet.rows]
    if (
        "label" not in columns
        and len(classes := set(map(parse_depression_class, used_titles))) > 1
        and all(classes)
    ):
        columns["label"] = "the worksheets' names"
        rows = [
            replace(row, cells=row.cells | {"label": parse_depression_class(title) or ""})
            for title in used_titles
            for row in sheets[title].rows
        ]
    exclusion_cells = [
        replace(cell, worksheet=title if len(sheets) > 1 else "")
        for title, sheet in sheets.items()
        for cell in sheet.exclusion_cells
    ]
    unread_headers = dict.fromkeys(
        header for sheet in sheets.values() for header in sheet.unread_exclusion_headers
    )
    return Sheet(rows, columns, used_sheets[0].other_headers, problems, exclusion_cells, list(unread_headers))


def _parse_grid(
    path: Path, grid: _Grid, match_header: _HeaderMatcher, formatting: Formatting
) -> Sheet | None:
    """Return the sheet that starts at the first header row of `grid`, or None if there is no such row."""
    lines = enumerate(grid, 1)
    leading_lines = list(itertools.islice(lines, _MAX_HEADER_SEARCH_ROWS + 1))
    if not (found := _find_header([list(map(_clean_cell, line)) for _, line in leading_lines], match_header)):
        return None
    header, columns, header_row_count = found
    used_indices = {*columns.standard_columns.values(), *columns.exclusions}
    sheet = Sheet(
        rows=[],
        columns={name: header[index] for name, index in columns.standard_columns.items()},
        other_headers=[name for index, name in enumerate(header) if name and index not in used_indices],
        problems=[],
        exclusion_cells=[],
        unread_exclusion_headers=[header[index] for index in columns.unread_exclusions],
    )
    for index in columns.item_columns[-1:]:
        message = (
            f"{header[index]} is a single question, not a score. Add the total, or name it "
            f"{COLUMNS_SETTING_HINT}."
        )
        sheet.problems.append(Problem(str(path), None, "warning", message))
    if not (columns.items or columns.item_columns) and (
        unread := [name for name in sheet.other_headers if _SCORE_AT_VISIT.fullmatch(name)]
    ):
        message = (
            f"{format_name_list(unread)} is not read as a score. Give each visit a row with a column "
            f"visit, or name one {COLUMNS_SETTING_HINT}."
        )
        sheet.problems.append(Problem(str(path), None, "warning", message))
    _add_rows(
        sheet,
        path,
        header,
        match_header,
        itertools.chain(leading_lines[header_row_count:], lines),
        formatting,
    )
    for name in columns.items:
        _apply_items(sheet, path, name)
    return sheet


def _find_header(
    rows: list[list[str]], match_header: _HeaderMatcher
) -> tuple[list[str], ColumnIndices, int] | None:
    """Return the header among the leading `rows`, its columns, and the number of rows up to its end."""
    for index, row in enumerate(rows):
        header = join_header_rows(rows[index - 1], row, may_be_title=True) if index else row
        if columns := match_header(header):
            next_row = rows[index + 1] if index + 1 < len(rows) else []
            if not is_second_header_row(row, next_row, columns.standard_columns.get("subject", 0)):
                return header, columns, index + 1
            if columns := match_header(header := join_header_rows(row, next_row, may_be_title=False)):
                return header, columns, index + 2
    return None


def _apply_items(sheet: Sheet, path: Path, questionnaire: str) -> None:
    """Set each row's score of `questionnaire` from its items, or remove it, with a warning, if in doubt."""
    scale = QUESTIONNAIRES[questionnaire]
    sheet.columns.setdefault(questionnaire, "the sum of its items")
    offset, warning = detect_item_offset([row.item_cells[questionnaire] for row in sheet.rows], scale)
    if warning:
        sheet.problems.append(Problem(str(path), None, "warning", warning))
    for row in sheet.rows:
        score, doubt = check_total(
            row.cells.pop(questionnaire, ""), row.item_cells[questionnaire], offset, scale
        )
        if score:
            row.cells[questionnaire] = score
        if doubt:
            message = f"has a {scale.title} score that {doubt}. The score is not used."
            sheet.problems.append(Problem(str(path), row.cells.get("subject"), "warning", message))


def _add_rows(
    sheet: Sheet,
    path: Path,
    header: list[str],
    match_header: _HeaderMatcher,
    lines: Iterable[tuple[int, list[str]]],
    formatting: Formatting,
) -> None:
    """Add the numbered `lines` below `header` to the rows, exclusion cells and problems of `sheet`."""
    packed_header, suffix = [cell for cell in header if cell], path.suffix.lower()
    header_columns, packed_columns = match_header(header), match_header(packed_header)
    assert header_columns and packed_columns
    subject_id = ""
    for row_number, line in lines:
        columns, headers = header_columns, header
        if suffix == ".tsv" and len(packed_line := [cell for cell in line if cell]) == len(packed_header):
            # Tabs were doubled to align the columns.
            line, columns, headers = packed_line, packed_columns, packed_header
        line = line + [""] * (len(headers) - len(line))
        cells = {
            column: text
            for column, index in columns.standard_columns.items()
            if (text := _clean_cell(line[index]))
        }
        exclusion_texts = [
            (headers[index], _read_exclusion_cell(line, row_number, index, formatting))
            for index in columns.exclusions
        ]
        if cells == sheet.columns or not (cells or any(text for _, text in exclusion_texts)):
            subject_id = ""
            continue
        has_extra_cells = suffix != ".xlsx" and any(cell.strip() for cell in line[len(headers) :])
        # A subject's id is often written, or merged, only in the first of their rows.
        subject_id = cells.get("subject", subject_id)
        for name, text in exclusion_texts:
            defect = _describe_defect(text, row_number, "subject" in cells, has_extra_cells)
            if subject_id and (text or defect):
                sheet.exclusion_cells.append(ExclusionCell(path, subject_id, name, text, defect=defect))
        if subject_id and (defect := _describe_formatting(line, row_number, columns, formatting)):
            sheet.exclusion_cells.append(ExclusionCell(path, subject_id, "", "", defect=defect))
        if has_extra_cells:
            message = f"row {row_number} has more cells than the header, so is left out. Is a comma unquoted?"
            sheet.problems.append(Problem(str(path), cells.get("subject"), "error", message))
            continue
        other_cells = {name: line[index] for name, index in columns.other_columns.items() if line[index]}
        alternative_cells = {
            headers[index]: _clean_cell(line[index]) for index in columns.alternative_columns
        }
        item_cells = {name: [line[index] for index in indices] for name, indices in columns.items.items()}
        sheet.rows.append(Row(path, row_number, cells, other_cells, alternative_cells, item_cells))
        if len(sheet.rows) > limits.MAX_TABLE_ROWS:
            raise FedmddError(f"has more rows than the limit of {limits.MAX_TABLE_ROWS:,}.")


def _read_exclusion_cell(line: list[str], row_number: int, index: int, formatting: Formatting) -> str:
    """Return the text at `index` of `line`, so that neither a merged cell nor a formula counts as blank."""
    index = formatting.merged_cells.get((row_number, index), index)
    return (
        _UNCACHED_FORMULA if (row_number, index) in formatting.uncached_formulas else _clean_cell(line[index])
    )


def _describe_formatting(
    line: list[str], row_number: int, columns: ColumnIndices, formatting: Formatting
) -> str:
    """Return how the formatting of `line` may mark a withdrawal, and the remedy, or "" if it does not."""
    if row_number in formatting.hidden_rows:
        return f"row {row_number} is hidden. To keep the subject, show the row or clear the filter."
    if formatting.struck_cells and any(
        line[index] and (row_number, index) in formatting.struck_cells
        for index in columns.standard_columns.values()
    ):
        return f"row {row_number} is struck through. To keep the subject, remove that formatting."
    return ""


def _describe_defect(text: str, row_number: int, has_subject_id: bool, has_extra_cells: bool) -> str:
    """Return why the exclusion cell `text` cannot be trusted and how to fix it, or "" if it can be."""
    if has_extra_cells:
        return f"row {row_number} has more cells than the header. To keep the subject, correct that row."
    if text == _UNCACHED_FORMULA:
        return (
            "it holds a formula without a cached value. To keep the subject, write no, "
            "or recalculate and save the workbook in Excel or LibreOffice."
        )
    if not has_subject_id and not is_blank_or_no(text):
        return (
            f"row {row_number}, below theirs, holds {text[:60]!r} and no id. "
            "To keep the subject, give that row its own id, or clear the cell."
        )
    return ""


def _clean_cell(cell: str) -> str:
    """Return `cell` without surrounding spaces, invisible characters and spreadsheet text escapes."""
    if cell.isascii() and cell.isprintable() and "'" not in cell and "=" not in cell:
        return cell.strip()
    text = re.sub("[\0\u200b\ufeff]", "", cell).replace("\xa0", " ").strip()
    if formula_match := re.fullmatch(r'="(.*)"', text):  # exports write this to keep leading zeros in Excel
        return formula_match[1]
    return re.sub(rf"^'(?={FORMULA_START}|\d+$)", "", text)
