"""Discovery of the recordings in a directory, and of the signal of each."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from fedmdd_common.signals import SIGNALS

# Suffixes of documents and sidecar files, which get no warning about an unsupported format.
_NON_RECORDING_SUFFIXES = [
    ".txt",
    ".csv",
    ".tsv",
    ".json",
    ".xml",
    ".toml",
    ".ini",
    ".yaml",
    ".log",
    ".md",
    ".rtf",
    ".html",
    ".pdf",
    ".doc",
    ".docx",
    ".xls",
    ".xlsx",
    ".db",
    ".jpg",
    ".jpeg",
    ".png",
    ".tif",
    ".textgrid",
    ".srt",
    ".rttm",
    ".vtt",
    ".lab",
    ".fedmdd",
    ".vmrk",
    ".fdt",
    ".eeg",
    ".dat",
    ".21e",
    ".pnt",
    ".elp",
    ".sfp",
    ".bvef",
    ".locs",
    ".ced",
]


def detect_signal(path: Path) -> str | None:
    """Return the name of the signal whose file suffixes include that of `path`, or None."""
    return next(
        (name for name, signal in SIGNALS.items() if signal.get_format_suffix(path) in signal.suffixes), None
    )


def is_system_file(name: str) -> bool:
    """Return whether `name` is a hidden file, or one that macOS, Windows or Office creates for itself."""
    return name.startswith((".", "~$")) or name in ("__MACOSX", "$RECYCLE.BIN")


def find_recordings(
    directory: Path, signal: str | None = None, *, on_unsupported: Callable[[Path, str], object] | None = None
) -> list[Path]:
    """Return the recordings under `directory`, of `signal` or of any, in a platform-independent order.

    With `signal` and `on_unsupported`, as for one subject's directory, a file with an unknown suffix is
    identified by its content. `on_unsupported` is called with the path and the cause for each one that is
    neither a recording nor a sidecar file.
    """
    recordings, unrecognised_paths = list[Path](), list[Path]()
    for path in walk_files(directory):
        if file_signal := detect_signal(path):
            if signal in (file_signal, None) and SIGNALS[file_signal].is_recording(path):
                recordings.append(path)
        elif signal and on_unsupported and path.suffix.lower() not in _NON_RECORDING_SUFFIXES:
            (recordings if SIGNALS[signal].has_recording_content(path) else unrecognised_paths).append(path)
    if signal and on_unsupported and unrecognised_paths:
        sidecar_paths = {file for path in recordings for file in SIGNALS[signal].find_sidecar_files(path)}
        for path in unrecognised_paths:
            if path not in sidecar_paths:
                on_unsupported(path, SIGNALS[signal].describe_unsupported_format(path))
    return sorted(recordings, key=lambda path: path.parts)


def walk_files(directory: Path) -> Iterator[Path]:
    """Yield the files under `directory` in sorted order, without system files.

    Symbolic links are followed, and each directory is visited once.
    """
    visited = set()
    for parent, directories, files in os.walk(directory, followlinks=True):
        if (real_path := os.path.realpath(parent)) in visited:
            directories.clear()
            continue
        visited.add(real_path)
        if parent.lower().endswith(".mff") and "info.xml" in files:  # one recording, with its own logs
            directories[:], files = [], ["info.xml"]
        directories[:] = sorted(name for name in directories if not is_system_file(name))
        yield from (Path(parent, name) for name in sorted(files) if not is_system_file(name))


def get_recording_columns() -> dict[str, str]:
    """Return the subject table's column for each signal that is read from files, by signal name."""
    return {name: signal.column for name, signal in SIGNALS.items() if signal.suffixes}
