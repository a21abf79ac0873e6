"""VTLN and augmentation."""

import numpy as np
import pytest
import soundfile
from sklearn.metrics import roc_auc_score

from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.datasets.prepare import prepare_cohort
from fedmdd_common.signals.speech.adapt import compute_voice_moments, estimate_subject_warp
from fedmdd_common.signals.speech.extraction import extract_speech_features
from fedmdd_common.signals.speech.settings import VOICE_MOMENT_COUNT
from fedmdd_common.signals.speech.vtln import UNWARPED_INDEX, select_warp_factor
from support.commands import FULL_SIZE

RATE = 16_000
STUDY = Study(signals=("speech",), speech={"vtln": True, "augmented_copies": 2, "utterances": False})
SETTINGS = STUDY.get_signal_settings("speech")


def get_cache_keys(subject):
    return subject.cache_keys["speech"]


def adapt_speech_windows(subject, study=STUDY, *, reference=None, augment):
    fitted_study = FittedStudy(
        study=study, arrays={} if reference is None else {"speech.reference": reference}
    )
    return subject.get_adapted_windows("speech", fitted_study, augment=augment)


@pytest.fixture(scope="module")
def short_and_long_tract_subjects(tmp_path_factory, make_vowel):
    """Two prepared synthetic subjects. Every frequency of the first is 10% higher."""
    directory = tmp_path_factory.mktemp("voices")
    samples = np.concatenate([make_vowel(1, pitch) for pitch in (100, 115, 130, 145)])
    soundfile.write(directory / "a.wav", samples, round(1.1 * RATE))
    soundfile.write(directory / "b.wav", samples[::-1], RATE)
    (directory / "subjects.csv").write_text("subject,label,audio\na,HC,a.wav\nb,MDD,b.wav\n")
    return prepare_cohort(read_cohort(directory), STUDY, require_labels=False).subjects


@pytest.mark.parametrize("warp", [0.9, 1.1] if FULL_SIZE else [0.9])
def test_vtln_recovers_known_warp_of_real_voices(speaker_voices, warp):
    def compute_moments(voice, rate):
        return extract_speech_features(voice[None], rate=rate, settings=SETTINGS).arrays["warp_moments"]

    # Playing a recording faster scales every frequency in it.
    estimated_warps = [
        select_warp_factor(compute_moments(voice, warp * RATE), compute_moments(voice, RATE)[UNWARPED_INDEX])
        for voice in speaker_voices
    ]
    error = np.abs(np.array(estimated_warps) - warp)
    print(
        f"{warp}: median {np.median(estimated_warps)}, mean error {error.mean():.3f}, max {error.max():.2f}"
    )
    assert np.median(error) < 0.021  # one step of the grid
    assert error.mean() < 0.03


def test_vtln_warp_factors_differ_by_sex(real_data):
    subjects = prepare_cohort(read_cohort(real_data / "read-speech"), STUDY, require_labels=False).subjects
    reference = np.mean(
        [compute_voice_moments(get_cache_keys(subject), SETTINGS) for subject in subjects], axis=0
    )
    factors = np.array([estimate_subject_warp(get_cache_keys(subject), reference) for subject in subjects])
    is_female = np.array([subject.subject.label == "female" for subject in subjects])
    auc, at_limit_count = roc_auc_score(is_female, factors), np.isin(factors, (0.8, 1.2)).sum()
    print(f"women {factors[is_female].mean():.2f}, men {factors[~is_female].mean():.2f}")
    print(f"AUC {auc:.2f}, {at_limit_count} at a limit of the grid")
    assert factors[is_female].mean() > 1.05 > 0.95 > factors[~is_female].mean()
    assert auc > 0.85  # chance is 0.5, with a standard error of 0.1


def test_vtln_moves_features_closer_to_reference(short_and_long_tract_subjects):
    short_tract, long_tract = short_and_long_tract_subjects
    reference = compute_voice_moments(get_cache_keys(long_tract), SETTINGS)
    assert reference.shape == (VOICE_MOMENT_COUNT,)
    assert estimate_subject_warp(get_cache_keys(short_tract), reference) == pytest.approx(1.1, abs=0.021)

    def compute_distance_to_reference(windows):
        return np.linalg.norm(windows.mean(axis=(0, 1)) - long_tract.windows["speech"].mean(axis=(0, 1)))

    assert (
        compute_distance_to_reference(adapt_speech_windows(short_tract, reference=reference, augment=False))
        < compute_distance_to_reference(short_tract.windows["speech"]) / 2
    )


def test_augmentation_appends_distinct_copies_deterministically(
    short_and_long_tract_subjects, tmp_path, monkeypatch
):
    subject = short_and_long_tract_subjects[0]
    original = subject.windows["speech"]
    windows = adapt_speech_windows(subject, augment=True)
    assert len(windows) == 3 * len(original) == len(np.unique(windows, axis=0))
    np.testing.assert_array_equal(windows[: len(original)], original)
    monkeypatch.setenv("FEDMDD_CACHE", str(tmp_path))
    directory = subject.subject.recordings["speech"][0].parent
    recomputed_subject = prepare_cohort(read_cohort(directory), STUDY, require_labels=False).subjects[0]
    np.testing.assert_array_equal(adapt_speech_windows(recomputed_subject, augment=True), windows)


def test_adaptation_returns_original_windows_without_warp_or_augmentation(short_and_long_tract_subjects):
    subject = short_and_long_tract_subjects[0]
    assert adapt_speech_windows(subject, augment=False) is subject.windows["speech"]
    assert (
        adapt_speech_windows(subject, Study(), reference=np.ones(VOICE_MOMENT_COUNT), augment=True)
        is subject.windows["speech"]
    )
