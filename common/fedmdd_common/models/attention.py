"""The attention-driven CNN of Gaikwad and Venkatesan (2024, Algorithm 2), in one dimension."""

from collections.abc import Callable

import keras
from keras import layers

_FILTER_COUNTS = (32, 64, 128, 256)
_REDUCTION_RATIO = 16


def apply_attention_cnn(
    x: keras.KerasTensor, *, create_normalisation: Callable[[], layers.Layer]
) -> keras.KerasTensor:
    """Apply the attention CNN to `x` (batch, length, channels), and return (batch, 256).

    `create_normalisation` returns a new normalisation layer, to follow each convolution.
    """
    for filter_count in _FILTER_COUNTS:
        x = layers.Conv1D(filter_count, 3, strides=3, padding="same", use_bias=False)(x)
        x = layers.ReLU()(create_normalisation()(x))
    return layers.GlobalMaxPooling1D()(_apply_inception_block(_apply_squeeze_excitation(x)))


def _apply_squeeze_excitation(x: keras.KerasTensor) -> keras.KerasTensor:
    """Rescale each channel of `x` by a gate computed from the whole sequence (Hu et al., 2018)."""
    channel_count = x.shape[-1]
    pooled = layers.GlobalAveragePooling1D(keepdims=True)(x)
    pooled = layers.Dense(channel_count // _REDUCTION_RATIO, activation="relu")(pooled)
    return layers.Multiply()([x, layers.Dense(channel_count, activation="sigmoid")(pooled)])


def _apply_inception_block(x: keras.KerasTensor) -> keras.KerasTensor:
    """Concatenate convolutions of widths 1, 3 and 5 and a max-pooled branch (Szegedy et al., 2015)."""
    filter_count = x.shape[-1] // 4

    def apply_convolution(x: keras.KerasTensor, kernel_size: int) -> keras.KerasTensor:
        return layers.Conv1D(filter_count, kernel_size, padding="same", activation="relu")(x)

    pooled = layers.MaxPooling1D(3, strides=1, padding="same")(x)
    branches = [
        apply_convolution(x, 1),
        apply_convolution(apply_convolution(x, 1), 3),
        apply_convolution(apply_convolution(x, 1), 5),
        apply_convolution(pooled, 1),
    ]
    return layers.Concatenate()(branches)
