"""The HTML pages. Each is rendered in full; `live.js` polls it and patches the DOM to match."""

import functools
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from fedmdd_common.config.job_registry import get_job_traits
from fedmdd_common.config.load import PRESETS, format_study_toml
from fedmdd_common.reports import charts
from fedmdd_common.reports import training_charts as run_charts
from fedmdd_common.reports.evaluation_charts import build_metric_comparison_charts
from fedmdd_common.settings import MAX_BYTES
from fedmdd_common.web.auth_middleware import MAX_MODEL_BYTES
from fedmdd_common.web.pages import render_page
from fedmdd_server.jobs import get_job_runner
from fedmdd_server.monitoring.dashboard.dependencies import MonitorDependency, RunDependency, get_run_or_404
from fedmdd_server.monitoring.dashboard.job_forms import list_job_forms
from fedmdd_server.monitoring.dashboard.timeline import build_timeline_chart
from fedmdd_server.monitoring.history import RunHistory
from fedmdd_server.store.database import Store
from fedmdd_server.store.runs import TERMINAL_STATES, RunRecord, count_finished_tests, list_runs

router = APIRouter(include_in_schema=False)
TIMELINE_ROUND_COUNT = 50
_PACKAGE_DIRECTORY = Path(__file__).parent

_DEFAULT_COMPARISON_COUNT = 4


@router.get("/")
def render_overview_page(request: Request, monitor: MonitorDependency) -> Response:
    """Render the overview page: the current run, the alerts and the sites."""
    history = monitor.get_current_history()
    return render_template_response(
        request,
        "overview.html",
        **dict(monitor.build_overview(history)),
        **(_build_round_context(history) if history else {}),
    )


@router.get("/sites")
def render_sites_page(request: Request, monitor: MonitorDependency) -> Response:
    """Render the page that lists, invites and revokes sites."""
    return render_template_response(request, "sites.html", **dict(monitor.build_overview()))


@router.get("/runs")
def render_runs_page(
    request: Request,
    monitor: MonitorDependency,
    compare: Annotated[list[str] | None, Query(max_length=len(charts.COLOURS))] = None,
) -> Response:
    """Render the list of runs, newest first, with the metrics and learning curves of the runs in `compare`.

    `compare` defaults to the latest runs that have metrics or have completed a round of training.
    """
    run_rows = [dict(run) | dict(monitor.get_results(run)) for run in reversed(list_runs(monitor.store))]
    selected_run_ids = (
        compare
        or [
            run["id"]
            for run in run_rows
            if run["scores"] or (run["round"] and get_job_traits(run["job"]).trains_model)
        ][:_DEFAULT_COMPARISON_COUNT]
    )
    histories = [monitor.get_history(get_run_or_404(run_id, monitor).id) for run_id in selected_run_ids]
    histories_by_label = {f"{history.run.study.name} {history.run.id}": history for history in histories}
    comparison_charts = [
        *build_metric_comparison_charts(
            {
                label: scores
                for label, history in histories_by_label.items()
                if (scores := monitor.get_results(history.status).scores)
            }
        ),
        *run_charts.build_run_comparison_charts(
            {label: history.rounds for label, history in histories_by_label.items()}
        ),
    ]
    return render_template_response(
        request,
        "runs.html",
        runs=run_rows,
        selected_run_ids=selected_run_ids,
        comparison_charts=comparison_charts,
        presets=PRESETS,
        job_forms=list_job_forms(),
    )


@router.get("/runs/{run_id}")
def render_run_page(
    request: Request,
    monitor: MonitorDependency,
    run: RunDependency,
    until: Annotated[int | None, Query(ge=1)] = None,
) -> Response:
    """Render the page of `run`. Its timeline ends at round `until`, by default the latest."""
    history = monitor.get_history(run.id)
    overview, results = monitor.build_overview(history), monitor.get_results(history.status)
    return render_template_response(
        request,
        "run.html",
        **dict(overview),
        **_build_round_context(history, until),
        findings=(
            findings := _render_findings(monitor.store, run.id, count_finished_tests(monitor.store))
            if history.status.state == "finished"
            else ""
        ),
        test_charts=[]
        if "Confusion: " in findings
        else run_charts.build_held_out_charts(results.test, run.study.classes),
        selection_charts=run_charts.build_selection_charts(history.selection_steps, results.families),
        incidents=[(event.time, event.describe()) for event in reversed(history.incidents)],
        study_toml=format_study_toml(run.study),
    )


def render_template_response(
    request: Request, template_name: str, status_code: int = 200, **context: Any
) -> Response:
    """Render the dashboard's `template_name` with the variables in `context`."""
    state = request.app.state
    variables = {
        "read_only": state.read_only or not request.user.has_role("researcher"),
        "is_simulation": state.read_only,
        "home": state.monitor.home,
        "ENDED": TERMINAL_STATES,
        "MAX_BYTES": MAX_BYTES,
        "MAX_MODEL_BYTES": MAX_MODEL_BYTES,
    }
    return render_page(
        request, _PACKAGE_DIRECTORY / "templates" / template_name, status_code, context | variables
    )


@functools.lru_cache(maxsize=8)
def _render_findings(store: Store, run_id: str, finished_test_count: int) -> str:
    """Return the HTML of the job-specific results of the finished run `run_id`.

    The result is cached, because an open page polls about once a second. Only a test-set evaluation changes a
    finished run, so `finished_test_count` is part of the cache key.
    """
    run = RunRecord(store, run_id)
    return get_job_runner(run).render_results(run)


def _build_round_context(history: RunHistory, until: int | None = None) -> dict[str, Any]:
    """Return the template variables for a run's learning curves and timeline.

    To stay readable, the timeline has at most `TIMELINE_ROUND_COUNT` rounds, ending at round `until`.
    """
    last_round = min(until or len(history.rounds), len(history.rounds))
    visible_rounds = history.read_full_rounds(last_round - TIMELINE_ROUND_COUNT + 1, last_round)
    return {
        "history": history,
        "study": history.run.study,
        "learning_charts": run_charts.build_learning_charts(history.rounds),
        "timeline": visible_rounds and build_timeline_chart(visible_rounds, sorted(history.sites)),
        "round_range": {
            "first": last_round - len(visible_rounds) + 1,
            "last": last_round,
            "length": TIMELINE_ROUND_COUNT,
        },
    }
