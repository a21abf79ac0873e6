"""`fedmdd adapt`, on synthetic speech with a domain shift: a lower and slower voice at the new hospital."""

from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest
import soundfile
from scipy.special import logit

import fedmdd
from fedmdd.simulation.in_process import train_in_process
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.datasets.cohort.write import write_cohort
from fedmdd_common.datasets.complete import complete_study
from fedmdd_common.datasets.prepare import prepare_cohort
from fedmdd_common.errors import FedmddError
from fedmdd_common.models.file import read_model
from fedmdd_common.signals.eeg.settings import TEN_TWENTY_CHANNELS
from fedmdd_common.statistics.predictions import compute_softmax
from fedmdd_common.subjects import Subject
from support.commands import run_fedmdd
from support.hospitals import write_eeg

STUDY = {"model": {"encoder": "linear"}, "speech": {"embedding": "none"}, "split": {"test": 0.3}}


def synthesize_speech_cohort(directory, subject_count, seed):
    fedmdd.synthesize(
        directory,
        subjects=subject_count,
        effect=1.5,
        seed=seed,
        eeg_seconds=0,
        audio_files=1,
        audio_seconds=4,
    )
    return read_cohort(directory)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    cohort = synthesize_speech_cohort(directory / "data", 160, 0)
    study = complete_study(Study(**STUDY).copy_without_noise(), cohort)
    (directory / "model.fedmdd").write_bytes(
        train_in_process(cohort, [prepare_cohort(cohort, study).subjects], study).to_bytes()
    )
    return fedmdd.load_model(directory)


@pytest.fixture(scope="module")
def cohorts(tmp_path_factory):
    """Two cohorts of the same 200 subjects: "matched" to the training data, and "shifted" to 0.8x speed."""
    matched, shifted = (
        synthesize_speech_cohort(tmp_path_factory.mktemp(name) / "data", 200, 1)
        for name in ("matched", "shifted")
    )
    for path in shifted.directory.rglob("*.wav"):
        samples, rate = soundfile.read(path)
        soundfile.write(path, samples, round(0.8 * rate), "FLOAT")
    return {"matched": matched, "shifted": shifted}


def write_adaptation_subset(cohort, directory, *, patient_count, control_count, with_labels):
    """Write the first patients and controls of `cohort` to `directory`, and return that path.

    `patient_count` and `control_count` must be at most 50, because `evaluate_model` uses the remaining
    subjects of each class. Without `with_labels`, the labels and questionnaire scores are removed.
    """
    subjects_by_class = [
        [subject for subject in cohort.subjects if subject.label == label][:count]
        for label, count in (("MDD", patient_count), ("HC", control_count))
    ]
    subjects = [
        subject if with_labels else replace(subject, label=None, scores={})
        for class_subjects in subjects_by_class
        for subject in class_subjects
    ]
    write_cohort(subjects, directory, source=cohort, copy=False)
    return directory


def evaluate_model(model, cohort):
    """Return (balanced accuracy, abstention rate, mean MDD log odds) of `model` on held-out speech.

    The 100 held-out subjects are those after the first 50 of each class of `cohort`. The accuracy uses the
    sign of the log odds, even where the model abstains.
    """
    held_out = [
        subject
        for label in ("MDD", "HC")
        for subject in [candidate for candidate in cohort.subjects if candidate.label == label][50:]
    ]
    predictions = [model.predict(audio=subject.recordings["speech"][0]) for subject in held_out]
    log_odds = logit([prediction.probabilities["MDD"] for prediction in predictions])
    return (
        np.mean((log_odds > 0) == (np.arange(100) < 50)),
        np.mean([not prediction.label for prediction in predictions]),
        log_odds.mean(),
    )


@pytest.mark.parametrize(
    ("patient_count", "control_count", "with_labels", "prevalence"),
    [
        (20, 20, True, None),
        (34, 6, True, None),
        (0, 40, True, None),
        (20, 20, False, 0.5),
        (34, 6, False, 0.85),
    ],
)
def test_adapt_restores_accuracy_and_reduces_abstentions(
    model, cohorts, tmp_path, patient_count, control_count, with_labels, prevalence
):
    matched_accuracy = evaluate_model(model, cohorts["matched"])[0]
    shifted_accuracy, abstention_rate, _ = evaluate_model(model, cohorts["shifted"])
    assert shifted_accuracy < matched_accuracy - 0.15 and abstention_rate > 0.5
    data_directory = write_adaptation_subset(
        cohorts["shifted"],
        tmp_path / "data",
        patient_count=patient_count,
        control_count=control_count,
        with_labels=with_labels,
    )
    adapted = fedmdd.adapt(model, data_directory, out=tmp_path / "adapted.fedmdd", prevalence=prevalence)
    adapted_accuracy, abstention_rate, _ = evaluate_model(fedmdd.load_model(adapted), cohorts["shifted"])
    assert adapted_accuracy > matched_accuracy - 0.1  # the standard error is 0.035
    # Controls alone do not reveal the variance of the hospital's patients.
    assert abstention_rate <= (0.1 if patient_count else 0.2)
    assert "Adapted: to 40 subjects" in adapted.card.text()


def test_adapt_does_not_mistake_high_prevalence_for_domain_shift(model, cohorts, tmp_path):
    data_directory = write_adaptation_subset(
        cohorts["matched"], tmp_path / "data", patient_count=43, control_count=7, with_labels=False
    )
    initial_log_odds = evaluate_model(model, cohorts["matched"])[2]
    with pytest.raises(FedmddError, match="needs labels or a prevalence"):
        fedmdd.adapt(model, data_directory, out=tmp_path / "refused.fedmdd")
    assert not (tmp_path / "refused.fedmdd").exists()
    true_prevalence_shift, balanced_prevalence_shift = (
        evaluate_model(
            fedmdd.adapt(model, data_directory, out=tmp_path / f"{prevalence}.fedmdd", prevalence=prevalence),
            cohorts["matched"],
        )[2]
        - initial_log_odds
        for prevalence in (0.86, 0.5)
    )

    # Given a prevalence, `adapt` targets log odds of 0 for balanced classes, which the unadapted model only
    # approximates.
    assert abs(initial_log_odds + true_prevalence_shift) < abs(balanced_prevalence_shift) / 2


def test_adapt_command_writes_model_whose_keras_export_matches(model, cohorts, tmp_path):
    data_directory, output_path = (
        write_adaptation_subset(
            cohorts["shifted"], tmp_path / "data", patient_count=8, control_count=8, with_labels=False
        ),
        tmp_path / "m.fedmdd",
    )
    stdout = run_fedmdd(
        "adapt", Path(model), data_directory, "--out", output_path, "--prevalence", 0.5
    ).stdout
    assert "50% were expected to be MDD" in stdout
    assert f"MDD {read_model(output_path).get_offset(['speech'])[1]:+.2f} with speech" in stdout
    assert (
        "already exists"
        in run_fedmdd("adapt", Path(model), data_directory, "--out", output_path, expected_status=1).stderr
    )
    adapted, audio = fedmdd.load_model(output_path), cohorts["shifted"].subjects[-1].recordings["speech"][0]
    adapted.to_keras().save(tmp_path / "m.keras")
    logits = keras.saving.load_model(tmp_path / "m.keras")(adapted.windows(audio=audio)).numpy().mean(axis=0)
    assert compute_softmax(logits)[1] == pytest.approx(
        adapted.predict(audio=audio).probabilities["MDD"], abs=1e-5
    )


def test_adapt_rejects_too_few_subjects(model, cohorts, tmp_path):
    with pytest.raises(fedmdd.FedmddError, match=r"needs 10 usable subjects .* found 8 with speech"):
        fedmdd.adapt(
            model,
            write_adaptation_subset(
                cohorts["shifted"], tmp_path / "d", patient_count=4, control_count=4, with_labels=True
            ),
            out=tmp_path / "m",
        )


@pytest.mark.parametrize(
    ("label_mapping", "prevalence", "expected_warning"),
    [
        (
            {"MDD": "Bipolar"},
            0.5,
            "'Bipolar' is not among the classes (HC, MDD), so it counts as blank for 8",
        ),
        ({"MDD": None}, 0.5, "The labels (8 HC, 0 MDD) were not used"),
        ({"MDD": "HC"}, None, "The labels (16 HC, 0 MDD) gave only the class proportions"),
        ({}, 0.3, "The prevalence was not used"),
        ({"MDD": "HC", "HC": "MDD"}, None, "in reverse order"),
        ({}, None, ""),
    ],
)
def test_adapt_warns_about_unused_labels_and_prevalence(
    model, cohorts, tmp_path, caplog, label_mapping, prevalence, expected_warning
):
    cohort = cohorts["matched"]
    originals = [
        *cohort.subjects[-8:],
        *[subject for subject in cohort.subjects if subject.label == "MDD"][-8:],
    ]
    subjects = [
        replace(subject, label=label_mapping.get(subject.label, subject.label), scores={})
        for subject in originals
    ]
    write_cohort(subjects, tmp_path / "data", source=cohort, copy=False)
    fedmdd.adapt(model, tmp_path / "data", out=tmp_path / "m", prevalence=prevalence)
    assert expected_warning in caplog.text if expected_warning else not caplog.text


def test_adapt_reports_and_excludes_noise_and_hum_recordings(tmp_path, caplog):
    fedmdd.synthesize(tmp_path / "data", subjects=40, hospitals=1, eeg_seconds=24, audio_files=0)
    cohort = read_cohort(tmp_path / "data")
    study = complete_study(Study(**STUDY).copy_with_changes(federation={"rounds": 3}), cohort)
    model_path = tmp_path / "model.fedmdd"
    model_path.write_bytes(
        train_in_process(cohort, [prepare_cohort(cohort, study).subjects], study).to_bytes()
    )
    rng, sine = np.random.default_rng(0), np.sin(2 * np.pi * 10 * np.arange(24 * 128) / 128)
    invalid_signals = {
        "noise": rng.normal(0, 20, (19, len(sine))),
        "hum": np.outer(rng.uniform(20, 80, 19), sine),
    }
    invalid_subjects = [
        Subject(
            name, "MDD", {"eeg": (write_eeg(tmp_path / f"{name}.edf", samples, TEN_TWENTY_CHANNELS, 128),)}
        )
        for name, samples in invalid_signals.items()
    ]
    write_cohort([*cohort.subjects, *invalid_subjects], tmp_path / "with invalid", source=cohort, copy=False)
    expected_arrays, actual_arrays = (
        read_model(
            Path(fedmdd.adapt(model_path, tmp_path / name, out=tmp_path / f"{name}.fedmdd"))
        ).fitted.arrays
        for name in ("data", "with invalid")
    )
    np.testing.assert_equal(actual_arrays, expected_arrays)
    assert (
        "of noise: its electrodes are unrelated" in caplog.text and "of hum: its residual is" in caplog.text
    )


def test_second_adaptation_starts_from_trained_out_of_distribution_limit(model, cohorts, tmp_path):
    mixed_subjects = [*cohorts["matched"].subjects[:10], *cohorts["shifted"].subjects[10:20]]
    write_cohort(mixed_subjects, tmp_path / "wide", source=cohorts["matched"], copy=False)
    widened_model = fedmdd.adapt(model, tmp_path / "wide", out=tmp_path / "wide.fedmdd")
    data_directory = write_adaptation_subset(
        cohorts["matched"], tmp_path / "data", patient_count=8, control_count=8, with_labels=False
    )
    adapted_once, adapted_twice = (
        read_model(
            Path(fedmdd.adapt(base_model, data_directory, out=tmp_path / name, prevalence=0.5))
        ).fitted.arrays
        for name, base_model in (("once", model), ("twice", widened_model))
    )
    np.testing.assert_equal(adapted_twice, adapted_once)


def test_predict_command_counts_abstentions(model, cohorts, tmp_path):
    data_directory = write_adaptation_subset(
        cohorts["shifted"], tmp_path / "data", patient_count=3, control_count=3, with_labels=False
    )
    stdout = run_fedmdd("predict", Path(model), data_directory).stdout
    assert stdout.endswith(f"\n{stdout.count(': No label')} of 6 got no label.\n")


def test_predict_command_suggests_option_for_positional_recording(model, cohorts):
    audio_path = cohorts["matched"].subjects[0].recordings["speech"][0]
    assert "--eeg or --audio" in run_fedmdd("predict", Path(model), audio_path, expected_status=1).stderr


def test_abstention_reason_rounds_ratio_above_limit_up(model, cohorts, monkeypatch):
    monkeypatch.setattr(
        "fedmdd_common.inference.abstention.compute_ood_ratios", lambda inputs, fitted: {"speech": 1.001}
    )
    audio = cohorts["matched"].subjects[0].recordings["speech"][0]
    assert "1.01 times the limit" in model.predict(audio=audio).reason
