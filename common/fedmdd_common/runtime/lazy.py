"""Functions that are imported at their first call.

The server imports the registries of signals, encoders and tasks, but lacks the libraries that their functions
need.
"""

import pkgutil
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Lazy:
    """A callable proxy for the function at the import path `name`, which it imports when called."""

    name: str  # "package.module:function"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return pkgutil.resolve_name(self.name)(*args, **kwargs)
