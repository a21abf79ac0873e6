"""A Flower app that runs SecAgg+ rounds without training, and writes their end times to the file `result`."""

import json
import time
from pathlib import Path

import numpy as np
from flwr.client import ClientApp, NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerApp, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow


class EchoClient(NumPyClient):
    """A client that returns the weights unchanged."""

    def fit(self, parameters, config):
        return parameters, 10, {}


client = ClientApp(client_fn=lambda context: EchoClient().to_client(), mods=[secaggplus_mod])
server = ServerApp()


@server.main()
def run_secagg_rounds(grid, context):
    """Run the rounds that `context.run_config` specifies, and write their end times as JSON."""
    config, end_times = context.run_config, []
    initial_weights = np.random.default_rng(0).random(config["weights"], np.float32)

    def record_round_end(round_number, parameters, _):
        np.testing.assert_allclose(parameters[0], initial_weights, atol=0.01)
        end_times.append(time.time())

    strategy = FedAvg(
        fraction_evaluate=0,
        min_fit_clients=4,
        min_available_clients=4,
        initial_parameters=ndarrays_to_parameters([initial_weights]),
        evaluate_fn=record_round_end,
    )
    legacy_context = LegacyContext(context, ServerConfig(num_rounds=config["rounds"]), strategy)
    DefaultWorkflow(SecAggPlusWorkflow(num_shares=4, reconstruction_threshold=3))(grid, legacy_context)
    Path(config["result"]).write_text(json.dumps(end_times))
