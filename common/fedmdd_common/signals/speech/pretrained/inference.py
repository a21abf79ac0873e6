"""Running a pretrained encoder. TensorFlow is loaded when the first samples are encoded."""

import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from fedmdd_common.arrays import Floats
from fedmdd_common.errors import FedmddError
from fedmdd_common.runtime.tensorflow_loader import load_tensorflow
from fedmdd_common.signals.speech.pretrained import SPEAKER_WEIGHTS
from fedmdd_common.signals.speech.pretrained.encoder import PretrainedEncoder
from fedmdd_common.storage.weight_files import locate_weights

_LOAD_LOCK = threading.Lock()
_SPEAKER_BATCH_SIZES = (64, 16, 4)  # XLA compiles each size once, so a batch is padded to one of these


def require_encoder(encoder: PretrainedEncoder, *, download: bool) -> None:
    """Raise FedmddError if `encoder` cannot run here. `download` allows fetching its weights.

    Keras's backend is checked only if Keras is already imported, since cached features need no TensorFlow.
    """
    locate_weights(encoder.weights, download=download)
    if "keras" in sys.modules:
        load_tensorflow()


def encode_samples(encoder: PretrainedEncoder, samples: Floats) -> Floats:
    """Return the activations, float32 (frames, features), for mono `samples` at `encoder.sample_rate`.

    It is thread-safe, and the first call builds the model. Each call is a batch of one without padding, so
    its result depends on no other recording.
    """
    traced_model = _get_traced_model(_load_model, encoder)
    activations: Floats = traced_model.predict(
        encoder.preprocess(samples.astype(np.float32, copy=False))[None]
    )[0]
    return activations


def embed_speaker_windows(windows: Floats) -> Floats:
    """Return the unit-length speaker embeddings (windows, 256) of `windows` (windows, samples) at 16 kHz.

    It is thread-safe, and the first call builds the model.
    """
    traced_model = _get_traced_model(_load_speaker_model)
    from fedmdd_common.signals.speech.pretrained.ge2e import compute_mel_power

    mel_power, embeddings = compute_mel_power(windows), []
    while len(mel_power):
        size = next(
            size
            for size in _SPEAKER_BATCH_SIZES
            if len(mel_power) > 0.7 * size or size == _SPEAKER_BATCH_SIZES[-1]
        )
        batch, mel_power = mel_power[:size], mel_power[size:]
        embeddings.append(traced_model.predict(np.resize(batch, (size, *batch.shape[1:])))[: len(batch)])
    return np.concatenate(embeddings)


def _get_traced_model(load: Callable[..., "_TracedModel"], *arguments: object) -> "_TracedModel":
    with _LOAD_LOCK:
        try:
            return load(*arguments)
        except FedmddError as error:
            # Feature extraction would cache a FedmddError as a defect of the recording.
            raise RuntimeError(str(error)) from error


class _TracedModel:
    """A pretrained Keras model, traced once as a TensorFlow graph for inputs of every length.

    Eager execution takes 1.5 to 3 times as long. XLA compiles each input shape for 1 s, and then nearly
    halves the time of an LSTM, but saves little for a transformer.
    """

    def __init__(self, model: Any, batch_size: int | None, *, use_xla: bool = False) -> None:
        import tensorflow as tf

        self._model = model  # the graph holds only weak references to its variables
        self._graph = tf.function(model, autograph=False, jit_compile=use_xla).get_concrete_function(
            tf.TensorSpec((batch_size, *model.input_shape[1:]), tf.float32)
        )

    def predict(self, batch: Floats) -> Floats:
        """Return the model's output for `batch`."""
        import tensorflow as tf

        output: Floats = self._graph(tf.constant(batch, tf.float32)).numpy()
        return output


@cache
def _load_model(encoder: PretrainedEncoder) -> _TracedModel:
    load_tensorflow()
    model = encoder.build_model(locate_weights(encoder.weights, download=False))
    if (feature_count := model.output_shape[-1]) != len(encoder.feature_names):
        raise ValueError(
            f"The model of pretrained encoder {encoder.name!r} outputs {feature_count} features, "
            f"but feature_names has {len(encoder.feature_names)}."
        )
    return _TracedModel(model, 1)


@cache
def _load_speaker_model() -> _TracedModel:
    load_tensorflow()
    from fedmdd_common.signals.speech.pretrained.ge2e import build_model

    return _TracedModel(build_model(locate_weights(SPEAKER_WEIGHTS, download=False)), None, use_xla=True)
