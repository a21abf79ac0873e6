"""A consortium's workflow from survey to final test at three sites, with real commands and processes."""

import json

import pytest

from fedmdd.simulation.homes import enrol_node_locally
from fedmdd.simulation.workers import Workers
from fedmdd_client.governance.policy import Policy
from fedmdd_common.protocol.wire import reserve_loopback_address
from fedmdd_server.home import ServerHome
from fedmdd_server.store.events import PhaseStarted, RunResumed
from fedmdd_server.store.runs import find_run
from support.commands import FULL_SIZE, run_fedmdd, wait_until
from support.federations import LocalFederation, run_server_subprocess


@pytest.mark.skipif(not FULL_SIZE, reason="needs FEDMDD_FULL_SIZE; test_tutorial.py is the small version")
def test_survey_evaluation_training_and_test_jobs_resume_after_server_is_killed(tmp_path, real_data):
    run_fedmdd("data", "split", real_data / "adhd-eeg", "--sites", 3, "--out", tmp_path / "shards")
    server = ServerHome.create(tmp_path / "server", reserve_loopback_address())
    nodes = [
        enrol_node_locally(
            server, shard_directory.name, tmp_path / shard_directory.name, shard_directory, Policy()
        )
        for shard_directory in sorted((tmp_path / "shards").iterdir())
    ]
    (tmp_path / "study.toml").write_text("classes = ['HC', 'ADHD']")
    local_federation = LocalFederation(server, nodes, None)
    home_option, study_option = ["--home", server.directory], ["--study", tmp_path / "study.toml"]

    def run_with_server_restart(*command, file_name):
        """Run the job `fedmdd run *command` across a server restart, and return an exported JSON file.

        The server is killed at the run's first aggregation and then started again. The result is the parsed
        file `file_name` of the finished run's export.
        """
        run = find_run(server.store, run_fedmdd("run", *command, *home_option).stdout.strip())
        with run_server_subprocess(local_federation):
            wait_until(lambda: len(run.list_events(PhaseStarted)) > 1, poll_interval=0.001)
        should_resume = not run.has_ended()
        with run_server_subprocess(local_federation):
            run_fedmdd("run", "watch", *home_option)
        assert not run.list_restarts() and bool(run.list_events(RunResumed)) == should_resume
        export_output = run_fedmdd("run", "export", *home_option, "--out", tmp_path / "out").stdout
        print(command[0], "resumed" if should_resume else "", export_output)
        return json.loads((tmp_path / "out" / file_name).read_text())

    with Workers(3) as workers:
        workers.start([node.directory for node in nodes])
        assert run_with_server_restart("survey", *study_option, file_name="survey.json")["subjects"] == 121
        evaluation = run_with_server_restart("evaluate", *study_option, file_name="evaluation.json")
        assert evaluation["subjects"] == 121 and evaluation["results"][0]["auc"] >= 0.78
        assert (
            run_with_server_restart("start", "--no-test", *study_option, file_name="summary.json")["test"]
            is None
        )
        test_metrics = run_with_server_restart("test", "--no-wait", file_name="summary.json")["test"]
        assert "opened 2 times" in run_fedmdd("card", tmp_path / "out").stdout
        score_document = run_with_server_restart(
            "score", tmp_path / "out" / "model.fedmdd", file_name="evaluation.json"
        )
        assert (score_document["subjects"], score_document["results"][0]["auc"]) == (
            test_metrics["subjects"],
            test_metrics["auc"],
        )
