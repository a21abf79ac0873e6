"""The audit log's hash chain."""

import pytest

from fedmdd_client.governance.audit import AuditLog
from fedmdd_common.errors import FedmddError


@pytest.fixture
def audit_log(tmp_path):
    audit_log = AuditLog(tmp_path)
    for size in range(5):
        audit_log.append(event="release", size=size)
    return audit_log


def test_audit_log_returns_entries_in_order(audit_log: AuditLog):
    assert [entry["size"] for entry in audit_log.read_entries()] == [0, 1, 2, 3, 4]
    assert audit_log.read_last_entry()["size"] == 4


@pytest.mark.parametrize("appends_after", [False, True])
@pytest.mark.parametrize(
    "modify_lines",
    [
        lambda lines: [lines[0].replace(b'"size": 0', b'"size": 9'), *lines[1:]],
        lambda lines: [*lines[:-1], lines[-1].replace(b'"size": 4', b'"size": 9')],
        lambda lines: lines[:2] + lines[3:],
        lambda lines: lines[1:],
        lambda lines: lines[:-1],
        lambda lines: lines[::-1],
        lambda lines: [],
    ],
)
def test_audit_log_detects_tampering_even_after_later_append(
    audit_log: AuditLog, modify_lines, appends_after
):
    audit_log.path.write_bytes(b"".join(modify_lines(audit_log.path.read_bytes().splitlines(keepends=True))))
    if appends_after:
        audit_log.append(event="release", size=5)
    with pytest.raises(FedmddError, match="has been altered"):
        list(audit_log.read_entries())


def test_audit_log_recovers_from_crash_during_append(audit_log: AuditLog, tmp_path):
    stale_head = (tmp_path / "audit.head").read_bytes()
    audit_log.append(event="release", size=5)
    (tmp_path / "audit.head").write_bytes(stale_head)
    with audit_log.path.open("ab") as file:
        file.write(b'{"time": "20')
    assert len(list(audit_log.read_entries())) == 6
    audit_log.append(event="release", size=6)
    assert [entry["size"] for entry in audit_log.read_entries()] == list(range(7))
