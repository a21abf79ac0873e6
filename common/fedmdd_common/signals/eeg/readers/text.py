"""The reader of EEG stored as text columns, with a header line or without one as in MODMA."""

import csv
import itertools
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path

import numpy as np

from fedmdd_common import limits
from fedmdd_common.arrays import Floats
from fedmdd_common.data_settings import SETTINGS_FILE, DataSettings
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals.eeg.readers.source import EegSource, Traces
from fedmdd_common.signals.recording import Diagnostics

_STATED_RATE_PATTERN = re.compile(r"sampl\w*[ _]?(?:rate|freq\w*)\W{0,5}(\d+\.?\d*)", re.IGNORECASE)
_NUMERIC_ROW_PATTERN = re.compile(r'[\s"]*[-+]?\.?\d[^\s,;]*([\s,;"]+[-+]?\.?\d|[\s"]*$)')
_EVENT_ROW_PATTERN = re.compile(r"[,;]{3}[^,;\d\s.+-]")
_MAX_PREAMBLE_LINES = 100
_MIN_GAP_SECONDS = 0.25  # shorter steps are not gaps: wireless headsets timestamp samples in bursts


@dataclass(frozen=True)
class _TextLayout:
    """The preamble, delimiter and number format of a text EEG file."""

    preamble: list[str]  # the lines before the first numeric row; the last may be the header
    delimiter: str | None  # None means any whitespace
    column_count: int
    decimal_commas: bool

    @property
    def header(self) -> list[str] | None:
        """The column names in the last non-blank preamble line, or None if their count does not match."""
        line = next((line.lstrip("%#") for line in reversed(self.preamble) if line.strip()), "")
        delimiter = self.delimiter or ("\t" if "\t" in line else " ")
        cells = next(csv.reader([line.strip(" \r\n")], delimiter=delimiter, skipinitialspace=True), [])
        # Muse's header has a last column that only its event rows fill.
        is_header = len(cells) == self.column_count or (
            len(cells) == self.column_count + 1 and cells[-1] == "Elements"
        )
        return [cell.strip() for cell in cells[: self.column_count]] if is_header else None


def open_text(path: Path, data_settings: DataSettings, diagnostics: Diagnostics) -> EegSource:
    """Open the text or CSV file at `path`, which has one column per channel.

    `data_settings` supplies the unit, overrides the channel names, and gives the sampling rate if the file
    does not. An assumed or conflicting rate is reported in `diagnostics`. Raise FedmddError if the columns
    are not numeric or cannot be named.
    """
    limits.check_file_size(path, limits.MAX_IN_MEMORY_FILE_BYTES)
    layout, explicit_settings = _detect_layout(path), data_settings.model_fields_set
    header = layout.header
    names = (
        header if header and "text_channels" not in explicit_settings else list(data_settings.text_channels)
    )
    if layout.column_count != len(names):
        raise FedmddError(
            f"has {layout.column_count} columns, not the {len(names)} of {', '.join(names)}. "
            f"Name them with text_channels in {SETTINGS_FILE}."
        )
    if any(name.startswith("EXG Channel") for name in names) and not data_settings.channels:
        raise FedmddError(
            "is OpenBCI text, whose channels name no electrode. "
            f"Name them under [channels] in {SETTINGS_FILE}, "
            "or export it as EDF."
        )
    rate_match = _STATED_RATE_PATTERN.search("".join(layout.preamble))
    stated_rate = (
        float(rate_match[1])
        if rate_match
        else data_settings.text_rate
        if "text_rate" in explicit_settings
        else None
    )
    time_column = next(
        (index for index, name in enumerate(names) if re.search(r"time(?!.*format)", name, re.IGNORECASE)),
        None,
    )
    if not (stated_rate or header or time_column is not None):
        stated_rate = data_settings.text_rate
        diagnostics.notes.append(
            f"Text EEG states no sampling rate, so it is read as MODMA's: {stated_rate:g} Hz, "
            f"{', '.join(names)}. Otherwise set text_rate and text_channels in {SETTINGS_FILE}."
        )

    def read_traces(picks: list[int], max_seconds: float) -> Traces:
        rate, breaks = _infer_rate_and_gaps(path, layout, time_column, names, stated_rate, diagnostics)
        limits.check_upper_limit(rate, limits.MAX_EEG_SAMPLE_RATE, "samples a second")
        samples = _read_columns(path, layout, picks, max_row_count := int(max_seconds * rate))
        for column_index, column_values in zip(picks, samples, strict=True):
            if _is_counter(column_values[:1000]):
                raise FedmddError(
                    f"has a column {column_index + 1} that counts time or samples, "
                    f"and is not {names[column_index]}. "
                    f'Name the columns with text_channels in {SETTINGS_FILE}, and call that one "time".'
                )
        # Negative ADC counts are stored as unsigned 32-bit integers.
        np.subtract(samples, 2**32, out=samples, where=samples >= 2**31)
        if scale := data_settings.text_microvolts:
            samples *= scale
        row_count = (
            samples.shape[1]
            if samples.shape[1] < max_row_count
            else max(max_row_count, _count_lines(path) - len(layout.preamble))
        )
        return Traces(samples, rate, row_count / rate, calibrated=scale is not None, gap_indices=breaks)

    return EegSource(names, read_traces)


def _detect_layout(path: Path) -> _TextLayout:
    """Infer the layout from the first numeric row of `path`. Raise FedmddError if there is none."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = list(itertools.islice(iter(partial(file.readline, 100_000), ""), _MAX_PREAMBLE_LINES))
    first_row_index = next(
        (index for index, line in enumerate(lines) if _NUMERIC_ROW_PATTERN.match(line)), None
    )
    if first_row_index is None:
        raise FedmddError("is not columns of numbers.")
    first_row = lines[first_row_index].strip("\r\n")
    delimiter = ";" if ";" in first_row else "," if "," in first_row and "\t" not in first_row else None
    return _TextLayout(
        lines[:first_row_index],
        delimiter,
        len(first_row.split(delimiter)),
        decimal_commas="," in first_row and delimiter != ",",
    )


def _read_columns(
    path: Path, layout: _TextLayout, column_indices: list[int], max_rows: int | None, *, is_time: bool = False
) -> Floats:
    """Return the first `max_rows` rows (all if None) of the columns, with shape (n_columns, n_rows).

    A row of an event, which has a text in place of its samples, is skipped. With `is_time`, a date or a time
    of day is read as seconds. Raise FedmddError if a cell is not a number.
    """
    load_columns = partial(
        np.loadtxt,
        delimiter=layout.delimiter,
        skiprows=len(layout.preamble),
        usecols=column_indices,
        max_rows=max_rows,
        ndmin=2,
        encoding="latin-1" if layout.preamble else "utf-8-sig",
        quotechar='"',
    )
    for dtype in () if layout.decimal_commas else (np.int64, float):  # integers parse five times as fast
        with suppress(ValueError):
            return np.array(load_columns(path, dtype).T, float, order="C")
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            lines = (
                line.replace(",", ".") if layout.decimal_commas else line
                for index, line in enumerate(file)
                if index < len(layout.preamble) or not _EVENT_ROW_PATTERN.search(line)
            )
            return np.array(load_columns(lines, converters=_parse_seconds if is_time else None).T, order="C")
    except ValueError as error:
        raise FedmddError(
            f"is not columns of numbers: {str(error).partition(';')[0].rstrip('.')}."
        ) from error


def _parse_seconds(text: str) -> float:
    """Return the number, the ISO date and time, or the time of day in `text`, in seconds."""
    if ":" not in text:
        return float(text)
    time = datetime.fromisoformat(text.strip() if "-" in text[:10] else f"2000-01-01 {text.strip()}")
    return (time.replace(tzinfo=None) - datetime(2000, 1, 1)).total_seconds()


def _infer_rate_and_gaps(
    path: Path,
    layout: _TextLayout,
    time_column: int | None,
    names: list[str],
    stated_rate: float | None,
    diagnostics: Diagnostics,
) -> tuple[float, list[int]]:
    """Return the sampling rate in Hz, and the indices of the rows that follow a gap.

    The time column overrides `stated_rate`, with a warning, if they differ by over 2%. Raise FedmddError if
    neither gives a rate.
    """
    try:
        time_steps = (
            np.diff(_read_columns(path, layout, [time_column], None, is_time=True)[0])
            if time_column is not None
            else np.empty(0)
        )
    except FedmddError:  # the column has dates in another notation
        time_steps = np.empty(0)
    if time_steps.any() and not np.all(time_steps == 1):  # a step of 1 may be a sample or a millisecond
        time_steps = time_steps / (1000 if np.median(time_steps[time_steps != 0]) >= 0.5 else 1)
        is_gap = np.abs(time_steps) > _MIN_GAP_SECONDS
        if (elapsed_seconds := time_steps[~is_gap].sum()) > 0:
            rate = float((~is_gap).sum() / elapsed_seconds)
            if stated_rate and abs(stated_rate - rate) > 0.02 * rate:
                diagnostics.warnings.append(
                    f"is read at {rate:.0f} Hz by its time column, not at the stated {stated_rate:g} Hz."
                )
                stated_rate = None
            return stated_rate or round(rate), [int(row_index) + 1 for row_index in np.flatnonzero(is_gap)]
    if not stated_rate:
        raise FedmddError(
            f"is CSV that states no sampling rate. Set text_rate in {SETTINGS_FILE}, or export it as EDF."
        )
    return stated_rate, []


def _is_counter(values: Floats) -> bool:
    """Return whether a column's `values` are a sample counter or timestamps, and not a signal.

    That requires over 21 values, with over 95% of their steps near one positive size, so a counter may wrap
    around.
    """
    steps = np.diff(values)
    median_step = np.median(steps) if len(steps) > 20 else 0
    return bool(median_step > 0 and np.mean(np.abs(steps - median_step) <= median_step / 2) > 0.95)


def _count_lines(path: Path) -> int:
    with path.open("rb") as file:
        blocks = iter(partial(file.read, 2**20), b"")
        return sum(int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n"))) for block in blocks)
