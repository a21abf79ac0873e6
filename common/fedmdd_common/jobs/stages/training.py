"""The stages that initialise and train a model in rounds."""

import numpy as np

from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.config.study import Study
from fedmdd_common.jobs.stages.metric_fields import get_validation_fields
from fedmdd_common.jobs.stages.stage import Stage, accept_any_values, is_non_negative
from fedmdd_common.jobs.stages.vector import FieldValues, VectorField
from fedmdd_common.models.architecture import Architecture
from fedmdd_common.models.layout import WEIGHT_KINDS
from fedmdd_common.privacy.calibration import EXACT, MIN_FEATURE_SUBJECTS
from fedmdd_common.privacy.gradients import GradientSizes
from fedmdd_common.protocol.messages import Request

# No valid round changes a weight or a batch-norm statistic by this much.
_MAX_WEIGHT_DELTA = 256


def get_gradient_sizes(fitted: FittedStudy) -> GradientSizes:
    """Return the sizes from which the clipping, noise and learning rates of `fitted` follow."""
    architecture = Architecture.from_fitted(fitted)
    has_encoder = [bool(encoder.build) for encoder in architecture.encoders]
    return GradientSizes.from_fitted(fitted, has_encoder, architecture.linear_head_flags)


def should_validate_with_update(request: Request) -> bool:
    """Return whether a site's training update also carries validation metrics of the input weights.

    That is so after the first round, if `request` asks for it and the study allows it.
    """
    return request.with_validation and request.fitted.study.can_validate_with_updates and request.round > 1


def _is_valid_update(values: FieldValues) -> bool:
    """Return whether the loss and subject counts in a training update's `values` are possible.

    None may be negative, and no model input's subject count may exceed the first count, which is the shared
    classifier's.
    """
    subject_counts = values["subjects"]
    return bool(
        values["loss"] >= 0 and 0 <= subject_counts.min() <= subject_counts.max() <= subject_counts[0]
    )


def _get_update_fields(request: Request) -> dict[str, VectorField]:
    """Return the vector fields of a site's training update: any validation statistics, the loss and the
    counts.

    Without noise they end with the weight delta. With noise they end with the gradients of the linear heads
    and of the other weights. With `privacy.epsilon` there is no loss or count, and 64 bits keep the noise
    from saturating.
    """
    fitted, weight_count = request.fitted, len(request.required_array)
    fields = get_validation_fields(fitted, "round") if should_validate_with_update(request) else {}
    count_field = VectorField((1 + len(fitted.input_names),), EXACT)  # the subjects who train each submodule
    if not fitted.study.has_noise:
        bound = _MAX_WEIGHT_DELTA * max(sum(fitted.class_counts), 1)
        change_field = VectorField((weight_count,), bound=bound)
        return fields | {"loss": VectorField(), "subjects": count_field, "change": change_field}
    calibrations = get_gradient_sizes(fitted).calibrate(fitted)
    linear_count = sum(Architecture.from_fitted(fitted).list_linear_sizes())
    if not fitted.study.has_epsilon:
        fields |= {"loss": VectorField((), calibrations["loss"]), "subjects": count_field}
    return fields | {
        "linear": VectorField((linear_count,), calibrations["linear"]),
        "encoder": VectorField(
            (weight_count - linear_count,),
            calibrations["encoder"],
            None
            if fitted.study.has_epsilon
            else _MAX_WEIGHT_DELTA * max(sum(fitted.class_counts), MIN_FEATURE_SUBJECTS),
        ),
    }


def _get_training_rounds(study: Study) -> range:
    return range(1, 1 if study.uses_one_release else study.federation.rounds + 1)


# Every site builds the same model from the seed, so the means of this stage and the next define it.
LAYOUT = Stage(
    "layout",
    "training",
    lambda request: {
        "sites": VectorField((), EXACT),
        "sizes": VectorField((len(WEIGHT_KINDS), 1 + len(request.fitted.input_names)), EXACT),
    },
    lambda values: (
        values["sites"] > 0 and is_non_negative(values) and not (values["sizes"] % values["sites"]).any()
    ),
    needs_model=True,
)
# The initial weights. The request's array is `WeightLayout.sizes`.
INITIAL_WEIGHTS = Stage(
    "start",
    "training",
    lambda request: {
        "sites": VectorField((), EXACT),
        "weights": VectorField((int(request.required_array.sum()),), EXACT),
    },
    lambda values: values["sites"] > 0,
    get_array_shape=lambda request: (len(WEIGHT_KINDS), 1 + len(request.fitted.input_names)),
    needs_model=True,
)
# One round of local training: each subject's clipped gradient or, without noise, the site's weight delta.
UPDATE = Stage(
    "train",
    "training",
    _get_update_fields,
    _is_valid_update,
    lambda job: 0.6,
    dtype=np.float32,  # as precise as the weights
    get_rounds=_get_training_rounds,
    needs_model=True,
    takes_weights=True,
    is_per_round=True,
    updates_model=True,
)
# Validation of weights that are not followed by an update from the whole roster.
VALIDATE = Stage(
    "validate",
    "training",
    lambda request: get_validation_fields(request.fitted, "round"),
    accept_any_values,
    get_rounds=_get_training_rounds,
    needs_model=True,
    takes_weights=True,
    is_per_round=True,
)

ALL = (LAYOUT, INITIAL_WEIGHTS, UPDATE, VALIDATE)
