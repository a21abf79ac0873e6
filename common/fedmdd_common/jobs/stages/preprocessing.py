"""The stages before training: the common inputs, the counts, the feature scaling and feature selection."""

import math
from dataclasses import replace

from fedmdd_common.config.fitted import SPLITS, FittedStudy
from fedmdd_common.config.study import Study
from fedmdd_common.jobs.stages.stage import Stage, is_non_negative
from fedmdd_common.jobs.stages.vector import FieldValues, VectorField
from fedmdd_common.privacy.calibration import EXACT, calibrate_count, calibrate_features
from fedmdd_common.privacy.standardisation import STEPS
from fedmdd_common.protocol.messages import Request
from fedmdd_common.signals import SIGNALS
from fedmdd_common.tasks import get_task


def _get_count_fields(request: Request) -> dict[str, VectorField]:
    fitted = request.fitted
    site_count_field = VectorField((int(not fitted.study.has_epsilon),), EXACT)  # no budget covers it
    return {
        "by_role": VectorField((len(SPLITS), len(fitted.study.classes)), calibrate_count()),
        # Of the training subjects.
        "by_signal": VectorField((len(fitted.signals),), calibrate_count(math.sqrt(len(fitted.signals)))),
        "goals": VectorField(get_task(fitted.study).sum_output_offsets([]).shape, EXACT),
        "testing_sites": site_count_field,
    }


def _get_moment_fields(
    feature_count: int, second_moment_count: int, *, has_missing_values: bool = False
) -> dict[str, VectorField]:
    """Return the vector fields for the subject count and the sums of feature means and mean squares.

    "means" is (feature_count,), and "squares" is (second_moment_count, feature_count). "subjects" is a
    scalar, or a count per feature if `has_missing_values`.
    """
    return {
        "subjects": VectorField((feature_count,) if has_missing_values else ()),
        "means": VectorField((feature_count,)),
        "squares": VectorField((second_moment_count, feature_count)),
    }


def _has_valid_moments(values: FieldValues) -> bool:
    return bool((values["subjects"] >= 0).all() and (values["squares"] >= 0).all())


def _list_reference_signals(fitted: FittedStudy) -> list[str]:
    return list(filter(fitted.study.get_reference_size, fitted.signals))


def _get_reference_size(request: Request) -> int:
    return request.fitted.study.get_reference_size(request.required_signal)


def _get_feature_count(request: Request) -> int:
    return request.fitted.get_feature_count(request.required_input_name)


def _get_step_fields(request: Request, feature_count: int) -> dict[str, VectorField]:
    """Return the fields of the standardisation step `request.round`. A table's first also counts missing
    cells.
    """
    subject_count = request.fitted.get_signal_count(request.required_signal)
    fields = {
        "values": VectorField((feature_count,), STEPS[request.round].calibrate(feature_count, subject_count))
    }
    if not request.round:
        calibration = calibrate_features(math.sqrt(feature_count), feature_count, subject_count, 0.7)
        fields["missing"] = VectorField((feature_count,), calibration)
    return fields


def _get_step_rounds(study: Study) -> range:
    return range(0 if study.uses_one_release else len(STEPS))


# For each signal, the number of sites whose recordings have each candidate, then the number that have any.
INVENTORY = Stage(
    "inventory",
    "preparing",
    lambda request: {
        signal: VectorField((len(inventory.candidates) + 1,), EXACT)
        for signal, inventory in request.fitted.study.get_unresolved_inventories().items()
        if inventory.candidates
    },
    is_slow=True,
    needs_count=False,
    needs_features=False,
)
# The subject counts by split and class, and by signal.
COUNT = Stage(
    "count",
    "counting",
    _get_count_fields,
    lambda values: is_non_negative({**values, "goals": abs(values["goals"])}),
    get_budget_fraction=lambda job: 0.05,
    needs_count=False,
)
# Without noise: the moments that a signal's `Adaptation` uses as its federation-wide reference.
REFERENCE = Stage(
    "reference",
    "statistics",
    lambda request: _get_moment_fields(_get_reference_size(request), 1),
    _has_valid_moments,
    get_input_names=_list_reference_signals,
    is_slow=True,
)
# Without noise: the sums of the logarithms of a table's absolute values, and of their squares.
MAGNITUDE = Stage(
    "magnitude",
    "statistics",
    lambda request: {
        name: VectorField((*leading_shape, _get_feature_count(request)))
        for name, leading_shape in (("nonzero", ()), ("nonpositive", ()), ("logs", (2,)))
    },
    lambda values: (values["nonzero"] >= 0).all(),
    get_input_names=lambda fitted: [
        signal for signal in fitted.signals if SIGNALS[signal].extract_from_table
    ],
)
# Without noise: the moments that standardise the features of a model input.
STATISTICS = Stage(
    "statistics",
    "statistics",
    lambda request: _get_moment_fields(
        _get_feature_count(request),
        2,
        has_missing_values=bool(SIGNALS[request.required_signal].extract_from_table),
    ),
    _has_valid_moments,
    get_input_names=lambda fitted: fitted.input_names,
    is_slow=True,
)
# With noise, these two replace the three above. Each round is one of the standardisation's `STEPS`, and the
# request's array has the current `Estimates`.
REFERENCE_STEP = Stage(
    "reference-step",
    "statistics",
    lambda request: _get_step_fields(request, _get_reference_size(request)),
    get_budget_fraction=lambda job: 0.03,
    get_rounds=_get_step_rounds,
    get_input_names=_list_reference_signals,
    get_array_shape=lambda request: (4, _get_reference_size(request)),
    is_valid_array=lambda estimates: (estimates[[0, 2, 3]] > 0).all(),
    is_slow=True,
)
SCALING_STEP = replace(
    REFERENCE_STEP,
    name="scaling-step",
    get_fields=lambda request: _get_step_fields(request, _get_feature_count(request)),
    get_budget_fraction=lambda job: 0.17,
    get_input_names=lambda fitted: fitted.input_names,
    get_array_shape=lambda request: (4, _get_feature_count(request)),
)
# The classification error of each feature subset. The request's array has a feature mask in each row.
FITNESS = Stage(
    "fitness",
    "selection",
    lambda request: {"subjects": VectorField(), "errors": VectorField((len(request.required_array),))},
    get_rounds=lambda study: range(
        1, 1 if study.selection.method == "none" else 1 + study.selection.iterations
    ),
    get_input_names=lambda fitted: fitted.input_names,
    get_array_shape=lambda request: (request.fitted.study.selection.population, _get_feature_count(request)),
)

ALL = (INVENTORY, COUNT, REFERENCE, REFERENCE_STEP, MAGNITUDE, STATISTICS, SCALING_STEP, FITNESS)
