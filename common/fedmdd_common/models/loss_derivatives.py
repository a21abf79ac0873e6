"""The first and second derivatives of a task's loss with respect to the outputs, for Newton's method."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.runtime.tensorflow_loader import load_tensorflow


def differentiate_loss(
    compute_loss: Callable[[Any, Any], Any], targets: Array, outputs: Floats
) -> tuple[Floats, Floats]:
    """Return the gradient and Hessian of `compute_loss(targets, outputs)` with respect to each output row.

    They are float64, with shapes (n_rows, n_outputs) and (n_rows, n_outputs, n_outputs).
    """
    load_tensorflow()
    tf = import_module("tensorflow")  # the server imports this module, and never calls it
    point = tf.constant(outputs, tf.float64)
    with tf.GradientTape(persistent=True) as outer_tape:
        outer_tape.watch(point)
        with tf.GradientTape() as inner_tape:
            inner_tape.watch(point)
            losses = compute_loss(tf.constant(targets, tf.float64), point)
        gradients = inner_tape.gradient(losses, point)
        columns = tf.unstack(gradients, axis=1)
    return gradients.numpy(), np.stack([outer_tape.gradient(column, point) for column in columns], axis=1)
