"""The features of one window of speech, in the order of `names.get_feature_names`."""

import numpy as np

from fedmdd_common.arrays import Floats
from fedmdd_common.signals.speech.cepstra import (
    MEL_BAND_COUNT,
    build_mel_bank,
    compute_deltas,
    compute_mfcc,
    compute_sdcc,
)
from fedmdd_common.signals.speech.names import compute_quantile_levels
from fedmdd_common.signals.speech.prosody import estimate_pitch
from fedmdd_common.signals.speech.settings import HOP_SECONDS, SpeechSettings
from fedmdd_common.signals.speech.spectrogram import compute_power_spectrogram, compute_rms

# About 80 dB below the mean bin of speech at unit power. Lower values are gain-dependent rounding noise.
POWER_FLOOR = 1e-6


def compute_window_features(
    frames: Floats, pause_fractions: Floats, *, settings: SpeechSettings, warp: float = 1.0
) -> Floats:
    """Return the features of one window of speech `frames` (frames, samples), pooled over time.

    The result is (settings.frames, features) of interval means if `settings.layout` is "sequence", one row of
    those means if it is "flat", and one row of each feature's quantiles if it is "quantiles".
    `pause_fractions` (frames,) is the fraction of silence around each frame, and `warp` is the VTLN warp
    factor.
    """
    frame_features = compute_frame_features(frames, pause_fractions, settings=settings, warp=warp)
    if settings.layout == "quantiles":
        return _compute_quantiles(frame_features, settings.frames).reshape(1, -1)
    pooled = _pool_frames(frame_features, settings)
    return pooled if settings.layout == "sequence" else pooled.T.reshape(1, -1)


def compute_frame_features(
    frames: Floats, pause_fractions: Floats, *, settings: SpeechSettings, warp: float = 1.0
) -> Floats:
    """Return the features of each frame, float32 (frames, features).

    `frames` is (frames, samples) of speech at unit power, `pause_fractions` (frames,) is the fraction of
    silence around each frame, and `warp` is the VTLN warp factor.
    """
    rate = settings.sample_rate
    power = compute_power_spectrogram(frames, rate=rate)
    np.maximum(power, POWER_FLOOR, out=power)
    filter_bank = build_mel_bank(rate, band_count=MEL_BAND_COUNT, low_hz=0, high_hz=rate / 2, warp=warp)
    cepstra = compute_mfcc(power, filter_bank, coefficient_count=settings.mfccs)
    columns = [cepstra]
    if settings.features == "voice":
        columns += [*_compute_prosodic_cues(frames, power, cepstra, rate), pause_fractions]
    elif settings.features == "all":
        # numba and librosa are slow to import.
        from fedmdd_common.signals.speech.descriptors import compute_descriptors

        columns += [
            *compute_deltas(cepstra),
            compute_sdcc(cepstra),
            *compute_descriptors(frames, power, rate=rate),
        ]
    return np.vstack([column.T for column in columns], dtype=np.float32).T


def _compute_prosodic_cues(frames: Floats, power: Floats, cepstra: Floats, rate: int) -> list[Floats]:
    """Return log pitch, its change, harmonicity, energy and spectral change, each as (frames,)."""
    pitch_hz, periodicity = estimate_pitch(power, rate=rate)
    octaves = np.log2(pitch_hz / 55)
    # Pooling smooths away the changes from one frame to the next, so they are features of their own.
    return [
        octaves,
        np.minimum(12 * np.abs(np.gradient(octaves)), 2),
        np.log((periodicity + 0.01) / (1.01 - periodicity)),
        20 * np.log10(compute_rms(frames) + 1e-3),
        np.abs(np.gradient(cepstra[:, 1:], axis=0)).mean(axis=1),
    ]


def _pool_frames(frame_features: Floats, settings: SpeechSettings) -> Floats:
    """Return the means of `frame_features` (frames, features) over `settings.frames` equal intervals.

    A short window is tiled to full length, since padding would reveal its length.
    """
    window_frame_count = round(settings.window_seconds / HOP_SECONDS)
    edges = np.arange(settings.frames + 1) * window_frame_count // settings.frames
    sums = np.add.reduceat(frame_features[np.arange(window_frame_count) % len(frame_features)], edges[:-1])
    means: Floats = sums / np.diff(edges)[:, None]
    return means


def _compute_quantiles(frame_features: Floats, quantile_count: int) -> Floats:
    """Return the quantiles of each column of `frame_features`, as (features, quantile_count).

    One sort for all levels is several times as fast as `numpy.quantile`.
    """
    quantiles: Floats = np.sort(frame_features.T)[
        :, (compute_quantile_levels(quantile_count) * len(frame_features)).astype(int)
    ]
    return quantiles
