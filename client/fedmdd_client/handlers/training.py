"""The stage handlers that initialise and train a model."""

import zlib
from contextlib import closing

import numpy as np

from fedmdd_client.cohort.site_cohort import SiteCohort, get_table_sites
from fedmdd_client.handlers.held_out import compute_validation_statistics
from fedmdd_client.handlers.stage_handler import Contributions
from fedmdd_common.arrays import Array, Floats
from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.jobs.stages.training import get_gradient_sizes, should_validate_with_update
from fedmdd_common.models.architecture import Architecture
from fedmdd_common.models.batches import SubjectInputs
from fedmdd_common.models.factory import get_layout, get_trainer, initialize_weights
from fedmdd_common.models.file import get_output_offset
from fedmdd_common.models.training_data import TrainingSet
from fedmdd_common.privacy.gradients import MAX_LOSS, compute_class_weights
from fedmdd_common.privacy.mechanism import clip_vector
from fedmdd_common.protocol.messages import Request
from fedmdd_common.statistics.site_stratified import has_class_contrast
from fedmdd_common.tasks import get_task
from fedmdd_common.tasks.task import get_labels


def report_weight_layout(request: Request, cohort: SiteCohort) -> Contributions:
    """Yield the model's weight counts by kind and submodule, which are the same at every site."""
    yield {"sites": 1, "sizes": get_layout(Architecture.from_fitted(request.fitted)).sizes}


def compute_initial_weights(request: Request, cohort: SiteCohort) -> Contributions:
    """Yield the model's initial weights (n_weights,), which every site derives from the study's seed."""
    fitted = request.fitted
    yield {"sites": 1, "weights": initialize_weights(Architecture.from_fitted(fitted), fitted.study.seed)}


def compute_update(request: Request, cohort: SiteCohort) -> Contributions:
    """Yield the site's update of the weights in `request.array`, and their validation statistics if
    requested.

    With noise, the update is each subject's gradient. Without, it is the weight delta of local training.
    """
    if should_validate_with_update(request):
        yield compute_validation_statistics(request, cohort, "round")
    fitted = request.fitted
    inputs, subjects = (
        cohort.get_labelled_inputs("training", fitted)[0],
        cohort.get_subjects("training", fitted.signals),
    )
    sites = get_table_sites(subjects)
    if fitted.study.should_train_within_sites:
        indices = np.flatnonzero(has_class_contrast(get_labels(subjects), sites))
        inputs, subjects, sites = (
            [inputs[index] for index in indices],
            [subjects[index] for index in indices],
            sites[indices],
        )
    if subjects:
        compute_contributions = (
            _compute_subject_gradients if fitted.study.has_noise else _compute_weight_delta
        )
        yield from compute_contributions(request, cohort, inputs, subjects, sites)


def _compute_weight_delta(
    request: Request,
    cohort: SiteCohort,
    inputs: list[SubjectInputs],
    subjects: list[PreparedSubject],
    sites: Array,
) -> Contributions:
    """Train by minibatches on `subjects`, with `inputs` and `sites`, and yield the weight delta, loss and
    counts.
    """
    fitted, weights = request.fitted, request.required_array
    study, architecture, task = fitted.study, Architecture.from_fitted(fitted), get_task(fitted.study)
    targets = task.get_targets(subjects)
    if study.should_train_within_sites:
        training_set = TrainingSet(inputs, targets, None, task.compute_site_adjustments(targets, sites))
    else:
        loss_weights = task.get_loss_weights(fitted.compute_class_weights())[get_labels(subjects)]
        training_set = TrainingSet(
            inputs, targets, loss_weights, _repeat_output_offset(fitted, len(subjects))
        )
    trained_weights, loss = get_trainer(architecture, study.training).train(
        weights,
        training_set,
        weight_decay=fitted.compute_weight_decays(),
        proximal_mu=study.federation.proximal_mu if study.federation.strategy == "fedprox" else 0.0,
        rng=np.random.default_rng([study.seed, request.round, 0, zlib.crc32(cohort.split_key.encode())]),
    )
    subject_counts = _find_trained_submodules(inputs).sum(axis=0)
    yield {
        "loss": loss * subject_counts[0],
        "subjects": subject_counts,
        "change": get_layout(architecture).compute_weighted_delta(weights, trained_weights, subject_counts),
    }


def _compute_subject_gradients(
    request: Request,
    cohort: SiteCohort,
    inputs: list[SubjectInputs],
    subjects: list[PreparedSubject],
    sites: Array,
) -> Contributions:
    """Yield the clipped gradient and the loss of each of `subjects`, with `inputs` and `sites`, times their
    weight.

    A subject's weight, and any offset of their outputs, depend on the others only through the class counts.
    """
    fitted, weights = request.fitted, request.required_array
    study, architecture, task = fitted.study, Architecture.from_fitted(fitted), get_task(fitted.study)
    offsets = _repeat_output_offset(fitted, len(subjects))
    if study.should_train_within_sites and not task.has_class_logits:
        offsets = task.compute_site_adjustments(task.get_targets(cohort.coarsen_scores(subjects)), sites)
    is_linear = architecture.get_linear_mask(get_layout(architecture))
    linear_norm = get_gradient_sizes(fitted).calibrate(fitted)["linear"].sensitivity
    gradients = get_trainer(architecture, study.training).iterate_subject_gradients(
        weights, TrainingSet(inputs, task.get_targets(subjects), None, offsets), rng=cohort.rng
    )
    with closing(gradients):  # it holds the shared network
        for (loss, gradient), weight, submodules in zip(
            gradients,
            _compute_subject_weights(fitted, subjects, sites),
            _find_trained_submodules(inputs),
            strict=True,
        ):
            gradient = np.pad(gradient, (0, len(weights) - len(gradient)))  # zeros for any frozen weights
            yield {
                "linear": weight * clip_vector(gradient[is_linear], linear_norm),
                "encoder": weight * clip_vector(gradient[~is_linear] / study.privacy.clip_norm, 1),
            }
            if not study.has_epsilon:
                yield {"loss": weight * (min(loss, MAX_LOSS) - MAX_LOSS / 2), "subjects": weight * submodules}


def _compute_subject_weights(
    fitted: FittedStudy, subjects: list[PreparedSubject], sites: Array
) -> list[float]:
    """Return the factor of each of `subjects`' clipped gradient, which balances the classes.

    They are balanced within each of `sites`, or else over the federation. A regression has no such factors.
    """
    study, labels, weights = fitted.study, get_labels(subjects), np.ones(len(subjects))
    for site in np.unique(sites) if get_task(study).has_class_logits else ():
        site_labels = labels[sites == site]
        class_counts = (
            np.bincount(site_labels, minlength=len(study.classes))
            if study.should_train_within_sites
            else np.maximum(fitted.class_counts, 1)
        )
        weights[sites == site] = compute_class_weights(class_counts, study.training)[site_labels]
    return list(map(float, weights))


def _repeat_output_offset(fitted: FittedStudy, subject_count: int) -> Floats:
    return np.tile(get_output_offset(fitted, fitted.signals), (subject_count, 1))


def _find_trained_submodules(inputs: list[SubjectInputs]) -> Array:
    """Return whether each subject trains the classifier, and each model input's branch: (n_subjects, 1 +
    n_inputs).
    """
    return np.array(
        [[True, *(windows is not None for windows in subject_inputs)] for subject_inputs in inputs]
    )
