"""A zero-phase Butterworth band-pass filter of order 4.

`scipy.signal` takes over half a second to import. Only feature extraction imports this module, through
`Lazy`, so the server never loads it.
"""

import functools

import numpy as np
from scipy.signal import butter, sosfiltfilt

from fedmdd_common.arrays import Floats

_ORDER = 4
# Samples of odd reflection at each end: SciPy's default for this order. Stored models depend on it.
_PADDING_LENGTH = 27


def apply_bandpass(samples: Floats, *, rate: float, low_hz: float, high_hz: float) -> Floats:
    """Filter `samples` (..., n_samples) forwards and backwards, passing `low_hz` to `high_hz`.

    `rate` is the sampling rate in Hz. The result has the shape and dtype of `samples`.
    """
    sections = _design_filter(rate, low_hz, high_hz)
    # The filter rejects a constant offset only to rounding. Removing it first makes a flat channel exactly 0.
    without_offset = samples.astype(np.float64) - samples[..., :1]
    filtered: Floats = sosfiltfilt(sections, without_offset, padlen=_PADDING_LENGTH).astype(samples.dtype)
    return filtered


@functools.lru_cache(maxsize=8)
def _design_filter(rate: float, low_hz: float, high_hz: float) -> Floats:
    """Return the second-order sections (_ORDER, 6) of a Butterworth band-pass filter.

    It passes `low_hz` to `high_hz` at the sampling rate `rate` in Hz.
    """
    sections: Floats = butter(_ORDER, (low_hz, high_hz), "bandpass", output="sos", fs=rate)
    return sections
