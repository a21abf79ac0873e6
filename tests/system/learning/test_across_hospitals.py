"""Runs of the default study across sites with different equipment. The data is synthetic."""

import mne
import numpy as np
import pytest
from scipy.signal import lfilter

import fedmdd
from fedmdd.simulation.shards import partition_subjects
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.errors import FedmddError
from fedmdd_common.reports.training import render_training_report
from fedmdd_common.signals.eeg.settings import TEN_TWENTY_CHANNELS
from fedmdd_server.store.results import load_summary
from support.commands import FULL_SIZE
from support.federations import create_federation, load_run_model
from support.hospitals import apply_amplifier_filters, write_eeg, write_eeg_subject_table

SAMPLE_RATE = 128
MIXING_MATRIX = np.random.default_rng(0).normal(size=(19, 6))


def generate_resting_eeg(rng, seconds=24):
    """Return one subject's resting EEG (19, n_samples), in µV, with no class signal."""
    sources = lfilter([1], [1, -0.9], rng.normal(size=(6, seconds * SAMPLE_RATE)))
    return 3 * (MIXING_MATRIX + 0.3 * rng.normal(size=MIXING_MATRIX.shape)) @ sources + 2 * rng.normal(
        size=(19, seconds * SAMPLE_RATE)
    )


def write_cohort(directory, subjects):
    """Write an EDF file for each of `subjects` and a subject table, and return `directory`.

    Each subject is a tuple of (label, site, EEG samples in µV, electrode names). The last rows of the samples
    are stored, one for each name.
    """
    directory.mkdir()
    rows = [
        (
            index,
            label,
            write_eeg(directory / f"{index}.edf", eeg[-len(electrodes) :], electrodes, SAMPLE_RATE).name,
            site,
        )
        for index, (label, site, eeg, electrodes) in enumerate(subjects)
    ]
    return write_eeg_subject_table(directory, rows)


def train_across_sites(directory, subjects, **study_changes):
    """Train a federation with one node for each site of `subjects`, and return (run, model).

    Each subject is a tuple of (label, site, EEG samples, electrode names). The study is the default one,
    which names no electrodes, with `study_changes`. Files go to `directory`.
    """
    data_directory, study = (
        write_cohort(directory / "data", subjects),
        Study(classes=("HC", "MDD")).copy_with_changes(**study_changes),
    )
    run = create_federation(
        directory,
        data_directory,
        study,
        partition=lambda prepared: partition_subjects(prepared, 0, "site", 0),
    ).run()
    return run, fedmdd.Model(load_run_model(run), directory)


def create_raw_array(samples):
    """Return `samples` (19, n_samples), in µV, as an MNE recording."""
    return mne.io.RawArray(
        1e-6 * samples, mne.create_info(list(TEN_TWENTY_CHANNELS), SAMPLE_RATE, "eeg"), verbose="error"
    )


def train_with_site_confound(directory, low_pass_hz, **study_changes):
    """Return (run, model), trained on EEG in which only the site predicts the class.

    Two sites have 85% patients and a low-pass filter at `low_pass_hz`. Two have 15% patients and no filter.
    """
    rng, subjects_per_site = np.random.default_rng(0), 100 if FULL_SIZE else 40
    subjects = [
        (
            int(index < subjects_per_site * (0.85 if site < 2 else 0.15)),
            site,
            apply_amplifier_filters(
                generate_resting_eeg(rng), SAMPLE_RATE, None, low_pass_hz if site < 2 else 0
            ),
            TEN_TWENTY_CHANNELS,
        )
        for site in range(4)
        for index in range(subjects_per_site)
    ]
    return train_across_sites(directory, subjects, split={"test": 0.4}, **study_changes)


@pytest.fixture(scope="module")
def confounded_training(tmp_path_factory):
    """The (run, model) of training on EEG in which only the site predicts the class.

    The sites with mostly patients have a 15 Hz low-pass filter. That is inside the features' band, so the
    model can identify them.
    """
    return train_with_site_confound(tmp_path_factory.mktemp("detector"), 15)


def compute_filter_effect(model, low_pass_hz):
    """Return the absolute change in the mean P(MDD) of 40 new subjects that a low-pass filter causes."""
    rng = np.random.default_rng(1)
    without_filter, with_filter = np.mean(
        [
            [
                model.predict(
                    eeg=create_raw_array(apply_amplifier_filters(eeg, SAMPLE_RATE, None, cutoff_hz))
                ).probabilities["MDD"]
                for cutoff_hz in (None, low_pass_hz)
            ]
            for eeg in (generate_resting_eeg(rng) for _ in range(40))
        ],
        axis=0,
    )
    print(f"A filter at {low_pass_hz} Hz moves P(MDD) by {with_filter - without_filter:.2f}")
    return abs(with_filter - without_filter)


def test_site_stratified_score_is_at_chance_with_only_a_site_confound(confounded_training):
    run, model = confounded_training
    metrics = model.card.test
    print(
        metrics.get_estimate("balanced_accuracy"),
        metrics.pooled.balanced_accuracy,
        metrics.site_only.balanced_accuracy,
    )
    # Three standard errors. At each site, 15% of the test subjects are in the minority class.
    tolerance = 3 * 0.25 * np.sqrt(1 / (0.15 * metrics.compared) + 1 / (0.85 * metrics.compared))
    assert metrics.balanced_accuracy == pytest.approx(0.5, abs=tolerance)
    assert metrics.site_only.balanced_accuracy > 0.78
    report = render_training_report(load_summary(run))
    assert "Balanced accuracy, site-stratified" in report and "site-only baseline" in report


def test_predictions_are_invariant_to_a_typical_amplifier_filter(tmp_path):
    assert compute_filter_effect(train_with_site_confound(tmp_path, 30)[1], 30) < 0.15


def test_within_site_training_halves_the_effect_of_an_in_band_filter(confounded_training, tmp_path):
    _, pooled_model = train_with_site_confound(tmp_path, 15, training={"within_sites": False})
    assert compute_filter_effect(confounded_training[1], 15) < compute_filter_effect(pooled_model, 15) / 2


def test_predict_labels_typical_eeg_and_rejects_noise_and_hum(confounded_training):
    rng, model = np.random.default_rng(2), confounded_training[1]
    assert (
        sum(model.predict(eeg=create_raw_array(generate_resting_eeg(rng))).label is None for _ in range(100))
        <= 10
    )
    hum = np.outer(
        rng.uniform(20, 40, 19), np.sin(2 * np.pi * 50 * np.arange(24 * SAMPLE_RATE) / SAMPLE_RATE)
    )
    for samples in (10 * rng.normal(size=hum.shape), rng.normal(size=hum.shape).cumsum(axis=1)):
        prediction = model.predict(eeg=create_raw_array(samples))
        assert prediction.label is None and "Check the recording" in prediction.reason
        assert sum(prediction.probabilities.values()) == pytest.approx(1)
    with pytest.raises(FedmddError, match="only mains hum"):
        model.predict(eeg=create_raw_array(hum))


def test_predict_abstains_on_noise(tmp_path):
    rng = np.random.default_rng(0)
    subjects = [
        (index % 2, index // 10, generate_resting_eeg(rng), TEN_TWENTY_CHANNELS) for index in range(30)
    ]
    _, model = train_across_sites(tmp_path, subjects, model={"encoder": "linear"}, federation={"rounds": 2})
    assert (
        "not EEG" in model.predict(eeg=create_raw_array(10 * rng.normal(size=(19, 12 * SAMPLE_RATE)))).reason
    )


def test_bilstm_learns_a_time_reversal_signal(tmp_path):
    def generate_subject(index):
        rng, time = np.random.default_rng(index), np.arange(60 * SAMPLE_RATE) / SAMPLE_RATE
        sawtooth_alpha = (
            (time / rng.uniform(2.5, 3.5) + rng.random()) % 1 * np.sin(2 * np.pi * rng.uniform(9, 11) * time)
        )
        samples = generate_resting_eeg(rng, 60) + 40 * np.outer(np.linspace(0, 1, 19), sawtooth_alpha)
        return index % 2, index // 2 % 4, samples[:, :: 1 if index % 2 else -1], TEN_TWENTY_CHANNELS

    run, model = train_across_sites(tmp_path, list(map(generate_subject, range(160))), split={"test": 0.4})
    accuracy_by_head = {ablation.path: ablation.balanced_accuracy for ablation in model.card.parts}
    print(accuracy_by_head)
    assert model.card.test.balanced_accuracy >= 0.85
    assert accuracy_by_head["encoder"] > 0.85 > 0.5 + 3 * 0.5 / np.sqrt(64) > accuracy_by_head["linear"]
    assert "encoders only" in render_training_report(load_summary(run))


def test_run_uses_common_electrodes_and_excludes_single_class_site_from_training(tmp_path):
    rng, fast_settings = (
        np.random.default_rng(0),
        {"model": {"encoder": "linear"}, "federation": {"rounds": 2}},
    )
    subjects = [
        (
            index % 2 if site else 1,
            site,
            generate_resting_eeg(rng, 12),
            TEN_TWENTY_CHANNELS[2 * (site == 1) :],
        )
        for site in range(4)
        for index in range(10)
    ]
    run, model = train_across_sites(tmp_path, subjects, **fast_settings)
    assert model.card.inputs == {"eeg": TEN_TWENTY_CHANNELS[2:]}
    notes = " ".join(model.card.notes)
    assert (
        "Not every site has Fp1, Fp2" in notes
        and "At 1 of the sites, the training subjects are of a single" in notes
    )
    assert (model.card.test.subjects, model.card.test.compared) == (8, 6)
    assert (
        run.study.compute_digest()
        == model.study.copy_with_changes(signals=()).copy_with_empty_inventories().compute_digest()
    )


def test_run_fails_with_explanation_if_every_site_has_one_class(tmp_path):
    rng = np.random.default_rng(0)
    with pytest.raises(AssertionError, match="cannot tell the class from the equipment"):
        train_across_sites(
            tmp_path,
            [
                (site % 2, site, generate_resting_eeg(rng, 12), TEN_TWENTY_CHANNELS)
                for site in range(4)
                for _ in range(6)
            ],
        )


def test_predict_abstains_for_a_signal_set_that_was_never_evaluated(tmp_path, small_cohort):
    def partition_by_signal(subjects):
        bimodal_subjects = [subject for subject in subjects if len(subject.windows) == 2]
        return [
            [subject.keep_signals([signal]) for subject in bimodal_subjects[site_index::2]]
            for site_index, signal in enumerate(("eeg", "speech"))
        ]

    study = Study(classes=("HC", "MDD")).copy_with_changes(
        federation={"rounds": 2}, privacy={"min_sites": 1}, split={"test": 0.4}
    )
    model = fedmdd.Model(
        load_run_model(create_federation(tmp_path, small_cohort, study, partition=partition_by_signal).run()),
        tmp_path,
    )
    bimodal_recordings = [
        subject.recordings for subject in read_cohort(small_cohort).subjects if len(subject.recordings) == 2
    ]
    assert any(model.predict(eeg=paths["eeg"][0]).label for paths in bimodal_recordings)
    bimodal_predictions = [
        model.predict(eeg=paths["eeg"][0], audio=paths["speech"][0]) for paths in bimodal_recordings
    ]
    assert not any(prediction.label for prediction in bimodal_predictions)
    assert any(
        "never evaluated" in prediction.reason and "It was evaluated on eeg or speech" in prediction.reason
        for prediction in bimodal_predictions
    )
