"""The server's update from an aggregated sum, compared with Flower's strategies on per-site replies."""

from unittest.mock import create_autospec

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAdam, FedAvg, FedAvgM, FedProx

from fedmdd_common.config.federation import FederationSettings
from fedmdd_common.models.layout import WeightLayout
from fedmdd_common.protocol import flower
from fedmdd_server.jobs.train.strategy import apply_strategy

SUBJECT_COUNTS = (3, 10, 21)
FLOWER_STRATEGIES = {
    "fedavg": FedAvg,
    "fedprox": lambda: FedProx(proximal_mu=0.1),
    "fedavgm": lambda: FedAvgM(server_momentum=0.5),
    "fedadam": lambda: FedAdam(eta=0.01),
}


def build_reply(weights, subject_count):
    metrics = MetricRecord({"num-examples": subject_count})
    return Message(RecordDict({"arrays": ArrayRecord([weights]), "metrics": metrics}), 1, "train")


@pytest.mark.parametrize("name", FLOWER_STRATEGIES)
def test_apply_strategy_matches_flower_over_several_rounds(name):
    flower.initialise_flower_runtime()
    grid = create_autospec(Grid, instance=True)
    strategy = FLOWER_STRATEGIES[name]()
    rng = np.random.default_rng(0)
    grid.get_node_ids.return_value = [2, 3, 4]
    layout, state = WeightLayout(np.array([[5], [0], [0], [0]])), {}
    weights = expected = rng.standard_normal(5, np.float32)
    for round_number in range(1, 5):
        updates = list(zip(rng.standard_normal((3, 5), np.float32), SUBJECT_COUNTS, strict=True))
        total = sum(
            layout.compute_weighted_delta(weights, weights + delta, [count]) for delta, count in updates
        )
        mean_weights = layout.compute_average_weights(weights, total, [sum(SUBJECT_COUNTS)])
        weights, state = apply_strategy(
            FederationSettings(strategy=name), round_number, weights, mean_weights, state
        )
        strategy.configure_train(round_number, ArrayRecord([expected]), ConfigRecord(), grid)
        replies = [build_reply(expected + delta, count) for delta, count in updates]
        (expected,) = strategy.aggregate_train(round_number, replies)[0].to_numpy_ndarrays()
        np.testing.assert_allclose(weights, expected, atol=1e-5)
        assert weights.dtype == np.float32
