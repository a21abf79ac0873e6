"""The `/metrics` endpoint for Prometheus. Only the current run has series, which bounds their cardinality."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fedmdd_server.monitoring.activity import SiteActivity
from fedmdd_server.monitoring.dashboard.dependencies import MonitorDependency
from fedmdd_server.monitoring.history import RunHistory
from fedmdd_server.monitoring.monitor import Monitor, RunView
from fedmdd_server.store.runs import TERMINAL_STATES, list_runs

router = APIRouter()


@router.get("/metrics", name="metrics")
def get_prometheus_metrics(monitor: MonitorDependency) -> Response:
    """Return the metrics of the server, the sites and the current run in Prometheus text format."""
    return Response(generate_latest(_FederationCollector(monitor)), media_type=CONTENT_TYPE_LATEST)


class _FederationCollector(Collector):
    """A Prometheus collector that reads `monitor` on each scrape."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def collect(self) -> Iterator[Metric]:
        """Yield the Prometheus metric families of the server, the sites and the current run."""
        history = self._monitor.get_current_history()
        overview = self._monitor.build_overview(history)
        state_counts = Counter[str](run.state for run in list_runs(self._monitor.store))
        run_counts = {
            (state,): state_counts[state] for state in ("queued", "running", "waiting", *TERMINAL_STATES)
        }
        alert_samples = {(alert.kind, alert.site or ""): 1 for alert in overview.warnings}
        yield _create_metric_family("server_up", "Whether the server is running.", "", {(): overview.serving})
        yield _create_metric_family("runs", "Number of runs in each state.", "state", run_counts)
        yield _create_metric_family(
            "warning", "1 for each warning that the dashboard shows.", "kind site", alert_samples
        )
        yield from _collect_site_metrics(overview.sites)
        if history and overview.run:
            yield from _collect_run_metrics(overview.run, history)


def _collect_site_metrics(sites: list[SiteActivity]) -> Iterator[Metric]:
    activity_samples = {(site.name, site.activity, site.release or ""): 1 for site in sites}
    yield _create_metric_family(
        "site_info", "Activity and software version of each site.", "site activity release", activity_samples
    )
    for name, field_name, help_text in (
        ("online", "online", "Whether an enrolled site is connected."),
        ("last_seen_timestamp_seconds", "last_seen", "Last connection or disconnection time of a site."),
        (
            "certificate_expiry_timestamp_seconds",
            "certificate_expires",
            "Expiry time of a site's certificate.",
        ),
    ):
        values = {(site.name,): getattr(site, field_name) for site in sites if site.state == "enrolled"}
        yield _create_metric_family(f"site_{name}", help_text, "site", values)


def _collect_run_metrics(run: RunView, history: RunHistory) -> Iterator[Metric]:
    run_id, latest_round = run.id, dict(run.latest_round or ())
    validation_metrics = dict(latest_round.get("validation") or ())
    info_samples = {(run_id, run.study, run.state, run.stage): 1}
    yield _create_metric_family(
        "run_info", "The active run, or else the latest.", "run study state stage", info_samples
    )
    for name, value, help_text in (
        ("round", run.round, "Number of completed rounds."),
        ("rounds", run.rounds, "Number of planned rounds."),
        ("remaining_seconds", run.seconds_left, "Remaining time, estimated from recent rounds."),
        ("round_seconds", latest_round.get("seconds"), "Duration of the latest round."),
        ("last_event_timestamp_seconds", run.last_event, "Time of the run's latest event."),
        ("training_loss", latest_round.get("loss"), "Training loss of the latest round."),
        ("validation_loss", validation_metrics.get("loss"), "Validation loss of the latest round."),
        (
            "validation_balanced_accuracy",
            validation_metrics.get("balanced_accuracy"),
            "Validation balanced accuracy of the latest round.",
        ),
        ("validation_auc", validation_metrics.get("auc"), "Validation AUC of the latest round."),
        ("epsilon", run.epsilon, "Differential privacy budget spent."),
    ):
        yield _create_metric_family(f"run_{name}", help_text, "run", {(run_id,): value})
    byte_counts = {(run_id, "to_sites"): run.bytes_to_sites, (run_id, "from_sites"): run.bytes_from_sites}
    response_times = {
        (run_id, name): seconds for name, seconds in latest_round.get("site_seconds", {}).items()
    }
    missed_round_counts = {
        (run_id, name): participation.missed_round_count for name, participation in history.sites.items()
    }
    yield _create_metric_family("run_bytes_total", "Bytes sent in the rounds.", "run direction", byte_counts)
    yield _create_metric_family(
        "site_round_seconds", "Site response time in the latest round.", "run site", response_times
    )
    yield _create_metric_family(
        "site_missed_rounds_total", "Rounds delayed by a site's absence.", "run site", missed_round_counts
    )


def _create_metric_family(
    name: str, help_text: str, labels: str, values: Mapping[Any, float | None]
) -> Metric:
    """Return the metric family `fedmdd_<name>`: a counter if `name` ends in "_total", or else a gauge.

    `labels` holds space-separated label names. `values` maps each tuple of label values to its sample, and a
    sample of None is omitted.
    """
    family_type = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = family_type(f"fedmdd_{name}", help_text, labels=labels.split())
    for label_values, value in values.items():
        if value is not None:
            family.add_metric(label_values, float(value))
    return family
