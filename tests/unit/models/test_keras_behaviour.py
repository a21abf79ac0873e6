"""Standard Keras layer behaviour in a custom encoder: dropout, frozen weights, regularisers and seeds."""

import random

import keras
import numpy as np
import pytest
from keras import layers

from fedmdd_common.config.encoders import ENCODERS, Encoder
from fedmdd_common.config.learning import ModelSettings
from fedmdd_common.models.architecture import Architecture
from fedmdd_common.models.factory import get_layout, initialize_weights
from support.networks import clear_network_caches, compute_logits, train_weights

SHAPES = ((4, 6),)


@pytest.fixture
def architecture_factory(monkeypatch):
    """A function from layer factories to an architecture whose encoder applies those layers."""

    def register_encoder(*layer_factories):
        def build_encoder(window, settings, private):
            for layer_factory in layer_factories:
                window = layer_factory()(window)
            return layers.Flatten()(window)

        monkeypatch.setitem(ENCODERS, "custom", Encoder(build_encoder))
        clear_network_caches()
        return Architecture(
            ModelSettings(encoder="custom", dropout=0, linear_path=False), SHAPES, 2, private=False
        )

    return register_encoder


def train_on_ones(architecture, weights, subject_count=8, **options):
    """Return `weights` after one round on `subject_count` subjects of class 0 whose features are all 1."""
    subjects, labels = [[np.ones((1, *SHAPES[0]), np.float32)]] * subject_count, np.zeros(subject_count, int)
    return train_weights(architecture, weights, subjects, labels, noise=0, encoder_learning_rate=0, **options)


@pytest.mark.parametrize(("step_count", "min_fraction", "max_fraction"), [(1, 0.15, 0.85), (16, 1, 1)])
def test_dropout_samples_new_mask_at_each_step(architecture_factory, step_count, min_fraction, max_fraction):
    architecture = architecture_factory(lambda: layers.Dropout(0.5))
    initial_weights = initialize_weights(architecture, 0)
    options = {"batch_size": 1, "windows_per_subject": step_count, "learning_rate": 0.001}
    # A weight after the dropout layer is updated only in a step that keeps its input.
    updated, updated_same_seed, updated_other_seed = (
        (train_on_ones(architecture, initial_weights, 1, seed=seed, **options) != initial_weights)[2:]
        for seed in (0, 0, 1)
    )
    assert min_fraction <= updated.mean() <= max_fraction
    assert (updated == updated_same_seed).all()
    assert step_count > 1 or (updated != updated_other_seed).any()


def test_frozen_weights_are_stored_unchanged_and_used_in_prediction(architecture_factory):
    architecture = architecture_factory(lambda: layers.Dense(3, trainable=False))
    weights, frozen_slice = (
        initialize_weights(architecture, 7),
        slice(get_layout(architecture).trainable_slice.stop, None),
    )
    assert len(weights[frozen_slice]) == 6 * 3 + 3
    trained, subjects = train_on_ones(architecture, weights).copy(), [[np.ones((1, *SHAPES[0]), np.float32)]]
    np.testing.assert_array_equal(trained[frozen_slice], weights[frozen_slice])
    trained[frozen_slice] = 0
    # With the frozen layer zeroed, only the classifier's bias remains.
    np.testing.assert_allclose(compute_logits(architecture, trained, subjects)[0], trained[:2])


def test_trainer_applies_kernel_regulariser_and_constraint(architecture_factory):
    def train_kernel(**options):
        architecture = architecture_factory(lambda: layers.Dense(3, use_bias=False, **options))
        return train_on_ones(architecture, initialize_weights(architecture, 0))[2:20]

    unconstrained = train_kernel()
    assert (
        np.linalg.norm(train_kernel(kernel_regularizer=keras.regularizers.L2(3)))
        < np.linalg.norm(unconstrained) / 2
    )
    assert train_kernel(kernel_constraint="non_neg").min() >= 0 > unconstrained.min()


def test_trainer_traces_once_for_all_batch_sizes(architecture_factory):
    calls = []
    architecture = architecture_factory(
        lambda: layers.Lambda(lambda x: calls.append(x) or x, lambda shape: shape)
    )
    for subject_count in (1, 2, 3):
        train_on_ones(architecture, initialize_weights(architecture, 0), subject_count, windows_per_subject=1)
    assert len(calls) == 1


@pytest.mark.parametrize("encoder", ["bilstm", "cnn"])
def test_initialize_weights_is_seeded_and_preserves_global_rng_state(encoder):
    initial_states = random.getstate(), np.random.get_state()[1].tolist()
    architecture = Architecture(ModelSettings(encoder=encoder, units=3), SHAPES, 2, private=False)
    weights, same_seed_weights, other_seed_weights = (
        initialize_weights.__wrapped__(architecture, seed) for seed in (1, 1, 2)
    )
    assert (random.getstate(), np.random.get_state()[1].tolist()) == initial_states
    assert (weights == same_seed_weights).all() and (weights != other_seed_weights).any()
