"""Aggregation over a fixed roster, which is the only operation that a job requests from its sites."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.config.study import Study
from fedmdd_common.errors import FedmddError
from fedmdd_common.formatting import format_duration, format_name_list
from fedmdd_common.jobs.stages import get_stage
from fedmdd_common.jobs.stages.stage import Stage
from fedmdd_common.privacy.mechanism import compute_epsilon, compute_study_cost
from fedmdd_common.protocol.messages import Request
from fedmdd_common.protocol.roster import Roster
from fedmdd_server.aggregation.client_selection import select_clients, wait_for_clients
from fedmdd_server.aggregation.dispatcher import ClientDispatcher, ClientFailures, format_failures
from fedmdd_server.aggregation.sums import RunningSums
from fedmdd_server.store.events import RosterFormed, RunRestarted
from fedmdd_server.store.plans import get_plan
from fedmdd_server.store.runs import RunRecord
from fedmdd_server.transport.exchange import Exchange

T = TypeVar("T")
_MAX_AGGREGATION_ATTEMPTS = 3
_MAX_RESTARTS = 10
_MIN_EPSILON = 0.01


class ClientDropoutError(Exception):
    """An aggregation cannot finish because of the sites in `failures`.

    It must not be repeated over fewer sites: the difference between the totals would reveal the contributions
    of the missing sites.
    """

    def __init__(self, failures: ClientFailures) -> None:
        self.failures = failures


class Total(dict[str, Array]):
    """The sum over the sites of each field of a stage, by name."""

    noise_stds: dict[str, float]  # the standard deviation of the privacy noise in each value, by field name

    @classmethod
    def from_totals(cls, totals: Sequence["Total"]) -> "Total":
        """Return the sum of `totals`, which have the same fields and independent noise."""
        combined = cls({name: np.sum([total[name] for total in totals], axis=0) for name in totals[0]})
        combined.noise_stds = {
            name: math.hypot(*(total.noise_stds[name] for total in totals)) for name in combined
        }
        return combined


class Federation:
    """A job's interface to the sites of one run: it forms the roster and aggregates stages over it."""

    roster: Roster

    def __init__(self, run: RunRecord, exchange: Exchange) -> None:
        self.run = run
        self.dispatcher = ClientDispatcher(run, exchange)
        self.recorder = self.dispatcher.recorder
        self._refusals: ClientFailures = {}
        self._reconnect_deadline = 0.0  # monotonic time until which sites may reconnect to a restarted server

    @property
    def study(self) -> Study:
        """The study as the roster admitted it, with the common electrodes and the remaining ε."""
        return self.roster.proposal.study

    @property
    def quorum(self) -> int:
        """The minimum number of sites on a roster, which is at least `privacy.min_sites`.

        It is the study's `federation.quorum` if set, and otherwise a majority of the run's first roster.
        """
        study, roster_events = (
            self.run.study,
            self.run.store.list_events(RosterFormed, run=self.run.id, limit=1),
        )
        initial_site_count = len(roster_events[0].data.to_json()["sites"]) if roster_events else 0
        return max(study.federation.quorum or initial_site_count // 2 + 1, study.privacy.min_sites)

    def run_job(self, job: Callable[["Federation"], T]) -> T:
        """Form the roster or load the stored one, call `job` with this federation, and return its result.

        If sites drop out, the run restarts with the remaining sites. Raises FedmddError after too many
        restarts, or if too little of the privacy budget remains for one.
        """
        while True:
            if roster_json := self.run.load_artifact("roster"):
                self.roster = Roster.model_validate_json(roster_json)
                self._reconnect_deadline = time.monotonic() + self.run.study.federation.gather_seconds
            else:
                self._form_roster()
            try:
                return job(self)
            except ClientDropoutError as error:
                self.dispatcher.run_deferred_tasks()
                failures = error.failures
            self._refusals |= {
                name: failure for name, failure in failures.items() if failure.condition == "refused"
            }
            dropped_sites = [name for name, failure in failures.items() if failure.condition != "changed"]
            self.run.restart(format_failures(failures), dropped_sites)

    def aggregate_cached(self, stage: Stage, fitted: FittedStudy, **request_fields: Any) -> Total:
        """Return the same total as `aggregate`, and cache it in the store so that a resumed run reuses it.

        The cache key is the stage name, the model input and the round.
        """
        request = self._build_request(stage, fitted, request_fields)
        if (cached := self.run.load_arrays(_build_request_key(request))) is None:
            cached = {"total": self._aggregate_request(request)}
            self.run.save_arrays(_build_request_key(request), cached)
        return self._unpack_total(request, cached["total"])

    def aggregate(self, stage: Stage, fitted: FittedStudy, **request_fields: Any) -> Total:
        """Return the sum over the sites of each vector field of `stage`, by field name.

        `fitted` and `request_fields`, which are further fields of `Request`, are sent to the sites. Raises
        ClientDropoutError if a site drops out.
        """
        request = self._build_request(stage, fitted, request_fields)
        return self._unpack_total(request, self._aggregate_request(request))

    def _unpack_total(self, request: Request, vector: Floats) -> Total:
        stage, noise_factor = get_stage(request), self.roster.compute_noise_factor()
        total = Total(stage.get_vector_layout(request).unpack(vector))
        mechanism = stage.get_mechanism(request, self.roster.proposal)
        total.noise_stds = {name: mechanism.get_noise_std(name) * noise_factor for name in total}
        return total

    def _build_request(self, stage: Stage, fitted: FittedStudy, request_fields: dict[str, Any]) -> Request:
        config_digest = self.roster.proposal.digest
        return Request(
            run=self.run.id, proposal=config_digest, stage=stage.name, fitted=fitted, **request_fields
        )

    def _form_roster(self) -> None:
        """Select the run's sites, set `self.roster`, and store the roster and its notes atomically."""
        run = self.run
        if run.list_participants():
            run.restart("It was started by an earlier version of fedmdd.", [])
        restarts = run.list_restarts()
        if len(restarts) >= _MAX_RESTARTS:
            raise FedmddError(f"The run has restarted {len(restarts)} times. {restarts[-1].reason}")
        study = _limit_to_remaining_budget(run, restarts)
        if violation := get_plan(run.store).find_violation(study, run.job.name):
            raise FedmddError(f"The run cannot start, because {violation}")
        dropped_sites = {name for restart in restarts for name in restart.lost}
        wait_for_clients(self.dispatcher, study.federation.gather_seconds, dropped_sites)
        self.roster, notes = select_clients(
            self.dispatcher, study, quorum=self.quorum, dropped_sites=dropped_sites, refusals=self._refusals
        )
        if missing_sites := sorted(
            self.dispatcher.exchange.home.sites.get_key_fingerprints().keys() - self.roster.adverts.keys()
        ):
            notes.append(
                (
                    f"The run is without {format_name_list(missing_sites)}. {format_failures(self._refusals)}"
                ).strip()
            )
        if study != run.study:
            notes.append(
                "Attempts before the restart spent part of the privacy budget, "
                f"so this one had ε = {study.privacy.epsilon:.3g}."
            )
        with run.store.open_transaction():
            run.save_artifact("roster", self.roster.model_dump_json().encode())
            run.add_participants(self.roster.sites)
            run.drop_retraining_advice()
            run.update(
                synthetic=any(join_response.synthetic for join_response in self.roster.adverts.values())
            )
            run.record_event(RosterFormed.from_roster(self.roster))
            for note in (*(f"The run restarted. {restart.reason}" for restart in restarts), *notes):
                run.add_note(note)

    def get_request_sites(self, request: Request) -> list[str]:
        """Return the sites that answer `request`: the round's subset for a model update, otherwise all."""
        return (
            self.roster.get_training_sites(request.round)
            if get_stage(request).updates_model
            else self.roster.sites
        )

    def aggregate_batch(self, requests: Sequence[Request]) -> list[Floats]:
        """Return the sum over the sites of each request's flat vector, in the order of `requests`.

        All requests go to the same sites in one exchange. Adds their privacy cost to the run first. Raises
        FedmddError if a total is invalid in every attempt or a site has values that are not finite or too
        large, and ClientDropoutError if a site drops out.
        """
        stage, sites = get_stage(requests[0]), self.get_request_sites(requests[0])
        self.recorder.enter_phase(stage.phase)
        costs = {
            f"{request.fit} {_build_request_key(request)}": cost
            for request in requests
            if (cost := get_stage(request).get_mechanism(request, self.roster.proposal).cost)
        }
        self.run.add_privacy_costs(costs)
        for attempt in itertools.count(1):
            running_sums = RunningSums(requests, sites)
            self._collect_all_uploads(running_sums)
            try:
                totals = running_sums.decode_totals()
            except ValueError as error:
                if attempt < _MAX_AGGREGATION_ATTEMPTS:
                    continue
                raise FedmddError(
                    f"The total of the stage {stage.name} was discarded {_MAX_AGGREGATION_ATTEMPTS} times: "
                    f"{error}. A site sends corrupt vectors under its masks."
                ) from error
            self.recorder.record_aggregation(sites, stage)
            return totals
        raise AssertionError

    def _aggregate_request(self, request: Request) -> Floats:
        return self.aggregate_batch([request])[0]

    def _collect_all_uploads(self, running_sums: RunningSums) -> None:
        """Query the pending sites of `running_sums` until all have uploaded, retrying through outages.

        Raises ClientDropoutError at once if a site refuses, reports that its state has changed, or is
        revoked. For other failures it is raised after the deadline, and only if the run can restart without
        the failed sites. The timeout doubles after each attempt in which a site is late.
        """
        timeout_seconds = running_sums.timeout_seconds
        deadline = max(time.monotonic() + timeout_seconds, self._reconnect_deadline)
        for retry_count in itertools.count():
            if not (failures := running_sums.collect_uploads(self.dispatcher, timeout_seconds)):
                return
            key_fingerprints = self.dispatcher.exchange.home.sites.get_key_fingerprints()
            permanent_failures = {
                name: failure if name in key_fingerprints else replace(failure, reason="it has been revoked.")
                for name, failure in failures.items()
                if failure.condition in ("refused", "changed") or name not in key_fingerprints
            }
            if permanent_failures:
                raise ClientDropoutError(permanent_failures)
            is_overdue = time.monotonic() > deadline
            if is_overdue and self._can_restart_without_sites(failures):
                raise ClientDropoutError(failures)
            next_step = (
                "Too few others are ready."
                if is_overdue
                else f"After {format_duration(running_sums.timeout_seconds)}, the run restarts without it."
            )
            self.recorder.mark_waiting(f"Waiting for {format_failures(failures)} {next_step}")
            timeout_seconds *= 2 if any(failure.condition == "late" for failure in failures.values()) else 1
            self.dispatcher.wait_before_retry(retry_count, failures)

    def _can_restart_without_sites(self, failures: ClientFailures) -> bool:
        """Return whether the run can restart without the sites in `failures` and those that refused.

        The other online sites must have a quorum. If the roster has a trainable signal, one must remain
        trainable, or a site outside the roster must be online.
        """
        remaining_sites = (
            self.dispatcher.exchange.get_online_sites().keys() - failures.keys() - self._refusals.keys()
        )
        remains_trainable = (
            self.roster.drop_sites(failures).trainable_signals or not self.roster.trainable_signals
        )
        return len(remaining_sites) >= self.quorum and bool(
            remains_trainable or remaining_sites - set(self.roster.sites)
        )


def _limit_to_remaining_budget(run: RunRecord, restarts: list[RunRestarted]) -> Study:
    """Return the run's study with ε reduced to the budget that remains after `restarts`.

    Raises FedmddError if less than `_MIN_EPSILON` remains.
    """
    study, spent_cost = run.study, run.get_status().privacy_cost
    if not (spent_cost and study.has_epsilon):
        return study
    epsilon = compute_epsilon(max(compute_study_cost(study) - spent_cost, 0), study.privacy.delta)
    if epsilon < _MIN_EPSILON:
        raise FedmddError(f"The run has spent its epsilon, so it cannot restart. {restarts[-1].reason}")
    return study.copy_with_changes(privacy={"epsilon": epsilon})


def _build_request_key(request: Request) -> str:
    """Return the name under which the total and the privacy cost of `request` are stored."""
    return f"{request.stage} {request.view} {request.round}"
