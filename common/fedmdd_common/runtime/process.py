"""Process-wide settings. They are for the processes that fedmdd starts, never for a host that imports it."""

import atexit
import gc
import os

_is_configured = False


def configure_process() -> None:
    """Set the libraries' environment variables, and tune the allocator and garbage collector.

    Call it before NumPy, gRPC or TensorFlow is imported, since each reads its variables once.
    """
    global _is_configured
    _is_configured = True
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # oneDNN prints a notice at any log level, and on some CPUs its convolutions are far slower.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # or one process takes all GPU memory
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # The matrices are small and the work is already parallel, so BLAS threads would only add contention.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # glibc returns large blocks to the system, so each new array or message would fault in every page again.
    # Freeing a block raises its mmap threshold to its size (at most 32 MiB), so blocks are reused.
    bytes(30 << 20)
    # Imports allocate many objects and create no garbage, and a collection at exit is unnecessary.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def is_process_configured() -> bool:
    """Return whether `configure_process` has run, which allows fedmdd to change process-wide state.

    TensorFlow's thread pools are an example of such state.
    """
    return _is_configured
