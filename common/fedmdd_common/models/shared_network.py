"""One instance of each network per process, and tracing its functions into TensorFlow graphs."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf

from fedmdd_common.arrays import Floats
from fedmdd_common.models.architecture import Architecture
from fedmdd_common.models.batches import NetworkInputs
from fedmdd_common.models.network import MultimodalNetwork
from fedmdd_common.models.weight_vector import WeightVector

Axes = tuple[int | None, ...]


class SharedNetwork:
    """A network that all runs and sites of a process share, so that each graph is traced only once."""

    def __init__(self, architecture: Architecture) -> None:
        self.network = MultimodalNetwork(architecture)
        self.weight_vector = WeightVector(self.network)
        self.input_signature = self.create_input_signature((None,), (None,))
        self._lock = threading.Lock()
        self._loaded_weights: Floats | None = None

    def create_input_signature(self, window_axes: Axes, row_axes: Axes) -> NetworkInputs:
        """Return the tensor specifications of the network's inputs, with those leading axes."""
        shapes = self.network.architecture.shapes
        return NetworkInputs(
            [tf.TensorSpec((*window_axes, *shape)) for shape in shapes],
            [tf.TensorSpec((*window_axes, feature_count)) for _, feature_count in shapes],
            tf.TensorSpec((*row_axes, len(shapes)), tf.int32),
            tf.TensorSpec((*row_axes, 2)),
        )

    @contextmanager
    def use_weights(self, weights: Floats, *, will_change: bool = False) -> Iterator[None]:
        """Load the flat `weights`, and keep other threads from using the network until the block ends.

        Unless the previous block had `will_change`, loading is skipped if the weights are the same.
        """
        with self._lock:
            loaded, self._loaded_weights = self._loaded_weights, None
            if loaded is None or not np.array_equal(loaded, weights):
                self.weight_vector.assign(weights)
            self._loaded_weights = None if will_change else weights.copy()
            yield


def trace_function(function: Callable[..., Any], *signature: Any) -> Callable[..., Any]:
    """Return `function` as a graph from nested arrays to nested arrays, traced at its first call.

    It is not compiled by XLA, which takes 5 to 17 s for each batch shape of a Bi-LSTM and gives no faster
    step on a CPU. It calls the concrete function, since `tf.function` is slow to inspect its arguments.
    """
    specs = tf.nest.flatten(signature)

    def call_with_flat_arguments(*tensors: Any) -> Any:
        return function(*tf.nest.pack_sequence_as(signature, tensors))

    graph = tf.function(call_with_flat_arguments, input_signature=specs, autograph=False)
    get_concrete_function = cache(graph.get_concrete_function)

    def run_graph(*arguments: Any) -> Any:
        values = zip(tf.nest.flatten(arguments), specs, strict=True)
        outputs = get_concrete_function()(
            *(tf.convert_to_tensor(value, spec.dtype) for value, spec in values)
        )
        return tf.nest.map_structure(lambda tensor: tensor.numpy(), outputs)

    return run_graph
