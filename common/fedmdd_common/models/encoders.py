"""The built-in encoders. Each maps Keras windows (batch, frames, features) to vectors (batch, width)."""

from functools import partial

from keras import KerasTensor, layers

from fedmdd_common.config.learning import ModelSettings
from fedmdd_common.models.attention import apply_attention_cnn

# Unrolling halves the time of a step on short windows, but tracing time grows with the frame count.
_MAX_UNROLLED_FRAMES = 32


def build_bilstm(windows: KerasTensor, settings: ModelSettings, private: bool) -> KerasTensor:
    """Apply stacked bidirectional LSTMs and average over frames, to (batch, 2 * `settings.units`)."""
    return _build_recurrent_encoder(windows, settings, bidirectional=True)


def build_lstm(windows: KerasTensor, settings: ModelSettings, private: bool) -> KerasTensor:
    """Apply stacked LSTMs and average over frames, to (batch, `settings.units`)."""
    return _build_recurrent_encoder(windows, settings, bidirectional=False)


def build_cnn(windows: KerasTensor, settings: ModelSettings, private: bool) -> KerasTensor:
    """Apply stacked 1-D convolutions and average over positions, to (batch, 2 * `settings.units`)."""
    x = _reshape_to_sequence(windows)
    for _ in range(settings.layers):
        x = layers.Conv1D(2 * settings.units, 3, padding="same", activation="relu")(x)
    return layers.GlobalAveragePooling1D()(x)


def build_attention_cnn(windows: KerasTensor, settings: ModelSettings, private: bool) -> KerasTensor:
    """Apply the attention CNN, to (batch, 256).

    If `private`, it uses group normalisation, because batch statistics would bypass per-subject clipping.
    """
    # A round has tens of steps, too few for Keras's default momentum of 0.99 to track the weights.
    batch_norm = partial(layers.BatchNormalization, momentum=0.9)
    group_norm = partial(layers.GroupNormalization, groups=8)
    return apply_attention_cnn(
        _reshape_to_sequence(windows), create_normalisation=group_norm if private else batch_norm
    )


def _build_recurrent_encoder(x: KerasTensor, settings: ModelSettings, *, bidirectional: bool) -> KerasTensor:
    for _ in range(settings.layers):
        layer = layers.LSTM(settings.units, return_sequences=True, unroll=x.shape[1] <= _MAX_UNROLLED_FRAMES)
        x = (layers.Bidirectional(layer) if bidirectional else layer)(x)
    return layers.GlobalAveragePooling1D()(x)


def _reshape_to_sequence(windows: KerasTensor) -> KerasTensor:
    """Reshape single-frame windows to (batch, features, 1), so that convolution runs along the features."""
    _, frame_count, feature_count = windows.shape
    return layers.Reshape((feature_count, 1))(windows) if frame_count == 1 else windows
