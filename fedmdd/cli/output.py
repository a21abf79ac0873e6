"""What the commands print: text, tables, JSON, progress bars and logs."""

import codecs
import io
import json
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column
from rich.text import Text

from fedmdd_common.formatting import align_columns
from fedmdd_common.runtime.progress import ProgressCallback

if TYPE_CHECKING:
    from fedmdd_common.evaluation.summary import Summary

LOG_FORMAT_VARIABLE = "FEDMDD_LOG_FORMAT"
# Control characters other than a newline or a tab, and those that reorder text.
_CONTROL_CHARACTER = re.compile("[\\0-\\x08\\x0b-\\x1f\\x7f-\\x9f\\u202a-\\u202e\\u2066-\\u2069]")


def escape_control_characters(text: str) -> str:
    """Return `text` with each character that a terminal would obey written as its escape sequence."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


class _TextConsole(Console):
    """A console that prints every string as text, since it may come from a table or a file name."""

    def render_str(self, text: str, **options: Any) -> Text:
        """Return `text` without markup or control characters."""
        return Text(escape_control_characters(text))


class _TextFormatter(logging.Formatter):
    """A log formatter that escapes control characters."""

    def format(self, record: logging.LogRecord) -> str:
        """Return `record` as text."""
        return escape_control_characters(super().format(record))


stdout, stderr = _TextConsole(soft_wrap=True), _TextConsole(soft_wrap=True, stderr=True)


def configure_output_encoding() -> None:
    """Configure stdout and stderr to print "?" for a character that they cannot encode.

    An ASCII encoding means that no locale was set, so it is replaced by UTF-8.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            is_ascii = codecs.lookup(stream.encoding).name == "ascii"
            stream.reconfigure(encoding="utf-8" if is_ascii else None, errors="replace")


def print_json(document: Any) -> None:
    """Print `document` as indented JSON. Raise `ValueError` if it contains NaN or infinity."""
    print(json.dumps(document, indent=2, allow_nan=False))


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print `header` and `rows` in aligned columns."""
    print(escape_control_characters("\n".join(align_columns([header, *rows]))))


def print_summary(summary: "Summary", directory: Path, *, as_json: bool) -> None:
    """Print a run's headline and the paths of its model and report in `directory`, or `summary` as JSON."""
    if as_json:
        print_json(summary.to_json())
    else:
        stdout.print(
            f"{summary.format_headline()}\nModel:  {directory / 'model.fedmdd'}\nReport: "
            f"{directory / 'report.html'}"
        )


@contextmanager
def show_progress_bar() -> Iterator[ProgressCallback]:
    """Show a temporary progress bar if stderr is a terminal, and yield the callback that updates it."""
    label_column = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=False))
    columns = BarColumn(24), MofNCompleteColumn(), label_column
    with Progress(*columns, console=stderr, transient=True, disable=not stderr.is_terminal) as bar:
        task_id = bar.add_task("", total=None)
        yield lambda step, completed, total: bar.update(
            task_id, description=step, completed=completed, total=total
        )


class _ConsoleHandler(logging.Handler):
    """A log handler that prints through the stderr console, so that messages appear above a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        """Print the message of `record` to the stderr console, without a level or timestamp."""
        stderr.print(record.getMessage())


def configure_api_logging() -> None:
    """Print the Python API's log messages of level INFO and above to stderr."""
    _attach_handler(_ConsoleHandler(), "fedmdd", "fedmdd_deploy")


class _JsonLinesFormatter(logging.Formatter):
    """A log formatter that emits one JSON object for each record, including the record's extra `fields`."""

    def format(self, record: logging.LogRecord) -> str:
        """Return `record` as one line of JSON: time, level, logger, message, exception and extra fields."""
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry | getattr(record, "fields", {}))


def start_logging(log_format: str | None = None) -> None:
    """Print the server's and the node's log to stderr, with timestamps.

    `log_format` is "text" or "json". If it is None, FEDMDD_LOG_FORMAT decides.
    """
    handler, text_formatter = (
        logging.StreamHandler(),
        _TextFormatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"),
    )
    handler.setFormatter(
        _JsonLinesFormatter()
        if (log_format or os.environ.get(LOG_FORMAT_VARIABLE)) == "json"
        else text_formatter
    )
    _attach_handler(handler, "fedmdd_client", "fedmdd_server")


def _attach_handler(handler: logging.Handler, *packages: str) -> None:
    for package in packages:
        logging.getLogger(package).setLevel(logging.INFO)
        logging.getLogger(package).addHandler(handler)
