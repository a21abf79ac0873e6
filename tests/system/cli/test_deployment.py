"""The deployment guides for a coordinator and its hospitals, followed with the real commands."""

import json
import stat
from contextlib import ExitStack

from fedmdd_common.protocol.wire import reserve_loopback_address
from support.commands import run_fedmdd, wait_until
from support.federations import run_subprocess


def test_sites_join_train_and_are_revoked(tmp_path, eeg_cohort):
    home_option = ["--home", tmp_path / "server"]

    def run_json_command(*command):
        return json.loads(run_fedmdd(*command, *home_option, "--json").stdout)

    def start_server():
        return run_subprocess(
            "server", "start", *home_option, "--no-dashboard", log_path=tmp_path / "server.log"
        )

    def join_site(site_number):
        name = f"site-{site_number}"
        run_fedmdd("site", "invite", name, *home_option, "--out", tmp_path / f"{name}.invite")
        assert stat.S_IMODE((tmp_path / f"{name}.invite").stat().st_mode) == 0o600
        directory_options = ["--home", tmp_path / name, "--data", tmp_path / "shards" / name]
        return node_stack.enter_context(
            run_subprocess(
                "node",
                "join",
                tmp_path / f"{name}.invite",
                "--approve",
                *directory_options,
                log_path=tmp_path / f"{name}.log",
            )
        )

    def get_online_site_names():
        return {site["name"] for site in run_json_command("site", "list")["sites"] if site["online"]}

    run_fedmdd("data", "split", eeg_cohort, "--sites", 4, "--out", tmp_path / "shards")
    run_fedmdd("server", "init", *home_option, "--address", reserve_loopback_address())
    (tmp_path / "study.toml").write_text("[model]\nencoder = 'linear'\n[federation]\ngather_seconds = 0")
    start_arguments = ("run", "start", "--study", tmp_path / "study.toml", "--rounds")
    with ExitStack() as node_stack:
        with start_server() as server_process:
            first_node, _ = join_site(1), join_site(2)
            wait_until(lambda: len(get_online_site_names()) == 2, poll_interval=1)
            long_run_id, short_run_id = (
                run_json_command(*start_arguments, 1000)["id"],
                run_json_command(*start_arguments, 2)["id"],
            )
            wait_until(
                lambda: "2 of the 3 sites" in run_json_command("run", "show", long_run_id)["detail"],
                poll_interval=1,
            )
            assert (
                "already running"
                in run_fedmdd("server", "start", *home_option, "--no-dashboard", expected_status=1).stderr
            )

            join_site(3)
            wait_until(lambda: run_json_command("run", "show", long_run_id)["round"], poll_interval=1)
            join_site(4)
            wait_until(lambda: len(get_online_site_names()) == 4, poll_interval=1)
            assert run_json_command("run", "show", long_run_id)["sites"] == ["site-1", "site-2", "site-3"]
            assert [run["state"] for run in run_json_command("run", "list")["runs"]] == ["running", "queued"]

            run_fedmdd("site", "revoke", "site-1", *home_option)
            wait_until(lambda: "site-1" not in get_online_site_names(), 10)
            assert first_node.wait(60) == 1
            assert "has revoked this site" in (tmp_path / "site-1.log").read_text()
            # The run restarts with a new roster.
            wait_until(
                lambda: "site-4" in run_json_command("run", "show", long_run_id)["sites"], poll_interval=1
            )
            assert run_json_command("run", "stop")["id"] == long_run_id
            assert run_json_command("run", "watch", short_run_id)["sites"] == ["site-2", "site-3", "site-4"]
            server_process.terminate()
            assert server_process.wait(30) == 0

        with start_server():
            assert (
                "has revoked"
                in run_fedmdd("node", "start", "--home", tmp_path / "site-1", expected_status=1).stderr
            )
            wait_until(lambda: len(get_online_site_names()) == 3, poll_interval=1)
            status = json.loads(
                run_fedmdd("node", "status", "--home", tmp_path / "site-2", "--json", "--check").stdout
            )
            wait_until((tmp_path / "site-4" / "runs" / short_run_id / "model.fedmdd").exists)

    assert status["state"] == "connected"
    assert [run["state"] for run in run_json_command("run", "list")["runs"]] == ["stopped", "finished"]
    assert (
        "it is stopped"
        in run_fedmdd(
            "run", "export", long_run_id, *home_option, "--out", tmp_path / "run", expected_status=1
        ).stderr
    )
    run_fedmdd("run", "export", *home_option, "--out", tmp_path / "run")
    delivered_model_path = tmp_path / "site-4" / "runs" / short_run_id / "model.fedmdd"
    assert (tmp_path / "run" / "model.fedmdd").read_bytes() == delivered_model_path.read_bytes()
    events = [(event["kind"], event["site"]) for event in run_json_command("server", "log")["events"]]
    assert {("invited", "site-4"), ("revoked", "site-1"), ("stopped", None)} <= set(events)


def test_invalid_commands_report_cause_or_remedy(tmp_path, eeg_cohort):
    (tmp_path / "bad.invite").write_text("format = 1")
    home_option = ["--home", tmp_path / "home"]
    for command, expected_message in [
        (["server", "start"], "fedmdd server init"),
        (["server", "init", "--address", "https://example.org"], "HOST:PORT"),
        (["node", "status"], "fedmdd node join"),
        (["node", "join", tmp_path / "bad.invite", "--data", eeg_cohort], "not an invitation"),
        (["node", "join", tmp_path / "absent", "--data", eeg_cohort], "No such file"),
    ]:
        assert expected_message in run_fedmdd(*command, *home_option, expected_status=1).stderr
    run_fedmdd("server", "init", *home_option, "--address", "localhost:7443")
    for command, expected_message in [
        (["server", "init", "--address", "localhost:1"], "already holds a server"),
        (["run", "show"], "fedmdd run start"),
        (["site", "revoke", "x"], "There is no site"),
    ]:
        assert expected_message in run_fedmdd(*command, *home_option, expected_status=1).stderr


def test_run_commands_warn_when_server_is_not_running(tmp_path):
    run_fedmdd("server", "init", "--home", tmp_path / "home", "--address", "localhost:7443")
    for command in ("start", "show"):
        assert "The server is not running" in run_fedmdd("run", command, "--home", tmp_path / "home").stderr
