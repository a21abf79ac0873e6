"""The summary of a training run: its model card and its training history."""

import json

from fedmdd_common.config.study import Study
from fedmdd_common.datasets.description.records import CohortDescription
from fedmdd_common.evaluation.results import Evaluation, Provenance
from fedmdd_common.models.card import Card
from fedmdd_common.records import Record
from fedmdd_common.statistics.records import CohortMetrics, ValidationMetrics
from fedmdd_common.storage.files import check_format_version

FORMAT = 3


class FeatureFamily(Record):
    """The number of features in one family, and the number that feature selection retained."""

    signal: str
    family: str
    features: int
    kept: int


class RoundResult(Record):
    """The losses, timings and traffic of one finished round."""

    round: int
    loss: float | None
    validation: ValidationMetrics | None
    seconds: float
    sites: list[str]  # whose updates were aggregated
    site_seconds: dict[str, float]  # how long the round waited for each site
    absent: dict[str, str]  # the failure condition of each site that delayed the round
    site_figures: dict[str, dict[str, float]]  # the metrics that each site reported
    bytes_to_sites: int
    bytes_from_sites: int
    epsilon: float | None

    @property
    def slowest_site(self) -> str | None:
        """The site that the round waited for longest, or None if no site was timed."""
        return max(self.site_seconds, key=self.site_seconds.__getitem__, default=None)

    def get_validation_metric(self, name: str) -> float | None:
        """Return the validation metric `name`, or None if it was not computed in this round."""
        return getattr(self.validation, name) if self.validation else None


class SelectionResult(Record):
    """The best feature subset of one signal after one iteration of feature selection."""

    signal: str
    iteration: int
    fitness: float
    features: int


class RunListEntry(Record):
    """The cohort size and metrics of a finished run, as shown in the list of runs."""

    cohort_size: int | None = None
    scores: CohortMetrics | None = None


class Summary(Card):
    """A training run's model card, with its study, cohort, feature selection and rounds."""

    format: int = FORMAT
    study: Study
    site_names: list[str]
    subjects_by_class: dict[str, list[int]]  # by split
    weights: int  # the model's weight count
    temperature: float
    selection: list[SelectionResult]
    families: list[FeatureFamily]
    rounds: list[RoundResult]
    cohort: CohortDescription | None = None
    provenance: Provenance | None = None
    evaluation: Evaluation | None = None  # the full test-set evaluation, with calibration and subgroups

    @classmethod
    def from_bytes(cls, content: bytes, source: object) -> "Summary":
        """Parse the JSON `content` of a summary in any supported format. `source` names it in errors.

        Raises ValueError, LookupError or TypeError if `content` is corrupt.
        """
        values = json.loads(content)
        check_format_version(values["format"], FORMAT, source)
        return cls.model_validate(values | {"format": FORMAT, "study": Study.from_stored(values["study"])})

    def format_headline(self) -> str:
        """Return one line with the test-set metrics, which says so if the data are synthetic."""
        label = self.estimate_title + (" (synthetic data)" if self.synthetic else "")
        return f"{label}: {self.format_test_result()}"
