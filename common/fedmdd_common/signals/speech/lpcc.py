"""Linear prediction cepstral coefficients (LPCCs).

They use the autocorrelation method, not Burg's as librosa does, so that they can reuse the spectrogram.
"""

from functools import cache

import numpy as np

from fedmdd_common.arrays import Floats
from fedmdd_common.runtime.jit import jit_compile
from fedmdd_common.signals.speech.names import LPC_ORDER
from fedmdd_common.signals.speech.spectrogram import compute_bin_frequencies


def compute_lpcc(power: Floats, *, rate: int) -> Floats:
    """Return LPCCs 1 to 13, as (frames, 13), from the spectrogram `power` (frames, bins) at `rate` Hz."""
    # Double precision and faint white noise keep a band-limited recording well conditioned.
    autocorrelations = power.astype(float) @ _build_cosine_basis(rate)
    autocorrelations[:, 0] *= 1 + 1e-6
    cepstra: Floats = _compute_all_pole_cepstra(autocorrelations)
    return cepstra


@cache
def _build_cosine_basis(rate: int) -> Floats:
    """Return the matrix (bins, lags) that maps a one-sided power spectrum to its unscaled autocorrelation."""
    cosines: Floats = np.cos(
        2 * np.pi / rate * np.outer(compute_bin_frequencies(rate), np.arange(LPC_ORDER + 1))
    )
    cosines[1:-1] *= 2
    return cosines


@jit_compile()
def _compute_all_pole_cepstra(autocorrelations: Floats) -> Floats:
    """Return the cepstra (frames, order) of all-pole models fitted to `autocorrelations` (frames, order + 1).

    The Levinson-Durbin recursion gives the predictor, and a second recursion converts it to the cepstrum.
    """
    order = autocorrelations.shape[1] - 1
    cepstra = np.empty((len(autocorrelations), order))
    predictor, previous_predictor = np.empty(order), np.empty(order)
    for frame, autocorrelation in enumerate(autocorrelations):
        prediction_error = autocorrelation[0]
        for n in range(order):
            residual_correlation = autocorrelation[n + 1]
            for k in range(n):
                residual_correlation -= predictor[k] * autocorrelation[n - k]
                previous_predictor[k] = predictor[k]
            predictor[n] = residual_correlation / prediction_error
            prediction_error *= 1 - predictor[n] ** 2
            for k in range(n):
                predictor[k] -= predictor[n] * previous_predictor[n - 1 - k]
        for n in range(order):
            weighted_sum = 0.0
            for k in range(n):
                weighted_sum += (k + 1) * cepstra[frame, k] * predictor[n - 1 - k]
            cepstra[frame, n] = predictor[n] + weighted_sum / (n + 1)
    return cepstra
