"""The cached Keras objects of each architecture. TensorFlow loads at the first call, not at import."""

from functools import lru_cache
from typing import TYPE_CHECKING

from fedmdd_common.arrays import Floats
from fedmdd_common.config.learning import TrainingSettings
from fedmdd_common.models.architecture import Architecture
from fedmdd_common.models.layout import WeightLayout
from fedmdd_common.runtime.tensorflow_loader import load_tensorflow

if TYPE_CHECKING:
    from fedmdd_common.models.predictor import Predictor
    from fedmdd_common.models.shared_network import SharedNetwork
    from fedmdd_common.models.trainer import LocalTrainer

_MAX_CACHED = 16


@lru_cache(_MAX_CACHED)
def get_layout(architecture: Architecture) -> WeightLayout:
    """Return the layout of the flat weight vector. No weight is allocated, so any size can be checked."""
    load_tensorflow()
    from fedmdd_common.models.weight_vector import compute_layout

    return compute_layout(architecture)


@lru_cache(2)
def initialize_weights(architecture: Architecture, seed: int) -> Floats:
    """Return the flat initial weights, which depend only on `architecture` and `seed`."""
    load_tensorflow()
    from fedmdd_common.models.network import MultimodalNetwork
    from fedmdd_common.models.weight_vector import WeightVector

    return WeightVector(MultimodalNetwork(architecture, seed)).read()


@lru_cache(_MAX_CACHED)
def get_predictor(architecture: Architecture) -> "Predictor":
    """Return this process's predictor for `architecture`."""
    shared = _get_shared_network(architecture)
    from fedmdd_common.models.predictor import Predictor

    return Predictor(shared)


@lru_cache(_MAX_CACHED)
def get_trainer(architecture: Architecture, settings: TrainingSettings) -> "LocalTrainer":
    """Return this process's trainer for `architecture` and `settings`."""
    shared = _get_shared_network(architecture)
    from fedmdd_common.models.trainer import LocalTrainer

    return LocalTrainer(shared, settings)


@lru_cache(_MAX_CACHED)
def _get_shared_network(architecture: Architecture) -> "SharedNetwork":
    load_tensorflow()
    from fedmdd_common.models.shared_network import SharedNetwork

    return SharedNetwork(architecture)
