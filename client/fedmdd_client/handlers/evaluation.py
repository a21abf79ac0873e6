"""The stage handlers that describe a site's cohort, fit the demographic baseline and evaluate models."""

from collections.abc import Sequence

import numpy as np

from fedmdd_client.cohort.folds import is_held_out
from fedmdd_client.cohort.site_cohort import SiteCohort, get_table_sites
from fedmdd_client.governance.split_assignment import Participant
from fedmdd_client.handlers.held_out import compute_site_baseline_outputs
from fedmdd_client.handlers.stage_handler import Contributions
from fedmdd_common.arrays import Floats
from fedmdd_common.datasets.description import noisy
from fedmdd_common.datasets.description.sums import compute_site_sums
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.evaluation import demographic_baseline
from fedmdd_common.evaluation.subgroups import find_subgroup_indices, suppress_small_cells
from fedmdd_common.inference.abstention import should_abstain
from fedmdd_common.inference.prediction import build_subject_inputs, compute_calibrated_outputs
from fedmdd_common.jobs.stages.evaluation import (
    create_comparison_accumulator,
    create_metric_accumulator,
    get_candidate_inputs,
)
from fedmdd_common.protocol.messages import Request
from fedmdd_common.signals import SIGNALS
from fedmdd_common.tasks import get_task
from fedmdd_common.tasks.task import get_labels

_MIN_SITE_CELL_COUNT = 3  # without noise, a site leaves out a subgroup's smaller cells


def describe_cohort(request: Request, cohort: SiteCohort) -> Contributions:
    """Yield the summable descriptive statistics of the site's participants, as one contribution.

    For each signal with a fixed list of possible electrodes, it also has a flag for each one that nearly all
    subjects have, and a flag for having any.
    """
    study, signals = request.fitted.study, request.fitted.signals
    subjects = _get_all_subjects(request, cohort)
    sums = compute_site_sums(
        subjects,
        study,
        signals,
        flow=cohort.get_flow_counts(signals),
        digest=cohort.compute_participant_digest(signals),
    )
    if study.has_noise:
        sums = noisy.bound_site_sums(sums, subjects, study, signals)
    for signal in get_candidate_inputs(study):
        inventory = SIGNALS[signal].inventory
        assert inventory
        common_mask = cohort.get_common_input_mask(signal, inventory)
        sums[f"{signal} inputs"] = np.append(common_mask, common_mask.any())
    yield sums


def compute_covariate_deviations(request: Request, cohort: SiteCohort) -> Contributions:
    """Yield the participants' clamped squared deviations from the class means in `request.array`."""
    yield {
        "squares": noisy.sum_squared_deviations(
            _get_all_subjects(request, cohort), request.required_array, request.fitted.study
        )
    }


def compute_baseline_moments(request: Request, cohort: SiteCohort) -> Contributions:
    """Yield the class counts, and the count, sum and sum of squares of age and of sex.

    They cover the participants of all splits, and are for fitting the demographic baseline. With noise,
    only the class counts are sent.
    """
    sums = demographic_baseline.sum_covariate_moments(
        _get_all_subjects(request, cohort), request.fitted.study
    )
    yield {"by_class": sums["by_class"]} if request.fitted.study.has_noise else sums


def compute_baseline_step(request: Request, cohort: SiteCohort) -> Contributions:
    """Yield each participant's loss gradient and Hessian for one Newton step of the age-and-sex baseline.

    `request.array` has the baseline's current parameters. The participants of all splits count.
    """
    fitted = request.fitted
    if subjects := _get_all_subjects(request, cohort):
        derivatives = demographic_baseline.compute_loss_derivatives(
            subjects, fitted.study, request.required_array, fitted.class_counts
        )
        yield from (
            dict(zip(derivatives, values, strict=True)) for values in zip(*derivatives.values(), strict=True)
        )


def evaluate_models(request: Request, cohort: SiteCohort) -> Contributions:
    """Yield the summable evaluation statistics of `request.models`, overall and by subgroup.

    They include those of the site-only baseline, which predicts from each site's class counts. A single model
    is evaluated on the test split. In each repeat of a cross-validation, each participant is predicted by the
    fold that held them out.
    """
    fitted, job, accumulator = request.fitted, cohort.job, create_metric_accumulator(request)
    participants = [
        participant
        for participant in cohort.get_all_participants(fitted.signals)
        if job.is_cross_validation or participant.split == "test"
    ]
    subjects = [participant.prepared for participant in participants]
    outputs, abstention_count = _predict_held_out_subjects(request, cohort, participants, job.repeats)
    if job.is_cross_validation:
        cohort.save_predictions(subjects, outputs[0])
    subgroup_indices = find_subgroup_indices(
        subjects, fitted.signals, [cohort.site if job.is_leave_one_site_out else None] * len(subjects)
    )
    if not fitted.study.has_noise:  # suppression would let one subject decide whether others count
        strata = get_task(fitted.study).cell_indices[get_labels(subjects)]
        subgroup_indices = suppress_small_cells(
            subgroup_indices, strata, 1 if cohort.policy.simulation else _MIN_SITE_CELL_COUNT
        )
    sites = get_table_sites(subjects)
    baseline_logits = compute_site_baseline_outputs(
        subjects
        if job.is_cross_validation or job.model_run
        else cohort.get_subjects("training", fitted.signals),
        sites,
        fitted,
    )
    yield accumulator.compute_sums(
        outputs, baseline_logits, cohort.get_ground_truth(subjects), sites, subgroup_indices
    )
    if not fitted.study.has_epsilon:
        yield {"abstentions": abstention_count}


def evaluate_permutation(request: Request, cohort: SiteCohort) -> Contributions:
    """Yield the statistics of the out-of-fold predictions under the permutation `request.round`."""
    study, cohort = request.fitted.study, cohort.get_permuted_cohort(request.round)
    participants = cohort.get_all_participants(request.fitted.signals)
    subjects = [participant.prepared for participant in participants]
    outputs = _predict_held_out_subjects(request, cohort, participants, 1)[0][0, 0]
    yield get_task(study).released_statistics.sum_outputs(
        outputs, cohort.get_ground_truth(subjects), study, get_table_sites(subjects), "ablation"
    )


def compare_runs(request: Request, cohort: SiteCohort) -> Contributions:
    """Yield the statistics of the out-of-fold predictions that the site stored in the job's two runs."""
    if not (subjects := [participant.prepared for participant in cohort.participants]):
        return
    outputs = np.array([cohort.load_predictions(run_id, subjects) for run_id in cohort.job.compared_runs])
    sites = get_table_sites(subjects)
    yield create_comparison_accumulator(request.fitted.study).compute_sums(
        outputs,
        compute_site_baseline_outputs(subjects, sites, request.fitted),
        cohort.get_ground_truth(subjects),
        sites,
        {},
    )


def _predict_held_out_subjects(
    request: Request, cohort: SiteCohort, participants: Sequence[Participant], repeat_count: int
) -> tuple[Floats, float]:
    """Return the outputs (n_kinds, n_repeats, n_participants, n_outputs) of `request.models`, and a count.

    The count is of the `participants` on whom the first kind of model abstains, as a mean over the repeats.
    """
    model_kinds = list(dict.fromkeys(model.fit and model.fit.kind for model in request.models))
    output_count, abstention_count = get_task(request.fitted.study).output_count, 0
    outputs = np.zeros((len(model_kinds), repeat_count, len(participants), output_count))
    for model in request.models:
        fit, weights = model.fit, model.required_array
        indices = [
            index
            for index, participant in enumerate(participants)
            if not fit or is_held_out(fit, participant, cohort.site)
        ]
        subjects = [participants[index].prepared for index in indices]
        if fit and fit.kind == "control":
            predictions = demographic_baseline.compute_outputs(subjects, request.fitted.study, weights)
        else:
            inputs = [build_subject_inputs(subject, model.fitted) for subject in subjects]
            predictions = compute_calibrated_outputs(model.fitted, weights, model.temperature, inputs)
            if not fit or fit.kind == "own":
                abstention_count += sum(
                    should_abstain(*arguments, model.fitted)
                    for arguments in zip(subjects, inputs, np.nan_to_num(predictions), strict=True)
                )
        outputs[model_kinds.index(fit and fit.kind), fit.repeat if fit else 0, indices] = predictions
    return outputs, abstention_count / repeat_count


def _get_all_subjects(request: Request, cohort: SiteCohort) -> list[PreparedSubject]:
    """Return the subjects of all splits who have any of the request's signals."""
    return [participant.prepared for participant in cohort.get_all_participants(request.fitted.signals)]
