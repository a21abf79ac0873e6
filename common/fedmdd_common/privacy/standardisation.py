"""Estimating each feature's mean and standard deviation from clipped, noised sums.

A clipping radius must not come from the data without noise, and a feature's unit is unknown. So the estimates
are refined in steps, as in CoinPress (Biswas et al., 2020). In each step a subject contributes values
relative to the current estimates, whose typical size is therefore known in advance.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from fedmdd_common.arrays import Floats
from fedmdd_common.privacy.calibration import Calibration, calibrate_features

# The geometric mean of √(z² + _SPREAD_FLOOR²) is about this, for a standard normal z.
_SPREAD_FLOOR, _NORMAL_SPREAD = 0.2, 0.72
_MAX_LOG_RATIO = 20.0
_MIN_SCALE = 1e-3
_MAX_MAGNITUDE_STEP_COUNT, _MAX_CENTRING_STEP_COUNT = 3, 8
# A "magnitude" step is repeated while its result is at least this fraction of its clipping radius.
_SATURATED_FRACTION = 0.6
# The means have converged once no step exceeds this many scales, beyond what the noise explains.
_CONVERGED_STEP = 0.6
# A scale includes the error of its mean. So while the log scales fall by this much, the means still improve.
_CONVERGED_LOG_SCALE_CHANGE = 0.1


@dataclass(frozen=True)
class Step:
    """One noised sum, which refines one of the `Estimates`."""

    refines: Literal["unit", "magnitude", "mean", "scale", "frame_std"]
    clip_rms: float  # a subject's values are clipped to this root mean square
    noise_ratio: float  # see `calibrate_features`

    def calibrate(self, feature_count: int, subject_count: float) -> Calibration:
        """Return the clipping and noise of this step, for `feature_count` features of `subject_count`
        subjects.
        """
        clip_norm = self.clip_rms * math.sqrt(feature_count)
        return calibrate_features(clip_norm, feature_count, subject_count, self.noise_ratio)


# A request's round is an index into these. The steps with wide radii reveal little beyond the unit of a
# feature.
STEPS = (
    Step("unit", 6, 0.5),
    Step("unit", 2, 0.5),
    *(Step("magnitude", 2, 0.95),) * _MAX_MAGNITUDE_STEP_COUNT,
    *(Step("mean", 1.1, 1.1), Step("scale", 0.8, 1.4)) * _MAX_CENTRING_STEP_COUNT,
    Step("frame_std", 2, 1.4),
    Step("frame_std", 0.7, 1.4),
)


@dataclass(frozen=True)
class Estimates:
    """The current estimates (n_features,) of a model input's standardisation."""

    unit: Floats  # for a table: the typical absolute value of each column. See `compress_values`.
    mean: Floats
    scale: Floats  # the standard deviation of the window means
    frame_std: Floats  # the standard deviation within a window

    @classmethod
    def create_initial(cls, feature_count: int) -> "Estimates":
        """Return means of 0, and units and standard deviations of 1."""
        ones = np.ones(feature_count)
        return cls(ones, 0 * ones, ones, ones)

    def to_array(self) -> Floats:
        """Return the estimates as (4, n_features), in the order of the fields."""
        return np.array([self.unit, self.mean, self.scale, self.frame_std])

    def compute_contribution(self, step: Step, moments: Floats) -> Floats:
        """Return one subject's values (n_features,) for `step`, which are 0 where a value is missing.

        `moments` (3, n_features) is the subject's `compute_window_moments`. A "unit" step takes them of the
        raw table values.
        """
        mean, mean_square, frame_variance = moments
        if step.refines == "mean":
            return np.asarray(np.nan_to_num((mean - self.mean) / self.scale, posinf=0, neginf=0))
        if step.refines == "unit":
            ratios = np.where(mean == 0, 1, np.abs(mean) / self.unit)
        elif step.refines == "frame_std":
            ratios = np.sqrt(frame_variance) / self.frame_std
        else:
            squares = ((mean - self.mean) ** 2 + np.maximum(mean_square - mean**2, 0)) / self.scale**2
            floor = _SPREAD_FLOOR if step.refines == "scale" else _MIN_SCALE
            ratios = np.sqrt(squares + floor**2) / _NORMAL_SPREAD
        log_ratios = np.log(np.maximum(ratios, math.exp(-_MAX_LOG_RATIO)))
        return np.asarray(np.nan_to_num(np.minimum(log_ratios, _MAX_LOG_RATIO)))

    def apply_step(self, step: Step, average: Floats, noise_std: Floats | float) -> "Estimates":
        """Return the estimates refined by `average` (n_features,), the noisy mean of the subjects'
        contributions.

        `noise_std` is the standard deviation of the noise in `average`. The greater it is, the smaller the
        change.
        """
        noise_variance = float(np.mean(np.square(noise_std)))
        change = average / (1 + noise_variance / step.clip_rms**2)
        if step.refines == "mean":
            # The scale measured the distance from the previous mean, and the step removes part of it.
            remaining_variance = np.clip(1 - np.mean(change**2) + 2 * noise_variance, 0.2, 1)
            return replace(
                self, mean=self.mean + self.scale * change, scale=self.scale * math.sqrt(remaining_variance)
            )
        factors = np.exp(_shrink_towards_mean(change, noise_variance))
        if step.refines == "unit":
            return replace(self, unit=self.unit * factors)
        if step.refines == "frame_std":
            return replace(self, frame_std=np.maximum(self.frame_std * factors, _MIN_SCALE))
        scale = np.maximum(self.scale * factors, _MIN_SCALE)
        return replace(self, scale=scale, frame_std=scale)


def has_converged(step: Step, average: Floats, noise_std: Floats | float) -> bool:
    """Return whether the `average` (n_features,) of `step`, with `noise_std`, calls for no more of
    its kind.
    """
    mean_square = np.mean(np.square(average) - np.square(noise_std))
    if step.refines == "magnitude":
        return bool(mean_square < (_SATURATED_FRACTION * step.clip_rms) ** 2)
    largest_noise = np.multiply(noise_std, math.sqrt(2 * math.log(len(average))))
    is_every_value_small = (np.abs(average) < _CONVERGED_STEP + largest_noise).all()
    return bool(step.refines == "mean" and mean_square < _CONVERGED_STEP**2 and is_every_value_small)


def have_scales_converged(previous: Estimates, current: Estimates) -> bool:
    """Return whether the scales stopped shrinking between the `previous` and the `current` estimates."""
    return bool(np.log(previous.scale / current.scale).mean() < _CONVERGED_LOG_SCALE_CHANGE)


def _shrink_towards_mean(values: Floats, noise_variance: float) -> Floats:
    """Return the James-Stein estimate of `values` (n_features,), each of which has `noise_variance`."""
    if len(values) < 4:
        return values
    weight = max(0.2, 1 - noise_variance / max(float(values.var()), 1e-12))
    shrunk: Floats = values.mean() + weight * (values - values.mean())
    return shrunk
