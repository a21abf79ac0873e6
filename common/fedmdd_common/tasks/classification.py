"""The task of assigning each subject to one of the study's classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.runtime.lazy import Lazy
from fedmdd_common.statistics.classification import ClassificationStatistics
from fedmdd_common.statistics.intervals import estimate_difference, estimate_metrics
from fedmdd_common.statistics.metrics import get_positive_index
from fedmdd_common.statistics.noisy_classification import NoisyClassificationStatistics
from fedmdd_common.statistics.operating_point import ABSTENTION_MARGIN, OperatingPoint
from fedmdd_common.statistics.predictions import Predictions, compute_softmax
from fedmdd_common.statistics.records import Curves, Metrics
from fedmdd_common.statistics.site_stratified import compute_logit_adjustments
from fedmdd_common.statistics.titles import CLASSIFICATION_METRICS
from fedmdd_common.tasks.task import LabelledSubject, ReportColumns, Task, get_labels

_HEADLINE = ("balanced_accuracy", "auc")
_compute_curves = Lazy("fedmdd_common.statistics.curves:compute_curves")  # the server has no scikit-learn


class ClassificationTask(Task):
    """Classification with one logit per class and cross-entropy. Local metrics have bootstrap intervals."""

    statistics = ClassificationStatistics
    noisy_statistics = NoisyClassificationStatistics
    has_class_logits = True

    def get_targets(self, subjects: Sequence[LabelledSubject]) -> Array:
        """Return each subject's class index (n_subjects,), with 0 for an unlabelled one."""
        return get_labels(subjects)

    def get_ground_truth(
        self, subjects: Sequence[LabelledSubject], cohort: Sequence[LabelledSubject]
    ) -> Array:
        """Return the class index (n_subjects,) of each of `subjects`. `cohort` is not used."""
        return get_labels(subjects)

    @property
    def cell_indices(self) -> Array:
        """The indices 0 to n_classes - 1: each class must reach a subgroup's minimum size by itself."""
        return np.arange(self.output_count)

    @property
    def output_count(self) -> int:
        """The number of classes, since the model outputs one logit for each."""
        return len(self.study.classes)

    @staticmethod
    def compute_loss(targets: Any, outputs: Any) -> Any:
        """Return the softmax cross-entropy (n_rows,) of the logits `outputs` (n_rows, n_classes).

        `targets` (n_rows,) are the true class indices, as floats.
        """
        from keras import ops

        one_hot = ops.one_hot(ops.cast(targets, "int32"), outputs.shape[1], dtype=ops.dtype(outputs))
        return -ops.sum(one_hot * ops.log_softmax(outputs), axis=1)

    def encode_targets(self, targets: Array) -> Floats:
        """Return the class indices `targets` (n_subjects,) as one-hot rows (n_subjects, n_classes)."""
        one_hot: Floats = np.eye(self.output_count)[targets]
        return one_hot

    def compute_site_adjustments(self, targets: Array, sites: Array) -> Floats:
        """Return the log fraction of each class at each subject's site, as (n_subjects, n_classes).

        `targets` (n_subjects,) are the true class indices, and `sites` has each subject's site.
        """
        return compute_logit_adjustments(targets, sites, self.output_count)

    def get_loss_weights(self, balanced_weights: Floats) -> Floats:
        """Return the class weights `balanced_weights` (n_classes,) unchanged, as the loss weights."""
        return balanced_weights

    @property
    def positive_class(self) -> str | None:
        """ "MDD" or else the last class if the study has two classes, and otherwise None."""
        return self.study.classes[self._positive_index] if self.output_count == 2 else None

    def to_predictions(self, outputs: Floats) -> Floats:
        """Return the class probabilities: the softmax of the logits `outputs` (..., n_classes)."""
        return compute_softmax(outputs)

    def predict_without_model(self, subjects: Sequence[LabelledSubject]) -> Floats:
        """Return constant class probabilities (n_classes,), for use when no model can be trained.

        If the training `subjects` all have one class, these are the Laplace-smoothed class frequencies.
        Otherwise they are uniform.
        """
        counts = np.bincount(get_labels(subjects), minlength=self.output_count)
        smoothed: Floats = 1.0 + counts if np.count_nonzero(counts) < 2 else np.ones(len(counts))
        return smoothed / float(smoothed.sum())

    def format_outputs(self, outputs: Floats) -> dict[str, Any]:
        """Return {"probabilities": {class name: probability}} for one subject's logits `outputs`."""
        return {
            "probabilities": dict(zip(self.study.classes, compute_softmax(outputs).tolist(), strict=True))
        }

    def predict_label(self, outputs: Floats, operating_point: OperatingPoint | None) -> tuple[str, bool]:
        """Return the predicted class name for one subject's logits, and whether the model abstains.

        The threshold of `operating_point`, if any, is first subtracted from the positive class's logit. The
        model abstains if the two highest logits differ by less than `ABSTENTION_MARGIN`.
        """
        threshold = operating_point.threshold if operating_point else 0
        logits = outputs - threshold * (np.arange(len(outputs)) == self._positive_index)
        runner_up, best = np.sort(logits)[-2:]
        return self.study.classes[int(logits.argmax())], bool(best - runner_up < ABSTENTION_MARGIN)

    def get_attribution_contrast(self, outputs: Floats) -> tuple[Floats, str]:
        """Return the weights (n_classes,) of the logit difference to explain, and its description.

        The weights are +1 for the positive class and -1 for the other. With more than two classes, they are
        +1 for the highest of one subject's logits `outputs` and -1 for the second highest.
        """
        classes = self.study.classes
        ranking = outputs if len(classes) > 2 else np.arange(2) == self._positive_index
        reference_index, target_index = np.argsort(ranking)[-2:]
        contrast = np.subtract(*np.eye(len(classes))[[target_index, reference_index]])
        return contrast, f"{classes[target_index]} against {classes[reference_index]}, in log odds"

    def evaluate_predictions(self, predictions: Predictions) -> Metrics:
        """Return the classification metrics of `predictions`, with bootstrap intervals."""
        return estimate_metrics(predictions, positive_index=self._positive_index)

    def compare_predictions(self, first: Predictions, second: Predictions) -> Metrics:
        """Return the metrics of `first` minus those of `second`, with bootstrap intervals."""
        return estimate_difference(first, second, positive_index=self._positive_index)

    def compute_curves(self, predictions: Predictions) -> Curves:
        """Return the confusion matrix and the ROC and calibration curves of `predictions`."""
        curves: Curves = _compute_curves(predictions, self.study.classes)
        return curves

    @property
    def report_columns(self) -> ReportColumns:
        """The classification metrics and texts of reports, headed by balanced accuracy and AUC."""
        return ReportColumns(
            metrics=list(CLASSIFICATION_METRICS),
            headline=_HEADLINE,
            subgroup=(*_HEADLINE, "sensitivity", "specificity"),
            compared=_HEADLINE,
            get_references=_get_chance_levels,
            reference_caption="The dotted line is chance.",
            are_fractions=True,
            detail_tables={
                "Decisions": ("sensitivity", "specificity", "precision", "negative_predictive_value", "f1"),
                "Probabilities": ("loss", "brier", "calibration_error"),
            },
            method_note="The predicted class is the one with the highest probability. "
            "No threshold was tuned.",
        )

    def format_prediction_row(self, truth: Array, prediction: Floats) -> tuple[int, dict[str, float]]:
        """Return a subject's true class index, and their "probability <class>" columns by header.

        `prediction` (n_classes,) has the subject's class probabilities.
        """
        pairs = zip(self.study.classes, prediction.tolist(), strict=True)
        return int(truth), {f"probability {name}": probability for name, probability in pairs}

    def describe_target(self) -> str:
        """Return the study's class names, separated by commas."""
        return ", ".join(self.study.classes)

    def describe_output(self, index: int) -> str:
        """Return the phrase "in <class>" for the class `index`, to follow "is higher"."""
        return f"in {self.study.classes[index]}"

    @property
    def _positive_index(self) -> int:
        return get_positive_index(self.study.classes)


def _get_chance_levels(result: Any) -> dict[str, float]:
    """Return the balanced accuracy and AUC of random guessing, by metric name.

    The balanced accuracy is 1 over the number of true classes in `result.confusion`, and at most 0.5.
    """
    return {"balanced_accuracy": 1 / max(sum(map(any, result.confusion)), 2), "auc": 0.5}
