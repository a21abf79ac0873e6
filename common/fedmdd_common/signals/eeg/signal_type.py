"""Checks that a recording is EEG at its stated sampling rate, and not ECG or white noise."""

import numpy as np
import soxr
from scipy import fft

from fedmdd_common.arrays import Floats
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals.recording import Recording

_SAMPLE_SECONDS, _SAMPLE_RATE = 20, 80  # resampling to this rate removes the mains
_MIN_ECG_KURTOSIS, _MIN_ECG_PERIODICITY, _BEAT_SECONDS = 6, 0.3, (0.33, 1.5)
_NOISE_BANDS_HZ, _MAX_NOISE_SPREAD_DB = ((2, 8), (8, 14), (14, 22), (22, 30)), 1.5
# A header's rate over the true one, for pairs of common rates. Twice the mains is also its harmonic.
_RATE_RATIOS = (2 / 5, 1 / 2, 200 / 256, 4 / 5, 5 / 4, 256 / 200)
_MIN_MAINS_DB, _MIN_MISPLACED_LINE_DB = 6, 15


def take_sample(recording: Recording) -> Floats:
    """Return the start (n_channels, n_samples) of the longest segment, without its constant channels."""
    segment = max(recording.segments, key=lambda segment: segment.shape[1])
    sample = segment[:, : round(_SAMPLE_SECONDS * recording.rate)]
    sample = sample[np.ptp(sample, axis=1) > 0]
    return np.asarray(sample - sample.mean(axis=1, keepdims=True), np.float32)


def check_mains_frequency(sample: Floats, rate: float) -> None:
    """Raise FedmddError if `sample` at `rate` Hz has no mains line, but one that a wrong rate explains."""
    power = (np.abs(fft.rfft(sample * np.hanning(sample.shape[1]).astype(np.float32))) ** 2).sum(
        axis=0
    ) + 1e-30
    frequencies_hz = fft.rfftfreq(sample.shape[1], 1 / rate)

    def measure_line_db(line_hz: float) -> float:
        offsets = frequencies_hz - line_hz
        bands = [power[np.abs(offsets - centre) <= width] for centre, width in ((0, 0.3), (-2, 1), (2, 1))]
        if not all(map(len, bands)):
            return 0
        return float(10 * np.log10(bands[0].mean() / max(bands[1].mean(), bands[2].mean())))

    if max(measure_line_db(50), measure_line_db(60)) >= _MIN_MAINS_DB:
        return
    aliases_hz = np.array([abs((mains_hz + rate / 2) % rate - rate / 2) for mains_hz in (50, 60)])
    for line_hz in (mains_hz * ratio for mains_hz in (50, 60) for ratio in _RATE_RATIOS):
        if np.abs(aliases_hz - line_hz).min() > 0.5 and measure_line_db(line_hz) >= _MIN_MISPLACED_LINE_DB:
            raise FedmddError(
                f"has its mains line at {line_hz:.3g} Hz, and not at 50 or 60 Hz, so its sampling rate of "
                f"{rate:g} Hz is probably wrong. "
                "Export it again. If other equipment causes that line, filter it out."
            )


def check_signal_type(sample: Floats, rate: float) -> str:
    """Raise FedmddError if `sample` at `rate` Hz is ECG. Return why it resembles noise, or else ""."""
    traces = soxr.resample(sample.T, rate, _SAMPLE_RATE).T[:, _SAMPLE_RATE // 4 : -_SAMPLE_RATE // 4]
    if traces.shape[1] < 3 * _SAMPLE_RATE:
        return ""
    # In ECG, every second's slope has one peak. Blinks and movements are irregular.
    energy = np.diff(traces.astype(float)) ** 2
    energy /= energy.mean(axis=1, keepdims=True) + 1e-300
    envelope = sum(np.roll(energy, shift, axis=1) - 1 for shift in range(8))
    autocorrelation = fft.irfft(np.abs(fft.rfft(envelope)) ** 2)
    lags = slice(*(round(seconds * _SAMPLE_RATE) for seconds in _BEAT_SECONDS))
    is_periodic = autocorrelation[:, lags].max(axis=1) > _MIN_ECG_PERIODICITY * autocorrelation[:, 0]
    seconds = energy[:, : energy.shape[1] // _SAMPLE_RATE * _SAMPLE_RATE].reshape(
        len(energy), -1, _SAMPLE_RATE
    )
    kurtosis = np.median((seconds**2).mean(axis=2) / (seconds.mean(axis=2) ** 2 + 1e-300), axis=1)
    if (is_periodic & (kurtosis > _MIN_ECG_KURTOSIS)).mean() > 0.5:
        raise FedmddError("is not EEG: most of its channels show regular sharp beats, as an ECG does.")
    power = np.abs(fft.rfft(traces / (traces.std(axis=1, keepdims=True) + 1e-30))) ** 2
    frequencies_hz = fft.rfftfreq(traces.shape[1], 1 / _SAMPLE_RATE)
    levels = [
        power[:, (low <= frequencies_hz) & (frequencies_hz < high)].mean() for low, high in _NOISE_BANDS_HZ
    ]
    return (
        "its spectrum is flat, as that of noise"
        if max(levels) < min(levels) * 10 ** (_MAX_NOISE_SPREAD_DB / 10)
        else ""
    )
