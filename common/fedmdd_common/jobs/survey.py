"""The definition of the job that describes the sites' cohorts."""

from fedmdd_common.jobs.definition import JobDefinition
from fedmdd_common.jobs.stages import evaluation

SURVEY = JobDefinition(
    title="Survey the sites",
    summary="Queue a dry run: Table 1, usable subjects, equipment, confounds, and the study's exclusions.",
    stages=(evaluation.DESCRIBE, evaluation.DEVIATIONS),
    is_dry_run=True,
)
