"""A classifier's statistics as a site releases them with noise, and their reconstruction from the noisy
total.

Noise is added to every value, so a site sends few values, and clamps each subject's terms. Given the class
counts, a field's sensitivity is half of what replacing one subject's outputs can change. Where the counts are
noised too, it is all that adding one subject can change. Tests check both bounds.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.config.study import Study
from fedmdd_common.privacy.calibration import EXACT, Calibration, calibrate_metric
from fedmdd_common.privacy.gradients import MAX_LOSS
from fedmdd_common.statistics.calibration import BIN_CENTRES, CalibrationNoise
from fedmdd_common.statistics.classification import (
    ClassificationStatistics,
    compute_losses,
    count_log_odds,
    count_predictions,
)
from fedmdd_common.statistics.intervals import BootstrapSamples, compute_normal_samples, summarise_samples
from fedmdd_common.statistics.metrics import (
    CALIBRATION_BIN_COUNT,
    assign_calibration_bins,
    get_reported_classes,
)
from fedmdd_common.statistics.predictions import compute_softmax
from fedmdd_common.statistics.records import Metrics
from fedmdd_common.statistics.site_stratified import StratifiedComparisons, get_compared_classes
from fedmdd_common.statistics.summable import NoiseLevels, Purpose

_TEMPERATURES = np.array([0.5, 1, 2])
_MAX_BIN_COUNT = 8
_MAX_TEST_LOSS = 3.0
_MAX_SUBJECT_WEIGHT = 0.5  # in a site's comparisons: the Mantel-Haenszel weight if its classes are balanced

_ERROR_SCALES = np.array([[1, 1], [_MAX_TEST_LOSS, _MAX_TEST_LOSS**2]])[..., None]
_Z_95 = 1.96
_Fields = dict[str, tuple[tuple[int, ...], Calibration]]  # the shape and the calibration, by field name


@dataclass(frozen=True)
class NoisyClassificationStatistics(ClassificationStatistics):
    """Statistics that are consistent with a noisy total. Their intervals include the noise."""

    noise: NoiseLevels = field(default_factory=dict)
    unclamped_histogram: Floats | None = None  # like `histogram`, but its cells may be negative
    count_std: float = 0  # of the noise in each class count

    @staticmethod
    def get_shapes(study: Study, purpose: Purpose) -> dict[str, tuple[int, ...]]:
        """Return the shape of each array that sites sum for `purpose`, by field name."""
        return {name: shape for name, (shape, _) in _get_fields(study, purpose, 0).items()}

    @staticmethod
    def get_calibrations(study: Study, purpose: Purpose, subject_count: float) -> dict[str, Calibration]:
        """Return the sensitivity and noise of each field, for about `subject_count` subjects."""
        calibrations = {
            name: noise for name, (_, noise) in _get_fields(study, purpose, subject_count).items()
        }
        return calibrations | {"differences": calibrate_metric(1, 8, subject_count)}

    @classmethod
    def sum_outputs(
        cls, outputs: Floats, truth: Array, study: Study, sites: Array, purpose: Purpose
    ) -> dict[str, Floats]:
        """Return a site's sums for the logits `outputs` (n_subjects, n_classes) and the labels `truth`."""
        logits, shapes = _clamp_logits(outputs), cls.get_shapes(study, purpose)
        temperatures = _TEMPERATURES if purpose == "calibration" else np.ones(1)
        histogram = count_log_odds(logits, truth, min(study.privacy.score_bins, _MAX_BIN_COUNT))
        sums: dict[str, Floats] = {
            "counts": np.bincount(truth, minlength=logits.shape[1]).astype(float),
            "losses": compute_losses(logits, truth, temperatures, _get_max_loss(purpose)).sum(axis=0),
            "confusion": count_predictions(logits, truth),
            "histogram": histogram[get_compared_classes(logits.shape[1])],
        }
        if "within" in shapes:
            sums |= _sum_comparisons(
                compute_softmax(logits), truth, sites, has_exact_counts="weights" in shapes
            )
        if "errors" in shapes:
            sums |= _sum_calibration_terms(logits, truth, get_reported_classes(study.classes))
        return {name: sums[name] for name in shapes}

    @classmethod
    def from_total(cls, total: Mapping[str, Floats], study: Study, noise: NoiseLevels | None = None) -> Self:
        """Return the statistics nearest to the noisy `total` that are possible with its class counts."""
        class_count = len(study.classes)
        counts = np.maximum(
            total["counts"] if "counts" in total else total["confusion"].sum(axis=1), 0
        ).round()
        uniform_confusion = np.outer(counts, np.full(class_count, 1 / class_count))
        sides = np.stack([counts.sum() - counts, counts], axis=1)[get_compared_classes(class_count)]
        cells = total.get("histogram", sides[..., None])
        cells = cells + (sides[..., None] - cells.sum(axis=2, keepdims=True)) / cells.shape[2]
        fields = {
            "confusion": _project_to_counts(total.get("confusion", uniform_confusion), counts),
            "histogram": _mirror_single_histogram(_project_to_counts(cells, sides)),
            "unclamped_histogram": _mirror_single_histogram(cells),
            "losses": np.outer(counts / max(counts.sum(), 1), np.maximum(total.get("losses", [0]), 0)),
        }
        if "within" in total:
            fields |= _reconstruct_comparisons(total, counts)
        if "errors" in total:
            fields |= _reconstruct_calibration_terms(total, counts, get_reported_classes(study.classes))
        noise = noise or {}
        count_std = noise.get("counts", noise.get("confusion", 0) * math.sqrt(class_count))
        return cls(**fields, noise=noise, count_std=count_std)

    @staticmethod
    def get_difference_shape(study: Study) -> tuple[int, ...]:
        """Return (), the shape of the result of `sum_differences`."""
        return ()

    @staticmethod
    def sum_differences(first: Floats, second: Floats, labels: Array, study: Study, sites: Array) -> Floats:
        """Return the sum over subjects of the squared difference in how often two models predict correctly.

        `first` and `second` are logits (n_repeats, n_subjects, n_classes).
        """
        first_rates, second_rates = (
            (logits.argmax(axis=2) == labels).mean(axis=0) for logits in (first, second)
        )
        return np.array(np.square(first_rates - second_rates).sum())

    def compare_with(self, other: Self, total: Floats, study: Study) -> Metrics:
        """Return the balanced accuracy and AUC minus those of `other`, with intervals that include the noise.

        `total` gives the correlation of the two models' accuracies. It stands in for that of their AUCs,
        which is usually higher, so that interval is conservative. Pooled metrics are treated as uncorrelated.
        """
        pair = [statistics.compute_metrics(study) for statistics in (self, other)]
        subject_count, samples = max(self.class_counts.sum(), 1), BootstrapSamples()
        accuracies = np.array([metrics.balanced_accuracy or 0.5 for metrics in pair])
        independent_total = subject_count * (accuracies @ (1 - accuracies))
        variance_ratio = min((max(float(total), 0) + 1) / (independent_total + 1), 1)
        for name, noise_std in (self._get_stratified_noise() or {"balanced_accuracy": 1, "auc": 1}).items():
            if (first := pair[0].get_estimate(name)) and (second := pair[1].get_estimate(name)):
                variance = sum(((high - low) / 2 / _Z_95) ** 2 for _, (low, high) in (first, second))
                noise_variance = min(2 * noise_std**2, variance) if self.within is None else 2 * noise_std**2
                variance = variance_ratio * max(variance - noise_variance, 0) + noise_variance
                samples[name] = compute_normal_samples(first[0] - second[0], variance)
        return summarise_samples(samples)

    @property
    def _temperatures(self) -> Floats:
        return _TEMPERATURES if self.losses.shape[1] > 1 else np.ones(1)

    def _compute_log_posterior(self) -> Floats:
        """Return each temperature's log posterior, with the likelihood tempered by the noise in the
        losses.
        """
        log_likelihood = -self.losses.sum(axis=0) / (1 + self._get_noise_std("losses") ** 2 / 4)
        log_posterior: Floats = self._compute_log_prior() + log_likelihood
        return log_posterior

    def _get_noise_std(self, field_name: str) -> float:
        return self.noise.get(field_name, 0)

    def _get_unclamped_histogram(self) -> tuple[Floats, float]:
        assert self.unclamped_histogram is not None
        return self.unclamped_histogram, self.count_std

    def _get_calibration_noise(self) -> CalibrationNoise:
        error_std = self._get_noise_std("errors")
        return CalibrationNoise(
            self._get_noise_std("bins"),
            self._get_noise_std("bin_offsets"),
            error_std,
            error_std * _MAX_TEST_LOSS,
        )

    def _get_stratified_noise(self) -> dict[str, float]:
        """Return the noise's standard deviation in each site-stratified metric, or {} if there are none."""
        if self.within is None or not (weights := self.within[:, 0, 0, 0]).any():
            return {}
        rate_stds = self._get_noise_std("within") / weights[weights > 0]
        auc_std = float(np.linalg.norm(rate_stds)) / len(rate_stds)
        return {
            "balanced_accuracy": auc_std * math.sqrt(2) * (1 - 1 / max(len(rate_stds), 2)),
            "auc": auc_std,
        }

    def _bootstrap_stratified_metrics(self, **options: int) -> BootstrapSamples:
        samples, rng = super()._bootstrap_stratified_metrics(**options), np.random.default_rng(2)
        for name, noise_std in self._get_stratified_noise().items():
            samples[name][1:] = np.clip(rng.normal(samples[name][1:], noise_std), 0, 1)
        return samples


def _get_fields(study: Study, purpose: Purpose, subject_count: float) -> _Fields:
    """Return the shape and the calibration of each array that sites sum for `purpose`, by field name."""

    def calibrate(sensitivity: float, precision: float) -> Calibration:
        return calibrate_metric(sensitivity, precision, subject_count)

    class_count, row_count = len(study.classes), len(get_compared_classes(len(study.classes)))
    bin_count = min(study.privacy.score_bins, _MAX_BIN_COUNT)
    precision = 2 if purpose == "round" else 8
    confusion: _Fields = {"confusion": ((class_count, class_count), calibrate(1, precision))}
    histogram: _Fields = {"histogram": ((row_count, 2, bin_count), calibrate(1, precision).repeat(row_count))}
    if study.has_epsilon:
        return confusion | histogram
    if purpose == "subgroup":  # who is in a subgroup is not public, so its counts are noised too
        fields: _Fields = {"counts": ((class_count,), calibrate(1, 16)), **confusion}
        if study.should_evaluate_within_sites and class_count == 2:
            return fields | {"within": ((1, 4), calibrate(1, 64))}
        return fields | histogram

    fields = {"counts": ((class_count,), EXACT)}
    loss_calibration = calibrate(_get_max_loss(purpose) / 2, 3)
    if purpose == "calibration":
        return fields | {"losses": ((len(_TEMPERATURES),), loss_calibration.repeat(len(_TEMPERATURES)))}
    fields |= {"losses": ((1,), loss_calibration)}
    if is_stratified := study.should_evaluate_within_sites:
        within_calibration = calibrate(_MAX_SUBJECT_WEIGHT / math.sqrt(2), 3 if purpose == "round" else 12)
        fields |= {
            "within": ((row_count, 3), within_calibration.repeat(row_count)),
            "weights": ((row_count, 4), EXACT),
            "compared": ((), EXACT),
        }
    if purpose != "round" or not is_stratified:
        fields |= confusion
    if purpose in ("test", "evaluation") or not is_stratified:
        fields |= histogram
    if purpose == "evaluation":
        bins_shape = (row_count, class_count, CALIBRATION_BIN_COUNT)
        fields |= {
            "bins": (bins_shape, calibrate(1, 8).repeat(row_count)),
            "bin_offsets": (bins_shape, calibrate(0.5 / CALIBRATION_BIN_COUNT, 4).repeat(row_count)),
            "errors": ((2, 2, class_count), calibrate(1, 32)),
        }
    return fields


def _get_max_loss(purpose: Purpose) -> float:
    return MAX_LOSS if purpose == "round" else _MAX_TEST_LOSS


def _clamp_logits(logits: Floats) -> Floats:
    return np.clip(np.nan_to_num(logits), -1e3, 1e3)


def _mirror_single_histogram(histograms: Floats) -> Floats:
    """Return a histogram for each class. With two classes, `histograms` has only that of the second."""
    return np.concatenate([histograms[:, ::-1, ::-1], histograms]) if len(histograms) == 1 else histograms


def _sum_comparisons(
    probabilities: Floats, labels: Array, sites: Array, *, has_exact_counts: bool
) -> dict[str, Floats]:
    """Return the site-stratified sums, with a row for each compared class.

    "within" has the weighted numbers of false positives, true positives and correctly ranked pairs. "weights"
    has the total weight, the squared weights of the negatives and the positives, and the squared weights of
    the pairs. Without `has_exact_counts`, the total weight is the last column of "within".
    """
    row_count = len(get_compared_classes(probabilities.shape[1]))
    within, weight_sums, compared_count = np.zeros((row_count, 3)), np.zeros((row_count, 4)), 0
    for site in np.unique(sites):
        mask = sites == site
        comparisons = StratifiedComparisons.from_probabilities(labels[mask], probabilities[mask], sites[mask])
        largest_weights = comparisons.weights.max(axis=(1, 2), keepdims=True)
        weights = comparisons.weights * _MAX_SUBJECT_WEIGHT / np.maximum(largest_weights, 1e-12)
        sums = np.einsum("csp,cmp->csm", weights, comparisons.values)
        totals, squares = weights[:, 1].sum(axis=1), np.square(weights).sum(axis=2)
        within += np.c_[sums[:, :, 0], sums[:, 1, 1]]
        weight_sums += np.c_[totals, squares, squares.prod(axis=1) / np.maximum(totals**2, 1e-12)]
        compared_count += comparisons.count_subjects()
    if not has_exact_counts:
        return {"within": np.c_[within, weight_sums[:, 0]]}
    return {"within": within, "weights": weight_sums, "compared": np.array(float(compared_count))}


def _reconstruct_comparisons(total: Mapping[str, Floats], counts: Floats) -> dict[str, Floats]:
    """Return the site-stratified fields of `ClassificationStatistics` from the total of `_sum_comparisons`.

    The variance of the placement values is that of Hanley and McNeil (1982), which follows from the AUC.
    """
    if "weights" in total:
        weights, squares, pair_squares = (
            total["weights"][:, 0],
            total["weights"][:, 1:3],
            total["weights"][:, 3],
        )
    else:  # a subgroup, whose weights are taken to be equal, in comparisons of about three with three
        weights = np.where(total["within"][:, 3] > 1, total["within"][:, 3], 0)
        squares = weights[:, None] * _MAX_SUBJECT_WEIGHT * np.ones(2)
        pair_squares = squares[:, 0] / 3
    *rates, auc = np.clip(total["within"][:, :3].T / np.maximum(weights, 1e-12), 0, 1)
    side_variance = (auc / (2 - auc) + 2 * auc**2 / (1 + auc)) / 2 - auc**2
    pair_variance = (
        (auc * (1 - auc) - 2 * side_variance) * pair_squares / np.maximum(squares.sum(axis=1), 1e-12)
    )
    ones = np.ones_like(auc)
    moments = np.array(
        [[[ones, rate, rate], [ones, auc, auc**2 + side_variance + pair_variance]] for rate in rates]
    )
    return {
        "within": np.moveaxis(moments * weights, 3, 0),
        "within_squares": squares,
        "compared": np.array(total.get("compared", counts.sum())),
    }


def _sum_calibration_terms(logits: Floats, labels: Array, class_indices: list[int]) -> dict[str, Floats]:
    """Return the sums behind the calibration curves of `class_indices`, the Brier score and the loss."""
    probabilities, one_hot = compute_softmax(logits), np.eye(logits.shape[1])[labels]
    bin_masks = np.array([assign_calibration_bins(probabilities[:, index]) for index in class_indices], float)
    offsets = bin_masks * (probabilities.T[class_indices, :, None] - BIN_CENTRES)
    errors = np.array(
        [
            np.square(probabilities - one_hot).sum(axis=1) / 2,
            compute_losses(logits, labels, np.ones(1), _MAX_TEST_LOSS)[:, 0],
        ]
    )
    return {
        "bins": np.einsum("pt,cpb->ctb", one_hot, bin_masks),
        "bin_offsets": np.einsum("pt,cpb->ctb", one_hot, offsets),
        "errors": np.stack([errors, errors**2], axis=1) @ one_hot / _ERROR_SCALES,
    }


def _reconstruct_calibration_terms(
    total: Mapping[str, Floats], counts: Floats, class_indices: list[int]
) -> dict[str, Floats]:
    """Return the arrays of `sum_calibration_statistics` from the total of `_sum_calibration_terms`."""
    bins = _project_to_counts(total["bins"], counts)
    max_offsets = bins * 0.5 / CALIBRATION_BIN_COUNT
    terms = np.stack([bins, bins * BIN_CENTRES + np.clip(total["bin_offsets"], -max_offsets, max_offsets)], 1)
    reliability = np.repeat(terms[:1], len(counts), axis=0)  # an unreported class supplies only the counts
    reliability[class_indices] = terms
    errors = np.clip(total["errors"], 0, counts) * _ERROR_SCALES
    errors[:, 1] = np.maximum(errors[:, 1], errors[:, 0] ** 2 / np.maximum(counts, 1))
    return {"reliability": reliability, "errors": errors}


def _project_to_counts(cells: Floats, counts: Floats) -> Floats:
    """Return the non-negative array nearest to `cells` (..., n_cells) whose rows add up to `counts` (...)."""
    descending = -np.sort(-cells, axis=-1)
    shifts = (descending.cumsum(axis=-1) - counts[..., None]) / np.arange(1, cells.shape[-1] + 1)
    projected: Floats = np.maximum(cells - shifts.max(axis=-1, keepdims=True), 0)
    return projected
