"""A site's persistent security state in SQLite: its responses, register, privacy cost, approvals
and peers.
"""

import json
import sqlite3
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from fedmdd_client.governance.audit import AuditLog
from fedmdd_common.errors import FedmddError, RequestRejectedError, SiteStateChangedError
from fedmdd_common.storage import row_checksums
from fedmdd_common.storage.sqlite import (
    check_integrity,
    open_database,
    translate_corruption_errors,
    truncate_log,
)

# Format 1. Its tables `openings` and `studies` are retained only as a record.
_SCHEMA = """
CREATE TABLE openings (vector BLOB PRIMARY KEY, sites TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE spending (run TEXT PRIMARY KEY, cost REAL NOT NULL);
CREATE TABLE studies (digest TEXT PRIMARY KEY, study TEXT NOT NULL, approved TEXT, approver TEXT);
"""
_MIGRATIONS = [
    [
        # The site's one active session, and the steps that it has responded to in that session.
        "CREATE TABLE session (id TEXT NOT NULL, content TEXT NOT NULL)",
        "CREATE TABLE answers (position TEXT NOT NULL UNIQUE, request BLOB NOT NULL, vector BLOB NOT NULL)",
        # `weights` is the digest of the model that the site last evaluated.
        "CREATE TABLE runs (run TEXT PRIMARY KEY, study TEXT, allowance REAL NOT NULL, weights BLOB)",
        # `session` is the id of the session that consumed the approval.
        "CREATE TABLE approvals (key TEXT NOT NULL, study TEXT NOT NULL, proposal TEXT NOT NULL, "
        "approved TEXT, approver TEXT, session TEXT)",
        "CREATE TABLE peers (name TEXT PRIMARY KEY, identity TEXT NOT NULL)",
        "CREATE TABLE groups (register TEXT NOT NULL)",
        # The digests of the recordings last seen in the data, each of which may have cached features.
        "CREATE TABLE recordings (source TEXT PRIMARY KEY) WITHOUT ROWID",
        # The directories in which the node has cached features.
        "CREATE TABLE caches (folder TEXT PRIMARY KEY) WITHOUT ROWID",
        # Digests that identify the subjects who have withdrawn.
        "CREATE TABLE forgotten (mark TEXT PRIMARY KEY) WITHOUT ROWID",
        # The runs whose models learnt from such a subject, and whether the coordinator has been notified.
        "CREATE TABLE retraining (run TEXT PRIMARY KEY, told INTEGER NOT NULL DEFAULT 0)",
    ],
    [
        # A session or a waiting run of format 2 names no analysis plan, so its run restarts.
        "DELETE FROM session",
        "DELETE FROM answers",
        "DELETE FROM approvals WHERE approved IS NULL",
        "ALTER TABLE groups RENAME TO register",
        # `study` is now the digest of what is approved, and `proposal` its content.
        "ALTER TABLE approvals ADD COLUMN kind TEXT NOT NULL DEFAULT 'run'",
        "ALTER TABLE approvals ADD COLUMN is_valid INTEGER NOT NULL DEFAULT 1",
        "UPDATE approvals SET is_valid = 0",
        # `cost` holds if the other sites withhold their noise, and `shared_cost` if they add it.
        "CREATE TABLE charges (run TEXT, plan TEXT, cost REAL NOT NULL, shared_cost REAL NOT NULL, "
        "PRIMARY KEY (run, plan))",
        "INSERT INTO charges SELECT run, '', cost, cost FROM spending",
        "DROP TABLE spending",
    ],
    [],  # format 4 adds the checksums, which every migration computes
]


class Ledger:
    """The database ledger.db in the node directory `home`."""

    def __init__(self, home: Path) -> None:
        self._path = home / "ledger.db"
        # Only a node that has never handled a request may create an empty ledger.
        is_new_node = not any((home / name).exists() for name in ("audit.jsonl", "runs"))
        self._db: sqlite3.Connection = open_database(self._path, _SCHEMA, _MIGRATIONS, create=is_new_node)

    def verify_integrity(self) -> None:
        """Raise `FedmddError` if the database is corrupt, or older than the audit log says that it was."""
        check_integrity(self._db, self._path)
        audited_revision = AuditLog(
            self._path.parent
        ).read_ledger_revision()  # first: the node may be running
        if self.get_revision() < audited_revision:
            raise FedmddError(
                f"{self._path} is damaged or out of date: it lacks changes that the audit log records, "
                "such as privacy "
                "costs or withdrawals. Stop the node, and restore its whole directory from one backup."
            )

    def get_revision(self) -> int:
        """Return a number that rises with every new record. The audit log stores it, to detect a rollback."""
        return row_checksums.get_revision(self._db)

    def truncate_log(self) -> None:
        """Move the write-ahead log into the database, unless a concurrent reader prevents that."""
        truncate_log(self._db)

    @contextmanager
    def begin_transaction(self) -> Iterator[None]:
        """Run the block in a write transaction, which commits on success and rolls back on an exception."""
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    def get_session(self) -> sqlite3.Row | None:
        """Return the active session's row, with its "id" and JSON "content", or None."""
        return self._fetch_row("SELECT * FROM session")

    def end_session(self) -> None:
        """Delete the active session and its recorded responses."""
        with self.begin_transaction():
            self._db.execute("DELETE FROM session")
            self._db.execute("DELETE FROM answers")

    def save_session(self, session_id: str, content: str) -> None:
        """Store the JSON `content` as the active session, replacing any other."""
        self._db.execute(
            "INSERT OR REPLACE INTO session (rowid, id, content) VALUES (1, ?, ?)", (session_id, content)
        )

    def check_step(self, position: tuple[int, ...], request_digest: bytes, step_description: str) -> bool:
        """Return True if the protocol step at `position` is new, and False if it is an exact repeat.

        `position` is the step's sort key. It starts with the fold's index, and each fold is ordered
        separately. Raises `RequestRejectedError` if a new step is out of order, and `SiteStateChangedError`
        if the step was recorded with another `request_digest`. Both messages name `step_description`.
        """
        if earlier_row := self._fetch_row(
            "SELECT request FROM answers WHERE position = ?", json.dumps(position)
        ):
            if earlier_row["request"] != request_digest:
                raise SiteStateChangedError(
                    f"{step_description} differs from one that it has already answered for this step; "
                    "expected the same bytes."
                )
            return False
        query = "SELECT position FROM answers WHERE position GLOB ? ORDER BY rowid DESC LIMIT 1"
        last_row = self._fetch_row(query, f"?{position[0]},*")
        if last_row and list(position) < json.loads(last_row["position"]):
            raise RequestRejectedError(
                f"{step_description} is out of order; expected a step after the last one that it answered."
            )
        return True

    def record_request(self, position: tuple[int, ...], request_digest: bytes) -> None:
        """Record that the site begins to compute its response to a new request for the step at `position`."""
        self._db.execute("INSERT INTO answers VALUES (?, ?, x'')", (json.dumps(position), request_digest))

    def record_response(self, position: tuple[int, ...], vector_digest: bytes, step_description: str) -> None:
        """Record the digest of the response to the request that is recorded for the step at `position`.

        Raises `SiteStateChangedError`, naming `step_description`, if a different response is recorded there:
        one secure aggregation mask on two vectors would reveal their difference.
        """
        key = json.dumps(position)
        self._db.execute(
            "UPDATE answers SET vector = ? WHERE position = ? AND vector = x''", (vector_digest, key)
        )
        if not self._fetch_row("SELECT 1 FROM answers WHERE position = ? AND vector = ?", key, vector_digest):
            raise SiteStateChangedError(f"it cannot reproduce its earlier response to {step_description}.")

    def get_run(self, run_id: str) -> sqlite3.Row | None:
        """Return the run's row, with its privacy "allowance" and "study" and "weights" digests, or None."""
        return self._fetch_row("SELECT * FROM runs WHERE run = ?", run_id)

    def record_run(
        self, run_id: str, study_digest: str, max_cost: float, *, is_renewable: bool = False
    ) -> None:
        """Record a start of run `run_id`, which may spend a further shared privacy cost of `max_cost`.

        A restart raises the run's cost limit only if it `is_renewable`. It replaces `study_digest`, and
        clears the weights digest and any retraining flag.
        """
        self._db.execute(
            "INSERT INTO runs VALUES (?, ?, ?, NULL) "
            "ON CONFLICT (run) DO UPDATE SET study = ?2, allowance = iif(?4, ?3, min(allowance, ?3)), "
            "weights = NULL",
            (run_id, study_digest, self.get_shared_cost(run_id) + max_cost, is_renewable),
        )
        self._db.execute("DELETE FROM retraining WHERE run = ?", (run_id,))  # its training restarts too

    def record_weights(self, run_id: str, digest: bytes) -> None:
        """Record `digest` as that of the model that the site last evaluated in run `run_id`."""
        self._db.execute("UPDATE runs SET weights = ? WHERE run = ?", (digest, run_id))

    def get_privacy_cost(self, *, run_id: str | None = None, plan_digest: str | None = None) -> float:
        """Return the privacy cost μ² that holds whatever other sites do: of one run, of one plan, or of all
        runs.
        """
        query = "SELECT total(cost) FROM charges WHERE run = coalesce(?, run) AND plan = coalesce(?, plan)"
        return float(self._db.execute(query, (run_id, plan_digest)).fetchone()[0])

    def get_shared_cost(self, run_id: str) -> float:
        """Return the privacy cost μ² of run `run_id` if the other sites added their parts of the noise."""
        return float(
            self._db.execute("SELECT total(shared_cost) FROM charges WHERE run = ?", (run_id,)).fetchone()[0]
        )

    def list_plan_runs(self, plan_digest: str) -> set[str]:
        """Return the ids of the runs that have released a sum under the plan `plan_digest`."""
        return self._fetch_column("SELECT run FROM charges WHERE plan = ?", plan_digest)

    def add_privacy_cost(self, run_id: str, plan_digest: str, cost: float, shared_cost: float) -> None:
        """Charge a run under a plan. `cost` holds whatever other sites do, and `shared_cost` if they add
        noise.
        """
        self._db.execute(
            "INSERT INTO charges VALUES (?, ?, ?, ?) "
            "ON CONFLICT (run, plan) DO UPDATE SET cost = cost + excluded.cost, shared_cost = shared_cost + "
            "excluded.shared_cost",
            (run_id, plan_digest, cost, shared_cost),
        )

    def list_approvals(self, kind: str | None = None, *, key: str | None = None) -> list[sqlite3.Row]:
        """Return the rows of the approvals, oldest first, optionally only those of one `kind` or `key`.

        A row has no "approved" time while it is pending, and a false "is_valid" once it is revoked or
        replaced.
        """
        query = (
            "SELECT * FROM approvals WHERE kind = coalesce(?, kind) AND key = coalesce(?, key) ORDER BY rowid"
        )
        with translate_corruption_errors(self._path):
            return self._db.execute(query, (kind, key)).fetchall()

    def list_valid_approvals(self, kind: str | None = None, *, key: str | None = None) -> list[sqlite3.Row]:
        """Return those rows of `list_approvals` that are granted, and neither revoked nor replaced."""
        return [row for row in self.list_approvals(kind, key=key) if row["approved"] and row["is_valid"]]

    def add_pending_approval(self, kind: str, key: str, digest: str, content: str) -> None:
        """Store the JSON `content` for the staff to review. It replaces any pending one of the same
        `kind`.
        """
        self._db.execute("DELETE FROM approvals WHERE approved IS NULL AND kind = ?", (kind,))
        self._db.execute(
            "INSERT INTO approvals (kind, key, study, proposal) VALUES (?, ?, ?, ?)",
            (kind, key, digest, content),
        )

    def delete_pending_approvals(self, kinds: Collection[str]) -> None:
        """Delete the pending approvals of `kinds`."""
        self._db.executemany("DELETE FROM approvals WHERE approved IS NULL AND kind = ?", zip(kinds))

    def grant_approval(self, key: str, *, approver: str) -> None:
        """Mark the pending approval `key` as granted now by `approver`."""
        self._db.execute(
            "UPDATE approvals SET approved = datetime(), approver = ? WHERE key = ? AND approved IS NULL",
            (approver, key),
        )

    def invalidate_approvals(self) -> None:
        """Mark every granted approval as no longer valid. Its row stays as a record."""
        self._db.execute("UPDATE approvals SET is_valid = 0 WHERE approved IS NOT NULL")

    def get_register(self) -> str | None:
        """Return the JSON register of the site's subjects, or None if none is stored."""
        row = self._fetch_row("SELECT register FROM register")
        return row["register"] if row else None

    def save_register(self, register: str) -> None:
        """Replace the stored register of subjects with the JSON `register`."""
        self._db.execute("INSERT OR REPLACE INTO register (rowid, register) VALUES (1, ?)", (register,))

    def get_peers(self) -> dict[str, str]:
        """Return the last seen key fingerprint of each site on an earlier roster, by site name."""
        return dict(self._db.execute("SELECT name, identity FROM peers").fetchall())

    def save_peers(self, identities: Mapping[str, str]) -> None:
        """Store the key fingerprints in `identities` by site name, replacing earlier ones of those sites."""
        self._db.executemany("INSERT OR REPLACE INTO peers VALUES (?, ?)", identities.items())

    def get_recording_digests(self) -> set[str]:
        """Return the digests of the recordings that the latest run found."""
        return self._fetch_column("SELECT source FROM recordings")

    def replace_recording_digests(self, digests: set[str]) -> set[str]:
        """Replace the stored recording digests with `digests`, and return the digests that were removed."""
        stored_digests = self.get_recording_digests()
        if stored_digests != digests:
            with self.begin_transaction():
                self._db.execute("DELETE FROM recordings")
                self._db.executemany("INSERT INTO recordings VALUES (?)", zip(digests))
        return stored_digests - digests

    def register_cache_directory(self, directory: Path) -> set[Path]:
        """Record `directory` as a feature cache, and return every cache directory that the node has used."""
        stored_directories = self._fetch_column("SELECT folder FROM caches")
        if str(directory) not in stored_directories:
            self._db.execute("INSERT OR IGNORE INTO caches VALUES (?)", (str(directory),))
        return {directory, *map(Path, stored_directories)}

    def get_withdrawn_digests(self) -> set[str]:
        """Return the digests that identify the subjects who have withdrawn."""
        return self._fetch_column("SELECT mark FROM forgotten")

    def record_withdrawal(self, digests: Collection[str], run_ids: Collection[str]) -> None:
        """Store the `digests` that identify a withdrawn subject, and flag `run_ids` for retraining."""
        self._db.executemany("INSERT OR IGNORE INTO forgotten VALUES (?)", zip(digests))
        self._db.executemany("INSERT OR IGNORE INTO retraining (run) VALUES (?)", zip(run_ids))

    def get_runs_to_retrain(self, *, unreported_only: bool = False) -> set[str]:
        """Return the runs flagged for retraining. `unreported_only` omits those sent to the coordinator."""
        return self._fetch_column("SELECT run FROM retraining WHERE NOT (told AND ?)", unreported_only)

    def mark_runs_reported(self, run_ids: Collection[str]) -> None:
        """Record that the coordinator has been notified that the models of `run_ids` need retraining."""
        self._db.executemany("UPDATE retraining SET told = 1 WHERE run = ?", zip(run_ids))

    def purge_deleted_rows(self) -> None:
        """Rewrite the database and truncate its write-ahead log, since both can still hold deleted rows.

        Raises `FedmddError` if a reader in another process blocks the checkpoint.
        """
        self._db.execute("VACUUM")
        if self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
            raise FedmddError(
                "Another process is reading the ledger, so its deleted rows are not purged. Run this again."
            )

    def close(self) -> None:
        """Close the database connection."""
        self._db.close()

    def _fetch_column(self, query: str, *parameters: object) -> set[str]:
        """Return the distinct values in the first column of the result of `query`."""
        with translate_corruption_errors(self._path):
            return {row[0] for row in self._db.execute(query, parameters)}

    def _fetch_row(self, query: str, *parameters: object) -> sqlite3.Row | None:
        """Return the first row of the result of `query`, or None."""
        with translate_corruption_errors(self._path):
            row: sqlite3.Row | None = self._db.execute(query, parameters).fetchone()
        return row
