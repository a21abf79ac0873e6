"""The store's SQLite database: its schema, transactions and event log."""

import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from fedmdd_common.storage import row_checksums
from fedmdd_common.storage.files import is_disk_full
from fedmdd_common.storage.sqlite import (
    build_corruption_error,
    check_integrity,
    open_database,
    translate_corruption_errors,
    truncate_log,
)
from fedmdd_server.store.events import EVENT_CLASSES_BY_KIND, Event, EventData

_SCHEMA = """
CREATE TABLE events (
    id INTEGER PRIMARY KEY, time REAL NOT NULL, kind TEXT NOT NULL, run TEXT, site TEXT, data TEXT NOT NULL
);
CREATE INDEX events_of_run ON events (run, kind);
CREATE TABLE sites (
    name TEXT PRIMARY KEY,
    state TEXT NOT NULL,  -- invited, enrolled or revoked
    invitation TEXT,  -- the fingerprint of the latest invitation's key
    invitation_expires REAL,
    invitation_used INTEGER NOT NULL DEFAULT 0,
    key TEXT,  -- the fingerprint of the site's key
    certificate_expires REAL,
    release TEXT,
    online INTEGER NOT NULL DEFAULT 0,
    last_seen REAL,
    condition TEXT NOT NULL DEFAULT '',  -- why its latest answer was not used
    detail TEXT NOT NULL DEFAULT ''
);
CREATE TABLE runs (
    id TEXT PRIMARY KEY,
    study TEXT NOT NULL,
    state TEXT NOT NULL DEFAULT 'queued',  -- then running or waiting; then finished, failed or stopped
    stage TEXT NOT NULL DEFAULT '',
    round INTEGER NOT NULL DEFAULT 0,
    rounds INTEGER NOT NULL,
    detail TEXT NOT NULL DEFAULT '',
    awaiting TEXT NOT NULL DEFAULT '[]',  -- the sites that are slow to answer right now
    synthetic INTEGER NOT NULL DEFAULT 0,
    privacy_cost REAL NOT NULL DEFAULT 0,
    created REAL NOT NULL,
    started REAL,
    ended REAL
);
CREATE TABLE saved (run TEXT, name TEXT, content BLOB NOT NULL, PRIMARY KEY (run, name));
CREATE TABLE participants (
    run TEXT, site TEXT, has_model INTEGER NOT NULL DEFAULT 0, PRIMARY KEY (run, site)
);
"""


_MIGRATIONS = [
    [
        "ALTER TABLE runs ADD COLUMN job TEXT NOT NULL DEFAULT 'train'",
        "ALTER TABLE runs ADD COLUMN options TEXT NOT NULL DEFAULT '{}'",  # the rest of the job's settings
        "ALTER TABLE sites ADD COLUMN changed REAL NOT NULL DEFAULT 0",
        "UPDATE sites SET changed = coalesce((SELECT max(time) FROM events "
        "WHERE site = name AND kind IN ('enrolled', 'revoked')), 0)",
        "CREATE INDEX events_of_kind ON events (kind)",
    ],
    # A roster of format 2 names no analysis plan, so an unfinished run restarts.
    ["DELETE FROM saved WHERE name = 'roster'"],
    [],  # format 4 adds the checksums, which every migration computes
]


class Store:
    """A thread-safe connection to the server's SQLite database. Opening it applies pending migrations."""

    def __init__(self, path: Path, *, create: bool = False) -> None:
        self._path = path
        self._db = open_database(path, _SCHEMA, _MIGRATIONS, create=create)
        self._db.execute("PRAGMA secure_delete = ON")  # a run's intermediate totals must not outlast it
        self._lock = threading.RLock()
        self._saved_checksum = row_checksums.format_checksum_call(self._db, "saved", "saved")

    def execute(self, statement: str, *parameters: object) -> list[sqlite3.Row]:
        """Execute the SQL `statement` with `parameters`, and return all rows.

        Only modules of `fedmdd_server.store` may call it.
        """
        with self._lock, translate_corruption_errors(self._path):
            return self._db.execute(statement, parameters).fetchall()

    def select_from_artifact(self, expression: str, *parameters: object) -> Any:
        """Return the SQL `expression` of one artifact's `content`, or None if there is no such artifact.

        `parameters` end with the run's id and the artifact's name. Raises FedmddError if it is damaged.
        """
        is_valid = f"EXISTS (SELECT 1 FROM checksums WHERE value = {self._saved_checksum})"
        rows = self.execute(
            f"SELECT iif({is_valid}, {expression}, NULL) FROM saved WHERE run = ? AND name = ?", *parameters
        )
        if rows and rows[0][0] is None:
            raise build_corruption_error(self._path)
        return rows[0][0] if rows else None

    def verify_integrity(self) -> None:
        """Check the database's structure and checksums. Raises FedmddError if it is corrupt."""
        with self._lock:
            check_integrity(self._db, self._path)

    def is_disk_full(self) -> bool:
        """Return whether the database's file system is full."""
        return is_disk_full(self._path.parent)

    def truncate_log(self) -> None:
        """Empty the write-ahead log, unless a concurrent reader prevents that."""
        with self._lock, translate_corruption_errors(self._path):
            truncate_log(self._db)

    def copy_to(self, path: Path) -> None:
        """Write a consistent snapshot of the database to `path`, even during concurrent writes."""
        with (
            closing(sqlite3.connect(path)) as destination,
            self._lock,
            translate_corruption_errors(self._path),
        ):
            self._db.backup(destination)

    @contextmanager
    def open_transaction(self) -> Iterator[None]:
        """Run the block in a write transaction that commits on success and rolls back on an exception.

        A nested call joins the enclosing transaction.
        """
        with self._lock:
            if self._db.in_transaction:
                yield
                return
            with self._db:
                self._db.execute("BEGIN IMMEDIATE")
                yield

    def record_event(self, data: EventData, *, run: str | None = None, site: str | None = None) -> None:
        """Append an event with `data` and the current time, optionally for a `run` id and a `site` name."""
        self.execute(
            "INSERT INTO events (time, kind, run, site, data) VALUES (?, ?, ?, ?, ?)",
            *(time.time(), data.kind, run, site, data.model_dump_json()),
        )

    def list_events(
        self, *event_classes: type[EventData], run: str | None = None, after: int = 0, limit: int = -1
    ) -> list[Event]:
        """Return the events whose id is greater than `after`, oldest first.

        `event_classes` and the `run` id filter the events, if given. `limit` is the maximum number to return,
        and -1 means no limit.
        """
        conditions, parameters = ["id > ?"], list[object]([after])
        if run is not None:
            conditions.append("run = ?")
            parameters.append(run)
        if event_classes:
            conditions.append(f"kind IN ({', '.join('?' * len(event_classes))})")
            parameters += [event_class.kind for event_class in event_classes]
        query = f"SELECT * FROM events WHERE {' AND '.join(conditions)} ORDER BY id LIMIT ?"
        return [
            Event(
                row["id"],
                row["time"],
                row["run"],
                row["site"],
                EVENT_CLASSES_BY_KIND[row["kind"]].model_validate_json(row["data"]),
            )
            for row in self.execute(query, *parameters, limit)
        ]

    def get_latest_event(self, *event_classes: type[EventData]) -> Event | None:
        """Return the newest event of any of `event_classes`, or None if there is none."""
        query = "SELECT max(id) FROM events WHERE kind = ?"
        latest_id = max(self.execute(query, event_class.kind)[0][0] or 0 for event_class in event_classes)
        return self.list_events(after=latest_id - 1, limit=1)[0] if latest_id else None

    def get_latest_event_id(self) -> int:
        """Return the id of the newest event, or 0 if there is none."""
        return int(self.execute("SELECT coalesce(max(id), 0) FROM events")[0][0])

    def close(self) -> None:
        """Close the database connection."""
        self._db.close()
