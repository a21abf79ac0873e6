"""The steps of `fedmdd node doctor` that test the connection to the server."""

import base64
import http.client
import json
import re
import socket
import ssl
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal
from urllib.parse import unquote, urlsplit

import grpc
from cryptography import x509

from fedmdd_client.node import connection
from fedmdd_common import __version__
from fedmdd_common.errors import FedmddError
from fedmdd_common.formatting import format_duration
from fedmdd_common.protocol import certificates, wire

_TIMEOUT_SECONDS, _MAX_CLOCK_ERROR_SECONDS = 10, 300
_CLOCK_REMEDY = "Set this machine's clock and time zone, or ask the coordinator to check theirs."


@dataclass(frozen=True)
class Finding:
    """The result of one step. `detail` names no subject or file, so it may leave the site."""

    step: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    local_detail: str = ""  # for the terminal alone


@dataclass(frozen=True)
class Credentials:
    """The server's address, and the PEM files of an invitation or an enrolled node."""

    address: str
    authority: bytes
    key: bytes
    certificate: bytes


def diagnose_connection(credentials: Credentials) -> Iterator[Finding]:
    """Yield a finding per step from the proxy settings to the server's reply, up to the first failure."""
    address = credentials.address
    try:
        proxy = urlsplit(connection.get_proxy_url(address) or "")
        first_hop = (proxy.hostname, proxy.port or 80) if proxy.hostname else wire.split_address(address)
    except (FedmddError, ValueError):
        yield Finding(
            "proxy", "failed", "HTTPS_PROXY is invalid. Expected [http://][USER:PASSWORD@]HOST:PORT."
        )
        return
    peer = "the proxy {}:{}".format(*first_hop) if proxy.hostname else address
    try:
        ip_addresses = {str(entry[4][0]) for entry in socket.getaddrinfo(*first_hop)}
    except (OSError, UnicodeError):
        yield Finding(
            "dns",
            "failed",
            f"The name {first_hop[0]} cannot be resolved. If this network needs a proxy, set HTTPS_PROXY.",
        )
        return
    yield Finding("dns", "ok", f"{first_hop[0]} is {', '.join(sorted(ip_addresses))}.")
    try:
        socket.create_connection(first_hop, _TIMEOUT_SECONDS).close()
    except OSError as error:
        cause = (
            "was refused: the port is closed. The server may not be running, or a firewall rejects it"
            if isinstance(error, ConnectionRefusedError)
            else "got no answer. A firewall probably drops it"
        )
        yield Finding("tcp", "failed", f"The connection to {peer} {cause}.")
        return
    yield Finding("tcp", "ok", f"The port of {peer} is open.")
    stream = http.client.HTTPConnection(*first_hop, timeout=_TIMEOUT_SECONDS)
    if proxy.hostname:
        login = base64.b64encode(unquote(f"{proxy.username}:{proxy.password or ''}").encode()).decode()
        stream.set_tunnel(
            *wire.split_address(address), {"Proxy-Authorization": f"Basic {login}"} if proxy.username else {}
        )
    try:
        stream.connect()
    except (OSError, http.client.HTTPException) as error:
        status = re.search(r"failed: (\d+)", str(error))
        yield Finding(
            "proxy", "failed", connection.describe_proxy_error(status[1] if status else "nothing", address)
        )
        return
    yield Finding(
        "proxy", "ok", f"The connection goes through {peer}." if proxy.hostname else "None is used."
    )
    with stream.sock as raw_socket:
        yield (finding := _check_certificate(raw_socket, credentials))
    if finding.status == "ok":
        yield from _check_server(credentials)


def format_firewall_request(address: str) -> str:
    """Return the text that a hospital's IT department needs in order to allow the node's connection."""
    host, port = wire.split_address(address)
    return (
        f"Please allow outbound TCP connections from this machine to {host}, port {port}, and exempt them "
        "from TLS inspection. They carry gRPC over mutual TLS with a private certificate authority, and stay "
        "open for days. No inbound port is needed."
    )


def _check_certificate(raw_socket: socket.socket, credentials: Credentials) -> Finding:
    """Return who issued the certificate that answers on `raw_socket`, and whether it is valid now."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # it sends no data, and verifies the issuer below
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    try:
        with context.wrap_socket(
            raw_socket, server_hostname=wire.split_address(credentials.address)[0]
        ) as tls:
            pem = ssl.DER_cert_to_PEM_cert(tls.getpeercert(binary_form=True) or b"").encode()
    except OSError:
        return Finding(
            "certificate",
            "failed",
            f"{credentials.address} did not complete a TLS handshake. Another service has that port, or a "
            "firewall blocks TLS.",
        )
    try:
        identity = certificates.verify_certificate(pem, credentials.authority)
    except ValueError:
        issuer = x509.load_pem_x509_certificate(pem).issuer
        is_federation = any(attribute.value == "authority" for attribute in issuer)
        cause = (
            "The server of another federation answers, or this one was set up again. Ask for a new "
            "invitation."
            if is_federation
            else "A TLS-inspecting proxy or firewall intercepts the connection, unless the address is "
            "another service's. Ask IT to exempt it."
        )
        return Finding(
            "certificate",
            "failed",
            f"The certificate was issued by {issuer.rfc4514_string()!r:.200}, and not by this federation. "
            f"{cause}",
        )
    if not identity.valid_from <= (now := datetime.now(UTC)) <= identity.valid_until:
        return Finding(
            "clock",
            "failed",
            f"This machine's time, {now:%Y-%m-%d %H:%M} UTC, is outside the validity of the server's "
            f"certificate, {identity.valid_from:%Y-%m-%d} to {identity.valid_until:%Y-%m-%d}. "
            f"{_CLOCK_REMEDY}",
        )
    return Finding("certificate", "ok", "It was issued by this federation's certificate authority.")


def _check_server(credentials: Credentials) -> Iterator[Finding]:
    """Yield whether the server accepts the credentials and this version, and how far the clocks differ."""
    if certificates.verify_certificate(credentials.certificate, credentials.authority).is_expired():
        yield Finding(
            "login",
            "failed",
            "The invitation or the site's certificate has expired. Ask for a new invitation.",
        )
        return
    try:
        with connection.open_channel(**vars(credentials)) as channel:
            server = json.loads(connection.call_rpc(channel, "Check", b""))
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            yield Finding(
                "versions", "failed", "The server runs fedmdd 0.4.2 or earlier, and must be upgraded."
            )
        else:
            step = "versions" if error.code() == grpc.StatusCode.FAILED_PRECONDITION else "login"
            yield Finding(step, "failed", connection.describe_rpc_error(error, credentials.address))
        return
    yield Finding(
        "versions",
        "ok",
        f"fedmdd {__version__} here and {server['version']!s:.40} at the server both have "
        f"{wire.COMPATIBILITY}.",
    )
    if abs(offset := time.time() - server["time"]) > _MAX_CLOCK_ERROR_SECONDS:
        direction = "ahead of" if offset > 0 else "behind"
        yield Finding(
            "clock",
            "failed",
            f"This machine's clock is {format_duration(abs(offset))} {direction} the server's. "
            f"{_CLOCK_REMEDY}",
        )
    else:
        yield Finding("clock", "ok", "It agrees with the server's.")
