"""A cohort's description as a site releases it with noise, and its reconstruction from the noisy total.

A covariate is scaled from its possible range to between -1 and 1. A first sum gives each class's mean, and a
second the squared deviations from it. Differences in age and sex between sites are not tested.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from fedmdd_common.arrays import Floats
from fedmdd_common.config.covariates import BINARY_RANGE
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.description.sums import (
    FLOW_STEPS,
    get_covariate_ranges,
    get_sum_shapes,
    stack_covariates,
)
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.privacy.calibration import (
    EXACT,
    MIN_FEATURE_SUBJECTS,
    Calibration,
    calibrate_count,
    calibrate_metric,
)
from fedmdd_common.statistics.site_stratified import MAX_CONTRAST
from fedmdd_common.tasks.task import get_labels

# See `calibrate_metric`. With 54 subjects, the noise is about half of a class mean's standard error.
_AGE_PRECISION, _BINARY_PRECISION, _OTHER_PRECISION = 9, 0.75, 5
_RANK_PRECISION = 3
_MAX_DEVIATION = 0.85
# These describe a site as a whole, so no noise can cover them, and `privacy.epsilon` leaves them out.
_SITE_FIELDS = ("between", "association scales", "equipment", "fingerprint")
_Field = tuple[tuple[int, ...], Calibration]


def get_fields(study: Study, signals: Sequence[str]) -> dict[str, _Field]:
    """Return the shape and the calibration of each array of `bound_site_sums`, by name."""
    shapes, class_count, ranges = (
        get_sum_shapes(study, signals),
        len(study.classes),
        get_covariate_ranges(study),
    )
    fields = {
        "flow": (shapes["flow"], calibrate_count(math.sqrt(2))),
        "by_class": (shapes["by_class"], calibrate_count()),
        "by_signal": (shapes["by_signal"], calibrate_count(math.sqrt(len(signals)))),
        "known": ((len(ranges), class_count), calibrate_count(math.sqrt(len(ranges)))),
    }
    for name, bounds in ranges.items():
        precision = _BINARY_PRECISION if bounds == BINARY_RANGE else _OTHER_PRECISION
        calibration = calibrate_metric(
            1, _AGE_PRECISION if name == "age" else precision, MIN_FEATURE_SUBJECTS
        )
        fields[f"{name} sums"] = (class_count,), calibration
    if study.has_epsilon:
        return fields
    # Changing one subject's value moves each statistic by at most twice their contrast.
    calibration = calibrate_metric(MAX_CONTRAST, _RANK_PRECISION, MIN_FEATURE_SUBJECTS)
    fields["associations"] = shapes["associations"], calibration.repeat(math.prod(shapes["associations"]))
    fields["covariate sites"] = (len(ranges),), EXACT
    return fields | {name: (shapes[name], EXACT) for name in _SITE_FIELDS}


def get_deviation_field(study: Study) -> _Field:
    """Return the shape (n_covariates, n_classes) and the calibration of `sum_squared_deviations`."""
    calibration = calibrate_metric(1 if study.has_epsilon else 0.5, 28, MIN_FEATURE_SUBJECTS)
    covariate_count = len(get_covariate_ranges(study))
    return (covariate_count, len(study.classes)), calibration.repeat(covariate_count)


def bound_site_sums(
    exact_sums: Mapping[str, Floats],
    subjects: Sequence[PreparedSubject],
    study: Study,
    signals: Sequence[str],
) -> dict[str, Floats]:
    """Return the arrays of `get_fields`, from the `compute_site_sums` of `subjects`, which are
    `exact_sums`.
    """
    values, one_hot_labels = (
        _scale_covariates(subjects, study),
        np.eye(len(study.classes))[get_labels(subjects)],
    )

    sums = dict(exact_sums) | {"known": exact_sums["details"][0]}
    sums["covariate sites"] = np.sign(sums["known"].sum(axis=1))
    sums["between"] = exact_sums["between"] * (np.arange(exact_sums["between"].shape[1]) < len(study.classes))
    if study.has_epsilon:  # one subject can have any number of recordings
        sums["flow"] = exact_sums["flow"] * ["recordings" not in step for step in FLOW_STEPS]
    for name, row in zip(get_covariate_ranges(study), values, strict=True):
        sums[f"{name} sums"] = np.nan_to_num(row) @ one_hot_labels
    return {name: sums[name] for name in get_fields(study, signals)}


def sum_squared_deviations(subjects: Sequence[PreparedSubject], means: Floats, study: Study) -> Floats:
    """Return the clamped squared deviations from `means`, summed by covariate and class, each at most 1."""
    labels = get_labels(subjects)
    squares = np.minimum(
        np.square((_scale_covariates(subjects, study) - means[:, labels]) / _MAX_DEVIATION), 1
    )
    sums: Floats = np.nan_to_num(squares) @ np.eye(means.shape[1])[labels]
    return sums


def estimate_means(total: Mapping[str, Floats], study: Study) -> Floats:
    """Return the scaled covariates' means (n_covariates, n_classes), from the `total` of
    `bound_site_sums`.
    """
    sums = np.array([total[f"{name} sums"] for name in get_covariate_ranges(study)])
    return np.asarray(np.clip(sums / np.maximum(total["known"], 1), -1, 1))


def reconstruct_sums(
    total: Mapping[str, Floats],
    deviations: Floats,
    noise: Mapping[str, float],
    study: Study,
    signals: Sequence[str],
) -> dict[str, Floats]:
    """Return estimates of the arrays of `compute_site_sums`, and any further arrays of `total`.

    `total` is that of `bound_site_sums`, with the `noise` std by name, and `deviations` that of
    `sum_squared_deviations`. A noisy count is 0 unless it exceeds twice its noise, except for a class's.
    """
    sums = {name: np.zeros(shape) for name, shape in get_sum_shapes(study, signals).items()} | dict(total)
    for name in ("flow", "known", "by_signal", "by_class"):
        min_count = 0 if name.startswith("by_") else 2 * noise.get(name, 0)
        sums[name] = np.where(total[name] > min_count, total[name], 0).round()
    counts, scaled_means = sums["known"], estimate_means(total, study)
    if "covariate sites" in total:  # a count of 1 is suppressed, like any small one
        counts = np.where(
            total["covariate sites"][:, None] < study.privacy.min_sites - 0.5, np.sign(counts), counts
        )
    scaled_variances = np.maximum(deviations, 0) / np.maximum(counts, 1) * _MAX_DEVIATION**2
    ranges = np.array(list(get_covariate_ranges(study).values()))
    is_binary, half_ranges = (ranges == BINARY_RANGE).all(axis=1), np.diff(ranges) / 2
    scaled_variances[is_binary] = 1 - scaled_means[is_binary] ** 2
    means = ranges[:, :1] + (scaled_means + 1) * half_ranges
    sums["details"] = counts * np.array(
        [np.ones_like(means), means, means**2 + scaled_variances * half_ranges**2]
    )
    return sums


def _scale_covariates(subjects: Sequence[PreparedSubject], study: Study) -> Floats:
    """Return the covariates (n_covariates, n_subjects) scaled to between -1 and 1, with NaN if missing."""
    ranges = np.array(list(get_covariate_ranges(study).values()))
    return np.asarray(
        np.clip(2 * (stack_covariates(subjects, study) - ranges[:, :1]) / np.diff(ranges) - 1, -1, 1)
    )
