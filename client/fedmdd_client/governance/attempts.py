"""A retry limit for protocol steps that raise an unexpected error or crash the node."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fedmdd_client.governance.content_hashes import compute_json_digest
from fedmdd_common.errors import FedmddError, RequestRejectedError
from fedmdd_common.storage.sqlite import is_storage_error

_MAX_ATTEMPTS = 3


@contextmanager
def track_attempt(home: Path, *step_key: object) -> Iterator[None]:
    """Count the block as an attempt at `step_key`, and raise `RequestRejectedError` after three failures.

    The count is the size of a file under `home`, which is written first so that it survives a crash. It is
    reset if the block succeeds, or raises an error that the site's staff can fix.
    """
    path = home / "attempts" / compute_json_digest(*step_key)
    if path.exists() and path.stat().st_size >= _MAX_ATTEMPTS:
        raise RequestRejectedError(
            f"it has failed or crashed {_MAX_ATTEMPTS} times at one step of this run, perhaps for lack of "
            "memory. The node's output at the site may say more."
        )
    path.parent.mkdir(exist_ok=True)
    with path.open("ab") as file:
        file.write(b".")
    is_unexpected_error = False
    try:
        yield
    except Exception as error:
        is_unexpected_error = not (isinstance(error, FedmddError) or is_storage_error(error))
        raise
    finally:
        if not is_unexpected_error:
            with suppress(OSError):
                path.unlink()
