"""The result of extracting features from one recording, which is cached together with its arrays."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fedmdd_common import limits
from fedmdd_common.arrays import Array
from fedmdd_common.config.study import Study
from fedmdd_common.data_settings import COHORT_SETTING_KEYS, DataSettings
from fedmdd_common.datasets.digests import compute_file_digest, compute_source_digest
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals.signal import Signal
from fedmdd_common.storage import cache
from fedmdd_common.subjects import AttritionReason

MISSING_FILE_MESSAGE = "does not exist."


@dataclass(frozen=True)
class ExtractionResult:
    """The metadata of one extracted recording, or the `error` that makes it unusable."""

    error: str | None = None
    cache_key: str = ""  # empty if the result is not cached
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    ignored_markers: list[str] = field(default_factory=list)
    implausibility: str = ""  # why it must not be trained on
    recorded_seconds: float = 0
    usable_seconds: float = 0
    fingerprint: str = ""
    setup: dict[str, str] = field(default_factory=dict)
    setup_metrics: dict[str, float] = field(default_factory=dict)
    start_day: int | None = None  # the ordinal of `Recording.start_date`
    # The result of `Recording.compute_channel_fingerprints`.
    channel_fingerprints: dict[str, str] = field(default_factory=dict)
    attrition_reason: AttritionReason = "unreadable"  # the category of `error`


def build_settings_key(signal: Signal[Any], study: Study, data_settings: DataSettings) -> str:
    """Return a string of all that determines the features of `signal` apart from the recording.

    That is the study's settings for the signal, the site's `data_settings`, and the source code.
    """
    reader_settings = data_settings.model_dump_json(exclude=COHORT_SETTING_KEYS, exclude_unset=True)
    code_digest = cache.compute_code_digest(signal.settings_class.__module__)
    return "".join(
        [signal.name, study.get_signal_settings(signal.name).model_dump_json(), reader_settings, code_digest]
    )


def look_up_result(path: Path, signal: Signal[Any], settings: str) -> ExtractionResult | str:
    """Return the cached extraction result of the recording `path`, or its cache key on a miss.

    `settings` is from `build_settings_key`. A missing, unreadable or unsupported file gives a result with an
    `error`.
    """
    try:
        files = list_recording_files(path, signal)
    except FedmddError as error:
        return ExtractionResult(str(error))
    except OSError as error:
        return build_unreadable_result(error)
    try:
        key = compute_recording_key(files, settings)
    except OSError as error:
        return build_unreadable_result(error)
    entry = cache.load_entry(key)  # loads all arrays, so that a corrupt entry is recomputed
    return ExtractionResult(**json.loads(entry["outcome"].tobytes())) if entry else key


def compute_recording_key(files: Sequence[Path], settings: str) -> str:
    """Return the cache key of the recording made of `files`, under the serialised `settings`."""
    # The files of a multi-file recording refer to each other by name, so the names are part of its content.
    names = [file.name for file in files] if len(files) > 1 else [files[0].suffix.lower()]
    return cache.compute_cache_key(
        settings, *names, *map(compute_file_digest, files), source=compute_source_digest(files)
    )


def store_extraction_result(result: ExtractionResult, arrays: dict[str, Array]) -> None:
    """Store `result` and its `arrays` as one cache entry under `result.cache_key`."""
    cache.store_entry(
        result.cache_key, arrays | {"outcome": np.frombuffer(json.dumps(asdict(result)).encode(), np.uint8)}
    )


def build_unreadable_result(error: Exception) -> ExtractionResult:
    """Return the result for a recording whose reading raised `error`.

    It has no cache key and is never cached, because the cause may be transient.
    """
    if isinstance(error, OSError) and error.strerror:
        return ExtractionResult(f"cannot be read: {error.strerror}.")
    cause = " ".join(str(error).split())[:200].rstrip(".")
    return ExtractionResult(
        f"cannot be read, and may be damaged or truncated ({type(error).__name__}: {cause})."
    )


def list_recording_files(path: Path, signal: Signal[Any]) -> list[Path]:
    """Return `path` and its sidecar files.

    Raises `FedmddError` if the recording is missing, not fetched, too large or in an unsupported format.
    """
    _require_fetched_file(path)
    if not path.is_file():
        raise FedmddError("is not a file." if path.exists() else MISSING_FILE_MESSAGE)
    if signal.get_format_suffix(path) not in signal.suffixes and not signal.has_recording_content(path):
        raise FedmddError(signal.describe_unsupported_format(path))
    limits.check_file_size(path)
    sidecar_files = signal.find_sidecar_files(path)
    for file in sidecar_files:
        _require_fetched_file(file, f"has a file {file.name} that ")
    return [path, *sidecar_files]


def _require_fetched_file(path: Path, message_prefix: str = "") -> None:
    """Raise `FedmddError` if `path` is an unfetched DataLad or Git LFS file: a link or a pointer file."""
    if path.is_file():
        pointer = path.read_bytes() if path.stat().st_size < 1000 else b""
    else:
        pointer = bytes(path.readlink()) if path.is_symlink() else b""
    if b"annex/objects/" in pointer:
        raise FedmddError(
            f"{message_prefix}is a DataLad file that has not been fetched. Run `datalad get` on it."
        )
    if pointer.startswith(b"version https://git-lfs"):
        raise FedmddError(f"{message_prefix}is a Git LFS file that has not been fetched. Run `git lfs pull`.")
