"""Crash-safe SQLite databases that several processes share."""

import errno
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fedmdd_common.errors import FedmddError
from fedmdd_common.storage import row_checksums
from fedmdd_common.storage.files import check_format_version

MIN_VERSION = (3, 32)  # for iif()
_BUSY_SECONDS = 60
_STORAGE_CODES = (
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_PROTOCOL,
)
_REMEDY = "A new database would lose all its records, so restore it from a backup."


def open_database(
    path: Path, schema: str, migrations: Sequence[Sequence[str]] = (), *, create: bool
) -> sqlite3.Connection:
    """Open the database at `path` in autocommit mode, and migrate it to the current format version.

    `schema` creates version 1, and each of `migrations` raises the version by one. Raises `FedmddError` if
    the file is corrupt, has a newer version, or is missing or empty without `create`.
    """
    if sqlite3.sqlite_version_info < MIN_VERSION:
        raise FedmddError(
            f"Python has SQLite {sqlite3.sqlite_version}, and fedmdd needs "
            f"{'.'.join(map(str, MIN_VERSION))} or later."
        )
    if not create and not (path.exists() and path.stat().st_size):
        raise FedmddError(f"{path} is {'empty' if path.exists() else 'missing'}. {_REMEDY}")
    if not path.exists():  # closing a descriptor of an open database would drop this process's locks on it
        path.touch(0o600)
    # Without a write-ahead log there is no writer. In a read-only directory, SQLite must be told that.
    is_immutable = not os.access(path.parent, os.W_OK) and not Path(f"{path}-wal").exists()
    uri = path.absolute().as_uri() + ("?immutable=1" if is_immutable else "")
    db = sqlite3.connect(uri, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True)
    db.row_factory = sqlite3.Row
    steps = [schema.split(";\n"), *migrations]
    with translate_corruption_errors(path):
        db.execute("PRAGMA synchronous = FULL")
        row_checksums.register_checksum_function(db)
        if not _get_version(db) and not create:
            raise build_corruption_error(path)
        if not _get_version(db):
            db.execute("PRAGMA page_size = 32768")  # a checkpoint is written twice as fast as with 4096
            db.execute("PRAGMA journal_mode = WAL")
        if _get_version(db) < len(steps):
            _apply_migrations(db, steps, path)
        check_format_version(_get_version(db), len(steps), path)
    return db


def check_integrity(db: sqlite3.Connection, path: Path) -> None:
    """Check the structure of `db` and its rows' checksums, or raise `FedmddError` naming `path`.

    It reads the whole file, so it is for a start-up, a backup or an export.
    """
    with translate_corruption_errors(path):
        if db.execute("PRAGMA integrity_check(1)").fetchall()[0][0] != "ok" or (
            row_checksums.has_checksums(db) and not row_checksums.are_checksums_valid(db)
        ):
            raise build_corruption_error(path)


def build_corruption_error(path: Path) -> FedmddError:
    """Return the error for a damaged database at `path`."""
    return FedmddError(f"{path} is damaged. {_REMEDY}")


def truncate_log(db: sqlite3.Connection) -> bool:
    """Move the write-ahead log into the database and empty it. Return False if a reader prevents that.

    The log still holds deleted rows, and SQLite silently discards all of it after a damaged frame.
    """
    db.execute("PRAGMA busy_timeout = 1000")
    try:
        return not db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0][0]
    finally:
        db.execute(f"PRAGMA busy_timeout = {_BUSY_SECONDS * 1000}")


def is_storage_error(error: BaseException) -> bool:
    """Return whether `error` comes from a file system or a lock, so that a retry may succeed."""
    return isinstance(error, OSError) or _get_primary_code(error) in _STORAGE_CODES


def is_disk_full_error(error: BaseException) -> bool:
    """Return whether `error` says that a disk or a quota is full."""
    return (
        getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        or _get_primary_code(error) == sqlite3.SQLITE_FULL
    )


def _get_primary_code(error: BaseException) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


@contextmanager
def translate_corruption_errors(path: Path) -> Iterator[None]:
    """Convert SQLite's corruption errors in the block into a `FedmddError` that names `path`."""
    try:
        yield
    except sqlite3.DatabaseError as error:
        if type(error) is not sqlite3.DatabaseError:  # its subclasses are a full disk, a lock or a bug
            raise
        raise build_corruption_error(path) from error
    except UnicodeDecodeError as error:  # SQLite's message quotes a damaged schema
        raise build_corruption_error(path) from error


def _apply_migrations(db: sqlite3.Connection, steps: Sequence[Sequence[str]], path: Path) -> None:
    """Run, in one transaction, each of `steps` that `db` lacks. `steps[i]` creates version i + 1."""
    with db:
        db.execute("BEGIN IMMEDIATE")
        if _get_version(db) >= len(steps):  # another process has applied them meanwhile
            return
        check_integrity(db, path)  # new checksums would hide any damage
        row_checksums.drop_checksum_triggers(db)
        for version in range(_get_version(db), len(steps)):
            for statement in (*steps[version], f"PRAGMA user_version = {version + 1}"):
                db.execute(statement)
        row_checksums.rebuild_checksums(db)


def _get_version(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])
