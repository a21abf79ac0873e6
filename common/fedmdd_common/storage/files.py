"""Atomic file writes, format version checks and single-process directory locks."""

import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, BinaryIO

from filelock import FileLock, Timeout, lock_descriptor, unlock_descriptor

from fedmdd_common.errors import FedmddError

_LOCK_PROBE_COUNT = 3
_MIN_FREE_BYTES = 10**6


def write_atomically(path: Path, content: bytes, *, private: bool = False, durable: bool = True) -> None:
    """Replace the file at `path` with `content` atomically, creating any parent directories.

    `private` makes it readable only by its owner. `durable` syncs it to disk, which a cache does not need.
    """
    with open_atomic_writer(path, private=private, durable=durable) as file:
        file.write(content)


@contextmanager
def open_atomic_writer(path: Path, *, private: bool = False, durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a temporary file that atomically replaces `path` if the block exits without an exception.

    `private` and `durable` are as for `write_atomically`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        descriptor = os.open(
            temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if private else 0o666
        )
        with os.fdopen(descriptor, "wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary_path.replace(path)
        if durable:
            sync_directory(path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


def sync_directory(directory: Path) -> None:
    """Sync `directory` to disk, which makes the name of a new file in it durable.

    A failure is ignored, because Windows and some network file systems do not support it.
    """
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def is_disk_full(directory: Path) -> bool:
    """Return whether the file system of `directory` has too little space left for a run's next step."""
    return shutil.disk_usage(directory).free < _MIN_FREE_BYTES


@contextmanager
def translate_parse_errors(path: Path, remedy: str = "Restore it from a backup.") -> Iterator[None]:
    """Convert parse errors in the block into a `FedmddError` that names `path` and gives `remedy`.

    It is for files that fedmdd wrote itself, where a parse error means corruption.
    """
    try:
        yield
    except (ValueError, LookupError, TypeError) as error:
        raise FedmddError(f"{path} is damaged. {remedy}") from error


def check_format_version(version: object, max_version: int, source: object) -> None:
    """Raise `FedmddError`, naming `source`, unless the format `version` is from 1 to `max_version`."""
    if version not in range(1, max_version + 1):
        raise FedmddError(
            f"{source} has format version {version}, and this version of fedmdd reads up to {max_version}. "
            "Upgrade fedmdd."
        )


@contextmanager
def hold_directory_lock(home: Path, process_name: str) -> Iterator[None]:
    """Hold the exclusive lock of the directory `home`. The operating system releases it if the process dies.

    Raises `FedmddError` if another process holds it. `process_name`, such as "server", is for that message.
    """
    lock = FileLock(home / "lock")
    try:
        lock.acquire(timeout=1)  # `is_locked` holds the lock briefly
    except Timeout as error:
        raise FedmddError(f"Another {process_name} is already running from {home}. Stop it first.") from error
    try:
        yield
    finally:
        lock.release()


def is_locked(home: Path) -> bool:
    """Return whether a process holds the lock of `home`. It writes nothing, so `home` may be read-only."""
    for _ in range(_LOCK_PROBE_COUNT):  # another caller holds the lock for an instant
        try:
            # NFS grants an exclusive lock only on a file that is open for writing.
            with (
                (home / "lock").open("r+b" if os.access(home / "lock", os.W_OK) else "rb") as file,
                try_file_lock(file) as is_acquired,
            ):
                if is_acquired:
                    return False
        except FileNotFoundError:
            return False
        time.sleep(0.001)
    return True


@contextmanager
def try_file_lock(file: IO[bytes], *, blocking: bool = False) -> Iterator[bool]:
    """Yield whether the exclusive lock of `file` was acquired, and hold it during the block."""
    is_acquired = lock_descriptor(file.fileno(), blocking=blocking, poll_interval=0.001)
    try:
        yield is_acquired
    finally:
        if is_acquired:
            unlock_descriptor(file.fileno())
