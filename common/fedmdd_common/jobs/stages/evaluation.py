"""The stages that describe a cohort, fit the demographic baseline, and evaluate and explain models."""

import math

from fedmdd_common.config.cross_validation import MAX_PERMUTATION_COUNT
from fedmdd_common.config.study import Study, get_signal_name
from fedmdd_common.datasets.description import noisy, sums
from fedmdd_common.evaluation import demographic_baseline
from fedmdd_common.evaluation.accumulator import MetricAccumulator
from fedmdd_common.evaluation.subgroups import list_subgroups
from fedmdd_common.inference.attribution import get_attribution_shape
from fedmdd_common.jobs.stages.metric_fields import estimate_test_size, get_metric_fields
from fedmdd_common.jobs.stages.stage import Stage, accept_any_values
from fedmdd_common.jobs.stages.vector import VectorField, create_fields
from fedmdd_common.privacy.calibration import EXACT, calibrate_count, calibrate_features, calibrate_metric
from fedmdd_common.protocol.messages import Request
from fedmdd_common.signals import SIGNALS
from fedmdd_common.statistics.operating_point import MAX_NOISED_LOG_ODDS
from fedmdd_common.statistics.site_stratified import MAX_CONTRAST


def get_candidate_inputs(study: Study) -> dict[str, tuple[str, ...]]:
    """Return the names of all possible inputs, such as electrodes, of each signal `study` requests.

    The cohort description counts the sites that have each. Signals without such a fixed list are omitted.
    """
    inventories = {signal: SIGNALS[signal].inventory for signal in study.requested_signals}
    return {
        signal: inventory.candidates
        for signal, inventory in inventories.items()
        if inventory and inventory.candidates
    }


def _get_description_fields(request: Request) -> dict[str, VectorField]:
    study, signals = request.fitted.study, request.fitted.signals
    inventory_fields = {
        f"{signal} inputs": VectorField((len(names) + 1,), EXACT)
        for signal, names in get_candidate_inputs(study).items()
    }
    if not study.has_noise:
        return create_fields(sums.get_sum_shapes(study, signals), {}) | inventory_fields
    noisy_fields = noisy.get_fields(study, signals)
    return {name: VectorField(*field) for name, field in noisy_fields.items()} | inventory_fields


def _get_baseline_moment_fields(request: Request) -> dict[str, VectorField]:
    """Return the baseline's class counts, and its moments unless, with noise, they come from `DESCRIBE`."""
    shapes = demographic_baseline.get_moment_shapes(request.fitted.study)
    names = ["by_class"] if request.fitted.study.has_noise else shapes
    return create_fields({name: shapes[name] for name in names}, {"by_class": calibrate_count()})


def _get_baseline_step_fields(request: Request) -> dict[str, VectorField]:
    calibration = calibrate_features(2.5, 40, request.fitted.subjects, 0.7)
    shapes = demographic_baseline.get_derivative_shapes(request.fitted.study)
    return create_fields(shapes, dict.fromkeys(shapes, calibration))


def _get_evaluation_fields(request: Request) -> dict[str, VectorField]:
    accumulator, subject_count = create_metric_accumulator(request), sum(request.fitted.class_counts)
    if not any(model.fit for model in request.models):
        subject_count = min(subject_count, estimate_test_size(request.fitted))
    fields = create_fields(accumulator.get_shapes(), accumulator.get_calibrations(subject_count))
    if request.fitted.study.has_epsilon:  # such a model has no out-of-distribution limits
        return fields
    return fields | {"abstentions": VectorField((), calibrate_metric(1 / 2, 4, subject_count))}


def _get_comparison_fields(request: Request) -> dict[str, VectorField]:
    accumulator = create_comparison_accumulator(request.fitted.study)
    return create_fields(accumulator.get_shapes(), accumulator.get_calibrations(request.fitted.subjects))


def create_comparison_accumulator(study: Study) -> MetricAccumulator:
    """Return a `MetricAccumulator` for the predictions of two cross-validations, without subgroups."""
    return MetricAccumulator(study, 2, ())


def _get_attribution_fields(request: Request) -> dict[str, VectorField]:
    fitted = request.fitted
    fields = {"people": VectorField((len(fitted.input_names),), EXACT)}
    for name in fitted.input_names:
        shape = _, output_count, feature_count = get_attribution_shape(fitted, name)
        if not fitted.study.has_noise:
            fields[name] = VectorField(shape)
            continue
        row_count = output_count if output_count > 2 else 1
        value_count = row_count * feature_count
        # A small cohort's sum gets more noise than its sampling error, since it carries every feature.
        subject_count = max(fitted.get_signal_count(get_signal_name(name)), 160)
        calibration = calibrate_features(
            MAX_CONTRAST * math.sqrt(value_count), value_count, subject_count, 0.5
        )
        fields |= {
            f"{name} gradients": VectorField(shape[1:], EXACT),
            f"{name} variances": VectorField((row_count,), EXACT),
            f"{name} contrasts": VectorField((row_count, feature_count), calibration),
        }
    return fields


def _get_log_odds_fields(request: Request) -> dict[str, VectorField]:
    subject_count = request.fitted.subjects * request.fitted.study.split.validation
    return {
        "counts": VectorField((2,), calibrate_count()),
        "sums": VectorField((2,), calibrate_metric(MAX_NOISED_LOG_ODDS, 24, subject_count)),
        "squares": VectorField((2,), calibrate_metric(MAX_NOISED_LOG_ODDS**2 / 2, 48, subject_count)),
    }


def create_metric_accumulator(request: Request) -> MetricAccumulator:
    """Return a `MetricAccumulator` for the models and subgroups that `request` evaluates.

    Cross-validation fits of one kind count as one model. Each held-out site is a subgroup, besides those by
    sex, age and signals.
    """
    fits = [model.fit for model in request.models if model.fit]
    held_out_sites = sorted({fit.site for fit in fits if fit.site})
    return MetricAccumulator(
        request.fitted.study,
        len({fit.kind for fit in fits}) or 1,
        list_subgroups(request.fitted.signals, held_out_sites),
    )


# The moments that standardise the demographic baseline's features.
BASELINE_MOMENTS = Stage(
    "control-moments",
    "statistics",
    _get_baseline_moment_fields,
    get_budget_fraction=lambda job: 0.05,
    needs_count=False,
)
# One Newton step of the demographic baseline. The request's array holds its current parameters.
BASELINE_STEP = Stage(
    "control-step",
    "statistics",
    _get_baseline_step_fields,
    accept_any_values,
    lambda job: 0.8,
    get_rounds=lambda study: range(demographic_baseline.NEWTON_STEP_COUNT),
    get_array_shape=lambda request: demographic_baseline.get_parameter_shape(request.fitted.study),
)
# The sums for the cohort description, and the number of sites that have each candidate electrode.
DESCRIBE = Stage(
    "describe",
    "counting",
    _get_description_fields,
    lambda values: all(
        (array >= 0).all() for name, array in values.items() if name not in ("associations", "details")
    ),
    lambda job: 0.8 if job.is_dry_run else 0.04,
    is_slow=True,
    needs_count=False,
)
# With noise: the squared deviations of each covariate from its class's mean, which is the request's array.
DEVIATIONS = Stage(
    "deviations",
    "counting",
    lambda request: {"squares": VectorField(*noisy.get_deviation_field(request.fitted.study))},
    get_budget_fraction=lambda job: 0.2 if job.is_dry_run else 0.01,
    get_array_shape=lambda request: noisy.get_deviation_field(request.fitted.study)[0],
    needs_count=False,
)
# The metric sums of each of the request's `models`, on its held-out subjects.
EVALUATE_MODELS = Stage(
    "judge",
    "testing",
    _get_evaluation_fields,
    accept_any_values,
    lambda job: 0.15 if job.is_cross_validation else 0,
    is_slow=True,
)
# The sums for feature attribution, and the subject count of each model input.
EXPLAIN = Stage(
    "explain",
    "testing",
    _get_attribution_fields,
    accept_any_values,
    is_slow=True,
    needs_model=True,
    takes_weights=True,
)
# The moments of held-out subjects' log odds by class, from which a threshold is chosen.
LOG_ODDS_MOMENTS = Stage(
    "spread",
    "testing",
    _get_log_odds_fields,
    accept_any_values,
    needs_model=True,
    takes_weights=True,
)
# The metric sums of the request's `models` under the permutation `round`, where 0 is the true labels.
PERMUTATION = Stage(
    "permutation",
    "testing",
    lambda request: get_metric_fields(request.fitted, "ablation", request.fitted.subjects),
    accept_any_values,
    get_rounds=lambda study: range(1 + MAX_PERMUTATION_COUNT),
    is_slow=True,
)
# The metric sums of the out-of-fold predictions that a site stored in two earlier runs.
COMPARE_RUNS = Stage(
    "compare",
    "testing",
    _get_comparison_fields,
    accept_any_values,
    lambda job: 1,
    is_slow=True,
    needs_count=False,
)
ALL = (
    BASELINE_MOMENTS,
    BASELINE_STEP,
    EXPLAIN,
    LOG_ODDS_MOMENTS,
    DESCRIBE,
    DEVIATIONS,
    EVALUATE_MODELS,
    PERMUTATION,
    COMPARE_RUNS,
)
