"""The analysis plan: its approval when a node joins, its sheet, and its limits. The data is synthetic."""

import json
import os
import pty
import subprocess
from dataclasses import replace
from datetime import date
from unittest import mock

import pytest

from fedmdd_client.governance.audit import AuditLog
from fedmdd_common.config.plan import AnalysisPlan
from fedmdd_server.store.plans import set_plan
from support.commands import FEDMDD_COMMAND, run_fedmdd
from support.consortium import STUDY, Consortium
from support.coordinator import ScriptedCoordinator
from support.federations import NO_NOISE, run_server_subprocess


@pytest.fixture
def consortium(tmp_path):
    return Consortium(tmp_path)


def offer_run(consortium: Consortium, study=STUDY, **options):
    """Offer a run of `study` to site "a", and return its reason for refusing, or None if it accepts."""
    coordinator = ScriptedCoordinator(consortium, study, **options)
    reply = coordinator.send_packet("offer", coordinator.run_config.to_packet(), "a")["a"]
    return reply if isinstance(reply, str) else None


def set_and_approve_plan(consortium: Consortium, **settings):
    set_plan(consortium.server.store, AnalysisPlan(**settings), by="test")
    coordinator = ScriptedCoordinator(consortium)
    replies = coordinator.send_packet("offer", coordinator.run_config.to_packet())
    assert all("yet to approve the analysis plan" in reply for reply in replies.values())
    assert consortium.approve_pending() == ["plan"] * 4


def test_join_approves_only_with_the_option_or_an_answer_at_a_terminal(consortium: Consortium, tmp_path):
    def join_site(name, *options, answer=None):
        """Join as the site `name`, and return whether an approval is still awaited."""
        home, invitation_path = tmp_path / f"node-{name}", tmp_path / f"{name}.invite"
        run_fedmdd("site", "invite", name, "--home", consortium.server.directory, "--out", invitation_path)
        arguments = ["node", "join", invitation_path, "--home", home, "--data", tmp_path / "a", "--no-run"]
        if answer:
            controller, terminal = pty.openpty()
            os.write(controller, answer)
            subprocess.run(
                ["setsid", "--ctty", "--wait", *FEDMDD_COMMAND, *arguments], stdin=terminal, check=True
            )
        else:
            output = run_fedmdd(*arguments, *options, input="y\n").stderr
            assert "WHAT LEAVES THE HOSPITAL" in output and len(output.splitlines()) < 60
        return bool(
            json.loads(run_fedmdd("node", "status", "--home", home, "--json").stdout)["awaiting_approval"]
        )

    with run_server_subprocess(consortium.build_federation()):
        assert join_site("piped") and not join_site("option", "--approve")
        assert join_site("declined", answer=b"\n") and not join_site("agreed", answer=b"y\n")


def test_sheet_shows_a_new_plan_as_text(consortium: Consortium, tmp_path):
    server_option, node_option = ("--home", consortium.server.directory), ("--home", tmp_path / "node-a")
    (tmp_path / "plan.toml").write_text("purpose = '<script>[red]x'\nethics_reference = 'EC-7'\nmax_runs = 3")
    run_fedmdd("plan", "set", tmp_path / "plan.toml", *server_option)
    assert "yet to approve the analysis plan" in offer_run(consortium)
    text = run_fedmdd("node", "approve", *node_option).stdout
    assert all(part in text for part in ("<script>[red]x", "EC-7", "at most 3 runs", "Awaiting approval"))
    run_fedmdd("node", "approve", "--sheet", tmp_path / "sheet.html", *node_option)
    page = (tmp_path / "sheet.html").read_text()
    assert "&lt;script&gt;" in page and "<script" not in page and "no outside audit" in page
    assert offer_run(consortium)  # viewing a sheet approves nothing
    digest = json.loads(run_fedmdd("plan", "show", "--json", *server_option).stdout)["hash"]
    run_fedmdd("node", "approve", digest[:12], *node_option)
    assert offer_run(consortium) is None
    run_fedmdd("node", "approve", "--revoke", *node_option)
    assert "yet to approve" in offer_run(consortium, run_id="later")
    events = [entry["event"] for entry in AuditLog(tmp_path / "node-a").read_entries()]
    assert (events.count("approval"), events.count("revocation")) == (2, 1)


@pytest.mark.parametrize(
    ("settings", "expected_reason"),
    [
        ({"jobs": ["survey"]}, "jobs do not include train"),
        ({"targets": ["phq9"]}, "targets do not include label"),
        ({"sites": ["a", "b", "c"]}, "sites do not include d"),
        ({"epsilon": 8}, "must set privacy.epsilon"),
        ({"expires": date(2020, 1, 1)}, "expired on 2020-01-01"),
    ],
)
def test_node_refuses_a_run_outside_its_plan(consortium: Consortium, settings, expected_reason):
    set_plan(consortium.server.store, AnalysisPlan(**settings), by="test")
    assert expected_reason in offer_run(consortium)


def test_approved_plan_expires(consortium: Consortium):
    assert offer_run(consortium) is None
    with mock.patch("fedmdd_common.config.plan.get_current_date", lambda: date.max):
        assert "expired" in offer_run(consortium, run_id="later")


@pytest.mark.parametrize(
    ("settings", "expected_reason"), [({"max_runs": 1}, "max_runs"), ({"epsilon": 4}, "budget")]
)
def test_plan_ends_with_its_runs_or_its_budget(consortium: Consortium, settings, expected_reason):
    plan = AnalysisPlan(**settings)
    set_plan(consortium.server.store, plan, by="test")
    federation = consortium.build_federation()
    first, second = (federation.run(federation.approve_and_retry, privacy={"epsilon": 1.5}) for _ in range(2))
    assert first.get_status().state == "finished", first.get_status().detail
    assert second.get_status().state == "failed" and expected_reason in second.get_status().detail


def test_approval_of_a_study_without_noise_covers_only_that_study(consortium: Consortium):
    study = STUDY.copy_with_changes(privacy=NO_NOISE)
    assert "the study without noise" in offer_run(consortium, study)
    assert consortium.approve_pending("a") == ["study"]
    assert offer_run(consortium, study) is None
    assert "the study without noise" in offer_run(consortium, study.copy_with_changes(seed=1), run_id="other")
    set_and_approve_plan(consortium, max_runs=7)
    assert "the study without noise" in offer_run(consortium, study, run_id="later")


def test_approval_of_a_study_with_open_electrodes_covers_one_choice_of_them(consortium: Consortium):
    study = STUDY.copy_with_changes(privacy=NO_NOISE)
    federation = replace(consortium.build_federation(), study=study.copy_with_empty_inventories())
    assert federation.run(federation.approve_and_retry).get_status().state == "finished"
    assert "the study without noise" in offer_run(
        consortium, study.copy_with_changes(eeg={"channels": ["Fp1"]})
    )


def test_approval_of_a_new_plan_ends_the_active_run(consortium: Consortium):
    coordinator = ScriptedCoordinator(consortium).complete_handshake()
    set_and_approve_plan(consortium, max_runs=7)
    assert all("no record of joining" in reply for reply in coordinator.request_vectors("count").values())
