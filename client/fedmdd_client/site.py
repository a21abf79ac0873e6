"""A site's handling of each protocol step. After the roster, whether it responds depends on no subject."""

import logging
from pathlib import Path

import numpy as np
from blake3 import blake3

from fedmdd_client.cohort.site_cohort import SiteCohort, require_min_subjects
from fedmdd_client.governance import budget, limits, shared_recordings
from fedmdd_client.governance.admission import read_run_fingerprints
from fedmdd_client.governance.approval import require_approvals
from fedmdd_client.governance.audit import AuditLog
from fedmdd_client.governance.decisions import read_decisions
from fedmdd_client.governance.ledger import Ledger
from fedmdd_client.governance.policy import Policy, load_policy
from fedmdd_client.governance.session import Session
from fedmdd_client.governance.split_assignment import LOCALLY_SEEN_SPLITS
from fedmdd_client.handlers import compute_site_vector, get_stage_handler
from fedmdd_client.home import NodeHome
from fedmdd_client.results import compute_weights_digest, save_delivered_model, write_test_report
from fedmdd_common.arrays import Floats
from fedmdd_common.errors import RequestRejectedError, SiteStateChangedError
from fedmdd_common.jobs.stages import get_request_position, get_stage
from fedmdd_common.jobs.stages.held_out import TEST
from fedmdd_common.protocol import certificates, fixed_point
from fedmdd_common.protocol.messages import (
    ChallengeResponse,
    MatchRequest,
    ModelDelivery,
    Packet,
    Request,
    Upload,
)
from fedmdd_common.protocol.roster import Roster, RunConfig

log = logging.getLogger(__name__)


class Site:
    """The client side of the protocol. Its in-memory state is only a cache of the node's directory and data.

    A `handle_` method returns the reply to one step, or raises `RequestRejectedError`.
    """

    def __init__(self, directory: Path) -> None:
        self.home = NodeHome(directory)
        self.name = self.home.settings.name
        self.audit_log = AuditLog(directory)
        self.ledger = Ledger(directory)
        self._session_cache: tuple[str, Session] | None = None  # (stored JSON, parsed session)
        self._cohort_cache: tuple[object, SiteCohort] | None = None  # (cache key, cohort)

    def handle_hello(self, packet: Packet) -> Packet:
        """Return the site's certificate and its signature of the challenge in `packet`.

        On Flower's runtime the transport does not know the site's certificate, so the site presents it.
        """
        signature = certificates.sign_payload(self.home.key, b"hello" + packet.body)
        return ChallengeResponse(signature=signature, certificate=self.home.read_certificate()).to_packet()

    def handle_offer(self, run_config: RunConfig) -> Packet:
        """Start a session for `run_config`, and return the site's signed join response.

        The policy, the approvals and the budgets are checked before any data is read. If they pass, any
        earlier session ends.
        """
        study, policy, run_id = run_config.study, self._load_policy(run_config), run_config.run
        listed_identity = run_config.sites.get(self.name)
        if listed_identity != certificates.compute_key_fingerprint(self.home.key.public_key()):
            raise RequestRejectedError(
                f"it is not on the roster: its entry in run_config.sites is {listed_identity!r}; "
                "expected the fingerprint of its key."
            )
        if (self.home.get_run_directory(run_id) / "model.fedmdd").exists():
            raise RequestRejectedError(f"run_config.run is {run_id!r}, and that run has ended.")
        policy.check_run_config(run_config, self.name)
        if not run_config.job.model_run and self.ledger.get_runs_to_retrain().intersection(
            run_config.job.ancestors
        ):
            raise RequestRejectedError(
                "job.ancestors has a run whose model should be retrained from scratch, which rules out a "
                "warm start."
            )
        require_approvals(self.home, self.ledger, policy, run_config)
        budget.check_run_budget(run_config, policy, self.ledger)
        session = Session(proposal=run_config)
        self.ledger.end_session()
        cohort = self._get_cohort(session, policy)
        cohort.drop_stale_cache_entries()
        require_min_subjects(cohort.listed_count, policy.min_site_subjects)
        response_fields = (
            {"columns": cohort.list_allowed_columns(run_config.plan)}
            if run_config.preliminary
            else cohort.admit_subjects(run_config)
        )
        share_count = policy.count_noise_shares(study, len(run_config.sites))
        session = session.sign_join_response(
            self.home, **response_fields, noise_share_count=share_count, synthetic=cohort.is_synthetic
        )
        allowance = budget.compute_run_allowance(run_config, policy) if study.has_noise else 0
        with self.ledger.begin_transaction():
            self.ledger.record_run(
                run_id, study.compute_digest(), allowance, is_renewable=not study.has_epsilon
            )
            self.ledger.save_session(session.id, session.model_dump_json())
        assert session.advert
        return session.advert.to_packet()

    def handle_roster(self, roster: Roster) -> Packet:
        """Verify `roster`, derive a shared masking key with each other site, and save the session.

        Returns a packet with keyed hashes of the site's recordings if the run looks for cross-site
        duplicates, or else an empty packet.
        """
        session = self._load_session(roster.proposal.run, roster.proposal.digest).accept_roster(
            self.home, roster
        )
        policy, run_config = self._load_policy(roster.proposal), roster.proposal
        limits.check_roster(roster, policy)
        known_peers = self.ledger.get_peers()
        for name, identity in roster.proposal.sites.items():
            if known_peers.get(name, identity) != identity:
                log.warning("The site %s has a new identity, %s. Confirm it with that site.", name, identity)
        with self.ledger.begin_transaction():
            self.ledger.save_peers(roster.proposal.sites)
            self.ledger.save_session(session.id, session.model_dump_json())
        if not self._should_match_recordings(run_config, policy):
            return Packet()
        learnt_fingerprints = read_run_fingerprints(
            self.home, run_config.job.training_run_ids, LOCALLY_SEEN_SPLITS
        )
        return shared_recordings.build_tag_packet(
            session,
            self.name,
            held_hashes=self._get_cohort(session, policy).list_prefix_hashes(),
            seen_hashes=learnt_fingerprints,
        )

    def handle_match(self, first_match: MatchRequest, tag_packets: list[Packet]) -> Packet:
        """Find and record the site's recordings that another site also holds and uses instead.

        `tag_packets` has each peer's keyed hashes of its recordings, and `first_match` is the header of the
        first one. The reply is always an empty packet, so it reveals no match.
        """
        session = self._load_session(first_match.run, first_match.proposal)
        policy = self._load_policy(session.proposal)
        if self._should_match_recordings(session.proposal, policy):
            prefix_hashes, earlier_run_ids = (
                self._get_cohort(session, policy).list_prefix_hashes(),
                session.proposal.job.training_run_ids,
            )
            duplicate_hashes = shared_recordings.find_duplicate_hashes(
                session,
                self.name,
                prefix_hashes,
                read_run_fingerprints(self.home, earlier_run_ids, LOCALLY_SEEN_SPLITS),
                tag_packets,
            )
            shared_recordings.write_duplicate_hashes(
                self.home.get_run_directory(first_match.run), duplicate_hashes
            )
        return Packet()

    def _should_match_recordings(self, run_config: RunConfig, policy: Policy) -> bool:
        return (
            run_config.preliminary
            and run_config.job.should_match_recordings(run_config.study)
            and policy.find_shared_recordings
        )

    def handle_sum(self, request: Request, request_digest: bytes) -> Packet:
        """Return the site's contribution to the aggregate of `request`, as a fixed-point vector.

        It is masked unless both the study and the policy opt out of secure aggregation. Its privacy cost is
        charged before it is computed. A request with a repeated `request_digest` gets the same bytes, at no
        further cost.
        """
        session, stage = self._load_session(request.run, request.proposal), get_stage(request)
        run_config, policy = session.proposal, self._load_policy(session.proposal)
        study, sites = request.fitted.study, session.get_aggregation_sites(request, self.name)
        policy.check_run_config(run_config, self.name)
        if policy.require_approval:  # the staff may have set it since the site joined
            require_approvals(self.home, self.ledger, policy, run_config)
        position = ([None, *run_config.fold_studies].index(request.fit), *get_request_position(request))
        limits.check_request(request, run_config, policy)
        mechanism, share_count = (
            stage.get_mechanism(request, run_config),
            policy.count_noise_shares(study, len(sites)),
        )
        phase = "folds" if request.fit else stage.phase  # the folds of one exchange are in different phases
        cohort = self._get_verified_cohort(session, policy, phase, needs_features=stage.needs_features)
        cohort = cohort.get_fold_cohort(request.fit) if request.fit else cohort
        with self.ledger.begin_transaction():
            if self.ledger.check_step(position, request_digest, _describe_step(request)):
                self.ledger.record_request(position, request_digest)
                if stage.needs_features:
                    budget.charge_sum(run_config, policy, self.ledger, mechanism.cost, share_count)

        is_seeded = policy.simulation and not study.has_epsilon and stage.needs_features
        secret = (
            cohort.derive_simulation_secret(position) if is_seeded else session.derive_secret(request_digest)
        )
        vector, has_fault = compute_site_vector(
            request, cohort, mechanism, share_count=share_count, secret=secret
        )
        encoding = stage.get_vector_layout(request).create_encoding(len(sites))
        words = encoding.encode(vector, has_fault=has_fault, report_fault=not study.has_epsilon)
        if study.privacy.secure_aggregation:
            session.mask_vector(words, self.name, sites, request_digest)
        body = fixed_point.serialise_words(words)
        with self.ledger.begin_transaction():
            self.ledger.record_response(position, blake3(body).digest(), _describe_step(request))
            if stage.takes_weights and not stage.is_per_round:
                self.ledger.record_weights(
                    request.run, compute_weights_digest(request.fitted, request.required_array)
                )
        if stage is TEST and run_config.job.uses_only_test_subjects:
            write_test_report(self.home, request, cohort)
        return Upload(figures=_compute_site_metrics(request, vector, cohort, policy)).to_packet(body)

    def handle_delivery(self, delivery: ModelDelivery, content: bytes) -> Packet:
        """Verify and save the model file `content` of the run in `delivery`, and return an empty packet."""
        self._cohort_cache = None
        save_delivered_model(
            self.home, delivery.run, content, self.ledger, load_policy(self.home.policy_file)
        )
        return Packet()

    def _load_session(self, run_id: str, config_digest: bytes) -> Session:
        """Return the stored session. Raises `SiteStateChangedError` unless it is for this run and config."""
        row = self.ledger.get_session()
        if row and (not self._session_cache or self._session_cache[0] != row["content"]):
            self._session_cache = row["content"], Session.model_validate_json(row["content"])
        session = self._session_cache[1] if row and self._session_cache else None
        if not session or (session.proposal.run, session.proposal.digest) != (run_id, config_digest):
            raise SiteStateChangedError(
                f"it has no record of joining run {run_id!r} with this configuration. Its directory or its "
                "subjects have changed."
            )
        return session

    def _get_verified_cohort(
        self, session: Session, policy: Policy, phase: str, *, needs_features: bool
    ) -> SiteCohort:
        """Return the session's cohort, reloaded if its files have changed.

        The check is rate-limited within one `phase` of the run. With `needs_features`, raises
        `SiteStateChangedError` if a participant has changed.
        """
        if self._cohort_cache and self._cohort_cache[1].is_stale(phase):
            self._cohort_cache = None

        cohort = self._get_cohort(session, policy)
        if needs_features:
            _ = cohort.participants  # raises if any has changed
        return cohort

    def _get_cohort(self, session: Session, policy: Policy) -> SiteCohort:
        """Return the cached cohort, or a new one if the session, policy, withdrawals or decisions changed."""
        cache_key, run_config = (
            (session.id, policy, self.ledger.get_withdrawn_digests(), read_decisions(self.home)),
            session.proposal,
        )
        if not self._cohort_cache or self._cohort_cache[0] != cache_key:
            self._cohort_cache = None  # first, so that two cohorts are never in memory
            self._cohort_cache = (
                cache_key,
                SiteCohort(self.home, self.ledger, run_config.run, run_config.study, policy, run_config.job),
            )
        return self._cohort_cache[1]

    def _load_policy(self, run_config: RunConfig) -> Policy:
        """Return the site's current policy, restricted to the analysis plan of `run_config`."""
        return load_policy(self.home.policy_file).restrict_to_plan(run_config.plan)


def _describe_step(request: Request) -> str:
    """Return the stage, round and model input of `request` for a message. They must be validated already."""
    input_text = f", input {request.view!r}" if request.view else ""
    return f"the request for stage {request.stage!r} (round {request.round}{input_text})"


def _compute_site_metrics(
    request: Request, vector: Floats, cohort: SiteCohort, policy: Policy
) -> dict[str, float]:
    """Return the metrics of this site alone, from its `vector`.

    They are sent unmasked, so they are empty unless `policy` allows them and enough subjects are behind them.
    """
    compute_metrics = get_stage_handler(request.stage, cohort.job).compute_site_metrics
    if not (compute_metrics and policy.share_site_figures) or request.fitted.study.has_epsilon or request.fit:
        return {}
    values = get_stage(request).get_vector_layout(request).unpack(np.nan_to_num(vector, posinf=0, neginf=0))
    subject_count, metrics = compute_metrics(request, cohort, values)
    return metrics if subject_count >= policy.min_figure_subjects else {}
