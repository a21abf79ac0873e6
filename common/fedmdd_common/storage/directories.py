"""Output directories of commands. No user file is overwritten, and DATA is never written to."""

import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from fedmdd_common.errors import FedmddError


def require_outside_data(path: Path, data_directory: Path) -> None:
    """Raise `FedmddError` if `path` resolves to `data_directory` or to a location inside it."""
    if path.resolve().is_relative_to(data_directory.resolve()):
        raise FedmddError(f"{path} is inside the data directory {data_directory}, which is never written to.")


def require_writable_directory(directory: Path) -> None:
    """Create `directory`, and raise `OSError` if it is not writable, so that a run fails before it trains."""
    directory.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=directory).close()


def archive_existing_outputs(directory: Path, names: Iterable[str]) -> None:
    """Move those of the files `names` that exist in `directory` to a new subdirectory of `earlier/`.

    The subdirectory's name starts with the modification time of the first file. Nothing is created if none
    exists.
    """
    if existing_paths := [path for name in names if (path := directory / name).exists()]:
        (directory / "earlier").mkdir(exist_ok=True)
        timestamp_prefix = time.strftime("%Y%m%d-%H%M%S-", time.localtime(existing_paths[0].stat().st_mtime))
        archive_directory = Path(tempfile.mkdtemp(prefix=timestamp_prefix, dir=directory / "earlier"))
        for path in existing_paths:
            path.rename(archive_directory / path.name)
