"""Backup of a server's directory to one zip file, and restoration from that file."""

import time
import zipfile
from contextlib import closing, suppress
from pathlib import Path

from fedmdd_common.errors import FedmddError
from fedmdd_common.storage.directories import archive_existing_outputs
from fedmdd_common.storage.files import check_format_version, hold_directory_lock, open_atomic_writer
from fedmdd_common.storage.scratch import create_scratch_directory
from fedmdd_server import signed_state
from fedmdd_server.home import ServerHome
from fedmdd_server.store.events import RetrainingAdvised
from fedmdd_server.store.runs import list_runs

FORMAT_VERSION = 1
_STORE_FILE = "store.db"
_CONFIG_FILES = ("authority-key.pem", "authority.pem", "server.toml")


def write_backup(home: ServerHome, backup_path: Path) -> None:
    """Write the store, the settings and the certificate authority of `home` to the zip file `backup_path`.

    The server may be running. The file contains the authority's private key, so only its owner can read it.
    Raises FedmddError if `backup_path` exists or the store is corrupt.
    """
    if backup_path.exists():
        raise FedmddError(f"{backup_path} already exists. Choose another name, or remove it.")
    home.store.verify_integrity()
    with (
        create_scratch_directory(home.directory) as scratch_directory,  # /tmp may be small
        open_atomic_writer(backup_path, private=True) as writer,
        zipfile.ZipFile(writer, "w") as archive,
    ):
        home.store.copy_to(scratch_directory / _STORE_FILE)
        archive.comment = b"fedmdd backup %d" % FORMAT_VERSION
        for path in (scratch_directory / _STORE_FILE, *(home.directory / name for name in _CONFIG_FILES)):
            archive.write(path, path.name)


def restore_from_backup(backup_path: Path, directory: Path, *, by: str) -> None:
    """Restore the backup at `backup_path` into `directory` for the user `by`, and fail its unfinished runs.

    Existing files move into `earlier/`. If they are readable and have the same authority, their enrolments,
    revocations, test-set evaluations and retraining flags are merged into the restored store. Raises
    FedmddError if the backup is invalid or a server is using `directory`.
    """
    parent = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    with create_scratch_directory(parent) as scratch_directory:
        _extract_backup(backup_path, scratch_directory)
        with closing((restored := ServerHome(scratch_directory)).store):
            restored.store.verify_integrity()
            directory.mkdir(parents=True, exist_ok=True)
            directory.chmod(0o700)
            with hold_directory_lock(directory, "server"):
                signed_state.record_rollback(restored, time.time(), by=by)
                with suppress(FedmddError), closing((current := ServerHome(directory)).store):
                    current.store.verify_integrity()
                    if current.authority.certificate == restored.authority.certificate:
                        _merge_newer_state(current, restored, by=by)
                archive_existing_outputs(
                    directory, [*_CONFIG_FILES, *(_STORE_FILE + suffix for suffix in ("", "-wal", "-shm"))]
                )
                (directory / _STORE_FILE).touch(0o600)
                restored.store.copy_to(directory / _STORE_FILE)
                for name in _CONFIG_FILES:
                    with open_atomic_writer(directory / name, private=True) as writer:
                        writer.write((scratch_directory / name).read_bytes())


def _merge_newer_state(current: ServerHome, restored: ServerHome, *, by: str) -> None:
    """Copy enrolments, revocations, test-set evaluations and retraining flags to `restored`."""
    if state := signed_state.build_server_state(current):
        signed_state.apply_server_state(restored, state, by=by)
    flagged_run_ids = {run.id for run in list_runs(current.store) if run.retrain}
    for run in list_runs(restored.store):
        if run.id in flagged_run_ids and not run.retrain:
            restored.store.record_event(RetrainingAdvised(), run=run.id)


def _extract_backup(backup_path: Path, directory: Path) -> None:
    try:
        with zipfile.ZipFile(backup_path) as archive:
            check_format_version(
                int(archive.comment.removeprefix(b"fedmdd backup ")), FORMAT_VERSION, backup_path
            )
            archive.extractall(directory, [_STORE_FILE, *_CONFIG_FILES])
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise FedmddError(
            f"{backup_path} is not a backup from `fedmdd server backup`, or it is damaged."
        ) from error
