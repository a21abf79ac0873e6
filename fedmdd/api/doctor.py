"""`fedmdd node doctor`: the checks of a hospital's machine and data, and its support bundle."""

import io
import json
import platform
import re
import shutil
import sqlite3
import zipfile
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from importlib import metadata
from pathlib import Path

import psutil

from fedmdd_client.governance.audit import AuditLog
from fedmdd_client.governance.decisions import read_site_cohort
from fedmdd_client.governance.ledger import Ledger
from fedmdd_client.home import NodeHome
from fedmdd_client.node.diagnosis import Credentials, Finding
from fedmdd_client.node.enrolment import read_invitation
from fedmdd_common import __version__
from fedmdd_common.errors import FedmddError
from fedmdd_common.protocol import certificates
from fedmdd_common.storage.cache import get_cache_directory
from fedmdd_common.storage.sqlite import MIN_VERSION

_MIN_FREE_BYTES, _LOW_FREE_BYTES = 1e8, 2e9
_BUNDLE_ENTRY_COUNT = 500
# An approval's or a decision's reason names a member of staff, so only a refusal's, which was sent, is kept.
_BUNDLE_FIELDS = ("time", "event", "kind", "run", "stage", "round", "size")


def load_credentials(home: NodeHome, invitation_path: Path | None) -> Credentials:
    """Return the credentials in the invitation at `invitation_path`, or else those of the node `home`."""
    if invitation_path:
        invitation = read_invitation(invitation_path)
        return Credentials(
            invitation.address,
            *(text.encode() for text in (invitation.authority, invitation.key, invitation.certificate)),
        )
    if not home.settings_file.exists():
        raise FedmddError(f"{home.directory} is not a node's directory. Before joining, give the invitation.")
    return Credentials(
        home.settings.address,
        home.authority,
        certificates.serialise_private_key(home.key),
        home.read_certificate(),
    )


def diagnose_machine(home: NodeHome, data_directory: Path | None) -> Iterator[Finding]:
    """Yield the findings on SQLite, the disks, the node's records and the subject table."""
    is_supported = sqlite3.sqlite_version_info >= MIN_VERSION
    yield Finding(
        "sqlite",
        "ok" if is_supported else "failed",
        f"Python has SQLite {sqlite3.sqlite_version}, and needs {'.'.join(map(str, MIN_VERSION))} or later.",
    )
    free_bytes = min(
        shutil.disk_usage(
            next(path for path in (directory, *directory.absolute().parents) if path.exists())
        ).free
        for directory in (home.directory, get_cache_directory())
    )
    yield Finding(
        "disk",
        "failed" if free_bytes < _MIN_FREE_BYTES else "warning" if free_bytes < _LOW_FREE_BYTES else "ok",
        f"{free_bytes / 1e9:,.1f} GB are free for the node's directory and the feature cache.",
    )
    mounts = [
        mount
        for mount in psutil.disk_partitions(all=True)
        if home.directory.resolve().is_relative_to(mount.mountpoint)
    ]
    if mounts and re.match("nfs|cifs|smb", max(mounts, key=lambda mount: len(mount.mountpoint)).fstype):
        yield Finding(
            "disk",
            "warning",
            "The node's directory is on a network file system, where SQLite is unsafe. Move it to a local "
            "disk.",
        )
    if home.settings_file.exists():
        data_directory = data_directory or home.settings.data
        try:
            with closing(Ledger(home.directory)) as ledger:
                ledger.verify_integrity()
            deque(AuditLog(home.directory).read_entries(), maxlen=0)
        except (FedmddError, OSError, sqlite3.Error) as error:
            yield Finding(
                "records", "failed", "The ledger or the audit log is damaged or unreadable.", str(error)
            )
        else:
            yield Finding("records", "ok", "The ledger and the audit log are intact.")
    yield (
        _diagnose_data(home, data_directory)
        if data_directory
        else Finding("data", "warning", "Not checked. Give --data.")
    )


def _diagnose_data(home: NodeHome, data_directory: Path) -> Finding:
    try:
        cohort = read_site_cohort(home, data_directory)
    except (FedmddError, OSError) as error:
        return Finding("data", "failed", "The subjects cannot be listed.", str(error))
    paths = [path for subject in cohort.subjects for paths in subject.recordings.values() for path in paths]
    missing_count = sum(not path.is_file() for path in paths)
    error_count = sum(problem.severity == "error" for problem in cohort.problems)
    return Finding(
        "data",
        "warning" if missing_count or error_count or not cohort.subjects else "ok",
        f"The table lists {len(cohort.subjects)} subjects with {error_count} errors, and {len(paths)} "
        f"recordings, of which {missing_count} are missing. `fedmdd data check` reads them.",
    )


def format_findings_json(findings: Sequence[Finding]) -> list[dict[str, str]]:
    """Return the `step`, `status` and `detail` of each of `findings`."""
    return [
        {"step": finding.step, "status": finding.status, "detail": finding.detail} for finding in findings
    ]


def build_support_bundle(home: NodeHome, findings: Sequence[Finding]) -> bytes:
    """Return a zip file of `findings`, the installed versions, and the last entries of the audit log."""
    entries: deque[dict[str, object]] = deque(maxlen=_BUNDLE_ENTRY_COUNT)
    with suppress(FedmddError, OSError):  # `findings` says so
        for entry in AuditLog(home.directory).read_entries():
            names = (*_BUNDLE_FIELDS, *["reason"] * (entry["event"] == "refusal"))
            entries.append({name: entry[name] for name in names if name in entry})
    versions = {"fedmdd": __version__, "python": platform.python_version(), "platform": platform.platform()}
    versions |= {distribution.name: distribution.version for distribution in metadata.distributions()}
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, document in (
            ("checks", format_findings_json(findings)),
            ("versions", versions),
            ("audit", list(entries)),
        ):
            archive.writestr(f"{name}.json", json.dumps(document, indent=1))
    return buffer.getvalue()
