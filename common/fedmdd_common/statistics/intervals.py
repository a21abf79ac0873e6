"""95% intervals over subjects, by the Bayesian bootstrap (Rubin, 1981).

A bootstrap sample gives each subject one weight for all repeats, so repeats do not inflate the sample size.
Each class also gets a pseudo-count of 1, spread evenly over the classes that a model could predict. For one
class's recall that gives Jeffreys' interval. It keeps the interval of a perfect score, or of the difference
between two models that always agree, from having zero width.
"""

import math
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.statistics.metrics import compute_weighted_metrics
from fedmdd_common.statistics.predictions import Predictions, compute_softmax
from fedmdd_common.statistics.records import Interval, Metrics, StratifiedMetrics
from fedmdd_common.statistics.site_stratified import StratifiedComparisons, compute_site_only_logits
from fedmdd_common.statistics.titles import CLASSIFICATION_METRICS, METRIC_TITLES

SAMPLE_COUNT = 2000
_NORMAL_QUANTILES = np.array(
    [NormalDist().inv_cdf((index + 0.5) / SAMPLE_COUNT) for index in range(SAMPLE_COUNT)]
)
# An array (1 + n_samples,) for each metric, by name. The first element is the point estimate.
BootstrapSamples = dict[str, Floats]


def estimate_metrics(predictions: Predictions, *, positive_index: int) -> StratifiedMetrics:
    """Return each classification metric's mean over the repeats of `predictions`, with its 95% interval.

    `positive_index` is the positive one of two classes. If `predictions.sites` is set, balanced accuracy and
    AUC are site-stratified, and their pooled values and the site-only baseline are included.
    """
    weights, pseudo_counts = _sample_weights(predictions, seed=0)
    pooled = _compute_pooled_samples(predictions, weights, pseudo_counts.sum(axis=3), positive_index)
    if (sites := predictions.sites) is None:
        return StratifiedMetrics(**dict(summarise_samples(pooled, len(predictions.people))))
    site_only_predictions = replace(
        predictions,
        probabilities=np.array([_predict_from_site(labels, predictions) for labels in predictions.labels]),
    )
    compared_count = StratifiedComparisons.from_probabilities(
        predictions.labels[0], predictions.probabilities[0], sites
    ).count_subjects()
    site_only = _compute_pooled_samples(
        site_only_predictions, weights, pseudo_counts.sum(axis=3), positive_index
    )
    return summarise_stratified_samples(
        pooled,
        _compute_stratified_samples(predictions, weights, seed=0),
        len(predictions.people),
        compared_count,
        summarise_headline_samples(site_only, len(predictions.people)),
    )


def summarise_stratified_samples(
    pooled: BootstrapSamples,
    stratified: BootstrapSamples,
    subject_count: int,
    compared_count: int,
    site_only: Metrics | None,
) -> StratifiedMetrics:
    """Return metrics with 95% intervals from `pooled` and site-`stratified` bootstrap samples.

    Balanced accuracy and AUC come from `stratified`, and the other metrics from `pooled`. The result also
    holds the pooled values of those two, the number of subjects that were compared within their sites
    (`compared_count`), and the metrics of the `site_only` baseline, which predicts from the site alone.
    """
    return StratifiedMetrics(
        **dict(summarise_samples(pooled | stratified, subject_count)),
        compared=compared_count,
        pooled=summarise_headline_samples(pooled, subject_count),
        site_only=site_only,
    )


def summarise_headline_samples(samples: BootstrapSamples, subject_count: int) -> Metrics:
    """Return only the balanced accuracy and AUC of `samples`, with their 95% intervals."""
    return summarise_samples(
        {name: samples[name] for name in ("balanced_accuracy", "auc") if name in samples}, subject_count
    )


def estimate_difference(first: Predictions, second: Predictions, *, positive_index: int) -> Metrics:
    """Return the metrics of `first` minus those of `second`, on the subjects that both predict.

    The intervals are paired: in each bootstrap sample, a subject has the same weight for both models.
    """
    first, second = first.select_subjects(second.people), second.select_subjects(first.people)
    weights, pseudo_counts = _sample_weights(first, seed=0)
    first_samples = _compute_pooled_samples(first, weights, pseudo_counts.sum(axis=3), positive_index)
    second_samples = _compute_pooled_samples(second, weights, pseudo_counts.sum(axis=2), positive_index)
    first_samples |= _compute_stratified_samples(first, weights, seed=0)
    second_samples |= _compute_stratified_samples(second, weights, seed=1)
    # Its samples alternate between lower and upper bounds, and a difference needs one of each.
    second_samples["calibration_error"][1:] = np.roll(second_samples["calibration_error"][1:], 1)
    return summarise_samples(
        {name: first_samples[name] - second_samples[name] for name in first_samples}, len(first.people)
    )


def bootstrap_pooled_metrics(
    predictions: Predictions, *, positive_index: int, seed: int = 0, noise: float = 0
) -> BootstrapSamples:
    """Return bootstrap samples of the pooled classification metrics of `predictions`.

    `noise` is the std of the privacy noise in each entry's count. It is added to each sample's weights.
    """
    weights, pseudo_counts = _sample_weights(predictions, seed)
    if noise:
        weights[1:] = np.maximum(
            weights[1:] + np.random.default_rng([seed, 1]).normal(0, noise, weights[1:].shape), 0
        )
    return _compute_pooled_samples(predictions, weights, pseudo_counts.sum(axis=3), positive_index)


def compute_normal_samples(mean: float, variance: float) -> Floats:
    """Return (1 + n_samples,): `mean`, then the quantiles of the normal distribution with `variance`."""
    return np.append(mean, mean + np.sqrt(max(variance, 0)) * _NORMAL_QUANTILES)


def summarise_samples(samples: BootstrapSamples, subject_count: float | None = None) -> Metrics:
    """Return the point estimate and the 95% percentile interval of each metric in `samples`.

    A metric with a non-finite sample needs a class that has no subjects, and is omitted. Percentile intervals
    of few subjects are too narrow, so with `subject_count` they are expanded (Hesterberg, 2015).
    """
    tail = 0.025 if subject_count is None else _compute_expanded_tail(subject_count)
    values, intervals = {}, dict[str, Interval | None].fromkeys(CLASSIFICATION_METRICS)
    for name, metric_samples in samples.items():
        if np.isfinite(metric_samples).all():
            value = float(metric_samples[0])
            low, high = np.quantile(metric_samples[1:], [tail, 1 - tail]).tolist()
            values[name], intervals[name] = value, (min(low, value), max(high, value))
    other_metrics = {name: values.pop(name) for name in list(values) if name not in METRIC_TITLES}
    return Metrics(**values, other_metrics=other_metrics, intervals=intervals)


def _compute_expanded_tail(subject_count: float) -> float:
    """Return the tail probability at which a percentile interval is as wide as Student's 95% interval."""
    from scipy.special import stdtrit  # slow to import

    degrees_of_freedom = max(subject_count - 1, 4)
    return NormalDist().cdf(stdtrit(degrees_of_freedom, 0.025) * math.sqrt(1 + 1 / degrees_of_freedom))


def _compute_stratified_samples(predictions: Predictions, weights: Floats, *, seed: int) -> BootstrapSamples:
    """Return the site-stratified metrics under each row of `weights`, or none without sites."""
    if predictions.sites is None:
        return {}
    repeats = [
        StratifiedComparisons.from_probabilities(labels, probabilities, predictions.sites).bootstrap_metrics(
            weights, seed=seed
        )
        for labels, probabilities in zip(predictions.labels, predictions.probabilities, strict=True)
    ]
    return {name: np.mean([samples[name] for samples in repeats], axis=0) for name in repeats[0]}


def _predict_from_site(labels: Array, predictions: Predictions) -> Floats:
    """Return class probabilities (n_subjects, n_classes) that depend only on each subject's site.

    They are the site's class counts in `labels` relative to those of all sites, normalised to sum to 1.
    `predictions` supplies only the sites and the number of classes.
    """
    _, sites = np.unique(np.asarray(predictions.sites), return_inverse=True)
    counts = np.zeros((sites.max() + 1, predictions.probabilities.shape[2]))
    np.add.at(counts, (sites, labels), 1)
    return compute_softmax(
        np.where(counts.any(axis=0), compute_site_only_logits(counts, counts.sum(axis=0)), -np.inf)
    )[sites]


def _sample_weights(predictions: Predictions, seed: int) -> tuple[Floats, Floats]:
    """Return Bayesian bootstrap weights for the subjects of `predictions`, and random pseudo-counts.

    The weights are (1 + n_samples, n_subjects). The pseudo-counts are prior counts that keep an interval from
    having zero width, as (1 + n_samples, true class, one model's predicted class, a second model's predicted
    class). The first rows give the point estimate: the unperturbed weights, and zeros.
    """
    _, subject_count, class_count = predictions.probabilities.shape
    rng = np.random.default_rng(seed)
    # An entry may stand for n subjects, and the sum of n exponential weights has a gamma distribution.
    weights = rng.gamma(predictions.get_entry_weights(), size=(1 + SAMPLE_COUNT, subject_count))
    pseudo_counts = rng.gamma(
        1 / class_count**2, size=(1 + SAMPLE_COUNT, class_count, class_count, class_count)
    )
    weights[0], pseudo_counts[0] = predictions.get_entry_weights(), 0
    return weights, pseudo_counts


def _compute_pooled_samples(
    predictions: Predictions, weights: Floats, pseudo_counts: Floats, positive_index: int
) -> BootstrapSamples:
    """Return the pooled metrics under each row of `weights`, averaged over the repeats of `predictions`.

    `weights` is (1 + n_samples, n_subjects) and `pseudo_counts` (1 + n_samples, true class, predicted class).
    """
    class_count, repeats = predictions.probabilities.shape[2], []
    for labels, probabilities in zip(predictions.labels, predictions.probabilities, strict=True):
        present_classes = np.unique(labels)
        # A pseudo-count's prediction has the model's median confidence, and is never a tie.
        median_confidence = np.median(
            probabilities.max(axis=1).repeat(np.ceil(predictions.get_entry_weights()).astype(int))
        )
        confidence = max(median_confidence, 1.01 / class_count)
        pseudo_probabilities = np.where(np.eye(class_count), confidence, (1 - confidence) / (class_count - 1))
        repeats.append(
            compute_weighted_metrics(
                np.concatenate([labels, present_classes.repeat(class_count)]),
                np.concatenate([probabilities, np.tile(pseudo_probabilities, (len(present_classes), 1))]),
                np.concatenate(
                    [weights, pseudo_counts[:, present_classes].reshape(len(weights), -1)], axis=1
                ),
                positive_index=positive_index,
            )
        )
    return {name: np.mean([samples[name] for samples in repeats], axis=0) for name in CLASSIFICATION_METRICS}
