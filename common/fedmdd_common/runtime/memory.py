"""The memory that this process may use."""

from pathlib import Path

import psutil


def get_memory_limit_bytes() -> float:
    """Return the machine's physical memory in bytes, or the container's cgroup limit if that is lower."""
    limit_paths = [Path("/sys/fs/cgroup", name) for name in ("memory.max", "memory/memory.limit_in_bytes")]
    cgroup_limits = [
        int(text) for path in limit_paths if path.exists() and (text := path.read_text().strip()).isdigit()
    ]
    return float(min([psutil.virtual_memory().total, *cgroup_limits]))
