"""Content checks: whether a recording holds speech, and whether its channels hold the same voice."""

import numpy as np

from fedmdd_common.arrays import Floats
from fedmdd_common.errors import FedmddError

_BLOCK_SECONDS = 0.1
_MIN_DISTINCT_VALUE_COUNT = 12  # any voice has at least this many, even at 8 bits
_MAX_STEADY_RANGE_DB = 3
_TURN_TAKING_THRESHOLD_DB = 10


def require_sound(samples: Floats) -> None:
    """Raise FedmddError if one channel's `samples` take only a few distinct values around their peak.

    A muted microphone records only the converter's least significant bits.
    """
    peak_index = int(np.abs(samples).argmax())
    if len(np.unique(samples[max(peak_index - 2000, 0) : peak_index + 2000])) < _MIN_DISTINCT_VALUE_COUNT:
        raise FedmddError("is nearly silent, and holds no speech. The microphone may have been muted.")


def require_speech(samples: Floats, rate: float) -> None:
    """Raise FedmddError if one channel's `samples` at `rate` Hz hold only mains hum or steady noise.

    The only speech with so steady a level is a sustained vowel, whose harmonics are not those of the mains.
    """
    levels_db = _compute_block_levels(samples[None], rate)[0]
    if len(levels_db) < 10 or np.ptp(np.quantile(levels_db, (0.02, 0.98))) > _MAX_STEADY_RANGE_DB:
        return
    segment = samples[: round(10 * rate)].astype(float)
    power, frequencies_hz = (
        np.abs(np.fft.rfft((segment - segment.mean()) * np.hanning(len(segment)))) ** 2,
        np.fft.rfftfreq(len(segment), 1 / rate),
    )
    for mains_hz in (50, 60):
        harmonic_numbers = np.rint(frequencies_hz / mains_hz)
        mains_bin_mask = (harmonic_numbers > 0) & (
            np.abs(frequencies_hz - harmonic_numbers * mains_hz)
            <= np.minimum(0.7 + 0.1 * harmonic_numbers, 2)
        )
        if (
            power[mains_bin_mask].sum() > 0.8 * power.sum()
            and np.ptp(np.quantile(levels_db, (0.02, 0.98))) < 1
        ):
            raise FedmddError(f"holds only mains hum at {mains_hz} Hz, and no speech.")
    # In steady noise, bin power is exponentially distributed, so no bin is far above its band's median.
    voice_band_power = power[(frequencies_hz > 70) & (frequencies_hz < 1000)]
    bands = np.array_split(voice_band_power, 6)
    if max(band.max() / (np.median(band) + 1e-300) for band in bands) < 40:
        raise FedmddError("holds only steady noise, and no speech.")


def has_different_voices(samples: Floats, rate: float) -> bool:
    """Return whether the channels of `samples` (channels, samples) at `rate` Hz hold different speakers.

    With one speaker, the level difference between channels is constant. With two, it alternates.
    """
    levels_db = _compute_block_levels(samples, rate)
    levels_db = levels_db[levels_db.max(axis=1, initial=-np.inf) > levels_db.max(initial=-np.inf) - 30]
    if len(levels_db) < 2:
        return False
    active_block_mask = (levels_db > levels_db.max(axis=1, keepdims=True) - 15).any(axis=0)
    relative_levels_db = (
        levels_db[:, active_block_mask] - levels_db[levels_db.max(axis=1).argmax(), active_block_mask]
    )
    return bool(
        np.ptp(np.quantile(relative_levels_db, (0.1, 0.9), axis=1), axis=0).max() > _TURN_TAKING_THRESHOLD_DB
    )


def _compute_block_levels(samples: Floats, rate: float) -> Floats:
    """Return the power in dB of each 0.1 s block of `samples` (channels, samples), as (channels, blocks)."""
    block_length = max(round(_BLOCK_SECONDS * rate), 1)
    blocks = samples[:, : samples.shape[1] // block_length * block_length].reshape(
        len(samples), samples.shape[1] // block_length, block_length
    )
    levels_db: Floats = 10 * np.log10(blocks.var(axis=2) + 1e-20)
    return levels_db
