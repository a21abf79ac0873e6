"""The trainer and predictor, against finite differences, closed forms and NumPy."""

import numpy as np
import pytest

from fedmdd_common.config.learning import ModelSettings, TrainingSettings
from fedmdd_common.models.architecture import Architecture
from fedmdd_common.models.factory import get_layout, get_predictor, get_trainer, initialize_weights
from fedmdd_common.models.loss_derivatives import differentiate_loss
from fedmdd_common.models.training_data import TrainingSet
from fedmdd_common.statistics.predictions import compute_softmax
from fedmdd_common.tasks.classification import ClassificationTask
from fedmdd_common.tasks.regression import RegressionTask
from support.networks import compute_logits, train_weights

SHAPES = ((3, 3), (1, 6), (2, 2))
MODEL_OPTIONS = [{}, {"encoder": "lstm", "dense": (5, 4), "layers": 2, "encoder_input": "windows"}]
DETERMINISTIC_OPTIONS = {"noise": 0, "signal_dropout": 0, "windows_per_subject": 1}
LABELS = np.array([0, 2, 1, 2])
FINITE_DIFFERENCE_STEP = 1e-3


@pytest.fixture(params=MODEL_OPTIONS, ids=str)
def small_network(request):
    """An architecture of three inputs, its weights, and four one-window subjects, some lacking an input."""
    settings, rng = (
        ModelSettings(units=2, linear_size=2, dropout=0, **request.param),
        np.random.default_rng(0),
    )
    architecture = Architecture(settings, SHAPES, 3, False, (None, "linear", None))
    subjects = [
        [
            rng.standard_normal((1, *shape), np.float32) if is_present else None
            for shape, is_present in zip(SHAPES, row, strict=True)
        ]
        for row in [[1, 1, 1], [1, 1, 0], [0, 0, 1], [1, 1, 1]]
    ]
    return architecture, rng.normal(0, 0.5, get_layout(architecture).size).astype(np.float32), subjects


def compute_subject_gradients(architecture, weights, subjects):
    trainer = get_trainer(architecture, TrainingSettings(**DETERMINISTIC_OPTIONS))
    results = trainer.iterate_subject_gradients(
        weights, TrainingSet(subjects, LABELS), rng=np.random.default_rng(0)
    )
    return np.array([gradient for _, gradient in results])


def test_subject_gradients_match_finite_differences_of_both_heads_losses(small_network):
    architecture, weights, subjects = small_network

    def compute_losses(weights):
        logits = get_predictor(architecture).compute_logits(weights, subjects, [(1, 0), (0, 1)])
        return -np.log(compute_softmax(logits)[:, np.arange(4), LABELS]).sum(axis=0)

    steps = FINITE_DIFFERENCE_STEP * np.eye(len(weights), dtype=np.float32)
    differences = np.array(
        [compute_losses(weights + step) - compute_losses(weights - step) for step in steps]
    )
    gradients = compute_subject_gradients(architecture, weights, subjects)
    np.testing.assert_allclose(gradients, differences.T / (2 * FINITE_DIFFERENCE_STEP), atol=0.01)


def test_subject_gradient_does_not_depend_on_other_subjects(small_network):
    architecture, weights, subjects = small_network
    altered = [[100 * windows for windows in subjects[0]], *subjects[1:]]
    before, after = (
        compute_subject_gradients(architecture, weights, cohort) for cohort in (subjects, altered)
    )
    np.testing.assert_array_equal(before[1:], after[1:])
    assert np.abs(before[0] - after[0]).max() > 0.1


def test_input_gradients_match_finite_differences_of_window_means(small_network):
    architecture, weights, subjects = small_network

    def compute_shifted_logits(input_index, offset):
        shifted = [
            [
                windows + offset if index == input_index and windows is not None else windows
                for index, windows in enumerate(inputs)
            ]
            for inputs in subjects
        ]
        return compute_logits(architecture, weights, shifted, (0.3, 1))

    for index, gradients in enumerate(
        get_predictor(architecture).compute_input_gradients(weights, subjects, (0.3, 1))
    ):
        steps = FINITE_DIFFERENCE_STEP * np.eye(SHAPES[index][1], dtype=np.float32)
        differences = [
            compute_shifted_logits(index, step) - compute_shifted_logits(index, -step) for step in steps
        ]
        np.testing.assert_allclose(
            gradients, np.stack(differences, axis=2) / (2 * FINITE_DIFFERENCE_STEP), atol=0.01
        )


def test_first_step_is_adam_for_encoders_and_sgd_for_linear_heads(small_network):
    architecture, weights, subjects = small_network
    gradient = compute_subject_gradients(architecture, weights, subjects).mean(axis=0)
    gradient *= min(1, 5 / np.linalg.norm(gradient))
    adam_direction = gradient + 0.02 * weights
    adam_direction /= np.abs(adam_direction) + 1e-7 / np.sqrt(1 - 0.999)
    for _ in range(2):  # the optimiser state must be reset in each call
        trained = train_weights(
            architecture, weights, subjects, LABELS, weight_decay=[0.02, 0.5], **DETERMINISTIC_OPTIONS
        )
        is_sgd = np.isclose(trained, weights - 0.05 * (gradient + 0.5 * weights), atol=1e-6)
        is_adam = np.isclose(trained, weights - 0.005 * adam_direction, atol=1e-5)
        bias_count = (*architecture.settings.dense, 3)[0]
        assert (is_sgd | is_adam).all()
        assert is_sgd.sum() == bias_count + 3 * (2 * 3 + 6 + 2 * 2)


def test_linear_model_follows_clipped_proximal_gradient_descent():
    architecture = Architecture(ModelSettings(encoder="linear", linear_size=0), ((1, 5),), 3, False)
    features = 30 * np.random.default_rng(0).standard_normal((4, 5), np.float32)
    start = initialize_weights(architecture, 0) + np.float32(0.1)
    design, expected, norms = np.c_[np.ones(4), features], start.reshape(6, 3).astype(float), []
    for _ in range(6):
        gradient = design.T @ (compute_softmax(design @ expected) - np.eye(3)[LABELS]) / 4
        norms.append(np.linalg.norm(gradient))
        expected -= 0.05 * (gradient * min(1, 5 / norms[-1]) + 0.5 * expected + 0.3 * (expected - 0.1))
    subjects = [[row[None, None]] for row in features]
    trained = train_weights(
        architecture,
        start,
        subjects,
        LABELS,
        weight_decay=0.5,
        proximal_mu=0.3,
        local_epochs=6,
        **DETERMINISTIC_OPTIONS,
    )
    assert min(norms) < 5 < max(norms)
    np.testing.assert_allclose(trained, expected.ravel(), atol=1e-5)


def test_training_noise_has_the_requested_std():
    architecture = Architecture(ModelSettings(), ((3, 100),), 2, False)
    training_set = TrainingSet([[np.zeros((1, 3, 100), np.float32)]], np.array([0]))
    settings = TrainingSettings(noise=0.3, windows_per_subject=400)
    (batch,) = training_set.iterate_subject_batches(architecture, settings, np.random.default_rng(0))
    assert batch.inputs.offsets[0].std() == pytest.approx(0.3, abs=0.005)  # five standard errors


def test_loss_derivatives_match_closed_forms():
    outputs = np.random.default_rng(0).normal(0, 2, (4, 3))
    probabilities = compute_softmax(outputs)
    gradients, hessians = differentiate_loss(ClassificationTask.compute_loss, LABELS, outputs)
    np.testing.assert_allclose(gradients, probabilities - np.eye(3)[LABELS], atol=1e-12)
    np.testing.assert_allclose(
        hessians, probabilities[:, :, None] * (np.eye(3) - probabilities[:, None]), atol=1e-12
    )
    gradients, hessians = differentiate_loss(RegressionTask.compute_loss, LABELS, outputs[:, :1])
    np.testing.assert_allclose(gradients[:, 0], (outputs[:, 0] - LABELS) / 4)
    np.testing.assert_allclose(hessians, np.full((4, 1, 1), 1 / 4))


@pytest.mark.parametrize(("encoder", "frame_count"), [("lstm", 40), ("cnn", 5), ("attention-cnn", 1)])
def test_stacked_subjects_get_the_gradients_that_each_gets_alone(encoder, frame_count):
    """An LSTM of 40 frames is a loop in the graph, which must be vectorised too."""
    settings = ModelSettings(encoder=encoder, units=3, dropout=0)
    architecture = Architecture(settings, ((frame_count, 32),), 3, True)
    subjects = [
        [window[None]]
        for window in np.random.default_rng(0).standard_normal((4, frame_count, 32), np.float32)
    ]
    trainer = get_trainer(architecture, TrainingSettings(**DETERMINISTIC_OPTIONS))

    def compute_gradients(rows):
        results = trainer.iterate_subject_gradients(
            initialize_weights(architecture, 0),
            TrainingSet(subjects[rows], LABELS[rows]),
            rng=np.random.default_rng(0),
        )
        return [gradient for _, gradient in results]

    np.testing.assert_allclose(compute_gradients(slice(4))[2:3], compute_gradients(slice(2, 3)), atol=1e-4)
