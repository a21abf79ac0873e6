"""Classification metrics, curves and bootstrap intervals of local predictions."""

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics
from sklearn.calibration import calibration_curve
from sklearn.utils.class_weight import compute_sample_weight

from fedmdd_common.statistics.curves import compute_curves
from fedmdd_common.statistics.intervals import estimate_difference, estimate_metrics
from fedmdd_common.statistics.metrics import compute_weighted_metrics, get_positive_index
from fedmdd_common.statistics.predictions import Predictions, compute_softmax
from fedmdd_common.statistics.titles import CLASSIFICATION_METRICS


def simulate_probabilities(labels, rng, effect_size=1.0, class_count=2):
    """Return noisy probabilities for `labels`. The logits are rounded, so that there are ties."""
    return compute_softmax(
        (effect_size * np.eye(class_count)[labels] + rng.normal(size=(len(labels), class_count))).round(1)
    )


def build_predictions(labels, *probabilities):
    """Return `Predictions` for subjects with the true class indices `labels`.

    Each array in `probabilities`, (n_subjects, n_classes), is one repeat of cross-validation.
    """
    return Predictions(
        np.arange(len(labels)), np.tile(labels, (len(probabilities), 1)), np.array(probabilities)
    )


def encode_probabilities(predicted_labels):
    """Return binary probabilities that give 0.9 to each of `predicted_labels`."""
    return np.where(np.eye(2)[predicted_labels], 0.9, 0.1)


@pytest.mark.parametrize("class_count", [2, 4])
def test_compute_weighted_metrics_matches_scikit_learn(class_count):
    rng = np.random.default_rng(0)
    labels = rng.choice(class_count, 150, p=compute_softmax(np.arange(class_count) / 2))
    probabilities, weights = (
        simulate_probabilities(labels, rng, class_count=class_count),
        rng.exponential(size=(3, 150)),
    )
    predicted, actual = (
        probabilities.argmax(axis=1),
        compute_weighted_metrics(labels, probabilities, weights, positive_index=1),
    )
    for sample_index, weight in enumerate(weights):
        weight_options = {"sample_weight": weight}
        balanced_weights = weight / np.bincount(labels, weight)[labels]
        precision, recall, f1, _ = metrics.precision_recall_fscore_support(
            labels, predicted, average="binary" if class_count == 2 else "macro", **weight_options
        )
        averaged_classes = [1] if class_count == 2 else range(class_count)
        expected = {
            "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted, **weight_options),
            "auc": np.mean(
                [
                    metrics.roc_auc_score(labels == label, probabilities[:, label], **weight_options)
                    for label in averaged_classes
                ]
            ),
            "sensitivity": recall,
            "specificity": np.mean(
                [
                    metrics.recall_score(labels != label, predicted != label, **weight_options)
                    for label in averaged_classes
                ]
            ),
            "precision": precision,
            "recall": recall,
            "f1": f1,
            "loss": metrics.log_loss(labels, probabilities, sample_weight=balanced_weights),
            "brier": metrics.brier_score_loss(
                labels, probabilities, sample_weight=balanced_weights, scale_by_half=True
            ),
        }
        assert {name: actual[name][sample_index] for name in expected} == pytest.approx(expected)


def test_calibration_error_matches_closed_form():
    # The observed fraction is 0.75 for a probability of 0.9, and 0.25 for 0.1: both errors are 0.15.
    labels, predicted_labels = np.array([1, 1, 1, 0, 0, 0, 0, 1]), np.repeat([1, 0], 4)
    assert estimate_metrics(
        build_predictions(labels, encode_probabilities(predicted_labels)), positive_index=1
    ).calibration_error == pytest.approx(0.15)


def test_compute_curves_matches_scikit_learn():
    labels = np.arange(400) % 2
    probabilities = simulate_probabilities(labels, np.random.default_rng(1))
    actual = compute_curves(build_predictions(labels, probabilities, probabilities), ("HC", "MDD")).to_json()
    assert actual["confusion"] == metrics.confusion_matrix(labels, probabilities.argmax(axis=1)).tolist()
    area = metrics.auc(*actual["roc"]["MDD"].values())
    assert area == pytest.approx(metrics.roc_auc_score(labels, probabilities[:, 1]), abs=0.005)
    observed, predicted = calibration_curve(labels, probabilities[:, 1], n_bins=5)
    assert actual["calibration"]["MDD"]["observed"] == pytest.approx(observed, abs=1e-4)
    assert actual["calibration"]["MDD"]["predicted"] == pytest.approx(predicted, abs=1e-4)


def test_loss_is_class_balanced():
    labels = np.repeat([0, 1], [30, 5])
    probabilities = simulate_probabilities(labels, np.random.default_rng(0))
    expected = metrics.log_loss(
        labels, probabilities, sample_weight=compute_sample_weight("balanced", labels)
    )
    assert estimate_metrics(build_predictions(labels, probabilities), positive_index=1).loss == pytest.approx(
        expected
    )


def test_get_positive_index_selects_mdd_in_either_order():
    assert [get_positive_index(classes) for classes in [("HC", "MDD"), ("MDD", "HC"), ("HC", "PD")]] == [
        1,
        0,
        1,
    ]


@pytest.mark.parametrize("correct_count", [25, 20, 0])
def test_sensitivity_interval_matches_jeffreys_interval(correct_count):
    labels = np.repeat([1, 0], 25)
    predicted_labels = np.repeat([1, 0], [correct_count, 50 - correct_count])
    actual = estimate_metrics(
        build_predictions(labels, encode_probabilities(predicted_labels)), positive_index=1
    ).get_estimate("sensitivity")
    low, high = stats.beta(correct_count + 0.5, 25 - correct_count + 0.5).ppf([0.025, 0.975])
    assert (actual[0], *actual[1]) == pytest.approx((correct_count / 25, low, high), abs=0.015)


def test_intervals_have_nonzero_width_for_perfect_predictions():
    labels = np.arange(20) % 2
    perfect = build_predictions(labels, encode_probabilities(labels))
    for actual in (
        estimate_metrics(perfect, positive_index=1),
        estimate_difference(perfect, perfect, positive_index=1),
    ):
        assert all(np.ptp(actual.intervals[name]) > 0.05 for name in CLASSIFICATION_METRICS)


def test_interval_is_unchanged_by_identical_repeats():
    labels = np.arange(40) % 2
    probabilities = simulate_probabilities(labels, np.random.default_rng(0))
    single_interval, repeated_interval = (
        estimate_metrics(
            build_predictions(labels, *[probabilities] * repeat_count), positive_index=1
        ).intervals["auc"]
        for repeat_count in (1, 10)
    )
    assert repeated_interval == pytest.approx(single_interval)


def test_estimate_difference_gives_narrower_interval_for_correlated_models():
    rng, labels = np.random.default_rng(0), np.arange(200) % 2
    first, independent = simulate_probabilities(labels, rng), simulate_probabilities(labels, rng)
    correlated = compute_softmax(np.log(first) + rng.normal(scale=0.1, size=first.shape))
    correlated_interval, independent_interval = (
        estimate_difference(
            build_predictions(labels, first), build_predictions(labels, second), positive_index=1
        ).intervals["auc"]
        for second in (correlated, independent)
    )
    assert np.ptp(correlated_interval) < np.ptp(independent_interval) / 3


def test_bootstrap_intervals_have_nominal_coverage():
    """Check that the 95% intervals of metrics and differences cover over 88 of 100 true values.

    `true_values` are the closed forms for mean log odds of ±1 with noise of variance 2.
    """
    true_values = {"balanced_accuracy": stats.norm.cdf(2**-0.5), "auc": stats.norm.cdf(1)}
    rng, labels, covered = np.random.default_rng(0), np.arange(54) % 2, []
    for _ in range(100):
        informative, uninformative = (
            build_predictions(
                labels, compute_softmax(effect_size * np.eye(2)[labels] + rng.normal(size=(54, 2)))
            )
            for effect_size in (1, 0)
        )
        actual, gain = (
            estimate_metrics(informative, positive_index=1),
            estimate_difference(informative, uninformative, positive_index=1),
        )
        covered.append(
            [
                actual.intervals[name][0] <= value <= actual.intervals[name][1]
                for name, value in true_values.items()
            ]
            + [
                gain.intervals[name][0] <= value - 0.5 <= gain.intervals[name][1]
                for name, value in true_values.items()
            ]
        )
    assert np.mean(covered, axis=0).min() > 0.88  # 0.95, minus three standard errors


def test_estimate_metrics_omits_metrics_that_need_an_absent_class():
    actual = estimate_metrics(
        build_predictions(np.ones(4, int), encode_probabilities([1, 1, 1, 0])), positive_index=1
    )
    assert actual.sensitivity == 0.75
    assert actual.balanced_accuracy is actual.auc is actual.specificity is None
