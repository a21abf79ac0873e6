"""The dashboard's access tokens, stored in the server directory so that sessions survive a restart."""

import hashlib
import hmac
import secrets
import time
from dataclasses import dataclass, field
from pathlib import Path

from fedmdd_common.errors import FedmddError
from fedmdd_common.storage.files import write_atomically

SESSION_SECONDS = 7 * 86_400
_MIN_TOKEN_LENGTH = 32


@dataclass(frozen=True)
class Tokens:
    """The login token, random by default, and the metrics token and session cookies derived from it."""

    login: str = field(default_factory=lambda: secrets.token_urlsafe(32), repr=False)

    @classmethod
    def from_directory(cls, directory: Path) -> "Tokens":
        """Load the login token from `directory`, creating it if missing, and write the metrics token there.

        Only the owner can read the files that this writes. Raises `FedmddError` if the token is too short.
        """
        path = directory / "dashboard-token"
        if not path.exists():
            write_atomically(path, cls().login.encode(), private=True)
        tokens = cls(path.read_text(errors="replace").strip())
        if len(tokens.login) < _MIN_TOKEN_LENGTH:
            raise FedmddError(
                f"The token in {path} has {len(tokens.login)} characters; "
                f"expected at least {_MIN_TOKEN_LENGTH}. Remove the file to generate a new token."
            )
        write_atomically(directory / "metrics-token", tokens.metrics.encode(), private=True)
        return tokens

    @property
    def metrics(self) -> str:
        """The token that is valid only for /metrics, so that Prometheus cannot invite a site."""
        return self._compute_hmac("metrics")

    @property
    def cookie_name(self) -> str:
        """The session cookie's name, unique to the login token because ports on one host share cookies."""
        return f"fedmdd-{self._compute_hmac('cookie')[:8]}"

    def create_session_cookie(self, token_digest: str) -> str:
        """Return a signed cookie value for the holder of `token_digest`, valid for `SESSION_SECONDS`."""
        payload = f"{int(time.time()) + SESSION_SECONDS}.{token_digest}"
        return f"{payload}.{self._compute_hmac(f'session {payload}')}"

    def read_session(self, cookie: str) -> str | None:
        """Return the token digest in `cookie`, or None if its signature is invalid or it has expired."""
        payload, _, signature = cookie.rpartition(".")
        expiry_time, _, token_digest = payload.partition(".")
        is_signed = is_equal_to_secret(signature, self._compute_hmac(f"session {payload}"))
        return token_digest if is_signed and int(expiry_time) > time.time() else None

    def _compute_hmac(self, purpose: str) -> str:
        """Return the hexadecimal HMAC-SHA256 of `purpose`, keyed with the login token."""
        return hmac.new(self.login.encode(), purpose.encode(), hashlib.sha256).hexdigest()


def compute_token_digest(token: str) -> str:
    """Return the SHA-256 digest under which `token` is stored. Tokens are random, so it needs no salt."""
    return hashlib.sha256(token.encode()).hexdigest()


def is_equal_to_secret(candidate: str, secret: str) -> bool:
    """Return whether `candidate` equals `secret`, using a constant-time comparison."""
    return hmac.compare_digest(candidate.encode(), secret.encode())
