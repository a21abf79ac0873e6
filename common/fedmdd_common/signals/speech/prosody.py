"""Pitch and voice quality, from the autocorrelation (Boersma, 1993)."""

from functools import cache

import numpy as np
from scipy import fft

from fedmdd_common.arrays import Floats
from fedmdd_common.signals.speech.spectrogram import build_hann_window, compute_power_spectrogram

_MIN_PITCH_HZ, _MAX_PITCH_HZ = 65, 500
_OCTAVE_COST = 0.05
_VOICING_THRESHOLD = 0.5


def estimate_pitch(power: Floats, *, rate: int) -> tuple[Floats, Floats]:
    """Return each frame's pitch in Hz and its periodicity from 0 to 1, both as (frames,).

    `power` is the spectrogram (frames, bins) at `rate` Hz. Pitch is interpolated across unvoiced frames.
    """
    lags = np.arange(rate // _MAX_PITCH_HZ - 1, rate // _MIN_PITCH_HZ + 2)
    autocorrelation = fft.irfft(power)
    normalized = (
        autocorrelation[:, lags]
        / (autocorrelation[:, :1] + 1e-12)
        / _compute_window_autocorrelation(rate)[lags]
    )
    left, centre, right = normalized[:, :-2], normalized[:, 1:-1], normalized[:, 2:]
    # Every multiple of the period is a peak too, so longer lags are penalized.
    peak_strength = np.where(
        (centre > left) & (centre >= right), centre - _OCTAVE_COST * np.log2(lags[1:-1]), -9
    )
    frame_indices, peak_indices = np.arange(len(power)), peak_strength.argmax(axis=1)
    left, centre, right = (
        left[frame_indices, peak_indices],
        centre[frame_indices, peak_indices],
        right[frame_indices, peak_indices],
    )
    lag_offset = np.clip((right - left) / (2 * np.maximum(2 * centre - left - right, 1e-9)), -0.5, 0.5)
    pitch_hz = rate / (lags[peak_indices + 1] + lag_offset)
    periodicity = np.clip(centre + (right - left) * lag_offset / 4, 0, 1) * (
        peak_strength[frame_indices, peak_indices] > -9
    )
    is_voiced = periodicity > _VOICING_THRESHOLD
    if is_voiced.any():
        pitch_hz = np.interp(frame_indices, frame_indices[is_voiced], pitch_hz[is_voiced])
    return pitch_hz, periodicity


@cache
def _compute_window_autocorrelation(rate: int) -> Floats:
    """Return the autocorrelation of the Hann window at `rate` Hz, normalized to 1 at lag 0."""
    autocorrelation: Floats = fft.irfft(
        compute_power_spectrogram(np.ones((1, len(build_hann_window(rate)))), rate=rate)
    )[0]
    return autocorrelation / float(autocorrelation[0])
