"""The stages of one-release private training, which estimate the classes' centre and then their contrasts."""

import math

from fedmdd_common.errors import RequestRejectedError
from fedmdd_common.jobs.stages.stage import Stage
from fedmdd_common.jobs.stages.vector import VectorField
from fedmdd_common.privacy.calibration import calibrate_features
from fedmdd_common.privacy.one_release import CENTRING_RADII, require_coarse_input
from fedmdd_common.protocol.messages import Request


def _get_coarse_size(request: Request) -> int:
    """Return the dimension of the fixed projection of the features of the request's signal.

    One-release private training reduces each subject to that many values. Raises RequestRejectedError unless
    the study uses that method.
    """
    if not request.fitted.study.uses_one_release:
        raise RequestRejectedError("the study does not use privacy.method one-release.")
    return len(require_coarse_input(request.fitted.study, request.required_signal).projection)


def _create_field(request: Request, shape: tuple[int, ...]) -> VectorField:
    """Return a field of `shape`, to which each subject contributes a vector with a norm of at most 1."""
    subject_count = request.fitted.get_signal_count(request.required_signal)
    return VectorField(shape, calibrate_features(1, math.prod(shape), subject_count, 0.6))


# In both stages, the request's array is the current estimate of the centre.
CENTRE = Stage(
    "centre",
    "statistics",
    lambda request: {"offsets": _create_field(request, (_get_coarse_size(request),))},
    get_budget_fraction=lambda job: 0.3,
    get_rounds=lambda study: range(len(CENTRING_RADII)),
    get_input_names=lambda fitted: fitted.signals,
    get_array_shape=lambda request: (_get_coarse_size(request),),
)
CONTRAST = Stage(
    "contrast",
    "training",
    lambda request: {
        "contrasts": _create_field(
            request, (len(request.fitted.study.classes) - 1, _get_coarse_size(request))
        )
    },
    get_budget_fraction=lambda job: 0.5,
    get_input_names=lambda fitted: fitted.signals,
    get_array_shape=lambda request: (_get_coarse_size(request),),
)

ALL = (CENTRE, CONTRAST)
