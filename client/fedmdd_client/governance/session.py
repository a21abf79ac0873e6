"""A site's state on one roster. All of it is stored, so that a restarted node can resume the run."""

import os
from collections import Counter
from collections.abc import Iterable

from blake3 import blake3
from pydantic import Field

from fedmdd_client.home import NodeHome
from fedmdd_common.errors import RequestRejectedError
from fedmdd_common.formatting import format_name_list
from fedmdd_common.jobs.stages import get_stage
from fedmdd_common.protocol import certificates, masking
from fedmdd_common.protocol.fixed_point import Words
from fedmdd_common.protocol.messages import Header, Request
from fedmdd_common.protocol.roster import JoinResponse, Roster, RunConfig

_MAX_NAMED_SITES = 3  # in a rejection, of which the server keeps 300 characters


class Session(Header):
    """A site's secret, join response, roster and pair keys for one run configuration."""

    proposal: RunConfig
    secret: bytes = Field(default_factory=lambda: os.urandom(32))
    advert: JoinResponse | None = None
    roster: Roster | None = None
    pair_keys: dict[str, bytes] = Field(default_factory=dict)

    @property
    def id(self) -> str:
        """The session's id. Unlike the configuration's digest, it differs each time that the site joins."""
        return blake3(b"session", key=self.secret).hexdigest()

    def sign_join_response(self, home: NodeHome, **fields: object) -> "Session":
        """Return a copy of the session with the site's signed response to the run's offer in `advert`.

        The response has the site's certificate from `home`, the session's public key, and the other
        `JoinResponse` `fields`.
        """
        public_key = masking.derive_public_key(self.secret)
        response = JoinResponse.model_validate(
            {"certificate": home.read_certificate(), "key": public_key, **fields}
        )
        signature = certificates.sign_payload(home.key, response.build_signed_payload(self.proposal))
        return self.model_copy(update={"advert": response.model_copy(update={"signature": signature})})

    def accept_roster(self, home: NodeHome, roster: Roster) -> "Session":
        """Verify the `roster` that the server relays, and return a copy with it and a key for each peer.

        Raises `RequestRejectedError` if it is forged, or has a site that would contribute nothing.
        """
        site_name, responses = home.settings.name, roster.adverts
        if self.roster not in (None, roster):
            raise RequestRejectedError(
                f"it has already joined a different roster for run {roster.proposal.run!r}."
            )
        if mismatched_sites := responses.keys() ^ self.proposal.sites.keys():
            raise RequestRejectedError(
                "the sites in roster.adverts are not those in roster.proposal.sites; they differ in "
                f"{_format_site_names(mismatched_sites)}."
            )
        if responses[site_name] != self.advert:
            raise RequestRejectedError("its entry in roster.adverts is not the join response that it signed.")
        public_keys = {peer: response.key for peer, response in responses.items()}
        key_counts = Counter(public_keys.values())
        if duplicate_key_sites := [peer for peer, key in public_keys.items() if key_counts[key] > 1]:
            raise RequestRejectedError(
                f"roster.adverts has the same key for {_format_site_names(duplicate_key_sites)}; "
                "expected a distinct key for each site."
            )
        for peer in sorted(responses.keys() - {site_name}):
            try:
                responses[peer].verify_signature(peer, self.proposal, home.authority)
            except ValueError as error:
                raise RequestRejectedError(
                    f"roster.adverts[{peer!r}] is not signed by that site for this roster."
                ) from error
        try:
            pair_keys = masking.derive_pair_keys(site_name, self.secret, public_keys, self.proposal.digest)
        except ValueError as error:
            raise RequestRejectedError(
                "roster.adverts has a key that is not a valid X25519 public key."
            ) from error
        if idle_sites := roster.list_idle_sites():
            raise RequestRejectedError(
                f"in roster.adverts, {_format_site_names(idle_sites)} would add nothing to the aggregates; "
                f"expected each site to hold one of the signals {roster.signals!s:.50}."
            )
        if roster.has_sparse_folds():
            raise RequestRejectedError(
                "in roster.adverts, too few sites have a subject in every fold; expected "
                "privacy.min_sites of them."
            )
        return self.model_copy(update={"roster": roster, "pair_keys": pair_keys})

    def get_aggregation_sites(self, request: Request, site_name: str) -> list[str]:
        """Return the names of the sites whose vectors are aggregated for `request`.

        Raises `RequestRejectedError` unless the request's study, stage and signals match the roster, and
        `site_name` is among those sites.
        """
        stage, fitted, roster = get_stage(request), request.fitted, self.roster
        if roster is None:
            raise RequestRejectedError(f"the request for stage {stage.name!r} came before the roster.")
        expected_study = self.proposal.fold_studies.get(request.fit) if request.fit else self.proposal.study
        if expected_study is None:
            raise RequestRejectedError(
                f"request.fit is {request.fit!r:.120}; expected a fold of the run's job."
            )
        if fitted.study != expected_study:
            raise RequestRejectedError(
                f"request.fitted.study has the hash {fitted.study.compute_digest()[:12]}; "
                f"expected {expected_study.compute_digest()[:12]}, as in the run's configuration."
            )
        if stage.needs_features == self.proposal.preliminary:
            raise RequestRejectedError(
                f"request.stage {stage.name!r} needs a roster with preliminary = {not stage.needs_features}; "
                f"this one has preliminary = {self.proposal.preliminary}."
            )
        roster_signals = roster.trainable_signals if stage.updates_model else roster.signals
        expected_signals = fitted.study.signals if self.proposal.job.model_run else roster_signals
        if fitted.signals not in ((), expected_signals):
            source = "the model uses" if self.proposal.job.model_run else "enough sites of the roster have"
            raise RequestRejectedError(
                f"request.fitted.signals is {fitted.signals!s:.80}; expected {expected_signals!s:.80}, "
                f"the signals that {source}."
            )
        sites = roster.get_training_sites(request.round) if stage.updates_model else roster.sites
        if site_name not in sites:
            raise RequestRejectedError(
                f"request.round is {request.round!s:.12}, and it is not among the sites of that round."
            )
        return sites

    def mask_vector(self, words: Words, site_name: str, sites: list[str], request_digest: bytes) -> None:
        """Add secure aggregation masks to the fixed-point vector `words`, in place.

        There is one pairwise mask, derived from `request_digest`, for each of `sites` other than this site,
        `site_name`.
        """
        masking.apply_masks(
            words,
            site_name,
            {peer: self.pair_keys[peer] for peer in sites if peer != site_name},
            request_digest,
        )

    def derive_secret(self, context: bytes) -> bytes:
        """Return 32 bytes derived from the session's secret and `context`, such as a request's digest.

        Within a session, the same `context` always gives the same bytes.
        """
        return blake3(b"randomness" + context, key=self.secret).digest()


def _format_site_names(names: Iterable[str]) -> str:
    return format_name_list(sorted(names), _MAX_NAMED_SITES)
