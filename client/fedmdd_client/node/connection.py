"""The node's outbound gRPC connection, and the interpretation of its errors."""

import ipaddress
import re
import threading
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import grpc

from fedmdd_common import __version__
from fedmdd_common.errors import FedmddError
from fedmdd_common.protocol import wire

HEADERS = ((wire.VERSION_HEADER, __version__), (wire.COMPATIBILITY_HEADER, wire.COMPATIBILITY))
# Status codes that a retry cannot resolve. Their details are the server's message to the site's staff.
NON_RETRYABLE_CODES = (grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.FAILED_PRECONDITION)


def open_channel(address: str, *, authority: bytes, key: bytes, certificate: bytes) -> grpc.Channel:
    """Return a mutual TLS channel to `address`, through the environment's proxy if one applies.

    It trusts only `authority`, and authenticates with `key` and `certificate`. All three are PEM.
    """
    proxy_url = get_proxy_url(address)
    options = (
        *wire.CHANNEL_OPTIONS,
        ("grpc.http_proxy", proxy_url) if proxy_url else ("grpc.enable_http_proxy", False),
        ("grpc.use_local_subchannel_pool", True),
    )
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(authority, key, certificate), options)


def get_proxy_url(address: str) -> str | None:
    """Return the http:// URL of the environment's proxy for `address`, or None for a direct connection.

    gRPC itself reads only lower-case variables, and only values with a scheme. Raises `FedmddError` if the
    proxy has another scheme.
    """
    host, proxies = wire.split_address(address)[0], urllib.request.getproxies_environment()
    proxy = proxies.get("grpc") or proxies.get("https") or proxies.get("http")
    if not proxy or wire.is_loopback(host) or _is_proxy_bypassed(address, proxies.get("no", "")):
        return None
    if "://" in proxy and not proxy.lower().startswith("http://"):
        raise FedmddError("The proxy in HTTPS_PROXY must be reached by plain http://. TLS runs inside it.")
    return "http://" + proxy.rpartition("://")[2]


def _is_proxy_bypassed(address: str, no_proxy: str) -> bool:
    """Return whether `no_proxy` lists `address`, by domain, with or without its port, or by IP network."""
    host, entries = wire.split_address(address)[0], re.split(r"[,\s]+", no_proxy)
    for entry in entries:
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False):
                return True
    patterns = ",".join(entry.removeprefix("*.") for entry in entries)
    return "*" in entries or bool(urllib.request.proxy_bypass_environment(address, {"no": patterns}))  # type: ignore[attr-defined]


@contextmanager
def send_heartbeats(channel: grpc.Channel) -> Iterator[None]:
    """Exchange heartbeats on `channel` during the block, so that neither side times out in a long message.

    Each new Heartbeat call is the node's heartbeat. The server sends its own on that call until the next one
    arrives.
    """
    stub, stop_event = channel.stream_stream(f"/{wire.SERVICE_NAME}/Heartbeat"), threading.Event()

    def run_heartbeat_loop() -> None:
        calls = []
        while not stop_event.wait(wire.HEARTBEAT_SECONDS):
            calls.append(stub(iter(()), metadata=HEADERS))
            if len(calls) > 1:
                calls.pop(0).cancel()

    (thread := threading.Thread(target=run_heartbeat_loop, daemon=True)).start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def call_rpc(channel: grpc.Channel, method: str, body: bytes) -> bytes:
    """Send `body` to the server's RPC `method`, and return the response. The timeout is 30 s."""
    stub = channel.stream_unary(f"/{wire.SERVICE_NAME}/{method}")
    return bytes(stub(iter([body]), metadata=HEADERS, timeout=30))


def is_wrong_server(error: grpc.RpcError) -> bool:
    """Return whether `error` is a TLS failure, which suggests that the peer is not the expected server."""
    details = str(error.details()).lower()
    return any(marker in details for marker in ("ssl_error_ssl", "certificate", "hostname verification"))


def describe_proxy_error(status: str, address: str) -> str:
    """Return a message on a proxy's HTTP `status` for a connection to `address`, with any known remedy."""
    remedy = (
        " It requires a login: set HTTPS_PROXY=http://USER:PASSWORD@HOST:PORT." if status == "407" else ""
    )
    return f"The proxy answered {status} when asked for {address}.{remedy}"


def describe_rpc_error(error: grpc.RpcError, address: str) -> str:
    """Return a message for the site's staff on the `error` of a call to `address`, with any known remedy."""
    if error.code() in (*NON_RETRYABLE_CODES, grpc.StatusCode.ALREADY_EXISTS):
        return "".join(filter(str.isprintable, str(error.details())[:500]))
    if match := re.search(r"proxy returned response code (\d+)", str(error.details())):
        return describe_proxy_error(match[1], address)
    if is_wrong_server(error):
        return (
            f"The peer at {address} is not the server that issued this site's invitation. Check the "
            "address, this machine's clock, and that no proxy intercepts TLS connections."
        )
    route = " through the proxy" if get_proxy_url(address) else ""
    return (
        f"No connection to {address}{route}. Check that the server runs and that the firewall allows "
        "outbound connections to this port."
    )
