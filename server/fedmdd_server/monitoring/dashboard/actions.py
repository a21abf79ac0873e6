"""The JSON API's POST routes, equivalent to `site invite`, `site revoke` and the `run` commands.

A route's `name` determines its OpenAPI operation id, so it must not change.
"""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query, Request

from fedmdd_common.config.job_registry import JOBS
from fedmdd_common.config.load import parse_study
from fedmdd_common.jobs.definition import get_job_definition
from fedmdd_common.models.file import StoredModel
from fedmdd_common.settings import parse_toml
from fedmdd_server.enrolment.registry import INVITATION_HOURS, format_invitation
from fedmdd_server.jobs.job import RunRequest
from fedmdd_server.jobs.requests import queue_job
from fedmdd_server.monitoring.dashboard.dependencies import (
    RunDependency,
    WritableHomeDependency,
    get_writable_home,
    require_role,
)
from fedmdd_server.monitoring.dashboard.job_forms import list_job_forms
from fedmdd_server.store.results import load_result
from fedmdd_server.store.runs import RunRecord

router = APIRouter(prefix="/api", dependencies=[Depends(get_writable_home)])

_STUDY_PARAMETERS = ("job", "preset", "name", "rounds", "seed")


async def _read_body(request: Request) -> bytes:
    return await request.body()  # `AuthMiddleware` has already limited its size


@router.post("/sites", name="invite", status_code=201)
def invite_site(
    home: WritableHomeDependency,
    request: Request,
    name: str,
    hours: Annotated[float, Query(gt=0, le=24 * 90)] = INVITATION_HOURS,
) -> dict[str, Any]:
    """Create and return an invitation for the site `name`, valid for `hours`.

    The server does not store the invitation, so the response is the only copy.
    """
    require_role(request, "admin")
    invitation = home.registry.invite_site(name, by=request.user.name, hours=hours)
    return {"name": name, "hours": hours, "invitation": format_invitation(invitation)}


@router.post("/sites/{name}/revoke", name="revoke")
def revoke_site(home: WritableHomeDependency, request: Request, name: str) -> dict[str, Any]:
    """Revoke the enrolment or invitation of the site `name`."""
    require_role(request, "admin")
    home.registry.revoke_site(name, by=request.user.name)
    return {"name": name, "state": "revoked"}


def start_run(
    home: WritableHomeDependency,
    request: Request,
    study_file: Annotated[bytes, Depends(_read_body)],
    job: str = "train",
    preset: str = "default",
    name: str | None = None,
    rounds: int | None = None,
    seed: int | None = None,
) -> dict[str, Any]:
    """Queue a run of `job`, and return its status.

    The optional request body is a study file that overrides `preset`, and `rounds` and `seed` override both.
    `name` is the study's default name. Other query parameters are options of the job.
    """
    source = "The study"
    study_settings = {"preset": preset, "name": name or preset} | parse_toml(study_file, source)
    run_request = RunRequest(
        parse_study(study_settings, source), {"seed": seed, "federation": {"rounds": rounds}}
    )
    job_options = {key: value for key, value in request.query_params.items() if key not in _STUDY_PARAMETERS}
    return queue_job(home.store, job, run_request, job_options, by=request.user.name).get_status().to_json()


def add_start_route(app: FastAPI) -> None:
    """Add `POST /api/runs` to `app`, with the options of every registered job in its OpenAPI entry."""
    schemas = {name: schema for form in list_job_forms() for name, schema in form.options.items()}
    parameters = [{"name": name, "in": "query", "schema": schema} for name, schema in schemas.items()]
    app.post(
        f"{router.prefix}/runs",
        name="start",
        status_code=201,
        dependencies=router.dependencies,
        openapi_extra={"parameters": parameters},
    )(start_run)


@router.post("/scores", name="score", status_code=201)
def queue_score_run(
    home: WritableHomeDependency, request: Request, model_file: Annotated[bytes, Depends(_read_body)]
) -> dict[str, Any]:
    """Queue a `score` run for the model file in the request body, and return the run's status."""
    run_request = RunRequest(model=StoredModel.from_bytes(model_file, "The body"))
    return queue_job(home.store, "score", run_request, by=request.user.name).get_status().to_json()


@router.post("/runs/{run_id}/continue", name="continue_model", status_code=201)
def queue_warm_start_run(
    home: WritableHomeDependency,
    request: Request,
    run: RunDependency,
    rounds: int | None = None,
    test: bool = True,
) -> dict[str, Any]:
    """Queue training that warm-starts from this run's model, like `run start --from`.

    `rounds` overrides the number of rounds, and `test` sets whether to evaluate on the test set. Returns the
    new run's status.
    """
    run_request = RunRequest(study_changes={"federation": {"rounds": rounds}}, model=_read_run_model(run))
    return (
        queue_job(home.store, "train", run_request, {"test": test}, by=request.user.name)
        .get_status()
        .to_json()
    )


@router.post("/runs/{run_id}/stop", name="stop")
def stop_run(request: Request, run: RunDependency) -> dict[str, Any]:
    """Stop the run, and return its status."""
    run.stop(by=request.user.name)
    return run.get_status().to_json()


@router.post("/runs/{run_id}/{job}", status_code=201)
def queue_model_job(
    home: WritableHomeDependency, request: Request, run: RunDependency, job: str
) -> dict[str, Any]:
    """Queue a `job` that needs a model, such as `score` or `test`, on this run's model.

    The query parameters are options of the job. Returns the new run's status, or 404 for any other `job`.
    """
    if job not in JOBS or not get_job_definition(job).needs_model:
        raise HTTPException(
            404, f"There is no action {job!r:.60} on a run. Use stop, continue, or a job that needs a model."
        )
    run_request = RunRequest(run.study, model=_read_run_model(run), model_run_id=run.id)
    return (
        queue_job(home.store, job, run_request, request.query_params, by=request.user.name)
        .get_status()
        .to_json()
    )


def _read_run_model(run: RunRecord) -> StoredModel:
    return StoredModel.from_bytes(load_result(run, "model"), "The run's model")
