"""The one definition of the multimodal network, for training, prediction, attribution and export.

It uses only stock Keras layers and `keras.ops`, so it runs on every Keras backend.

Each model input has a branch with two heads: an encoder, and a linear model of the window's mean and log
variance. The branches' outputs are summed, so an absent signal adds nothing.
"""

import random
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import keras
from keras import layers, ops
from keras.src.random import seed_generator

from fedmdd_common.models.architecture import Architecture

Tensor = Any  # of the Keras backend, or a symbolic `KerasTensor`
# A standardised window's variance is about 1, so with this floor its logarithm is centred like the mean.
_VARIANCE_FLOOR = 0.1
_SEED_LOCK = threading.RLock()


class MultimodalNetwork(keras.Model):  # type: ignore[misc]
    """A branch for each model input, and the classifier that they share. `seed` determines the weights."""

    def __init__(self, architecture: Architecture, seed: int = 0) -> None:
        super().__init__()
        self.architecture = architecture
        has_encoder = any(encoder.build for encoder in architecture.encoders)
        widths = [*(architecture.settings.dense if has_encoder else ()), architecture.output_count]
        with _seed_initializers(seed):
            self.classifier = _build_classifier(widths)
            self.branches = [
                _build_branch(index, widths[0], architecture) for index in range(len(architecture.shapes))
            ]
        self.built = True

    def call(
        self,
        windows: Sequence[Tensor],
        offsets: Sequence[Tensor],
        row_indices: Tensor,
        head_weights: Tensor,
        training: bool = False,
    ) -> Tensor:
        """Return the logits (n_rows, n_outputs). `NetworkInputs` describes the arguments."""
        branch_outputs = []
        for index, branch in enumerate(self.branches):
            heads = branch([windows[index], offsets[index]], training=training)
            # Index 0 selects the padding, which is the output for a row that lacks this input.
            padded = {name: ops.pad(output, ((1, 0), (0, 0))) for name, output in heads.items()}
            branch_outputs.append(
                {name: ops.take(output, row_indices[:, index], axis=0) for name, output in padded.items()}
            )
        return self.combine_heads(branch_outputs, head_weights[:, :1], head_weights[:, 1:])

    def combine_heads(
        self, branch_outputs: Sequence[Mapping[str, Tensor]], encoder_weight: Tensor, linear_weight: Tensor
    ) -> Tensor:
        """Return the logits (n_rows, n_outputs) from each branch's "encoder" and "linear" outputs.

        The encoder outputs are summed, multiplied by `encoder_weight` and passed through the classifier. The
        linear outputs are multiplied by `linear_weight` and added to the result.
        """
        encoded, linear = (
            [heads[name] for heads in branch_outputs if name in heads] for name in ("encoder", "linear")
        )
        if encoded:
            logits = self.classifier(sum(encoded[1:], encoded[0]) * encoder_weight)
        else:  # the classifier contributes only its bias
            width = self.classifier.input_shape[1]
            logits = self.classifier(ops.repeat(ops.zeros_like(linear[0][:, :1]), width, axis=1))
        return sum((output * linear_weight for output in linear), logits)

    @property
    def linear_head_variables(self) -> list[keras.Variable]:
        """The kernels of the linear heads and the classifier's first bias. The others serve the encoders."""
        heads = [layer for branch in self.branches for layer in branch.layers if layer.name == "linear"]
        return [layer.kernel for layer in (self.classifier.get_layer("bias"), *heads)]


def _build_branch(input_index: int, width: int, architecture: Architecture) -> keras.Model:
    """Build a model from one input's windows (n, *shape) and offsets (n, n_features) to its heads' outputs.

    The "encoder" head gives (n, width), and the "linear" head gives logits (n, n_outputs).

    A dense layer on concatenated encodings equals the sum of a dense layer on each. Keeping each such
    projection in its branch means that it is averaged only over the sites that have the signal.
    """
    shape, encoder = architecture.shapes[input_index], architecture.encoders[input_index]
    settings, (frame_count, feature_count) = architecture.settings, shape
    windows, offsets, heads = keras.Input(shape), keras.Input((feature_count,)), {}
    means = ops.mean(windows, axis=1)
    centred = windows - ops.expand_dims(means, 1)
    has_linear_head = architecture.linear_head_flags[input_index]
    if encoder.build:
        # The means are left to the linear head. An encoder that saw them would memorise subjects.
        is_centred = settings.encoder_input == "changes" and settings.linear_path and frame_count > 1
        encoder_input = keras.Input(shape)
        encode = keras.Model(
            encoder_input, encoder.build(encoder_input, settings, architecture.private), name="encoder"
        )
        encodings = encode(centred if is_centred else windows + ops.expand_dims(offsets, 1))
        encodings = layers.Dropout(settings.dropout)(encodings)
        heads["encoder"] = layers.Dense(width, use_bias=False, name="projection")(encodings)
    if has_linear_head:
        log_variances = ops.log(ops.mean(ops.square(centred), axis=1) + _VARIANCE_FLOOR)
        summary = means + offsets
        summary = ops.concatenate([summary, log_variances], axis=1) if frame_count > 1 else summary
        linear = layers.Dense(
            architecture.output_count, use_bias=False, kernel_initializer="zeros", name="linear"
        )
        heads["linear"] = linear(summary) * settings.compute_linear_scale(feature_count)
    return keras.Model([windows, offsets], heads)


def _build_classifier(widths: Sequence[int]) -> keras.Model:
    """Build a model that adds a bias to (n_rows, widths[0]), then ReLU and a dense layer per later width."""
    summed = keras.Input((widths[0],))
    # Keras has no layer that only adds a bias, so this one multiplies a constant 1.
    bias = layers.Dense(widths[0], use_bias=False, kernel_initializer="zeros", name="bias")
    x = summed + bias(ops.ones_like(summed[:, :1]))
    for width in widths[1:]:
        x = layers.Dense(width)(layers.ReLU()(x))
    return keras.Model(summed, x)


@contextmanager
def _seed_initializers(seed: int) -> Iterator[None]:
    """Make the layers built inside depend on `seed` alone.

    A Keras initializer that is given no seed draws one from Python's global generator. Seeding that is not
    enough, because other threads, such as Flower's heartbeat, draw from it too.
    """
    with _SEED_LOCK:
        seed_generator.python_random = random.Random(seed)
        try:
            yield
        finally:
            seed_generator.python_random = random
