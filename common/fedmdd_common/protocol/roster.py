"""The roster: the sites of a run. Each signs a fresh public key together with the `RunConfig`."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Annotated

from pydantic import Field

from fedmdd_common.config.cross_validation import FoldFit
from fedmdd_common.config.job import JobSettings
from fedmdd_common.config.plan import AnalysisPlan
from fedmdd_common.config.study import Study
from fedmdd_common.protocol import certificates
from fedmdd_common.protocol.messages import Header
from fedmdd_common.protocol.names import RunId, SiteName
from fedmdd_common.signals import SignalName
from fedmdd_common.signals.table.columns import ColumnName

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class RunConfig(Header):
    """The run, study, job, analysis plan and sites that the server asks each site to join."""

    run: RunId
    study: Study
    sites: dict[SiteName, Digest] = Field(max_length=1000)  # the fingerprint of each site's identity key
    nonce: bytes = Field(max_length=32)
    plan: AnalysisPlan
    job: JobSettings = Field(default_factory=JobSettings)
    # A run's first roster only determines what the sites have in common: electrodes, columns and recordings.
    preliminary: bool = False
    requested_by: str = Field("", max_length=100, exclude_if=lambda name: not name)  # the coordinator's user

    @cached_property
    def fold_studies(self) -> dict[FoldFit, Study]:
        """The study of each model that the job cross-validates. Empty for any other job."""
        return self.job.plan_fold_fits(self.study, list(self.sites))

    def list_evaluated_fits(self, permutation: int = 0) -> list[FoldFit]:
        """Return the fits that predict held-out subjects under `permutation`, or the true labels for 0."""
        return [fit for fit in self.fold_studies if fit.permutation == permutation and fit.kind != "final"]

    def list_permutation_fits(self, permutation: int) -> list[FoldFit]:
        """Return the fits of one statistic of a permutation test: the study's own, in the first repeat."""
        return [fit for fit in self.list_evaluated_fits(permutation) if (fit.kind, fit.repeat) == ("own", 0)]

    @cached_property
    def digest(self) -> bytes:
        """The 32-byte digest of this configuration, to which signatures, masks and requests are bound."""
        return self.to_packet().compute_digest()


class JoinResponse(Header):
    """A site's signed reply to a `RunConfig`: its certificate, masking key and available signals."""

    certificate: bytes
    key: bytes = Field(min_length=32, max_length=32)  # the X25519 public key for pairwise masks
    holds: tuple[SignalName, ...] = ()  # the signals that it has training subjects for
    trains: tuple[SignalName, ...] = ()  # those of `holds` whose subjects contribute to the loss
    # On a preliminary roster, by signal: its table's columns that the study names and its policy allows.
    columns: dict[SignalName, tuple[ColumnName, ...]] = Field(default_factory=dict)
    noise_share_count: int = Field(1, ge=1)  # it adds the noise variance of a sum divided by this number
    fills_folds: bool = True  # whether it has a subject in every fold of a cross-validation
    synthetic: bool = False
    signature: bytes = b""

    def build_signed_payload(self, run_config: RunConfig) -> bytes:
        """Return the bytes that `signature` covers: the digest of `run_config`, and all other fields."""
        return b"advert" + run_config.digest + self.model_dump_json(exclude={"signature"}).encode()

    def verify_signature(self, site_name: str, run_config: RunConfig, authority_certificate: bytes) -> None:
        """Raise `ValueError` unless the site `site_name` of `run_config` signed this response to it."""
        signer = certificates.verify_site_signature(
            self.certificate, authority_certificate, self.build_signed_payload(run_config), self.signature
        )
        if (signer.name, signer.fingerprint) != (site_name, run_config.sites.get(site_name)):
            raise ValueError(
                f"the certificate is of site {signer.name!r} with key fingerprint {signer.fingerprint:.16}; "
                f"expected site {site_name!r} with key fingerprint {run_config.sites.get(site_name)!s:.16}"
            )


class Roster(Header):
    """A `RunConfig` (`proposal`), and the `JoinResponse` of each site by name (`adverts`)."""

    proposal: RunConfig
    adverts: dict[SiteName, JoinResponse]

    @property
    def sites(self) -> list[str]:
        """The sorted site names."""
        return sorted(self.adverts)

    @cached_property
    def trainable_signals(self) -> tuple[str, ...]:
        """The signals that at least `min_sites` sites train, so that a sum hides each site's update."""
        return self._select_common_signals(response.trains for response in self.adverts.values())

    @cached_property
    def signals(self) -> tuple[str, ...]:
        """The run's signals: `trainable_signals`, or else those that at least `min_sites` sites hold."""
        return self.trainable_signals or self._select_common_signals(
            response.holds for response in self.adverts.values()
        )

    def list_idle_sites(self) -> list[str]:
        """Return the sites that hold none of `signals`, and so would hide no other site's contribution."""
        if (
            self.proposal.preliminary or self.proposal.job.is_dry_run
        ):  # every site contributes its table's counts
            return []
        return [name for name in self.sites if set(self.adverts[name].holds).isdisjoint(self.signals)]

    def has_sparse_folds(self) -> bool:
        """Return whether a fold of the job might have subjects at fewer than `min_sites` sites."""
        filled_count = sum(response.fills_folds for response in self.adverts.values())
        return filled_count < self.proposal.study.privacy.min_sites

    def compute_noise_factor(self) -> float:
        """Return the standard deviation of the noise in a total, relative to what the mechanism needs."""
        return math.sqrt(sum(1 / response.noise_share_count for response in self.adverts.values()))

    def drop_sites(self, site_names: Collection[str]) -> "Roster":
        """Return a roster with the same `RunConfig`, without the responses of `site_names`."""
        responses = {name: response for name, response in self.adverts.items() if name not in site_names}
        return Roster(proposal=self.proposal, adverts=responses)

    def get_training_sites(self, round_number: int) -> list[str]:
        """Return the sites that train in round `round_number`, counted from 1.

        With a `site_fraction` below 1, fixed and disjoint subsets of the sites train in rotation.
        """
        return self._site_subsets[(round_number - 1) % len(self._site_subsets)]

    @cached_property
    def _site_subsets(self) -> list[list[str]]:
        """The finest partition of the sites into subsets that take turns to train.

        Each subset has `site_fraction` of the sites, and `min_sites` for each signal. There are at most as
        many subsets as rounds.
        """
        study = self.proposal.study
        min_subset_size = max(
            math.ceil(study.federation.site_fraction * len(self.adverts)), study.privacy.min_sites
        )
        ordered_sites = sorted(self.sites, key=lambda name: self.adverts[name].trains)
        for subset_count in range(min(len(ordered_sites) // min_subset_size, study.federation.rounds), 1, -1):
            subsets = [sorted(ordered_sites[offset::subset_count]) for offset in range(subset_count)]
            if all(map(self._has_enough_sites_per_signal, subsets)):
                return subsets
        return [self.sites]

    def _has_enough_sites_per_signal(self, site_names: list[str]) -> bool:
        """Return whether each signal is trained by none, or by at least `min_sites`, of `site_names`.

        Only `trainable_signals` count. It is False if they train none of those.
        """
        site_counts = [
            sum(signal in self.adverts[name].trains for name in site_names)
            for signal in self.trainable_signals
        ]
        return min(filter(None, site_counts), default=0) >= self.proposal.study.privacy.min_sites

    def _select_common_signals(self, signals_by_site: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
        """Return the study's signals that occur at `min_sites` or more sites in `signals_by_site`."""
        study = self.proposal.study
        site_counts = Counter(signal for signals in signals_by_site for signal in set(signals))
        return tuple(
            signal for signal in study.configured_signals if site_counts[signal] >= study.privacy.min_sites
        )


def compute_roster_fingerprint(key_fingerprints: Mapping[str, str]) -> str:
    """Return a 32-digit hexadecimal digest of a roster's site names and their `key_fingerprints`.

    Hospitals compare it with each other to confirm that they were given the same roster.
    """
    return hashlib.sha256(json.dumps(key_fingerprints, sort_keys=True).encode()).hexdigest()[:32]
