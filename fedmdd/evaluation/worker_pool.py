"""A pool of worker processes for training runs. The workers exit when the parent does, even if it is killed.

It uses joblib's loky executor, which unlike `multiprocessing` neither re-runs the caller's script nor forks.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import BrokenExecutor, Future, as_completed
from contextlib import closing
from itertools import islice
from typing import TypeVar

from joblib.externals.loky import ProcessPoolExecutor

from fedmdd_common.datasets.snapshot import CURRENT_SNAPSHOT, Snapshot, freeze_recordings
from fedmdd_common.errors import FedmddError
from fedmdd_common.runtime.process import configure_process
from fedmdd_common.runtime.progress import ProgressCallback
from fedmdd_common.runtime.resources import build_core_limit_env, get_core_count
from fedmdd_common.storage.scratch import create_scratch_directory

_T = TypeVar("_T")
_MAX_DEFAULT_WORKER_COUNT = 8  # each worker holds a whole cohort's features in memory


def run_in_parallel(
    progress_label: str,
    jobs: Sequence[Callable[[], _T]],
    *,
    worker_count: int | None,
    progress: ProgressCallback,
) -> list[_T]:
    """Run `jobs` in up to `worker_count` processes, and return their results in the order of `jobs`.

    The default is one worker for each core, up to 8. With one worker, the jobs run in this process.
    Recordings are assumed not to change meanwhile. Raise `FedmddError` if a worker dies.
    """
    process_count, results = (
        min(worker_count or min(get_core_count(), _MAX_DEFAULT_WORKER_COUNT), len(jobs)),
        {},
    )
    progress(progress_label, 0, len(jobs))
    with (
        freeze_recordings(),
        closing(
            _run_in_workers(jobs, process_count)
            if process_count > 1
            else ((index, job()) for index, job in enumerate(jobs))
        ) as completed_jobs,
    ):
        for index, result in completed_jobs:
            results[index] = result
            progress(progress_label, len(results), len(jobs))
    return [results[index] for index in range(len(jobs))]


def _run_in_workers(
    jobs: Sequence[Callable[[], _T]], process_count: int
) -> Generator[tuple[int, _T], None, None]:
    """Yield each job's index and result as it finishes. The first exception cancels all jobs."""
    with create_scratch_directory() as scratch:
        # A killed worker cannot delete its files, so they go into the caller's scratch directory.
        environment = build_core_limit_env(process_count) | {
            "TMPDIR": str(scratch),
            "OPENBLAS_NUM_THREADS": "1",
        }
        executor = ProcessPoolExecutor(
            process_count, initializer=_initialize_worker, initargs=(os.getpid(),), env=environment
        )
        try:
            queued, running = enumerate(jobs), dict[Future[_T], int]()
            while True:
                # Jobs wait here, since loky raises in its manager thread if it is shut down with a backlog.
                for index, job in islice(queued, process_count - len(running)):
                    running[executor.submit(job)] = index
                if not running:
                    return
                future = next(as_completed(running))
                yield running.pop(future), future.result()
        except BrokenExecutor as error:
            raise FedmddError(
                "A worker process ended unexpectedly. The machine may be out of memory: lower --workers."
            ) from error
        finally:
            executor.shutdown(kill_workers=True)


def _initialize_worker(parent_pid: int) -> None:
    os.setsid()  # so that Ctrl-C reaches only the parent, which then terminates the workers
    configure_process()
    CURRENT_SNAPSHOT.set(Snapshot(is_active=True))
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()


def _exit_with_parent(parent_pid: int) -> None:
    """Wait until the parent process is gone, then delete the scratch directory and exit."""
    while os.getppid() == parent_pid:
        time.sleep(0.2)
    # Replacing the process stops the training thread, which would otherwise go on creating files.
    script = "import shutil, sys; shutil.rmtree(sys.argv[1], ignore_errors=True)"
    os.execv(sys.executable, [sys.executable, "-I", "-c", script, os.environ["TMPDIR"]])
