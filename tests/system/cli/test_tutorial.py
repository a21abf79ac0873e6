"""The shell commands of docs/tutorial.md, run as written."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

import fedmdd
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.models.file import read_model
from fedmdd_common.protocol.wire import reserve_loopback_address
from support.commands import FULL_SIZE, REPOSITORY, run_fedmdd
from support.federations import run_subprocess

TUTORIAL_PATH = REPOSITORY / "docs" / "tutorial.md"


def test_tutorial_commands_produce_survey_evaluation_and_summary(tmp_path):
    script = "\n".join(re.findall(r"(?s)```sh\n(.*?)```", TUTORIAL_PATH.read_text()))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with (tmp_path / "output.log").open("w") as log_file:
        command = ["bash", "-ec", script.replace("127.0.0.1:7443", reserve_loopback_address()) + "wait"]
        shell = subprocess.Popen(
            command, cwd=tmp_path, env=environment, stdout=log_file, stderr=log_file, start_new_session=True
        )
    try:
        assert shell.wait(500) == 0, (tmp_path / "output.log").read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)

    survey, evaluation, summary = (
        json.loads((tmp_path / name).read_text())
        for name in ("survey/survey.json", "comparison/evaluation.json", "paper/summary.json")
    )
    assert survey["subjects"] == 180 and evaluation["results"][0]["intervals"]["auc"][0] > 0.5
    assert summary["subjects"]["training"] == summary["test"]["subjects"] == evaluation["subjects"] == 180
    assert json.loads((tmp_path / "effects/analysis.json").read_text())["subjects"] == 180
    assert json.loads((tmp_path / "response/evaluation.json").read_text())["results"][0]["auc"] > 0.6
    assert "of 12 got no label" in (tmp_path / "output.log").read_text()


@pytest.mark.skipif(not FULL_SIZE, reason="needs FEDMDD_FULL_SIZE; the test above is the small version")
def test_tutorial_works_with_54_subjects_at_four_nodes_also_after_two_withdrawals(
    tmp_path, real_data, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEDMDD_SERVER_HOME", "server")
    data_directory, sites = real_data / "husm-eeg-19", [f"site-{number}" for number in range(1, 5)]
    run_fedmdd("data", "split", data_directory, "--sites", 4, "--out", "data")
    run_fedmdd("server", "init", "--address", reserve_loopback_address())
    # The tutorial's steps 4 to 6.
    script = "".join(re.findall(r"(?s)```sh\n(.*?)```", TUTORIAL_PATH.read_text())[3:6])
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    with ExitStack() as stack:
        stack.enter_context(run_subprocess("server", "start", "--no-dashboard", log_path=Path("server.log")))
        for site in sites:
            run_fedmdd("site", "invite", site, "--out", f"{site}.invite")
            options = ["--data", f"data/{site}", "--home", site, "--approve"]
            stack.enter_context(
                run_subprocess("node", "join", f"{site}.invite", *options, log_path=Path(f"{site}.log"))
            )
        for withdrawing_sites in ([], sites[:2]):
            for site in withdrawing_sites:
                fedmdd.forget(read_cohort(Path("data", site)).subjects[0].id, home=site)
            subprocess.run(["bash", "-ec", script], check=True)
            model = fedmdd.load_model("paper")
            label_count = sum(
                result.label is not None for result in model.predict_folder(data_directory).values()
            )
            counts = read_model(Path("paper")).card.subjects
            print(f"After {len(withdrawing_sites)} withdrawals: {counts}, and {label_count} labels")
            assert counts["training"] >= 50 and label_count >= 48
