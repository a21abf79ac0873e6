"""Removing blinks by regression (Gratton et al., 1983), with the prefrontal electrodes in place of an EOG."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from fedmdd_common.arrays import Floats

_SMOOTHING_SECONDS, _MARGIN_SECONDS = 0.025, 0.25
_BLINK_Z_SCORE = 4.5


def regress_blinks(windows: Floats, channels: Sequence[str], rate: float) -> Floats:
    """Return `windows` (n_windows, n_channels, n_samples) at `rate` Hz without their blinks.

    The regressor is the smoothed prefrontal signal during blinks, and zero between them. So brain activity
    there is untouched, and a recording without blinks or prefrontal electrodes is returned as it is.
    """
    if not (indices := [index for index, name in enumerate(channels) if name.lower().startswith("fp")]):
        return windows
    ocular = ndimage.gaussian_filter1d(windows[:, indices].mean(axis=1), _SMOOTHING_SECONDS * rate)
    ocular -= np.median(ocular)
    is_peak = np.abs(ocular) > _BLINK_Z_SCORE * 1.4826 * np.median(np.abs(ocular))
    if not is_peak.any():
        return windows
    is_blink = ndimage.maximum_filter1d(is_peak, 2 * round(_MARGIN_SECONDS * rate) + 1)
    regressor = ocular * ndimage.uniform_filter1d(
        is_blink.astype(np.float32), round(_MARGIN_SECONDS * rate / 2)
    )
    coefficients = np.einsum("wcs,ws->c", windows, regressor) / np.square(regressor).sum()
    cleaned: Floats = windows - coefficients[:, None] * regressor[:, None]
    return cleaned
