"""A differentially private linear model, fitted from one noisy difference between the class means.

Noise grows with the dimension and with the number of released sums. So each subject is reduced to a few dozen
values, whose approximate mean and scale are public, and the budget is spent on three sums instead of thirty
rounds.
"""

import math

import numpy as np

from fedmdd_common.arrays import Floats
from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.config.study import Study
from fedmdd_common.signals import SIGNALS
from fedmdd_common.signals.signal import CoarseInput

# A subject's offset from the centre is clipped to a root mean square of this many standard deviations.
CENTRING_RADII = (1.0, 0.6)
CONTRAST_RADIUS = 0.5


def require_coarse_input(study: Study, signal: str) -> CoarseInput:
    """Return the fixed projection of the features of `signal` to a few dozen values, under `study`.

    It is used by one-release private training. The function asserts that the signal has one.
    """
    coarse_input = SIGNALS[signal].build_coarse_input(study.get_signal_settings(signal))
    assert coarse_input  # `study.uses_one_release` requires one for every signal
    return coarse_input


def compute_clipped_offset(values: Floats, centre: Floats, radius: float) -> Floats:
    """Return `values - centre` (n_values,), clipped to a root mean square of `radius` and then rescaled.

    The scale is such that the L2 norm is at most 1.
    """
    offset: Floats = values - centre
    return offset / max(float(np.linalg.norm(offset)), radius * math.sqrt(len(offset)))


def compute_balancing_weights(fitted: FittedStudy) -> Floats:
    """Return a weight (n_classes,) of at most 1 for the subjects of each class, inverse to its size.

    With these weights, the centre lies midway between the class means.
    """
    counts = np.maximum(fitted.class_counts, 1)
    weights: Floats = counts.min() / counts
    return weights


def build_class_codes(class_count: int) -> Floats:
    """Return a unit vector for each class, (class_count, class_count - 1), such that their sum is zero.

    They are the vertices of a regular simplex: +1 and -1 for two classes.
    """
    basis = np.linalg.qr((np.eye(class_count) - 1 / class_count)[:, :-1]).Q
    codes: Floats = basis / np.linalg.norm(basis, axis=1, keepdims=True)
    return codes
