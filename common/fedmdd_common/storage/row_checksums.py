"""Checksums of every row of a SQLite database, which SQLite's own integrity check lacks.

Triggers keep the table `checksums` equal to the multiset of the rows' checksums. They call a function that
only fedmdd registers, so another program can read the database and cannot change it.
"""

import sqlite3

from blake3 import blake3

_TABLE_QUERY = (
    "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT IN ('checksums', 'sqlite_sequence')"
)


def register_checksum_function(db: sqlite3.Connection) -> None:
    """Let the connection `db` write to a database that has checksums."""
    db.create_function("row_checksum", -1, _compute_row_checksum, deterministic=True)
    db.execute("PRAGMA trusted_schema = ON")
    db.execute("PRAGMA recursive_triggers = ON")  # or INSERT OR REPLACE would not run the delete trigger


def has_checksums(db: sqlite3.Connection) -> bool:
    """Return whether `db` has the table of checksums."""
    return bool(db.execute("SELECT 1 FROM sqlite_master WHERE name = 'checksums'").fetchone())


def drop_checksum_triggers(db: sqlite3.Connection) -> None:
    """Drop the triggers of `db`, so that a migration can change its tables."""
    for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'trigger'").fetchall():
        db.execute(f"DROP TRIGGER {name}")


def rebuild_checksums(db: sqlite3.Connection) -> None:
    """Compute the checksum of every row of `db`, and create the triggers that maintain them."""
    db.execute(
        "CREATE TABLE IF NOT EXISTS checksums (id INTEGER PRIMARY KEY AUTOINCREMENT, value INTEGER NOT NULL)"
    )
    db.execute("CREATE INDEX IF NOT EXISTS checksums_of_value ON checksums (value)")
    db.execute("DELETE FROM checksums")
    for (table,) in db.execute(_TABLE_QUERY).fetchall():
        stored, old, new = (format_checksum_call(db, table, row) for row in (table, "OLD", "NEW"))
        db.execute(f"INSERT INTO checksums (value) SELECT {stored} FROM {table}")
        insert = f"INSERT INTO checksums (value) VALUES ({new});"
        delete = f"DELETE FROM checksums WHERE id = (SELECT id FROM checksums WHERE value = {old} LIMIT 1);"
        for event, body in (("INSERT", insert), ("DELETE", delete), ("UPDATE", delete + insert)):
            db.execute(f"CREATE TRIGGER {table}_{event} AFTER {event} ON {table} BEGIN {body} END")


def are_checksums_valid(db: sqlite3.Connection) -> bool:
    """Return whether no row of `db` is changed, missing or added, by its checksums. It reads every row."""
    selects = " ".join(
        f"UNION ALL SELECT {format_checksum_call(db, table, table)}, -1 FROM {table}"
        for (table,) in db.execute(_TABLE_QUERY).fetchall()
    )
    query = (
        f"SELECT 1 FROM (SELECT value, 1 AS sign FROM checksums {selects}) GROUP BY value HAVING sum(sign) "
        "LIMIT 1"
    )
    return not db.execute(query).fetchall()


def get_revision(db: sqlite3.Connection) -> int:
    """Return a number that rises whenever a row of `db` is inserted or updated."""
    return int(db.execute("SELECT coalesce(max(seq), 0) FROM sqlite_sequence").fetchall()[0][0])


def format_checksum_call(db: sqlite3.Connection, table: str, row: str) -> str:
    """Return the SQL expression for the checksum of `row`, which is `table` itself, OLD or NEW."""
    columns = [f'{row}."{column[1]}"' for column in db.execute(f"PRAGMA table_info({table})")]
    # Damaged text need not be UTF-8, so it is passed as bytes.
    arguments = (f"iif(typeof({column}) = 'text', CAST({column} AS BLOB), {column})" for column in columns)
    return f"row_checksum('{table}', {', '.join(arguments)})"


def _compute_row_checksum(table: str, *values: bytes | float | None) -> int:
    digest = blake3(table.encode())
    for value in values:
        # SQLite stores an integral real number as an integer.
        content = (
            value if isinstance(value, bytes) else b"" if value is None else (value + 0.0).hex().encode()
        )
        digest.update(b"%d %d " % (value is None, len(content))).update(content)
    return int.from_bytes(digest.digest(8), signed=True)
