"""Liveness: a node or a run either makes progress or ends with an error, and never hangs."""

import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta

import grpc
import numpy as np
import pytest
from flwr.app import Message

from fedmdd.simulation.homes import enrol_node_locally
from fedmdd_client import site as site_module
from fedmdd_client.governance.audit import AuditLog
from fedmdd_client.governance.policy import Policy, load_policy, write_policy
from fedmdd_client.node import connection
from fedmdd_client.node.enrolment import open_site_channel, renew_certificate_if_due
from fedmdd_client.node.process import Node
from fedmdd_common.errors import AuthenticationError, FedmddError
from fedmdd_common.protocol import certificates, wire
from fedmdd_common.protocol.messages import Packet
from fedmdd_server.enrolment import authority
from fedmdd_server.home import ServerHome
from fedmdd_server.transport.exchange import Exchange
from fedmdd_server.transport.service import run_grpc_server
from support.commands import FULL_SIZE, wait_until
from support.deployment import Deployment
from support.federations import FAST_STUDY, create_federation, create_federation_from_rows
from support.tcp_relay import TcpRelay

VERY_SLOW_SETTINGS = {
    "model": {"units": 512},
    "training": {"batch_size": 1, "windows_per_subject": 1024, "local_epochs": 100},
}


@pytest.fixture
def local_federation(tmp_path):
    """A federation of one site, "a", with one subject and no study."""
    return create_federation_from_rows(tmp_path, {"a": [{"subject": 1, "label": "HC"}]}, None)


def test_run_stop_and_sigterm_interrupt_training_within_seconds(tmp_path, eeg_cohort):
    local_federation = create_federation(
        tmp_path, eeg_cohort, FAST_STUDY.copy_with_changes(privacy={"min_sites": 1}), site_count=1
    )
    with Deployment(tmp_path, local_federation).start() as deployment:
        node_process = deployment.processes["site-1"]

        def start_slow_training():
            run = deployment.submit_run(**VERY_SLOW_SETTINGS)
            wait_until(
                lambda: (
                    (AuditLog(local_federation.nodes[0].directory).read_last_entry() or {}).items()
                    >= {"run": run.id, "stage": "train"}.items()
                )
            )
            time.sleep(3)
            return run

        start_slow_training().stop(by="test")
        next_run = deployment.submit_run(model={"encoder": "linear"})
        wait_until(next_run.list_participants, 20)
        deployment.wait_for_success(next_run)
        start_slow_training()
        node_process.terminate()
        assert node_process.wait(10) == 0
    assert "Traceback" not in deployment.read_log("site-1")
    assert list(AuditLog(local_federation.nodes[0].directory).read_entries())


def test_node_rejects_study_that_exceeds_memory_or_work_limit(tmp_path, eeg_cohort):
    local_federation = create_federation(tmp_path, eeg_cohort, site_count=3)
    high_memory_settings = {
        "eeg": {"window_seconds": 60, "frame_seconds": 0.25, "bands": 4},
        "model": {"units": 256},
        "training": {"batch_size": 4096, "windows_per_subject": 1024},
    }
    for node in local_federation.nodes:
        write_policy(
            node.policy_file,
            load_policy(node.policy_file).model_copy(update={"max_memory_gb": 16, "max_work": 1e9}),
        )
    assert "more memory than" in local_federation.run(**high_memory_settings).get_status().detail
    assert "operations for a subject" in local_federation.run(**VERY_SLOW_SETTINGS).get_status().detail
    assert local_federation.run().get_status().state == "finished"


def test_recurring_site_error_fails_run_with_message(tmp_path, eeg_cohort, monkeypatch):
    local_federation, original_contribute = (
        create_federation(tmp_path, eeg_cohort, site_count=3),
        site_module.compute_site_vector,
    )

    def contribute_or_raise_memory_error(request, cohort, mechanism, **options):
        if (request.stage, cohort.site) == ("scaling-step", "site-2"):
            raise MemoryError
        return original_contribute(request, cohort, mechanism, **options)

    monkeypatch.setattr(site_module, "compute_site_vector", contribute_or_raise_memory_error)
    status = local_federation.run().get_status()
    assert status.state == "failed" and "site-2: it has failed or crashed 3 times" in status.detail


def test_repeated_crash_at_same_step_is_reported(tmp_path):
    script = (
        "import os, sys, pathlib; from fedmdd_client.governance.attempts import track_attempt\n"
        "with track_attempt(pathlib.Path(sys.argv[1]), 'a step'): os.kill(os.getpid(), 9)"
    )
    results = [
        subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
        for _ in range(4)
    ]
    assert [result.returncode for result in results] == [-9, -9, -9, 1]
    assert "crashed 3 times" in results[-1].stderr


def test_full_disk_does_not_stop_idle_processes_or_prevent_reconnection(tmp_path, local_federation):
    with Deployment(tmp_path, local_federation).start() as deployment:
        wait_until(lambda: deployment.list_online_sites() == {"a"})
        with deployment.simulate_full_disk("a"):
            deployment.kill("server")
            wait_until(lambda: "No connection" in deployment.read_log("a").rpartition("Connected")[2])
            deployment.start("server")
            wait_until(lambda: deployment.read_log("a").count("Connected to") == 2)
        with deployment.simulate_full_disk("server"):
            for connection_count in (3, 4):
                deployment.kill("a")
                deployment.start("a")
                wait_until(
                    lambda connection_count=connection_count: (
                        deployment.read_log("a").count("Connected to") == connection_count
                    )
                )
        assert "Another node" not in deployment.read_log("a")
        assert all(process.poll() is None for process in deployment.processes.values())


def start_node_thread(home, app):
    """Run a node with the client `app` in a daemon thread, which ends when the site is revoked."""

    def run_node():
        with suppress(AuthenticationError):
            Node(home, app).run()

    threading.Thread(target=run_node, daemon=True).start()


def echo_message(message, context):
    return Message(message.content, reply_to=message)


@pytest.mark.parametrize(
    ("message_bytes", "bytes_per_second"),
    [(500_000, 15_000), (2_000_000, 30_000)] if FULL_SIZE else [(500_000, 150_000)],
)
def test_large_message_completes_round_trip_over_slow_link(
    local_federation, monkeypatch, message_bytes, bytes_per_second
):
    if not FULL_SIZE:  # scale all timeouts and intervals down by a factor of ten
        monkeypatch.setattr(
            wire,
            "CHANNEL_OPTIONS",
            tuple(
                (name, value // 10 if name.endswith("_ms") else value) for name, value in wire.CHANNEL_OPTIONS
            ),
        )
        monkeypatch.setattr(wire, "HEARTBEAT_SECONDS", wire.HEARTBEAT_SECONDS / 10)
    (node,), replies, large_packet = (
        local_federation.nodes,
        {},
        Packet(body=np.random.default_rng(0).bytes(message_bytes)),
    )
    with run_grpc_server(local_federation.server) as grid, TcpRelay(node.settings.address) as relay:
        node.save_settings(node.settings.model_copy(update={"address": relay.address}))
        start_node_thread(node, echo_message)
        exchange = Exchange(local_federation.server, grid)
        online_nodes, relay.rate = wait_until(exchange.get_online_sites), bytes_per_second
        assert not exchange.query_sites(
            "sum", {"a": large_packet}, online_nodes, 300, replies.__setitem__
        ).failures
        assert replies == {"a": large_packet} and relay.connection_count == 1
        local_federation.server.registry.revoke_site("a", by="test")
        grid.disconnect_revoked_sites()


def test_unknown_message_type_is_rejected_and_audited(local_federation):
    (node,) = local_federation.nodes
    with run_grpc_server(local_federation.server) as grid:
        start_node_thread(node, echo_message)
        exchange = Exchange(local_federation.server, grid)
        online_nodes = wait_until(exchange.get_online_sites)
        assert (
            "message_type is 'query.shares'"
            in exchange.query_sites("shares", {"a": Packet()}, online_nodes, 60).failures["a"].reason
        )
        assert not exchange.query_sites("sum", {"a": Packet()}, online_nodes, 60).failures
        local_federation.server.registry.revoke_site("a", by="test")
        grid.disconnect_revoked_sites()
    assert [(entry["event"], entry["kind"]) for entry in AuditLog(node.directory).read_entries()] == [
        ("approval", "plan"),
        ("refusal", "unknown"),
    ]


def test_certificate_renewal_only_warns_when_node_clock_is_ahead(local_federation, monkeypatch, caplog):
    (node,), node_thread = local_federation.nodes, threading.current_thread()
    monkeypatch.setattr(
        certificates.Identity, "is_due_for_renewal", lambda self: threading.current_thread() is node_thread
    )
    with run_grpc_server(local_federation.server):
        original_certificate = node.read_certificate()
        renew_certificate_if_due(node)
    assert node.read_certificate() == original_certificate and "Check the clock" in caplog.text


def test_expired_authority_is_reported_by_server_and_node(tmp_path, local_federation, monkeypatch):
    monkeypatch.setattr(authority, "_AUTHORITY_LIFETIME", -timedelta(minutes=1))
    expired_server = ServerHome.create(tmp_path / "old", wire.reserve_loopback_address())
    with pytest.raises(FedmddError, match=r"authority.*expired on"), run_grpc_server(expired_server):
        pass
    local_federation.nodes[0].authority_file.write_bytes(
        (expired_server.directory / "authority.pem").read_bytes()
    )
    with pytest.raises(AuthenticationError, match=r"authority.*expired on"):
        Node(type(local_federation.nodes[0])(local_federation.nodes[0].directory), echo_message).run()


@pytest.mark.parametrize(
    ("variable", "proxy_template"),
    [("HTTPS_PROXY", "http://me:secret@{}"), ("https_proxy", "me:secret@{}"), ("HTTPS_PROXY", "{}")],
)
def test_node_uses_each_proxy_url_format_and_reports_proxy_rejection(
    tmp_path, monkeypatch, variable, proxy_template
):
    """Check that a node connects through the proxy in `variable`, or reports its HTTP 407 reply.

    The proxy accepts only a `proxy_template` with credentials. The server's host name does not resolve, so
    the node can reach it only through the proxy.
    """
    listen_address = wire.reserve_loopback_address()
    server = ServerHome.create(tmp_path / "server", "fedmdd.invalid:7443", listen_address)
    node = enrol_node_locally(server, "a", tmp_path / "a", tmp_path, Policy())
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with (
        run_grpc_server(server),
        TcpRelay(listen_address, lambda request: 200 if "Basic bWU6c2VjcmV0" in request else 407) as proxy,
    ):
        monkeypatch.setenv(variable, proxy_template.format(proxy.address))
        try:
            with open_site_channel(node) as channel:
                response = connection.call_rpc(channel, "Remember", b"").decode()
        except grpc.RpcError as error:
            response = connection.describe_rpc_error(error, node.settings.address)
    if "secret" in proxy_template:
        assert response == "{}"
    else:
        assert "The proxy answered 407" in response and "requires a login" in response
    monkeypatch.setenv("NO_PROXY", ".invalid")
    assert connection.get_proxy_url(node.settings.address) is None
