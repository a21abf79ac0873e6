"""The federation's status, read from the event store for the terminal, the dashboard and Prometheus."""

import functools
import time

from pydantic import Field

from fedmdd_common.evaluation.summary import FeatureFamily, RunListEntry
from fedmdd_common.models.card import PrivacyStatement
from fedmdd_common.records import Record
from fedmdd_common.statistics.records import CohortMetrics, HeldOutMetrics
from fedmdd_common.storage.files import is_locked
from fedmdd_server.home import ServerHome
from fedmdd_server.monitoring import alerts
from fedmdd_server.monitoring.activity import SiteActivity, get_site_activity
from fedmdd_server.monitoring.alerts import Alert
from fedmdd_server.monitoring.history import RunHistory
from fedmdd_server.store.database import Store
from fedmdd_server.store.events import RoundDone
from fedmdd_server.store.runs import (
    TERMINAL_STATES,
    RunRecord,
    RunStatus,
    count_finished_tests,
    get_next_or_latest_run_id,
)


class RunResults(RunListEntry):
    """The results of a finished run. Only a training run sets the fields that this class adds."""

    test_locked: bool | None = None
    test: HeldOutMetrics | None = None
    families: list[FeatureFamily] = Field(default_factory=list)
    privacy: PrivacyStatement | None = None


class RunView(RunStatus):
    """A run's status, progress and results. Its size is independent of the number of rounds."""

    has_model: bool
    cohort_size: int | None
    scores: CohortMetrics | None  # metrics of the study's model, for any job
    test_locked: bool
    test: HeldOutMetrics | None
    families: list[FeatureFamily]
    epsilon: float | None
    seconds_left: float | None
    seconds_taken: float | None
    last_event: float
    latest_round: RoundDone | None
    bytes_to_sites: int
    bytes_from_sites: int
    subjects: dict[str, list[int]] | None
    notes: list[str]


class Overview(Record):
    """A snapshot of the server, one run, the sites and the alerts about them."""

    serving: bool | None  # None if the monitor has no server directory
    run: RunView | None
    sites: list[SiteActivity]
    warnings: list[Alert]


class Monitor:
    """A cached reader of the runs and sites in `store`. It is not thread-safe.

    Without `home` there is no server, so only runs are reported.
    """

    def __init__(self, store: Store, home: ServerHome | None = None) -> None:
        self.store = store
        self.home = home
        self._get_cached_history = functools.lru_cache(maxsize=32)(
            lambda run_id: RunHistory(RunRecord(store, run_id))
        )
        self._get_cached_results = functools.lru_cache(maxsize=10_000)(self._read_results)

    def get_history(self, run_id: str) -> RunHistory:
        """Return the cached history of the run `run_id`, refreshed with any new events."""
        history = self._get_cached_history(run_id)
        history.refresh()
        return history

    def get_current_history(self) -> RunHistory | None:
        """Return the history of the active run, or else of the latest. None if there are no runs."""
        run_id = get_next_or_latest_run_id(self.store)
        return self.get_history(run_id) if run_id else None

    def get_results(self, status: RunStatus) -> RunResults:
        """Return the cached results of the run with `status`. They are empty unless it has finished."""
        if status.state != "finished":
            return RunResults()
        # A test-set evaluation rewrites an earlier run's model card, so their count is in the cache key.
        return self._get_cached_results(status.id, count_finished_tests(self.store))

    def build_run_view(self, history: RunHistory) -> RunView:
        """Return the status, progress and results of the run in `history`."""
        status, results = history.status, self.get_results(history.status)
        seconds_taken = (status.ended or time.time()) - (status.started or 0)  # negative after a clock step
        return RunView(
            **dict(status),
            has_model=results.privacy is not None,
            cohort_size=results.cohort_size,
            scores=results.scores,
            test_locked=bool(results.test_locked),
            test=results.test,
            families=results.families,
            epsilon=results.privacy.epsilon if results.privacy else history.run.compute_epsilon_spent(),
            seconds_left=history.estimate_remaining_seconds(),
            seconds_taken=seconds_taken if status.started and seconds_taken >= 0 else None,
            last_event=history.last_event_time,
            latest_round=history.recent_rounds[-1] if history.recent_rounds else None,
            bytes_to_sites=history.bytes_to_sites,
            bytes_from_sites=history.bytes_from_sites,
            subjects=history.subject_counts,
            notes=history.notes,
        )

    def build_overview(self, history: RunHistory | None = None) -> Overview:
        """Return the status of the server, the sites and the run in `history`, with their alerts.

        `history` defaults to that of the active run, or else of the latest.
        """
        current_history = self.get_current_history()
        history = history or current_history
        active_history = (
            current_history
            if current_history and current_history.status.state not in TERMINAL_STATES
            else None
        )
        active_alerts = alerts.list_run_alerts(history) if history else []
        is_serving, sites = None, []
        if self.home:
            site_statuses = self.home.list_site_statuses()
            is_serving = any(site.online for site in site_statuses) or is_locked(self.home.directory)
            sites = [
                get_site_activity(site, active_history if is_serving else None) for site in site_statuses
            ]
            active_alerts += alerts.list_certificate_alerts(sites, self.home.settings.certificate_days)
            if not is_serving:
                active_alerts.insert(0, alerts.create_server_down_alert(active_history))
        return Overview(
            serving=is_serving,
            run=self.build_run_view(history) if history else None,
            sites=sites,
            warnings=active_alerts,
        )

    def _read_results(self, run_id: str, finished_test_count: int) -> RunResults:
        """Read the results of the run `run_id`. `finished_test_count` serves only as a cache key."""
        run = RunRecord(self.store, run_id)
        if not (
            card := run.load_json_keys("summary", "subjects", "test_locked", "test", "families", "privacy")
        ):
            return RunResults.model_validate_json(run.load_artifact("brief") or "{}")
        results = RunResults(**card, cohort_size=sum(card["subjects"].values()))
        return results.model_copy(update={"scores": results.test})
