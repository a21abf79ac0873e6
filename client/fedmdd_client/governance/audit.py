"""The site's hash-chained log of every request that it received and every response that it sent.

Each line is a JSON object that holds the hash of the previous line. A second file holds the hash of the last
line, so a modified, removed or truncated line is detectable.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any

from fedmdd_common.errors import FedmddError
from fedmdd_common.storage.files import sync_directory, try_file_lock

_INITIAL_HASH = "0" * 64
_REVISION_FIELD = re.compile(rb', "ledger": (\d+),')
_TAIL_BYTES = 4096  # several times the longest entry


class AuditLog:
    """The audit log in the node directory `home`: audit.jsonl, and its last line's hash in audit.head."""

    def __init__(self, home: Path) -> None:
        self.path = home / "audit.jsonl"
        self._head_path = home / "audit.head"

    def append(self, **entry: Any) -> None:
        """Append `entry` with the time and the previous line's hash, and sync it to disk.

        If this raises OSError, the log is still valid.
        """
        is_new = not self.path.exists()
        # The head has a fixed length and is overwritten in place, so a crash never leaves it empty.
        with (
            open(self.path.with_suffix(".lock"), "r+b", 0, opener=_open_or_create_file) as lock_file,
            try_file_lock(lock_file, blocking=True),  # a command may write while the node does
            self.path.open("a+b", 0) as log_file,
            open(self._head_path, "r+b", 0, opener=_open_or_create_file) as head_file,
        ):
            last_line, end_offset = _read_last_line(log_file)
            log_file.truncate(end_offset)  # drop a partial line, whose response was never sent
            # The head lags the log after a crash. Any other mismatch must stay detectable.
            previous_hash = _decode_head(head_file.read()) or _INITIAL_HASH
            if last_line and previous_hash != _hash_line(last_line) and self._has_successor(previous_hash):
                previous_hash = _hash_line(last_line)
            now = datetime.now(UTC).isoformat(timespec="milliseconds")
            line = json.dumps({"time": now, **entry, "previous": previous_hash}).encode()
            unwritten = line + b"\n"
            while unwritten:  # on a full disk a write can be partial, and only the next one raises
                unwritten = unwritten[log_file.write(unwritten) :]
            os.fsync(log_file)
            if is_new:
                sync_directory(self.path.parent)
            head_file.seek(0)
            head_file.write(_hash_line(line).encode())

    def _has_successor(self, line_hash: str) -> bool:
        """Return whether any line has `line_hash` as its "previous" hash."""
        with self.path.open("rb") as file:
            return any(line.endswith(_format_line_suffix(line_hash) + b"\n") for line in file)

    def read_last_entry(self) -> dict[str, Any] | None:
        """Return the last entry, or None if there is none or it is corrupt. `read_entries` reports that."""
        try:
            with self.path.open("rb") as log_file:
                return dict(json.loads(_read_last_line(log_file)[0]))
        except (FileNotFoundError, ValueError):
            return None

    def read_ledger_revision(self) -> int:
        """Return the highest revision of the ledger that an entry records, or 0."""
        if not self.path.exists():
            return 0
        with self.path.open("rb") as file:
            return max((int(match[1]) for line in file if (match := _REVISION_FIELD.search(line))), default=0)

    def read_entries(self) -> Iterator[dict[str, Any]]:
        """Yield each entry in order, with its "hash". Raises `FedmddError` where the hash chain is broken."""
        head_hash = _decode_head(self._head_path.read_bytes()) if self._head_path.exists() else ""
        previous_hash, has_reached_head = _INITIAL_HASH, not head_hash
        if self.path.exists():
            with self.path.open("rb") as file:
                for line_number, line in enumerate(file, 1):
                    if not line.endswith(b"\n"):
                        break
                    if b"\0" in line or not line.endswith(_format_line_suffix(previous_hash) + b"\n"):
                        raise FedmddError(
                            f"{self.path} has been altered at or just before line {line_number}."
                        )
                    previous_hash = _hash_line(line[:-1])
                    has_reached_head |= previous_hash == head_hash
                    yield json.loads(line) | {"hash": previous_hash}
        if not has_reached_head:
            raise FedmddError(f"{self.path} has been altered: its last entries are changed or missing.")


def _hash_line(line: bytes) -> str:
    return hashlib.sha256(line).hexdigest()


def _format_line_suffix(previous_hash: str) -> bytes:
    """Return the bytes that end a line whose "previous" hash is `previous_hash`, without the newline."""
    return f'"previous": "{previous_hash}"}}'.encode()


def _decode_head(content: bytes) -> str:
    """Return the hash in the head file's `content`, without any NUL bytes around it."""
    return content.strip(b"\0").decode(errors="replace")


def _read_last_line(log_file: IO[bytes]) -> tuple[bytes, int]:
    """Return the last complete line of `log_file` without its newline, and the offset after that newline."""
    file_size, read_size = log_file.seek(0, os.SEEK_END), _TAIL_BYTES
    while True:
        start_offset = log_file.seek(max(0, file_size - read_size))
        complete_lines, newline, _ = log_file.read().rpartition(b"\n")
        if b"\n" in complete_lines or not start_offset:
            return complete_lines.rpartition(b"\n")[2], start_offset + len(complete_lines + newline)
        read_size *= 4


def _open_or_create_file(path: str, flags: int) -> int:
    """Open `path` as an `opener` of `open`, and create it with owner-only access if it is missing."""
    return os.open(path, flags | os.O_CREAT, 0o600)
