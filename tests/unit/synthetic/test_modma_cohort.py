import numpy as np
import pytest
import soundfile
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fedmdd.api.data_check.result import check_data
from fedmdd.synthetic import subject_generator, synthesize
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.errors import FedmddError
from support.commands import FULL_SIZE

SHORT_RECORDINGS = {"eeg_seconds": 12, "audio_files": 1, "audio_seconds": 2}


def read_recording_bytes(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("0*.*")}


def compute_balanced_accuracy(subjects, *signals):
    """Return the cross-validated balanced accuracy of logistic regression on `signals`.

    The inputs are each subject's mean window features. Only subjects with both EEG and speech are used.
    """
    subjects = [subject for subject in subjects if len(subject.windows) == 2]
    features = [
        np.hstack([subject.windows[signal].mean(axis=(0, 1)) for signal in signals]) for subject in subjects
    ]
    model = make_pipeline(StandardScaler(), LogisticRegression(C=0.1))
    return cross_val_score(
        model, features, [subject.label for subject in subjects], scoring="balanced_accuracy"
    ).mean()


def test_synthesize_writes_modma_formats_deterministically(tmp_path):
    for name, seed in [("a", 1), ("b", 1), ("c", 2)]:
        synthesize(tmp_path / name, subjects=16, seed=seed, **SHORT_RECORDINGS)
    assert (
        read_recording_bytes(tmp_path / "a")
        == read_recording_bytes(tmp_path / "b")
        != read_recording_bytes(tmp_path / "c")
    )
    audio_info = soundfile.info(tmp_path / "a/audio_lanzhou_2015/02010001/01.wav")
    assert (audio_info.samplerate, audio_info.subtype, audio_info.channels) == (44_100, "PCM_24", 1)
    adc_counts = np.array([np.loadtxt(path) for path in tmp_path.glob("a/EEG_3channels_*/0*_still.txt")])
    assert adc_counts.shape == (14, 3000, 3) and adc_counts.min() >= 0 and adc_counts.max() > 2**31
    cohort = read_cohort(tmp_path / "a")
    assert cohort.synthetic
    assert {tuple(subject.recordings) for subject in cohort.subjects} == {
        ("eeg",),
        ("speech",),
        ("eeg", "speech"),
    }
    for target, class_count in (("phq9", 5), ("bdi", 4)):
        assert {subject.label for subject in check_data(tmp_path / "a", Study(target=target)).people} == set(
            range(class_count)
        )
    with pytest.raises(FedmddError, match="already exists"):
        synthesize(tmp_path / "a")


def test_modma_recordings_are_independent_of_questionnaire_scores_at_zero_effect(tmp_path, monkeypatch):
    for effect in (0, 1):
        synthesize(tmp_path / f"true{effect}", subjects=4, effect=effect, **SHORT_RECORDINGS)
    monkeypatch.setattr(subject_generator, "_compute_questionnaire_score", lambda *_, **__: 27)
    for effect in (0, 1):
        synthesize(tmp_path / f"severe{effect}", subjects=4, effect=effect, **SHORT_RECORDINGS)
    assert read_recording_bytes(tmp_path / "true0") == read_recording_bytes(tmp_path / "severe0")
    assert read_recording_bytes(tmp_path / "true1") != read_recording_bytes(tmp_path / "severe1")


def test_synthetic_classes_are_separable_by_either_signal_at_a_strong_effect(tmp_path):
    synthesize(tmp_path, subjects=40, effect=3, **SHORT_RECORDINGS | {"audio_seconds": 4})
    check = check_data(tmp_path, Study())
    assert [problem for problem in check.problems if problem.severity != "note"] == []
    assert (
        min(compute_balanced_accuracy(check.people, "eeg"), compute_balanced_accuracy(check.people, "speech"))
        > 0.85
    )


@pytest.mark.skipif(not FULL_SIZE, reason="needs hundreds of subjects to resolve a few points of accuracy")
def test_synthetic_signals_combined_give_higher_accuracy_than_either_alone(tmp_path):
    synthesize(tmp_path, subjects=600)
    subjects = check_data(tmp_path, Study()).people
    single_signal_accuracies = [
        compute_balanced_accuracy(subjects, "eeg"),
        compute_balanced_accuracy(subjects, "speech"),
    ]
    assert all(0.72 < accuracy < 0.87 for accuracy in single_signal_accuracies)
    assert compute_balanced_accuracy(subjects, "eeg", "speech") > max(single_signal_accuracies) + 0.02
