import keras
import numpy as np
import pytest

from fedmdd_common.models.attention import apply_attention_cnn


@pytest.mark.parametrize(("length", "channel_count"), [(1, 1), (2, 1), (20, 26), (6196, 1)])
@pytest.mark.parametrize(
    "create_normalisation", [keras.layers.BatchNormalization, lambda: keras.layers.GroupNormalization(8)]
)
def test_attention_cnn_has_fixed_width_and_uses_edge_positions(length, channel_count, create_normalisation):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((length, channel_count))
    model = keras.Model(inputs, apply_attention_cnn(inputs, create_normalisation=create_normalisation))
    batch = np.zeros((3, length, channel_count), np.float32)
    batch[1, 0], batch[2, -1] = 5, -5
    pooled = np.asarray(model(batch))
    assert pooled.shape == (3, 256)
    assert (np.abs(pooled[1:] - pooled[0]).max(axis=1) > 1e-4).all()
