"""The coarse EEG input for private training: log power per frequency band and scalp region."""

import functools

import numpy as np

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.signals.eeg.names import compute_filter_edges, get_frequency_bands
from fedmdd_common.signals.eeg.settings import EegSettings
from fedmdd_common.signals.signal import CoarseInput

_LOG_POWER_STD = 0.5  # the approximate standard deviation of log power across subjects
# Electrode name prefixes of each scalp region. The first match applies; the last region is posterior.
_REGION_PREFIXES = (("FP", "AF"), ("T", "F7", "F8", "P7", "P8"), ("F",), ("C",), ("",))


@functools.lru_cache(maxsize=8)
def build_coarse_input(settings: EegSettings) -> CoarseInput | None:
    """Return the projection that averages log power within each scalp region and frequency band.

    The prior mean is a 1/f spectrum. Return None unless `settings.features` is "scalp" and `settings.scale`
    is "relative".
    """
    if settings.features != "scalp" or settings.scale != "relative":
        return None
    centres_hz = compute_filter_edges(settings)[1:-1]
    band_indices = np.digitize(centres_hz, [high_hz for _, high_hz in get_frequency_bands(settings)[:-1]])
    region_indices = [
        [name.upper().startswith(prefixes) for prefixes in _REGION_PREFIXES].index(True)
        for name in settings.channels
    ]
    pink_noise_log_power = np.log(centres_hz).mean() - np.log(centres_hz)
    projection = (
        np.kron(_build_averaging_matrix(np.array(region_indices)), _build_averaging_matrix(band_indices))
        / _LOG_POWER_STD
    )
    return CoarseInput(projection, np.tile(pink_noise_log_power, len(region_indices)))


def _build_averaging_matrix(group_indices: Array) -> Floats:
    """Return the (n_groups, n_values) matrix that averages the values that share a group index."""
    membership = np.unique(group_indices)[:, None] == group_indices
    averaging_matrix: Floats = membership / membership.sum(axis=1, keepdims=True)
    return averaging_matrix
