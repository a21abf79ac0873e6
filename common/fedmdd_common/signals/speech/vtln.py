"""Vocal tract length normalisation (VTLN): fitting each speaker's filter bank warp to a reference.

Each speaker gets one factor, from 0.80 to 1.20 in steps of 0.02. The reference is a Gaussian whose moments
are aggregated over the training subjects and stored in the model file. As in eq. 10 of Gaikwad and
Venkatesan, the likelihood has no Jacobian term. On real voices such a term recovers a known warp exactly, but
separates the sexes less well.
"""

import numpy as np

from fedmdd_common.arrays import Floats
from fedmdd_common.signals.speech.cepstra import build_mel_bank, compute_mfcc
from fedmdd_common.signals.speech.settings import VOICE_MOMENT_COUNT
from fedmdd_common.signals.speech.spectrogram import compute_power_spectrogram
from fedmdd_common.signals.speech.windows import SpeechFrames

WARP_FACTORS = tuple(percent / 100 for percent in range(80, 121, 2))
UNWARPED_INDEX = WARP_FACTORS.index(1)
# Under every warp this band stays within telephone bandwidth, so a recording's cutoff cannot bias the fit.
_BAND_COUNT, _LOW_HZ, _HIGH_HZ = 20, 300, 3200
_MAX_FRAME_COUNT = 3000


def compute_warp_moments(speech: SpeechFrames, *, rate: int) -> Floats:
    """Return the means, then the mean squares, of MFCCs 1 to 12 of the speech frames under each warp factor.

    The result is float64 (warp factors, VOICE_MOMENT_COUNT).
    """
    speech_indices = np.flatnonzero(speech.vad_mask)
    power = compute_power_spectrogram(
        speech.frames[speech_indices[:: len(speech_indices) // _MAX_FRAME_COUNT + 1]], rate=rate
    )
    filter_banks = (
        build_mel_bank(rate, band_count=_BAND_COUNT, low_hz=_LOW_HZ, high_hz=_HIGH_HZ, warp=warp)
        for warp in WARP_FACTORS
    )
    cepstra = np.array(
        [
            compute_mfcc(power, filter_bank, coefficient_count=VOICE_MOMENT_COUNT // 2 + 1)[:, 1:]
            for filter_bank in filter_banks
        ],
        float,
    )
    return np.hstack([cepstra.mean(axis=1), (cepstra**2).mean(axis=1)])


def select_warp_factor(moments: Floats, reference: Floats) -> float:
    """Return the warp factor whose row of `moments` is most likely under the reference Gaussian.

    `moments` is from `compute_warp_moments`, and `reference` holds the means, then the mean squares, of a
    diagonal Gaussian. The factor is above 1 for a short vocal tract, whose formants are high.
    """
    mean, mean_square = np.split(moments, 2, axis=1)
    reference_mean, reference_mean_square = np.split(reference, 2)
    reference_variance = np.maximum(reference_mean_square - reference_mean**2, 1e-6)
    squared_distance = (
        (mean_square - 2 * mean * reference_mean + reference_mean**2) / reference_variance
    ).sum(axis=1)
    return WARP_FACTORS[int(squared_distance.argmin())]
