"""The analysis plan: the purpose and the limits within which a hospital approves every run at once."""

import hashlib
from collections.abc import Collection, Iterable
from datetime import UTC, date, datetime, timedelta
from typing import Annotated

from pydantic import Field, field_validator

from fedmdd_common.config.covariates import CovariateRanges
from fedmdd_common.config.job_registry import JOBS
from fedmdd_common.config.study import Study
from fedmdd_common.config.targets import STANDARD_TARGETS
from fedmdd_common.formatting import format_name_list
from fedmdd_common.settings import Section
from fedmdd_common.signals import SIGNALS, SignalName
from fedmdd_common.signals.table.columns import MAX_COLUMNS, ColumnName, match_columns

NOT_STATED = "Not stated"
MAX_STRONG_EPSILON = 8  # up to which a plan promises differential privacy
_DEFAULT_LIFETIME = timedelta(days=365)
# Without control characters or bidirectional overrides, since a terminal shows these texts.
_PRINTABLE_PATTERN = r"^[^\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]*$"
_Line = Annotated[str, Field(min_length=1, max_length=200, pattern=_PRINTABLE_PATTERN)]


def get_current_date() -> date:
    """Return today's date in UTC, by which the server and the nodes both check a plan's expiry."""
    return datetime.now(UTC).date()


class AnalysisPlan(Section):
    """What a federation may compute, for what purpose, and until when."""

    purpose: str = Field(
        "Research: to describe the hospitals' cohorts, and to train and evaluate models of depression.",
        min_length=1,
        max_length=2000,
        pattern=_PRINTABLE_PATTERN,
        description="Why the data is analysed, on one line.",
    )
    investigator: _Line = Field(NOT_STATED, description="Who is responsible, and how to reach them.")
    ethics_reference: _Line = Field(NOT_STATED, description="The ethics committee and its reference number.")
    sites: tuple[_Line, ...] = Field(
        (), max_length=1000, description="The hospitals, by site name. Empty means any that is invited."
    )
    signals: tuple[SignalName, ...] = Field(
        default_factory=lambda: tuple(SIGNALS), min_length=1, description="The signals that a study may use."
    )
    table_columns: tuple[ColumnName, ...] = Field(
        (),
        max_length=MAX_COLUMNS,
        description="The columns that the signal table may use, as names or patterns. Empty means those that "
        "each hospital's policy allows.",
    )
    covariates: CovariateRanges = ()
    targets: tuple[ColumnName, ...] = Field(
        STANDARD_TARGETS,
        min_length=1,
        max_length=40,
        description="What a model may predict. An outcome needs both its kind and its scale listed.",
    )
    jobs: tuple[_Line, ...] = Field(
        default_factory=lambda: tuple(JOBS), min_length=1, max_length=100, description="The permitted jobs."
    )
    max_runs: int = Field(50, ge=1, le=1_000_000, description="The maximum number of runs.")
    epsilon: float = Field(
        50_000,
        ge=0.01,
        le=1e9,
        description="The privacy budget of all runs together, as a hospital's ledger counts it.",
    )
    delta: float = Field(1e-5, ge=1e-12, le=0.01, description="The delta at which epsilon is accounted.")
    expires: date = Field(
        default_factory=lambda: get_current_date() + _DEFAULT_LIFETIME,
        description="The last day on which the plan is valid, in UTC, as YYYY-MM-DD.",
    )

    @field_validator("expires", mode="before")
    @classmethod
    def _reject_numeric_date(cls, value: object) -> object:
        """Raise ValueError for a number, which pydantic would read as a Unix time."""
        if str(value).isdigit():
            raise ValueError(f"must be a date as YYYY-MM-DD, not {value}.")
        return value

    def compute_digest(self) -> str:
        """Return the hexadecimal SHA-256 of all settings, by which a hospital approves the plan."""
        return hashlib.sha256(b"plan" + self.model_dump_json().encode()).hexdigest()

    def is_expired(self) -> bool:
        """Return whether the plan's last day has passed."""
        return get_current_date() > self.expires

    def select_columns(self, names: Iterable[str]) -> tuple[str, ...]:
        """Return those of the table's column `names` that the plan allows."""
        return match_columns(names, self.table_columns) if self.table_columns else tuple(names)

    def find_violation(self, study: Study, job_name: str, site_names: Collection[str] = ()) -> str | None:
        """Return why a run of `job_name` with `study` at `site_names` is outside the plan, or else None."""
        if self.is_expired():
            return f"the analysis plan expired on {self.expires}."
        if self.epsilon <= MAX_STRONG_EPSILON and not study.has_epsilon:
            return f"the analysis plan has epsilon = {self.epsilon:g}, so the study must set privacy.epsilon."
        columns = [
            column
            for signal in study.requested_signals
            if SIGNALS[signal].extract_from_table
            for column in study.get_inventory_items(signal)
        ]
        # A study that lists no signals uses those that are allowed, so it needs only one of them.
        has_allowed_signal = not set(study.requested_signals).isdisjoint(self.signals)
        checks: dict[str, tuple[Collection[str], Collection[str]]] = {
            "jobs": ([job_name], self.jobs),
            "targets": (study.list_target_names(), self.targets),
            "signals": (study.signals if has_allowed_signal else study.requested_signals, self.signals),
            "table_columns": (columns, self.select_columns(columns)),
            "covariates": (
                [name for name, bounds in study.covariates if (name, bounds) not in self.covariates],
                (),
            ),
            "sites": (site_names, self.sites or site_names),
        }
        for key, (requested, allowed) in checks.items():
            if excess := sorted(set(requested).difference(allowed)):
                return f"the analysis plan's {key} do not include {format_name_list(excess):.200}."
        return None
