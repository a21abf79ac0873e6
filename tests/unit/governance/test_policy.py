"""A site's policy file, and its effect on runs: limits, approvals, site metrics and auditing."""

import json
import shutil
from contextlib import closing

import pytest

from fedmdd_client.governance.approval import propose_plan
from fedmdd_client.governance.ledger import Ledger
from fedmdd_client.governance.policy import Policy, load_policy, write_policy
from fedmdd_common.config.plan import AnalysisPlan
from fedmdd_common.errors import FedmddError
from fedmdd_common.protocol.messages import Packet
from fedmdd_common.protocol.roster import RunConfig
from fedmdd_server.store.events import RoundDone, RunWaiting, SiteFailed, SiteMetricsReported
from support.commands import run_fedmdd
from support.federations import (
    FAST_STUDY,
    LocalFederation,
    approve_pending,
    create_federation,
    get_message_step,
    load_run_model,
)


@pytest.fixture
def local(tmp_path, eeg_cohort):
    local = create_federation(tmp_path, eeg_cohort, FAST_STUDY.copy_with_changes(model={"encoder": "linear"}))
    set_policy(local.nodes)
    return local


def set_policy(nodes, **settings):
    for node in nodes:
        write_policy(node.policy_file, Policy(**settings))
        with closing(Ledger(node.directory)) as ledger:
            propose_plan(ledger, AnalysisPlan())
        approve_pending(node)


def test_write_policy_round_trips_through_load_policy(tmp_path):
    for policy in (Policy(), Policy(epsilon_budget=2, signals=("eeg",), approved_studies=("a" * 64,))):
        write_policy(tmp_path / "policy.toml", policy)
        assert load_policy(tmp_path / "policy.toml") == policy


@pytest.mark.parametrize(
    ("policy_settings", "study_changes", "expected_reason"),
    [
        ({}, {"privacy": {"secure_aggregation": False}}, "requires secure aggregation"),
        ({}, {"privacy": {"min_sites": 2}}, "privacy.min_sites is 2; its policy has min_sites = 3"),
        ({}, {"federation": {"rounds": 1001}}, "at most 1000 rounds"),
        ({}, {"classes": ["cat", "dog"]}, "fewer than 3 subjects"),
        ({"min_federation_subjects": 33}, {}, "at least 33 subjects"),
        ({"signals": ["speech"]}, {"signals": ["eeg"]}, "none of the study's signals"),
        ({"max_weights": 10}, {}, "at most 10 weights"),
    ],
)
def test_policy_rejection_reaches_coordinator_with_reason(
    local: LocalFederation, policy_settings, study_changes, expected_reason
):
    set_policy(local.nodes, **policy_settings)
    status = local.run(**study_changes).get_status()
    assert status.state == "failed"
    assert expected_reason in status.detail
    assert "site-1" in status.detail


def test_run_continues_without_rejecting_site(local: LocalFederation):
    set_policy(local.nodes[:1], max_rounds=1)
    run = local.run()
    assert load_run_model(run).card.sites == 3
    assert "at most 1 rounds" in run.list_events(SiteFailed)[0].detail
    assert not list(local.nodes[0].directory.glob("runs/*/model.fedmdd"))


def test_load_policy_rejects_empty_file(tmp_path):
    (tmp_path / "policy.toml").write_text("\n")
    with pytest.raises(FedmddError, match=r"policy\.toml is empty"):
        load_policy(tmp_path / "policy.toml")


def test_load_policy_ignores_the_settings_of_groups(tmp_path):
    (tmp_path / "policy.toml").write_text("group_size = 5\nungrouped_epsilon = 10.0\nmin_sites = 4")
    assert load_policy(tmp_path / "policy.toml") == Policy(min_sites=4)


def test_client_logs_repeated_error_once(local: LocalFederation, caplog):
    local.nodes[0].policy_file.write_text("")
    load_run_model(local.run())
    assert 1 <= caplog.text.count("policy.toml is empty") <= 2  # the test may span two logging periods


def test_run_waits_for_approval(local: LocalFederation, caplog):
    set_policy(local.nodes[:1], require_approval=True)
    home, offers = local.nodes[0].directory, []

    def approve_third_offer(site, message, get_reply):
        if site == "site-1" and get_message_step(message) == "offer":
            offers.append(RunConfig.model_validate_json(Packet.from_record(message.content).head))
            if len(offers) == 3:
                digest, output = (
                    offers[0].study.compute_digest(),
                    run_fedmdd("node", "approve", "--home", home).stdout,
                )
                assert digest in output and "site-2 (new)" in output and offers[0].run in output
                assert "Approved a run" in run_fedmdd("node", "approve", digest[:12], "--home", home).stdout
        return get_reply()

    run = local.run(approve_third_offer)
    assert load_run_model(run).card.sites == 4
    assert "yet to approve" in run.list_events(RunWaiting)[0].detail
    assert caplog.text.count("yet to approve") <= 2  # the test may span two logging periods
    assert load_run_model(local.run(federation={"gather_seconds": 0})).card.sites == 3


def test_approved_studies_entry_approves_one_run(local: LocalFederation):
    no_wait_study = local.study.copy_with_changes(federation={"gather_seconds": 0})
    set_policy(local.nodes[:1], require_approval=True, approved_studies=(no_wait_study.compute_digest(),) * 2)
    assert [load_run_model(local.run(federation={"gather_seconds": 0})).card.sites for _ in range(3)] == [
        4,
        4,
        3,
    ]


def test_site_metrics_are_sent_only_if_allowed_and_above_min_subjects(local: LocalFederation):
    set_policy(local.nodes[:1], share_site_figures=True, min_figure_subjects=5)
    set_policy(local.nodes[1:2], share_site_figures=True)
    run = local.run()
    assert run.list_events(SiteMetricsReported) == [SiteMetricsReported(figures={"site-1": {"subjects": 8}})]
    assert all(not event.site_figures for event in run.list_events(RoundDone))  # one validation subject each


def test_audit_log_records_size_and_digest_of_every_message(local: LocalFederation):
    packets = []

    def record_packets(site, message, get_reply):
        reply = get_reply()
        if site == "site-2":
            packets.extend(Packet.from_record(transferred.content) for transferred in (message, reply))
        return reply

    run, home = local.run(record_packets), local.nodes[1].directory
    entries = json.loads(run_fedmdd("node", "audit", "--home", home, "--json").stdout)["entries"][
        1:
    ]  # after the approval
    assert [(entry["size"], entry["digest"]) for entry in entries] == [
        (len(packet), packet.compute_digest().hex()) for packet in packets
    ]
    assert {entry["run"] for entry in entries} == {run.id}
    assert {entry["round"] for entry in entries if entry.get("stage") == "train"} == {1, 2}

    shutil.copy(local.nodes[0].directory / "audit.jsonl", home)
    assert "has been altered" in run_fedmdd("node", "audit", "--home", home, expected_status=1).stderr


def test_node_status_reports_unknown_policy_key(local: LocalFederation):
    local.nodes[0].policy_file.write_text("min_site = 3")
    status = json.loads(run_fedmdd("node", "status", "--home", local.nodes[0].directory, "--json").stdout)
    assert "Did you mean min_sites?" in status["policy_error"]
