"""Each biomarker against its reference library or a planted value. docs/biomarkers.md has the tolerances."""

import mne
import numpy as np
import parselmouth
import pytest
import soundfile
from mne_connectivity import spectral_connectivity_epochs
from specparam import SpectralModel

from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.signals.eeg.biomarkers import compute_eeg_biomarkers
from fedmdd_common.signals.eeg.blinks import regress_blinks
from fedmdd_common.signals.eeg.panel import BANDS_HZ, PANEL, REGIONS
from fedmdd_common.signals.eeg.scalp import compute_scalp_features
from fedmdd_common.signals.eeg.settings import TEN_TWENTY_CHANNELS as CHANNELS
from fedmdd_common.signals.eeg.settings import EegSettings
from fedmdd_common.signals.recording import Diagnostics
from fedmdd_common.signals.speech import names
from fedmdd_common.signals.speech.biomarkers import PatientSpeech, extract_speech_biomarkers
from fedmdd_common.signals.speech.settings import SpeechSettings
from fedmdd_common.signals.speech.utterances import split_into_blocks

RATE = 16_000


def generate_eeg(exponent=1.5, peak_hz=10.3, seed=0):
    """Return 60 windows of 4 s at 100 Hz: 1/f noise, and an alpha rhythm with a lag at each electrode."""
    rng, frequencies = np.random.default_rng(seed), np.maximum(np.fft.rfftfreq(24_000, 0.01), 0.5)
    noise = rng.normal(size=(20, len(frequencies), 2)) @ [1, 1j] * frequencies ** (-exponent / 2)
    alpha = 3 * noise[-1] * np.exp(-((frequencies - peak_hz) ** 2) / 2 + 1j * rng.uniform(0, 2, (19, 1)))
    return (
        np.fft.irfft(noise[:19] + alpha * rng.uniform(0.5, 1.5, (19, 1))).reshape(19, 60, 400).swapaxes(0, 1)
    )


def measure_eeg(windows, channels=CHANNELS):
    return dict(
        zip(
            (marker.name for marker in PANEL.markers),
            compute_eeg_biomarkers(windows, channels, 100)[0, 0],
            strict=True,
        )
    )


def compute_mne_spectrum(windows):
    power, frequencies = mne.time_frequency.psd_array_welch(
        windows, 100, n_fft=400, window="hann", verbose=False
    )
    return power.mean(axis=0), frequencies


def test_relative_power_and_asymmetry_equal_mne():
    markers, (power, frequencies) = measure_eeg(windows := generate_eeg()), compute_mne_spectrum(windows)
    bands = {
        band: power[:, (low <= frequencies) & (frequencies < high)].sum(axis=1)
        for band, (low, high) in BANDS_HZ.items()
    }
    for band, band_power in bands.items():
        for region, electrodes in {"global": CHANNELS, **REGIONS}.items():
            expected = (band_power / sum(bands.values()))[np.isin(CHANNELS, electrodes)].mean()
            assert markers[f"eeg.relative_power.{band}.{region}"] == pytest.approx(expected, rel=1e-4)
    alpha = dict(zip(CHANNELS, np.log(bands["alpha"]), strict=True))
    assert markers["eeg.frontal_alpha_asymmetry"] == pytest.approx(alpha["F4"] - alpha["F3"], abs=1e-4)
    assert markers["eeg.prefrontal_alpha_asymmetry"] == pytest.approx(alpha["Fp2"] - alpha["Fp1"], abs=1e-4)


@pytest.mark.parametrize(("exponent", "peak_hz"), [(0.8, 8.4), (1.5, 10.3), (2.2, 11.9)])
def test_exponent_and_peak_agree_with_specparam_and_the_planted_values(exponent, peak_hz):
    markers, (power, frequencies) = (
        measure_eeg(windows := generate_eeg(exponent, peak_hz)),
        compute_mne_spectrum(windows),
    )
    model = SpectralModel(max_n_peaks=1, verbose=False)
    model.fit(frequencies, power.mean(axis=0), [2, 30])
    for expected in (exponent, model.get_params("aperiodic", "exponent")):
        assert markers["eeg.aperiodic_exponent"] == pytest.approx(expected, abs=0.05)
    for expected in (peak_hz, np.ravel(model.get_params("periodic"))[0]):
        assert markers["eeg.alpha_peak_frequency"] == pytest.approx(expected, abs=0.4)


def test_connectivity_agrees_with_mne_connectivity():
    markers = measure_eeg(windows := generate_eeg())
    for band, (low, high) in BANDS_HZ.items():
        result = spectral_connectivity_epochs(
            windows,
            method="wpli2_debiased",
            mode="fourier",
            sfreq=100,
            fmin=low,
            fmax=high - 0.1,
            faverage=True,
            verbose="error",
        )
        assert markers[f"eeg.connectivity.{band}"] == pytest.approx(
            result.get_data("dense")[np.tril_indices(19, -1)].mean(), abs=0.002
        )


def test_cordance_rises_with_planted_frontal_theta():
    windows = generate_eeg()
    theta = (
        windows.std()
        * np.sin(2 * np.pi * 6 * np.arange(400) / 100)
        * np.isin(CHANNELS, ("Fp1", "Fp2", "Fz"))[:, None]
    )
    assert measure_eeg(windows + theta)["eeg.theta_cordance.frontal"] == pytest.approx(
        2 * (16 / 3) ** 0.5, abs=0.3
    )


def test_unsupported_eeg_markers_are_missing():
    markers = measure_eeg(generate_eeg()[:, :3], ("Fp1", "Fpz", "Fp2"))
    assert {name.split(".")[-1] for name, value in markers.items() if np.isfinite(value)} == {
        "frontal",
        "prefrontal_alpha_asymmetry",
        "aperiodic_exponent",
    }
    assert np.isnan(measure_eeg(generate_eeg(peak_hz=45))["eeg.alpha_peak_frequency"])


def test_blink_regression_restores_frontal_power():
    clean = generate_eeg()
    blinks = (
        15 * clean.std() * np.exp(-((np.arange(400) - 200) ** 2) / 200) * np.linspace(1, 0, 19)[:, None] ** 2
    )
    windows = clean + blinks * (np.arange(60) % 2)[:, None, None]
    expected, raw, cleaned = (
        measure_eeg(values)["eeg.relative_power.delta.frontal"]
        for values in (clean, windows, regress_blinks(windows, CHANNELS, 100))
    )
    assert abs(cleaned - expected) < 0.15 * abs(raw - expected)


def test_imaginary_coherency_is_the_sine_of_a_planted_lag():
    source = np.fft.rfft(np.random.default_rng(0).normal(size=12_000))
    samples = np.fft.irfft(source * np.exp([[0], [-0.5j], [0]]))
    settings = EegSettings(channels=("Fp1", "Fpz", "Fp2"), imaginary_coherency=True)
    summary = compute_scalp_features([samples], rate=100, settings=settings, diagnostics=Diagnostics())[1]
    np.testing.assert_allclose(
        summary[0, -12:].reshape(4, 3), [[np.sin(0.5), 0, -np.sin(0.5)]] * 4, atol=0.01
    )


def measure_speech(samples, other_seconds=(0, 0)):
    blocks = split_into_blocks(samples.astype(np.float32), RATE)
    is_other = (np.arange(len(blocks)) >= other_seconds[0] * 50) & (
        np.arange(len(blocks)) < other_seconds[1] * 50
    )
    values = extract_speech_biomarkers(
        [PatientSpeech(blocks, ~is_other, is_other)], SpeechSettings()
    ).windows[0, 0]
    return {
        marker.name.removeprefix("speech."): value
        for marker, value in zip(names.PANEL.markers, values, strict=True)
    }


def test_rates_and_pauses_equal_planted_ones_within_the_patients_turns():
    seconds = np.arange(2 * RATE) / RATE
    phrase = sum(np.sin(2 * np.pi * 120 * k * seconds) / k for k in range(1, 20)) * (
        1.3 - np.cos(2 * np.pi * 4 * seconds)
    )
    turn = np.concatenate([phrase, np.zeros(RATE // 2), phrase, np.zeros(RATE), phrase])  # 7.5 s
    markers = measure_speech(np.concatenate([turn, np.zeros(3 * RATE), turn]) / 20, other_seconds=(8, 10))
    expected = {
        "speech_rate": 24 / 7.5,
        "articulation_rate": 4,
        "pause_fraction": 0.2,
        "mean_pause_seconds": 0.75,
        "f0_median": 120,
    }
    assert {name: markers[name] for name in expected} == pytest.approx(expected, rel=0.08)


def test_voice_markers_agree_with_praat_on_real_speech(real_data):
    measured, expected = [], []
    for subject in read_cohort(real_data / "read-speech").subjects[::2]:
        samples = np.concatenate([soundfile.read(path)[0] for path in subject.recordings["speech"]])
        sound, markers = parselmouth.Sound(samples, RATE), measure_speech(samples)
        pitch, intensity = sound.to_pitch(), sound.to_intensity()
        is_voiced = (pitch_hz := pitch.selected_array["frequency"]) > 0
        semitones, levels = (
            12 * np.log2(pitch_hz[is_voiced] / np.median(pitch_hz[is_voiced])),
            intensity.values[0],
        )
        cepstrogram = parselmouth.praat.call(sound, "To PowerCepstrogram", 60, 0.02, 5000, 50)
        slices = (
            parselmouth.praat.call(cepstrogram, "To PowerCepstrum (slice)", time)
            for time in pitch.xs()[is_voiced][::8]
        )
        prominences = [
            parselmouth.praat.call(
                cepstrum, "Get peak prominence", 60, 330, "parabolic", 0.001, 0, "Straight", "Least squares"
            )
            for cepstrum in slices
        ]
        expected.append(
            [
                np.median(pitch_hz[is_voiced]),
                semitones[np.abs(semitones) < 9].std(),
                levels[levels > np.quantile(levels, 0.95) - 35].std(),
                np.mean(prominences),
            ]
        )
        measured.append(
            [markers[name] for name in ("f0_median", "f0_std", "intensity_std", "cepstral_peak_prominence")]
        )
    errors = np.median(np.abs(np.divide(measured, expected) - 1), axis=0)
    correlations = np.diag(np.corrcoef(measured, expected, rowvar=False), 4)
    print(errors, correlations)
    assert (errors < [0.02, 0.1, 0.05, 0.15]).all()
    assert (
        correlations[[0, 1, 3]] > [0.99, 0.85, 0.9]
    ).all()  # the intensity's spread barely differs between them
