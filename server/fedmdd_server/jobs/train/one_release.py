"""Differentially private training from one noisy release of class contrasts. It yields a linear model."""

import math
from collections.abc import Mapping

import numpy as np

from fedmdd_common.arrays import Floats
from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.jobs.stages import one_release as stages
from fedmdd_common.jobs.stages.preprocessing import COUNT
from fedmdd_common.models.architecture import Architecture
from fedmdd_common.privacy import one_release
from fedmdd_server.aggregation.federation import Federation
from fedmdd_server.store.events import RoundDone

# Replaces the features' standard deviation, which is not released. It is large so that no feature is clipped.
_FEATURE_SCALE = 100.0
# Logits per standard deviation along the contrast. It is fixed, since no budget remains for calibration.
_LOGIT_GAIN = 0.35


def train_one_release(federation: Federation, fitted: FittedStudy) -> tuple[FittedStudy, Floats]:
    """Build a differentially private linear model from one noisy aggregation of class contrasts.

    For each signal, it first estimates the centre of the features privately. The contrasts are the
    differences between the classes around that centre. Returns `fitted` with the matching feature scaling,
    and the flat weights (n_weights,). The aggregation is recorded as round 1.
    """
    study, run = fitted.study, federation.run
    run.update(rounds=1)
    fitted = _smooth_class_counts(federation, fitted)
    centres = {signal: _estimate_centre(federation, fitted, signal) for signal in fitted.signals}
    federation.recorder.begin_round()
    contrasts = {
        signal: federation.aggregate_cached(stages.CONTRAST, fitted, view=signal, array=centre)["contrasts"]
        for signal, centre in centres.items()
    }
    with run.store.open_transaction():
        if not run.list_events(RoundDone):
            run.update(round=1)
            round_event = federation.recorder.build_round_event(1, None)
            run.record_event(round_event.model_copy(update={"sites": federation.roster.sites}))
    run.add_note("The model is from one private release, and its probabilities are not calibrated.")
    gain = _LOGIT_GAIN / math.hypot(*map(np.linalg.norm, contrasts.values()))
    fitted, kernels = fitted.copy_with_unit_scale(), {}
    for signal, centre in centres.items():
        coarse_input = one_release.require_coarse_input(study, signal)
        mean = coarse_input.prior_mean + np.linalg.pinv(coarse_input.projection) @ centre
        variance = np.full(len(mean), _FEATURE_SCALE**2)
        fitted = fitted.copy_with_statistics(signal, np.array([mean, mean**2 + variance, variance]))
        class_directions = one_release.build_class_codes(len(study.classes)) @ contrasts[signal]
        kernels[signal] = gain * _FEATURE_SCALE * (class_directions @ coarse_input.projection).T
    return fitted, _flatten_linear_weights(fitted, kernels)


def _smooth_class_counts(federation: Federation, fitted: FittedStudy) -> FittedStudy:
    """Return `fitted` with its noisy class counts smoothed towards equal proportions.

    Each count is raised to at least 1. Two standard deviations of the privacy noise are then added to each,
    and the counts are rescaled to their previous sum. This prevents noise alone from making a class rare.
    """
    counts = np.maximum(fitted.class_counts, 1)
    smoothed_counts = counts + 2 * federation.aggregate_cached(COUNT, fitted).noise_stds["by_role"]
    return fitted.model_copy(
        update={"class_counts": tuple((smoothed_counts * counts.sum() / smoothed_counts.sum()).tolist())}
    )


def _estimate_centre(federation: Federation, fitted: FittedStudy, signal: str) -> Floats:
    """Privately estimate the class-balanced mean features of the training subjects with `signal`.

    The result (n_coarse_features,) is in the signal's fixed low-dimensional projection. It starts at the
    public prior mean, which is the origin, and takes one noisy aggregation step for each of the decreasing
    clipping radii.
    """
    signal_counts = dict(zip(fitted.signals, fitted.signal_counts, strict=True))
    signal_fraction = max(signal_counts[signal], 1) / max(*signal_counts.values(), 1)
    total_weight = signal_fraction * one_release.compute_balancing_weights(fitted) @ fitted.class_counts
    centre = np.zeros(len(one_release.require_coarse_input(fitted.study, signal).projection))
    for step, radius in enumerate(one_release.CENTRING_RADII):
        total = federation.aggregate_cached(stages.CENTRE, fitted, view=signal, round=step, array=centre)
        # Each subject's offset has a norm of at most 1, so their mean is limited to that too.
        mean_offset = total["offsets"] / max(total_weight, float(np.linalg.norm(total["offsets"])))
        centre = centre + radius * math.sqrt(len(centre)) * mean_offset
    return centre


def _flatten_linear_weights(fitted: FittedStudy, kernels: Mapping[str, Floats]) -> Floats:
    """Return the flat weights of a linear model with zero bias.

    `kernels` has a matrix (n_features, n_classes) by model input name, which acts on that input's window
    mean. Other inputs get zero weights.
    """
    architecture = Architecture.from_fitted(fitted)
    blocks = [np.zeros(architecture.output_count)]  # the bias
    for input_name, (frame_count, feature_count) in zip(fitted.input_names, architecture.shapes, strict=True):
        # With several frames, the rows for the means are followed by zero rows for the variances.
        kernel = np.zeros((feature_count * (2 if frame_count > 1 else 1), architecture.output_count))
        kernel[:feature_count] = kernels.get(input_name, 0) / architecture.settings.compute_linear_scale(
            feature_count
        )
        blocks.append(kernel.ravel())
    return np.concatenate(blocks, dtype=np.float32)
