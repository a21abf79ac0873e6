"""A site's local training, with Keras's optimisers and TensorFlow's automatic differentiation."""

import itertools
import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import keras
import numpy as np
import tensorflow as tf
from keras import ops
from numpy.typing import ArrayLike

from fedmdd_common.arrays import Floats
from fedmdd_common.config.learning import TrainingSettings
from fedmdd_common.models.network import Tensor
from fedmdd_common.models.shared_network import Axes, SharedNetwork, trace_function
from fedmdd_common.models.training_data import TrainingBatch, TrainingSet
from fedmdd_common.runtime.cancellation import CURRENT_CANCELLATION_TOKEN

_MAX_GRADIENT_NORM = 5.0
_MAX_STACKED_VALUES = 3_000_000  # of the gradients and windows of the subjects in one call
_OPTIMIZERS = {"sgd": keras.optimizers.SGD, "adam": keras.optimizers.Adam}


class LocalTrainer:
    """Training with a shared network. Each call passes the flat weights to use, and resets the optimiser.

    An encoder needs Adam and weak regularisation to learn at all, and a linear head needs strong
    regularisation. So if `settings.encoder_learning_rate` is above 0, the encoders have their own optimiser.
    """

    def __init__(self, shared: SharedNetwork, settings: TrainingSettings) -> None:
        self._shared, self._settings, self._architecture = shared, settings, shared.network.architecture
        self._variables = [variable for variable in shared.weight_vector.variables if variable.trainable]
        linear_ids = set(map(id, shared.network.linear_head_variables))
        # For each variable, the index of its optimiser and weight decay: 0 for the encoders', or else 1.
        self._optimizer_indices = [
            int(id(variable) in linear_ids or not settings.encoder_learning_rate)
            for variable in self._variables
        ]
        self._optimizers = {}
        for index in sorted(set(self._optimizer_indices)):
            optimizer = (
                _OPTIMIZERS[settings.optimizer](settings.learning_rate)
                if index
                else keras.optimizers.Adam(settings.encoder_learning_rate)
            )
            optimizer.build(self._select_for_optimizer(self._variables, index))
            self._optimizers[index] = optimizer
        self._initial_optimizer_state = [
            (variable, variable.numpy())
            for optimizer in self._optimizers.values()
            for variable in optimizer.variables
        ]
        self._round_start = [tf.Variable(variable.numpy(), trainable=False) for variable in self._variables]
        batch_signature = self._create_batch_signature((None,), (None,))
        # One subject's batch has a fixed size, and the subjects are a further, leading axis.
        window_count = settings.windows_per_subject
        row_count = window_count * (1 + self._architecture.should_train_heads_separately(settings))
        stacked_signature = self._create_batch_signature((None, window_count), (None, row_count))
        self._run_subject_gradients = trace_function(
            partial(tf.vectorized_map, self._compute_gradients, warn=False), stacked_signature
        )
        values_per_subject = shared.weight_vector.layout.size + window_count * sum(
            map(math.prod, self._architecture.shapes)
        )
        self._subjects_per_call = max(_MAX_STACKED_VALUES // values_per_subject, 1)
        self._run_step = trace_function(
            self._take_step, batch_signature, tf.TensorSpec((2,)), tf.TensorSpec(())
        )

    def train(
        self,
        weights: Floats,
        training_set: TrainingSet,
        *,
        weight_decay: ArrayLike,
        proximal_mu: float,
        rng: np.random.Generator,
    ) -> tuple[Floats, float]:
        """Return the flat weights after the local epochs, and the mean loss of the last epoch.

        `weight_decay` is the L2 coefficient of all weights, or a pair: that of encoders with their own
        optimiser, and that of the rest. `proximal_mu` is FedProx's coefficient.
        """
        settings, weight_decays, losses = self._settings, np.full(2, weight_decay, np.float32), [0.0]
        with self._use_weights(weights, rng, will_change=True):
            for variable, value in self._initial_optimizer_state:
                variable.assign(value)
            for start, variable in zip(self._round_start, self._variables, strict=True):
                start.assign(variable.value)
            for _ in range(settings.local_epochs):
                losses = []
                for batch in training_set.iterate_minibatches(self._architecture, settings, rng):
                    CURRENT_CANCELLATION_TOKEN.get().raise_if_cancelled()
                    losses.append(self._run_step(batch, weight_decays, float(proximal_mu)))
            head_count = 2 if self._architecture.should_train_heads_separately(settings) else 1
            return self._shared.weight_vector.read(), float(np.mean(losses)) / head_count

    def iterate_subject_gradients(
        self, weights: Floats, training_set: TrainingSet, *, rng: np.random.Generator
    ) -> Generator[tuple[float, Floats]]:
        """Yield each subject's own loss at `weights`, and its gradient (n_trainable_weights,).

        If the heads train separately, the loss is that of the linear heads, and the gradient that of both.
        No gradient depends on another subject's data, so clipping one bounds that subject's influence. They
        are not clipped here, and include neither weight decay nor a proximal term.
        """
        with self._use_weights(weights, rng):
            batches = training_set.iterate_subject_batches(self._architecture, self._settings, rng)
            while chunk := list(itertools.islice(batches, self._subjects_per_call)):
                CURRENT_CANCELLATION_TOKEN.get().raise_if_cancelled()
                losses, gradients = self._run_subject_gradients(
                    tf.nest.map_structure(lambda *arrays: np.stack(arrays), *chunk)
                )
                # If the heads train separately, the last rows are those of the linear heads.
                yield from zip(
                    losses[:, -self._settings.windows_per_subject :].sum(axis=1).tolist(),
                    self._shared.weight_vector.flatten(gradients, (len(chunk),)),
                    strict=True,
                )

    def _create_batch_signature(self, window_axes: Axes, row_axes: Axes) -> TrainingBatch:
        """Return the tensor specifications of a batch with those leading axes."""
        rows = tf.TensorSpec(row_axes)
        adjustments = tf.TensorSpec((*row_axes, self._architecture.output_count))
        return TrainingBatch(
            self._shared.create_input_signature(window_axes, row_axes), rows, adjustments, rows
        )

    @contextmanager
    def _use_weights(
        self, weights: Floats, rng: np.random.Generator, *, will_change: bool = False
    ) -> Iterator[None]:
        """Hold the shared network with `weights`, and seed its random layers, such as dropout, from `rng`."""
        network = self._shared.network
        weight_ids = set(map(id, network.weights))
        (layer_rng,) = rng.spawn(1)  # so that the sampled windows do not depend on the number of layers
        with self._shared.use_weights(
            weights, will_change=will_change or bool(network.non_trainable_weights)
        ):
            for variable in network.variables:
                if id(variable) not in weight_ids:  # the state of a seed generator
                    variable.assign(layer_rng.integers(2**30, size=variable.shape).astype(variable.dtype))
            yield

    def _compute_gradients(self, batch: TrainingBatch) -> tuple[Tensor, list[Tensor]]:
        """Return the weighted losses (n_rows,) of `batch`, and the gradient of each trainable variable.

        The gradients include the layers' regularisation penalties, and the returned losses do not.
        """
        network = self._shared.network
        with tf.GradientTape() as tape:
            logits = network(*batch.inputs, training=True) + batch.logit_adjustments
            losses = self._architecture.compute_loss(batch.targets, logits) * batch.loss_weights
            objective = sum(network.losses, ops.sum(losses))
        gradients = tape.gradient(objective, self._variables, unconnected_gradients="zero")
        return losses, list(map(tf.convert_to_tensor, gradients))

    def _take_step(self, batch: TrainingBatch, weight_decays: Tensor, proximal_mu: Tensor) -> Tensor:
        """Update the variables from one minibatch, and return its loss."""
        previous_state = [
            (index, variable, tf.identity(variable.value))
            for index, branch in enumerate(self._shared.network.branches)
            for variable in branch.non_trainable_weights
        ]
        losses, gradients = self._compute_gradients(batch)
        for index, variable, previous in previous_state:  # an absent input must not change batch statistics
            variable.assign(ops.where(ops.any(batch.inputs.row_indices[:, index] > 0), variable, previous))
        clipped, _ = tf.clip_by_global_norm(gradients, _MAX_GRADIENT_NORM)
        regularised = [
            gradient + weight_decays[index] * variable + proximal_mu * (variable - start)
            for gradient, variable, start, index in zip(
                clipped, self._variables, self._round_start, self._optimizer_indices, strict=True
            )
        ]
        for index, optimizer in self._optimizers.items():
            optimizer.apply(self._select_for_optimizer(regularised, index))
        return ops.sum(losses)

    def _select_for_optimizer(self, values: Sequence[Tensor], optimizer_index: int) -> list[Tensor]:
        """Return those of `values`, one per trainable variable, that belong to `optimizer_index`."""
        pairs = zip(values, self._optimizer_indices, strict=True)
        return [value for value, index in pairs if index == optimizer_index]
