"""Importing and configuring TensorFlow, once per process. The import takes seconds and about 700 MB."""

import gc
import importlib
import sys
import threading
from contextlib import suppress
from functools import cache

from fedmdd_common.errors import FedmddError
from fedmdd_common.runtime.process import is_process_configured
from fedmdd_common.runtime.resources import get_core_count

_LOCK = threading.Lock()


def load_tensorflow() -> None:
    """Import Keras and TensorFlow. Call this before importing a module that imports either.

    In a process that fedmdd started, it also enables deterministic ops and sizes the thread pools. It starts
    no thread, so the process may still fork. Raises FedmddError if Keras uses another backend.
    """
    with _LOCK:
        _load_tensorflow_once()


@cache
def _load_tensorflow_once() -> None:
    if is_process_configured():
        _import_without_garbage_collection()
    if (backend := importlib.import_module("keras").backend.backend()) != "tensorflow":
        raise FedmddError(
            f"Keras runs on {backend} in this process, and fedmdd needs TensorFlow. "
            "Set KERAS_BACKEND=tensorflow before Keras is imported."
        )
    if is_process_configured():
        _configure_tensorflow()


def _import_without_garbage_collection() -> None:
    """Import Keras with garbage collection disabled and matplotlib hidden, then call `gc.freeze`.

    Unfrozen, the imported objects would slow every collection, fork and exit.
    """
    gc.disable()
    # Keras would import pyplot, which takes half a second and which fedmdd never uses.
    hidden_modules = {"matplotlib"} - sys.modules.keys()
    try:
        sys.modules.update(dict.fromkeys(hidden_modules))  # type: ignore[arg-type]
        importlib.import_module("keras")
        gc.freeze()
    finally:
        gc.enable()
        for name in hidden_modules:
            del sys.modules[name]


def _configure_tensorflow() -> None:
    config = sys.modules["tensorflow"].config
    config.experimental.enable_op_determinism()
    # TensorFloat-32 would make a GPU's predictions differ from a CPU's in the third digit.
    config.experimental.enable_tensor_float_32_execution(False)
    with suppress(RuntimeError):  # the thread pools cannot be resized once TensorFlow has run an op
        config.threading.set_inter_op_parallelism_threads(get_core_count())
        config.threading.set_intra_op_parallelism_threads(get_core_count())
