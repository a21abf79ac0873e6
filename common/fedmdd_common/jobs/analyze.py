"""The definition of the job that estimates each marker's adjusted effect, and its stages."""

import math
from dataclasses import replace

from fedmdd_common.analysis.design import MARKER_STEPS, MAX_SITE_CHI_SQUARE, Design
from fedmdd_common.analysis.markers import list_markers
from fedmdd_common.jobs.definition import JobDefinition
from fedmdd_common.jobs.stages import evaluation
from fedmdd_common.jobs.stages.stage import Stage, accept_any_values
from fedmdd_common.jobs.stages.vector import VectorField
from fedmdd_common.privacy.calibration import Calibration, calibrate_count
from fedmdd_common.protocol.messages import Request

# Limits on the privacy cost, beyond which more markers get more noise.
_MAX_STEP_COST, _MAX_COUNT_COST, _MAX_HETEROGENEITY_COST = 10.0, 120.0, 350.0
_COUNT_NOISE_STD, _HETEROGENEITY_NOISE_STD = 0.5, 2.0


def count_variables(request: Request) -> int:
    """Return the number of regressors and markers of the study of `request`."""
    return len(Design(request.fitted.study).is_binary) + _count_markers(request)


def _count_markers(request: Request) -> int:
    return len(list_markers(request.fitted.study, request.fitted.signals))


def _calibrate_bounded(value_count: int, bound: float, noise_std: float, max_cost: float) -> Calibration:
    """Return the calibration of `value_count` values, which one subject changes by at most `bound`."""
    sensitivity = bound * math.sqrt(value_count)
    return Calibration(sensitivity, min((sensitivity / noise_std) ** 2, max_cost), needs_clipping=False)


def _get_step_fields(request: Request) -> dict[str, VectorField]:
    variable_count = count_variables(request)
    calibration = MARKER_STEPS[request.round].calibrate(variable_count, request.fitted.subjects)
    fields = {
        "values": VectorField(
            (variable_count,), replace(calibration, cost=min(calibration.cost, _MAX_STEP_COST))
        )
    }
    if not request.round:
        fields["missing"] = VectorField(
            (variable_count,),
            _calibrate_bounded(variable_count, 1, 2 * _COUNT_NOISE_STD, _MAX_COUNT_COST / 2),
        )
    return fields


def _get_product_fields(request: Request) -> dict[str, VectorField]:
    design, marker_count = Design(request.fitted.study), _count_markers(request)
    product_count = math.comb(len(design.widths) + 1, 2)
    return {
        "products": VectorField(
            (marker_count, product_count), design.calibrate_products(marker_count, request.fitted.subjects)
        ),
        # The subjects who have the marker and every regressor, less one for each site that has any.
        "degrees": VectorField(
            (marker_count,), _calibrate_bounded(marker_count, 1, _COUNT_NOISE_STD, _MAX_COUNT_COST)
        ),
        # With noise, a single count of the sites stands for every marker's.
        "sites": VectorField((1 if design.study.has_noise else marker_count,), calibrate_count()),
    }


def _get_heterogeneity_fields(request: Request) -> dict[str, VectorField]:
    marker_count = _count_markers(request)
    calibration = _calibrate_bounded(
        marker_count, MAX_SITE_CHI_SQUARE, _HETEROGENEITY_NOISE_STD, _MAX_HETEROGENEITY_COST
    )
    return {
        # Cochran's Q, less 1 for each site at which the predictor varies.
        "excess": VectorField((marker_count,), calibration),
        "sites": VectorField((1 if request.fitted.study.has_noise else marker_count,), calibrate_count()),
    }


def _get_heterogeneity_shape(request: Request) -> tuple[int]:
    return (
        2 * count_variables(request) + _count_markers(request) * len(Design(request.fitted.study).widths),
    )


# One step of estimating the markers' means and scales. The request's array has the current `Estimates`.
MARKER_SCALING = Stage(
    "marker-scaling",
    "statistics",
    _get_step_fields,
    accept_any_values,
    lambda job: 0.3,
    get_rounds=lambda study: range(len(MARKER_STEPS)),
    get_array_shape=lambda request: (4, count_variables(request)),
    is_valid_array=lambda estimates: (estimates[[0, 2, 3]] > 0).all(),
)
# The products of the columns of each marker's regression, centred within sites. The request's array has
# the means and then the factors of `Design.scale_variables`.
MARKER_PRODUCTS = Stage(
    "marker-products",
    "statistics",
    _get_product_fields,
    accept_any_values,
    lambda job: 0.6,
    get_array_shape=lambda request: (2 * count_variables(request),),
)
# How far each site's effect is from the pooled one. The array also has each marker's coefficients, divided by
# its residual standard deviation, with the marker's own last.
HETEROGENEITY = replace(
    MARKER_PRODUCTS,
    name="heterogeneity",
    get_fields=_get_heterogeneity_fields,
    get_budget_fraction=lambda job: 0.05,
    get_array_shape=_get_heterogeneity_shape,
)
ANALYZE = JobDefinition(
    title="Analyse biomarkers",
    summary="Queue an analysis: the adjusted effect of the diagnosis or a score on each biomarker.",
    stages=(evaluation.DESCRIBE, evaluation.DEVIATIONS, MARKER_SCALING, MARKER_PRODUCTS, HETEROGENEITY),
)
