"""The interface of a task: its target, strata, output layer, loss, statistics and report columns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import numpy as np

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.config.study import Study
from fedmdd_common.statistics.operating_point import OperatingPoint
from fedmdd_common.statistics.predictions import Predictions
from fedmdd_common.statistics.records import Curves, Metrics
from fedmdd_common.statistics.summable import SummableStatistics
from fedmdd_common.subjects import Problem, Subject
from fedmdd_common.tasks.labels import assign_classes


class LabelledSubject(Protocol):
    """The attributes of a prepared subject that a task reads."""

    @property
    def subject(self) -> Subject:
        """The subject's row of the subject table."""

    @property
    def label(self) -> int | None:
        """The index of the subject's stratum among the study's classes."""

    @property
    def score(self) -> float | None:
        """The subject's continuous target, such as questionnaire points, or None if the task has none."""


@dataclass(frozen=True)
class ReportColumns:
    """Which metrics and texts an evaluation's report shows for a task."""

    metrics: Sequence[str]  # every metric in the CSV files
    headline: Sequence[str]
    subgroup: Sequence[str]
    compared: Sequence[str]  # in paired differences
    # From the first `Result` of an evaluation, the charted metrics with the values of their reference lines.
    get_references: Callable[[Any], Mapping[str, float]]
    reference_caption: str
    are_fractions: bool = False  # whether the charted metrics lie between 0 and 1
    detail_tables: Mapping[str, Sequence[str]] = field(default_factory=dict)  # metrics, by the table's title
    metric_note: str = ""
    method_note: str = ""


@dataclass(frozen=True)
class Task(ABC):
    """What a model predicts, for one study. Every task stratifies subjects into the study's classes."""

    study: Study
    statistics: ClassVar[type[SummableStatistics]]
    # The statistics that a site releases with noise. Without them, the task's studies run without noise.
    noisy_statistics: ClassVar[type[SummableStatistics] | None] = None
    # Whether there is one logit for each class, as adaptation, the site-only baseline and `reproduce` need.
    has_class_logits: ClassVar[bool] = False

    # Targets and strata

    def validate_study(self) -> None:  # noqa: B027
        """Raise ValueError, naming the setting, if the task cannot be learnt under the study's settings."""

    def assign_strata(self, subjects: Sequence[Subject], problems: list[Problem]) -> dict[str, int]:
        """Return each subject's class index by id, and append to `problems` for each without a class."""
        return assign_classes(subjects, self.study, problems)

    def get_score(self, subject: Subject) -> float | None:
        """Return the subject's continuous target in its own unit, or None if the task has none."""
        return None

    def get_stratum_score(self, stratum: int) -> float | None:
        """Return a typical continuous target of the class index `stratum`, or None if the task has none.

        With noise, a site's mean target is computed from these, so that it depends only on the class counts.
        """
        return None

    @abstractmethod
    def get_targets(self, subjects: Sequence[LabelledSubject]) -> Array:
        """Return the targets (n_subjects,) that `compute_loss` takes."""

    @abstractmethod
    def get_ground_truth(
        self, subjects: Sequence[LabelledSubject], cohort: Sequence[LabelledSubject]
    ) -> Array:
        """Return the ground truth that `statistics` evaluates against, with a row for each of `subjects`.

        `cohort` holds all subjects of their node.
        """

    @property
    def cell_indices(self) -> Array:
        """A cell index (n_classes,) for each class, for suppressing small counts in reported subgroups.

        Classes with the same index are counted together against the minimum size. By default all are 0.
        """
        return np.zeros(len(self.study.classes), int)

    # Output layer and loss

    @property
    @abstractmethod
    def output_count(self) -> int:
        """The width of the output layer."""

    @staticmethod
    @abstractmethod
    def compute_loss(targets: Any, outputs: Any) -> Any:
        """Return the loss (n_rows,) of float `targets` (n_rows,) and `outputs` (n_rows, n_outputs).

        It must use `keras.ops` alone, imported inside the function, since the server has no Keras.
        """

    @abstractmethod
    def encode_targets(self, targets: Array) -> Floats:
        """Return `targets` on the scale of the outputs, as (n_subjects, n_outputs)."""

    @abstractmethod
    def compute_site_adjustments(self, targets: Array, sites: Array) -> Floats:
        """Return offsets (n_subjects, n_outputs) that are added to the outputs in the training loss.

        They come from the `targets` (n_subjects,) at each subject's site in `sites`, and remove any gain from
        predicting the site.
        """

    def get_loss_weights(self, balanced_weights: Floats) -> Floats:
        """Return each class's weight (n_classes,) in the loss, which is 1 by default.

        `balanced_weights` (n_classes,) are the weights that would balance the classes, for an override to
        use.
        """
        return np.ones_like(balanced_weights)

    def sum_output_offsets(self, subjects: Sequence[LabelledSubject]) -> Floats:
        """Return the sum of the targets of `subjects`, or by default an empty array for no offset.

        The server divides the sum over all sites by the number of training subjects, and that mean is added
        to the model's outputs.
        """
        return np.zeros(0)

    # Prediction

    @property
    def positive_class(self) -> str | None:
        """The class that a threshold, sensitivity and specificity refer to, or None if there is none."""
        return None

    @property
    def estimated_target(self) -> str | None:
        """The column whose value the model estimates, or None if it predicts a class."""
        return None

    def to_predictions(self, outputs: Floats) -> Floats:
        """Convert calibrated `outputs` (..., n_outputs) to the values of `Predictions.probabilities`.

        By default they are returned unchanged. Classification applies the softmax.
        """
        return outputs

    @abstractmethod
    def predict_without_model(self, subjects: Sequence[LabelledSubject]) -> Floats:
        """Return the constant prediction (n_outputs,) to use if `subjects` are too few to train a model."""

    @abstractmethod
    def format_outputs(self, outputs: Floats) -> dict[str, Any]:
        """Return one subject's calibrated outputs as the "probabilities" by class, or as an "estimate"."""

    @abstractmethod
    def predict_label(self, outputs: Floats, operating_point: OperatingPoint | None) -> tuple[str, bool]:
        """Return the class for one subject's calibrated `outputs`, and whether the model abstains.

        It abstains if the outputs are too close to the decision threshold.
        """

    @abstractmethod
    def get_attribution_contrast(self, outputs: Floats) -> tuple[Floats, str]:
        """Return the weights (n_outputs,) that combine a subject's `outputs`, and a description.

        The weighted sum is the quantity that feature attribution explains, such as one class's log odds.
        """

    # Evaluation and reports

    @property
    def released_statistics(self) -> type[SummableStatistics]:
        """The statistics that a site sends: `noisy_statistics` if the study has noise, or else
        `statistics`.
        """
        return (self.study.has_noise and self.noisy_statistics) or self.statistics

    def evaluate_predictions(self, predictions: Predictions) -> Metrics:
        """Return the metrics of local predictions, by default from the same sums as in a federation."""
        sums = self.statistics.average_repeats(
            predictions.probabilities,
            list(predictions.labels),
            _get_sites(predictions),
            self.study,
            "evaluation",
        )
        return self.statistics.from_total(sums, self.study).compute_metrics(self.study)

    def compare_predictions(self, first: Predictions, second: Predictions) -> Metrics:
        """Return the metrics of `first` minus those of `second`, on the subjects that both predict."""
        first, second = first.select_subjects(second.people), second.select_subjects(first.people)
        # Each model's errors are averaged over its repeats, so their repeat counts may differ.
        total = self.statistics.sum_differences(
            first.probabilities, second.probabilities, first.labels[0], self.study, _get_sites(first)
        )
        return self.statistics.compute_difference(total)

    def compute_curves(self, predictions: Predictions) -> Curves:
        """Return the confusion matrix and curves of local predictions, which are empty by default."""
        return Curves(confusion=[], roc={}, calibration={})

    @property
    @abstractmethod
    def report_columns(self) -> ReportColumns:
        """The metrics and texts of the task's reports."""

    @abstractmethod
    def format_prediction_row(self, truth: Array, prediction: Floats) -> tuple[int, dict[str, float]]:
        """Return a subject's true class index, and their columns of `predictions.csv` by header.

        `truth` is the subject's row of `get_ground_truth`, and `prediction` (n_outputs,) is from
        `to_predictions`.
        """

    @abstractmethod
    def describe_target(self) -> str:
        """Return a description of what the model predicts, for a report's heading."""

    @abstractmethod
    def describe_output(self, index: int) -> str:
        """Return a phrase for the subjects in whom the model's output `index` is high, such as "in MDD".

        It completes the sentence "<feature> is higher ..." in an explanation.
        """


def get_labels(subjects: Sequence[LabelledSubject]) -> Array:
    """Return each subject's class index (n_subjects,), with 0 for an unlabelled one."""
    return np.array([subject.label or 0 for subject in subjects], int)


def _get_sites(predictions: Predictions) -> Array:
    return np.zeros(len(predictions.people)) if predictions.sites is None else predictions.sites
