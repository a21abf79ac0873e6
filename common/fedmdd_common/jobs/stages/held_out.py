"""The stages after training: calibration, the test, ablations and the out-of-distribution limits."""

import math
from dataclasses import replace
from typing import Literal

from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.inference.out_of_distribution import LOG_DISTANCE_RANGE, count_distances
from fedmdd_common.jobs.stages.metric_fields import (
    estimate_test_size,
    get_metric_fields,
    get_validation_fields,
)
from fedmdd_common.jobs.stages.stage import Stage, accept_any_values
from fedmdd_common.jobs.stages.vector import VectorField
from fedmdd_common.models.architecture import Architecture
from fedmdd_common.privacy.calibration import EXACT, calibrate_metric
from fedmdd_common.protocol.messages import Request
from fedmdd_common.tasks import get_task

SITE_ONLY_PREFIX = "site-only "  # starts the names of the site-only baseline's fields
MAX_LOGIT_NORM = 2.5  # with noise, a subject's centred logits are clipped to this in the sums by class


def list_ablations(fitted: FittedStudy) -> list[tuple[tuple[str, ...], Literal["both", "linear", "encoder"]]]:
    """Return the (signals, head) pairs that are evaluated separately.

    These are each subset of the signals with "both" heads, then all signals with each single head if the
    model has both.
    """
    heads: tuple[Literal["linear", "encoder"], ...] = ("linear", "encoder")
    heads = heads if Architecture.from_fitted(fitted).has_both_heads else ()
    return [
        *((signals, "both") for signals in fitted.list_signal_subsets()),
        *((fitted.signals, head) for head in heads),
    ]


def _get_ablation_fields(request: Request) -> dict[str, VectorField]:
    """Return the vector fields of each ablation's statistics, and of the site-only baseline's.

    "class_logits" has the sums of the centred logits by true class, for each subset of the signals.
    """
    fitted, study, task = request.fitted, request.fitted.study, get_task(request.fitted.study)
    subject_count, subset_count = estimate_test_size(fitted), len(fitted.list_signal_subsets())
    logits_calibration = calibrate_metric(MAX_LOGIT_NORM, 32, subject_count).repeat(subset_count)
    # The site-only baseline depends on nothing but the class counts.
    site_only_shapes = task.statistics.get_shapes(study, "test") if task.has_class_logits else {}
    return (
        get_metric_fields(fitted, "ablation", subject_count, len(list_ablations(fitted)))
        | {SITE_ONLY_PREFIX + name: VectorField(shape, EXACT) for name, shape in site_only_shapes.items()}
        | {
            "class_logits": VectorField(
                (subset_count, len(study.classes), task.output_count), logits_calibration
            )
        }
    )


def _get_distance_fields(request: Request) -> dict[str, VectorField]:
    fitted, fields = request.fitted, {}
    half_range = (LOG_DISTANCE_RANGE[1] - LOG_DISTANCE_RANGE[0]) / 2
    for signal in fitted.signals:
        distance_count = count_distances(fitted, signal)
        calibration = calibrate_metric(
            math.hypot(half_range, half_range**2 / 2), 50, fitted.get_signal_count(signal)
        )
        fields[signal] = VectorField((2, distance_count), calibration.repeat(distance_count))
    return fields


# The validation sums from which the temperature and the encoders' ensemble weight are chosen.
CALIBRATE = Stage(
    "calibrate",
    "testing",
    lambda request: get_validation_fields(request.fitted, "calibration"),
    accept_any_values,
    needs_model=True,
    takes_weights=True,
)
# The metric sums of the test split.
TEST = replace(
    CALIBRATE,
    name="test",
    get_fields=lambda request: get_metric_fields(request.fitted, "test", estimate_test_size(request.fitted)),
    get_budget_fraction=lambda job: 0.15,
)
# The metric sums of each signal subset and each head.
ABLATION = replace(CALIBRATE, name="parts", get_fields=_get_ablation_fields)
# For each signal, the sums of the training subjects' log distances from the mean, and of their squares. Both
# are relative to the middle of `LOG_DISTANCE_RANGE`. A fold that calibrates a final model sums its held-out
# subjects instead.
DISTANCES = Stage("distances", "testing", _get_distance_fields, accept_any_values, needs_model=True)

ALL = (CALIBRATE, TEST, ABLATION, DISTANCES)
