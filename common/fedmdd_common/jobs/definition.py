"""The part of a job that the server and the nodes share: its options, and the stages that it may request."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from fedmdd_common.config.job import JobSettings
from fedmdd_common.config.job_registry import JOBS, JobTraits
from fedmdd_common.errors import RequestRejectedError
from fedmdd_common.jobs.stages.preprocessing import INVENTORY
from fedmdd_common.jobs.stages.stage import Stage
from fedmdd_common.settings import Section


class JobOptions(Section):
    """A job's options. Each field becomes a command option, an API parameter and a dashboard input.

    A field needs a description, and is a bool, a number, a string or a `Literal`. One without a default is
    an argument of the command.
    """

    def to_settings(self) -> dict[str, Any]:
        """Return these options as `JobSettings` fields, with any job-specific ones under `options`."""
        values = self.model_dump()
        shared_names = values.keys() & JobSettings.model_fields.keys()
        return {name: values.pop(name) for name in shared_names} | {"options": values}


@dataclass(frozen=True, kw_only=True)
class JobDefinition(JobTraits):
    """The definition of a job type. A node that admits the job responds only to its declared stages."""

    title: str  # in the dashboard's list of jobs
    summary: str  # the command's help
    options: type[JobOptions] = JobOptions
    stages: Sequence[Stage]
    test_stages: Sequence[Stage] = ()  # permitted only if the run may use the test subjects
    fold_stages: Sequence[Stage] = ()  # permitted only within a fold of a cross-validation
    # Its input model: an optional file for a warm start, a required file, or the model of an earlier run.
    model_source: Literal["optional file", "file", "run"] | None = None
    waits_by_default: bool = False  # whether the command waits for the run to end by default

    @property
    def needs_model(self) -> bool:
        """Whether the job cannot be queued without a model."""
        return self.model_source in ("file", "run")

    def is_stage_permitted(self, stage: Stage, settings: JobSettings, *, in_fold: bool) -> bool:
        """Return whether a run with `settings` may request `stage`, within a fold or outside any."""
        if in_fold:
            return stage in self.fold_stages
        if (
            stage is INVENTORY
        ):  # the server requests it as it forms the roster, unless a model fixes the inputs
            return not self.needs_model
        return stage in self.stages or (settings.test and stage in self.test_stages)


def get_job_definition(name: str) -> JobDefinition:
    """Return the definition of the job `name`. Raises RequestRejectedError if it is not registered."""
    if name not in JOBS:
        raise RequestRejectedError(f"it does not have the job {name!r:.50}. Its jobs are {', '.join(JOBS)}.")
    definition: JobDefinition = JOBS[name].load("definition")
    return definition
