"""Site-stratified metrics, from local predictions and from sites' sums."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from fedmdd_common.config.study import Study
from fedmdd_common.statistics.classification import ClassificationStatistics
from fedmdd_common.statistics.intervals import estimate_metrics
from fedmdd_common.statistics.predictions import Predictions, compute_softmax
from fedmdd_common.statistics.site_stratified import compute_logit_adjustments, has_class_contrast


def simulate_cohort(rng, site_sizes, *, logit_scale, class_count=2):
    """Return labels, logits, site-only logits and sites, for sites with different majority classes.

    The site-only logits are the log class fractions of each subject's site.
    """
    sites = np.repeat(np.arange(len(site_sizes)), site_sizes)
    class_fractions = compute_softmax(1.2 * np.eye(class_count)[np.arange(len(site_sizes)) % class_count])[
        sites
    ]
    labels = (rng.random(len(sites))[:, None] > class_fractions.cumsum(axis=1)).sum(axis=1)
    return (
        labels,
        logit_scale * (np.eye(class_count)[labels] + rng.normal(size=class_fractions.shape)),
        np.log(class_fractions),
        sites,
    )


def compute_local_and_summed_metrics(labels, logits, sites):
    """Return the site-stratified metrics from subject-level predictions, and from per-site sums.

    A local evaluation computes the first, and a federated run the second. `labels` are true class indices,
    `logits` is (n_subjects, n_classes), and `sites` holds each subject's site index.
    """
    study = Study(classes=tuple("abcde"[: logits.shape[1]]))
    site_sums = [
        ClassificationStatistics.from_outputs(logits[sites == site], labels[sites == site], study).to_arrays()
        for site in set(sites)
    ]
    summed = ClassificationStatistics.from_total(
        {name: sum(sums[name] for sums in site_sums) for name in site_sums[0]}, study
    )
    predictions = Predictions(
        np.arange(len(labels)), labels[None], compute_softmax(logits)[None], sites=sites
    )
    return estimate_metrics(predictions, positive_index=1), summed.compute_metrics(study)


@given(st.integers(2, 5), st.integers(0, 999))
def test_stratified_metrics_are_at_chance_for_site_only_model(class_count, seed):
    labels, _, site_only_logits, sites = simulate_cohort(
        np.random.default_rng(seed), [60] * 5, logit_scale=0, class_count=class_count
    )
    for metrics in compute_local_and_summed_metrics(labels, site_only_logits, sites):
        assert (metrics.balanced_accuracy, metrics.auc) == pytest.approx((1 / class_count, 0.5))
        assert metrics.pooled.auc > 0.55


@given(st.integers(0, 999))
def test_stratified_metrics_match_weighted_mean_of_per_site_scikit_learn_metrics(seed):
    labels, logits, site_only_logits, sites = simulate_cohort(
        np.random.default_rng(seed), [50, 90, 70, 1], logit_scale=1
    )
    # The last site has one subject, and so no comparison.
    logits, site_masks = logits + site_only_logits, [sites == site for site in range(3)]
    weights = [labels[mask].sum() * (1 - labels[mask].mean()) for mask in site_masks]
    accuracy = np.average(
        [balanced_accuracy_score(labels[mask], logits[mask].argmax(axis=1)) for mask in site_masks],
        weights=weights,
    )
    auc = np.average(
        [roc_auc_score(labels[mask], np.diff(logits[mask])) for mask in site_masks], weights=weights
    )
    for metrics in compute_local_and_summed_metrics(labels, logits, sites):
        assert (metrics.balanced_accuracy, metrics.auc, metrics.compared) == pytest.approx(
            (accuracy, auc, 210)
        )


def test_stratified_multiclass_accuracy_matches_scikit_learn_for_single_site():
    labels, logits, _, sites = simulate_cohort(np.random.default_rng(0), [200], logit_scale=1, class_count=4)
    for metrics in compute_local_and_summed_metrics(labels, logits, sites):
        assert metrics.balanced_accuracy == pytest.approx(
            balanced_accuracy_score(labels, logits.argmax(axis=1))
        )


@pytest.mark.parametrize("site_sizes", [[4] * 6, [30] * 4])
def test_stratified_intervals_have_nominal_coverage_for_small_and_large_sites(site_sizes):
    true_values, rng, covered = (
        {"balanced_accuracy": stats.norm.cdf(2**-0.5), "auc": stats.norm.cdf(1)},
        np.random.default_rng(0),
        [],
    )
    for _ in range(100):
        labels, logits, _, sites = simulate_cohort(rng, site_sizes, logit_scale=1)
        intervals = [
            (metrics.intervals[name], true_values[name])
            for metrics in compute_local_and_summed_metrics(labels, logits, sites)
            for name in true_values
        ]
        covered.append(
            [interval is None or interval[0] <= value <= interval[1] for interval, value in intervals]
        )
    assert np.mean(covered, axis=0).min() > 0.88  # 0.95, minus three standard errors


def test_stratified_metrics_are_none_for_single_class_sites():
    labels = np.repeat([0, 1], 10)
    for metrics in compute_local_and_summed_metrics(labels, 5 * np.eye(2)[labels], labels):
        assert (metrics.balanced_accuracy, metrics.auc, metrics.pooled.auc) == (None, None, 1)


def test_compute_logit_adjustments_returns_log_class_fractions_of_each_site():
    labels, sites = np.array([0, 1, 0, 0, 0, 1, 1, 1]), np.array([0, 0, 1, 1, 1, 1, 2, 2])
    prevalence = np.array([0.5, 0.5, 0.25, 0.25, 0.25, 0.25, 1, 1])
    np.testing.assert_allclose(
        np.exp(compute_logit_adjustments(labels, sites, 2)).T, [1 - prevalence, prevalence], atol=1e-9
    )
    assert has_class_contrast(labels, sites).tolist() == [True] * 6 + [False] * 2
