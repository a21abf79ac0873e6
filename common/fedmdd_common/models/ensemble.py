"""Choosing the ensemble weight of the encoder heads relative to the linear heads.

An encoder trained on tens of subjects may memorise them, and then only adds noise. So the two heads are
trained separately, and the encoders' weight is chosen on the validation split.

Candidate weights are compared by the validation likelihood, under a prior that is centred on 1/16.
"""

from collections.abc import Mapping

import numpy as np

from fedmdd_common.arrays import Floats
from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.models.architecture import Architecture
from fedmdd_common.statistics.predictions import compute_softmax
from fedmdd_common.statistics.summable import NoiseLevels, Purpose, SummableStatistics
from fedmdd_common.tasks import get_task

_CANDIDATE_ENCODER_WEIGHTS = 4.0 ** np.arange(-3, 2)
# The log-normal prior keeps the encoders' weight small unless the validation subjects support a larger one.
_PRIOR_MEDIAN_WEIGHT, _PRIOR_LOG2_STD = 1 / 16, 2.0
# Noise leaves an encoder's outputs small, and those of a linear head without any signal large. So the last
# two candidates weaken the linear heads, and the prior's tail is flat so that validation subjects can support
# them.
_NOISY_CANDIDATES = ((1 / 16, 1.0), (1 / 4, 1.0), (1.0, 1.0), (4.0, 1 / 4), (4.0, 1 / 16))
_MAX_PRIOR_PENALTY = 4.5


def has_separately_trained_heads(fitted: FittedStudy) -> bool:
    """Return whether the encoder heads and the linear heads of `fitted` are trained separately."""
    return Architecture.from_fitted(fitted).should_train_heads_separately(fitted.study.training)


def get_head_weights(fitted: FittedStudy) -> tuple[float, float]:
    """Return the ensemble weights of the encoder heads and of the linear heads.

    Until the encoders' weight is fitted, it is the prior's median, or 1 if the heads train jointly.
    """
    if (encoder_weight := fitted.arrays.get("encoder_weight")) is not None:
        return float(encoder_weight[0]), float(fitted.arrays.get("linear_weight", [1])[0])
    return (_PRIOR_MEDIAN_WEIGHT if has_separately_trained_heads(fitted) else 1.0), 1.0


def list_candidate_head_weights(fitted: FittedStudy, purpose: Purpose) -> list[tuple[float, float]]:
    """Return the (encoder, linear) ensemble weights to compare on the validation split, for `purpose`.

    With noise, each candidate costs privacy budget, so a round validates only the current weights.
    """
    if not has_separately_trained_heads(fitted) or (purpose == "round" and fitted.study.has_noise):
        return [get_head_weights(fitted)]
    return (
        list(_NOISY_CANDIDATES)
        if fitted.study.has_noise
        else [(weight, 1.0) for weight in _CANDIDATE_ENCODER_WEIGHTS]
    )


def select_head_weights(
    total: Mapping[str, Floats], fitted: FittedStudy, purpose: Purpose, noise: NoiseLevels | None = None
) -> tuple[tuple[float, float], SummableStatistics]:
    """Return the (encoder, linear) ensemble weights, chosen on validation data, and their statistics.

    Each array in `total` has a row of validation sums for each weight in `list_candidate_head_weights`, with
    `noise`. The chosen pair's ratio is nearest, on a log scale, to the posterior mean under a log-normal
    prior.
    """
    statistics_class, study = get_task(fitted.study).released_statistics, fitted.study
    candidate_statistics = statistics_class.from_rows(
        {name: total[name] for name in statistics_class.get_shapes(study, purpose)}, study, noise
    )
    candidates = list_candidate_head_weights(fitted, purpose)
    log2_ratios = np.log2([encoder / linear / _PRIOR_MEDIAN_WEIGHT for encoder, linear in candidates])
    posterior = compute_softmax(
        np.array([statistics.compute_log_evidence() for statistics in candidate_statistics])
        - np.minimum((log2_ratios / _PRIOR_LOG2_STD) ** 2 / 2, _MAX_PRIOR_PENALTY)
    )
    best_index = int(np.abs(log2_ratios - posterior @ log2_ratios).argmin())
    return candidates[best_index], candidate_statistics[best_index]
