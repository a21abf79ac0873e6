"""The confusion matrix, ROC curves and calibration curves of local predictions, averaged over repeats."""

import numpy as np
from sklearn.metrics import roc_curve

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.statistics.metrics import (
    assign_calibration_bins,
    balance_class_weights,
    get_reported_classes,
)
from fedmdd_common.statistics.predictions import Predictions
from fedmdd_common.statistics.records import CalibrationCurve, Curves, RocCurve

_FALSE_POSITIVE_RATES = np.linspace(0, 1, 101)


def compute_curves(predictions: Predictions, classes: tuple[str, ...]) -> Curves:
    """Return the mean confusion matrix of `predictions`, and their ROC and calibration curves by class name.

    With two `classes`, only the positive one has curves. With more, each has one-vs-rest curves.
    A class that has no subjects, or all of them, has none.
    """
    labels, probabilities = predictions.labels, predictions.probabilities
    confusion = np.zeros((len(classes), len(classes)))
    np.add.at(confusion, (labels, probabilities.argmax(axis=2)), 1 / len(labels))
    class_indices = [index for index in get_reported_classes(classes) if 0 < (labels[0] == index).mean() < 1]
    return Curves(
        confusion=confusion.round(2).tolist(),
        roc={
            classes[index]: _compute_mean_roc_curve(labels == index, probabilities[..., index])
            for index in class_indices
        },
        calibration={
            classes[index]: _compute_calibration_curve(labels, probabilities[..., index], index)
            for index in class_indices
        },
    )


def _compute_mean_roc_curve(is_positive: Array, probabilities: Floats) -> RocCurve:
    """Return the mean of the repeats' ROC curves. Both arguments are (n_repeats, n_subjects).

    Repeats are not pooled, since different models' probabilities need not be on the same scale.
    """
    true_positive_rates = [
        np.interp(_FALSE_POSITIVE_RATES, *roc_curve(*repeat)[:2])
        for repeat in zip(is_positive, probabilities, strict=True)
    ]
    return RocCurve(
        false_positive_rate=[0.0, *_FALSE_POSITIVE_RATES.round(2).tolist()],
        true_positive_rate=[0.0, *np.mean(true_positive_rates, axis=0).round(4).tolist()],
    )


def _compute_calibration_curve(labels: Array, probabilities: Floats, class_index: int) -> CalibrationCurve:
    """Return the class-balanced curve of class `class_index`. The arrays are (n_repeats, n_subjects)."""
    weights = balance_class_weights(labels.ravel(), np.ones((1, labels.size)))[0]
    bin_masks = assign_calibration_bins(probabilities.ravel())
    bin_masks = bin_masks[:, bin_masks.any(axis=0)]
    totals = weights @ bin_masks
    return CalibrationCurve(
        predicted=((weights * probabilities.ravel()) @ bin_masks / totals).round(4).tolist(),
        observed=((weights * (labels.ravel() == class_index)) @ bin_masks / totals).round(4).tolist(),
        subjects=(bin_masks.sum(axis=0) / len(labels)).round(2).tolist(),
    )
