"""A regression's statistics as a site releases them with noise, and their reconstruction from the noisy
total.

Each subject's terms are clamped and scaled to the range from 0 to 1. An error counts up to half of the
questionnaire's range, and a deviation from the site's mean up to a third of it.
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
from fedmdd_common.statistics.intervals import compute_normal_samples, summarise_samples
from fedmdd_common.statistics.records import Metrics
from fedmdd_common.statistics.regression import (
    ERROR_STD,
    RegressionStatistics,
    classify_severity,
    decode_scores,
    get_score_unit,
    sum_centred_products,
)
from fedmdd_common.statistics.summable import NoiseLevels, Purpose

# As fractions of the questionnaire's range.
_MAX_ERROR, _MAX_DEVIATION, _MAX_MODEL_DIFFERENCE = 1 / 2, 1 / 3, 1 / 4


@dataclass(frozen=True)
class NoisyRegressionStatistics(RegressionStatistics):
    """Statistics that are consistent with a noisy total. Their intervals include the noise."""

    noise: NoiseLevels = field(default_factory=dict)
    error_unit: float = 1  # the questionnaire points of a released error of 1

    @staticmethod
    def get_shapes(study: Study, purpose: Purpose) -> dict[str, tuple[int, ...]]:
        """Return the shape of each array that sites sum for `purpose`, by field name."""
        shapes: dict[str, tuple[int, ...]] = {"people": (len(study.classes),), "losses": ()}
        if purpose not in ("round", "calibration"):
            shapes["errors"] = (5,)
        return shapes | ({"products": (2, 4), "degrees": ()} if purpose in ("test", "evaluation") else {})

    @staticmethod
    def get_calibrations(study: Study, purpose: Purpose, subject_count: float) -> dict[str, Calibration]:
        """Return the sensitivity and noise of each field, for about `subject_count` subjects."""
        # Who is in a subgroup is not public, so a subject's whole term counts, and not half of its range.
        term_bound = 1 if purpose == "subgroup" else 1 / 2
        return {
            "people": calibrate_metric(1, 16, subject_count) if purpose == "subgroup" else EXACT,
            "losses": calibrate_metric(term_bound * MAX_LOSS, 3 if purpose == "round" else 6, subject_count),
            "errors": calibrate_metric(term_bound * math.sqrt(5), 80 * term_bound**2, subject_count),
            "products": calibrate_metric(math.sqrt(2), 160, subject_count),
            "degrees": EXACT,
            "differences": calibrate_metric(1, 16, subject_count),
        }

    @classmethod
    def sum_outputs(
        cls, outputs: Floats, truth: Array, study: Study, sites: Array, purpose: Purpose
    ) -> dict[str, Floats]:
        """Return a site's sums for `outputs` (n_subjects, 1). `truth` is from `Task.get_ground_truth`."""
        labels, scores, site_means = truth.T
        estimates, score_range = decode_scores(np.nan_to_num(outputs), study), study.target_scale.span
        losses = np.square((estimates - scores) / get_score_unit(study) / ERROR_STD) / 2
        errors = np.minimum(np.abs([estimates - scores, site_means - scores]) / (_MAX_ERROR * score_range), 1)
        max_deviation = _MAX_DEVIATION * score_range
        pairs = (
            np.clip([estimates - site_means, scores - site_means], -max_deviation, max_deviation)
            / max_deviation
            / 2,
            classify_severity(np.array([estimates, scores]), study) / (len(study.classes) - 1),
        )
        products = np.array([sum_centred_products(x, y, sites) for x, y in pairs])
        sums = {
            "people": np.bincount(labels.astype(int), minlength=len(study.classes)).astype(float),
            "losses": np.array(np.minimum(losses, MAX_LOSS).sum()),
            "errors": np.array([*errors, *errors**2, (errors[1] - errors[0]) ** 2]).sum(axis=1),
            "products": np.c_[products[:, :3], [np.square(x - y).sum() for x, y in pairs]],
            "degrees": np.array(products[0, 4]),
        }
        return {name: sums[name] for name in cls.get_shapes(study, purpose)}

    @classmethod
    def from_total(cls, total: Mapping[str, Floats], study: Study, noise: NoiseLevels | None = None) -> Self:
        """Return possible statistics near the noisy `total`. Without products, it has no correlation or
        kappa.
        """
        error_unit, products = _MAX_ERROR * study.target_scale.span, np.zeros((2, 5))
        model_sum, baseline_sum, *squares = np.maximum(total.get("errors", np.zeros(5)), 0)
        errors = np.c_[[model_sum, baseline_sum, baseline_sum - model_sum], squares] * [
            error_unit,
            error_unit**2,
        ]
        if "products" in total:
            # A sum of squares below its noise would give an arbitrary correlation.
            x_squares, y_squares = np.maximum(total["products"][:, :2].T, (noise or {}).get("products", 0))
            cross_products, squared_differences = total["products"][:, 2:].T
            mean_terms = np.maximum(squared_differences - x_squares - y_squares + 2 * cross_products, 0)
            products = np.c_[x_squares, y_squares, cross_products, mean_terms, np.full(2, total["degrees"])]
        people = np.maximum(total["people"], 0).round()
        return cls(people, np.maximum(total["losses"], 0), errors, products, noise or {}, error_unit)

    def compute_log_evidence(self) -> float:
        """Return the log likelihood of the subjects' scores, tempered by the noise in the losses."""
        return super().compute_log_evidence() / (1 + self.noise.get("losses", 0) ** 2 / 4)

    @staticmethod
    def get_difference_shape(study: Study) -> tuple[int, ...]:
        """Return (), the shape of the result of `sum_differences`."""
        return ()

    @staticmethod
    def sum_differences(first: Floats, second: Floats, truth: Array, study: Study, sites: Array) -> Floats:
        """Return the sum over subjects of the scaled, squared difference between two models'
        absolute errors.
        """
        first_errors, second_errors = (
            np.abs(decode_scores(np.nan_to_num(outputs), study) - truth[:, 1]).mean(axis=0)
            for outputs in (first, second)
        )
        differences = (first_errors - second_errors) / (_MAX_MODEL_DIFFERENCE * study.target_scale.span)
        return np.array(np.minimum(differences**2, 1).sum())

    def compare_with(self, other: Self, total: Floats, study: Study) -> Metrics:
        """Return the mean absolute error minus that of `other`, with an interval that includes the noise."""
        assert self.errors is not None and other.errors is not None
        if (subject_count := self.people.sum()) < 2:
            return summarise_samples({})
        squares = (max(float(total), 0) + 1) * (_MAX_MODEL_DIFFERENCE * study.target_scale.span) ** 2
        difference = self.errors[0, 0] - other.errors[0, 0]
        samples = compute_normal_samples(difference, squares + 2 * self._get_error_noise()[0] ** 2)
        return summarise_samples({"mean_absolute_error": samples / subject_count})

    def _get_error_noise(self) -> Floats:
        noise_stds: Floats = self.noise.get("errors", 0) * self.error_unit * np.sqrt([1, 1, 2])
        return noise_stds

    def _get_product_noise(self) -> Floats:
        return np.full(2, self.noise.get("products", 0))
