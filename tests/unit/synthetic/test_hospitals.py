import csv
from collections import Counter

import mne
import numpy as np
import pytest
import soundfile
from scipy.signal import welch

import fedmdd
from fedmdd.synthetic import subject_generator
from fedmdd.synthetic.scalp import generate_scalp_eeg
from fedmdd_common.errors import OptionError

SHORT_RECORDINGS = {"eeg_seconds": 12, "audio_files": 1, "audio_seconds": 3}
MINIMAL_RECORDINGS = {"eeg_seconds": 0.5, "audio_files": 1, "audio_seconds": 0.2}


def read_subject_table(directory):
    with (directory / "subjects.csv").open() as file:
        return list(csv.DictReader(file))


def read_recording_bytes(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("0*.*")}


def compute_mean_density(spectrum, low_hz, high_hz):
    """Return the mean of a Welch `spectrum` (frequencies, PSD) from `low_hz` to `high_hz`, inclusive."""
    frequencies, psd = spectrum
    return psd[..., (low_hz <= frequencies) & (frequencies <= high_hz)].mean()


@pytest.fixture(scope="module")
def cohort_directory(tmp_path_factory):
    """The data directory of 32 synthetic subjects at four hospitals.

    With seed 3, the hospitals have the amplifier and microphone setups 0 to 3, in that order.
    """
    directory = tmp_path_factory.mktemp("hospitals")
    fedmdd.synthesize(directory, subjects=32, hospitals=4, seed=3, **SHORT_RECORDINGS)
    return directory


def list_paths_by_hospital(cohort_directory, column):
    """Return, for each of the four hospitals, the paths in `column` of the subject table."""
    rows = [row for row in read_subject_table(cohort_directory) if row[column]]
    return [
        [cohort_directory / row[column] for row in rows if row["site"] == f"hospital-{number}"]
        for number in range(1, 5)
    ]


@pytest.fixture(scope="module")
def raws_by_hospital(cohort_directory):
    return [
        [mne.io.read_raw_edf(path, verbose="error") for path in paths]
        for paths in list_paths_by_hospital(cohort_directory, "eeg")
    ]


@pytest.mark.parametrize(
    ("setup_index", "sample_rate", "band", "mains_frequency", "first_channel", "temporal_channel"),
    [
        (0, 256, (0.5, 70), 50, "EEG Fp1-LE", "EEG T3-LE"),
        (1, 500, (0.1, 100), 60, "Fp1-AVG", "T7-AVG"),
        (2, 250, (1, 45), 50, "Fp1", "T7"),
        (3, 200, (1.6, 30), 60, "EEG Fp2-A1", "EEG T3-A1"),
    ],
)
def test_synthesize_applies_each_hospitals_amplifier_settings(
    raws_by_hospital, setup_index, sample_rate, band, mains_frequency, first_channel, temporal_channel
):
    raw = raws_by_hospital[setup_index][0]
    assert (raw.info["sfreq"], raw.info["highpass"], raw.info["lowpass"]) == (sample_rate, *band)
    assert raw.ch_names[0] == first_channel and temporal_channel in raw.ch_names
    assert (len(raw.ch_names), "Cz" in "".join(raw.ch_names)) == (
        (18, False) if setup_index == 2 else (19, True)
    )
    microvolts = np.array([raw.get_data(units="uV") for raw in raws_by_hospital[setup_index]])
    assert (np.abs(microvolts.mean(axis=1)).max() < 0.01) == (setup_index == 1)
    spectrum = welch(microvolts, sample_rate, nperseg=2 * sample_rate)
    assert compute_mean_density(spectrum, mains_frequency, mains_frequency) > 3 * compute_mean_density(
        spectrum, mains_frequency - 3, mains_frequency - 2
    )
    assert (compute_mean_density(spectrum, 38, 42) < 0.1 * compute_mean_density(spectrum, 26, 28)) == (
        setup_index == 3
    )


def test_synthetic_eeg_has_correlated_adjacent_electrodes_and_posterior_alpha(raws_by_hospital):
    def concatenate_channel(name):
        return np.hstack([raw.get_data(f"{name}-AVG")[0] for raw in raws_by_hospital[1]])

    assert (
        np.corrcoef(concatenate_channel("O1"), concatenate_channel("O2"))[0, 1]
        > 0.5
        > 0
        > np.corrcoef(concatenate_channel("O1"), concatenate_channel("F4"))[0, 1]
    )
    occipital_alpha, central_alpha = (
        compute_mean_density(welch(concatenate_channel(name), 500, nperseg=500), 8, 12)
        for name in ("O1", "C3")
    )
    assert occipital_alpha > 1.5 * central_alpha


def test_synthesize_applies_each_hospitals_microphone_settings(cohort_directory):
    sample_rates, noise_floors, low_band_ratios, high_band_ratios = [], [], [], []
    for directories in list_paths_by_hospital(cohort_directory, "audio"):
        waveforms, (sample_rate, *_) = zip(
            *(soundfile.read(directory / "01.wav") for directory in directories), strict=True
        )
        spectrum = welch(np.array(waveforms), sample_rate, nperseg=sample_rate // 20)
        sample_rates.append(sample_rate)
        noise_floors.append(
            np.std([waveform[: sample_rate // 20] for waveform in waveforms])
        )  # before the first syllable
        low_band_ratios.append(
            compute_mean_density(spectrum, 80, 140) / compute_mean_density(spectrum, 500, 1500)
        )
        high_band_ratios.append(
            compute_mean_density(spectrum, 2000, 3000) / compute_mean_density(spectrum, 500, 1500)
        )
    assert sample_rates == [44_100, 48_000, 16_000, 22_050]
    assert noise_floors == sorted(noise_floors)
    assert (
        low_band_ratios[2] < low_band_ratios[0] < low_band_ratios[3]
        and high_band_ratios[3] < high_band_ratios[0] < high_band_ratios[1]
    )


def test_check_accepts_all_synthetic_hospital_subjects(cohort_directory):
    check = fedmdd.check(cohort_directory)
    assert check.cohort.synthetic and len(check.people) == 32
    assert [problem for problem in check.problems if problem.severity == "error"] == []
    assert all(prepared.windows.keys() == prepared.subject.recordings.keys() for prepared in check.people)
    assert Counter((prepared.subject.site, check.get_class_name(prepared)) for prepared in check.people) == {
        (f"hospital-{number}", label): count
        for number, patient_count in enumerate([5, 3, 2, 6], 1)
        for label, count in [("MDD", patient_count), ("HC", 8 - patient_count)]
    }


def test_synthesize_varies_prevalence_by_site_and_omits_each_signal_for_a_tenth_of_each_class(tmp_path):
    fedmdd.synthesize(tmp_path, subjects=100, hospitals=5, **MINIMAL_RECORDINGS)
    rows = read_subject_table(tmp_path)
    assert list(rows[0]) == ["subject", "label", "eeg", "audio", "site", "age", "sex", "phq9", "bdi"]
    assert list(Counter(row["site"] for row in rows).values()) == [20] * 5
    assert list(Counter(row["site"] for row in rows if row["label"] == "MDD").values()) == [8, 5, 15, 12, 8]
    for column in ("eeg", "audio"):
        assert Counter(row["label"] for row in rows if not row[column]) == {"MDD": 5, "HC": 5}


def test_synthesize_seed_determines_recordings_and_hospital_setup(tmp_path):
    for name, seed in [("a", 1), ("b", 1), ("c", 2), ("d", 5)]:
        fedmdd.synthesize(tmp_path / name, subjects=3, hospitals=1, seed=seed, **MINIMAL_RECORDINGS)
    assert read_subject_table(tmp_path / "a") == read_subject_table(tmp_path / "b")
    assert (
        read_recording_bytes(tmp_path / "a")
        == read_recording_bytes(tmp_path / "b")
        != read_recording_bytes(tmp_path / "d")
    )
    sample_rates = [soundfile.info(tmp_path / name / "audio/0001/01.wav").samplerate for name in "acd"]
    assert sample_rates == [16_000, 22_050, 16_000]


def test_hospital_recordings_are_independent_of_questionnaire_scores_at_zero_effect(tmp_path, monkeypatch):
    def synthesize_recordings(name, effect):
        fedmdd.synthesize(tmp_path / name, subjects=4, hospitals=4, effect=effect, **MINIMAL_RECORDINGS)
        return read_recording_bytes(tmp_path / name)

    without_effect, with_effect = synthesize_recordings("a", 0), synthesize_recordings("b", 1)
    monkeypatch.setattr(subject_generator, "_compute_questionnaire_score", lambda *_, **__: 27)
    assert synthesize_recordings("c", 0) == without_effect and synthesize_recordings("d", 1) != with_effect


@pytest.mark.parametrize("trait_index", range(6))
def test_scalp_eeg_trait_changes_average_referenced_power_only_below_20_hz(trait_index):
    def compute_power(traits):
        scalp = generate_scalp_eeg(traits, seconds=20, sample_rate=100, rng=np.random.default_rng(0))[:19]
        return np.abs(np.fft.rfft(scalp - scalp.mean(axis=0)))[:, :1000] ** 2

    shifted_power, baseline_power = (
        compute_power(trait_value * np.eye(6)[trait_index]).reshape(19, 50, 20).sum(axis=2)
        for trait_value in (1, 0)
    )
    log_power_change = np.abs(
        np.log(shifted_power / baseline_power)
    )  # (n_electrodes, n_bands), with bands of 1 Hz
    assert log_power_change[:, :20].max() > 0.3 and log_power_change[:, 20:].max() < 1e-6


def test_synthesize_rejects_more_hospitals_than_subjects(tmp_path):
    with pytest.raises(OptionError, match="at most 2, not 3"):
        fedmdd.synthesize(tmp_path / "data", subjects=2, hospitals=3)
    assert not (tmp_path / "data").exists()
