"""Just-in-time compilation of per-sample loops with numba. Import it lazily, since numba loads slowly."""

from collections.abc import Callable
from typing import TypeVar, cast

import numba

_FunctionT = TypeVar("_FunctionT", bound=Callable[..., object])


def jit_compile(
    signature: str | None = None, *, fastmath: bool = False
) -> Callable[[_FunctionT], _FunctionT]:
    """Return a decorator that compiles a function with numba, to run without the GIL.

    The machine code is cached on disk for all processes, if a cache directory is writable. With a `signature`
    the function compiles at import, and otherwise at its first call. `fastmath` also removes the check for
    division by zero, which would prevent SIMD vectorisation.
    """
    options = {"nogil": True, "fastmath": fastmath, "error_model": "numpy" if fastmath else "python"}

    def compile_function(function: _FunctionT) -> _FunctionT:
        try:
            return cast(_FunctionT, numba.njit(signature, cache=True, **options)(function))
        except RuntimeError:  # neither the package's directory nor the user's cache can be written
            return cast(_FunctionT, numba.njit(signature, **options)(function))

    return compile_function
