"""Pooled metrics and calibration from `ClassificationStatistics`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from fedmdd_common.config.study import Study
from fedmdd_common.statistics.classification import ClassificationStatistics
from fedmdd_common.statistics.intervals import estimate_metrics
from fedmdd_common.statistics.predictions import Predictions, compute_softmax


def simulate_logits(class_count, subject_count, seed, effect_size=1.0):
    """Return noisy logits (n_subjects, n_classes) and their labels, among which every class occurs."""
    rng = np.random.default_rng(seed)
    labels = np.append(np.arange(class_count), rng.integers(class_count, size=subject_count - class_count))
    return rng.normal(size=(subject_count, class_count)) + effect_size * np.eye(class_count)[labels], labels


def create_study(class_count):
    """Return a study with pooled metrics and a fine histogram."""
    return Study(
        classes=tuple("abcde"[:class_count]), federation={"real_sites": False}, privacy={"score_bins": 256}
    )


@given(st.integers(2, 5), st.integers(0, 1000))
def test_summed_statistics_match_scikit_learn_on_pooled_subjects(class_count, seed):
    (logits, labels), study = simulate_logits(class_count, 200, seed), create_study(class_count)
    site_indices = np.array_split(np.arange(200), 4)
    site_sums = [
        ClassificationStatistics.from_outputs(logits[indices], labels[indices], study).to_arrays()
        for indices in site_indices
    ]
    total = ClassificationStatistics.from_total(
        {name: sum(sums[name] for sums in site_sums) for name in site_sums[0]}, study
    )
    actual, probabilities = total.compute_metrics(study).to_json(), compute_softmax(logits)
    assert actual["confusion"] == metrics.confusion_matrix(labels, logits.argmax(1)).tolist()
    assert actual["balanced_accuracy"] == pytest.approx(
        metrics.balanced_accuracy_score(labels, logits.argmax(1))
    )
    auc = metrics.roc_auc_score(
        labels, probabilities[:, 1] if class_count == 2 else probabilities, multi_class="ovr"
    )
    assert actual["auc"] == pytest.approx(auc, abs=0.003)
    balanced_weights = 1 / np.bincount(labels)[labels]
    assert actual["loss"] == pytest.approx(
        metrics.log_loss(labels, probabilities, sample_weight=balanced_weights)
    )


def test_compute_metrics_intervals_have_nominal_coverage():
    true_values = {"balanced_accuracy": 0.7602, "auc": 0.8413}  # the normal CDF at 1/sqrt(2) and at 1
    trials = [
        ClassificationStatistics.from_outputs(*simulate_logits(2, 30, seed), create_study(2))
        .compute_metrics(create_study(2))
        .intervals
        for seed in range(100)
    ]
    # The bound is 0.95 minus three standard errors.
    for name, value in true_values.items():
        assert np.mean([intervals[name][0] <= value <= intervals[name][1] for intervals in trials]) > 0.88


def test_compute_metrics_gives_wide_interval_for_small_perfect_sample():
    actual = ClassificationStatistics.from_outputs(
        *simulate_logits(2, 8, 0, effect_size=20), create_study(2)
    ).compute_metrics(create_study(2))
    assert actual.balanced_accuracy == 1
    assert actual.ci95[0] < 0.8


@pytest.mark.parametrize("effect_size", [1, 4])
def test_summed_statistics_match_local_estimates_and_intervals(effect_size):
    (logits, labels), study = simulate_logits(2, 24, 0, effect_size), create_study(2)
    summed = ClassificationStatistics.from_outputs(logits, labels, study).compute_metrics(study)
    local = estimate_metrics(
        Predictions(np.arange(24), labels[None], compute_softmax(logits)[None]), positive_index=1
    )
    # The tolerances allow for a pair of subjects in one bin, and the Monte Carlo error of 2,000 samples.
    for name in ("balanced_accuracy", "auc", "sensitivity", "specificity", "precision", "f1"):
        assert getattr(summed, name) == pytest.approx(getattr(local, name), abs=0.01)
        assert summed.intervals[name] == pytest.approx(local.intervals[name], abs=0.04)


def test_select_temperature_recovers_logit_scale():
    logits, labels = simulate_logits(2, 3000, 0)  # these logits are the true log odds
    assert ClassificationStatistics.from_outputs(
        4 * logits, labels, create_study(2), purpose="calibration"
    ).select_temperature() == pytest.approx(4)


def test_compute_metrics_omits_accuracy_and_auc_for_single_class():
    actual = (
        ClassificationStatistics.from_outputs(np.ones((3, 2)), np.zeros(3, int), create_study(2))
        .compute_metrics(create_study(2))
        .to_json()
    )
    assert (actual["subjects"], actual["balanced_accuracy"], actual["auc"]) == (3, None, None)
