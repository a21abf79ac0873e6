"""Tests of the systemd units: they pass `systemd-analyze verify`, and do not restart a revoked node."""

import configparser
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.commands import REPOSITORY, skip_or_fail_in_ci, wait_until
from support.federations import create_federation_from_rows, run_server_subprocess, run_subprocess

UNIT_DIRECTORY = REPOSITORY / "deploy" / "systemd"


@pytest.mark.parametrize("role", ["server", "node"])
def test_unit_passes_systemd_analyze_verify(tmp_path, role):
    if not shutil.which("systemd-analyze"):
        skip_or_fail_in_ci("systemd-analyze is not installed")
    unit_path = tmp_path / f"fedmdd-{role}.service"
    unit_path.write_text(
        (UNIT_DIRECTORY / unit_path.name)
        .read_text()
        .replace("/opt/fedmdd/bin", str(Path(sys.executable).parent))
    )
    result = subprocess.run(["systemd-analyze", "verify", unit_path], capture_output=True, text=True)
    assert result.returncode == 0 and unit_path.name not in result.stderr, result.stderr


def test_revoked_node_exits_cleanly_under_systemd_and_waits_under_compose(tmp_path):
    unit = configparser.ConfigParser()
    unit.read(UNIT_DIRECTORY / "fedmdd-node.service")
    local_federation = create_federation_from_rows(
        tmp_path, {name: [{"subject": 1, "label": "HC"}] for name in "ab"}, None
    )
    for name in "ab":
        local_federation.server.registry.revoke_site(name, by="test")
    systemd_arguments = [
        *shlex.split(unit["Service"]["ExecStart"])[1:],
        "--home",
        local_federation.nodes[0].directory,
    ]
    compose_arguments = [
        "node",
        "start",
        "--when-refused",
        "wait",
        "--home",
        local_federation.nodes[1].directory,
    ]
    with (
        run_server_subprocess(local_federation),
        run_subprocess(*systemd_arguments, log_path=tmp_path / "a.log") as systemd_node,
        run_subprocess(*compose_arguments, log_path=tmp_path / "b.log") as compose_node,
    ):
        assert (systemd_node.wait(120), unit["Service"]["Restart"]) == (0, "on-failure")
        wait_until(lambda: "has revoked" in (tmp_path / "b.log").read_text())
        with pytest.raises(subprocess.TimeoutExpired):
            compose_node.wait(1)
        compose_node.terminate()
        assert compose_node.wait(30) == 0
    assert "has revoked" in (tmp_path / "a.log").read_text()
    assert "--when-refused wait" in (UNIT_DIRECTORY.parent / "compose.services.yaml").read_text()
