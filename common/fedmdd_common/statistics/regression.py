"""Summable statistics of a regression on questionnaire scores, and the metrics of their total.

A subject's ground truth is a row: their class, their score, and the mean score at their site. The baseline
predicts that mean. Correlation and kappa are site-stratified, so recognising the site cannot raise them.

The kappa is Cohen's, with quadratic weights over the severity classes. Intervals are normal
approximations, after Fisher's transformation for correlation and kappa.
"""

import math
from dataclasses import dataclass

import numpy as np

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.config.study import Study
from fedmdd_common.statistics.intervals import BootstrapSamples, compute_normal_samples, summarise_samples
from fedmdd_common.statistics.records import HeldOutMetrics, Metrics, ValidationMetrics
from fedmdd_common.statistics.summable import Purpose, SummableStatistics

# The assumed std of a model's errors, in its output unit: tenths of the questionnaire's range.
ERROR_STD = 2.0


def get_score_unit(study: Study) -> float:
    """Return the questionnaire points per unit of model output: a tenth of the range of `study.target`."""
    return study.target_scale.span / 10


def decode_scores(outputs: Floats, study: Study) -> Floats:
    """Convert `outputs` (..., 1) to questionnaire points (...), clipped to the questionnaire's range."""
    scale = study.target_scale
    points: Floats = np.clip(outputs[..., 0] * get_score_unit(study), scale.low, scale.high)
    return points


def classify_severity(scores: Floats | float, study: Study) -> Array:
    """Return the index of the severity class of each of `scores`, which are in questionnaire points."""
    scale = study.target_scale
    return np.searchsorted(
        [*scale.bands.values()][1:], np.round(scores) if scale.resolution else scores, "right"
    )


@dataclass(frozen=True)
class RegressionStatistics(SummableStatistics):
    """The summable errors of estimated questionnaire scores."""

    people: Floats  # (n_classes,): the subject counts
    losses: Floats  # (): the negative log likelihood
    errors: Floats | None = None  # (model, baseline or their difference; sum or sum of squares)
    # (scores or severity classes, 5): the results of `sum_centred_products`
    products: Floats | None = None
    signed_fields = ("errors", "products")

    @staticmethod
    def get_shapes(study: Study, purpose: Purpose) -> dict[str, tuple[int, ...]]:
        """Return the shape of each array that sites sum for `purpose`, by field name.

        The purposes "round" and "calibration" omit `errors` and `products`.
        """
        is_validation = purpose in ("round", "calibration")
        test_shapes: dict[str, tuple[int, ...]] = (
            {} if is_validation else {"errors": (3, 2), "products": (2, 5)}
        )
        return {"people": (len(study.classes),), "losses": ()} | test_shapes

    @classmethod
    def from_outputs(
        cls,
        outputs: Floats,
        truth: Array,
        study: Study,
        sites: Array | None = None,
        purpose: Purpose = "test",
    ) -> "RegressionStatistics":
        """Build the summable error statistics of `outputs` (n_subjects, 1), the predicted scores.

        `truth` (n_subjects, 3) has each subject's class index, score and site's mean score. `sites`
        (n_subjects,) has each subject's site, or is None if they share one. `purpose` determines the arrays,
        as in `get_shapes`.
        """
        labels, scores, site_means = truth.T
        estimates, sites = decode_scores(outputs, study), np.zeros(len(truth)) if sites is None else sites
        class_counts = np.bincount(labels.astype(int), minlength=len(study.classes)).astype(float)
        losses = np.array(np.square((estimates - scores) / get_score_unit(study) / ERROR_STD).sum() / 2)
        if "errors" not in cls.get_shapes(study, purpose):
            return cls(class_counts, losses)
        model_errors, baseline_errors = np.abs(estimates - scores), np.abs(site_means - scores)
        pairs: list[tuple[Array, Array]] = [
            (estimates, scores),
            (classify_severity(estimates, study), classify_severity(scores, study)),
        ]
        return cls(
            class_counts,
            losses,
            np.array(
                [
                    _sum_moments(errors)
                    for errors in (model_errors, baseline_errors, baseline_errors - model_errors)
                ]
            ),
            np.array([sum_centred_products(*pair, sites) for pair in pairs]),
        )

    @property
    def class_counts(self) -> Floats:
        """The number of subjects in each of the study's classes, as (n_classes,)."""
        return self.people

    def compute_log_evidence(self) -> float:
        """Return the Gaussian log likelihood of the subjects' questionnaire scores, up to a constant."""
        return -float(self.losses)

    def compute_validation_metrics(self) -> ValidationMetrics:
        """Return the subject count and the mean loss, which is None without subjects.

        Balanced accuracy and AUC are always None.
        """
        subject_count = self.people.sum()
        loss = float(self.losses / subject_count) if subject_count else None
        return ValidationMetrics(subjects=round(subject_count), loss=loss, balanced_accuracy=None, auc=None)

    def compute_metrics(self, study: Study) -> HeldOutMetrics:
        """Return the regression metrics with 95% intervals, omitting any that cannot be computed.

        They are the mean absolute errors of the model and of predicting each site's mean, the reduction from
        one to the other, and the site-stratified correlation and weighted kappa. `errors` and `products` must
        be set.
        """
        assert self.errors is not None and self.products is not None
        subject_count, samples = self.people.sum(), BootstrapSamples()
        if subject_count > 1:
            model_error, baseline_error, error_reduction = (
                _compute_mean_samples(moments, subject_count, noise_std)
                for moments, noise_std in zip(self.errors, self._get_error_noise(), strict=True)
            )
            samples = {"mean_absolute_error": model_error.clip(0), "baseline_error": baseline_error.clip(0)}
            samples["error_reduction"] = error_reduction
        (score_products, class_products), (score_noise, class_noise) = (
            self.products,
            self._get_product_noise(),
        )
        samples["correlation"] = _compute_correlation_samples(score_products, score_noise)
        # Quadratic kappa is the correlation of the severity classes, times a factor for the differences in
        # their means and variances (Lin, 1989).
        if (chance_disagreement := class_products[0] + class_products[1] + class_products[3]) > 0:
            samples["weighted_kappa"] = (
                _compute_correlation_samples(class_products, class_noise)
                * 2
                * math.sqrt(class_products[:2].prod())
                / chance_disagreement
            )
        return HeldOutMetrics(
            **dict(summarise_samples(samples)), subjects=round(subject_count), confusion=[], roc=[]
        )

    def _get_error_noise(self) -> Floats:
        """Return the standard deviation (3,) of the privacy noise in each sum of `errors`, which is
        0 here.
        """
        return np.zeros(3)

    def _get_product_noise(self) -> Floats:
        """Return the standard deviation (2,) of the privacy noise in each row of `products`, which
        is 0 here.
        """
        return np.zeros(2)

    @staticmethod
    def get_difference_shape(study: Study) -> tuple[int, ...]:
        """Return (3,), the shape of the result of `sum_differences`."""
        return (3,)

    @staticmethod
    def sum_differences(first: Floats, second: Floats, truth: Array, study: Study, sites: Array) -> Floats:
        """Return the count, sum and sum of squares of two models' differences in absolute error.

        `first` and `second` are outputs (n_repeats, n_subjects, 1), and column 1 of `truth` has the scores. A
        subject's difference is first minus second, in questionnaire points, averaged over the repeats.
        """
        first_errors, second_errors = (
            np.abs(decode_scores(outputs, study) - truth[:, 1]).mean(axis=0) for outputs in (first, second)
        )
        return np.array([len(truth), *_sum_moments(first_errors - second_errors)])

    @staticmethod
    def compute_difference(total: Floats) -> Metrics:
        """Return the first model's mean absolute error minus the second's, with its 95% interval.

        `total` is the sum over sites of `sum_differences`. With under two subjects, the metric is None.
        """
        return summarise_samples(
            {"mean_absolute_error": _compute_mean_samples(total[1:], total[0])} if total[0] > 1 else {}
        )


def _sum_moments(values: Floats) -> list[float]:
    """Return the sum and the sum of squares of `values`."""
    return [float(values.sum()), float(values @ values)]


def _compute_mean_samples(moments: Floats, subject_count: float, noise_std: float = 0) -> Floats:
    """Return a mean over subjects, followed by normal quantiles of its sampling distribution.

    `moments` has the sum and the sum of squares of `subject_count` values, and the sum has privacy noise
    of `noise_std`. The result is (1 + n_samples,).
    """
    mean, mean_square = moments / subject_count
    # This is the variance of Student's t. With few subjects, the plain standard error would be far too small.
    variance = max(mean_square - mean**2, 0) / max(subject_count - 3, 0.25)
    return compute_normal_samples(mean, variance + (noise_std / subject_count) ** 2)


def sum_centred_products(estimates: Floats, targets: Floats, sites: Array) -> Floats:
    """Return five sums over `sites`, with `estimates` and `targets` centred within each site.

    They are the estimates' sum of squares, the targets', the sum of their products, the squared difference
    of their means times the subject count, and the degrees of freedom.
    """
    sums = np.zeros(5)
    for site in np.unique(sites):
        x, y = estimates[sites == site], targets[sites == site]
        dx, dy = x - x.mean(), y - y.mean()
        sums += [dx @ dx, dy @ dy, dx @ dy, len(x) * (x.mean() - y.mean()) ** 2, len(x) - 1]
    return sums


def _compute_correlation_samples(products: Floats, noise_std: float) -> Floats:
    """Return the within-site Pearson correlation, then quantiles of its sampling distribution.

    `products` is the result of `sum_centred_products`, with privacy noise of `noise_std`. The quantiles use
    Fisher's transformation.
    Constant estimates have a correlation of 0. Constant targets, or under 3 degrees of freedom, give a single
    NaN.
    """
    norm_product, degrees_of_freedom = math.sqrt(products[:2].prod()), products[4]
    if degrees_of_freedom < 3 or products[1] <= 0:
        return np.array([np.nan])
    correlation = np.clip(products[2] / norm_product, -0.999999, 0.999999) if norm_product else 0
    noise_variance = 2 * (noise_std / norm_product) ** 2 if norm_product else 0
    return np.tanh(
        compute_normal_samples(math.atanh(correlation), 1 / (degrees_of_freedom - 2) + noise_variance)
    )
