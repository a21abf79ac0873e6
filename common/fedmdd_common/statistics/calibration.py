"""Class-balanced calibration metrics and curves, from statistics that are summed over sites."""

from typing import NamedTuple

import numpy as np

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.statistics.intervals import SAMPLE_COUNT, BootstrapSamples
from fedmdd_common.statistics.metrics import (
    CALIBRATION_BIN_COUNT,
    assign_calibration_bins,
    sample_calibration_error,
)
from fedmdd_common.statistics.records import CalibrationCurve

# A cell may hold a single subject, so its sum is quantised to reveal no more than a histogram would.
_PROBABILITY_STEP = 1 / 8
_ERROR_STEP = 2.0**-7
_MIN_PROBABILITY = 1e-9
# The Brier score and the loss of a confident error. A few subjects often include none, so each class gets a
# pseudo-count of one, and of a perfect prediction.
_CONFIDENT_ERRORS = np.array([[0.75], [2.0]])
_PSEUDO_COUNT = 0.5
BIN_CENTRES = (np.arange(CALIBRATION_BIN_COUNT) + 0.5) / CALIBRATION_BIN_COUNT


class CalibrationNoise(NamedTuple):
    """The standard deviation of the privacy noise in each kind of sum."""

    bin_count: float = 0
    bin_offset: float = 0  # the sum of a bin's probabilities, relative to its centre
    brier: float = 0
    loss: float = 0


def get_calibration_shapes(class_count: int) -> dict[str, tuple[int, ...]]:
    """Return the shape of each array of `sum_calibration_statistics`, by name."""
    return {
        # (class, subject count or probability sum, true class, bin)
        "reliability": (class_count, 2, class_count, CALIBRATION_BIN_COUNT),
        "errors": (2, 2, class_count),  # (Brier score or loss, sum or sum of squares, true class)
    }


def sum_calibration_statistics(labels: Array, probabilities: Floats) -> dict[str, Floats]:
    """Return the quantised sums over subjects that calibration metrics and curves need.

    "reliability" has the subject count and probability sum of each probability bin, and "errors" the sums and
    sums of squares of the Brier score and log loss. Both are by true class, with the shapes of
    `get_calibration_shapes`. `labels` is (n_subjects,) and `probabilities` is (n_subjects, n_classes).
    """
    one_hot = np.eye(probabilities.shape[1])[labels]
    bin_masks = np.array([assign_calibration_bins(column) for column in probabilities.T], float)
    counts, sums = (
        np.einsum("cp,pt,cpb->ctb", summands, one_hot, bin_masks)
        for summands in (np.ones_like(one_hot.T), probabilities.T)
    )
    true_probabilities = (probabilities * one_hot).sum(axis=1)
    errors = np.array(
        [
            np.square(probabilities - one_hot).sum(axis=1) / 2,
            -np.log(np.maximum(true_probabilities, _MIN_PROBABILITY)),
        ]
    )
    return {
        "reliability": np.stack([counts, np.round(sums / _PROBABILITY_STEP) * _PROBABILITY_STEP], axis=1),
        "errors": np.round(np.stack([errors, errors**2], axis=1) @ one_hot / _ERROR_STEP) * _ERROR_STEP,
    }


def sample_calibration_metrics(
    reliability: Floats, errors: Floats, class_indices: list[int], noise: CalibrationNoise
) -> BootstrapSamples:
    """Return the point estimate and random samples of the Brier score, loss and calibration error.

    All are class-balanced, and the result is empty if under two classes have subjects. `reliability` and
    `errors` are totals over sites of `sum_calibration_statistics`. The calibration error is averaged over the
    classes in `class_indices` that have subjects.
    """
    class_counts = reliability[0, 0].sum(axis=1)
    if (is_present := class_counts > 0).sum() < 2:
        return {}
    rng = np.random.default_rng(0)
    samples = _sample_mean_errors(errors[..., is_present], class_counts[is_present], noise, rng)
    residuals = [
        _sample_bin_residuals(
            reliability[index][:, is_present], np.flatnonzero(is_present) == index, noise, rng
        )
        for index in class_indices
        if is_present[index]
    ]
    return samples | (
        {"calibration_error": sample_calibration_error(np.stack(residuals, axis=1))} if residuals else {}
    )


def _sample_mean_errors(
    errors: Floats, counts: Floats, noise: CalibrationNoise, rng: np.random.Generator
) -> BootstrapSamples:
    """Return the balanced Brier score and loss, from `errors` (2, 2, n_classes) of `counts` subjects."""
    means, mean_squares = np.moveaxis(errors / counts, 1, 0)
    variances = np.maximum(mean_squares - means**2, 0) / np.maximum(counts - 1, 1)
    variances += (np.array([[noise.brier], [noise.loss]]) / counts) ** 2
    sums = counts * rng.normal(means, np.sqrt(variances), (1 + SAMPLE_COUNT, *means.shape))
    pseudo_counts = rng.gamma(_PSEUDO_COUNT, size=(2, *sums.shape))
    samples = (sums + pseudo_counts[0] * _CONFIDENT_ERRORS) / (counts + pseudo_counts.sum(axis=0))
    samples[0] = means
    return dict(zip(("brier", "loss"), np.maximum(samples.mean(axis=2).T, 0), strict=True))


def _sample_bin_residuals(
    reliability: Floats, is_class: Array, noise: CalibrationNoise, rng: np.random.Generator
) -> Floats:
    """Return each bin's observed minus predicted fraction of one class, as (1 + n_samples, n_bins).

    `reliability` is (count or probability sum, true class, bin), and `is_class` marks the class's row.
    """
    counts, sums = reliability
    probabilities = np.divide(sums, counts, out=np.ones_like(sums) * BIN_CENTRES, where=counts > 0)
    residuals, shape = is_class[:, None] - probabilities, (1 + SAMPLE_COUNT, *counts.shape)
    weights = rng.gamma(counts + 1 / CALIBRATION_BIN_COUNT, size=shape)
    sum_noise = rng.normal(0, np.hypot(noise.bin_count * residuals, noise.bin_offset), shape)
    weights[0], sum_noise[0] = counts, 0
    terms = _balance_counts(weights) * residuals + sum_noise / counts.sum(axis=1, keepdims=True) / len(counts)
    return np.asarray(terms.sum(axis=1))


def compute_calibration_curve(reliability: Floats, class_index: int) -> CalibrationCurve:
    """Return the calibration curve of `class_index` from the summed `reliability`, without empty bins."""
    counts, sums = reliability[class_index]
    weights, is_nonempty = _balance_counts(counts), counts.any(axis=0)
    totals = weights.sum(axis=0)[is_nonempty]
    predicted = (weights * sums / np.maximum(counts, 1e-12)).sum(axis=0)
    return CalibrationCurve(
        predicted=np.clip(predicted[is_nonempty] / totals, 0, 1).round(4).tolist(),
        observed=(weights[class_index, is_nonempty] / totals).round(4).tolist(),
        subjects=counts.sum(axis=0)[is_nonempty].round(2).tolist(),
    )


def _balance_counts(counts: Floats) -> Floats:
    """Convert `counts` (..., true class, bin) to weights that sum to 1, with equal totals for each class."""
    fractions = counts / np.maximum(counts.sum(axis=-1, keepdims=True), 1e-300)
    weights: Floats = fractions / fractions.sum(axis=(-2, -1), keepdims=True)
    return weights
