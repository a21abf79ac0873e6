"""The on-disk array cache, outside DATA. It derives from patient data, so only its owner can read it."""

import functools
import hashlib
import itertools
import json
import os
import shutil
import sys
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from fedmdd_common.arrays import Array
from fedmdd_common.errors import FedmddError
from fedmdd_common.storage.checksums import compute_checksum
from fedmdd_common.storage.files import write_atomically

FORMAT = 2


def get_cache_directory() -> Path:
    """Return the cache directory: `$FEDMDD_CACHE`, or else the user's default for the platform."""
    return Path(os.environ.get("FEDMDD_CACHE") or user_cache_path("fedmdd"))


def compute_cache_key(*parts: str, source: str = "other") -> str:
    """Return the cache key "<source>/<hash>", which hashes `parts` and this package's source code.

    `source` is the digest of the recording that the entry derives from. `drop_entries` finds the entry by it,
    whichever version of the code stored it.
    """
    return (
        f"{source}/{hashlib.sha256(json.dumps([compute_code_digest(__name__), *parts]).encode()).hexdigest()}"
    )


def get_source_digest(key: str) -> str:
    """Return the recording digest that `key` starts with."""
    return key.partition("/")[0]


def drop_entries(sources: Collection[str], cache_directories: Iterable[Path]) -> None:
    """Delete the entries for the recording digests `sources` from each of `cache_directories`.

    All entries of earlier formats are deleted too, because their keys do not identify a recording.
    """
    names = [f"features-{FORMAT}/{source}" for source in sources]
    for directory, name in itertools.product(
        cache_directories, [*names, *(f"features-{version}" for version in range(1, FORMAT))]
    ):
        with suppress(FileNotFoundError):
            shutil.rmtree(directory / name)


def load_entry(key: str, names: Iterable[str] | None = None) -> dict[str, Array] | None:
    """Return the arrays stored under `key`, or only those in `names`. None if missing or corrupt."""
    try:
        with safe_open(_get_entry_path(key), "numpy") as file:
            checksums = file.metadata() or {}
            arrays = {name: file.get_tensor(name) for name in (checksums if names is None else names)}
    except (OSError, SafetensorError, TypeError):
        return None
    return (
        arrays
        if all(checksums.get(name) == compute_checksum(array) for name, array in arrays.items())
        else None
    )


def require_arrays(key: str, *names: str) -> list[Array]:
    """Return the arrays `names` of the entry `key`, which this command has already stored or loaded.

    Raises `FedmddError` if the entry has since been deleted or corrupted.
    """
    entry = load_entry(key, names)
    if entry is None:
        raise FedmddError(
            f"The cache {get_cache_directory()} was emptied or damaged while in use. Run the command again."
        )
    return [entry[name] for name in names]


def store_entry(key: str, arrays: Mapping[str, Array]) -> None:
    """Write `arrays` and their checksums atomically under `key`, readable only by the owner.

    Raises `FedmddError` if the cache directory is not writable.
    """
    # safetensors writes an array's raw buffer and ignores its strides.
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    content = save(arrays, {name: compute_checksum(array) for name, array in arrays.items()})
    path = _get_entry_path(key)
    try:
        for directory in (get_cache_directory(), path.parent.parent, path.parent):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(path, content, private=True, durable=False)
    except OSError as error:
        raise FedmddError(
            f"The cache {get_cache_directory()} cannot be written: {error.strerror}. "
            "Set FEDMDD_CACHE to a writable directory."
        ) from error


@functools.cache
def compute_code_digest(module: str) -> str:
    """Return the SHA-256 digest of all source files of the top-level package of `module`.

    Any constant there may affect a cached array, and in a checkout it can change without a new version.
    """
    file = getattr(sys.modules[module.partition(".")[0]], "__file__", None)
    sources = [Path(file)] if file else []  # a notebook has no file
    if sources and sources[0].name == "__init__.py":
        sources = sorted(sources[0].parent.rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def _get_entry_path(key: str) -> Path:
    return get_cache_directory() / f"features-{FORMAT}/{key}.safetensors"
