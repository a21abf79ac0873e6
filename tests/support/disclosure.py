"""The differencing attack: estimating one subject's features from two models, trained with and
without them.
"""

from dataclasses import replace
from unittest import mock

import numpy as np

from fedmdd_client.governance import split_assignment
from fedmdd_common.config.fitted import compress_values
from fedmdd_common.config.job import JobSettings
from fedmdd_common.config.plan import AnalysisPlan
from fedmdd_common.inference.out_of_distribution import compute_input_means
from fedmdd_common.inference.prediction import build_subject_inputs, compute_calibrated_gradients
from fedmdd_common.models.architecture import Architecture
from fedmdd_server.store.plans import set_plan
from support.federations import LocalFederation, load_run_model


def train_without_subject(federation: LocalFederation, study, training_index):
    """Return a model of `study`, and the training subjects of the first site.

    Unless `training_index` is None, that one of them is moved to the test split, as a crafted setting could
    do.
    """
    load_participants, subjects = split_assignment.load_participants, []

    def load_and_move(directory, *arguments):
        participants = load_participants(directory, *arguments)
        if directory.is_relative_to(federation.nodes[0].directory):
            indices = [
                index for index, participant in enumerate(participants) if participant.split == "training"
            ]
            subjects[:] = [participants[index].prepared for index in indices]
            if training_index is not None:
                index = indices[training_index]
                participants[index] = replace(participants[index], split="test")
        return participants

    with mock.patch.object(split_assignment, "load_participants", load_and_move):
        run = replace(federation, study=study).run(
            federation.approve_and_retry, JobSettings(reports=False, test=False)
        )
    return load_run_model(run), subjects


def extract_estimates(model, reference):
    """Return the means and the linear weights of `model` (2, n_features), in the standardised units of
    `reference`.
    """
    fitted, means, weights = model.fitted, [], []
    zeros = [np.zeros((1, *shape), np.float32) for shape in Architecture.from_fitted(fitted).shapes]
    for name, (gradient,) in zip(
        fitted.input_names, compute_calibrated_gradients(fitted, model.weights, 1, [zeros]), strict=True
    ):
        mean, reference_arrays = fitted.arrays[f"{name}.mean"], reference.fitted.arrays
        if (unit := fitted.arrays.get(f"{name}.asinh_unit")) is not None:
            mean = compress_values(np.sinh(mean) * unit / 2, reference_arrays[f"{name}.asinh_unit"])
        means.append(mean / reference_arrays[f"{name}.scale"])
        weights.append(gradient[1] - gradient[0])
    return np.array([np.concatenate(means), np.concatenate(weights)])


def measure_differencing(federation: LocalFederation, study, trial_count, subject_count):
    """Return how well the difference of two models gives a subject's features, and the standard error of
    that.

    Each of `trial_count` trials trains one model with all subjects, and one without each of `subject_count`
    of them. The attacker knows the subject's class, and mixes the means and the weights in the best way in
    hindsight. The result is the correlation of that estimate with the standardised features, over all trials
    and features.
    """
    set_plan(federation.server.store, AnalysisPlan(max_runs=10_000, epsilon=1e8), by="test")
    differences, features = [], []
    for trial in range(trial_count):
        reference, subjects = train_without_subject(federation, study, None)
        for index in np.arange(trial * subject_count, (trial + 1) * subject_count) % len(subjects):
            model, subject = train_without_subject(federation, study, index)[0], subjects[index]
            difference = extract_estimates(reference, reference) - extract_estimates(model, reference)
            differences.append(difference * [[1], [2 * subject.label - 1]])
            means = compute_input_means(build_subject_inputs(subject, reference.fitted), reference.fitted)
            features.append(np.concatenate(list(means.values())))
    predictors, targets = np.concatenate(differences, axis=1).T, np.concatenate(features)
    estimates = predictors @ np.linalg.lstsq(predictors, targets)[0]
    return np.corrcoef(estimates, targets)[0, 1], len(targets) ** -0.5
