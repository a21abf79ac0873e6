"""File digests, cached for as long as a file's inode, size and timestamps are unchanged."""

import functools
import hashlib
import json
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from blake3 import blake3

from fedmdd_common.storage import cache

# Feature extraction reads only part of a larger file, so hashing all of it would take far longer.
_MAX_HASHED_BYTES = 256 * 2**20
# Timestamps have limited resolution, so a more recently written file could change again without a new one.
MIN_STABLE_AGE_SECONDS = 2


def compute_file_digest(path: Path) -> str:
    """Return a string that changes whenever the file at `path` does: normally its BLAKE3 digest.

    For a file larger than `_MAX_HASHED_BYTES`, it is derived from the path, inode, size and timestamps.
    """
    status = path.stat()
    stat_signature = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if status.st_size > _MAX_HASHED_BYTES:
        return _compute_stat_key(path.absolute(), stat_signature)
    if time.time() - status.st_ctime > MIN_STABLE_AGE_SECONDS:
        return _compute_cached_digest(path.absolute(), stat_signature)
    return _hash_file(path).hex()


@functools.lru_cache(maxsize=2**16)  # every run needs each recording's digest several times
def _compute_cached_digest(path: Path, stat_signature: tuple[int, ...]) -> str:
    """Return the BLAKE3 digest of `path`, cached on disk under its path and `stat_signature`."""
    if entry := cache.load_entry(key := _compute_stat_key(path, stat_signature)):
        return entry["digest"].tobytes().hex()
    cache.store_entry(key, {"digest": np.frombuffer(digest := _hash_file(path), np.uint8)})
    return digest.hex()


def _compute_stat_key(path: Path, stat_signature: tuple[int, ...]) -> str:
    return cache.compute_cache_key("digest", str(path), *map(str, stat_signature))


def _hash_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, blake3).digest()  # type: ignore[type-var]  # it has `update`


def compute_source_digest(files: Iterable[Path]) -> str:
    """Return one digest of a recording's `files`, independent of their location, names and order."""
    return blake3(json.dumps([sorted(map(compute_content_digest, files))]).encode()).hexdigest(16)


def compute_content_digest(path: Path) -> str:
    """Return a digest of the file at `path` that, unlike `compute_file_digest`, never depends on the path.

    A file larger than `_MAX_HASHED_BYTES` is identified by its size and its first 4 MiB.
    """
    if (size := path.stat().st_size) <= _MAX_HASHED_BYTES:
        return compute_file_digest(path)
    with path.open("rb") as file:
        return blake3(file.read(2**22)).update(str(size).encode()).hexdigest()
