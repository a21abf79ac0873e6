"""Data augmentation of speech, for training."""

import numpy as np
import soxr

from fedmdd_common.arrays import Floats

# Tempo and pitch are themselves signs of depression, so the speed changes only slightly.
_SPEED_RANGE = (0.95, 1.05)
_SPECTRAL_TILT_RANGE = (-0.3, 0.3)
_SNR_DB_RANGE = (25, 45)


def augment_voice(voice: Floats, *, rate: int, rng: np.random.Generator) -> Floats:
    """Return a copy of `voice` (samples,) at `rate` Hz with random speed, spectral tilt and white noise.

    The tilt simulates another microphone, and the noise a noisier room.
    """
    augmented: Floats = soxr.resample(voice, rate * rng.uniform(*_SPEED_RANGE), rate)
    augmented[1:] += rng.uniform(*_SPECTRAL_TILT_RANGE) * augmented[:-1]
    noise = rng.standard_normal(len(augmented), np.float32)
    augmented += float(augmented.std()) * 10 ** (-rng.uniform(*_SNR_DB_RANGE) / 20) * noise
    return augmented
