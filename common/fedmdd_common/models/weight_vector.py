"""Copying between a network's Keras variables and the flat vector that is sent, averaged and stored."""

import math
from collections.abc import Sequence

import keras
import numpy as np
from keras.src.backend.common.global_state import set_global_attribute

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.errors import FedmddError
from fedmdd_common.models.architecture import Architecture
from fedmdd_common.models.layout import WEIGHT_KINDS, WeightLayout
from fedmdd_common.models.network import MultimodalNetwork


class WeightVector:
    """The variables of `network` in the order of its `WeightLayout`."""

    def __init__(self, network: MultimodalNetwork) -> None:
        submodules = [network.classifier.weights, *map(_list_branch_variables, network.branches)]
        blocks = [
            [
                [variable for variable in variables if _get_weight_kind(variable) == kind]
                for variables in submodules
            ]
            for kind in WEIGHT_KINDS
        ]
        self.layout = WeightLayout(
            np.array([[sum(map(_count_values, block)) for block in row] for row in blocks])
        )
        self.variables: list[keras.Variable] = [
            variable for row in blocks for block in row for variable in block
        ]
        self._swapped_ids = {
            id(variable)
            for branch, encoder in zip(network.branches, network.architecture.encoders, strict=True)
            if encoder.swaps_lstm_gates
            for variable in branch.get_layer("encoder").weights
        }

    def assign(self, weights: Floats) -> None:
        """Set the variables from the flat `weights`. Raises FedmddError if their number is wrong."""
        if weights.shape != (self.layout.size,):
            raise FedmddError(
                f"The model has {weights.size} weights, and its study needs {self.layout.size}: "
                "the model file is damaged."
            )
        ends = np.cumsum(list(map(_count_values, self.variables)))
        for variable, values in zip(self.variables, np.split(weights, ends[:-1]), strict=True):
            variable.assign(self._reorder_lstm_gates(variable, values.reshape(variable.shape)))

    def read(self) -> Floats:
        """Return the variables' current values as a flat float32 vector."""
        return self.flatten([variable.numpy() for variable in self.variables])

    def flatten(self, arrays: Sequence[Array], batch_shape: tuple[int, ...] = ()) -> Floats:
        """Return `arrays`, such as gradients, as one flat float32 vector in the weight vector's order.

        `arrays` correspond to the first `len(arrays)` variables. LSTM gates are reordered as for the weights.
        With a `batch_shape`, the arrays and the result have those leading axes.
        """
        reordered = map(self._reorder_lstm_gates, self.variables, arrays)
        return np.concatenate(
            [array.reshape(*batch_shape, -1) for array in reordered],
            axis=-1,
            dtype=np.float32,
            casting="unsafe",
        )

    def _reorder_lstm_gates(self, variable: keras.Variable, values: Array) -> Array:
        """Return the `values` of `variable` with the LSTM's forget and candidate gates swapped.

        That converts between Keras's gate order and the flat vector's, in either direction. The values of a
        variable outside an encoder with `swaps_lstm_gates` are returned unchanged.
        """
        if id(variable) not in self._swapped_ids:
            return values
        return values.reshape(-1, 4, values.shape[-1] // 4)[:, [0, 2, 1, 3]].reshape(values.shape)


def compute_layout(architecture: Architecture) -> WeightLayout:
    """Return the layout of a network without allocating its weights, so that any size can be checked."""
    with keras.StatelessScope(initialize_variables=False):
        network = MultimodalNetwork(architecture)
    set_global_attribute("uninitialized_variables", [])  # or Keras would allocate them later
    return WeightVector(network).layout


def _list_branch_variables(branch: keras.Model) -> list[keras.Variable]:
    layers = {layer.name: layer for layer in branch.layers}
    names = [name for name in ("encoder", "projection", "linear") if name in layers]
    return [variable for name in names for variable in layers[name].weights]


def _get_weight_kind(variable: keras.Variable) -> str:
    if variable.trainable:
        return "trainable"
    return str(variable.name) if variable.name in WEIGHT_KINDS else "other"


def _count_values(variable: keras.Variable) -> int:
    return math.prod(variable.shape)
