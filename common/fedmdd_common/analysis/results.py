"""The records of an analysis, from which its JSON, CSV and report are built."""

from fedmdd_common import __version__
from fedmdd_common.datasets.description.records import CohortDescription
from fedmdd_common.evaluation.results import Provenance
from fedmdd_common.records import Record, create_optional_field
from fedmdd_common.signals.biomarkers import PANEL_VERSION
from fedmdd_common.statistics.records import Interval

FORMAT = 1
MAX_FALSE_DISCOVERY_RATE = 0.05


class Estimate(Record):
    """One coefficient of a marker's regression."""

    estimate: float  # in residual standard deviations of the marker
    standard_error: float
    ci95: Interval
    p_value: float
    q_value: float = 1
    raw_estimate: float  # in the marker's unit, for one class or one point
    raw_standard_error: float


class Effect(Estimate):
    """The adjusted effect of the predictor on one marker."""

    marker: str
    unit: str
    subjects: int
    i_squared: float | None  # the heterogeneity between sites; None if under two could estimate the effect
    confounds: list[str]  # those found in the cohort that could explain it, and that it is not adjusted for
    interaction: Estimate | None = create_optional_field()


class Analysis(Record):
    """The return value of `analyze`."""

    format: int = FORMAT
    release: str = __version__
    panel_version: int = PANEL_VERSION
    run: str
    study: str
    synthetic: bool
    subjects: int
    predictor: str  # what a positive estimate means
    covariates: list[str]
    interaction: str | None
    effects: list[Effect]
    missing_markers: list[str]  # those that too few subjects have
    notes: list[str]
    cohort: CohortDescription
    provenance: Provenance

    def list_findings(self) -> list[Effect]:
        """Return the effects whose q-value is below 0.05, the strongest first."""
        findings = (effect for effect in self.effects if effect.q_value < MAX_FALSE_DISCOVERY_RATE)
        return sorted(findings, key=lambda effect: effect.p_value)
