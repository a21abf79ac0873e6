"""The stage handlers for metrics, ablations, feature attribution and out-of-distribution detection."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedmdd_client.cohort.site_cohort import SiteCohort, get_table_sites
from fedmdd_client.handlers.stage_handler import Contributions, SiteMetrics
from fedmdd_common.arrays import Array, Floats
from fedmdd_common.config.fitted import FittedStudy, Split
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.evaluation.accumulator import round_losses, stack_statistics
from fedmdd_common.inference.attribution import compute_attribution_sums, iterate_bounded_contrasts
from fedmdd_common.inference.out_of_distribution import (
    LOG_DISTANCE_RANGE,
    compute_input_means,
    compute_log_distances,
    compute_window_mean,
)
from fedmdd_common.inference.prediction import (
    build_subject_inputs,
    compute_calibrated_gradients,
    compute_outputs_by_head_weights,
    list_present_signals,
    select_signal_inputs,
)
from fedmdd_common.jobs.stages.held_out import MAX_LOGIT_NORM, SITE_ONLY_PREFIX, list_ablations
from fedmdd_common.jobs.stages.vector import FieldValues
from fedmdd_common.models.architecture import Architecture
from fedmdd_common.models.batches import SubjectInputs
from fedmdd_common.models.ensemble import get_head_weights, list_candidate_head_weights, select_head_weights
from fedmdd_common.models.file import INPUT_ARRAY_SUFFIXES
from fedmdd_common.privacy.mechanism import clip_vector
from fedmdd_common.protocol.messages import Request
from fedmdd_common.statistics.metrics import get_positive_index
from fedmdd_common.statistics.operating_point import bound_log_odds, compute_log_odds_moments
from fedmdd_common.statistics.site_stratified import compute_site_contrasts, compute_site_only_logits
from fedmdd_common.statistics.summable import Purpose
from fedmdd_common.tasks import get_task
from fedmdd_common.tasks.task import get_labels


def compute_validation_statistics(request: Request, cohort: SiteCohort, purpose: Purpose) -> dict[str, Any]:
    """Return the summable statistics of the weights in `request.array` on the validation split.

    `purpose`, such as "round" or "calibration", selects the statistics, and losses are rounded. Each array
    has one row for each (encoder, linear) pair of ensemble weights that the server compares.
    """
    fitted, study = request.fitted, request.fitted.study
    inputs, labels = cohort.get_labelled_inputs("validation", fitted)
    sites, candidate_logits = (
        cohort.get_split_sites("validation", fitted),
        _compute_logits(request, inputs, list_candidate_head_weights(fitted, purpose)),
    )
    statistics_class = get_task(study).released_statistics
    rows = [
        statistics_class.sum_outputs(logits, labels, study, sites, purpose) for logits in candidate_logits
    ]
    return round_losses(stack_statistics(rows), study)


def validate_round(request: Request, cohort: SiteCohort) -> Contributions:
    """Yield the validation statistics from which the server computes a round's metrics."""
    yield compute_validation_statistics(request, cohort, "round")


def compute_calibration_statistics(request: Request, cohort: SiteCohort) -> Contributions:
    """Yield the validation statistics from which the server calibrates the model."""
    yield compute_validation_statistics(request, cohort, "calibration")


def compute_site_validation_metrics(request: Request, cohort: SiteCohort, values: FieldValues) -> SiteMetrics:
    """Return the site's validation subject count, and its metrics keyed as "validation_NAME".

    `values` has the fields of the site's own vector. Returns (0, {}) if they have no validation statistics.
    """
    if "losses" not in values:
        return 0, {}
    metrics = select_head_weights(values, request.fitted, "round")[1].compute_validation_metrics()
    return metrics.subjects, {f"validation_{name}": value for name, value in metrics if value is not None}


def evaluate_test_split(request: Request, cohort: SiteCohort) -> Contributions:
    """Yield the summable statistics of the request's model on the test split."""
    fitted, study = request.fitted, request.fitted.study
    (inputs, labels), sites = (
        cohort.get_labelled_inputs("test", fitted),
        cohort.get_split_sites("test", fitted),
    )
    (logits,) = _compute_logits(request, inputs, [get_head_weights(fitted)])
    yield get_task(study).released_statistics.sum_outputs(logits, labels, study, sites, "test")


def evaluate_ablations(request: Request, cohort: SiteCohort) -> Contributions:
    """Yield the summable statistics of reduced versions of the model, and of the site-only baseline.

    There is a row for each subset of the signals, and for the encoders and the linear heads alone. They are
    computed on the test split, or on the validation split if the run does not evaluate a test set.
    """
    fitted, study, task = request.fitted, request.fitted.study, get_task(request.fitted.study)
    split: Split = "test" if study.split.test and cohort.job.test else "validation"
    (inputs, truth), sites = cohort.get_labelled_inputs(split, fitted), cohort.get_split_sites(split, fitted)
    one_hot_labels = np.eye(len(study.classes))[get_labels(cohort.get_subjects(split, fitted.signals))]
    weights_by_head = {"both": get_head_weights(fitted), "linear": (0, 1), "encoder": (1, 0)}
    rows, class_logits = [], []
    for signals, head in list_ablations(fitted):
        indices = [
            index
            for index, subject_inputs in enumerate(inputs)
            if set(signals) <= set(list_present_signals(subject_inputs, fitted))
        ]
        ablated_inputs = [select_signal_inputs(inputs[index], signals, fitted) for index in indices]
        (logits,) = _compute_logits(request, ablated_inputs, [weights_by_head[head]])
        rows.append(
            task.released_statistics.sum_outputs(logits, truth[indices], study, sites[indices], "ablation")
        )
        if head == "both":
            centred = logits - logits.mean(axis=1, keepdims=True)
            clipped = [clip_vector(row, MAX_LOGIT_NORM if study.has_noise else math.inf) for row in centred]
            class_logits.append(one_hot_labels[indices].T @ np.reshape(clipped, centred.shape))
    yield stack_statistics(rows) | {"class_logits": class_logits}
    if task.has_class_logits:
        logits = compute_site_baseline_outputs(cohort.get_subjects("training", fitted.signals), sites, fitted)
        sums = task.statistics.sum_outputs(logits, truth, study, sites, "test")
        yield {SITE_ONLY_PREFIX + name: values for name, values in sums.items()}


def sum_log_odds_moments(request: Request, cohort: SiteCohort) -> Contributions:
    """Yield the count, sum and sum of squares of the predicted log odds, to choose a threshold.

    Each array (2,) is for true controls and true patients, and is rounded unless it gets noise. They cover
    the validation split, and the test split if the job may use it.
    """
    fitted = request.fitted
    splits: tuple[Split, ...] = ("validation", "test") if cohort.job.test else ("validation",)
    for split in splits:
        inputs, labels = cohort.get_labelled_inputs(split, fitted)
        (logits,) = _compute_logits(request, inputs, [get_head_weights(fitted)])
        logits = bound_log_odds(logits) if fitted.study.has_noise else logits
        moments = compute_log_odds_moments(logits, labels, get_positive_index(fitted.study.classes))
        moments = moments if fitted.study.has_noise else moments.round(2)
        yield dict(zip(("counts", "sums", "squares"), moments.T, strict=True))


def sum_attribution_terms(request: Request, cohort: SiteCohort) -> Contributions:
    """Yield the feature attribution sums and the subject count of each model input.

    They cover the training and validation splits, so that no test subject is used.
    """
    fitted, task = request.fitted, get_task(request.fitted.study)
    subjects = [
        *cohort.get_subjects("training", fitted.signals),
        *cohort.get_subjects("validation", fitted.signals),
    ]
    inputs = [build_subject_inputs(subject, fitted) for subject in subjects]
    targets = task.encode_targets(task.get_targets(cohort.coarsen_scores(subjects)))
    if fitted.study.has_noise:
        yield from _iterate_bounded_attribution_terms(request, inputs, targets, get_table_sites(subjects))
        return
    sites, sums, subject_counts = get_table_sites(subjects), {}, []
    for input_index, gradients in enumerate(
        compute_calibrated_gradients(fitted, request.required_array, request.temperature, inputs)
    ):
        window_means = {
            subject_index: compute_window_mean(windows)
            for subject_index, subject_inputs in enumerate(inputs)
            if (windows := subject_inputs[input_index]) is not None
        }
        indices = list(window_means)
        sums[fitted.input_names[input_index]] = compute_attribution_sums(
            gradients[indices], np.array([*window_means.values()]), targets[indices], sites[indices]
        )
        subject_counts.append(len(indices))
    yield sums | {"people": subject_counts}


def _iterate_bounded_attribution_terms(
    request: Request, inputs: Sequence[SubjectInputs], targets: Floats, sites: Array
) -> Contributions:
    """Yield the attribution terms of subjects with `inputs`, encoded `targets` and `sites`, for a sum with
    noise.

    The input gradients are those at the training mean, so they depend on no subject.
    """
    fitted, subject_counts = request.fitted, []
    mean_inputs = [np.zeros((1, *shape), np.float32) for shape in Architecture.from_fitted(fitted).shapes]
    gradients = compute_calibrated_gradients(
        fitted, request.required_array, request.temperature, [mean_inputs]
    )
    input_means = [compute_input_means(subject_inputs, fitted) for subject_inputs in inputs]
    targets = targets if targets.shape[1] > 2 else targets[:, -1:]
    for name, (gradient,) in zip(fitted.input_names, gradients, strict=True):
        indices = [index for index, means in enumerate(input_means) if name in means]
        contrasts, variances = compute_site_contrasts(targets[indices], sites[indices])
        subject_counts.append(len(indices))
        yield {f"{name} gradients": len(indices) * gradient, f"{name} variances": variances}
        window_means = np.array([input_means[index][name] for index in indices])
        yield from (
            {f"{name} contrasts": term} for term in iterate_bounded_contrasts(window_means, contrasts)
        )
    yield {"people": subject_counts}


def compute_distance_moments(request: Request, cohort: SiteCohort) -> Contributions:
    """Yield, by signal, each training subject's clamped log distances from the mean, and their squares.

    A fold that calibrates a final model yields those of its held-out subjects instead.
    """
    fitted = request.fitted
    fitted = fitted.model_copy(
        update={
            "arrays": {
                name: array for name, array in fitted.arrays.items() if name.endswith(INPUT_ARRAY_SUFFIXES)
            }
        }
    )
    split: Split = "validation" if cohort.job.trains_after_folds else "training"
    for subject in cohort.get_subjects(split, fitted.signals):
        input_means = compute_input_means(build_subject_inputs(subject, fitted), fitted)
        for signal in subject.windows:
            distances = np.clip(
                np.nan_to_num(compute_log_distances(input_means, fitted, signal)), *LOG_DISTANCE_RANGE
            )
            yield {signal: (distances - np.mean(LOG_DISTANCE_RANGE)) ** np.array([[1], [2]])}


def _compute_logits(
    request: Request, inputs: Sequence[SubjectInputs], ensemble_weights: Sequence[tuple[float, float]]
) -> Floats:
    """Return the calibrated outputs (n_pairs, n_subjects, n_outputs) of the request's model.

    `inputs` has each subject's model inputs. Each pair in `ensemble_weights` weights the encoder heads and
    the linear heads.
    """
    return compute_outputs_by_head_weights(
        request.fitted, request.required_array, request.temperature, inputs, ensemble_weights
    )


def compute_site_baseline_outputs(
    reference_subjects: Sequence[PreparedSubject], sites: Array, fitted: FittedStudy
) -> Floats:
    """Return the logits (n_subjects, n_outputs) of a baseline that predicts from the site alone.

    `sites` (n_subjects,) has each subject's site. The logits come from the class counts of
    `reference_subjects` at that site, and are rounded to integers so that they reveal no exact class
    fraction.
    """
    labels, reference_sites, class_count = (
        get_labels(reference_subjects),
        get_table_sites(reference_subjects),
        len(fitted.study.classes),
    )
    counts = np.array(
        [np.bincount(labels[reference_sites == site], minlength=class_count) for site in sites], float
    )
    logits = compute_site_only_logits(counts.reshape(-1, class_count), np.array(fitted.class_counts))
    rounded_logits: Floats = np.round(logits - logits[:, :1])
    return rounded_logits[:, : get_task(fitted.study).output_count]
