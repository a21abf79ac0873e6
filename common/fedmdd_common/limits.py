"""Size limits for inputs. Each is checked against a file size or a header, before any sample is read."""

from pathlib import Path

from fedmdd_common.errors import FedmddError

MAX_FILE_BYTES = 64 * 10**9
MAX_IN_MEMORY_FILE_BYTES = 10**9  # MATLAB files can only be loaded whole
MAX_EEG_HOURS = 72
MAX_AUDIO_HOURS = 6
MAX_EEG_CHANNELS = 1024
MAX_AUDIO_CHANNELS = 16
MAX_EEG_SAMPLE_RATE = 50_000
MAX_AUDIO_SAMPLE_RATE = 384_000
MAX_TABLE_BYTES = 50 * 10**6
MAX_TABLE_ROWS = 200_000


def check_upper_limit(value: float, limit: int, unit: str) -> None:
    """Raise `FedmddError` if `value`, in `unit`, exceeds `limit`. The caller prefixes the file's name."""
    if value > limit:
        raise FedmddError(f"has {round(value, 1):,} {unit}, over the limit of {limit:,}.")


def check_file_size(path: Path, limit: int = MAX_FILE_BYTES) -> None:
    """Raise `FedmddError` if the file at `path` is empty or larger than `limit` bytes."""
    size = path.stat().st_size
    if not size:
        raise FedmddError("is empty (0 bytes). Copy or export it again.")
    check_upper_limit(size, limit, "bytes")
