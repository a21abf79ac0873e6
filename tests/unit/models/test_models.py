import random
import threading

import numpy as np
import pytest

from fedmdd_common.config.learning import ModelSettings
from fedmdd_common.models.architecture import Architecture
from fedmdd_common.models.batches import sample_epoch
from fedmdd_common.models.factory import get_layout, initialize_weights
from support.networks import compute_logits, train_weights

SHAPES = ((5, 3), (4, 2))


def generate_cohort(subject_count, seed):
    """Return the inputs and labels of `subject_count` subjects whose class shifts both signals.

    A third of them lack the first signal, and another third the second.
    """
    rng, labels = np.random.default_rng(seed), np.arange(subject_count) % 2
    return [
        [
            None if index % 3 == signal_index else rng.normal(label - 0.5, 1, (6, *shape)).astype(np.float32)
            for signal_index, shape in enumerate(SHAPES)
        ]
        for index, label in enumerate(labels)
    ], labels


@pytest.mark.parametrize("encoder", ["bilstm", "lstm", "cnn", "attention-cnn", "linear"])
def test_encoder_learns_from_subjects_with_missing_signals(encoder):
    settings = ModelSettings(encoder=encoder, units=8, dense=(8,), linear_path=False, dropout=0.1)
    training_options = {
        "optimizer": "adam",
        "learning_rate": 0.01,
        "encoder_learning_rate": 0,
        "local_epochs": 3,
    }
    architecture = Architecture(settings, SHAPES, 2, private=False)
    initial_weights = initialize_weights(architecture, 0)
    weights = train_weights(architecture, initial_weights, *generate_cohort(42, 0), **training_options)
    test_subjects, labels = generate_cohort(60, 1)
    assert (compute_logits(architecture, weights, test_subjects).argmax(axis=1) == labels).mean() > 0.9

    single_signal_subjects = [inputs for inputs in test_subjects if inputs[1] is None]
    single_signal_weights = train_weights(
        architecture,
        initial_weights,
        single_signal_subjects,
        np.arange(len(single_signal_subjects)) % 2,
        **training_options,
    )
    assert np.isfinite(single_signal_weights).all()
    if encoder == "attention-cnn":  # the absent signal's batch statistics are unchanged
        variance_count = get_layout(architecture).sizes[2, 2]
        np.testing.assert_array_equal(
            single_signal_weights[-variance_count:], initial_weights[-variance_count:]
        )
        assert (weights[-variance_count:] != initial_weights[-variance_count:]).any()


def test_proximal_term_limits_distance_from_initial_weights():
    architecture = Architecture(ModelSettings(units=4), SHAPES, 2, private=False)
    initial_weights = initialize_weights(architecture, 0)
    unregularised_distance, proximal_distance = (
        np.linalg.norm(
            train_weights(architecture, initial_weights, *generate_cohort(30, 0), proximal_mu=mu)
            - initial_weights
        )
        for mu in (0, 10)
    )
    assert proximal_distance < unregularised_distance / 3


def test_private_architecture_has_no_batch_statistics():
    architecture = Architecture(ModelSettings(encoder="attention-cnn"), SHAPES, 2, private=True)
    assert not get_layout(architecture).sizes[1:].any()


def test_sample_epoch_weights_subjects_equally_and_pairs_within_subject():
    subjects = [
        [np.full((window_count, *shape), window_count, np.float32) for shape in SHAPES]
        for window_count in (1, 7, 90)
    ]
    batch = sample_epoch(
        subjects, SHAPES, windows_per_subject=10, signal_dropout=0.5, rng=np.random.default_rng(0)
    )
    assert np.bincount(batch.subject_indices).tolist() == [10, 10, 10]
    for windows in batch.windows:
        np.testing.assert_array_equal(windows[:, 0, 0], np.array([1, 7, 90])[batch.subject_indices])
    assert batch.present.any(axis=1).all()
    assert not batch.present.all()


def test_initial_weights_do_not_depend_on_other_users_of_the_global_generator():
    architecture, stop_event = Architecture(ModelSettings(), ((7, 4),), 2, private=False), threading.Event()
    expected = initialize_weights.__wrapped__(architecture, 3)

    def draw_numbers():
        while not stop_event.wait(0.0001):
            random.random()

    threading.Thread(target=draw_numbers, daemon=True).start()
    actual = initialize_weights.__wrapped__(architecture, 3)
    stop_event.set()
    np.testing.assert_array_equal(actual, expected)
