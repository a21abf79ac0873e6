"""Performance targets on real recordings. The small test size only detects a broken default model."""

from dataclasses import replace

import numpy as np
import pytest

import fedmdd
from fedmdd.evaluation.evaluate import evaluate
from fedmdd.evaluation.folds import shuffle_labels
from fedmdd.evaluation.window_split import compute_window_split_metrics
from fedmdd_common.config.load import load_study
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.datasets.cohort.write import write_cohort
from support.commands import FULL_SIZE
from support.hospitals import write_heterogeneous_sites

# One of 54 subjects is 0.02 of accuracy, and a 95% interval is about ±0.08. At full size the tolerance is two
# subjects. The small size has one repeat and trains on half the subjects, so its tolerance is six.
TOLERANCE = 0.04 if FULL_SIZE else 0.12
SMALL_SIZE_MARGIN = 0 if FULL_SIZE else TOLERANCE
TARGETS = {"balanced_accuracy": 0.87, "auc": 0.95}
FEDERATED_VARIANT_NAME = f"{Study().model.encoder}, federated"


def evaluate_default_study(data_directory, scheme, modes, small_size_fold_count=2, noise=True):
    """Cross-validate the default study, and return (federated metrics, differences).

    `scheme` partitions the subjects into sites, and `modes` are the training modes to compare.
    `small_size_fold_count` applies unless `FULL_SIZE` is set. `noise` is the study's `privacy.noise`.

    The differences are the federated model's metrics minus those of each other model, by names such as
    "linear, pooled". In those names, "study" stands for the default study's encoder.
    """
    study = Study().copy_with_changes(
        federation={"rounds": None if FULL_SIZE else 4}, privacy={"noise": noise}
    )
    design = {"folds": 5, "repeats": 5} if FULL_SIZE else {"folds": small_size_fold_count, "workers": 1}
    design |= {"folds": None} if scheme == "site" else {}
    document = evaluate(data_directory, study=study, scheme=scheme, modes=modes, **design).to_json()
    differences = {
        difference["second"].replace(Study().model.encoder, "study"): difference
        for difference in document["differences"]
    }
    return next(
        result for result in document["results"] if result["name"] == FEDERATED_VARIANT_NAME
    ), differences


def assert_not_inferior(differences, *variant_names):
    values = {(name, metric): differences[name][metric] for name in variant_names for metric in TARGETS}
    assert min(values.values()) >= -TOLERANCE, values


@pytest.fixture(scope="module")
def iid_results(real_data):
    # The small size trains on about 22 subjects, who are too few for the noise.
    return evaluate_default_study(
        real_data / "husm-eeg", "iid", ("pooled", "federated", "alone"), noise=FULL_SIZE
    )


@pytest.mark.parametrize("metric", TARGETS)
def test_federated_eeg_is_within_tolerance_of_target(iid_results, metric):
    assert iid_results[0][metric] >= TARGETS[metric] - TOLERANCE


def test_federated_eeg_is_not_inferior_to_pooled_or_linear(iid_results):
    assert_not_inferior(iid_results[1], "study, pooled", "linear, pooled", "linear, federated")


def test_federated_eeg_outperforms_mean_single_site_model(iid_results):
    difference = iid_results[1]["study, alone"]
    assert (difference["ci95"][0] if FULL_SIZE else difference["balanced_accuracy"]) > 0


def test_federated_eeg_is_robust_to_label_skew(real_data):
    """Check that federated training under label skew meets its target and beats single sites.

    A site with one class does not train, so the target balanced accuracy is lower than for pooled training.
    """
    # With two folds, hardly any site would have two classes to train on.
    metrics, differences = evaluate_default_study(
        real_data / "husm-eeg-19",
        "label-skew",
        ("federated", "alone"),
        small_size_fold_count=5,
        noise=FULL_SIZE,
    )
    assert metrics["balanced_accuracy"] >= 0.80 - SMALL_SIZE_MARGIN
    assert (
        differences["study, alone"]["ci95"][0]
        if FULL_SIZE
        else differences["study, alone"]["balanced_accuracy"]
    ) > 0


@pytest.mark.parametrize(
    ("dataset_name", "targets"),
    [("adhd-eeg", (0.73, 0.82)), ("dementia-eeg", (0.75, 0.85))],
)
def test_whole_scalp_eeg_reaches_targets(real_data, dataset_name, targets):
    metrics, _ = evaluate_default_study(real_data / dataset_name, "iid", ("federated",))
    assert (
        np.array([metrics["balanced_accuracy"], metrics["auc"]]) >= np.subtract(targets, SMALL_SIZE_MARGIN)
    ).all()


def test_default_noise_costs_little_auc(real_data):
    """This set is confounded, so its AUC has no target of its own."""
    noisy, exact = (
        evaluate_default_study(real_data / "husm-eeg-19", "iid", ("federated",), 5, noise=noise)[0]
        for noise in (True, False)
    )
    assert noisy["balanced_accuracy"] >= 0.85 - SMALL_SIZE_MARGIN
    assert noisy["auc"] >= exact["auc"] - 0.02 - SMALL_SIZE_MARGIN


def test_eeg_generalizes_to_site_with_different_equipment(real_data, tmp_path):
    data_directory = write_heterogeneous_sites(real_data / "husm-eeg-19", tmp_path)
    assert (
        evaluate_default_study(data_directory, "site", ("federated",))[0]["balanced_accuracy"]
        >= 0.82 - SMALL_SIZE_MARGIN
    )


def test_one_shot_private_training_learns_from_tens_of_subjects(real_data):
    """Check that training with ε = 3 on 54 real subjects reaches its target balanced accuracy.

    The privacy noise is not seeded. It shifts the mean of ten repeats by about 0.015.
    """
    design = {"study": {"privacy": {"epsilon": 3}}, "repeats": 10 if FULL_SIZE else 3, "workers": 1}
    (metrics,) = evaluate(real_data / "husm-eeg-19", modes=("federated",), **design).to_json()["results"]
    assert metrics["balanced_accuracy"] >= 0.75 - SMALL_SIZE_MARGIN


def test_speech_generalizes_to_held_out_corpus(real_data):
    groups = evaluate_default_study(real_data / "sad-speech", "site", ("federated",))[0]["groups"]
    assert np.mean([group["auc"] for group in groups if group["by"] == "site"]) >= 0.85 - SMALL_SIZE_MARGIN


def test_federated_speech_is_not_inferior_to_linear(real_data):
    _, differences = evaluate_default_study(real_data / "parkinson-voice", "iid", ("pooled", "federated"))
    assert_not_inferior(differences, "linear, pooled", "linear, federated")
    # This dataset has a known demographic confound, which the demographic baseline must reveal.
    assert differences["age and sex, pooled"]["balanced_accuracy"] < 0


def test_window_split_is_above_chance_with_shuffled_labels(real_data, cohort_loader):
    """Check that a train/test split by window leaks: it scores above chance on shuffled labels.

    This needs real subjects: synthetic ones differ in too few traits for a model to identify them.
    """
    paper_study = load_study("gupta-2024").copy_with_changes(
        model={"encoder": "cnn"}, federation={"rounds": 20}
    )
    cohort, subjects, study = cohort_loader(real_data / "husm-eeg", paper_study)
    shuffled = tuple(prepared.subject for prepared in shuffle_labels(subjects, seed=0))
    metrics = compute_window_split_metrics(replace(cohort, subjects=shuffled), study, 2)
    assert min(metrics.values()) > 0.5 + 3 * 0.5 / len(subjects) ** 0.5  # three standard errors above chance


def test_out_of_fold_limits_accept_unseen_subjects_of_the_same_laboratory(tmp_path, real_data):
    """At a rejection rate of 3%, more than 4 of 27 are rejected once in 1,000."""
    cohort = read_cohort(real_data / "husm-eeg-19")
    for name, start in (("seen", 0), ("unseen", 1)):
        write_cohort(cohort.subjects[start::2], tmp_path / name, source=cohort, copy=False)
    fedmdd.simulate(tmp_path / "seen", sites=1, rounds=2, cross_validate=True, out=tmp_path / "run")
    predictions = fedmdd.load_model(tmp_path / "run").predict_folder(tmp_path / "unseen").values()
    rejected_count = sum(prediction.label is None and not prediction.undecided for prediction in predictions)
    print(f"{rejected_count} of {len(predictions)} were rejected")
    assert rejected_count <= 4
