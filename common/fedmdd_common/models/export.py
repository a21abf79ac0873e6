"""A stored model's network as a functional `keras.Model`, which saves and loads without fedmdd."""

from collections.abc import Sequence

import keras
from keras import layers, ops

from fedmdd_common.config.study import get_signal_name
from fedmdd_common.models.architecture import Architecture
from fedmdd_common.models.ensemble import get_head_weights
from fedmdd_common.models.file import StoredModel
from fedmdd_common.models.network import MultimodalNetwork
from fedmdd_common.models.weight_vector import WeightVector


def to_keras(model: StoredModel, signals: Sequence[str]) -> keras.Model:
    """Return a model from the windows (n_rows, n_frames, n_features) of `signals` to calibrated logits.

    Its input is a dictionary by model input. It has its own copy of the weights.
    """
    fitted = model.fitted
    network = MultimodalNetwork(Architecture.from_fitted(fitted))
    WeightVector(network).assign(model.weights)
    inputs, branch_outputs = {}, []
    for name, shape, branch in zip(
        fitted.input_names, network.architecture.shapes, network.branches, strict=True
    ):
        if get_signal_name(name) in signals:
            inputs[name] = windows = keras.Input(shape, name=name)
            branch_outputs.append(branch([windows, ops.zeros_like(windows[:, 0])]))
    logits = network.combine_heads(branch_outputs, *get_head_weights(fitted))
    offset = model.get_offset([signal for signal in fitted.signals if signal in signals]).tolist()
    calibration = layers.Rescaling(1 / model.temperature, offset, name="logits")
    return keras.Model(inputs, calibration(logits), name="fedmdd")
