"""The encoder of openai/whisper-tiny as a Keras model, and its log-mel input. Importing this loads Keras.

Radford et al. (2022), "Robust Speech Recognition via Large-Scale Weak Supervision".
"""

from pathlib import Path
from typing import Any

import keras
import librosa
import numpy as np
from keras import layers, ops
from numpy.lib.stride_tricks import sliding_window_view
from safetensors import safe_open
from scipy import fft, signal

from fedmdd_common.arrays import Floats

_SAMPLE_RATE = 16_000
_FFT_SIZE = 400
_HOP_LENGTH = 160
_MEL_BAND_COUNT = 80
_HANN_WINDOW = signal.get_window("hann", _FFT_SIZE).astype(np.float32)
_MEL_BANK = librosa.filters.mel(sr=_SAMPLE_RATE, n_fft=_FFT_SIZE, n_mels=_MEL_BAND_COUNT)
_BLOCK_COUNT = 4
_HEAD_COUNT = 6
_WIDTH = 384
_MAX_FRAME_COUNT = 1500
# A random initializer would draw its seed from Python's global generator, and every weight is loaded anyway.
_ZERO_KERNEL = {"kernel_initializer": "zeros"}


def compute_log_mel(samples: Floats) -> Floats:
    """Return the model's input, float32 (frames, 80), for mono `samples` at 16 kHz.

    There is a frame every 10 ms, and values are floored at 80 dB below the peak. Raises ValueError unless
    `samples` holds 0.2 to 30 s.
    """
    if samples.ndim != 1 or not _SAMPLE_RATE // 5 <= len(samples) <= 30 * _SAMPLE_RATE:
        raise ValueError(f"Whisper takes 0.2 to 30 s of mono samples, not an array of shape {samples.shape}.")
    # librosa.stft gives the same values, but its first call spends from 1 to 16 s on numba's compilation.
    padded = np.pad(samples, _FFT_SIZE // 2, mode="reflect")
    frames = sliding_window_view(padded, _FFT_SIZE)[::_HOP_LENGTH][:-1]
    power = np.abs(fft.rfft(frames * _HANN_WINDOW)) ** 2
    log_mel = np.log10(np.maximum(power @ _MEL_BANK.T, 1e-10))
    scaled: Floats = (np.maximum(log_mel, log_mel.max() - 8) + 4) / 4
    return scaled


def build_model(weights_path: Path) -> Any:
    """Return the Keras model from log-mel (batch, frames, 80) to activations (batch, frames / 2, 1536).

    The activations are the concatenated outputs of the four transformer blocks, the last after the final
    layer normalization. Whisper pads its input to 30 s and this model does not, so short input is cheap.
    """
    log_mel = keras.Input((None, _MEL_BAND_COUNT))
    hidden = _apply_convolution(log_mel, "conv1", stride=1)
    hidden = _apply_convolution(hidden, "conv2", stride=2)
    hidden = _PositionEmbedding(name="embed_positions")(hidden)
    block_outputs = []
    for index in range(_BLOCK_COUNT):
        hidden = _apply_transformer_block(hidden, f"layers.{index}")
        block_outputs.append(hidden)
    block_outputs[-1] = layers.LayerNormalization(epsilon=1e-5, name="layer_norm")(hidden)
    model = keras.Model(log_mel, layers.Concatenate()(block_outputs), name="whisper_tiny_encoder")
    _load_weights(model, weights_path)
    return model


class _PositionEmbedding(layers.Layer):  # type: ignore[misc]
    """A layer that adds a stored vector to each frame, according to the frame's index."""

    def build(self, input_shape: Any) -> None:
        """Create the position embeddings, one vector for each of up to 1500 frames."""
        self.embeddings = self.add_weight(shape=(_MAX_FRAME_COUNT, _WIDTH), initializer="zeros")

    def call(self, hidden: Any) -> Any:
        """Return `hidden` (batch, frames, width) plus each frame's position embedding."""
        return hidden + self.embeddings[: ops.shape(hidden)[1]]

    def compute_output_shape(self, input_shape: Any) -> Any:
        """Return `input_shape`, which the layer does not change."""
        return input_shape


def _apply_convolution(hidden: Any, name: str, *, stride: int) -> Any:
    """Apply a convolution over three frames, then GELU, as a dense layer on the concatenated frames.

    Where oneDNN is enabled, `Conv1D` can be hundreds of times slower than this.
    """
    padded = layers.ZeroPadding1D(1)(hidden)
    patches = ops.concatenate([padded[:, :-2:stride], padded[:, 1:-1:stride], padded[:, 2::stride]], axis=-1)
    return layers.Dense(_WIDTH, "gelu", name=name, **_ZERO_KERNEL)(patches)


def _apply_transformer_block(hidden: Any, name: str) -> Any:
    """Apply self-attention, then a feed-forward network, each as a pre-normalized residual branch."""
    normalized = layers.LayerNormalization(epsilon=1e-5, name=f"{name}.self_attn_layer_norm")(hidden)
    attention = layers.MultiHeadAttention(
        _HEAD_COUNT, _WIDTH // _HEAD_COUNT, name=f"{name}.self_attn", **_ZERO_KERNEL
    )
    hidden = hidden + attention(normalized, normalized)
    normalized = layers.LayerNormalization(epsilon=1e-5, name=f"{name}.final_layer_norm")(hidden)
    expanded = layers.Dense(4 * _WIDTH, "gelu", name=f"{name}.fc1", **_ZERO_KERNEL)(normalized)
    return hidden + layers.Dense(_WIDTH, name=f"{name}.fc2", **_ZERO_KERNEL)(expanded)


def _load_weights(model: Any, weights_path: Path) -> None:
    """Set each layer's weights from the checkpoint's tensors of the same name. The decoder's are not read."""
    with safe_open(weights_path, framework="numpy") as checkpoint:

        def read_tensor(name: str) -> Floats:
            tensor: Floats = checkpoint.get_tensor(f"model.encoder.{name}")
            return tensor

        def load_layer(layer: Any, name: str) -> None:
            # The checkpoint has PyTorch's order of axes, which is the reverse of Keras's.
            kernel, bias = layer.weights
            kernel.assign(read_tensor(f"{name}.weight").T.reshape(kernel.shape))
            if not name.endswith("k_proj"):  # the key projection has no bias, so it stays zero
                bias.assign(read_tensor(f"{name}.bias").reshape(bias.shape))

        for layer in model.layers:
            if isinstance(layer, _PositionEmbedding):
                layer.embeddings.assign(read_tensor(f"{layer.name}.weight"))
            elif isinstance(layer, layers.MultiHeadAttention):
                load_layer(layer.query_dense, f"{layer.name}.q_proj")
                load_layer(layer.key_dense, f"{layer.name}.k_proj")
                load_layer(layer.value_dense, f"{layer.name}.v_proj")
                load_layer(layer.output_dense, f"{layer.name}.out_proj")
            elif layer.weights:
                load_layer(layer, layer.name)
