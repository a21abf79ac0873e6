"""Limiting BLAS to one thread. On small matrices, multithreaded BLAS can be 50 times slower."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from threadpoolctl import threadpool_limits

from fedmdd_common.runtime.process import is_process_configured

_LOCK, _LIMIT_STACK, _holder_count = threading.Lock(), ExitStack(), 0


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread within the `with` block.

    The limit is process-wide, so it is reference-counted and restored when the last thread leaves its block.
    """
    global _holder_count
    with _LOCK:
        if not (_holder_count or (is_process_configured() and os.environ["OPENBLAS_NUM_THREADS"] == "1")):
            _LIMIT_STACK.enter_context(threadpool_limits(1, "blas"))
        _holder_count += 1
    try:
        yield
    finally:
        with _LOCK:
            _holder_count -= 1
            if not _holder_count:
                _LIMIT_STACK.close()
