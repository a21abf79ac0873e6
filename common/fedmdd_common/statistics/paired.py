"""The site-stratified paired difference between two classifiers, from statistics summed over sites."""

import numpy as np

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.statistics.intervals import compute_normal_samples, summarise_samples
from fedmdd_common.statistics.predictions import compute_softmax
from fedmdd_common.statistics.records import Metrics
from fedmdd_common.statistics.site_stratified import StratifiedComparisons, get_compared_classes


def get_paired_difference_shape(class_count: int) -> tuple[int, ...]:
    """Return the shape of `sum_paired_differences`: (compared class, negatives or positives, 7).

    The last axis has three moments of the subjects' differences for balanced accuracy, three for the AUC,
    and the sum of squared weights.
    """
    return len(get_compared_classes(class_count)), 2, 7


def sum_paired_differences(first: Floats, second: Floats, labels: Array, sites: Array) -> Floats:
    """Return summable statistics of two models' difference in site-stratified accuracy and AUC.

    `first` and `second` are logits (n_repeats, n_subjects, n_classes). Each subject's balanced accuracy and
    AUC values are averaged over the repeats, so repeats do not inflate the sample size. The result has the
    weighted sums of their differences to the powers 0, 1 and 2, in the layout of
    `get_paired_difference_shape`.
    """
    comparisons = [
        [
            StratifiedComparisons.from_probabilities(labels, compute_softmax(logits), sites)
            for logits in model_logits
        ]
        for model_logits in (first, second)
    ]
    first_values, second_values = (
        np.mean([repeat.values for repeat in repeats], axis=0) for repeats in comparisons
    )
    differences = StratifiedComparisons(comparisons[0][0].weights, first_values - second_values)
    return np.concatenate(
        [differences.compute_moments().reshape(-1, 2, 6), differences.sum_squared_weights()[..., None]],
        axis=2,
    )


def compute_paired_difference(total: Floats) -> Metrics:
    """Return the differences in balanced accuracy and AUC, from the `total` of `sum_paired_differences`.

    The intervals are normal, with DeLong's variance for the AUC. A pseudo-count keeps the variance above 0.
    """
    total = total[(total[..., 0] > 0).all(axis=1)]
    if not len(total):
        return summarise_samples({})
    weight, sums, squares = np.moveaxis(total[..., :6].reshape(-1, 2, 2, 3), 3, 0)
    effective_count = weight**2 / total[..., 6:]
    mean = sums / weight
    variance = (squares / weight - mean**2) / effective_count + 0.5 / (effective_count + 1) ** 2 * [1, 0.25]
    # The classes' comparisons use the same subjects, so their errors are treated as fully correlated.
    accuracy_variance, auc_variance = np.sqrt(np.maximum(variance.sum(axis=1), 0)).mean(axis=0) ** 2
    scale = 1 - 1 / max(len(total), 2)
    return summarise_samples(
        {
            "balanced_accuracy": scale
            * compute_normal_samples((mean[:, 1, 0] - mean[:, 0, 0]).mean(), accuracy_variance),
            "auc": compute_normal_samples(mean[:, 1, 1].mean(), auc_variance),
        }
    )
