"""The server's step in FedAvg, FedProx, FedAvgM and FedAdam, from the weighted mean of the sites' weights.

These are not Flower `Strategy` subclasses. `Strategy.aggregate_train` takes each client's own weights and
example count, and drops failed replies. Under secure aggregation the server has neither: it has one sum,
which is valid only if every site is in it. A strategy also keeps its state in memory, whereas a run must
resume. Tests check each step against Flower's strategy of the same name.
"""

import math

import numpy as np

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.config.federation import FederationSettings

# FedAdam's decay rates and adaptivity (Reddi et al., 2021), at Flower's defaults.
_BETA_1, _BETA_2, _TAU = 0.9, 0.99, 1e-3


def apply_strategy(
    settings: FederationSettings,
    round_number: int,
    weights: Floats,
    mean_weights: Floats,
    state: dict[str, Array],
) -> tuple[Floats, dict[str, Array]]:
    """Apply the server step of `settings.strategy`, and return (new weights, optimiser state).

    `weights` are the global weights at the start of the round, and `mean_weights` the weighted mean of the
    sites' trained weights, which FedAvg and FedProx return unchanged. `round_number` counts from 1, and
    `state` is empty in the first round.
    """
    weight_delta = mean_weights - weights
    if settings.strategy == "fedavgm":
        momentum = settings.server_momentum * state.get("momentum", 0) - weight_delta
        return weights - momentum, {"momentum": momentum}
    if settings.strategy == "fedadam":
        momentum = _BETA_1 * state.get("momentum", 0) + (1 - _BETA_1) * weight_delta
        variance = _BETA_2 * state.get("variance", 0) + (1 - _BETA_2) * weight_delta**2
        correction = math.sqrt(1 - _BETA_2 ** (round_number + 1)) / (1 - _BETA_1 ** (round_number + 1))
        step = settings.server_learning_rate * correction * momentum / (np.sqrt(variance) + _TAU)
        return weights + step, {"momentum": momentum, "variance": variance}
    return mean_weights, state  # FedProx differs from FedAvg only in the sites' loss
