"""The dashboard's listening address, TLS files and login link."""

import socket
import ssl
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlencode, urlsplit

from fedmdd_common.errors import FedmddError
from fedmdd_common.protocol import wire

DEFAULT_PORT = 8780
_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Endpoint:
    """The dashboard's network settings. Construction raises `FedmddError` for an invalid URL or TLS files."""

    address: str | None = None  # HOST:PORT; None for loopback, on `preferred_port` or else any free port
    url: str | None = None  # the public origin, behind a proxy or a container's published port
    certificate: Path | None = None
    key: Path | None = None
    preferred_port: int = DEFAULT_PORT

    def __post_init__(self) -> None:
        if self.url and not _is_origin(self.url):
            raise FedmddError(
                f"The dashboard's URL {self.url!r:.80} is invalid. "
                "Expected an origin such as https://fedmdd.example.org, with no path."
            )
        if bool(self.certificate) != bool(self.key):
            raise FedmddError("The dashboard needs both a certificate and its key for TLS, or neither.")
        if self.certificate:
            try:
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.certificate, self.key, "")
            except OSError as error:
                raise FedmddError(
                    f"{self.certificate} and {self.key} are not a PEM certificate and its unencrypted key."
                ) from error

    @property
    def is_encrypted(self) -> bool:
        """Whether browsers use TLS, to the dashboard itself or to a proxy."""
        return self.url.lower().startswith("https:") if self.url else bool(self.certificate)

    def create_listener(self) -> socket.socket:
        """Return a socket listening on `address`, or by default on loopback.

        The default uses `preferred_port`, or any free port if that is in use. Raises `FedmddError` if
        `address` is invalid or cannot be bound.
        """
        if self.address is None:
            try:
                return socket.create_server((_LOOPBACK, self.preferred_port))
            except OSError:
                return socket.create_server((_LOOPBACK, 0))
        try:
            host, port = wire.split_address(self.address)
        except ValueError as error:
            raise FedmddError(f"The dashboard's address {error}") from error
        try:
            return socket.create_server(
                (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
            )
        except OSError as error:
            raise FedmddError(
                f"The dashboard cannot listen on {self.address}: the port is in use, or the host is not "
                "this machine. Choose another address."
            ) from error

    def build_login_link(self, listener: socket.socket, token: str) -> str:
        """Return the URL that logs a browser in with `token`, based on `url` or on the port of `listener`."""
        host = wire.split_address(self.address)[0] if self.address else _LOOPBACK
        host = {"0.0.0.0": _LOOPBACK, "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
        listener_origin = f"{'https' if self.certificate else 'http'}://{host}:{listener.getsockname()[1]}"
        return f"{(self.url or listener_origin).rstrip('/')}/login?{urlencode({'token': token})}"

    def get_exposure_warning(self) -> str | None:
        """Return a warning if the login token could cross a network unencrypted, or else None."""
        if (
            self.address
            and not self.is_encrypted
            and not wire.is_loopback(wire.split_address(self.address)[0])
        ):
            return (
                f"The dashboard listens on {self.address} without TLS. "
                "Let only this machine, a tunnel or a TLS proxy reach that port."
            )
        return None


def _is_origin(url: str) -> bool:
    """Return whether `url` is an HTTP or HTTPS origin, without a path, query or fragment."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    suffix = parts.path.strip("/") + parts.query + parts.fragment
    return parts.scheme in ("http", "https") and bool(parts.hostname) and not suffix
