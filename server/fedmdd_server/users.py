"""The coordinator's named users. Their file is in no backup, so that a restore revives no revoked token."""

import re
import secrets

from pydantic import TypeAdapter

from fedmdd_common.errors import FedmddError
from fedmdd_common.storage.files import translate_parse_errors, write_atomically
from fedmdd_common.web.tokens import compute_token_digest
from fedmdd_common.web.users import Role, User
from fedmdd_server.home import ServerHome
from fedmdd_server.store.events import UserAdded, UserRevoked

_NAME_PATTERN = r"\w([\w .@'-]{0,62}\w)?"
_RESERVED_NAMES = ("dashboard", "metrics")
_USERS_ADAPTER = TypeAdapter(dict[str, User])


class UserRegistry:
    """The users of the server directory `home`, stored by the digests of their tokens."""

    def __init__(self, home: ServerHome) -> None:
        self._path, self._store = home.directory / "users.json", home.store

    def list_users(self) -> list[User]:
        """Return the users who have a valid token, oldest first."""
        return list(self._read_users().values())

    def find_user(self, token_digest: str) -> User | None:
        """Return the user whose token has `token_digest`, or None."""
        return self._read_users().get(token_digest)

    def add_user(self, name: str, role: Role, *, by: str) -> str:
        """Add the user `name` and return their token. Raises FedmddError if `name` is invalid or in use."""
        if not re.fullmatch(_NAME_PATTERN, name) or name.casefold() in _RESERVED_NAMES:
            raise FedmddError(
                f"{name!r:.80} cannot be a user's name. Use up to 64 letters, digits, spaces and .@'-."
            )
        token = secrets.token_urlsafe(32)
        with self._store.open_transaction():  # which also keeps other commands from the file
            if name.casefold() in (user.name.casefold() for user in self.list_users()):
                raise FedmddError(f"The user {name} exists. For a new token or role, revoke them first.")
            self._write_users(self._read_users() | {compute_token_digest(token): User(name, role)})
            self._store.record_event(UserAdded(name=name, role=role, by=by))
        return token

    def revoke_user(self, name: str, *, by: str) -> None:
        """End the token and the sessions of the user `name`. Raises FedmddError if there is no such user."""
        with self._store.open_transaction():
            users = self._read_users()
            remaining = {
                digest: user for digest, user in users.items() if user.name.casefold() != name.casefold()
            }
            if remaining == users:
                raise FedmddError(f"There is no user {name!r:.80}. `fedmdd user list` names them.")
            self._write_users(remaining)
            self._store.record_event(UserRevoked(name=name, by=by))

    def _read_users(self) -> dict[str, User]:
        with translate_parse_errors(self._path, "Remove it, and add the users again."):
            return _USERS_ADAPTER.validate_json(self._path.read_bytes()) if self._path.exists() else {}

    def _write_users(self, users: dict[str, User]) -> None:
        write_atomically(self._path, _USERS_ADAPTER.dump_json(users, indent=2), private=True)
