"""The registry of tasks, keyed by the values of a study's `task` setting."""

from collections.abc import Callable
from typing import Any

from fedmdd_common.runtime.lazy import Lazy

# Each entry builds a `fedmdd_common.tasks.task.Task` for a study. It is lazy because tasks import the study.
TASKS: dict[str, Callable[[Any], Any]] = {
    "classes": Lazy("fedmdd_common.tasks.classification:ClassificationTask"),
    "score": Lazy("fedmdd_common.tasks.regression:RegressionTask"),
}


def validate_task_name(name: str) -> str:
    """Return `name` if it is in `TASKS`, or else raise ValueError."""
    if name not in TASKS:
        raise ValueError(f"must be one of {', '.join(map(repr, TASKS))}, not {name!r:.60}.")
    return name
