"""Checks of a summary: whether a recording can be EEG, and which parts reveal other equipment."""

import math

import numpy as np

from fedmdd_common.arrays import Floats
from fedmdd_common.signals.eeg.names import get_frequency_bands
from fedmdd_common.signals.eeg.settings import EegSettings

# With fewer electrodes there are too few pairs to distinguish a covariance pattern from chance.
_MIN_ELECTRODE_COUNT = 8
_MIN_BAND_CORRELATION = 0.15


def get_implausibility_reason(summary: Floats, settings: EegSettings) -> str | None:
    """Return the reason that a subject's recordings resemble noise and not EEG, or else None.

    `summary` (n_segments, 1, n_features) has the log covariances between electrodes in each frequency band.
    Volume conduction is the same in every band, so the bands' covariance patterns correlate in EEG but not in
    noise. Return None if there are too few electrodes or bands to tell.
    """
    if len(settings.channels) < _MIN_ELECTRODE_COUNT or len(get_frequency_bands(settings)) < 2:
        return None
    rows, columns = np.triu_indices(len(settings.channels))
    off_diagonals = _split_covariances(summary.mean(axis=(0, 1)), settings)[:, rows != columns]
    mean_correlation = np.asarray(np.corrcoef(off_diagonals))[np.triu_indices(len(off_diagonals), 1)].mean()
    return "its electrodes are unrelated, as in noise" if mean_correlation < _MIN_BAND_CORRELATION else None


def split_summary(summary: Floats, settings: EegSettings) -> list[Floats]:
    """Return the part of a standardised `summary` (n_features,) that the frequency bands share, and the rest.

    Another cap or reference changes the covariances alike in every band, and another filter changes one band.
    """
    if len(by_band := _split_covariances(summary, settings)) < 2:
        return [summary]
    return [by_band.mean(axis=0), by_band - by_band.mean(axis=0)]


def _split_covariances(summary: Floats, settings: EegSettings) -> Floats:
    """Return the log covariances (n_bands, n_pairs) with which `summary` (n_features,) starts."""
    band_count, pair_count = len(get_frequency_bands(settings)), math.comb(len(settings.channels) + 1, 2)
    return summary[: band_count * pair_count].reshape(band_count, pair_count)
