import re
import tomllib

import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

from fedmdd_common.config.load import format_study_toml, load_study
from fedmdd_common.protocol.wire import Invitation
from fedmdd_common.storage.files import hold_directory_lock
from fedmdd_common.web.tokens import Tokens
from fedmdd_server.monitoring.dashboard.app import create_app
from fedmdd_server.monitoring.monitor import Monitor
from fedmdd_server.store.events import RoundDone
from fedmdd_server.store.runs import find_run, list_runs
from support import covariates
from support.commands import REPOSITORY
from support.fake_runs import add_fake_sites, add_round, add_rounds, finish_fake_run, start_fake_run
from support.federations import create_federation_from_rows


def test_healthz_reports_whether_server_is_running(unauthenticated_client, home):
    assert unauthenticated_client.get("/healthz").status_code == 503
    with hold_directory_lock(home.directory, "server"):
        assert unauthenticated_client.get("/healthz").json() == {"status": "ok"}


def test_site_routes_invite_and_revoke_site(api_client, home):
    invitation = api_client.post("/api/sites", params={"name": "St Mary"}).json()["invitation"]
    assert Invitation(**tomllib.loads(invitation)).address == home.settings.address
    assert [site["activity"] for site in api_client.get("/api/sites").json()["sites"]] == ["invited"]
    api_client.post("/api/sites/St Mary/revoke")
    assert [site["activity"] for site in api_client.get("/api/sites").json()["sites"]] == ["revoked"]


def test_run_routes_queue_from_preset_or_file_and_stop_run(api_client, home):
    preset_run = api_client.post("/api/runs?preset=kwho-cnn&rounds=7").json()
    assert find_run(home.store, preset_run["id"]).study.selection == load_study("kwho-cnn").selection
    file_run = api_client.post(
        "/api/runs?name=pilot", content="[federation]\nrounds = 3\n".encode("utf-16")
    ).json()
    api_client.post(f"/api/runs/{preset_run['id']}/stop")
    assert [
        (run["study"], run["rounds"], run["state"]) for run in api_client.get("/api/runs").json()["runs"]
    ] == [
        ("kwho-cnn", 7, "stopped"),
        ("pilot", 3, "queued"),
    ]
    assert api_client.get("/api/status").json()["run"]["id"] == file_run["id"]
    assert "it is queued" in api_client.get(f"/api/runs/{file_run['id']}/model").json()["error"]


@pytest.mark.parametrize(
    ("path", "body", "expected_status", "expected_message"),
    [
        ("/api/runs", b"[federation]\nround = 3", 400, "Did you mean rounds?"),
        ("/api/runs", b"rounds 3", 400, "not valid TOML"),
        ("/api/runs", b"#" * 100_001, 413, "100,000 bytes"),
        ("/api/runs", iter([b"seed = 1"]), 411, "Content-Length"),
        ("/api/runs?rounds=0", b"", 400, "federation.rounds"),
        ("/api/runs?rounds=many", b"", 400, "rounds: Input should be a valid integer"),
        ("/api/runs/none/stop", b"", 404, "There is no run"),
        ("/api/sites?name=<b>", b"", 400, "cannot be a site's name"),
        ("/api/sites?name=a&hours=nan", b"", 400, "hours"),
        ("/api/sites/nobody/revoke", b"", 400, "There is no site"),
    ],
    ids=lambda value: str(value)[:20] if isinstance(value, str) else "",
)
def test_post_routes_reject_invalid_request_with_status_and_message(
    api_client, home, path, body, expected_status, expected_message
):
    response = api_client.post(path, content=body)
    assert (response.status_code, list_runs(home.store)) == (expected_status, [])
    assert expected_message in response.json()["error"]


def test_start_run_rejects_file_path_as_preset(api_client, tmp_path):
    (study_path := tmp_path / "study.toml").write_text("seed = 5")
    assert (
        "preset must be one of"
        in api_client.post("/api/runs", params={"preset": str(study_path)}).json()["error"]
    )
    assert (
        "preset must be one of"
        in api_client.post("/api/runs", content=f"preset = '{study_path}'").json()["error"]
    )


def test_rounds_and_events_routes_paginate(api_client, home):
    add_rounds(run := start_fake_run(home), ["a", "b"], 10)
    rounds = api_client.get(f"/api/runs/{run.id}/rounds?after=6&limit=3").json()["rounds"]
    assert rounds == [round_result.to_json() for round_result in run.list_events(RoundDone)[6:9]]
    assert api_client.get("/api/events?after=2&limit=4").json()["events"] == [
        event.to_json() for event in home.store.list_events()[2:6]
    ]


def test_run_page_shows_only_released_site_metrics(api_client, home):
    add_round(
        run := start_fake_run(home),
        {"sharing": 1, "withholding": 1},
        site_metrics={"sharing": {"validation_auc": 0.77}},
    )
    rows = dict(re.findall(r'(?s)<tr id="site:(\w+)">(.*?)</tr>', api_client.get(f"/runs/{run.id}").text))
    assert "validation auc 0.77" in rows["sharing"]
    assert "not released" in rows["withholding"] and "auc" not in rows["withholding"]


def test_run_page_size_grows_sublinearly_with_round_count(api_client, home):
    page_sizes = []
    for round_count in (100, 1000):
        add_rounds(
            run := start_fake_run(home, round_count), [f"site-{index}" for index in range(100)], round_count
        )
        finish_fake_run(run)
        page_sizes.append(len(api_client.get(f"/runs/{run.id}").content))
    assert page_sizes[1] < 2 * page_sizes[0]
    assert "Rounds 71 to 120." in api_client.get(f"/runs/{run.id}?until=120").text


def test_overview_page_returns_304_until_content_changes(api_client, home):
    add_round(run := start_fake_run(home), {"a": 1})
    conditional_headers = {"If-None-Match": api_client.get("/").headers["ETag"]}
    assert api_client.get("/", headers=conditional_headers).status_code == 304
    add_round(run, {"a": 1})
    assert api_client.get("/", headers=conditional_headers).status_code == 200


def test_prometheus_metrics_report_state_and_cover_alert_rules(api_client, home):
    add_fake_sites(home, ["a"], online=True)
    add_fake_sites(home, ["b"], certificate_expires=1.0)
    run = start_fake_run(home, 12, name='say "hi"')
    add_round(run, {"a": 9.0, "b": 1.0})
    add_round(run, {"a": 2.0}, loss=0.25, absent={"b": "offline"})
    with hold_directory_lock(home.directory, "server"):
        families = text_string_to_metric_families(api_client.get("/metrics").text)
    samples = {
        (
            sample.name.removeprefix("fedmdd_"),
            *(sample.labels[name] for name in sorted(sample.labels)),
        ): sample.value
        for family in families
        for sample in family.samples
    }
    expected = {
        ("server_up",): 1,
        ("site_online", "a"): 1,
        ("site_online", "b"): 0,
        ("run_info", run.id, "training", "running", 'say "hi"'): 1,
        ("run_round", run.id): 2,
        ("run_training_loss", run.id): 0.25,
        ("run_remaining_seconds", run.id): 20,
        ("run_bytes_total", "to_sites", run.id): 3000,
        ("site_missed_rounds_total", run.id, "b"): 1,
        ("warning", "certificate", "b"): 1,
    }
    assert {key: samples.get(key) for key in expected} == expected
    alert_rule_metrics = set(
        re.findall(r"fedmdd_(\w+)", (REPOSITORY / "deploy/prometheus/alerts.yml").read_text())
    )
    assert alert_rule_metrics and alert_rule_metrics <= {key[0] for key in samples}


def test_api_queues_each_job_and_serves_its_files(tmp_path):
    local_federation = create_federation_from_rows(
        tmp_path,
        covariates.generate_site_rows(),
        covariates.TABLE_STUDY,
        table_columns=covariates.TABLE_COLUMNS,
    )
    tokens, study_text = (
        Tokens.from_directory(local_federation.server.directory),
        format_study_toml(covariates.TABLE_STUDY),
    )
    headers = {"Authorization": f"Bearer {tokens.login}"}
    with TestClient(
        create_app(Monitor(local_federation.server.store, local_federation.server), tokens), headers=headers
    ) as api_client:

        def run_job_to_completion(path, body=b""):
            return local_federation.execute_queued_run(
                "/api/runs/" + api_client.post(path, content=body).json()["id"]
            )

        survey_url = run_job_to_completion("/api/runs?job=survey", study_text)
        assert api_client.get(f"{survey_url}/files/survey.json").json()["subjects"] == 108
        evaluation_url = run_job_to_completion("/api/runs?job=evaluate&folds=2&repeats=2", study_text)
        assert api_client.get(f"{evaluation_url}/files/evaluation.json").json()["design"]["repeats"] == 2
        assert "results.csv" in api_client.get(f"{evaluation_url}/files").json()["files"]
        training_url = run_job_to_completion("/api/runs?test=false", study_text)
        assert api_client.get(training_url).json()["scores"] is None
        run_job_to_completion(f"{training_url}/test")
        test_metrics = api_client.get(training_url).json()["scores"]
        for score_url in (
            run_job_to_completion(f"{training_url}/score"),
            run_job_to_completion("/api/scores", api_client.get(f"{training_url}/model").content),
        ):
            assert api_client.get(score_url).json()["scores"]["subjects"] == test_metrics["subjects"] > 0
        for path, expected_message in [
            ("/api/runs?folds=3", "folds: unknown key"),
            ("/api/runs?job=evaluate&folds=10&repeats=6", "at most 50"),
            ("/api/scores", "not a fedmdd model"),
            (f"{survey_url}/test", "has no model"),
        ]:
            assert expected_message in api_client.post(path).json()["error"]


def test_start_run_rejects_oversized_integer_seed(api_client):
    for digits in ("9" * 5000, "0x" + "f" * 5000):
        assert api_client.post("/api/runs", content=f"seed = {digits}").status_code == 400
    assert api_client.post(f"/api/runs?seed={'9' * 5000}").status_code == 400
