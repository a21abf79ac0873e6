"""Temporary directories that may hold subject tables and keys, with cleanup after killed processes."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fedmdd_common.storage.files import try_file_lock

_PREFIX, _LOCK_FILE = "fedmdd-scratch-", ".scratch-lock"


@contextmanager
def create_scratch_directory(parent: Path | None = None) -> Iterator[Path]:
    """Yield a locked temporary directory, in `parent` if given, and delete it afterwards.

    Stale ones are deleted first.
    """
    delete_stale_scratch_directories(parent)
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True) as directory,
        Path(directory, _LOCK_FILE).open("wb") as lock_file,
        try_file_lock(lock_file, blocking=True),
    ):
        yield Path(directory)


def delete_stale_scratch_directories(parent: Path | None = None) -> None:
    """Delete the scratch directories in `parent` that have content, and that no process has locked.

    A process locks its directory before writing to it, and holds the lock until it is done or dies.
    """
    for directory in (parent or Path(tempfile.gettempdir())).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            with (directory / _LOCK_FILE).open("r+b") as lock_file, try_file_lock(lock_file) as is_acquired:
                is_stale = is_acquired and any(path.name != _LOCK_FILE for path in directory.iterdir())
            if is_stale:
                shutil.rmtree(directory)
