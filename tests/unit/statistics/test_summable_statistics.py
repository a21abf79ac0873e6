"""Metrics and models that are computed from sites' sums, checked against subject-level references."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import cohen_kappa_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fedmdd_common.config.study import Study
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.evaluation import demographic_baseline
from fedmdd_common.evaluation.subgroups import suppress_small_cells
from fedmdd_common.questionnaires import QUESTIONNAIRES
from fedmdd_common.statistics import paired
from fedmdd_common.statistics.classification import ClassificationStatistics
from fedmdd_common.statistics.predictions import compute_softmax
from fedmdd_common.statistics.regression import RegressionStatistics, classify_severity
from fedmdd_common.subjects import Subject

REGRESSION_STUDY = Study().copy_with_changes(
    target="phq9", task="score", classes=list(QUESTIONNAIRES["phq9"].bands)
)


def compute_regression_metrics(estimates, scores, sites):
    """Return the regression metrics of `estimates` against `scores`, both in PHQ-9 points."""
    truth = np.c_[
        classify_severity(scores, REGRESSION_STUDY), scores, [scores[sites == site].mean() for site in sites]
    ]
    return RegressionStatistics.from_outputs(
        estimates[:, None] / 2.7, truth, REGRESSION_STUDY, sites
    ).compute_metrics(REGRESSION_STUDY)


@given(st.integers(0, 10**6))
def test_regression_metrics_match_numpy_and_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    scores = rng.integers(28, size=40).astype(float)
    estimates = np.clip(scores * rng.uniform(0.2, 1) + rng.normal(3, 5, 40), 0, 27)
    actual = compute_regression_metrics(estimates, scores, np.zeros(40))
    classes = [classify_severity(values, REGRESSION_STUDY) for values in (estimates, scores)]
    assert actual.mean_absolute_error == pytest.approx(np.abs(estimates - scores).mean())
    assert actual.baseline_error == pytest.approx(np.abs(scores - scores.mean()).mean())
    assert actual.correlation == pytest.approx(np.corrcoef(estimates, scores)[0, 1])
    assert actual.weighted_kappa == pytest.approx(
        cohen_kappa_score(*classes, weights="quadratic", labels=range(5))
    )


def test_regression_metrics_are_zero_for_site_only_estimates():
    sites = np.arange(200) % 2
    scores = 15.0 * sites + np.random.default_rng(0).integers(10, size=200)
    actual = compute_regression_metrics(15.0 * sites + 4.5, scores, sites)
    assert actual.correlation == actual.weighted_kappa == 0
    assert actual.error_reduction == pytest.approx(0, abs=0.05)


def test_paired_difference_intervals_have_nominal_coverage():
    """Check that 270 to 299 of 300 intervals of two equally good models' difference contain 0.

    At 95% coverage, the probability of fewer than 270 is below 0.001.
    """
    rng, covered_counts = np.random.default_rng(0), np.zeros(2)
    labels, sites = np.arange(60) % 2, np.arange(60) // 20
    for _ in range(300):
        common_log_odds = labels - 0.5 + rng.normal(0, 0.7, 60)
        first, second = (np.outer(common_log_odds + rng.normal(0, 0.7, 60), [0, 1])[None] for _ in range(2))
        intervals = paired.compute_paired_difference(
            paired.sum_paired_differences(first, second, labels, sites)
        ).intervals
        covered_counts += [
            intervals[name][0] <= 0 <= intervals[name][1] for name in ("balanced_accuracy", "auc")
        ]
    assert (covered_counts >= 270).all() and (covered_counts < 300).all()


@pytest.mark.parametrize("class_count", [2, 3])
def test_demographic_baseline_matches_scikit_learn_logistic_regression(class_count):
    rng = np.random.default_rng(class_count)
    labels = rng.choice(class_count, 80, p=np.arange(1, class_count + 1) / sum(range(class_count + 1)))
    covariates = np.c_[40 + 8 * labels + rng.normal(0, 10, 80), rng.integers(2, size=80)]
    covariates[:9, 0] = np.nan
    subjects = [
        PreparedSubject(
            Subject("", None, {}, age=age if age > 0 else None, sex="MF"[int(sex)]),
            label,
            {},
            {},
            {},
            frozenset(),
        )
        for (age, sex), label in zip(covariates, labels, strict=True)
    ]
    study = Study(classes=tuple("abc"[:class_count]))
    logits = demographic_baseline.compute_outputs(
        subjects, study, demographic_baseline.fit_parameters_locally(subjects, study)
    )
    reference_model = make_pipeline(
        SimpleImputer(), StandardScaler(), LogisticRegression(class_weight="balanced", tol=1e-8)
    )
    np.testing.assert_allclose(
        compute_softmax(logits), reference_model.fit(covariates, labels).predict_proba(covariates), atol=1e-4
    )


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 1)), min_size=1, max_size=40))
def test_suppress_small_cells_leaves_no_cell_or_remainder_below_minimum(subjects):
    categories, labels = np.array(subjects).T
    subgroup_indices = suppress_small_cells(
        {("age", str(category)): np.flatnonzero(categories == category) for category in range(4)}, labels, 3
    )
    for label in (0, 1):
        cell_counts = [np.sum(labels[indices] == label) for indices in subgroup_indices.values()]
        remainder = np.sum(labels == label) - sum(cell_counts) if sum(cell_counts) else 0
        assert not {*cell_counts, remainder} & {1, 2}


@pytest.mark.parametrize(
    ("log_odds", "expected"),
    [((-1, 0, 0), 8 / 13), ((0, 0, 1), 8 / 13), ((-1, 0, 1), 8 / 13), ((0, 0, 0), 0.5)],
)
def test_site_only_baseline_is_not_underestimated_with_rounded_log_odds(log_odds, expected):
    """Check the site-only baseline's balanced accuracy when rounding gives a site log odds of 0.

    `log_odds` are the rounded outputs for three sites with 3 of 9, 4 of 8 and 6 of 9 patients.
    """
    study = Study().copy_with_changes(classes=["HC", "MDD"])
    sizes = [6, 3, 4, 4, 3, 6]
    labels, sites = np.repeat([0, 1] * 3, sizes), np.repeat([0, 0, 1, 1, 2, 2], sizes)
    counts = ClassificationStatistics.from_outputs(
        np.outer(np.take(log_odds, sites), [0.0, 1.0]), labels, study, sites
    )
    assert counts.compute_site_only_metrics(study).balanced_accuracy == pytest.approx(expected)
