"""The correction of intervals for cross-validation (Nadeau and Bengio, 2003).

Each subject is evaluated by one fold's model and trains all the others, so the folds' errors are correlated.
With k folds, the corrected variance is (1/k + n_test/n_train) times that of one fold's estimate, and so
1 + k/(k - 1) times the variance for independent errors. Repeats earn no reduction here, because the
uncorrected interval is already that of the mean over repeats.
"""

import math
from collections.abc import Callable
from typing import TypeVar

from fedmdd_common.statistics.records import Interval, Metrics, StratifiedMetrics
from fedmdd_common.statistics.titles import CLASSIFICATION_METRICS

_M = TypeVar("_M", bound=Metrics)
_UNBOUNDED_ERRORS = ("loss", "mean_absolute_error", "baseline_error")
_CORRELATIONS = ("correlation", "weighted_kappa")
_Transform = Callable[[float], float]


def widen_intervals(metrics: _M, fold_count: int, *, is_difference: bool = False) -> _M:
    """Return `metrics` with each interval corrected for a cross-validation of `fold_count` folds.

    A bounded metric is widened on a scale that stabilises its variance, unless `is_difference`.
    """
    factor = math.sqrt(1 + fold_count / (fold_count - 1))
    intervals = dict(metrics.intervals)
    for name in intervals:
        if estimate := metrics.get_estimate(name):
            intervals[name] = _widen_interval(*estimate, factor, *_get_transforms(name, is_difference))
    changes: dict[str, object] = {"intervals": intervals}
    if isinstance(metrics, StratifiedMetrics) and metrics.pooled:
        changes["pooled"] = widen_intervals(metrics.pooled, fold_count)
    return metrics.model_copy(update=changes)


def _widen_interval(
    value: float, interval: Interval, factor: float, transform: _Transform, inverse: _Transform
) -> Interval:
    low, high = (inverse(transform(value) + factor * (transform(end) - transform(value))) for end in interval)
    return min(low, value), max(high, value)


def _get_transforms(name: str, is_difference: bool) -> tuple[_Transform, _Transform]:
    """Return the variance-stabilising transformation of the metric `name`, and its inverse."""
    if not is_difference and name in _UNBOUNDED_ERRORS:
        return float, lambda value: max(value, 0)
    if not is_difference and name in (*CLASSIFICATION_METRICS, *_CORRELATIONS):
        low = -1 if name in _CORRELATIONS else 0
        return (
            lambda value: math.asin(math.sqrt(min(max((value - low) / (1 - low), 0), 1))),
            lambda angle: low + (1 - low) * math.sin(min(max(angle, 0), math.pi / 2)) ** 2,
        )
    return float, float
