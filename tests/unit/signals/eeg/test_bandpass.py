"""The EEG band-pass filter, against the closed-form Butterworth response."""

import subprocess
import sys

import numpy as np
import pytest

from fedmdd_common.signals.eeg.bandpass import apply_bandpass


def compute_butterworth_gain(frequency_hz, *, rate, low_hz, high_hz):
    """Return the amplitude gain of two passes through an order-4 digital Butterworth band-pass filter."""
    frequency, low, high = np.tan(np.pi * np.array([frequency_hz, low_hz, high_hz]) / rate)
    return 1 / (1 + ((frequency**2 - low * high) / (frequency * (high - low))) ** 8)


@pytest.mark.parametrize(("rate", "low_hz", "high_hz"), [(100, 1, 20), (250, 4, 40)])
@pytest.mark.parametrize("frequency_hz", [0.2, 1, 4, 10, 20, 30, 40, 45])
def test_apply_bandpass_has_butterworth_gain_and_zero_phase(frequency_hz, rate, low_hz, high_hz):
    sinusoid = np.sin(2 * np.pi * frequency_hz * np.arange(60 * rate) / rate).astype(np.float32)
    band = {"rate": rate, "low_hz": low_hz, "high_hz": high_hz}

    filtered = apply_bandpass(sinusoid, **band)

    expected = compute_butterworth_gain(frequency_hz, **band) * sinusoid
    steady_state = slice(10 * rate, -10 * rate)
    assert filtered.dtype == np.float32
    np.testing.assert_allclose(filtered[steady_state], expected[steady_state], atol=1e-6, rtol=0)


def test_apply_bandpass_maps_constant_input_to_exact_zero():
    assert not apply_bandpass(np.full(400, 3.3, np.float32), rate=100, low_hz=1, high_hz=20).any()


def test_signal_registry_does_not_import_scipy_signal():
    code = "import sys, fedmdd_common.signals; print('scipy.signal' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
