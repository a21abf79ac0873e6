"""The constants, addresses and invitation format that both ends of the gRPC connection share."""

import ipaddress
import socket
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator

from fedmdd_common.config.plan import AnalysisPlan
from fedmdd_common.protocol.names import SiteName
from fedmdd_common.settings import Section

SERVICE_NAME = "fedmdd.Federation"
VERSION_HEADER = "fedmdd-release"
COMPATIBILITY_HEADER = "fedmdd-compatibility"
# A node and a server work together if both of these match, whatever their versions of fedmdd. The first rises
# with any change to a message, a stage or a study's settings, and the second with any change to the features.
PROTOCOL_VERSION, FEATURE_VERSION = 1, 1
COMPATIBILITY = f"protocol {PROTOCOL_VERSION} and features {FEATURE_VERSION}"
INSTANCE_HEADER = "fedmdd-instance"
INVITATION_FORMAT = 2
# The initial weights take 8 bytes each, so this allows models of 30 million weights.
MAX_MESSAGE_BYTES = 256 << 20
HEARTBEAT_SECONDS = 5.0
# A peer that sends nothing is detected within 25 s. A ping's acknowledgement may queue behind a large message
# on a slow link, so it has effectively no timeout, and heartbeats keep the other direction active.
CHANNEL_OPTIONS = (
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.http2.max_frame_size", 2**24 - 1),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 15_000),
    ("grpc.http2.ping_timeout_ms", 86_400_000),
    ("grpc.http2.max_pings_without_data", 0),
)


def split_address(address: str) -> tuple[str, int]:
    """Return the host and port of `address`. Raises `ValueError` unless it is HOST:PORT in ASCII."""
    parts = urlsplit(f"//{address}")
    try:
        port = parts.port
    except ValueError:
        port = None
    if not parts.hostname or not port or parts.netloc != address or "@" in address or not address.isascii():
        raise ValueError(f"{address!r} is not HOST:PORT, such as fedmdd.example.org:7443.")
    return parts.hostname, port


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback IP address or "localhost". Names are not resolved."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def reserve_loopback_address() -> str:
    """Return an unused loopback address as HOST:PORT, reserved for a server that is about to start.

    Closing a connection from the listening side leaves the port in TIME_WAIT for about a minute. Until then
    Linux does not assign it as an ephemeral port, but a server with SO_REUSEADDR can listen on it.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe, socket.create_connection(probe.getsockname()):
        probe.accept()[0].close()
        return f"127.0.0.1:{probe.getsockname()[1]}"


def _validate_address(address: str) -> str:
    split_address(address)
    return address


Address = Annotated[str, AfterValidator(_validate_address)]


class Invitation(Section):
    """The file with which a site enrols. Its PEM `key` and `certificate` are valid for one enrolment only."""

    format: int = INVITATION_FORMAT
    name: SiteName
    address: Address  # of the server
    authority: str  # the certificate authority's PEM certificate
    certificate: str
    key: str
    plan: AnalysisPlan | None = None  # the analysis plan at the time; an invitation of format 1 has none
