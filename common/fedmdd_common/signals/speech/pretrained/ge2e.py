"""Resemblyzer's speaker encoder as a Keras model, and its mel input. Importing this loads Keras.

Wan et al. (2018), "Generalized End-to-End Loss for Speaker Verification". The weights are Corentin Jemine's.
"""

import math
import zipfile
from pathlib import Path
from typing import Any

import keras
import librosa
import numpy as np
from keras import layers
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, signal

from fedmdd_common.arrays import Floats

_SAMPLE_RATE, _FFT_SIZE, _HOP_LENGTH, _MEL_BAND_COUNT, _WIDTH = 16_000, 400, 160, 40, 256
_HANN_WINDOW = signal.get_window("hann", _FFT_SIZE).astype(np.float32)
_MEL_BANK = librosa.filters.mel(sr=_SAMPLE_RATE, n_fft=_FFT_SIZE, n_mels=_MEL_BAND_COUNT)
# The checkpoint is pinned by its digest, so its tensors are read at their byte offsets, and no pickle is run.
# For each LSTM: the input kernel, the recurrent kernel, and their two biases.
_LSTM_OFFSETS = (
    (269_883, 433_723, 5_676_603, 5_680_699),
    (1_482_299, 2_530_875, 5_684_795, 5_688_891),
    (3_579_451, 4_628_027, 5_692_987, 5_697_083),
)
_DENSE_KERNEL_OFFSET, _DENSE_BIAS_OFFSET = 7_731, 6_699


def compute_mel_power(windows: Floats) -> Floats:
    """Return the model's input, float32 (windows, frames, 40), for `windows` (windows, samples) at 16 kHz."""
    frames = sliding_window_view(windows, _FFT_SIZE, axis=1)[:, ::_HOP_LENGTH]
    return np.asarray(np.abs(fft.rfft(frames * _HANN_WINDOW)) ** 2 @ _MEL_BANK.T, np.float32)


def build_model(weights_path: Path) -> Any:
    """Return the Keras model from mel power (batch, frames, 40) to unit-length embeddings (batch, 256)."""
    with zipfile.ZipFile(weights_path) as wheel:
        checkpoint = wheel.read("resemblyzer/pretrained.pt")

    def read_tensor(offset: int, *shape: int) -> Floats:
        # The checkpoint has PyTorch's order of axes, which is the reverse of Keras's.
        return np.frombuffer(checkpoint, "<f4", math.prod(shape), offset).reshape(shape[::-1]).T

    hidden = mel_power = keras.Input((None, _MEL_BAND_COUNT))
    for index, (kernel, recurrent_kernel, *biases) in enumerate(_LSTM_OFFSETS):
        input_width, is_last = hidden.shape[-1], index == len(_LSTM_OFFSETS) - 1
        # A random initializer would draw its seed from Python's global generator.
        lstm = layers.LSTM(
            _WIDTH,
            return_sequences=not is_last,
            kernel_initializer="zeros",
            recurrent_initializer="zeros",
            seed=0,
        )
        hidden = lstm(hidden)
        lstm.set_weights(
            [
                read_tensor(kernel, input_width, 4 * _WIDTH),
                read_tensor(recurrent_kernel, _WIDTH, 4 * _WIDTH),
                sum(read_tensor(bias, 4 * _WIDTH) for bias in biases),
            ]
        )
    dense = layers.Dense(_WIDTH, "relu", kernel_initializer="zeros")
    embeddings = layers.UnitNormalization()(dense(hidden))
    dense.set_weights(
        [read_tensor(_DENSE_KERNEL_OFFSET, _WIDTH, _WIDTH), read_tensor(_DENSE_BIAS_OFFSET, _WIDTH)]
    )
    return keras.Model(mel_power, embeddings, name="ge2e_speaker_encoder")
