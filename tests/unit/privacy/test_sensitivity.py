"""The sums that clamp their own terms change by no more than their declared sensitivity.

With exact counts, replacing one subject may change a field by twice its sensitivity. Where the counts are
noised too, removing one subject may change it by its sensitivity.
"""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedmdd_common.config.study import Study
from fedmdd_common.privacy.mechanism import GaussianMechanism
from fedmdd_common.questionnaires import QUESTIONNAIRES
from fedmdd_common.statistics.regression import classify_severity
from fedmdd_common.tasks import get_task

STUDIES = {
    "two classes": Study(classes=("HC", "MDD")),
    "three classes": Study(classes=("a", "b", "c")),
    "pooled": Study().copy_with_changes(classes=("HC", "MDD"), federation={"real_sites": False}),
    "epsilon": Study().copy_with_changes(classes=("a", "b", "c"), privacy={"epsilon": 3}),
    "regression": Study(target="phq9", task="score", classes=tuple(QUESTIONNAIRES["phq9"].bands)),
}


def draw_subjects(rng, study, subject_count):
    """Return extreme or moderate random (outputs, ground truth, sites) for `subject_count` subjects."""
    outputs = rng.normal(size=(subject_count, get_task(study).output_count)) * rng.choice([0.5, 5, 1e4])
    sites = rng.integers(2, size=subject_count)
    if study.task == "classes":
        return (
            outputs,
            rng.choice(len(study.classes), subject_count, p=rng.dirichlet(np.ones(len(study.classes)))),
            sites,
        )
    scores = rng.choice([0, 4, 12, 20, 27], subject_count)
    return outputs, np.c_[classify_severity(scores, study), scores, 8 + 8 * sites], sites


@pytest.mark.parametrize("study", STUDIES.values(), ids=STUDIES)
@pytest.mark.parametrize("purpose", ["round", "calibration", "subgroup", "evaluation"])
@settings(max_examples=40)
@given(st.integers(0, 2**30), st.integers(1, 14))
def test_one_subject_changes_released_statistics_within_their_sensitivity(
    study, purpose, seed, subject_count
):
    rng, statistics = np.random.default_rng(seed), get_task(study).released_statistics
    outputs, truth, sites = draw_subjects(rng, study, subject_count)
    sums = statistics.sum_outputs(outputs, truth, study, sites, purpose)
    if purpose == "subgroup" or study.has_epsilon:
        other_sums, factor = statistics.sum_outputs(outputs[1:], truth[1:], study, sites[1:], purpose), 1
    else:
        outputs[0] = rng.choice([-1e4, -outputs[0, 0], np.nan]) * rng.choice([-1, 1], outputs.shape[1])
        other_sums, factor = statistics.sum_outputs(outputs, truth, study, sites, purpose), 2
    calibrations = statistics.get_calibrations(study, purpose, subject_count)
    for name, values in sums.items():
        assert np.linalg.norm(values - other_sums[name]) <= factor * calibrations[name].sensitivity + 1e-9, (
            name
        )


@pytest.mark.parametrize("study", STUDIES.values(), ids=STUDIES)
@pytest.mark.parametrize("purpose", ["round", "subgroup", "ablation", "evaluation"])
@settings(max_examples=8)
@given(st.integers(0, 2**30), st.integers(0, 14), st.sampled_from([0.1, 10]))
def test_any_noisy_total_gives_finite_metrics(study, purpose, seed, subject_count, noise_std):
    rng, statistics = np.random.default_rng(seed), get_task(study).released_statistics
    outputs, truth, sites = draw_subjects(rng, study, subject_count)
    calibrations = statistics.get_calibrations(study, purpose, subject_count)
    sums = statistics.sum_outputs(outputs, truth, study, sites, purpose)
    noise = {name: noise_std * bool(calibrations[name].cost) for name in sums}
    total = statistics.from_total({name: rng.normal(sums[name], noise[name]) for name in sums}, study, noise)
    records = (
        [total.compute_validation_metrics()]
        if purpose == "round"
        else [total.compute_metrics(study), total.compute_curves(study)]
    )
    json.dumps([record.model_dump() for record in records], allow_nan=False)
    assert records[0].subjects == round(total.class_counts.sum())


def test_noisy_auc_is_unbiased_and_its_interval_covers():
    """Simulate 400 test sets of 56 subjects at four sites, whose true AUC is 0.8, with a
    deployment's noise.
    """
    study, rng, estimates = STUDIES["two classes"], np.random.default_rng(0), []
    statistics, labels = get_task(study).released_statistics, np.tile([0, 1], 28)
    mechanism = GaussianMechanism.from_calibrations(statistics.get_calibrations(study, "ablation", 56), None)
    for _ in range(400):
        logits = np.outer(rng.normal(1.19 * (labels - 0.5)), [0, 1])
        sums = statistics.sum_outputs(logits, labels, study, np.arange(56) // 14, "ablation")
        noise = {name: mechanism.get_noise_std(name) * (4 / 3) ** 0.5 for name in sums}
        total = {name: rng.normal(sums[name], noise[name]) for name in sums}
        estimates.append(
            statistics.from_total(total, study, noise).compute_metrics(study).get_estimate("auc")
        )
    assert np.mean([auc for auc, _ in estimates]) == pytest.approx(0.8, abs=0.014)  # four standard errors
    assert np.mean([low <= 0.8 <= high for _, (low, high) in estimates]) >= 0.95 - 3 * 0.011
