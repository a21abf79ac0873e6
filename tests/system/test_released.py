"""The server and node directories that each released version stored still work. The data is synthetic."""

import json
import tarfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from fedmdd_client.home import NodeHome
from fedmdd_common.models.file import read_model
from fedmdd_common.protocol.wire import reserve_loopback_address
from fedmdd_server.home import ServerHome
from fedmdd_server.store.runs import find_run
from released import cohort, keys
from released.expected import EXPECTED_BY_VERSION, RELEASED_DIRECTORY, assert_backward_compatible
from support.commands import run_fedmdd, wait_until
from support.federations import approve_pending, run_subprocess


def run_json_command(*arguments, **options):
    return json.loads(run_fedmdd(*arguments, "--json", **options).stdout)


def load_weights(model_path):
    return safetensors.numpy.load_file(model_path)["weights"]


@pytest.fixture(params=EXPECTED_BY_VERSION)
def expected_outputs(request, tmp_path, monkeypatch):
    """The stored JSON outputs of one released version's commands, by argument string.

    That version's server and node directories are unpacked, with new keys, into `tmp_path`, which becomes the
    working directory.
    """
    with tarfile.open(RELEASED_DIRECTORY / request.param / "federation.tar.xz") as tar:
        tar.extractall(tmp_path, filter="tar")
    assert not any(b"PRIVATE KEY" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    keys.replace_keys(tmp_path)
    cohort.write_site_directories(
        tmp_path / "data", EXPECTED_BY_VERSION[request.param].get("subjects_per_site", 8)
    )
    monkeypatch.chdir(tmp_path)
    return EXPECTED_BY_VERSION[request.param]["commands"]


def test_commands_report_stored_directories_unchanged(expected_outputs):
    for command, expected in expected_outputs.items():
        # An upgrade ends a node's part in the active run, which restarts under an analysis plan.
        expected = expected | {"roster": None} if command.startswith("node status") else expected
        assert_backward_compatible(run_json_command(*command.split()), expected, command)
    assert expected_outputs["node status --home north"]["epsilon_spent"] > 2.99
    np.testing.assert_array_equal(load_weights("exported/model.fedmdd"), load_weights("run/model.fedmdd"))


def test_interrupted_run_finishes_after_an_upgrade(expected_outputs):
    interrupted_run = expected_outputs["run list --home server"]["runs"][-1]
    assert 0 < interrupted_run["round"] < interrupted_run["rounds"]
    keys.assign_free_port(Path())
    with ExitStack() as stack:
        for site in cohort.SITES:
            stack.enter_context(run_subprocess("node", "start", "--home", site, log_path=Path(f"{site}.log")))
        wait_until(lambda: all("No connection" in Path(f"{site}.log").read_text() for site in cohort.SITES))
        stack.enter_context(
            run_subprocess("server", "start", "--home", "server", log_path=Path("server.log"))
        )

        def approve_and_check_end():
            """Approve the plan and the study at every site, and return whether the run has ended."""
            for site in cohort.SITES:
                approve_pending(NodeHome(Path(site)))
            return find_run(ServerHome(Path("server")).store, interrupted_run["id"]).has_ended()

        wait_until(approve_and_check_end, 300, 0.5)
        wait_until(lambda: len(list(Path().glob(f"*/runs/{interrupted_run['id']}/local-report.json"))) == 3)
        run_fedmdd("node", "join", "east.invite", "--home", "east", "--data", "data/north", "--no-run")
    summary = run_json_command("run", "export", "--home", "server", "--out", "resumed")
    assert [entry["round"] for entry in summary["rounds"]] == list(range(1, interrupted_run["rounds"] + 1))
    # The stored run of the same study had other splits, so only its cohort and its layers must match.
    resumed, uninterrupted = read_model(Path("resumed")), read_model(Path("run"))
    assert sum(resumed.card.subjects.values()) == sum(uninterrupted.card.subjects.values())
    assert resumed.weights.shape == uninterrupted.weights.shape and not resumed.fitted.study.has_noise
    assert resumed.card.test.balanced_accuracy >= uninterrupted.card.test.balanced_accuracy - 0.2
    for site in cohort.SITES:
        stored_audit = expected_outputs[f"node audit --last 3 --home {site}"]
        assert (
            run_json_command("node", "audit", "--home", site)["entries"][stored_audit["count"] - 1]["hash"]
            == stored_audit["head"]
        )


def test_dashboard_opens_a_stored_run_directory(expected_outputs):
    with run_subprocess(
        "dashboard", "run", "--dashboard", reserve_loopback_address(), log_path=Path("log")
    ) as dashboard:
        wait_until(lambda: "/login?token=" in Path("log").read_text() or dashboard.poll() is not None)
        assert dashboard.poll() is None, Path("log").read_text()
