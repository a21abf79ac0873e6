"""Named users, their roles, and `fedmdd.connect`, against a running server and its nodes."""

import json
import re

import httpx
import pytest

import fedmdd
from fedmdd_common.protocol.wire import reserve_loopback_address
from support.commands import run_fedmdd, wait_until
from support.deployment import STUDY, Deployment
from support.federations import run_subprocess


def test_each_role_can_do_only_its_part_and_every_log_names_the_user(tmp_path):
    deployment, address = Deployment(tmp_path), reserve_loopback_address()
    home_option, url, log_path = ("--home", tmp_path / "server"), f"http://{address}", tmp_path / "server.log"
    tokens = {
        role: run_fedmdd("user", "add", f"a-{role}", "--role", role, *home_option).stdout.strip()
        for role in ("viewer", "researcher", "admin")
    }
    with (
        deployment.start(*deployment.nodes),
        run_subprocess("server", "start", "--dashboard", address, *home_option, log_path=log_path),
    ):
        wait_until(lambda: "Dashboard" in log_path.read_text())
        viewer, researcher, admin = (fedmdd.connect(url, token=token) for token in tokens.values())
        with pytest.raises(fedmdd.FedmddError, match="needs the role researcher"):
            viewer.start("survey")
        with pytest.raises(fedmdd.FedmddError, match="needs the role admin"):
            researcher.send_request("POST", "sites", params={"name": "south"})
        admin.send_request("POST", "sites", params={"name": "south"})
        admin.send_request("POST", "sites/south/revoke")

        trained = researcher.start(study=STUDY, rounds=2, test=False).wait()
        model_path = trained.export(tmp_path / "run")["model.fedmdd"]
        assert fedmdd.load_model(model_path).card.run == trained.id
        evaluations = [
            researcher.start("evaluate", study=STUDY, rounds=rounds, folds=2, baselines=False)
            for rounds in (1, 2)
        ]
        runs = [researcher.start(job, study=STUDY) for job in ("survey", "analyze")] + [
            trained.start("test"),
            researcher.score(model_path),
        ]
        runs.append(
            researcher.start("compare", first=evaluations[0].wait().id, second=evaluations[1].wait().id)
        )
        assert all("report.html" in run.wait().export(tmp_path / run.id) for run in runs)
        assert len(viewer.list_runs()) == 8
        with pytest.raises(fedmdd.FedmddError, match="needs the role researcher"):
            viewer.get_run(trained.id).export(tmp_path / "forbidden")

        with httpx.Client(base_url=url, trust_env=False) as browser:
            browser.get("/login", params={"token": tokens["viewer"]})
            assert "a-viewer" in browser.get("/runs").text and 'id="start"' not in browser.get("/runs").text
            run_fedmdd("user", "revoke", "a-viewer", *home_option)
            assert browser.get("/runs").status_code == 401
        with pytest.raises(fedmdd.FedmddError, match="not logged in"):
            viewer.list_runs()
    assert f"Run {trained.id} was requested by a-researcher" in log_path.read_text()
    assert re.search(f"{trained.id} +a-researcher", run_fedmdd("server", "log", *home_option).stdout)
    entries = json.loads(
        run_fedmdd("node", "audit", "--json", "--home", deployment.nodes["east"].directory).stdout
    )["entries"]
    assert {entry["by"] for entry in entries if "by" in entry} == {"a-researcher"}
    secrets = [*tokens.values(), (tmp_path / "server/dashboard-token").read_text()]
    stored = b"".join(
        path.read_bytes()
        for path in (log_path, *tmp_path.glob("server/store.db*"), tmp_path / "server/users.json")
    )
    assert not any(secret.encode() in stored for secret in secrets)


def test_a_token_is_never_sent_unencrypted_to_another_machine():
    with pytest.raises(fedmdd.FedmddError, match="must start with https"):
        fedmdd.connect("http://fedmdd.invalid", token="a")
