"""The ServerApp and ClientApp under `flwr run`, on a SuperLink and SuperNodes with TLS and node keys."""

import subprocess
import sys
from contextlib import ExitStack
from unittest.mock import create_autospec

import numpy as np
import pytest
from flwr.serverapp import Grid

from fedmdd_client.governance.audit import AuditLog
from fedmdd_common.config.job import JobSettings
from fedmdd_common.errors import FedmddError
from fedmdd_common.protocol.wire import reserve_loopback_address
from fedmdd_common.storage.files import hold_directory_lock
from fedmdd_server.home import ServerHome
from fedmdd_server.serve import execute_next_run
from fedmdd_server.store.events import ModelDelivered
from fedmdd_server.store.runs import queue_run
from support.commands import FULL_SIZE, REPOSITORY, wait_until
from support.federations import FAST_STUDY, create_federation, load_run_model, run_subprocess
from support.flower_runtime import start_flower_runtime

APP_DIRECTORY = REPOSITORY / "deploy" / "flower"
# This runtime starts a process for every message.
SITE_COUNT = 3 if FULL_SIZE else 2
STUDY = FAST_STUDY.copy_with_changes(
    seed=5,
    signals=["eeg"],
    split={"validation": 0} | ({} if FULL_SIZE else {"test": 0}),
    eeg={} if FULL_SIZE else {"channels": ["Fp1", "Fpz", "Fp2"]},
    federation={"rounds": 1, "gather_seconds": 600},
    privacy={"min_sites": SITE_COUNT},
)
JOB = JobSettings(reports=FULL_SIZE, find_shared=FULL_SIZE)
RUN_TIMEOUT_SECONDS = 3600 if FULL_SIZE else 900


def run_on_grpc_grid(local_federation, log_path):
    """Run `STUDY` on fedmdd's own gRPC Grid, and return the run once every site has the model."""
    run = queue_run(local_federation.server.store, STUDY, by="test", job=JOB)
    with ExitStack() as stack:
        stack.enter_context(
            run_subprocess(
                "server",
                "start",
                "--no-dashboard",
                "--home",
                local_federation.server.directory,
                log_path=log_path,
            )
        )
        for node in local_federation.nodes:
            stack.enter_context(run_subprocess("node", "start", "--home", node.directory, log_path=log_path))
        wait_until(lambda: len(run.list_events(ModelDelivered)) == SITE_COUNT, 300)
    return run


def test_client_app_import_does_not_load_numba_or_tensorflow():
    code = "import sys, fedmdd_client.app; sys.exit(bool({'numba', 'tensorflow'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_flwr_run_rejects_directory_locked_by_running_server(tmp_path):
    home = ServerHome.create(tmp_path, reserve_loopback_address())
    run = queue_run(home.store, STUDY, by="test")
    with hold_directory_lock(home.directory, "server"), pytest.raises(FedmddError, match="Another server"):
        execute_next_run(home, create_autospec(Grid, instance=True))
    assert run.get_status().state == "queued"


@pytest.mark.timeout(RUN_TIMEOUT_SECONDS + 400)
def test_flwr_run_produces_same_weights_as_grpc_grid(tmp_path, eeg_cohort):
    local_federation = create_federation(tmp_path / "flower", eeg_cohort, STUDY, site_count=SITE_COUNT)
    run = queue_run(local_federation.server.store, STUDY, by="test", job=JOB)
    with start_flower_runtime(tmp_path / "runtime") as flower:
        for node in local_federation.nodes:
            flower.add_node(node.directory)
        flower.run_flwr(
            "run", APP_DIRECTORY, "consortium", "--run-config", f"home='{local_federation.server.directory}'"
        )
        flower.wait_until(run.has_ended, RUN_TIMEOUT_SECONDS)
        model = load_run_model(run)
        flower.wait_until(lambda: len(run.list_events(ModelDelivered)) == SITE_COUNT, 300)
        assert flower.get_listening_addresses() == {"127.0.0.1"}

    assert run.list_participants() == [node.settings.name for node in local_federation.nodes]
    for node in local_federation.nodes:
        assert (node.get_run_directory(run.id) / "model.fedmdd").read_bytes() == run.load_artifact("model")
        released_kinds = {
            entry["kind"] for entry in AuditLog(node.directory).read_entries() if entry["event"] == "release"
        }
        assert released_kinds == {
            "hello",
            "offer",
            "roster",
            "sum",
            "deliver",
            *(["match"] if FULL_SIZE else []),
        }

    grpc_run = run_on_grpc_grid(
        create_federation(tmp_path / "grpc", eeg_cohort, STUDY, site_count=SITE_COUNT), tmp_path / "grpc.log"
    )
    assert model.weights.std() > 0
    np.testing.assert_array_equal(model.weights, load_run_model(grpc_run).weights)
