"""How often the printed intervals and tests are right, in seeded simulations on synthetic data."""

import numpy as np
import pytest

from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.config.study import Study
from fedmdd_common.inference import attribution
from fedmdd_common.privacy.mechanism import GaussianMechanism, compute_study_cost
from fedmdd_common.statistics.classification import ClassificationStatistics
from fedmdd_common.statistics.cross_validation import widen_intervals
from fedmdd_common.statistics.intervals import estimate_metrics
from fedmdd_common.statistics.noisy_classification import NoisyClassificationStatistics
from fedmdd_common.statistics.predictions import Predictions, compute_softmax
from fedmdd_common.statistics.records import Metrics
from fedmdd_common.statistics.site_stratified import compute_site_contrasts
from support.coverage import fit_ridge_model, simulate_coverage

STUDY = Study(classes=("HC", "MDD"))


@pytest.mark.parametrize("effect", [0, 2.2])
def test_intervals_of_54_subjects_cover(effect):
    """In 40 trials, an interval with 92% coverage falls below 75% once in 5,000. Their mean varies by 1%."""
    rates = simulate_coverage(STUDY, 54, effect, 40, fit_ridge_model).get_rates()
    assert len(rates) > 140 and not {name: rate for name, rate in rates.items() if rate < 0.75}
    assert np.mean([rate for name, rate in rates.items() if name.startswith("cross-validation")]) > 0.97


def test_cross_validation_multiplies_the_variance_as_nadeau_and_bengio_do():
    metrics = Metrics(auc=1, error_reduction=1, intervals={"auc": (0.9, 1), "error_reduction": (0, 2)})
    intervals = widen_intervals(metrics, 5).intervals
    assert intervals["error_reduction"] == pytest.approx(1 + np.sqrt((1 / 5 + 1 / 4) * 5) * np.array([-1, 1]))
    assert intervals["auc"][1] == 1 and 0.75 < intervals["auc"][0] < 0.85


@pytest.mark.parametrize(("epsilon", "max_bias"), [(3, 0.1), (8, 0.04)])
def test_private_auc_of_40_subjects_is_about_unbiased_and_covered(epsilon, max_bias):
    """The true AUC is 0.885. Over 200 trials, coverage of 95% falls below 90% once in 1,000.

    An estimate is limited to 1, which lowers the mean under strong noise, and so the median is checked.
    """
    study, rng = STUDY.copy_with_changes(privacy={"epsilon": epsilon}), np.random.default_rng(0)
    statistics, labels, estimates = NoisyClassificationStatistics, np.arange(40) % 2, []
    calibrations = {
        name: statistics.get_calibrations(study, "test", 40)[name] for name in ("confusion", "histogram")
    }
    mechanism = GaussianMechanism.from_calibrations(calibrations, 0.15 * compute_study_cost(study))
    for _ in range(200):
        logits = np.outer(rng.normal(1.7 * (labels - 0.5)), [0, 1])
        total = mechanism.add_noise(
            statistics.sum_outputs(logits, labels, study, 0 * labels, "test"),
            share_count=1,
            secret=rng.bytes(32),
        )
        noise = {name: mechanism.get_noise_std(name) for name in total}
        estimates.append(
            statistics.from_total(total, study, noise).compute_metrics(study).get_estimate("auc")
        )
    values, intervals = zip(*filter(None, estimates), strict=True)
    assert np.median(values) == pytest.approx(0.885, abs=max_bias)
    assert np.mean([low <= 0.885 <= high for low, high in intervals]) >= 0.9


@pytest.mark.parametrize("subject_count", [54, 300])
def test_calibration_error_covers_0_for_a_calibrated_model_and_excludes_it_for_a_biased_one(subject_count):
    """Over 60 trials, coverage of 95% falls below 85% once in 1,000."""
    rng, labels, lower_bounds = np.random.default_rng(0), np.arange(subject_count) % 2, []
    for bias in [0] * 60 + [3]:
        logits = np.outer(1.5 * rng.normal(1.5 * (labels - 0.5)) + bias, [0, 1])
        predictions = Predictions(np.arange(subject_count), labels[None], compute_softmax(logits)[None])
        results = (
            estimate_metrics(predictions, positive_index=1),
            ClassificationStatistics.from_outputs(
                logits, labels, STUDY, purpose="evaluation"
            ).compute_metrics(STUDY),
        )
        lower_bounds.append([metrics.intervals["calibration_error"][0] for metrics in results])
    assert (np.array(lower_bounds[:-1]) == 0).mean(axis=0).min() >= 0.85 and min(lower_bounds[-1]) > 0


@pytest.mark.parametrize("has_noise", [False, True])
def test_attribution_rarely_finds_a_skewed_null_feature_with_6_patients_of_121(has_noise):
    """The level is 1%, so 500 trials have more than 12 findings once in 500."""
    study = Study(
        classes=("HC", "MDD"),
        signals=("table",),
        table={"columns": ["x*"], "found": [f"x{index}" for index in range(40)]},
    )
    fitted = FittedStudy(study=study, signals=("table",)).copy_with_unit_scale()
    rng, targets, sites = np.random.default_rng(0), np.eye(2)[(np.arange(121) < 6).astype(int)], np.zeros(121)
    contrasts, variances = compute_site_contrasts(targets[:, 1:], sites)
    finding_count = 0
    for _ in range(500):
        features = rng.lognormal(size=(121, 40))
        features = (features - features.mean(axis=0)) / features.std(axis=0)
        gradients = (targets - targets.mean(axis=0)).T @ features  # of a model that memorises its subjects
        if has_noise:
            total = sum(attribution.iterate_bounded_contrasts(features, contrasts))
            sums = attribution.reconstruct_attribution_sums(gradients, total, variances, 0)
        else:
            sums = attribution.compute_attribution_sums(np.array([gradients] * 121), features, targets, sites)
        finding_count += bool(
            attribution.build_cohort_explanation(fitted, {"table": sums}, {"table": 121}).findings
        )
    assert finding_count <= 12
