"""Cepstral features: MFCCs and their deltas. Arrays are (frames, values)."""

import math
from functools import lru_cache

import numpy as np
from scipy import fft

from fedmdd_common.arrays import Floats
from fedmdd_common.signals.speech.names import SDCC_BLOCK_COUNT, SDCC_COEFFICIENT_COUNT
from fedmdd_common.signals.speech.spectrogram import compute_bin_frequencies

MEL_BAND_COUNT = 40
# About 60 dB below the mean band of speech at unit power: empty bands then hold no rounding noise.
_MEL_FLOOR = 1e-5
_SDCC_SHIFT = 3


def warp_frequencies(frequencies_hz: Floats, warp: float, *, nyquist_hz: float) -> Floats:
    """Return `frequencies_hz` multiplied by `warp` up to a knee, and linear from there to `nyquist_hz`.

    See Gaikwad and Venkatesan, eqs. 8 and 9.
    """
    knee_hz = 7 / 8 * nyquist_hz / max(warp, 1)
    return np.interp(frequencies_hz, (0, knee_hz, nyquist_hz), (0, warp * knee_hz, nyquist_hz))


@lru_cache(maxsize=128)
def build_mel_bank(rate: int, *, band_count: int, low_hz: float, high_hz: float, warp: float = 1.0) -> Floats:
    """Return unit-area triangular filters on the HTK mel scale, float32 (bins, band_count).

    The corners span `low_hz` to `high_hz`, and are then warped by `warp`. librosa's filter bank cannot be
    warped, and importing it takes about a second, which a study without a pretrained encoder avoids.
    """
    corners_hz = warp_frequencies(
        np.geomspace(700 + low_hz, 700 + high_hz, band_count + 2) - 700, warp, nyquist_hz=rate / 2
    )
    bin_frequencies = compute_bin_frequencies(rate)
    triangles = np.array(
        [np.interp(bin_frequencies, corners_hz[band : band + 3], (0, 1, 0)) for band in range(band_count)]
    )
    return np.ascontiguousarray(triangles.T * 2 / (corners_hz[2:] - corners_hz[:-2]), np.float32)


def compute_mfcc(power: Floats, filter_bank: Floats, *, coefficient_count: int) -> Floats:
    """Return mel-frequency cepstral coefficients 0 to `coefficient_count` - 1 of each frame, in dB.

    `power` is (frames, bins), and `filter_bank` is (bins, bands).
    """
    cepstra: Floats = fft.dct(np.log(np.maximum(power @ filter_bank, _MEL_FLOOR)), norm="ortho")
    return cepstra[:, :coefficient_count] * (10 / math.log(10))


def compute_deltas(cepstra: Floats) -> Floats:
    """Return the deltas and delta-deltas of `cepstra` (frames, values), as (2, frames, values).

    They are the first and second derivatives of a parabola fitted to the nine frames around each frame.
    """
    offsets = np.arange(-4, 5)
    neighbours = cepstra.take(offsets[:, None] + np.arange(len(cepstra)), axis=0, mode="clip")
    weights = np.array([offsets / 60, (3 * offsets**2 - 20) / 462], np.float32)
    return np.tensordot(weights, neighbours, 1)


def compute_sdcc(cepstra: Floats) -> Floats:
    """Return the shifted delta cepstra of `cepstra` (frames, values), as (frames, blocks * coefficients).

    The columns are ordered by block, then by coefficient. See Torres-Carrasquillo et al. (2002).
    """
    block_centres = np.arange(len(cepstra))[:, None] + _SDCC_SHIFT * np.arange(SDCC_BLOCK_COUNT)
    leading_cepstra = cepstra[:, :SDCC_COEFFICIENT_COUNT]
    # Indices wrap around, since the fraction of zero padding would reveal the window's length.
    differences: Floats = np.roll(leading_cepstra, -1, axis=0) - np.roll(leading_cepstra, 1, axis=0)
    return differences.take(block_centres, axis=0, mode="wrap").reshape(len(cepstra), -1)
