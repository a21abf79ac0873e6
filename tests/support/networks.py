"""Small networks and synthetic inputs for the tests of the model."""

import numpy as np

from fedmdd_common.config.learning import TrainingSettings
from fedmdd_common.models import factory
from fedmdd_common.models.training_data import TrainingSet


def train_weights(
    architecture, weights, subjects, labels, *, seed=0, weight_decay=0, proximal_mu=0, **settings
):
    """Return the weights after one round of local training. `settings` are those of `TrainingSettings`."""
    trainer = factory.get_trainer(architecture, TrainingSettings(**settings))
    options = {"weight_decay": weight_decay, "proximal_mu": proximal_mu, "rng": np.random.default_rng(seed)}
    return trainer.train(weights, TrainingSet(subjects, labels), **options)[0]


def compute_logits(architecture, weights, subjects, head_weights=(1, 1)):
    """Return the logits (n_subjects, n_outputs) of the network with `weights` for `subjects`.

    `head_weights` are the ensemble weights of its encoder head and its linear head.
    """
    return factory.get_predictor(architecture).compute_logits(weights, subjects, [head_weights])[0]


def clear_network_caches():
    """Discard the cached networks, which would outlive a test's change to the encoder registry."""
    for function in vars(factory).values():
        if hasattr(function, "cache_clear"):
            function.cache_clear()
