"""An in-memory cache that treats local recordings as unchanged during the many runs of one evaluation."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

_T = TypeVar("_T")


class Snapshot:
    """An in-memory cache that stores values only if `is_active`."""

    def __init__(self, *, is_active: bool) -> None:
        self.is_active = is_active
        self._values: dict[Hashable, Any] = {}

    def get_or_compute(self, key: Hashable, compute: Callable[[], _T]) -> _T:
        """Return the value stored under `key`, calling `compute` on a miss, or always if not `is_active`."""
        if not self.is_active:
            return compute()
        if key not in self._values:
            self._values[key] = compute()
        value: _T = self._values[key]
        return value


_INACTIVE_SNAPSHOT = Snapshot(is_active=False)
CURRENT_SNAPSHOT = ContextVar("snapshot", default=_INACTIVE_SNAPSHOT)


@contextmanager
def freeze_recordings() -> Iterator[None]:
    """Treat recordings as unchanged within the block, by activating an in-memory cache.

    Each recording is looked up once, features stay in memory, and sites do not check for changed files. A
    nested block keeps the `Snapshot` that is already active.
    """
    token = CURRENT_SNAPSHOT.set(
        CURRENT_SNAPSHOT.get() if CURRENT_SNAPSHOT.get().is_active else Snapshot(is_active=True)
    )
    try:
        yield
    finally:
        CURRENT_SNAPSHOT.reset(token)
