"""Out-of-distribution (OOD) detection by a subject's distance from the training mean.

Each model input of a signal gives a distance: the mean square of the standardised features. A signal may
split its summary into parts that equipment affects differently, and each part then has its own distance.
Every limit is 2.33 standard deviations above the expected mean log distance of unseen subjects.

A model file of format 1 or 2 holds principal components instead, and measures the residual outside them.
"""

import math
from collections.abc import Mapping

import numpy as np

from fedmdd_common.arrays import Floats
from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.config.study import is_summary_input
from fedmdd_common.models.batches import SubjectInputs
from fedmdd_common.signals import SIGNALS

# A training subject's log distance is clamped to this range in the sums from which the limits follow.
LOG_DISTANCE_RANGE = (-2.75, 1.25)
# A normal distribution has 1% above this many standard deviations. Real cohorts have several times that.
_LIMIT_Z_SCORE = 2.33
_MAX_LOG_EXCESS = 100  # so that no limit can make a ratio overflow


def get_ood_input_name(fitted: FittedStudy, signal: str) -> str:
    """Return the model input under whose name the limits of `signal` are stored: its summary, or
    its windows.
    """
    return fitted.study.get_input_names(signal)[-1]


def compute_window_mean(windows: Floats) -> Floats:
    """Return the mean (n_features,) of a subject's `windows` (n_windows, n_frames, n_features)."""
    window_mean: Floats = windows.mean(axis=(0, 1), dtype=np.float64)
    return window_mean


def compute_input_means(inputs: SubjectInputs, fitted: FittedStudy) -> dict[str, Floats]:
    """Return the window mean (n_features,) of each of a subject's standardised `inputs`, by input name."""
    return {
        input_name: compute_window_mean(windows)
        for input_name, windows in zip(fitted.input_names, inputs, strict=True)
        if windows is not None
    }


def compute_log_distances(input_means: Mapping[str, Floats], fitted: FittedStudy, signal: str) -> Floats:
    """Return a subject's log distances (n_distances,) for `signal`, from their `compute_input_means`.

    They are measured from the adapted centre, if `fitted` has one.
    """
    parts = []
    for input_name in fitted.study.get_input_names(signal):
        features = input_means[input_name] - fitted.arrays.get(f"{input_name}.centre", 0)
        if (components := fitted.arrays.get(f"{input_name}.components")) is not None:
            return np.array([compute_log_reconstruction_error(features, components)])
        is_whole_summary = is_summary_input(input_name) and f"{input_name}.selected" not in fitted.arrays
        settings = fitted.study.get_signal_settings(signal)
        parts += SIGNALS[signal].split_summary(features, settings) if is_whole_summary else [features]
    return np.log([np.square(part).mean() + 1e-12 for part in parts])


def count_distances(fitted: FittedStudy, signal: str) -> int:
    """Return the number of distances that `compute_log_distances` gives for `signal`."""
    input_means = {name: np.zeros(fitted.get_selected_feature_count(name)) for name in fitted.input_names}
    return len(compute_log_distances(input_means, fitted, signal))


def compute_log_reconstruction_error(features: Floats, components: Floats) -> float:
    """Return the log mean squared PCA reconstruction error of `features` (n_features,).

    `components` (n_components, n_features) must be orthonormal.
    """
    return math.log(np.square(features - features @ components.T @ components).mean() + 1e-12)


def compute_limits(mean: Floats, std: Floats, subject_count: float) -> Floats:
    """Return the limits (n_distances,) for log distances with `mean` and `std` among `subject_count`
    subjects.

    The centre was fitted to those subjects, so an unseen subject's distance is greater by a known factor.
    """
    correction = math.log1p(2 / max(subject_count - 1, 1))
    return (mean + correction + _LIMIT_Z_SCORE * std).astype(np.float32)


def compute_ood_ratios(inputs: SubjectInputs, fitted: FittedStudy) -> dict[str, float]:
    """Return the largest ratio of an RMS distance to its limit, for each signal in `inputs` that has limits.

    A ratio above 1 means that the signal is out of distribution.
    """
    ratios, input_means = {}, compute_input_means(inputs, fitted)
    for signal in filter(input_means.__contains__, fitted.signals):
        input_name = get_ood_input_name(fitted, signal)
        limits = fitted.arrays.get(f"{input_name}.adapted_limit", fitted.arrays.get(f"{input_name}.limit"))
        if limits is not None:
            excess = (compute_log_distances(input_means, fitted, signal) - limits).max()
            ratios[signal] = math.exp(min(excess, _MAX_LOG_EXCESS) / 2)
    return ratios
