"""Flower's fastest configuration: its gRPC server over TLS, with four long-lived clients.

`python -m baselines.warm_flower SETTINGS_AS_JSON` prints the start time and the end time of each round. With
"sites", each client trains on its data directory, for each of the "folds", and with "private" it clips
and noises. Otherwise it adds a small constant
vector to as many weights as "weights" specifies.
"""

import json
import multiprocessing
import os
import sys
import time
from pathlib import Path

import flwr.client
import flwr.server
import numpy as np
from flwr.common import ndarrays_to_parameters

settings = json.loads(sys.argv[1])
tls_directory, rounds_per_fold, site_directories = (
    Path(settings["tls"]),
    settings["rounds"],
    settings.get("sites"),
)


class StubTrainingClient(flwr.client.NumPyClient):
    """A client that adds a small constant vector to the weights instead of training."""

    weight_delta = np.random.default_rng().normal(0, 1e-3, settings.get("weights", 0)).astype(np.float32)

    def fit(self, parameters, config):
        return [parameters[0] + self.weight_delta], 10, {}


class CrossValidationFedAvg(flwr.server.strategy.FedAvg):
    """FedAvg that resets to the initial weights at the start of each fold, on the same processes."""

    def configure_fit(self, server_round, parameters, client_manager):
        if server_round == 1:
            self.initial_weights = parameters
        return super().configure_fit(
            server_round,
            parameters if (server_round - 1) % rounds_per_fold else self.initial_weights,
            client_manager,
        )


def run_client(site_index, server_ready):
    """Connect the client with `site_index` once the event `server_ready` is set, and serve until the end."""
    if site_directories:
        from baselines.keras_site import KerasClient, PrivateKerasClient

        client = (PrivateKerasClient if settings.get("private") else KerasClient)(
            site_directories[site_index]
        )
    else:
        client = StubTrainingClient()
    server_ready.wait()
    authority_pem = (tls_directory / "ca.pem").read_bytes()
    flwr.client.start_client(
        server_address=settings["dial"], client=client.to_client(), root_certificates=authority_pem
    )


class NotifyingClientManager(flwr.server.SimpleClientManager):
    """A client manager that sets the event `server_ready` when the server starts to wait for clients."""

    def wait_for(self, *arguments, **options):
        server_ready.set()
        return super().wait_for(*arguments, **options)


def get_fold_config(server_round):
    """Return the client configuration with the index of the fold that `server_round` belongs to."""
    return {"fold": (server_round - 1) // rounds_per_fold % 5}


if __name__ == "__main__":
    # One thread per site is fastest when four sites share a few cores.
    thread_count = str(max(1, os.cpu_count() // 4))
    os.environ |= dict.fromkeys(
        ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OPENBLAS_NUM_THREADS"), thread_count
    )
    context, end_times = multiprocessing.get_context("spawn"), []
    server_ready = context.Event()
    for site_index in range(4):
        context.Process(target=run_client, args=(site_index, server_ready), daemon=True).start()
    strategy = CrossValidationFedAvg(
        fraction_evaluate=float(bool(site_directories)),
        min_fit_clients=4,
        min_evaluate_clients=4,
        min_available_clients=4,
        initial_parameters=None
        if site_directories
        else ndarrays_to_parameters([np.zeros(settings["weights"], np.float32)]),
        evaluate_fn=lambda *_: end_times.append(time.time()),
        on_fit_config_fn=get_fold_config,
        on_evaluate_config_fn=get_fold_config,
        accept_failures=False,
    )
    history = flwr.server.start_server(
        server_address=settings["address"],
        config=flwr.server.ServerConfig(num_rounds=rounds_per_fold * settings.get("folds", 1)),
        client_manager=NotifyingClientManager(),
        strategy=strategy,
        certificates=tuple(
            (tls_directory / name).read_bytes() for name in ("ca.pem", "link.pem", "link.key")
        ),
    )
    assert not site_directories or len(history.losses_distributed) == len(end_times) - 1
    print(json.dumps(end_times))
