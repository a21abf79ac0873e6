"""The toy signal, encoder, task and job in real processes over gRPC. The data is synthetic."""

import functools
import json
import os
import sys
from contextlib import ExitStack

import numpy as np
import pytest
from bs4 import BeautifulSoup
from starlette.testclient import TestClient

from fedmdd.api.model import Model
from fedmdd.evaluation.evaluate import evaluate
from fedmdd_common.config.load import format_study_toml
from fedmdd_common.config.study import Study
from fedmdd_common.models.architecture import Architecture
from fedmdd_common.models.factory import get_layout, initialize_weights
from fedmdd_common.web.tokens import Tokens
from fedmdd_server.jobs.export import build_run_files
from fedmdd_server.jobs.job import RunRequest
from fedmdd_server.jobs.requests import queue_job
from fedmdd_server.monitoring.dashboard.app import create_app
from fedmdd_server.monitoring.monitor import Monitor
from fedmdd_server.store.runs import find_run
from released.cohort import write_subject_recordings
from support import toys
from support.commands import REPOSITORY, run_fedmdd, wait_until
from support.federations import create_federation, load_run_model, run_subprocess

TOY_COMMAND = [sys.executable, "-P", "-m", toys.__name__]
STUDY = {"classes": ["HC", "MDD"], "signals": ["eeg", "steps"], "steps": {"days": 3}, "split": {"test": 0.4}}


def write_step_counts(path, subject_number):
    """Write 12 days of hourly step counts to `path`, and return it. Patients (odd numbers) walk less."""
    np.savetxt(
        path,
        np.random.default_rng(subject_number).poisson(300 - 100 * (subject_number % 2), (1, 24 * 12)),
        "%d",
    )
    return path


@pytest.fixture(scope="module")
def deployed_federation(tmp_path_factory):
    """A running server and three nodes with the toy extensions registered. Half the subjects have no EEG."""
    directory = tmp_path_factory.mktemp("toys")
    rows = ["subject,label,age,eeg,pedometer"]
    for subject_number in range(36):
        eeg_path, _ = write_subject_recordings(directory / "data", subject_number)
        steps_path = write_step_counts(directory / "data" / f"{subject_number}.steps", subject_number)
        eeg_cell = eeg_path.name if subject_number < 18 else ""
        rows.append(
            f"{subject_number},{subject_number % 2},{20 + subject_number},{eeg_cell},{steps_path.name}"
        )
    (directory / "data/subjects.csv").write_text("\n".join(rows))
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.setenv("PYTHONPATH", str(REPOSITORY / "tests"), prepend=os.pathsep)
        for registry, name, entry in toys.REGISTRY_ENTRIES:
            patch.setitem(registry, name, entry)
        local_federation = create_federation(directory, directory / "data", Study(**STUDY), site_count=3)
        start_process = functools.partial(run_subprocess, command=TOY_COMMAND, log_path=directory / "log")
        stack.enter_context(
            start_process("server", "start", "--home", local_federation.server.directory, "--no-dashboard")
        )
        for node in local_federation.nodes:
            stack.enter_context(start_process("node", "start", "--home", node.directory))
        yield local_federation


def complete_run(local_federation, job="train", **overrides):
    """Queue `job` with the study settings in `overrides`, wait for it to finish, and return the run."""
    study = local_federation.study.copy_with_changes(
        federation={"gather_seconds": 300, "rounds": 10}
    ).copy_with_changes(**overrides)
    return wait_for_run(queue_job(local_federation.server.store, job, RunRequest(study), by="test"))


def wait_for_run(run):
    wait_until(run.has_ended, 300)
    assert run.get_status().state == "finished", run.get_status().detail
    return run


def test_toy_signal_trains_with_eeg_and_predicts_without_it(deployed_federation, tmp_path):
    # About 16 subjects train, who are too few for the noise.
    run = complete_run(deployed_federation, model={"encoder": "linear"}, privacy={"noise": False})
    model = Model(load_run_model(run), tmp_path)
    assert model.card.signals == ("eeg", "steps")
    assert '"Conv1D"' in model.to_keras().to_json()
    labels = [
        model.predict(pedometer=write_step_counts(tmp_path / f"{number}.steps", number)).label
        for number in range(100, 120)
    ]
    assert labels == ["HC", "MDD"] * 10


@pytest.mark.parametrize("epsilon", [None, 8])
def test_toy_encoder_trains_without_changing_frozen_layer(deployed_federation, epsilon):
    overrides = {"model": {"encoder": "toy"}, "privacy": {"epsilon": epsilon}, "federation": {"rounds": 2}}
    stored = load_run_model(complete_run(deployed_federation, signals=["eeg"], seed=5, **overrides))
    architecture = Architecture.from_fitted(stored.fitted)
    layout, initial_weights = get_layout(architecture), initialize_weights(architecture, 5)
    frozen = slice(layout.trainable_slice.stop, None)
    assert len(initial_weights[frozen]) == layout.sizes[3, 1] > 0
    np.testing.assert_allclose(stored.weights[frozen], initial_weights[frozen], atol=1e-7)
    assert np.abs(stored.weights - initial_weights)[layout.trainable_slice].max() > 1e-3


def test_toy_task_is_trained_tested_reported_and_predicts(deployed_federation, tmp_path):
    run = complete_run(deployed_federation, task="margin", signals=["steps"])
    model, report = Model(load_run_model(run), tmp_path), build_run_files(run)["report.html"].decode()
    assert model.card.test.intervals["mean_margin"][0] > 0
    assert "Test: mean margin" in model.card.text()
    assert "Mean margin" in report and "the margin of MDD" in report and "Balanced accuracy" not in report
    labels = [
        model.predict(pedometer=write_step_counts(tmp_path / f"{number}.steps", number)).label
        for number in range(100, 110)
    ]
    assert labels == ["HC", "MDD"] * 5


def test_toy_task_is_cross_validated_locally(deployed_federation, tmp_path):
    study = deployed_federation.study.copy_with_changes(
        task="margin", signals=["steps"], federation={"rounds": 5}
    )
    data_directory = deployed_federation.server.directory.parent / "data"
    evaluation = evaluate(data_directory, out=tmp_path, study=study, modes=["pooled"], folds=2, workers=1)
    assert evaluation.results[0].intervals["mean_margin"][0] > 0
    assert "mean_margin_low" in (tmp_path / "results.csv").read_text()
    assert ",margin" in (tmp_path / "predictions.csv").read_text()


def test_toy_job_has_a_command(deployed_federation, tmp_path):
    home_option = ["--home", deployed_federation.server.directory]
    (study_file := tmp_path / "study.toml").write_text(
        format_study_toml(
            deployed_federation.study.copy_without_noise().copy_with_changes(
                federation={"gather_seconds": 300}
            )
        )
    )
    assert "Queue the computation of the mean age." in run_fedmdd("run", "--help", command=TOY_COMMAND).stdout
    arguments = ["--study", study_file, "--unit", "months", "--wait", *home_option]
    assert "The mean age is 450.0." in run_fedmdd("run", "census", *arguments, command=TOY_COMMAND).stdout
    run_fedmdd("run", "export", "--out", tmp_path, *home_option, command=TOY_COMMAND)
    assert json.loads((tmp_path / "census.json").read_text())["mean_age"] == 450


def test_toy_job_is_in_the_json_api_and_the_dashboard(deployed_federation):
    tokens = Tokens()
    app = create_app(Monitor(deployed_federation.server.store, deployed_federation.server), tokens)
    client = TestClient(app, headers={"Authorization": f"Bearer {tokens.login}"})
    form = BeautifulSoup(client.get("/runs").text, "html.parser").select_one("#start")
    assert form.select_one("[name=job] [value=census]").text == "Take a census"
    assert [option.text for option in form.select("[data-job=census] [name=unit] option")] == [
        "years",
        "months",
    ]
    parameters = client.get("/api/openapi.json").json()["paths"]["/api/runs"]["post"]["parameters"]
    assert {"job", "folds", "unit"} <= {parameter["name"] for parameter in parameters}
    assert "unit" in client.post("/api/runs?job=census&unit=days").json()["error"]
    study = format_study_toml(
        deployed_federation.study.copy_without_noise().copy_with_changes(federation={"gather_seconds": 300})
    )
    run_id = client.post("/api/runs?job=census&unit=years", content=study).json()["id"]
    run = wait_for_run(find_run(deployed_federation.server.store, run_id))
    assert json.loads(run.load_artifact("census"))["mean_age"] == 37.5
    page = client.get(f"/runs/{run_id}")
    assert page.status_code == 200 and "Download model" not in page.text
    assert all(
        "The mean age is 37.5." in text for text in (page.text, client.get(f"/api/runs/{run_id}/report").text)
    )


def test_toy_job_spends_study_privacy_budget(deployed_federation):
    assert complete_run(
        deployed_federation, "census", privacy={"epsilon": 2}
    ).compute_epsilon_spent() == pytest.approx(2, rel=1e-3)


def test_unused_toy_signal_is_absent_from_serialized_study(deployed_federation):
    assert "steps" not in Study().model_dump()
