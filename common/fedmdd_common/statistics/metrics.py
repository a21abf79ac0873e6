"""Classification metrics, vectorised over many weightings of the subjects.

They equal scikit-learn's with `sample_weight`, which takes one weighting per call, whereas a bootstrap
interval needs thousands.

The loss, Brier score (from 0 to 1) and calibration error are class-balanced, as training is by default.
"""

import numpy as np

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.statistics.titles import CLASSIFICATION_METRICS

# Cohorts are small: finer bins would hold too few subjects to show anything but noise.
CALIBRATION_BIN_COUNT = 5
_MIN_PROBABILITY = 1e-9


def get_positive_index(classes: tuple[str, ...]) -> int:
    """Return the index of the class that sensitivity and precision refer to: "MDD", or else the last."""
    return classes.index("MDD") if "MDD" in classes else len(classes) - 1


def get_reported_classes(classes: tuple[str, ...]) -> list[int]:
    """Return the indices of the `classes` that get ROC and calibration curves.

    With two classes that is only the positive one, since the other's curves mirror it.
    """
    return [get_positive_index(classes)] if len(classes) == 2 else list(range(len(classes)))


def compute_weighted_metrics(
    labels: Array, probabilities: Floats, weights: Floats, *, positive_index: int
) -> dict[str, Floats]:
    """Return each classification metric (n_samples,) by name, under `weights` (n_samples, n_subjects).

    `labels` is (n_subjects,) and `probabilities` (n_subjects, n_classes). With two classes, per-class metrics
    refer to `positive_index`. With more, they are macro averages over the classes that occur. A metric that
    needs an absent class is NaN. The first row of `weights` must be that of the point estimate, since the
    calibration error's other samples are relative to it.
    """
    classes = np.arange(probabilities.shape[1])
    present_classes = np.unique(labels)
    averaged_classes = [positive_index] if len(classes) == 2 else list(present_classes)
    is_actual, is_predicted = labels[:, None] == classes, probabilities.argmax(axis=1)[:, None] == classes
    actual_positives, predicted_positives, true_positives = (
        weights @ is_actual,
        weights @ is_predicted,
        weights @ (is_actual & is_predicted),
    )
    balanced_weights, true_negatives = (
        balance_class_weights(labels, weights),
        weights @ (~is_actual & ~is_predicted),
    )
    with np.errstate(invalid="ignore", divide="ignore"):
        recall = true_positives / actual_positives
        by_class = {
            "sensitivity": recall,
            "specificity": true_negatives / (weights @ ~is_actual),
            "negative_predictive_value": np.nan_to_num(true_negatives / (weights @ ~is_predicted)),
            "precision": np.nan_to_num(true_positives / predicted_positives),
            "recall": recall,
            "f1": 2 * true_positives / (actual_positives + predicted_positives),
        }
        metrics = {name: values[:, averaged_classes].mean(axis=1) for name, values in by_class.items()}
        metrics["auc"] = np.mean(
            [
                _compute_auc(is_actual[:, index], probabilities[:, index], weights)
                for index in averaged_classes
            ],
            axis=0,
        )
    metrics["balanced_accuracy"] = recall[:, present_classes].mean(axis=1)
    metrics["loss"] = balanced_weights @ -np.log(np.maximum(probabilities[is_actual], _MIN_PROBABILITY))
    metrics["brier"] = balanced_weights @ np.square(probabilities - is_actual).sum(axis=1) / 2
    bin_residuals = np.stack(
        [
            balanced_weights
            @ (assign_calibration_bins(probabilities[:, index]) * (is_actual - probabilities)[:, [index]])
            for index in averaged_classes
        ],
        axis=1,
    )
    metrics["calibration_error"] = sample_calibration_error(bin_residuals)
    if len(present_classes) < 2:
        for name in (
            "balanced_accuracy",
            "precision",
            "negative_predictive_value",
            "f1",
            "calibration_error",
        ):
            metrics[name] = np.full(len(weights), np.nan)
    return {name: metrics[name] for name in CLASSIFICATION_METRICS}


def sample_calibration_error(bin_residuals: Floats) -> Floats:
    """Return the calibration error (1 + n_samples,), and samples whose percentiles bound its true value.

    `bin_residuals` (1 + n_samples, n_classes, n_bins) has the estimate, then bootstrap samples. The error is
    a sum of absolute values, so sampling error only raises it, and plain samples would never reach 0. Every
    second sample is therefore the estimate minus the sample's distance from it, which is a lower bound by
    the triangle inequality.
    """
    errors = np.abs(bin_residuals).sum(axis=2).mean(axis=1)
    distances = np.abs(bin_residuals - bin_residuals[0]).sum(axis=2).mean(axis=1)
    errors[1::2] = np.maximum(errors[0] - distances[1::2], 0)
    return np.asarray(errors)


def balance_class_weights(labels: Array, weights: Floats) -> Floats:
    """Rescale `weights` (n_samples, n_subjects) so that each row sums to 1, with equal class totals."""
    present_classes, class_indices = np.unique(labels, return_inverse=True)
    class_totals = weights @ (labels[:, None] == present_classes)
    balanced_weights: Floats = weights / class_totals[:, class_indices] / len(present_classes)
    return balanced_weights


def assign_calibration_bins(probabilities: Floats) -> Array:
    """Return a one-hot mask (n_subjects, n_bins) of the equal-width bin of each of `probabilities`."""
    edges = np.linspace(0, 1, CALIBRATION_BIN_COUNT + 1)[1:-1]
    bin_masks: Array = np.searchsorted(edges, probabilities)[:, None] == np.arange(CALIBRATION_BIN_COUNT)
    return bin_masks


def _compute_auc(is_positive: Array, scores: Floats, weights: Floats) -> Floats:
    """Return the AUC of `scores` (n_subjects,) under each row of `weights`. A tie counts half."""
    order = np.argsort(scores[~is_positive])
    negative_scores = scores[~is_positive][order]
    cumulative_weights = np.pad(weights[:, ~is_positive][:, order].cumsum(axis=1), ((0, 0), (1, 0)))
    below, below_or_tied = (
        cumulative_weights[:, np.searchsorted(negative_scores, scores[is_positive], side)]
        for side in ("left", "right")
    )
    concordant_weight = (weights[:, is_positive] * (below + below_or_tied) / 2).sum(axis=1)
    auc: Floats = concordant_weight / (weights[:, is_positive].sum(axis=1) * cumulative_weights[:, -1])
    return auc
