"""`fedmdd biomarkers`, and `fedmdd run analyze` on deployed nodes with real recordings."""

import csv
import json

import fedmdd
from fedmdd.simulation.homes import enrol_node_locally
from fedmdd_client.governance.policy import Policy
from fedmdd_common.protocol.wire import reserve_loopback_address
from fedmdd_server.home import ServerHome
from support.commands import run_fedmdd
from support.deployment import Deployment
from support.federations import LocalFederation


def test_three_nodes_find_slowing_in_alzheimers_disease(tmp_path, real_data):
    sites = fedmdd.split(real_data / "dementia-eeg", out=tmp_path / "sites", sites=3)
    server = ServerHome.create(tmp_path / "server", reserve_loopback_address())
    nodes = [enrol_node_locally(server, data.name, tmp_path / data.name, data, Policy()) for data in sites]
    (study := tmp_path / "study.toml").write_text(f"classes = {[*next(iter(sites.values()))]}")
    with Deployment(tmp_path, LocalFederation(server, nodes, None)).start():
        run_fedmdd("run", "analyze", "--study", study, "--wait", "--home", server.directory)
    run_fedmdd("run", "export", "--home", server.directory, "--out", tmp_path / "out")
    analysis = json.loads((tmp_path / "out/analysis.json").read_text())
    effects = {effect["marker"].removeprefix("eeg.relative_power."): effect for effect in analysis["effects"]}
    # The noise is secret, and moves each estimate by about 0.25, so a band is judged by its three regions.
    theta, alpha = (
        [effects[f"{band}.{region}"] for region in ("global", "frontal", "posterior")]
        for band in ("theta", "alpha")
    )
    assert analysis["subjects"] == 65 and min(effect["q_value"] for effect in theta + alpha) < 0.05
    assert sum(effect["estimate"] for effect in theta) > 2 and alpha[-1]["estimate"] < -0.3
    assert "theta.global" in (tmp_path / "out/report.html").read_text()


def test_biomarkers_writes_a_row_for_each_subject_with_reliabilities(tmp_path, real_data):
    run_fedmdd("biomarkers", real_data / "husm-eeg", "--out", tmp_path / "markers.csv")
    rows, reliabilities = (
        list(csv.DictReader((tmp_path / name).read_text("utf-8-sig").splitlines()))
        for name in ("markers.csv", "markers-reliability.csv")
    )
    assert len(rows) > 50 and list(rows[0])[:2] == ["subject", "label"]
    assert 0 < float(rows[0]["eeg.relative_power.alpha.frontal"]) < 1
    assert next(float(row["reliability"]) for row in reliabilities if "alpha.frontal" in row["marker"]) > 0.8
