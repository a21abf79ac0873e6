"""Checks of requests against a site's limits. They run before any model is built or any subject is read."""

from collections.abc import Sequence

import numpy as np

from fedmdd_client.governance.policy import Policy
from fedmdd_client.governance.request_schema import ArraySchema, check_fitted_study
from fedmdd_common.config.encoders import Encoder
from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.config.study import Study, is_summary_input
from fedmdd_common.errors import RequestRejectedError
from fedmdd_common.evaluation import demographic_baseline
from fedmdd_common.inference.out_of_distribution import compute_ood_ratios
from fedmdd_common.inference.prediction import count_weights
from fedmdd_common.jobs.definition import get_job_definition
from fedmdd_common.jobs.stages import get_stage
from fedmdd_common.jobs.stages import training as stages
from fedmdd_common.jobs.stages.evaluation import EVALUATE_MODELS, PERMUTATION
from fedmdd_common.models.architecture import Architecture
from fedmdd_common.models.factory import get_layout
from fedmdd_common.models.file import compute_model_digest
from fedmdd_common.protocol.messages import Request
from fedmdd_common.protocol.roster import Roster, RunConfig
from fedmdd_common.runtime.memory import get_memory_limit_bytes

# For each unit and frame: an LSTM's gates and states in two directions, with their gradients.
_ACTIVATIONS_PER_UNIT = 24


def check_request(request: Request, run_config: RunConfig, policy: Policy) -> None:
    """Raise `RequestRejectedError` unless `request` belongs to the run's job and is within `policy`.

    It also checks every array against its schema, and that a job which evaluates a model is sent that model.
    """
    stage, fitted, array, job = get_stage(request), request.fitted, request.array, run_config.job
    if not get_job_definition(job.name).is_stage_permitted(stage, job, in_fold=bool(request.fit)):
        scope = "within a fold" if request.fit else f"outside a fold with job.test = {job.test}"
        raise RequestRejectedError(
            f"request.stage is {stage.name!r}; expected a stage that the job {job.name!r} has {scope}."
        )
    check_fitted_study(fitted, needs_counts=stage.needs_count, needs_model=stage.needs_model)
    if stage in (EVALUATE_MODELS, PERMUTATION):
        _check_evaluated_models(request, run_config, policy)
    elif request.models:
        raise RequestRejectedError(f"request.models is not empty; expected none for stage {stage.name!r}.")
    # With `privacy.epsilon` the count is too noisy to check, and the noise protects a small federation.
    if (
        stage.needs_count
        and not fitted.study.has_epsilon
        and fitted.subjects < policy.min_federation_subjects
    ):
        raise RequestRejectedError(
            f"request.fitted.subjects is {fitted.subjects:g}; its policy needs at least "
            f"{policy.min_federation_subjects} subjects in the federation (min_federation_subjects)."
        )
    if stage.needs_model:
        check_model(fitted, policy, model_count=_count_fold_models(run_config))
    expected_shape = (
        (count_weights(fitted),)
        if stage.takes_weights
        else stage.get_array_shape and stage.get_array_shape(request)
    )
    actual_shape = None if array is None else array.shape
    if expected_shape != actual_shape:
        raise RequestRejectedError(
            f"request.array for stage {stage.name!r} has shape {actual_shape!s:.60}; "
            f"expected {expected_shape!s:.60}."
        )
    if array is not None:
        kinds = "f" if stage.takes_weights else "fib"
        ArraySchema(array.shape, kinds, stage.is_valid_array).check_array("request.array", array)
    for model in (request.models or [request] * stage.takes_weights) if job.model_run else ():
        if compute_model_digest(model.fitted, model.required_array, model.temperature) != job.model_digest:
            raise RequestRejectedError(
                f"the request's model is not that of job.model_digest, {job.model_digest}."
            )
    if stage is stages.INITIAL_WEIGHTS:
        expected_sizes = get_layout(Architecture.from_fitted(fitted)).sizes
        if not np.array_equal(request.required_array, expected_sizes):
            raise RequestRejectedError(
                f"request.array for stage {stage.name!r} is {request.required_array.tolist()!s:.90}; "
                f"expected the weight layout of the study's model, {expected_sizes.tolist()!s:.90}."
            )


def _check_evaluated_models(request: Request, run_config: RunConfig, policy: Policy) -> None:
    """Raise `RequestRejectedError` unless `request.models` are the models that the job evaluates.

    Those are the models of every fold in order, or the run's single model. Each must also be within `policy`,
    and have the expected array shape and the request's signals.
    """
    fits = run_config.list_evaluated_fits()
    if request.stage == PERMUTATION.name:
        if request.round > run_config.job.permutations or not run_config.job.permutations:
            raise RequestRejectedError(
                f"request.round is {request.round}; the job has {run_config.job.permutations} permutations."
            )
        fits = run_config.list_permutation_fits(request.round)
    expected_studies: list[tuple[object, object]] = [(fit, run_config.fold_studies[fit]) for fit in fits] or [
        (None, run_config.study)
    ]
    if [(model.fit, model.fitted.study) for model in request.models] != expected_studies:
        raise RequestRejectedError(
            f"request.models has {len(request.models)} models; expected the {len(expected_studies)} of the "
            f"job {run_config.job.name!r} in order, each with its fold and study."
        )
    for index, model in enumerate(request.models):
        is_demographic_baseline = model.fit and model.fit.kind == "control"
        check_fitted_study(model.fitted, needs_counts=True, needs_model=False)
        if not is_demographic_baseline:
            check_model(model.fitted, policy, model_count=_count_fold_models(run_config))
            _check_ood_arrays(model.fitted)
        expected_shape = (
            demographic_baseline.get_parameter_shape(run_config.study)
            if is_demographic_baseline
            else (count_weights(model.fitted),)
        )
        ArraySchema(expected_shape).check_array(f"request.models[{index}].array", model.required_array)
        if model.fitted.signals != request.fitted.signals:
            raise RequestRejectedError(
                f"request.models[{index}].fitted.signals is {model.fitted.signals!s:.80}; "
                f"expected request.fitted.signals, {request.fitted.signals!s:.80}."
            )


def _check_ood_arrays(fitted: FittedStudy) -> None:
    """Raise `RequestRejectedError` unless the out-of-distribution arrays of `fitted` fit its inputs."""
    inputs = [np.ones((1, *shape), np.float32) for shape in Architecture.from_fitted(fitted).shapes]
    try:
        compute_ood_ratios(inputs, fitted)
    except (IndexError, ValueError):
        raise RequestRejectedError(
            "fitted.arrays has out-of-distribution arrays that do not match the model's inputs."
        ) from None


def _count_fold_models(run_config: RunConfig) -> int:
    """Return how many copies of the study's model the run trains: one per fold and repeat, or else 1."""
    return sum(fit.kind == "own" for fit in run_config.list_evaluated_fits()) or 1


def check_model(fitted: FittedStudy, policy: Policy, *, model_count: int = 1) -> None:
    """Raise `RequestRejectedError` if `fitted` is inconsistent, or `model_count` such models exceed
    `policy`.
    """
    check_fitted_study(fitted, needs_counts=True, needs_model=True)
    if (weight_count := count_weights(fitted) * model_count) > policy.max_weights:
        scope = f" in all {model_count} folds together" if model_count > 1 else ""
        raise RequestRejectedError(
            f"the study's model has {weight_count:,} weights{scope}; "
            f"its policy allows at most {policy.max_weights:,} weights (max_weights)."
        )
    training, architecture = fitted.study.training, Architecture.from_fitted(fitted)
    max_steps = max(map(_count_encoder_steps, architecture.shapes, architecture.encoders), default=1)
    operation_count = weight_count * max_steps * training.windows_per_subject * training.local_epochs
    if operation_count > policy.max_work:
        raise RequestRejectedError(
            f"its policy allows {policy.max_work:.0e} operations for a subject in a round (max_work), and "
            f"the study takes {operation_count:.0e}. Lower model.units, training.local_epochs or "
            "training.windows_per_subject."
        )


def check_memory(study: Study, signals: Sequence[str], subject_count: int, policy: Policy) -> None:
    """Raise `RequestRejectedError` if the study's estimated memory exceeds the policy's or what is available.

    The estimate uses the settings and `subject_count`, rounded up to a power of two, and no recording. The
    message omits it, because it would reveal the site's size.
    """
    fitted, rounded_count = (
        FittedStudy(study=study, signals=tuple(signals)).copy_with_unit_scale(),
        1 << (subject_count - 1).bit_length(),
    )
    training, model, architecture, float_count = (
        study.training,
        study.model,
        Architecture.from_fitted(fitted),
        0.0,
    )
    selected_fraction = 1 if study.selection.method == "none" else study.selection.start_share
    for input_name, (frame_count, feature_count), encoder in zip(
        fitted.input_names, architecture.shapes, architecture.encoders, strict=True
    ):
        window_count = (
            1
            if is_summary_input(input_name)
            else getattr(study.get_signal_settings(input_name), "max_windows", 1)
        )
        row_count = max(min(training.batch_size, rounded_count * training.windows_per_subject), window_count)
        # The raw and the standardised features, and three copies of an epoch.
        float_count += (
            rounded_count
            * frame_count
            * feature_count
            * ((1 + selected_fraction) * window_count + 3 * selected_fraction * training.windows_per_subject)
        )
        if encoder.build:  # the activations of one batch
            float_count += (
                row_count
                * _count_encoder_steps((frame_count, round(selected_fraction * feature_count)), encoder)
                * _ACTIVATIONS_PER_UNIT
                * model.units
                * model.layers
            )
    if 4 * float_count > min(policy.max_memory_gb * 1e9, get_memory_limit_bytes()):
        raise RequestRejectedError(
            f"the study needs more memory than its policy (max_memory_gb = {policy.max_memory_gb:g}) or its "
            "machine allows. Lower training.batch_size, training.windows_per_subject, model.units, or the "
            "frames and features of a window."
        )


def _count_encoder_steps(shape: tuple[int, int], encoder: Encoder) -> int:
    """Return how many times `encoder` applies its weights to a window of `shape`.

    `shape` is (n_frames, n_features). A neural encoder steps along the frames, or along the features if the
    window has a single frame. The linear encoder takes 1 step.
    """
    if not encoder.build:
        return 1
    return shape[0] if shape[0] > 1 else shape[1]


def check_roster(roster: Roster, policy: Policy) -> None:
    """Raise `RequestRejectedError` if the models of the run exceed `policy.max_weights` or `max_work`.

    It runs before the run begins. It is skipped for a job without a model, if no signal is trainable, or if
    feature selection has yet to determine the model's size.
    """
    study = roster.proposal.study
    if (
        roster.trainable_signals
        and study.selection.method == "none"
        and roster.proposal.job.traits.uses_model
    ):
        fitted = FittedStudy(
            study=study, signals=roster.trainable_signals, class_counts=(1,) * len(study.classes)
        )
        check_model(fitted.copy_with_unit_scale(), policy, model_count=_count_fold_models(roster.proposal))
