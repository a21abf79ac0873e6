"""Recording of a run's progress. Only changes are written to the store, since each write is synced."""

import json
import time
from collections import Counter
from collections.abc import Mapping

from fedmdd_common.jobs.stages.stage import Stage
from fedmdd_common.protocol.messages import Packet
from fedmdd_server.store.events import PhaseStarted, RoundDone, RunWaiting, SiteFailed, SiteMetricsReported
from fedmdd_server.store.runs import RunRecord
from fedmdd_server.store.sites import SiteTable
from fedmdd_server.transport.exchange import ClientFailure, ExchangeResult

_NO_FAILURE = ClientFailure("", "")


class RunRecorder:
    """The writer of a run's status and progress events, which also accumulates per-round statistics."""

    def __init__(self, run: RunRecord) -> None:
        self._run = run
        self._sites = SiteTable(run.store)
        self._written_columns: dict[str, object] = {}
        self._last_failures: dict[str, ClientFailure] = {}
        self.begin_round()

    def begin_round(self) -> None:
        """Reset the round's timer, byte counts, failures and site metrics."""
        self._round_start_time = time.monotonic()
        self._site_seconds: dict[str, float] = {}
        self._byte_counts: Counter[str] = Counter()
        self._failure_conditions: dict[str, str] = {}
        self._site_metrics: dict[str, dict[str, float]] = {}
        self._training_sites: list[str] = []

    def build_round_event(self, round_number: int, loss: float | None) -> RoundDone:
        """Return the event of the round `round_number`, with its training `loss` and accumulated statistics.

        Its `validation` is None, because the validation metrics arrive with the next aggregation.
        """
        return RoundDone(
            round=round_number,
            loss=loss,
            validation=None,
            seconds=round(time.monotonic() - self._round_start_time, 4),
            sites=self._training_sites,
            site_seconds={name: round(seconds, 4) for name, seconds in self._site_seconds.items()},
            absent=self._failure_conditions,
            site_figures=self._site_metrics,
            bytes_to_sites=self._byte_counts["out"],
            bytes_from_sites=self._byte_counts["in"],
            epsilon=self._run.compute_epsilon_spent(),
        )

    def enter_phase(self, phase: str) -> None:
        """Set the run's `phase`, and record an event if it changed."""
        if self._update_columns_if_changed(stage=phase):
            self._run.record_event(PhaseStarted(stage=phase))

    def mark_waiting(self, detail: str) -> None:
        """Mark the run as waiting for the reason `detail`, and record an event if that is a change."""
        if self._update_columns_if_changed(state="waiting", detail=detail):
            self._run.record_event(RunWaiting(detail=detail))

    def mark_running(self) -> None:
        """Mark the run as running, and clear its reason for waiting."""
        self._update_columns_if_changed(state="running", detail="")

    def set_slow_sites(self, sites: list[str]) -> None:
        """Store `sites` as those that are currently slow to reply."""
        self._update_columns_if_changed(awaiting=json.dumps(sites))

    def record_exchange(
        self, packets: Mapping[str, Packet], replies: ExchangeResult, failures: Mapping[str, ClientFailure]
    ) -> None:
        """Add the bytes and reply times of a finished exchange to the round, and record its `failures`."""
        self.set_slow_sites([])
        self._byte_counts.update(
            {"out": sum(map(len, packets.values())), "in": sum(replies.reply_sizes.values())}
        )
        for name, seconds in replies.latency_seconds.items():
            self._site_seconds[name] = self._site_seconds.get(name, 0) + seconds

        self.record_failures(dict.fromkeys(replies.reply_sizes, _NO_FAILURE) | dict(failures))

    def record_failures(self, failures: Mapping[str, ClientFailure]) -> None:
        """Store each site's entry in `failures` if it has changed, with an event for each new failure.

        `failures` is keyed by site name, and its conditions, such as "late", are added to the current round.
        An empty condition clears the site's stored failure.
        """
        self._failure_conditions |= {
            name: failure.condition for name, failure in failures.items() if failure.condition
        }
        changed_failures = {
            name: failure for name, failure in failures.items() if failure != self._last_failures.get(name)
        }
        self._last_failures |= changed_failures
        if not changed_failures:
            return
        with self._run.store.open_transaction():
            for name, failure in changed_failures.items():
                self._sites.update(name, condition=failure.condition, detail=failure.reason)
                if failure.condition:
                    self._run.record_event(
                        SiteFailed(condition=failure.condition, detail=failure.reason), name
                    )

    def record_site_metrics(self, site_metrics: dict[str, dict[str, float]], stage: Stage) -> None:
        """Add `site_metrics`, by site name, to the round. Record an event too if `stage` is not per round."""
        if site_metrics and not stage.is_per_round:
            self._run.record_event(SiteMetricsReported(figures=site_metrics))
        self._site_metrics |= site_metrics

    def record_aggregation(self, sites: list[str], stage: Stage) -> None:
        """Mark the run as running, and store `sites` as the round's trainers if `stage` updates the model."""
        self.mark_running()
        if stage.updates_model:
            self._training_sites = sites

    def _update_columns_if_changed(self, **columns: object) -> bool:
        """Write `columns` to the run's row if they have changed, and return whether they had."""
        has_changed = not columns.items() <= self._written_columns.items()
        if has_changed:
            self._written_columns |= columns
            self._run.update(**columns)
        return has_changed
