"""The callback through which long-running work reports its progress."""

from collections.abc import Callable

# Takes the step's description, the completed count and the total count. It runs on the caller's thread.
ProgressCallback = Callable[[str, int, int], object]


def ignore_progress(step: str, done: int, total: int) -> None:
    """Do nothing. This is the default `ProgressCallback`."""
