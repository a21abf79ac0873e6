"""Job queueing, shared by the command line, the Python API and the JSON API."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fedmdd_common.config.job import JobSettings
from fedmdd_common.config.job_registry import JOBS
from fedmdd_common.errors import FedmddError
from fedmdd_common.jobs.definition import get_job_definition
from fedmdd_common.settings import validate_settings
from fedmdd_server.jobs.job import RunRequest
from fedmdd_server.store.database import Store
from fedmdd_server.store.plans import get_plan
from fedmdd_server.store.runs import RunRecord, queue_run


def queue_job(
    store: Store, name: str, request: RunRequest, options: Mapping[str, Any] | None = None, *, by: str
) -> RunRecord:
    """Queue a run of the job `name` for the user `by`. `options` are fields of the job's `JobOptions`.

    Raises FedmddError for an unknown job, invalid options, or a run that could never finish.
    """
    if name not in JOBS:
        raise FedmddError(f"job must be one of {', '.join(JOBS)}, not {name!r:.50}.")
    definition, source = get_job_definition(name), f"The job {name}"
    if definition.model_source == "file" and not request.model:
        raise FedmddError(f"{source} needs a model.")
    settings = validate_settings(definition.options, dict(options or {}), source).to_settings()
    plan = JOBS[name].load("runner").plan_run(store, replace(request, settings=settings))
    analysis_plan, study = get_plan(store), plan.study
    if not (request.study and request.study.covariates):
        study = study.model_copy(update={"covariates": analysis_plan.covariates})
    if violation := analysis_plan.find_violation(study, name):
        raise FedmddError(
            f"The run cannot start, because {violation} Change the plan with `fedmdd plan set`."
        )
    job = validate_settings(JobSettings, settings | {"name": name, **plan.settings}, source)
    return queue_run(store, study, by=by, job=job, model=plan.model)
