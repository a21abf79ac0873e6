"""Cooperative cancellation of long-running work from another thread, as when a run is stopped."""

from contextvars import ContextVar


class OperationCancelled(BaseException):
    """The work was cancelled. It is a BaseException so that no handler treats it as an error in the data."""


class CancellationToken:
    """A flag that one thread sets to cancel work, and that the working thread polls."""

    def __init__(self) -> None:
        self._is_cancelled = False

    def cancel(self) -> None:
        """Request cancellation, which takes effect at the next `raise_if_cancelled`."""
        self._is_cancelled = True

    def raise_if_cancelled(self) -> None:
        """Raise OperationCancelled if `cancel` has been called."""
        if self._is_cancelled:
            raise OperationCancelled


_DEFAULT_TOKEN = CancellationToken()
# The token of the work that the current thread is running. The default token is never cancelled.
CURRENT_CANCELLATION_TOKEN = ContextVar("cancellation", default=_DEFAULT_TOKEN)
