"""`fedmdd node doctor` against a real server and against mocks on loopback."""

import json
import socket
import ssl
import threading
import time
import zipfile
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes

from fedmdd.api.doctor import load_credentials
from fedmdd_client.home import NodeHome
from fedmdd_client.node import connection, diagnosis
from fedmdd_client.node.enrolment import enrol_node, read_invitation
from fedmdd_common.protocol import certificates, wire
from fedmdd_server.enrolment.registry import format_invitation
from fedmdd_server.home import ServerHome
from fedmdd_server.transport.service import run_grpc_server
from support.commands import run_fedmdd
from support.federations import write_subject_rows


def create_server(directory, address=None):
    """Return a new server's directory, and the path of an invitation to it."""
    home = ServerHome.create(directory / "server", address or wire.reserve_loopback_address())
    (directory / "invite").write_text(format_invitation(home.registry.invite_site("a", by="test")))
    return home, directory / "invite"


def get_last_finding(invitation_path):
    *_, finding = diagnosis.diagnose_connection(load_credentials(None, invitation_path))
    return finding.step, finding.status, finding.detail


@contextmanager
def run_mock_proxy(monkeypatch, status, tls_context=None):
    """Serve a proxy that answers CONNECT with `status`, and then ends TLS itself with `tls_context`."""

    def serve_connections():
        with suppress(OSError):
            while True:
                with listener.accept()[0] as stream, suppress(ssl.SSLError, ConnectionError):
                    if stream.recv(4096):
                        stream.sendall(b"HTTP/1.1 %d Status\r\n\r\n" % status)
                        if tls_context:
                            tls_context.wrap_socket(stream, server_side=True).close()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        for name in ("https_proxy", "no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HTTPS_PROXY", f"http://user:secret@127.0.0.1:{listener.getsockname()[1]}")
        threading.Thread(target=serve_connections, daemon=True).start()
        yield


def test_a_working_connection_passes_and_leaves_the_invitation_unused(tmp_path):
    home, invitation_path = create_server(tmp_path)
    data = write_subject_rows(
        tmp_path / "data", [{"subject": "secret-id", "label": "HC", "eeg": "secret.edf"}]
    )
    options = ("--home", tmp_path / "node", "--json", "--bundle", tmp_path / "bundle.zip")
    with run_grpc_server(home):
        before = json.loads(run_fedmdd("node", "doctor", invitation_path, "--data", data, *options).stdout)
        enrol_node(NodeHome(tmp_path / "node"), read_invitation(invitation_path), data)
        (data / "subjects.csv").write_text('subject,label\n"secret-id')
        after = json.loads(run_fedmdd("node", "doctor", *options, expected_status=1).stdout)
    assert [check["step"] for check in before["checks"]] == [
        "dns",
        "tcp",
        "proxy",
        "certificate",
        "versions",
        "clock",
        "sqlite",
        "disk",
        "data",
    ]
    assert before["ok"] and home.settings.address.replace(":", ", port ") in before["firewall_request"]
    assert [check["step"] for check in after["checks"] if check["status"] == "failed"] == ["data"]
    with zipfile.ZipFile(tmp_path / "bundle.zip") as archive:
        content = b"".join(map(archive.read, archive.namelist())).decode()
    assert "cannot be listed" in content and "secret" not in content and str(tmp_path) not in content


def test_a_closed_port_is_named(tmp_path):
    step, status, detail = get_last_finding(create_server(tmp_path)[1])
    assert (step, status) == ("tcp", "failed") and "the port is closed" in detail


@pytest.mark.parametrize(
    ("offset", "message"), [(timedelta(hours=2), "ahead of"), (timedelta(days=-400), "outside the validity")]
)
def test_a_wrong_clock_is_named(tmp_path, monkeypatch, offset, message):
    home, invitation_path = create_server(tmp_path)
    monkeypatch.setattr(diagnosis, "time", SimpleNamespace(time=lambda: time.time() + offset.total_seconds()))
    monkeypatch.setattr(diagnosis, "datetime", SimpleNamespace(now=lambda zone: datetime.now(zone) + offset))
    with run_grpc_server(home):
        step, status, detail = get_last_finding(invitation_path)
    assert (step, status) == ("clock", "failed") and message in detail


def test_a_proxy_that_needs_a_login_is_named(tmp_path, monkeypatch):
    with run_mock_proxy(monkeypatch, 407):
        step, status, detail = get_last_finding(create_server(tmp_path, "fedmdd.invalid:443")[1])
    assert (step, status) == ("proxy", "failed") and "407" in detail and "secret" not in detail


def test_an_inspecting_proxy_is_named_with_its_issuer(tmp_path, monkeypatch):
    key, name, now = (
        certificates.generate_private_key(),
        x509.Name.from_rfc4514_string("CN=Hospital Firewall"),
        datetime.now(UTC),
    )
    certificate = x509.CertificateBuilder(
        name, name, key.public_key(), 1, now.replace(tzinfo=None), now.replace(tzinfo=None) + timedelta(1)
    ).sign(key, hashes.SHA256())
    (tmp_path / "proxy.pem").write_bytes(
        certificates.serialise_private_key(key) + certificate.public_bytes(certificates.PEM)
    )
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(tmp_path / "proxy.pem")
    with run_mock_proxy(monkeypatch, 200, context):
        step, status, detail = get_last_finding(create_server(tmp_path, "fedmdd.invalid:443")[1])
    assert (
        (step, status) == ("certificate", "failed")
        and "Hospital Firewall" in detail
        and "TLS-inspecting" in detail
    )


@pytest.mark.parametrize(
    ("address", "no_proxy", "is_direct"),
    [
        ("10.1.2.3:443", "a.example, 10.0.0.0/8", True),
        ("11.1.2.3:443", "10.0.0.0/8", False),
        ("[fd00::1]:443", "fd00::/8", True),
        ("fed.example.org:443", "fed.example.org:443", True),
        ("fed.example.org:443", "fed.example.org:80", False),
        ("fed.example.org:443", "*.EXAMPLE.org", True),
        ("fed.example.org:443", "", False),
    ],
)
def test_no_proxy_in_capitals_takes_networks_and_ports(monkeypatch, address, no_proxy, is_direct):
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.setenv("https_proxy", "127.0.0.1:9")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert (connection.get_proxy_url(address) is None) == is_direct
