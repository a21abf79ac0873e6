"""Restoring a server or node from a backup preserves later revocations and spent privacy budget."""

import shutil
import stat
from dataclasses import replace

import pytest

from fedmdd import forget
from fedmdd.simulation.homes import enrol_node_locally
from fedmdd_client import app as client
from fedmdd_client.governance.ledger import Ledger
from fedmdd_client.governance.policy import Policy
from fedmdd_client.governance.split_assignment import read_participant_entries
from fedmdd_client.node.enrolment import open_site_channel
from fedmdd_client.node.notices import reconcile_with_server
from fedmdd_common.errors import FedmddError
from fedmdd_server import backup, signed_state
from fedmdd_server.home import ServerHome
from fedmdd_server.store.events import StoreRolledBack
from fedmdd_server.store.runs import RunRecord, count_test_set_evaluations, queue_run
from fedmdd_server.transport.service import run_grpc_server
from support.commands import run_fedmdd, wait_until
from support.covariates import TABLE_COLUMNS, TABLE_STUDY, generate_site_rows
from support.deployment import Deployment
from support.federations import create_federation_from_rows, load_run_model, run_server_subprocess

PRIVATE_STUDY = TABLE_STUDY.copy_with_changes(privacy={"epsilon": 2})


@pytest.fixture
def local_federation(tmp_path):
    return create_federation_from_rows(
        tmp_path,
        generate_site_rows(sites=("east", "north", "south", "west")),
        TABLE_STUDY,
        table_columns=TABLE_COLUMNS,
    )


def test_restore_of_live_backup_recovers_runs_and_keeps_later_revocations(local_federation, tmp_path):
    run, home_option, backup_path = (
        local_federation.run(),
        ["--home", local_federation.server.directory],
        tmp_path / "backup",
    )
    model_bytes, unfinished_run = (
        run.load_artifact("model"),
        queue_run(local_federation.server.store, PRIVATE_STUDY, by="test"),
    )
    with run_server_subprocess(local_federation):
        wait_until(lambda: unfinished_run.get_status().started)
        run_fedmdd("server", "backup", "--out", backup_path, *home_option)
        assert (
            "already running"
            in run_fedmdd("server", "restore", backup_path, *home_option, expected_status=1).stderr
        )
    assert stat.S_IMODE(backup_path.stat().st_mode) == 0o600
    local_federation.server.registry.revoke_site("west", by="test")
    local_federation.server.store.close()

    run_fedmdd("server", "restore", backup_path, *home_option)
    restored_server = ServerHome(local_federation.server.directory)
    assert restored_server.sites.get_key_fingerprints().keys() == {"east", "north", "south"}
    assert RunRecord(restored_server.store, run.id).load_artifact("model") == model_bytes
    assert "from a backup" in RunRecord(restored_server.store, unfinished_run.id).get_status().detail
    assert list(local_federation.server.directory.glob("earlier/*/store.db"))

    backup_path.write_bytes(backup_path.read_bytes().replace(b"north", b"nOrth"))
    with pytest.raises(FedmddError, match="damaged"):
        backup.restore_from_backup(backup_path, tmp_path / "elsewhere", by="test")


def test_nodes_detect_rollback_of_server_directory(local_federation, tmp_path):
    server_directory, unfinished_run = (
        local_federation.server.directory,
        queue_run(local_federation.server.store, PRIVATE_STUDY, by="test"),
    )
    local_federation.server.store.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    shutil.copytree(server_directory, tmp_path / "copy", ignore=shutil.ignore_patterns("*-wal", "*-shm"))
    local_federation.execute_queued_run(unfinished_run)
    local_federation.server.registry.revoke_site("west", by="test")
    enrol_node_locally(local_federation.server, "late", tmp_path / "late", tmp_path, Policy())
    with Deployment(tmp_path, local_federation).start("server", "east") as deployment:
        wait_until(deployment.nodes["east"].server_state_file.exists)
        deployment.kill("server")
        local_federation.server.store.close()
        shutil.rmtree(server_directory)
        (tmp_path / "copy").rename(server_directory)
        restored_server = ServerHome(server_directory)
        assert "west" in restored_server.sites.get_key_fingerprints()
        deployment.start("server")
        wait_until(lambda: restored_server.store.list_events(StoreRolledBack))
        assert restored_server.sites.get_key_fingerprints().keys() == {"east", "north", "south", "late"}
        assert RunRecord(restored_server.store, unfinished_run.id).get_status().state == "failed"
        wait_until(lambda: "is from a backup" in deployment.read_log("server"))


@pytest.mark.parametrize("directory_is_lost", [False, True])
def test_restore_preserves_withdrawals_and_test_set_evaluation_count(
    local_federation, tmp_path, directory_is_lost
):
    run, node, server_directory = (
        local_federation.run(),
        local_federation.nodes[0],
        local_federation.server.directory,
    )
    backup.write_backup(local_federation.server, tmp_path / "backup")
    local_federation.run()
    split_assignments = read_participant_entries(node.get_run_directory(run.id) / "roles.json")
    training_subject_id = next(
        subject_id for subject_id, assignment in split_assignments.items() if assignment["role"] == "training"
    )
    with Deployment(tmp_path, local_federation).start("server", "east"):
        wait_until(node.server_state_file.exists)
        assert forget(training_subject_id, home=node.directory).coordinator_told
    local_federation.server.store.close()
    if directory_is_lost:
        shutil.rmtree(server_directory)
    backup.restore_from_backup(tmp_path / "backup", server_directory, by="test")
    store = ServerHome(server_directory).store

    def has_latest_state():
        return RunRecord(store, run.id).get_status().retrain and count_test_set_evaluations(store) == 2

    assert has_latest_state() != directory_is_lost
    with Deployment(tmp_path, replace(local_federation, server=ServerHome(server_directory))).start(
        "server", "east"
    ):
        wait_until(lambda: store.list_events(StoreRolledBack) and has_latest_state())


def test_site_cannot_forge_signed_state_or_undo_later_revocation(local_federation):
    state_with_signature = signed_state.sign_server_state(
        local_federation.server,
        signed_state.build_server_state(local_federation.server).model_copy(update={"event": 10**6}),
    )
    local_federation.server.registry.revoke_site("west", by="test")
    key_fingerprint = local_federation.server.sites.get_key_fingerprints()["north"]
    signed_state.reconcile_state(
        local_federation.server, state_with_signature.replace(f'"{key_fingerprint}",'.encode(), b"null,9")
    )
    assert not local_federation.server.store.list_events(StoreRolledBack)
    signed_state.reconcile_state(local_federation.server, state_with_signature)
    assert local_federation.server.sites.get_key_fingerprints().keys() == {"east", "north", "south"}


def test_restored_node_records_privacy_cost_spent_since_backup(local_federation, tmp_path, caplog):
    node = local_federation.nodes[0]
    shutil.copytree(node.directory, tmp_path / "copy")
    run = local_federation.run(privacy={"epsilon": 2})
    privacy_cost = Ledger(node.directory).get_privacy_cost()
    client.get_site.cache_clear()
    shutil.rmtree(node.directory)
    (tmp_path / "copy").rename(node.directory)
    for _ in range(2):
        with run_grpc_server(local_federation.server), open_site_channel(node) as channel:
            reconcile_with_server(node, channel)
    assert privacy_cost > 0 and Ledger(node.directory).get_privacy_cost() == pytest.approx(privacy_cost)
    assert caplog.text.count(f"took part in run {run.id}") == 1
    assert load_run_model(local_federation.run()).card.sites == 4
