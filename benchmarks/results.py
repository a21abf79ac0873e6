"""Compute docs/results.md's metrics on real data: `make results`, or `make results ONLY=private`."""

import itertools
import sys
import tempfile
from pathlib import Path

from benchmark_support import get_real_data_directory

import fedmdd
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.datasets.cohort.write import write_cohort
from fedmdd_common.reports.evaluation_tables import (
    build_difference_rows,
    build_result_rows,
    build_subgroup_rows,
)
from support.hospitals import write_heterogeneous_sites

SCALP_EEG_DATASETS = ("husm-eeg-19", "adhd-eeg", "dementia-eeg")
SPEECH_DATASETS = ("parkinson-voice", "sad-speech")
DATA_DIRECTORY = get_real_data_directory()


def print_evaluation(title, data_directory, **options):
    """Cross-validate on `data_directory` with `options` for `fedmdd.evaluate`, and print the results."""
    evaluation = fedmdd.evaluate(data_directory, **{"repeats": 5, "modes": ["federated"]} | options)
    site_rows = (
        build_subgroup_rows(evaluation, evaluation.results[0]) if options.get("scheme") == "site" else []
    )
    rows = (*build_result_rows(evaluation), *build_difference_rows(evaluation), *site_rows)
    print(title, *(" | ".join(row) for row in rows), sep="\n  ", flush=True)


def evaluate_single_source_datasets(directory):
    """Evaluate on the datasets that come from one laboratory, partitioned into simulated sites."""
    print_evaluation("husm-eeg-19", DATA_DIRECTORY / "husm-eeg-19", modes=["pooled", "federated", "alone"])
    print_evaluation("husm-eeg-19, label skew", DATA_DIRECTORY / "husm-eeg-19", scheme="label-skew")
    for name in ("husm-eeg", "adhd-eeg", "dementia-eeg", "parkinson-voice"):
        print_evaluation(name, DATA_DIRECTORY / name)


def evaluate_unseen_sites(directory):
    """Evaluate leave-one-site-out, on simulated hospitals with different equipment and on speech corpora."""
    for seed in range(3):
        data_directory = write_heterogeneous_sites(DATA_DIRECTORY / "husm-eeg-19", directory, seed=seed)
        print_evaluation(f"simulated hospitals, partition {seed}", data_directory, scheme="site")
    print_evaluation("sad-speech", DATA_DIRECTORY / "sad-speech", scheme="site")


def evaluate_tabular_features(directory):
    """Evaluate on precomputed EEG features, with and without feature selection, and on demographics alone."""
    eeg_study = {"signals": ["table"], "table": {"columns": ["AB.*", "COH.*"]}}
    demographic_study = eeg_study | {"table": {"columns": ["age", "education", "iq"]}}
    for title, study in {
        "EEG": eeg_study,
        "KWHO": eeg_study | {"selection": {"method": "kwho"}},
        "demographic baseline": demographic_study,
    }.items():
        print_evaluation(f"park-features, {title}", DATA_DIRECTORY / "park-features", study=study)


def evaluate_private_training(directory):
    """Evaluate under differential privacy at several values of epsilon, and with the gradient method."""
    for name, epsilon in itertools.product(SCALP_EEG_DATASETS, (1, 3, 8)):
        print_evaluation(
            f"{name}, ε {epsilon}", DATA_DIRECTORY / name, study={"privacy": {"epsilon": epsilon}}, repeats=10
        )
    gradient_study = {"privacy": {"epsilon": 3, "method": "gradient"}}
    print_evaluation(
        "husm-eeg-19, ε 3, gradient", DATA_DIRECTORY / "husm-eeg-19", study=gradient_study, repeats=2
    )


def measure_abstention_rates(directory):
    """Print how often a model abstains on held-out subjects and on the other datasets of the same signal.

    Each model is trained on two thirds of its dataset.
    """
    for name in (*SCALP_EEG_DATASETS, "husm-eeg", *SPEECH_DATASETS):
        cohort, dataset_directory = read_cohort(DATA_DIRECTORY / name), directory / name
        write_cohort(cohort.subjects[::3], dataset_directory / "unseen", source=cohort, copy=False)
        training_subjects = [subject for index, subject in enumerate(cohort.subjects) if index % 3]
        write_cohort(training_subjects, dataset_directory / "seen", source=cohort, copy=False)
        fedmdd.simulate(dataset_directory / "seen", sites=1, out=dataset_directory / "run")
        model = fedmdd.load_model(dataset_directory / "run")
        other_datasets = [
            DATA_DIRECTORY / other_name
            for other_name in (SPEECH_DATASETS if name in SPEECH_DATASETS else SCALP_EEG_DATASETS)
            if not other_name.startswith(name)
        ]
        for data_directory in (dataset_directory / "unseen", *other_datasets):
            predictions = model.predict_folder(data_directory).values()
            abstention_count = sum(
                prediction.label is None and not prediction.undecided for prediction in predictions
            )
            print(
                f"{name} on {data_directory.name}: {abstention_count} of {len(predictions)} got no label",
                flush=True,
            )


def evaluate_kwho_cnn(directory):
    """Evaluate the kwho-cnn preset on real speech."""
    print_evaluation(
        "parkinson-voice, kwho-cnn", DATA_DIRECTORY / "parkinson-voice", study="kwho-cnn", repeats=1
    )


# The keys are the values of ONLY. Each function takes a scratch directory.
GROUPS = {
    "one-source": evaluate_single_source_datasets,
    "unseen-site": evaluate_unseen_sites,
    "table": evaluate_tabular_features,
    "private": evaluate_private_training,
    "no-label": measure_abstention_rates,
    "kwho-cnn": evaluate_kwho_cnn,
}

for group_name, run_group in GROUPS.items():
    if group_name in sys.argv or len(sys.argv) == 1:
        with tempfile.TemporaryDirectory() as scratch_directory:
            run_group(Path(scratch_directory))
