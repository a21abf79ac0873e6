"""Authentication, enrolment and sessions of the server's gRPC service, over real TLS."""

import queue
import socket
import ssl
import stat
import time
from datetime import timedelta

import grpc
import numpy as np
import pytest
from flwr.app import Message

from fedmdd_client.home import NodeHome
from fedmdd_client.node import connection
from fedmdd_client.node.enrolment import enrol_node, renew_certificate_if_due
from fedmdd_client.node.process import Node
from fedmdd_common.errors import FedmddError
from fedmdd_common.protocol import certificates, frames, wire
from fedmdd_common.protocol.messages import Packet
from fedmdd_common.protocol.wire import reserve_loopback_address
from fedmdd_server.home import ServerHome
from fedmdd_server.transport.exchange import Exchange
from fedmdd_server.transport.service import run_grpc_server
from support.commands import wait_until


@pytest.fixture
def server(tmp_path):
    return ServerHome.create(tmp_path / "server", reserve_loopback_address())


@pytest.fixture
def grid(server):
    with run_grpc_server(server) as grid:
        yield grid


def enrol_test_node(server, directory, name="a", invitation=None):
    """Enrol a node in `directory` with `invitation`, or with a new one for `name`, and return its home."""
    home = NodeHome(directory)
    enrol_node(home, invitation or server.registry.invite_site(name, by="test"), directory)
    return home


class RawSessionClient:
    """A Session stream with arbitrary TLS credentials. It receives `frames` and sends `replies`."""

    def __init__(self, server, key, certificate, headers=connection.HEADERS):
        credentials = grpc.ssl_channel_credentials(server.authority.certificate, key, certificate)
        self.channel = grpc.secure_channel(server.settings.address, credentials, wire.CHANNEL_OPTIONS)
        self.replies = queue.SimpleQueue()
        session = self.channel.stream_stream(f"/{wire.SERVICE_NAME}/Session")
        self.frames = session(iter(self.replies.get, None), metadata=headers, timeout=60)

    @classmethod
    def from_node_home(cls, server, home, instance_id="one"):
        headers = (*connection.HEADERS, (wire.INSTANCE_HEADER, instance_id))
        return cls(server, home.key_file.read_bytes(), home.read_certificate(), headers)

    def expect_rpc_error(self):
        """Assert that reading the next frame fails, end the request stream, and return the error."""
        with pytest.raises(grpc.RpcError) as exception_info:
            next(self.frames)
        self.replies.put(None)
        return exception_info.value


@pytest.mark.parametrize(
    "credential_kind", ["missing", "foreign", "revoked", "enrolment", "expired", "unregistered"]
)
def test_session_rejects_caller_without_valid_site_certificate(server, grid, tmp_path, credential_kind):
    enrolled_client = RawSessionClient.from_node_home(
        server, enrol_test_node(server, tmp_path / "member", "member")
    )
    assert next(enrolled_client.frames) == b""
    home, key = enrol_test_node(server, tmp_path / "a"), certificates.generate_private_key()
    if credential_kind == "revoked":
        server.registry.revoke_site("a", by="test")
    other_server = ServerHome.create(tmp_path / "other", "localhost:1")
    invitation = server.registry.invite_site("a", by="test")
    site_key_pem, one_day = certificates.serialise_private_key(home.key), timedelta(days=1)
    credentials = {
        "missing": (None, None),
        "foreign": (
            site_key_pem,
            other_server.authority.issue_certificate("site", "a", home.key.public_key(), one_day),
        ),
        "revoked": (site_key_pem, home.read_certificate()),
        "enrolment": (invitation.key.encode(), invitation.certificate.encode()),
        "expired": (
            site_key_pem,
            server.authority.issue_certificate("site", "a", home.key.public_key(), -one_day / 100),
        ),
        "unregistered": (
            certificates.serialise_private_key(key),
            server.authority.issue_certificate("site", "a", key.public_key(), one_day),
        ),
    }
    client = RawSessionClient(server, *credentials[credential_kind])
    client.replies.put(b"an update")
    is_rejected_by_tls = credential_kind in ("missing", "foreign", "expired")
    assert client.expect_rpc_error().code() == (
        grpc.StatusCode.UNAVAILABLE if is_rejected_by_tls else grpc.StatusCode.PERMISSION_DENIED
    )
    assert list(grid.get_available_sites()) == ["member"]


def test_service_rejects_plaintext_and_unknown_methods(server, grid, tmp_path):
    with (
        grpc.insecure_channel(server.settings.address) as channel,
        pytest.raises(grpc.RpcError) as exception_info,
    ):
        connection.call_rpc(channel, "Enrol", b"")
    assert exception_info.value.code() == grpc.StatusCode.UNAVAILABLE
    with pytest.raises(grpc.RpcError) as exception_info:
        connection.call_rpc(
            RawSessionClient.from_node_home(server, enrol_test_node(server, tmp_path / "a")).channel,
            "Revoke",
            b"",
        )
    assert exception_info.value.code() == grpc.StatusCode.UNIMPLEMENTED


def test_invitation_is_valid_for_one_key_only(server, grid, tmp_path):
    invitation = server.registry.invite_site("a", by="test")
    home = enrol_test_node(server, tmp_path / "a", invitation=invitation)
    with pytest.raises(FedmddError, match="already been used"):
        enrol_test_node(server, tmp_path / "thief", invitation=invitation)
    home.settings_file.unlink()  # as if it had crashed before storing its certificate
    assert enrol_test_node(server, tmp_path / "a", invitation=invitation).settings.name == "a"


def test_enrolment_with_expired_or_replaced_invitation_names_remedy(server, grid, tmp_path):
    registry = server.registry
    replaced, expired = (
        registry.invite_site("a", by="test"),
        registry.invite_site("a", by="test", hours=-0.01),
    )
    for invitation, cause in ((expired, "expired on"), (replaced, "replaced")):
        with pytest.raises(FedmddError, match=f"{cause}.*Ask for a new one"):
            enrol_test_node(server, tmp_path / "a", invitation=invitation)


def test_enrolment_reports_server_of_another_authority(server, grid, tmp_path):
    other_server = ServerHome.create(tmp_path / "other", server.settings.address)
    with pytest.raises(FedmddError, match="not the server that issued"):
        enrol_test_node(other_server, tmp_path / "a")


def test_enrolment_reports_unreachable_server(server, tmp_path):
    with pytest.raises(FedmddError, match="No connection to"):
        enrol_node(NodeHome(tmp_path / "a"), server.registry.invite_site("a", by="test"), tmp_path, timeout=0)


def test_incompatible_node_version_error_names_required_version(server, grid, tmp_path, monkeypatch):
    home = enrol_test_node(server, tmp_path / "a")
    monkeypatch.setattr(connection, "HEADERS", ((wire.VERSION_HEADER, "7.0.0"),))
    with pytest.raises(FedmddError, match=r"runs '7.0.0'. Install fedmdd \d"):
        Node(home, None).run()


def test_another_version_with_the_same_protocol_and_features_is_accepted(server, grid, tmp_path, monkeypatch):
    headers = dict(connection.HEADERS) | {wire.VERSION_HEADER: "7.0.0"}
    monkeypatch.setattr(connection, "HEADERS", tuple(headers.items()))
    assert enrol_test_node(server, tmp_path / "a").certificate_file.exists()


def test_session_rejects_duplicate_node_but_accepts_reconnection(server, grid, tmp_path, monkeypatch):
    home = enrol_test_node(server, tmp_path / "a")
    first_client = RawSessionClient.from_node_home(server, home)
    next(first_client.frames)
    monkeypatch.setattr("fedmdd_client.node.process._DUPLICATE_NODE_TIMEOUT", 0.2)
    with pytest.raises(FedmddError, match="Another node is already connected as a"):
        Node(home, None).run()
    reconnected_client = RawSessionClient.from_node_home(server, home)
    assert next(reconnected_client.frames) == b""
    assert first_client.expect_rpc_error().code() == grpc.StatusCode.UNAVAILABLE


def test_node_renews_certificate_only_when_due(server, grid, tmp_path):
    home, other_home = enrol_test_node(server, tmp_path / "a"), enrol_test_node(server, tmp_path / "b", "b")
    other_certificate = other_home.read_certificate()
    home.certificate_file.write_bytes(
        server.authority.issue_certificate("site", "a", home.key.public_key(), timedelta(minutes=5))
    )
    for node_home in (home, other_home):
        renew_certificate_if_due(node_home)
    assert (
        certificates.verify_certificate(home.read_certificate(), home.authority).valid_until.timestamp()
        > time.time() + 360 * 86400
    )
    assert other_home.read_certificate() == other_certificate
    assert next(RawSessionClient.from_node_home(server, home).frames) == b""


def test_server_certificate_is_renewed_when_due(server, grid, tmp_path, monkeypatch):
    home = enrol_test_node(server, tmp_path / "a")
    context = ssl.create_default_context(cafile=home.authority_file)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.load_cert_chain(home.certificate_file, home.key_file)
    context.set_alpn_protocols(["h2"])

    def fetch_serial_number():
        address = wire.split_address(server.settings.address)
        with context.wrap_socket(socket.create_connection(address), server_hostname=address[0]) as tls:
            return tls.getpeercert()["serialNumber"]

    first_serial_number = fetch_serial_number()
    assert fetch_serial_number() == first_serial_number
    monkeypatch.setattr(certificates.Identity, "is_due_for_renewal", lambda self: True)
    assert fetch_serial_number() != first_serial_number


def test_secret_files_are_accessible_only_to_owner(server, grid, tmp_path):
    home = enrol_test_node(server, tmp_path / "a")
    for path in (
        server.directory,
        server.directory / "authority-key.pem",
        server.directory / "store.db",
        home.directory,
        home.key_file,
    ):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077, path


def test_exchange_times_out_once_then_receives_large_and_malformed_replies(server, grid, tmp_path):
    client = RawSessionClient.from_node_home(server, enrol_test_node(server, tmp_path / "a"))
    exchange = Exchange(server, grid)
    next(client.frames)
    large_packet = Packet(body=np.random.default_rng(0).bytes(20 << 20))
    assert (
        exchange.query_sites("offer", {"a": large_packet}, exchange.get_online_sites(), 0.1)
        .failures["a"]
        .condition
        == "late"
    )
    assert not exchange.get_online_sites()
    message = frames.deserialise_message(next(client.frames))
    echo_frame = frames.serialise_message(Message(message.content, reply_to=message))
    for reply in (echo_frame, echo_frame, b"\xff"):
        client.replies.put(reply)
    node_ids = wait_until(exchange.get_online_sites)
    packets_by_site = {}
    exchange.query_sites("offer", {"a": Packet()}, node_ids, 60, packets_by_site.__setitem__)
    assert packets_by_site == {"a": large_packet}
    assert (
        exchange.query_sites("offer", {"a": Packet()}, node_ids, 60).failures["a"].reason
        == "its reply cannot be parsed; expected a first line of JSON [type, error code, head]."
    )


@pytest.mark.parametrize("name", ["", "../x", "a\nb", "<b>", "x" * 49, " a", "医" * 30])
def test_invite_site_rejects_unsafe_name(server, name):
    with pytest.raises(FedmddError, match="cannot be a site's name"):
        server.registry.invite_site(name, by="test")
