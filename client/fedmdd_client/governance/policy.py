"""A site's policy. The file is read for every request, so a change takes effect immediately."""

import functools
from pathlib import Path

from pydantic import Field

from fedmdd_common.config.cross_validation import MAX_FOLD_COUNT
from fedmdd_common.config.encoders import PLUGIN_PREFIX, find_installed_plugin
from fedmdd_common.config.plan import AnalysisPlan
from fedmdd_common.config.study import Study
from fedmdd_common.errors import RequestRejectedError
from fedmdd_common.evaluation.permutation import find_permutation_obstacle
from fedmdd_common.formatting import format_name_list
from fedmdd_common.jobs.definition import get_job_definition
from fedmdd_common.privacy.mechanism import MAX_UNVERIFIED_SHARES
from fedmdd_common.protocol.roster import Digest, RunConfig
from fedmdd_common.settings import Section, format_documented_toml, parse_nonempty_toml, validate_settings
from fedmdd_common.signals import SIGNALS, SignalName, get_default_signals
from fedmdd_common.signals.table.columns import ColumnName, match_columns
from fedmdd_common.storage.files import write_atomically

_OBSOLETE_KEYS = ("group_size", "ungrouped_epsilon")  # every policy file that version 0.4 wrote has them


class Policy(Section):
    """The content of policy.toml: which runs a site accepts, and what it may send."""

    require_secure_aggregation: bool = Field(True, description="Refuse to send a vector that is not masked.")
    min_sites: int = Field(3, ge=1, description="The minimum number of sites in an aggregate.")
    min_federation_subjects: int = Field(
        10, ge=0, description="The minimum number of subjects in the whole federation."
    )
    min_site_subjects: int = Field(
        3, ge=1, description="The minimum number of usable subjects with which this site takes part."
    )

    max_score_bins: int = Field(
        8, ge=2, description="The maximum number of bins in a histogram of held-out subjects' predictions."
    )
    peers: tuple[Digest, ...] = Field(
        (), description="If not empty: the identities of the only sites that this one shares a roster with."
    )
    signals: tuple[SignalName, ...] = Field(
        default_factory=get_default_signals, description="The kinds of recording that may be used."
    )
    table_columns: tuple[ColumnName, ...] = Field(
        (), description='The columns of the subject table that a model may use, such as ["age", "lab.*"].'
    )
    find_shared_recordings: bool = Field(
        True, description="Let the other sites of a run recognise a recording that they hold too."
    )
    encoders: tuple[str, ...] = Field((), description="The installed plug-in encoders that a study may name.")
    max_weights: int = Field(
        10_000_000, ge=1, description="The maximum number of weights in a model, or in all folds' together."
    )
    max_memory_gb: float = Field(
        16,
        gt=0,
        description="The maximum estimated memory of a study, in GB. The available memory is a limit too.",
    )
    max_work: float = Field(
        1e13, gt=0, description="The maximum number of operations for one subject in one round."
    )
    max_rounds: int = Field(1000, ge=1, description="The maximum number of rounds in a study.")
    share_site_figures: bool = Field(
        False,
        description="Show the coordinator this site's subject count and metrics, and allow `--scheme site`.",
    )
    min_figure_subjects: int = Field(
        10, ge=1, description="The minimum number of subjects behind a count or metric of this site alone."
    )
    epsilon_budget: float | None = Field(
        None,
        gt=0,
        examples=[8.0],
        description="The privacy budget for all runs of all plans. Once set, every study needs an epsilon.",
    )
    delta: float = Field(1e-5, gt=0, le=0.01, description="The delta at which these budgets are accounted.")
    max_run_epsilon: float = Field(
        2500, gt=0, le=1e9, description="The most that a run may spend for each model that it trains."
    )
    colluders: int = Field(
        1, ge=0, description="The number of sites that may collude by revealing the noise that they add."
    )
    require_approval: bool = Field(
        False, description="Wait for `fedmdd node approve` before each run, even within the plan."
    )
    approved_studies: tuple[Digest, ...] = Field(
        (), description="Hashes of studies. Each entry approves one run within the plan, even without noise."
    )
    simulation: bool = Field(
        False,
        description="Only for sites that partition your own data: approve everything, and derive "
        "splits and noise "
        "from the study's seed.",
    )

    def is_signal_allowed(self, signal: str) -> bool:
        """Return whether a study may use `signal`. A table signal is allowed if `table_columns` is set."""
        return bool(self.table_columns) if SIGNALS[signal].extract_from_table else signal in self.signals

    def check_run_config(self, run_config: RunConfig, site_name: str) -> None:
        """Raise `RequestRejectedError` unless the policy of the site `site_name` allows `run_config`.

        Neither the outcome nor the message depends on a subject.
        """
        get_job_definition(run_config.job.name)  # rejects a job that this node does not have
        if violation := run_config.plan.find_violation(
            run_config.study, run_config.job.name, run_config.sites
        ):
            raise RequestRejectedError(violation)
        if run_config.job.training_run_ids and not run_config.job.model_digest:
            raise RequestRejectedError("job.model_digest is missing; expected that of the job's model.")
        study, privacy, site_count = run_config.study, run_config.study.privacy, len(run_config.sites)
        if self.require_secure_aggregation and not privacy.secure_aggregation:
            raise RequestRejectedError(
                "privacy.secure_aggregation is false; its policy requires secure aggregation."
            )
        if privacy.min_sites < self.min_sites:
            raise RequestRejectedError(
                f"privacy.min_sites is {privacy.min_sites}; its policy has min_sites = {self.min_sites}."
            )
        if site_count < privacy.min_sites:
            raise RequestRejectedError(
                f"run_config.sites has {site_count} sites; expected at least privacy.min_sites = "
                f"{privacy.min_sites}."
            )
        if (identity_count := len(set(run_config.sites.values()))) < site_count:
            raise RequestRejectedError(
                f"run_config.sites has {identity_count} distinct identities; expected {site_count}, one for "
                "each site."
            )
        unknown_peers = [
            name
            for name, identity in run_config.sites.items()
            if name != site_name and identity not in self.peers
        ]
        if self.peers and unknown_peers:
            raise RequestRejectedError(
                f"its policy's peers do not include {unknown_peers[0]}, whose identity in run_config.sites "
                f"is {run_config.sites[unknown_peers[0]]}."
            )
        if study.model.encoder.startswith(PLUGIN_PREFIX):
            plugin_name = study.model.encoder.removeprefix(PLUGIN_PREFIX)
            if plugin_name not in (encoder.removeprefix(PLUGIN_PREFIX) for encoder in self.encoders):
                raise RequestRejectedError(
                    f"model.encoder is {study.model.encoder!r}; its policy's encoders do not include "
                    f"{plugin_name}."
                )
            find_installed_plugin(plugin_name)
        if study.federation.rounds > self.max_rounds:
            raise RequestRejectedError(
                f"federation.rounds is {study.federation.rounds}; its policy allows at most "
                f"{self.max_rounds} rounds (max_rounds)."
            )

        if privacy.score_bins > self.max_score_bins:
            raise RequestRejectedError(
                f"privacy.score_bins is {privacy.score_bins}; its policy allows at most "
                f"{self.max_score_bins} bins (max_score_bins)."
            )
        table_signals = [signal for signal in study.requested_signals if SIGNALS[signal].extract_from_table]
        if not any(map(self.is_signal_allowed, study.requested_signals)):
            remedy = " It must name the table's columns under table_columns." if table_signals else ""
            raise RequestRejectedError(
                "its policy allows none of the study's signals "
                f"({format_name_list(study.requested_signals)}); "
                f"it has signals = {list(self.signals)!s:.80}.{remedy}"
            )
        for columns in map(study.get_inventory_items, filter(self.is_signal_allowed, table_signals)):
            if (allowed_columns := match_columns(columns, self.table_columns)) != columns:
                denied_columns = sorted(set(columns).difference(allowed_columns))
                raise RequestRejectedError(
                    "its policy's table_columns do not include these columns of the study: "
                    f"{format_name_list(denied_columns):.200}."
                )
        if run_config.job.permutations and (obstacle := find_permutation_obstacle(study)):
            raise RequestRejectedError(f"job.permutations is set, but {obstacle}")
        if run_config.job.is_leave_one_site_out and not self.share_site_figures:
            raise RequestRejectedError(
                "job.folds is not set, so the job holds out each site in turn, which reveals this site's own "
                "totals; its policy has share_site_figures = false."
            )
        if run_config.job.is_leave_one_site_out and site_count * run_config.job.repeats > MAX_FOLD_COUNT:
            raise RequestRejectedError(
                f"job.repeats is {run_config.job.repeats} with {site_count} sites; sites times repeats must "
                f"be at most {MAX_FOLD_COUNT}."
            )
        if (open_inventories := study.get_unresolved_inventories()) and not run_config.preliminary:
            raise RequestRejectedError(
                f"the study lists no electrodes or columns for {format_name_list(list(open_inventories))}; "
                "expected them unless run_config.preliminary is true."
            )
        if self.epsilon_budget is not None and not study.has_epsilon:
            raise RequestRejectedError(
                f"its policy has epsilon_budget = {self.epsilon_budget:g}, so the study must set "
                "privacy.epsilon."
            )

    def restrict_to_plan(self, plan: AnalysisPlan) -> "Policy":
        """Return a copy that allows only those of its signals that `plan` allows too."""
        has_table = any(SIGNALS[signal].extract_from_table for signal in plan.signals)
        signals = tuple(signal for signal in self.signals if signal in plan.signals)
        return self.model_copy(
            update={"signals": signals, "table_columns": self.table_columns if has_table else ()}
        )

    def count_noise_shares(self, study: Study, site_count: int) -> int:
        """Return among how many of a sum's `site_count` sites this one divides the variance of the noise.

        It is `site_count` minus `colluders`, and at least 1. Unless `peers` pins them, the other sites may be
        forged. The count is then limited, and is 1 under an `epsilon_budget`, so that a study's ε holds
        regardless.
        """
        trusted_count = max(site_count - self.colluders, 1) if study.privacy.secure_aggregation else 1
        if self.peers:
            return trusted_count
        return 1 if self.epsilon_budget else min(trusted_count, MAX_UNVERIFIED_SHARES)

    def compute_charge(self, shared_cost: float, share_count: int) -> float:
        """Return the privacy cost of a sum that costs `shared_cost` if `share_count` sites add their noise.

        Only this site's own noise counts, unless `peers` pins those sites and it shares no figures of its
        own.
        """
        return shared_cost * (1 if self.peers and not self.share_site_figures else share_count)


def load_policy(path: Path) -> Policy:
    """Return the policy in the TOML file `path`. Raises `FedmddError` if it is empty or invalid."""
    return _parse_policy(path.read_bytes(), str(path))


@functools.lru_cache(maxsize=8)
def _parse_policy(content: bytes, source: str) -> Policy:
    values = parse_nonempty_toml(content, source)
    return validate_settings(
        Policy, {key: value for key, value in values.items() if key not in _OBSOLETE_KEYS}, source
    )


def write_policy(path: Path, policy: Policy) -> None:
    """Write `policy` to `path` as TOML, with each setting's description for the staff who will edit it."""
    write_atomically(path, format_documented_toml(policy).encode())
