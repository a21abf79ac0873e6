"""Excluding implausible and outlying recordings before a model is adapted to a new hospital.

One recording of noise or mains hum would raise the hospital's out-of-distribution limit until nothing exceeds
it.

Residuals are measured from the hospital's median features. An outlier's RMS residual is over twice the
median, and its log residual has a modified z-score above 3.5.
"""

import math
from collections.abc import Sequence

import numpy as np

from fedmdd_common.arrays import Floats
from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.inference.out_of_distribution import (
    compute_log_reconstruction_error,
    compute_window_mean,
    get_ood_input_name,
)
from fedmdd_common.signals import SIGNALS

# The conventional threshold for a modified z-score, whose scale is 1.4826 median absolute deviations.
_MAX_MODIFIED_Z_SCORE = 3.5
# A small sample can have little spread by chance, so an outlier must also exceed the median by this factor.
_MIN_OUTLIER_RATIO = 2


def screen_subjects(
    subjects: Sequence[PreparedSubject], fitted: FittedStudy, warnings: list[str]
) -> list[PreparedSubject]:
    """Return `subjects` without their implausible or outlying signals, omitting those left with none.

    Appends a message to `warnings` for each removed signal.
    """
    subjects_by_id = {prepared.subject.id: prepared.keep_signals(fitted.signals) for prepared in subjects}
    for signal in fitted.signals:
        for subject_id, reason in _find_rejected_subjects(
            [prepared for prepared in subjects if signal in prepared.windows], signal, fitted
        ).items():
            warnings.append(
                f"Left out the {SIGNALS[signal].title} of {subject_id}: {reason}. Check the recording."
            )
            subjects_by_id[subject_id] = subjects_by_id[subject_id].keep_signals(
                subjects_by_id[subject_id].windows.keys() - {signal}
            )
    return [prepared for prepared in subjects_by_id.values() if prepared.windows]


def _find_rejected_subjects(
    subjects: Sequence[PreparedSubject], signal: str, fitted: FittedStudy
) -> dict[str, str]:
    """Return the reason, by subject id, for each of `subjects` whose `signal` is implausible or outlying."""
    input_name, settings = get_ood_input_name(fitted, signal), fitted.study.get_signal_settings(signal)
    reasons, window_means = {}, {}
    for prepared in subjects:
        summary = prepared.summaries.get(signal)
        if summary is not None and (reason := SIGNALS[signal].get_implausibility_reason(summary, settings)):
            reasons[prepared.subject.id] = reason
        else:
            window_means[prepared.subject.id] = compute_window_mean(
                fitted.standardise_windows(input_name, prepared.get_adapted_windows(input_name, fitted))
            )
    if len(window_means) > 2:  # with only two subjects, neither can be identified as the outlier
        outliers = _find_outliers(window_means, fitted.arrays.get(f"{input_name}.components"))
        reasons |= {
            subject_id: f"its residual is {ratio:.1f} times this hospital's median"
            for subject_id, ratio in outliers.items()
        }
    return reasons


def _find_outliers(window_means: dict[str, Floats], components: Floats | None) -> dict[str, float]:
    """Return each outlying subject's ratio of RMS residual to the median RMS residual, by id.

    A residual is the PCA reconstruction error of a subject's entry in `window_means` (n_features,), centred
    on the median of all. With `components` None, it is the whole distance from that median. An outlier has a
    ratio above 2 and a modified z-score above 3.5. Medians are robust as long as most of the recordings are
    valid.
    """
    centre = np.median(list(window_means.values()), axis=0)
    components = np.empty((0, len(centre))) if components is None else components
    log_residuals = np.array(
        [
            compute_log_reconstruction_error(window_mean - centre, components)
            for window_mean in window_means.values()
        ]
    )
    log_ratios = log_residuals - np.median(log_residuals)
    threshold = max(
        _MAX_MODIFIED_Z_SCORE * 1.4826 * float(np.median(np.abs(log_ratios))), math.log(_MIN_OUTLIER_RATIO**2)
    )
    return {
        subject_id: math.exp(log_ratio / 2)
        for subject_id, log_ratio in zip(window_means, log_ratios, strict=True)
        if log_ratio > threshold
    }
