"""The state of one console: its node, its data, and the slow tasks that run in the background."""

import logging
import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from fedmdd.api.data_check.result import DataCheck, check_cohort
from fedmdd.api.model import Model, Prediction
from fedmdd_client.governance import decisions
from fedmdd_client.governance.ledger import Ledger
from fedmdd_client.governance.withdrawal import exclude_withdrawn_subjects
from fedmdd_client.home import NodeHome
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.errors import FedmddError, OptionError, describe_os_error
from fedmdd_common.runtime.progress import ProgressCallback
from fedmdd_common.runtime.user_name import get_user_name
from fedmdd_common.storage.directories import require_outside_data
from fedmdd_common.subjects import Cohort

log = logging.getLogger(__name__)
_T = TypeVar("_T")


@dataclass
class BackgroundTask(Generic[_T]):
    """A call in another thread. It ends with a `result` or an `error`."""

    result: _T | None = None
    error: str = ""
    progress: tuple[str, int, int] = ("Starting", 0, 1)

    @property
    def is_running(self) -> bool:
        """Whether the call has yet to end."""
        return self.result is None and not self.error


@dataclass(frozen=True)
class CheckedData:
    """A data check, with the cohort that still has the recordings which the console excludes."""

    listed: Cohort
    check: DataCheck


@dataclass(frozen=True)
class PredictionBatch:
    """A model's predictions by subject id, and the listed subjects who got none."""

    model: Model
    predictions: dict[str, Prediction]
    unusable_ids: list[str]


class Workspace:
    """The node `home` and its DATA directory. Before the node has joined, `data_directory` names that."""

    def __init__(self, home: NodeHome, data_directory: Path | None) -> None:
        self.home, self.user_name = home, get_user_name()
        directory = home.settings.data if self.has_joined else data_directory and data_directory.resolve()
        if directory is None or (data_directory and data_directory.resolve() != directory):
            raise OptionError(
                "data",
                f"the node in {home.directory} serves {directory}. For other data, give another --home."
                if directory
                else "give the directory of recordings, since this node has not joined yet.",
            )
        if not directory.is_dir():
            raise FedmddError(f"{directory} is not a directory.")
        require_outside_data(home.directory, directory)
        home.directory.mkdir(0o700, parents=True, exist_ok=True)
        Ledger(home.directory).close()  # a node that has an audit log must have a ledger
        self.data_directory = directory
        self.prediction_task: BackgroundTask[PredictionBatch] | None = None
        self._task_lock = threading.Lock()  # one task runs at a time
        self._check_task: BackgroundTask[CheckedData] | None = None
        self._checked_state: object = None

    @property
    def has_joined(self) -> bool:
        """Whether the node is enrolled in a federation."""
        return self.home.settings_file.exists()

    @property
    def actor(self) -> str:
        """Who acts, for the audit log."""
        return f"{self.user_name} in the console"

    def open_ledger(self) -> "closing[Ledger]":
        """Return a context manager with a new connection to the node's ledger."""
        return closing(Ledger(self.home.directory))

    def get_check(self, *, restart: bool = False) -> BackgroundTask[CheckedData]:
        """Return the data check, which starts again with `restart`, or after a decision or a withdrawal."""
        with self.open_ledger() as ledger:
            state = decisions.read_decisions(self.home), ledger.get_withdrawn_digests()
        if restart or not self._check_task or state != self._checked_state:
            self._check_task, self._checked_state = self.start_task(self._check_data), state
        return self._check_task

    def require_check(self) -> CheckedData:
        """Return the finished data check. Raises FedmddError if it is running or has failed."""
        if not (task := self.get_check()).result:
            raise FedmddError(task.error or "The data is being checked. Try again when that has finished.")
        return task.result

    def exclude_withdrawn(self, cohort: Cohort) -> Cohort:
        """Return `cohort` without the subjects who have withdrawn from this node."""
        with self.open_ledger() as ledger:
            return exclude_withdrawn_subjects(cohort, ledger)

    def start_task(self, function: Callable[[ProgressCallback], _T]) -> BackgroundTask[_T]:
        """Call `function` in the background with a progress callback, after any earlier task has ended."""
        task = BackgroundTask[_T]()

        def run_task() -> None:
            try:
                with self._task_lock:
                    task.result = function(lambda *progress: setattr(task, "progress", progress))
            except FedmddError as error:
                task.error = str(error)
            except OSError as error:
                task.error = describe_os_error(error)
            except Exception:
                log.exception("A task of the console failed.")
                task.error = "fedmdd had an internal error. The console's terminal has the details."

        threading.Thread(target=run_task, daemon=True).start()
        return task

    def _check_data(self, progress: ProgressCallback) -> CheckedData:
        stored = decisions.read_decisions(self.home)
        listed = self.exclude_withdrawn(
            read_cohort(self.data_directory, settings=stored.apply_to_settings(self.data_directory))
        )
        return CheckedData(
            listed, check_cohort(stored.exclude_recordings(listed), Study(), progress=progress)
        )
