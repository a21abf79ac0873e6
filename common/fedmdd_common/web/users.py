"""A logged-in user, and what each role may do."""

from dataclasses import dataclass
from typing import Literal, get_args

Role = Literal["viewer", "researcher", "admin"]  # each may do all that the previous one may


@dataclass(frozen=True)
class User:
    """The sender of an authenticated request."""

    name: str
    role: Role

    def has_role(self, role: Role) -> bool:
        """Return whether the user may do what `role` may."""
        return get_args(Role).index(self.role) >= get_args(Role).index(role)
