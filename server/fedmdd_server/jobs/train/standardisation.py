"""The feature scaling of a run with noise, refined step by step until the means converge."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.config.study import get_signal_name
from fedmdd_common.jobs.stages import preprocessing as stages
from fedmdd_common.jobs.stages.stage import Stage
from fedmdd_common.privacy.standardisation import STEPS, Estimates, Step, has_converged, have_scales_converged
from fedmdd_common.signals import SIGNALS
from fedmdd_server.aggregation.federation import Federation, Total


def estimate_feature_statistics(federation: Federation, fitted: FittedStudy) -> FittedStudy:
    """Return `fitted` with each signal's reference, and each model input's standardisation, from
    noised sums.
    """
    study = fitted.study
    for signal in filter(study.get_reference_size, fitted.signals):
        estimates = _refine_estimates(
            federation, stages.REFERENCE_STEP, fitted, signal, study.get_reference_size(signal)
        )
        reference = np.append(estimates.mean, estimates.mean**2 + estimates.scale**2)
        fitted = fitted.copy_with_arrays({f"{signal}.reference": reference})
    arrays: dict[str, Array] = {}
    for input_name in fitted.input_names:
        estimates = _refine_estimates(
            federation, stages.SCALING_STEP, fitted, input_name, fitted.get_feature_count(input_name)
        )
        statistics = {"mean": estimates.mean, "scale": estimates.scale, "frame_std": estimates.frame_std}
        if SIGNALS[get_signal_name(input_name)].extract_from_table:
            statistics["asinh_unit"] = estimates.unit
        arrays |= {f"{input_name}.{name}": array.astype(np.float32) for name, array in statistics.items()}
    return fitted.copy_with_arrays(arrays)


def _refine_estimates(
    federation: Federation, stage: Stage, fitted: FittedStudy, input_name: str, feature_count: int
) -> Estimates:
    """Return the estimates of the `feature_count` features of `input_name`, from the `STEPS` of `stage`."""
    signal = get_signal_name(input_name)
    subject_counts = np.full(feature_count, max(fitted.get_signal_count(signal), 1))
    skipped_kinds = set() if SIGNALS[signal].extract_from_table else {"unit"}
    if stage is stages.REFERENCE_STEP or fitted.study.get_frame_count(input_name) == 1:
        skipped_kinds.add("frame_std")
    aggregate_step = partial(federation.aggregate_cached, stage, fitted, view=input_name)
    return refine_estimates(aggregate_step, STEPS, subject_counts, skipped_kinds)


def refine_estimates(
    aggregate_step: Callable[..., Total],
    steps: Sequence[Step],
    subject_counts: Floats,
    skipped_kinds: set[str],
) -> Estimates:
    """Return the estimates after those of `steps` that are needed, and are not of `skipped_kinds`.

    `aggregate_step` takes a request's `round` and `array`. `subject_counts` (n_features,) include those who
    lack a value. The steps for means and scales alternate until both have converged.
    """
    estimates = Estimates.create_initial(len(subject_counts))
    before_mean_step, have_means_converged = estimates, False
    for index, step in enumerate(steps):
        if step.refines in skipped_kinds:
            continue
        total = aggregate_step(round=index, array=estimates.to_array())
        if (missing_counts := total.get("missing")) is not None:
            is_significant = missing_counts > 2 * total.noise_stds["missing"]
            subject_counts = np.maximum(subject_counts - missing_counts * is_significant, subject_counts / 3)
        average, noise_std = total["values"] / subject_counts, total.noise_stds["values"] / subject_counts
        if step.refines == "mean":
            before_mean_step, have_means_converged = estimates, has_converged(step, average, noise_std)
        estimates = estimates.apply_step(step, average, noise_std)
        if step.refines == "magnitude" and has_converged(step, average, noise_std):
            skipped_kinds.add("magnitude")
        if (
            step.refines == "scale"
            and have_means_converged
            and have_scales_converged(before_mean_step, estimates)
        ):
            skipped_kinds |= {"mean", "scale"}
    return estimates
