import time

import pytest

from fedmdd.watch import StatusMessageFilter
from fedmdd_common.storage.files import hold_directory_lock
from fedmdd_server.monitoring.monitor import Monitor
from fedmdd_server.store.events import PhaseStarted, RunResumed
from support.fake_runs import add_fake_sites, add_round, start_fake_run

SIMILAR_SITE_SECONDS = {"a": 1.0, "b": 1.1, "c": 0.9}
DECREASING_LOSSES = [0.7 * 0.95**round_index for round_index in range(30)]


@pytest.fixture
def get_overview(home):
    """A function that returns the current overview, with the directory locked as by a running server."""
    with hold_directory_lock(home.directory, "server"):
        yield Monitor(home.store, home).build_overview


def list_alerts(get_overview):
    """Return the (kind, site) of each alert in the current overview."""
    return [(alert["kind"], alert["site"]) for alert in get_overview().to_json()["warnings"]]


def test_site_activity_reflects_site_status_and_run_stage(home, get_overview):
    add_fake_sites(home, ["fast", "slow"], online=True)
    add_fake_sites(home, ["late"], online=True, condition="late")
    add_fake_sites(home, ["refusing"], online=True, condition="refused", detail="no.")
    add_fake_sites(home, ["disconnected"], condition="late")
    for name in ("pending", "removed"):
        home.registry.invite_site(name, by="test")
    home.registry.revoke_site("removed", by="test")

    def get_activities():
        return {site["name"]: site["activity"] for site in get_overview().to_json()["sites"]}

    unchanged_activities = {
        "late": "late",
        "refusing": "refused",
        "disconnected": "offline",
        "pending": "invited",
        "removed": "revoked",
    }
    assert get_activities() == unchanged_activities | {"fast": "online", "slow": "online"}
    run = start_fake_run(home)
    run.update(stage="preparing", awaiting='["slow"]')
    assert get_activities() == unchanged_activities | {"fast": "online", "slow": "preparing data"}
    run.update(stage="training", awaiting="[]")
    assert get_activities() == unchanged_activities | {"fast": "training", "slow": "training"}


def test_site_activity_infers_online_from_replies_unless_disconnect_is_recorded(home, get_overview):
    add_fake_sites(home, ["flower", "killed"], last_seen=None)
    add_round(start_fake_run(home), {"flower": 1, "killed": 1})
    home.sites.mark_offline("killed")
    assert [site["activity"] for site in get_overview().to_json()["sites"]] == ["training", "offline"]


@pytest.mark.parametrize(
    ("losses", "validation_loss", "expected_kinds"),
    [
        (DECREASING_LOSSES, 0.6, []),
        ([*DECREASING_LOSSES, 5.0], 0.6, []),  # a single outlier
        ([0.02, 0.01, 0.04, 0.05, 0.05], 0.6, []),
        ([0.6, 0.5, 0.9, 1.4, 2.5], 0.6, ["diverging"]),
        ([40, 40, 40], 0.6, ["diverging"]),
        (DECREASING_LOSSES, 1.9, ["diverging"]),
        ([0.69] * 20, 0.6, ["stalled"]),
        ([*DECREASING_LOSSES, *[0.15] * 20], 0.6, ["stalled"]),
        ([None] * 20, 0.6, []),  # as under differential privacy
    ],
)
def test_loss_alerts_detect_divergence_and_stall(home, get_overview, losses, validation_loss, expected_kinds):
    run = start_fake_run(home)
    with home.store.open_transaction():
        for loss in losses:
            add_round(run, SIMILAR_SITE_SECONDS, loss=loss, validation_loss=validation_loss)
    assert [kind for kind, _ in list_alerts(get_overview)] == expected_kinds


def test_late_alert_requires_lateness_in_most_recent_rounds(home, get_overview):
    run = start_fake_run(home)
    for _ in range(4):
        add_round(run, SIMILAR_SITE_SECONDS | {"slow": 4.0}, absent={"busy": "late"})
    assert list_alerts(get_overview) == []
    add_round(run, SIMILAR_SITE_SECONDS | {"slow": 4.0}, absent={"busy": "late"})
    assert list_alerts(get_overview) == [("late", "busy"), ("late", "slow")]
    for _ in range(3):
        add_round(run, SIMILAR_SITE_SECONDS | {"slow": 1.5})
    assert list_alerts(get_overview) == []


def test_quorum_alert_fires_for_waiting_run_except_during_initial_wait(home, get_overview):
    run = start_fake_run(home)
    run.update(state="waiting", detail="Waiting for c.")
    assert list_alerts(get_overview) == [("quorum", None)]
    run.record_event(RunResumed())
    assert list_alerts(get_overview) == []


def test_certificate_alerts_report_expired_and_expiring_certificates(home, get_overview):
    for name, days in (("expired", -1), ("valid", 31), ("expiring", 29)):
        add_fake_sites(home, [name], certificate_expires=time.time() + days * 86_400)
    add_fake_sites(home, ["restored"], certificate_expires=None)
    assert list_alerts(get_overview) == [("certificate", "expired"), ("certificate", "expiring")]


def test_overview_reports_server_down_and_sites_offline_without_server_lock(home):
    add_fake_sites(home, ["a"], online=True)
    add_round(start_fake_run(home), {"a": 1})
    get_overview = Monitor(home.store, home).build_overview
    assert (list_alerts(get_overview), get_overview().to_json()["sites"][0]["activity"]) == (
        [("server-down", None)],
        "offline",
    )


def test_remaining_time_estimate_excludes_first_round(home, get_overview):
    run = start_fake_run(home, 10)
    add_round(run, {"a": 60})
    assert get_overview().to_json()["run"]["seconds_left"] is None
    add_round(run, {"a": 2})
    assert get_overview().to_json()["run"]["seconds_left"] == 16


def test_status_lines_report_only_persistent_waits_once(home, get_overview):
    run, status_lines = start_fake_run(home), StatusMessageFilter()
    run.record_event(RunResumed())

    def poll_status_lines(now, **status):
        """Update the run's status with the fields `status`, and return the messages due at time `now`.

        `now` is in seconds. The state defaults to "waiting".
        """
        run.update(state=status.pop("state", "waiting"), **status)
        return status_lines.take_due_messages(get_overview(), now)

    assert (
        poll_status_lines(0, detail="Waiting for a, b.") + poll_status_lines(1, detail="Waiting for b.") == []
    )
    assert poll_status_lines(5) + poll_status_lines(60) == ["Waiting for b."]
    run.record_event(PhaseStarted(stage="training"))
    assert poll_status_lines(61) + poll_status_lines(65) + poll_status_lines(99) == [
        "Warning: The run is paused. Waiting for b."
    ]
    assert poll_status_lines(100, state="running", awaiting='["c"]') == []
    assert poll_status_lines(120, state="running") == ["Waiting for c to answer (training)."]
