"""The name of the operating system's user, for audit records."""

import getpass
import os


def get_user_name() -> str:
    """Return the name of the user, also under sudo, or "unnamed" if there is none, as in a container."""
    try:
        return os.environ.get("SUDO_USER") or os.environ.get("USER") or getpass.getuser()
    except (KeyError, OSError, ImportError):
        return "unnamed"
