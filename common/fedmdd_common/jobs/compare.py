"""The definition of the job that compares two finished cross-validations."""

from typing import Any

from pydantic import Field

from fedmdd_common.jobs.definition import JobDefinition, JobOptions
from fedmdd_common.jobs.stages import evaluation


class CompareOptions(JobOptions):
    """The arguments of `fedmdd run compare`."""

    first: str = Field(title="First run", description="The id of a finished cross-validation.")
    second: str = Field(title="Second run", description="The id of the one whose metrics are subtracted.")

    def to_settings(self) -> dict[str, Any]:
        """Return the fields of `JobSettings`."""
        return {"compared_runs": (self.first, self.second)}


COMPARE = JobDefinition(
    title="Compare two cross-validations",
    summary="Compute the paired difference of two cross-validations on the same folds.",
    options=CompareOptions,
    stages=(evaluation.COMPARE_RUNS,),
    compares_runs=True,
    waits_by_default=True,
)
