"""The records of an evaluation's results, from which its JSON, tables and report are built."""

import json
from collections.abc import Sequence
from typing import Literal

from pydantic import Field, InstanceOf

from fedmdd_common import __version__
from fedmdd_common.config.cross_validation import CrossValidationDesign
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.description.records import CohortDescription
from fedmdd_common.evaluation.permutation import PermutationTest
from fedmdd_common.records import Record, create_optional_field
from fedmdd_common.statistics.cross_validation import widen_intervals
from fedmdd_common.statistics.predictions import Predictions
from fedmdd_common.statistics.records import CohortMetrics, Curves, Metrics
from fedmdd_common.storage.files import check_format_version
from fedmdd_common.tasks import get_task
from fedmdd_common.tasks.task import Task

FORMAT = 1
Mode = Literal["pooled", "federated", "alone"]


class SubgroupResult(CohortMetrics):
    """The metrics of one subgroup: a sex, age band, set of signals or site."""

    by: str  # the grouping variable
    group: str  # its category


class Result(Curves, CohortMetrics):
    """The metrics and curves of one model, trained in one mode."""

    name: str
    model: str
    mode: Mode
    shuffled: bool
    groups: list[SubgroupResult]


class Difference(Metrics):
    """The metrics of the result named `first` minus those of `second`, on the same subjects."""

    first: str
    second: str


class WindowSplitResult(Record):
    """Accuracies inflated by data leakage: each subject has windows in both the training and test sets."""

    model: str
    window_accuracy: float
    balanced_accuracy: float


class LeakageResults(Record):
    """The results of the window-level split, with the warning about its data leakage."""

    warning: str
    window_split: list[WindowSplitResult]


class Provenance(Record):
    """The identifiers that show whether two results have the same version, study, sites and subjects."""

    release: str = __version__
    study_hash: str
    cohort_fingerprint: str | None
    # Set only for a federated run.
    run: str | None = create_optional_field()
    job: str | None = create_optional_field()
    sites: list[str] | None = create_optional_field()
    roster: str | None = create_optional_field()
    # The number of the federation's runs that have evaluated on the test set.
    test_openings: int | None = create_optional_field()


class Evaluation(Record):
    """The return value of `evaluate`, `reproduce` and `score`. The study's own model is the first result."""

    format: int = FORMAT
    release: str = __version__
    subjects: int
    classes: tuple[str, ...]
    positive_class: str | None
    synthetic: bool
    policy: str | None
    notes: list[str]
    results: list[Result]
    differences: list[Difference] = Field(repr=False)
    study: Study = Field(repr=False)
    cohort: CohortDescription | None = Field(None, repr=False)
    provenance: Provenance | None = Field(None, repr=False)
    # Set only by `evaluate` and `reproduce`.
    design: CrossValidationDesign | None = create_optional_field()
    leaking: LeakageResults | None = create_optional_field()
    permutation_test: PermutationTest | None = create_optional_field()
    # Set only by `score`.
    run: str | None = create_optional_field()
    left_out: int | None = create_optional_field()
    namesakes: list[str] | None = create_optional_field()
    records: list[str] | None = create_optional_field()
    # These identify subjects, so the JSON omits them. `predictions` is keyed by result name, and holds
    # indices into `subject_ids`.
    subject_ids: list[str] = Field(default_factory=list, exclude=True, repr=False)
    predictions: dict[str, InstanceOf[Predictions]] = Field(default_factory=dict, exclude=True, repr=False)

    @classmethod
    def from_study(cls, study: Study, **fields: object) -> "Evaluation":
        """Build an evaluation from `fields`, with the classes and the positive class of `study`.

        If `fields` has a `design`, the intervals are corrected for its cross-validation.
        """
        evaluation = cls.model_validate(
            {"study": study, "classes": study.classes, "positive_class": get_task(study).positive_class}
            | fields
        )
        if not (design := evaluation.design):
            return evaluation
        return evaluation.widen_intervals(design.folds or design.sites, evaluation.results)

    @classmethod
    def from_bytes(cls, content: bytes, source: object) -> "Evaluation":
        """Parse the JSON `content` of an evaluation. `source` names it in the error for a newer format.

        Raises ValueError, LookupError or TypeError if `content` is corrupt.
        """
        values = json.loads(content)
        check_format_version(values["format"], FORMAT, source)
        return cls.model_validate(values | {"study": Study.from_stored(values["study"])})

    def widen_intervals(self, fold_count: int, cross_validated: Sequence[Result]) -> "Evaluation":
        """Return a copy in which the intervals of `cross_validated` allow for `fold_count` folds.

        So do those of their subgroups and differences.
        """
        names = {result.name for result in cross_validated}
        results = [
            widen_intervals(result, fold_count).model_copy(
                update={"groups": [widen_intervals(group, fold_count) for group in result.groups]}
            )
            if result.name in names
            else result
            for result in self.results
        ]
        differences = [
            widen_intervals(difference, fold_count, is_difference=True)
            if names & {difference.first, difference.second}
            else difference
            for difference in self.differences
        ]
        return self.model_copy(update={"results": results, "differences": differences})

    @property
    def task(self) -> Task:
        """The task of the evaluated study."""
        return get_task(self.study)
