"""The server side of each job. `fedmdd_common.config.job_registry` maps job names to their runners."""

from fedmdd_common.config.job_registry import JOBS
from fedmdd_common.errors import FedmddError
from fedmdd_server.jobs.job import JobRunner
from fedmdd_server.store.runs import RunRecord


def get_job_runner(run: RunRecord) -> JobRunner:
    """Return the runner of the run's job. Raises FedmddError if that job is not registered."""
    if run.job.name not in JOBS:
        raise FedmddError(
            f"Run {run.id} has the job {run.job.name}, which this version of fedmdd does not have."
        )
    runner: JobRunner = JOBS[run.job.name].load("runner")
    return runner
