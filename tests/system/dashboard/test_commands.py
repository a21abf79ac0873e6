"""The dashboard's processes, started through the command line."""

import json
import re
import socket
import ssl
import subprocess
from datetime import timedelta

import httpx
import psutil
import pytest

from fedmdd_common.errors import FedmddError
from fedmdd_common.protocol import certificates
from fedmdd_common.protocol.wire import reserve_loopback_address
from fedmdd_common.web.endpoint import Endpoint
from fedmdd_server.jobs.export import export_run
from fedmdd_server.monitoring.dashboard.archive import add_run_directory
from support.commands import FEDMDD_COMMAND, run_fedmdd, wait_until
from support.fake_runs import add_rounds, finish_fake_run, start_fake_run


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_server_start_logs_events_and_supervises_dashboard_process(home, tmp_path):
    key, pem_path, log_path = certificates.generate_private_key(), tmp_path / "tls.pem", tmp_path / "log"
    certificate = home.authority.issue_certificate("server", "127.0.0.1", key.public_key(), timedelta(days=1))
    pem_path.write_bytes(certificate + certificates.serialise_private_key(key))
    tls_context = ssl.create_default_context(cadata=home.authority.certificate.decode())
    tls_context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    options = [
        "--home",
        home.directory,
        "--log-format=json",
        "--dashboard-certificate",
        pem_path,
        "--dashboard-key",
        pem_path,
    ]
    with (
        log_path.open("w") as log_file,
        httpx.Client(verify=tls_context, timeout=120, trust_env=False) as client,
    ):
        server = psutil.Popen(
            [*FEDMDD_COMMAND, "server", "start", "--dashboard", reserve_loopback_address(), *options],
            stderr=log_file,
        )
        try:
            wait_until(lambda: "Listening" in log_path.read_text())
            link = run_fedmdd("server", "link", "--home", home.directory).stdout.strip()
            assert not server.children()
            assert "no runs yet" in client.get(link, follow_redirects=True).text
            (first_dashboard,) = server.children()
            first_dashboard.kill()
            wait_until(lambda: not first_dashboard.is_running())
            assert client.get(link.partition("login")[0] + "healthz").status_code == 200
            (restarted_dashboard,) = server.children()
            home.registry.invite_site("north", by="me")
            wait_until(lambda: "north" in log_path.read_text())
        finally:
            server.kill()
            server.wait()
    wait_until(lambda: has_exited(restarted_dashboard))
    invited_record = json.loads(log_path.read_text().splitlines()[-1])
    assert (invited_record["event"], invited_record["site"], invited_record["data"]) == (
        "invited",
        "north",
        {"by": "me"},
    )
    assert link.partition("token=")[2] not in log_path.read_text()


def test_dashboard_command_serves_run_directory_without_modifying_it(home, tmp_path):
    add_rounds(run := start_fake_run(home), ["a", "b"], 5)
    summary = finish_fake_run(run)
    export_run(run, directory := tmp_path / "run")
    original_paths = sorted(directory.rglob("*"))
    command = [*FEDMDD_COMMAND, "dashboard", directory, "--dashboard", reserve_loopback_address()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            link = process.stdout.readline().strip()
            with httpx.Client(base_url=link.partition("login")[0], timeout=120, trust_env=False) as client:
                assert "5 of 100" in client.get(link, follow_redirects=True).text
                assert "0.61 to 0.93" in client.get(f"/runs/{run.id}").text
                assert (
                    client.get(f"/api/runs/{run.id}/rounds").json()["rounds"] == summary.to_json()["rounds"]
                )
                assert (
                    client.get(f"/api/runs/{run.id}/model").content
                    == (directory / "model.fedmdd").read_bytes()
                )
        finally:
            process.terminate()
        assert "Traceback" not in process.stderr.read()
    assert (process.returncode, sorted(directory.rglob("*"))) == (0, original_paths)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (None, "neither"),
        ("{", "damaged"),
        ("[]", "damaged"),
        ('{"format": 1}', "damaged"),
        ('{"format": 9}', "9"),
    ],
)
def test_add_run_directory_rejects_missing_or_invalid_summary(home, tmp_path, content, expected_message):
    (tmp_path / "model.fedmdd").touch()
    if content:
        (tmp_path / "summary.json").write_text(content)
    with pytest.raises(FedmddError, match=expected_message):
        add_run_directory(home.store, tmp_path)


def test_endpoint_rejects_port_in_use_only_for_explicit_address():
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        port = occupied_socket.getsockname()[1]
        with Endpoint(preferred_port=port).create_listener() as listener:
            assert listener.getsockname()[0] == "127.0.0.1"
        with pytest.raises(FedmddError, match="the port is in use"):
            Endpoint(f"127.0.0.1:{port}").create_listener()


def test_endpoint_builds_reachable_login_link_and_validates_settings():
    with Endpoint(preferred_port=0).create_listener() as listener:
        assert re.fullmatch(
            r"http://127.0.0.1:\d+/login\?token=t", Endpoint("0.0.0.0:80").build_login_link(listener, "t")
        )
        assert (
            Endpoint(url="https://a.example/").build_login_link(listener, "t")
            == "https://a.example/login?token=t"
        )
    assert "without TLS" in Endpoint("0.0.0.0:80").get_exposure_warning()
    with pytest.raises(FedmddError, match="with no path"):
        Endpoint(url="https://a.example/fedmdd")


def test_run_watch_prints_past_rounds_and_each_alert_once(home):
    add_rounds(run := start_fake_run(home), ["a"], 3)
    home.store.execute("UPDATE events SET data = json_set(data, '$.loss', 9.0) WHERE kind = 'round'")
    home.store.execute("UPDATE events SET time = unixepoch('2026-06-15 12:00')")
    finish_fake_run(run)
    stderr = run_fedmdd("run", "watch", "--home", home.directory).stderr
    assert re.search(r"2026-06-1\d \d\d:\d\d Round 3: loss 9.000", stderr)
    assert stderr.count("Warning: The training loss is diverging") == 1
