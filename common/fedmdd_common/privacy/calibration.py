"""How much noise a sum gets by default: a fixed fraction of its sampling error.

A sum over n subjects of d values with unit variance has a sampling error of √n in each value, and one subject
changes it by about √d. Noise of `ratio` times that error therefore has a privacy cost μ² of d / (ratio² n),
in terms of Gaussian differential privacy. It costs about the same accuracy at any size, and μ falls as n
grows.
"""

import math
from dataclasses import dataclass, replace

# A smaller cohort gets the noise of this many subjects. That also bounds what a false count can obtain.
MIN_FEATURE_SUBJECTS = 40
_MIN_METRIC_SUBJECTS = 8
_METRIC_NOISE_RATIO = 0.35


@dataclass(frozen=True)
class Calibration:
    """The sensitivity of one field of a sum, and the privacy cost of releasing it with the default noise."""

    sensitivity: float  # the bound on the L2 norm of one subject's contribution
    cost: float  # μ², which is (sensitivity / noise std)². For a count, its weight within the stage's budget.
    # If False, the statistic clamps each subject's terms itself, because it also compares subjects.
    needs_clipping: bool = True
    is_count: bool = False  # if so, the field gets noise only with `privacy.epsilon`

    def repeat(self, count: int) -> "Calibration":
        """Return the calibration of `count` such fields stacked, each with the same noise as this one."""
        return replace(self, sensitivity=self.sensitivity * math.sqrt(count), cost=self.cost * count)


# For a field that never gets noise: it is independent of the subjects, or is empty with `privacy.epsilon`.
EXACT = Calibration(0, 0, needs_clipping=False)


def calibrate_count(sensitivity: float = 1) -> Calibration:
    """Return the calibration of counts, which one subject changes by an L2 norm of at most `sensitivity`."""
    return Calibration(sensitivity, sensitivity**2, needs_clipping=False, is_count=True)


def calibrate_features(
    clip_norm: float, value_count: float, subject_count: float, ratio: float
) -> Calibration:
    """Return the calibration of a sum of `value_count` values that describe a subject, such as features.

    Each subject's vector is clipped to `clip_norm`. The noise is `ratio` times the sampling error of a sum
    over `subject_count` subjects whose vectors have that norm.
    """
    return Calibration(clip_norm, value_count / (ratio**2 * max(subject_count, MIN_FEATURE_SUBJECTS)))


def calibrate_metric(sensitivity: float, precision: float, subject_count: float) -> Calibration:
    """Return the calibration of a sum behind a metric of `subject_count` subjects, with clamped terms.

    `precision` is the squared ratio of `sensitivity` to one subject's typical deviation in one value. The
    noise is then about a third of the sampling error, which widens an interval by 6%.
    """
    cost = precision / (_METRIC_NOISE_RATIO**2 * max(subject_count, _MIN_METRIC_SUBJECTS))
    return Calibration(sensitivity, cost, needs_clipping=False)
