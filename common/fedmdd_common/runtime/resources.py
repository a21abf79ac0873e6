"""The CPU and memory limits of this process, and the division of cores among sites on one machine."""

import functools
import math
import os
from contextlib import suppress
from pathlib import Path

from fedmdd_common.errors import FedmddError

CORES_VARIABLE = "FEDMDD_CORES"


def get_core_count() -> int:
    """Return the number of cores to use: `FEDMDD_CORES` if it is set, or else those that are available.

    Raises FedmddError unless the variable is an integer from 1 to 1024.
    """
    if value := os.environ.get(CORES_VARIABLE, "").strip():
        if not (value.isdecimal() and 1 <= int(value) <= 1024):
            raise FedmddError(f"{CORES_VARIABLE} must be a whole number from 1 to 1024, not {value!r:.40}.")
        return int(value)
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(core_count, _read_cpu_quota() or core_count)


@functools.cache
def _read_cpu_quota(directory: Path = Path("/sys/fs/cgroup")) -> int | None:
    """Return the CPU quota of this process's container in whole cores, or None if it has none."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((directory / name).read_text() for name in names).split())
            return math.ceil(quota / period) if quota > 0 else None
    return None


def build_core_limit_env(process_count: int) -> dict[str, str]:
    """Return the environment variables that give each of `process_count` processes an equal core count.

    If each process used every core, contention would slow them all.
    """
    return {CORES_VARIABLE: str(max(1, get_core_count() // process_count))}
