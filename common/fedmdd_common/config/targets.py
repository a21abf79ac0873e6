"""The study's `[outcome]` table, and the scale of each kind of numeric target."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self, get_args

from pydantic import Field, model_validator

from fedmdd_common.errors import FedmddError
from fedmdd_common.questionnaires import QUESTIONNAIRES, Scale
from fedmdd_common.settings import Section
from fedmdd_common.signals.table.columns import ColumnName
from fedmdd_common.visit_names import normalise_visit

OutcomeKind = Literal["response", "remission", "change"]
OUTCOME_KINDS: tuple[str, ...] = get_args(OutcomeKind)
STANDARD_TARGETS = ("label", *QUESTIONNAIRES, *OUTCOME_KINDS)
RESPONSE_FRACTION = 0.5  # the fall from the baseline score that counts as a response
_Ranges = Mapping[str, tuple[float, float]]
_VisitName = Annotated[str, Field(max_length=60, pattern=r"^[\w .()-]*\w[\w .()-]*$")]
# The minimum of each class, as a fraction of the scale's range.
_CHANGE_BANDS = {"large fall": -0.45, "moderate fall": -0.3, "small fall": -0.15, "no fall": 0}
_COLUMN_BANDS = {"very low": 0, "low": 0.25, "high": 0.5, "very high": 0.75}


class OutcomeSettings(Section):
    """The outcome of a treatment, which is predicted from the baseline visit."""

    scale: ColumnName = Field(description="A questionnaire, or one of the plan's covariates.")
    baseline_visit: _VisitName = Field("baseline", description="The visit that gives the predictors.")
    follow_up_visit: _VisitName = Field(description="The visit that gives the outcome.")
    kind: OutcomeKind = Field("response", description="response is a fall of 50% or more.")

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if normalise_visit(self.baseline_visit) == normalise_visit(self.follow_up_visit):
            raise ValueError("baseline_visit and follow_up_visit must differ.")
        if self.kind == "remission" and self.scale not in QUESTIONNAIRES:
            raise ValueError(
                f"remission needs a scale with a published cut-off: {', '.join(QUESTIONNAIRES)}."
            )
        return self

    def get_key(self) -> str:
        """Return a text that is equal for all spellings of this outcome."""
        return " ".join(
            [self.kind, self.scale, *map(normalise_visit, (self.baseline_visit, self.follow_up_visit))]
        )

    def compute_value(self, baseline: float, follow_up: float) -> float | None:
        """Return the outcome for a subject's two scores, or None for the response to a `baseline` of 0."""
        if self.kind == "change":
            return follow_up - baseline
        if self.kind == "remission":
            return float(follow_up <= QUESTIONNAIRES[self.scale].max_remission_score)
        return float(follow_up <= (1 - RESPONSE_FRACTION) * baseline) if baseline > 0 else None

    def build_scale(self, covariates: _Ranges) -> Scale:
        """Return the scale of the outcome. Raises FedmddError if `scale` has no known range."""
        measured = get_column_scale(self.scale, covariates, "outcome.scale")
        title = f"{measured.title} {self.kind} from {self.baseline_visit} to {self.follow_up_visit}"
        if self.kind == "change":
            bands = {name: fraction * measured.span for name, fraction in _CHANGE_BANDS.items()}
            return Scale(title, bands, measured.span, -measured.span, measured.resolution)
        name = "responder" if self.kind == "response" else "remitter"
        return Scale(title, {f"non-{name}": 0, name: 1}, 1)


def get_column_scale(name: str, covariates: _Ranges, setting: str) -> Scale:
    """Return the scale of the questionnaire or covariate `name`, or raise FedmddError for `setting`."""
    if name in QUESTIONNAIRES:
        return QUESTIONNAIRES[name]
    if name not in covariates:
        remedy = (
            "add an [outcome] table to the study"
            if name in OUTCOME_KINDS
            else "list the column under covariates, in the plan or for local data in the study"
        )
        raise FedmddError(
            f"{setting} is {name!r}, which is none of {', '.join(QUESTIONNAIRES)}. Correct it, or {remedy}."
        )
    low, high = covariates[name]
    if (low, high) == (0, 1):
        return Scale(name, {f"not {name}"[:80]: 0, name[:80]: 0.5}, 1, resolution=0)
    return Scale(
        name, {band: low + fraction * (high - low) for band, fraction in _COLUMN_BANDS.items()}, high, low, 0
    )
