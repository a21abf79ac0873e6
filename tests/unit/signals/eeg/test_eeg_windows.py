"""Windowed spectral features of synthetic EEG."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal.windows import tukey

from fedmdd_common.config.load import load_study
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals.eeg.features import compute_window_features
from fedmdd_common.signals.eeg.names import get_feature_names, get_frame_count
from fedmdd_common.signals.eeg.settings import EegSettings

SETTINGS = load_study("frontal").get_signal_settings("eeg")


def generate_noise(seconds=40, rate=250):
    return np.random.default_rng(0).normal(size=(3, seconds * rate))


def generate_tone(frequency_hz, seconds=40, rate=250):
    return np.sin(2 * np.pi * frequency_hz * np.arange(seconds * rate) / rate)


def compute_features(samples, rate=250, settings=SETTINGS):
    return compute_window_features([samples], rate=rate, settings=settings)


@given(st.floats(-9, 9), st.floats(-1000, 1000))
def test_compute_window_features_is_invariant_to_gain_and_offset(exponent, offset):
    np.testing.assert_allclose(
        compute_features((generate_noise() + offset) * 10**exponent),
        compute_features(generate_noise()),
        atol=2e-3,
    )


@pytest.mark.parametrize("frequency_hz", [6, 10, 21, 35])
def test_compute_window_features_peaks_at_sinusoid_frequency(frequency_hz):
    samples = generate_noise()
    samples[0] += 3 * generate_tone(frequency_hz)
    windows, names = compute_features(samples), get_feature_names(SETTINGS)
    assert windows.shape == (10, get_frame_count(SETTINGS), len(names))
    mean_log_power = dict(zip(names, windows.mean(axis=(0, 1)), strict=True))
    peak_feature_name = max((name for name in names if name.startswith("Fp1 power")), key=mean_log_power.get)
    assert float(peak_feature_name.split()[-2]) == pytest.approx(frequency_hz, rel=0.25)


@pytest.mark.parametrize("mains_hz", [50, 60])
def test_compute_window_features_removes_mains_hum(mains_hz):
    hum = 20 * generate_tone(mains_hz) * tukey(10_000, 0.1)
    np.testing.assert_allclose(
        compute_features(generate_noise() + hum)[1:-1], compute_features(generate_noise())[1:-1], atol=0.1
    )


def test_compute_window_features_is_invariant_to_sampling_rate():
    def generate_tone_mixture(rate):
        rng = np.random.default_rng(1)
        return rng.normal(size=(3, 200)) @ np.array(
            [generate_tone(frequency_hz, rate=rate) for frequency_hz in rng.uniform(1, 44, 200)]
        )

    np.testing.assert_allclose(
        compute_features(generate_tone_mixture(512), 512)[1:-1],
        compute_features(generate_tone_mixture(200), 200)[1:-1],
        atol=0.1,
    )


def test_compute_window_features_drops_flat_and_artefact_windows():
    samples = generate_noise()
    samples[1, 2400:2450] += 100
    samples[2, 4900:6100] = 0
    assert len(compute_features(samples)) == 8


def test_compute_window_features_preserves_gain_in_microvolt_scale():
    settings = EegSettings(scale="microvolts")
    log_power_difference = compute_features(10 * generate_noise(), settings=settings) - compute_features(
        generate_noise(), settings=settings
    )
    assert np.median(log_power_difference) == pytest.approx(np.log(100), abs=1e-3)


@pytest.mark.parametrize(
    ("samples", "rate", "reason"),
    [
        (np.zeros((3, 5000)), 250, "flat"),
        (generate_noise(3), 250, "as long as"),
        (generate_noise(40, 64), 64, "too slowly"),
    ],
)
def test_compute_window_features_rejects_unusable_recording(samples, rate, reason):
    with pytest.raises(FedmddError, match=reason):
        compute_features(samples, rate)
