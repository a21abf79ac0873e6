"""Separating two voices by independent component analysis (ICA)."""

import warnings

import numpy as np

from fedmdd_common.arrays import Floats

_MAX_FIT_SAMPLE_COUNT = 200_000
# Channels whose second principal component lies 40 dB below the first are copies of one microphone.
_MIN_EIGENVALUE_RATIO = 1e-4


def separate_sources(channels: Floats) -> tuple[Floats, Floats] | None:
    """Return two unit-variance sources (2, samples), and their mixing matrix (microphones, 2).

    Returns None if `channels` (microphones, samples) hold a single signal. The mix is assumed to have no
    delays or echoes.
    """
    subsample = channels[:, :: channels.shape[1] // _MAX_FIT_SAMPLE_COUNT + 1].T.astype(float)
    eigenvalues = np.linalg.eigvalsh(subsample.T @ subsample)
    if len(eigenvalues) < 2 or eigenvalues[-2] <= _MIN_EIGENVALUE_RATIO * eigenvalues[-1]:
        return None
    # Slow to import, and most recordings are mono.
    from sklearn.decomposition import FastICA
    from sklearn.exceptions import ConvergenceWarning

    with warnings.catch_warnings():
        # FastICA fails to converge only on nearly Gaussian sources, for which all rotations are equivalent.
        warnings.simplefilter("ignore", ConvergenceWarning)
        ica = FastICA(2, random_state=0).fit(subsample)
    return ica.components_.astype(np.float32) @ channels, ica.mixing_
