"""A gated recurrent encoder. A study names it as `encoder = "plugin:gru"`."""

from typing import Any

from keras import layers


def build(window: Any, settings: Any, private: bool) -> Any:
    """Apply a GRU to the Keras tensor `window` (frames, features), and return its mean over frames.

    `settings` is the study's `[model]` table. `private`, whether the study sets `privacy.epsilon`, is not
    needed here.
    """
    encoder = layers.GRU(settings.units, return_sequences=True, unroll=True)
    if dict(settings.options).get("bidirectional", False):
        encoder = layers.Bidirectional(encoder)
    return layers.GlobalAveragePooling1D()(encoder(window))
