"""The JSON API's GET routes, and the health endpoint.

A route's `name` determines its OpenAPI operation id, so it must not change.
"""

import mimetypes
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse

from fedmdd_common.storage.files import is_locked
from fedmdd_common.web.pages import create_download_response
from fedmdd_server.jobs.export import build_run_files
from fedmdd_server.monitoring import alerts
from fedmdd_server.monitoring.dashboard.dependencies import MonitorDependency, RunDependency, require_role
from fedmdd_server.store.results import load_result
from fedmdd_server.store.runs import list_runs

router = APIRouter()
AfterQuery = Annotated[int, Query(ge=0, lt=2**62)]
LimitQuery = Annotated[int, Query(ge=1, le=1000)]


@router.get("/healthz", name="health")
def get_health(monitor: MonitorDependency) -> Response:
    """Return 200, or 503 if the server is not running. It needs no login, so it reveals nothing else."""
    if monitor.home and not is_locked(monitor.home.directory):
        return JSONResponse({"status": "the server is not running"}, 503)
    return JSONResponse({"status": "ok"})


@router.get("/api/status", name="status")
def get_status(monitor: MonitorDependency) -> dict[str, Any]:
    """Return the federation's status: `serving`, `run` (the current run, or null), `sites` and `warnings`."""
    return monitor.build_overview().to_json()


@router.get("/api/sites", name="sites")
def get_sites(monitor: MonitorDependency) -> dict[str, Any]:
    """Return the status of every site.

    Each has `name`, `activity`, `detail`, `online`, `last_seen`, `release`, `certificate_expires` and
    `invitation_expires`.
    """
    return {"sites": monitor.build_overview().sites}


@router.get("/api/runs", name="runs")
def get_runs(monitor: MonitorDependency) -> dict[str, Any]:
    """Return all runs, oldest first.

    Each has the keys of `run list --json`, plus `cohort_size`, `scores` and, for a training run, `test`.
    Values that a run does not have are null.
    """
    result_fields = {"test", "cohort_size", "scores"}
    return {
        "runs": [
            run.to_json() | monitor.get_results(run).model_dump(mode="json", include=result_fields)
            for run in list_runs(monitor.store)
        ]
    }


@router.get("/api/runs/{run_id}", name="one_run")
def get_run_details(run: RunDependency, monitor: MonitorDependency) -> dict[str, Any]:
    """Return the status and details of one run.

    The details include `seconds_left`, `awaiting`, `latest_round`, `epsilon`, `warnings`, `sites`,
    `selection` and `settings`.
    """
    history = monitor.get_history(run.id)
    return monitor.build_run_view(history).to_json() | {
        "warnings": alerts.list_run_alerts(history),
        "sites": {name: asdict(participation) for name, participation in sorted(history.sites.items())},
        "selection": history.selection_steps,
        "settings": run.study.model_dump(mode="json"),
        "study_hash": run.study.compute_digest(),
    }


@router.get("/api/runs/{run_id}/rounds", name="rounds")
def get_rounds(
    run: RunDependency, monitor: MonitorDependency, after: AfterQuery = 0, limit: LimitQuery = 1000
) -> Response:
    """Return up to `limit` of the run's rounds whose number is greater than `after`.

    Each has `loss`, `validation`, `site_seconds`, `absent`, and the size of its messages in bytes, excluding
    TLS and gRPC framing.
    """
    round_results = monitor.get_history(run.id).read_full_rounds(after + 1, after + limit)
    return JSONResponse({"rounds": [round_result.to_json() for round_result in round_results]})


@router.get("/api/events", name="events")
def get_events(monitor: MonitorDependency, after: AfterQuery = 0, limit: LimitQuery = 1000) -> Response:
    """Return up to `limit` events whose id is greater than `after`.

    Each has `id`, `time`, `kind`, `run`, `site` and `data`.
    """
    return JSONResponse(
        {"events": [event.to_json() for event in monitor.store.list_events(after=after, limit=limit)]}
    )


@router.get("/api/runs/{run_id}/model", name="model")
def download_model(request: Request, run: RunDependency) -> Response:
    """Download the model file of a finished training run."""
    require_role(request, "researcher")
    load_result(run, "model")  # raises for a run without one
    content = build_run_files(run)["model.fedmdd"]  # which has any retraining warning
    return create_download_response(content, f"{run.id}.fedmdd", "application/octet-stream")


@router.get("/api/runs/{run_id}/summary", name="summary")
def download_summary(run: RunDependency) -> Response:
    """Download the `summary.json` of a finished training run."""
    load_result(run, "summary")  # raises for a run without one
    return create_download_response(
        build_run_files(run)["summary.json"], f"{run.id}.json", "application/json"
    )


@router.get("/api/runs/{run_id}/report", name="report")
def download_report(run: RunDependency) -> Response:
    """Download the `report.html` of a finished run."""
    return create_download_response(build_run_files(run)["report.html"], f"{run.id}.html", "text/html")


@router.get("/api/runs/{run_id}/files", name="files")
def get_run_filenames(run: RunDependency) -> dict[str, Any]:
    """Return the names of the files that `run export` writes for a finished run."""
    return {"files": list(build_run_files(run))}


@router.get("/api/runs/{run_id}/files/{name}", name="file")
def download_run_file(request: Request, run: RunDependency, name: str) -> Response:
    """Download the exported file `name` of a finished run. Returns 404 if the run has no such file."""
    require_role(request, "researcher" if name.endswith(".fedmdd") else "viewer")
    if name not in (run_files := build_run_files(run)):
        raise HTTPException(404, f"The run has no file {name!r:.60}. Its files are {', '.join(run_files)}.")
    return create_download_response(
        run_files[name], name, mimetypes.guess_type(name)[0] or "application/octet-stream"
    )
