"""What a model is asked to predict. Each task has a module here, and an entry in `config.tasks.TASKS`."""

from fedmdd_common.config.study import Study
from fedmdd_common.config.tasks import TASKS
from fedmdd_common.tasks.task import Task


def get_task(study: Study) -> Task:
    """Return the task that `study.task` names, bound to `study`."""
    task: Task = TASKS[study.task](study)
    return task
