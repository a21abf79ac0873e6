"""Client selection: the roster of sites that admit a run, and the inputs that they have in common."""

import itertools
import os
import time
from collections.abc import Collection

import numpy as np

from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.config.study import Study
from fedmdd_common.errors import FedmddError
from fedmdd_common.formatting import format_name_list
from fedmdd_common.jobs.stages import preprocessing as stages
from fedmdd_common.protocol.messages import MatchRequest, Packet, RecordingTags, Request
from fedmdd_common.protocol.roster import JoinResponse, Roster, RunConfig
from fedmdd_common.signals.table.columns import match_columns
from fedmdd_server.aggregation.dispatcher import (
    OFFLINE_FAILURE,
    ClientDispatcher,
    ClientFailures,
    format_failures,
)
from fedmdd_server.aggregation.sums import RunningSums
from fedmdd_server.store.events import RunQueued
from fedmdd_server.store.plans import get_plan
from fedmdd_server.transport.exchange import ClientFailure

_IDLE_FAILURE = ClientFailure(
    "refused", "it has none of the signals that enough sites have, so it would contribute nothing."
)


_UNPLANNED_FAILURE = ClientFailure("refused", "it is not among the sites of the analysis plan.")


class _ProposalDeclinedError(Exception):
    """A roster could not be formed because of the sites in `failures`."""

    def __init__(self, failures: ClientFailures) -> None:
        self.failures = failures


def select_clients(
    dispatcher: ClientDispatcher,
    study: Study,
    *,
    quorum: int,
    dropped_sites: Collection[str],
    refusals: ClientFailures,
) -> tuple[Roster, list[str]]:
    """Form a roster of at least `quorum` sites for `study`, and return it with notes for the run's results.

    Blocks until enough sites accept. `dropped_sites` are invited only if there is no quorum without them.
    Sites in `refusals` are never invited, and new refusals are added to it in place. Raises FedmddError if
    too many sites refuse, or if the sites have no signal or input in common.
    """
    dispatcher.recorder.enter_phase(stages.INVENTORY.phase)
    excluded_sites, settings = set(dropped_sites), study.federation
    # No site can join later, so wait for a site that is restarting or whose staff have yet to approve.
    timeouts = {
        "offline": settings.deadline_seconds,
        "unapproved": settings.gather_seconds,
        "unavailable": settings.gather_seconds,
    }
    first_failure_times: dict[tuple[str, str], float] = {}  # by (site name, condition)
    reconnecting_sites: set[str] = set()
    transient_failures: ClientFailures = {}
    if planned_sites := get_plan(dispatcher.run.store).sites:
        unplanned_sites = dispatcher.exchange.home.sites.get_expected_sites().difference(planned_sites)
        refusals |= dict.fromkeys(unplanned_sites, _UNPLANNED_FAILURE)
    for retry_count in itertools.count():
        if refusals and len(dispatcher.exchange.home.sites.get_expected_sites() - refusals.keys()) < quorum:
            raise FedmddError(f"Too many sites refused for a quorum of {quorum}. {format_failures(refusals)}")
        online_sites = dispatcher.exchange.get_online_sites().keys() - refusals.keys()
        if len(online_sites - excluded_sites) < quorum:
            excluded_sites = set()
        if len(sites := (online_sites | reconnecting_sites) - excluded_sites) < quorum:
            _wait_for_quorum(dispatcher, len(sites), quorum)
            continue
        try:
            has_failing_site = any(
                failure.condition not in timeouts for failure in transient_failures.values()
            )
            return _propose_run(dispatcher, study, sites, has_failing_site=has_failing_site)
        except _ProposalDeclinedError as error:
            failures = error.failures
        refusals |= {name: failure for name, failure in failures.items() if failure.condition == "refused"}
        transient_failures = {name: failure for name, failure in failures.items() if name not in refusals}
        now = time.monotonic()
        has_quorum = len(sites - failures.keys()) >= quorum
        first_failure_times = {
            key: failure_time
            for key, failure_time in first_failure_times.items()
            if key[0] in transient_failures
        }
        timed_out_sites = {
            name
            for name, failure in transient_failures.items()
            if (has_quorum or failure.condition == "offline")
            and now - first_failure_times.setdefault((name, failure.condition), now)
            >= timeouts.get(failure.condition, 0)
        }
        reconnecting_sites = {
            name for name, failure in transient_failures.items() if failure.condition == "offline"
        } - timed_out_sites
        reconnecting_sites &= dispatcher.exchange.home.sites.get_expected_sites()
        excluded_sites |= timed_out_sites if has_quorum else set()
        if not transient_failures.keys() <= excluded_sites:
            dispatcher.recorder.mark_waiting(f"Waiting for {format_failures(transient_failures)}")
            dispatcher.wait_before_retry(min(retry_count, 5), transient_failures)
    raise AssertionError


def wait_for_clients(
    dispatcher: ClientDispatcher, timeout_seconds: float, dropped_sites: Collection[str]
) -> None:
    """Wait up to `timeout_seconds` for every expected site, except `dropped_sites`, to connect.

    Without this wait, a run would start as soon as it has a quorum and exclude the slower sites.
    """
    deadline = time.monotonic() + timeout_seconds
    while (
        offline_sites := [name for name in _list_offline_sites(dispatcher) if name not in dropped_sites]
    ) and time.monotonic() < deadline:
        dispatcher.recorder.mark_waiting(f"Waiting for {', '.join(offline_sites)} to connect.")
        dispatcher.sleep_and_check_stop(0.05)
    dispatcher.recorder.mark_running()


def _propose_run(
    dispatcher: ClientDispatcher, study: Study, sites: Collection[str], *, has_failing_site: bool
) -> tuple[Roster, list[str]]:
    """Propose `study` to `sites`, and return the final roster and notes on the inputs that were dropped.

    A site can determine its subjects only after a preliminary roster has resolved the common electrodes and
    the cross-site duplicate recordings. The run leaves the waiting state at that point, unless
    `has_failing_site`: such a site may fail again when it reads its recordings. Raises _ProposalDeclinedError
    if any site does not join.
    """
    notes: list[str] = []
    if offline_sites := set(sites) - dispatcher.exchange.get_online_sites().keys():
        raise _ProposalDeclinedError(dict.fromkeys(offline_sites, OFFLINE_FAILURE))
    if study.get_unresolved_inventories() or dispatcher.run.job.should_match_recordings(study):
        roster = _negotiate_roster(dispatcher, study, sites, preliminary=True)
        study, notes = _resolve_common_inputs(dispatcher, roster)
        study, notes = _resolve_common_columns(study, roster, notes)
        if not has_failing_site:
            dispatcher.recorder.mark_running()
    return _negotiate_roster(dispatcher, study, sites, preliminary=False), notes


def _negotiate_roster(
    dispatcher: ClientDispatcher, study: Study, sites: Collection[str], *, preliminary: bool
) -> Roster:
    """Collect a signed join response from each of `sites`, send them the roster, and return it.

    Any recording hashes in their replies are relayed between the sites. A `preliminary` roster serves only to
    resolve the common inputs and cross-site duplicates. Raises _ProposalDeclinedError if a site fails, is
    revoked or has no usable signal, and FedmddError if no site has one.
    """
    home, settings = dispatcher.exchange.home, study.federation
    key_fingerprints = home.sites.get_key_fingerprints()
    if revoked_sites := set(sites) - key_fingerprints.keys():
        raise _ProposalDeclinedError(
            dict.fromkeys(revoked_sites, ClientFailure("offline", "it has been revoked."))
        )
    site_fingerprints = {name: key_fingerprints[name] for name in sorted(sites)}
    run_config = RunConfig(
        run=dispatcher.run.id,
        study=study,
        sites=site_fingerprints,
        nonce=os.urandom(16),
        plan=get_plan(home.store),
        job=dispatcher.run.job,
        preliminary=preliminary,
        requested_by=next((event.by[:100] for event in dispatcher.run.list_events(RunQueued)), ""),
    )

    def parse_join_response(name: str, reply: Packet) -> JoinResponse:
        join_response = JoinResponse.model_validate_json(reply.head)
        join_response.verify_signature(name, run_config, home.authority.certificate)
        return join_response

    join_responses, failures = dispatcher.query_clients(
        "offer", run_config.to_packet(), sites, settings.preparation_seconds, parse_join_response
    )
    if failures:
        raise _ProposalDeclinedError(failures)
    roster = Roster(proposal=run_config, adverts=dict(sorted(join_responses.items())))
    if (idle_sites := roster.list_idle_sites()) == roster.sites:
        raise FedmddError(
            f"No signal is held by {study.privacy.min_sites} sites, so there is nothing to aggregate."
        )
    if roster.has_sparse_folds():
        raise FedmddError(
            f"With {run_config.job.folds} folds, fewer than {study.privacy.min_sites} sites have a "
            "subject in every "
            "fold, so a fold's totals could be those of one hospital. Use fewer folds."
        )
    if failures := dict.fromkeys(idle_sites, _IDLE_FAILURE):
        dispatcher.recorder.record_failures(failures)
    else:
        tags_by_site, failures = dispatcher.query_clients(
            "roster", roster.to_packet(), sites, settings.preparation_seconds, _parse_tags
        )
        failures = failures or _relay_tags(
            dispatcher, run_config, {name: reply for name, reply in tags_by_site.items() if reply[0].keys}
        )
    if failures:
        raise _ProposalDeclinedError(failures)
    return roster


def _parse_tags(name: str, reply: Packet) -> tuple[RecordingTags, bytes]:
    return RecordingTags.model_validate_json(reply.head), reply.body


def _relay_tags(
    dispatcher: ClientDispatcher, run_config: RunConfig, tags_by_site: dict[str, tuple[RecordingTags, bytes]]
) -> ClientFailures:
    """Send each site the recording tags (keyed hashes) of the other sites, and return the failures.

    `tags_by_site` has the encrypted keys and the tag bytes of each site. With fewer than two sites, nothing
    is sent. Sites use the tags to find cross-site duplicates. The server cannot interpret them without a
    site's keys.
    """

    def build_match_packet(site: str) -> Packet:
        return Packet.from_packets(
            [
                MatchRequest(
                    run=run_config.run,
                    proposal=run_config.digest,
                    site=peer,
                    key=peer_tags.keys.get(site, b""),
                ).to_packet(body)
                for peer, (peer_tags, body) in sorted(tags_by_site.items())
                if peer != site
            ]
        )

    timeout_seconds = run_config.study.federation.preparation_seconds
    return (
        dispatcher.query_clients("match", build_match_packet, tags_by_site, timeout_seconds, lambda *_: None)[
            1
        ]
        if len(tags_by_site) > 1
        else {}
    )


def _resolve_common_columns(study: Study, roster: Roster, notes: list[str]) -> tuple[Study, list[str]]:
    """Set each unresolved table column list of `study` to the columns that the sites share.

    These are the columns that match the study's patterns and are offered by every site of `roster` that
    offers any. Returns the updated study, and `notes` extended with the dropped columns. Raises FedmddError
    if a list has no common column.
    """
    for signal in study.get_unresolved_inventories():
        column_sets = [
            set(join_response.columns[signal])
            for join_response in roster.adverts.values()
            if join_response.columns.get(signal)
        ]
        if not column_sets or not (common_columns := set.intersection(*column_sets)):
            raise FedmddError(
                f"The sites have no column in common that the study's [{signal}] names. Each must have it in "
                "its subject table, and allow it under table_columns in its policy."
            )
        if dropped_columns := sorted(set.union(*column_sets) - common_columns):
            notes = [
                *notes,
                f"Not every site offers {format_name_list(dropped_columns)}, "
                f"so the {signal} model uses only the common columns.",
            ]
        patterns = study.get_signal_settings(signal).columns
        study = study.copy_with_inventory_items(signal, match_columns(sorted(common_columns), patterns))
    return study, notes


def _resolve_common_inputs(dispatcher: ClientDispatcher, roster: Roster) -> tuple[Study, list[str]]:
    """Set each unresolved input list of the study, such as electrodes, to what all sites have.

    A dry run uses the inputs that the most sites have instead. Returns the updated study of `roster` and
    notes on the dropped inputs. Raises FedmddError if the sites have no input in common or the total is
    invalid, and _ProposalDeclinedError if a site fails.
    """
    study, stage, notes = roster.proposal.study, stages.INVENTORY, list[str]()
    fitted = FittedStudy(study=study)
    request = Request(run=dispatcher.run.id, proposal=roster.proposal.digest, stage=stage.name, fitted=fitted)
    if not stage.get_fields(request):
        return study, notes
    running_sums = RunningSums([request], roster.sites)
    if failures := running_sums.collect_uploads(dispatcher, running_sums.timeout_seconds):
        raise _ProposalDeclinedError(failures)
    try:
        total = stage.get_vector_layout(request).unpack(running_sums.decode_totals()[0])
    except ValueError as error:
        raise FedmddError(f"The sum of the sites' electrodes was discarded: {error}.") from error
    for signal, inventory in fitted.study.get_unresolved_inventories().items():
        if signal not in total:
            continue
        *candidate_site_counts, site_count = total[signal]
        common_mask = np.equal(
            candidate_site_counts, max(candidate_site_counts) if dispatcher.run.job.is_dry_run else site_count
        )
        if not common_mask.any():
            raise FedmddError(
                f"The sites' recordings have no {signal}.{inventory.settings_key} in common. "
                "Name those to use in the study."
            )
        study = study.resolve_inventory(signal, common_mask)
        available_inputs = inventory.select_inputs(
            list(itertools.compress(inventory.candidates, candidate_site_counts))
        )
        if dropped_inputs := [
            name for name in available_inputs if name not in study.get_inventory_items(signal)
        ]:
            notes.append(
                f"Not every site has {', '.join(dropped_inputs)}, "
                f"so the {signal} model uses only the common inputs."
            )
    return study, notes


def _wait_for_quorum(dispatcher: ClientDispatcher, ready_count: int, quorum: int) -> None:
    """Mark the run as waiting for more sites, and sleep for one polling interval."""
    awaited_text = ", ".join(_list_offline_sites(dispatcher)) or "more sites to be invited"
    dispatcher.recorder.mark_waiting(
        f"Waiting for {awaited_text}: {ready_count} of the {quorum} sites needed are ready."
    )
    dispatcher.sleep_and_check_stop(0.1)


def _list_offline_sites(dispatcher: ClientDispatcher) -> list[str]:
    """Return the sorted names of the expected sites that are not connected."""
    return sorted(
        dispatcher.exchange.home.sites.get_expected_sites() - dispatcher.exchange.get_online_sites().keys()
    )
