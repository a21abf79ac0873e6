"""Cross-validation, the locked test set and the scoring of a finished model, in a synthetic federation."""

import itertools
import json

import numpy as np
import pytest

import fedmdd
from fedmdd_client.cohort.site_cohort import SiteCohort
from fedmdd_client.governance.policy import Policy, write_policy
from fedmdd_client.governance.split_assignment import read_participant_entries
from fedmdd_client.governance.withdrawal import LOCAL_REPORT_FILE_NAME
from fedmdd_common.config.job import JobSettings
from fedmdd_common.privacy.mechanism import compute_cost
from fedmdd_server.jobs.export import build_run_files
from fedmdd_server.jobs.job import RunRequest
from fedmdd_server.jobs.requests import queue_job
from fedmdd_server.serve import execute_next_run
from support import federations
from support.commands import FULL_SIZE
from support.covariates import TABLE_COLUMNS, TABLE_STUDY, generate_site_rows, pool_site_rows
from support.federations import (
    LocalFederation,
    create_federation_from_rows,
    get_message_step,
    load_run_model,
    read_exported_json,
    read_subject_ids,
    write_subject_rows,
)
from support.jobs import queue_score_job, queue_test_job

THREE_FOLD_JOB = JobSettings(name="evaluate", folds=3)
COMPARED_METRICS = (
    "balanced_accuracy",
    "auc",
    "sensitivity",
    "specificity",
    "precision",
    "negative_predictive_value",
)


def create_table_federation(
    directory, rows_by_site=None, study=TABLE_STUDY, **policy_settings
) -> LocalFederation:
    return create_federation_from_rows(
        directory, rows_by_site or generate_site_rows(), study, table_columns=TABLE_COLUMNS, **policy_settings
    )


def index_results_by_model(evaluation):
    return {result["model"]: result for result in evaluation["results"]}


@pytest.mark.parametrize("folds", [3, None])
def test_evaluate_job_matches_the_evaluate_api_without_noise(tmp_path, folds):
    rows_by_site = generate_site_rows(patient_age_offset=8)
    # A node keeps each subject's split in every fold, while the API draws a validation split for each.
    # The two also order the subjects differently, so one batch holds them all.
    study = TABLE_STUDY.copy_without_noise().copy_with_changes(
        split={"validation": 0}, training={"batch_size": 512, "noise": 0}
    )
    local_federation = create_table_federation(
        tmp_path, rows_by_site, study, simulation=True, share_site_figures=True
    )
    job_evaluation = read_exported_json(
        local_federation.run_without_noise(JobSettings(name="evaluate", folds=folds, repeats=2)),
        "evaluation.json",
    )
    data_directory = write_subject_rows(tmp_path / "pooled", pool_site_rows(rows_by_site))
    api_evaluation = fedmdd.evaluate(
        data_directory,
        study=study,
        scheme="site",
        folds=folds,
        repeats=2,
        modes=["federated"],
        workers=1,
    ).to_json()
    assert job_evaluation["design"] == api_evaluation["design"]
    assert list(index_results_by_model(job_evaluation)) == ["linear", "default linear", "age and sex"]
    for name, result in index_results_by_model(job_evaluation).items():
        expected = index_results_by_model(api_evaluation)[name]
        tolerance = 0.03 if name == "default linear" else 1e-5  # that baseline trains on minibatches
        for metric in COMPARED_METRICS[:4]:
            assert result[metric] == pytest.approx(expected[metric], abs=tolerance), (name, metric)
        for metric in (*COMPARED_METRICS[4:], "brier", "loss", "calibration_error"):
            assert result[metric] == pytest.approx(expected[metric], abs=0.03), (name, metric)
        assert result["intervals"]["auc"] == pytest.approx(expected["intervals"]["auc"], abs=0.03)
    differences = [
        next(difference for difference in evaluation["differences"] if difference["second"].startswith("age"))
        for evaluation in (job_evaluation, api_evaluation)
    ]
    assert differences[0]["auc"] == pytest.approx(differences[1]["auc"], abs=1e-5)
    assert differences[0]["intervals"]["auc"] == pytest.approx(differences[1]["intervals"]["auc"], abs=0.03)
    assert job_evaluation["cohort"]["table_one"] == api_evaluation["cohort"]["table_one"]
    subgroups = [
        {(group["by"], group["group"]): group for group in evaluation["results"][0]["groups"]}
        for evaluation in (job_evaluation, api_evaluation)
    ]
    assert (("site", "east") in subgroups[0]) == (folds is None)
    assert subgroups[0]["sex", "F"]["auc"] == pytest.approx(subgroups[1]["sex", "F"]["auc"], abs=1e-5)


def test_evaluate_job_needs_no_more_exchanges_than_one_training_run(tmp_path):
    local_federation, steps = create_table_federation(tmp_path), []

    def record_step(site, message, get_reply):
        if site == "east":
            steps.append(get_message_step(message))
        return get_reply()

    def count_exchanges(job):
        steps.clear()
        run = local_federation.run(record_step, job)
        assert run.get_status().state == "finished"
        return len(steps)

    assert count_exchanges(JobSettings(name="evaluate", folds=5, repeats=2)) <= count_exchanges("train")


def test_evaluate_job_scores_at_chance_without_a_class_signal(tmp_path):
    subjects_per_site = 400 if FULL_SIZE else 150
    run = create_table_federation(tmp_path, generate_site_rows(subjects_per_site, effect=0)).run(
        job=THREE_FOLD_JOB
    )
    # The AUC of n subjects at chance has a standard deviation of about 0.58 / sqrt(n).
    assert read_exported_json(run, "evaluation.json")["results"][0]["auc"] == pytest.approx(
        0.5, abs=3.5 * 0.58 / (3 * subjects_per_site) ** 0.5
    )


def test_leave_one_site_out_requires_share_site_figures(tmp_path):
    status = create_table_federation(tmp_path).run(job=JobSettings(name="evaluate")).get_status()
    assert status.state == "failed" and "share_site_figures" in status.detail


def test_test_set_stays_locked_until_the_test_job_runs(tmp_path, monkeypatch):
    local_federation, scored_ids = create_table_federation(tmp_path), set()
    store, original_method = local_federation.server.store, SiteCohort.get_ground_truth
    monkeypatch.setattr(
        SiteCohort,
        "get_ground_truth",
        lambda self, subjects: (
            scored_ids.update(prepared.subject.id for prepared in subjects) or original_method(self, subjects)
        ),
    )
    evaluation = read_exported_json(
        local_federation.run(job=THREE_FOLD_JOB.model_copy(update={"test": False})), "evaluation.json"
    )
    training_run = local_federation.run(job=JobSettings(test=False))
    split_by_id = {
        subject_id: record["role"]
        for node in local_federation.nodes
        for subject_id, record in read_participant_entries(
            node.get_run_directory(training_run.id) / "roles.json"
        ).items()
    }
    test_ids = {subject_id for subject_id, split in split_by_id.items() if split == "test"}
    assert test_ids and scored_ids == split_by_id.keys() - test_ids
    assert evaluation["subjects"] == len(scored_ids)
    locked_model = load_run_model(training_run)
    assert (
        locked_model.card.test is None
        and "locked" in locked_model.card.text()
        and "opened 0 times" in locked_model.card.text()
    )

    test_run = local_federation.execute_queued_run(queue_test_job(store, None))
    tested_model = load_run_model(training_run)
    assert "opened 1 time so far" in tested_model.card.text() and tested_model.card.test.subjects == len(
        test_ids
    )
    assert read_exported_json(test_run, "summary.json")["evaluation"]["results"][0]["auc"] == pytest.approx(
        tested_model.card.test.auc
    )
    np.testing.assert_array_equal(tested_model.weights, locked_model.weights)
    report = build_run_files(test_run)["report.html"].decode()
    assert "Evaluated by 1 of" in report and f"tested by run {test_run.id}" in report
    assert training_run.study.compute_digest() in report and "Its hash is" not in report
    local_reports = [
        json.loads((node.get_run_directory(test_run.id) / LOCAL_REPORT_FILE_NAME).read_text())
        for node in local_federation.nodes
    ]
    assert {
        subject["id"] for local_report in local_reports for subject in local_report["subjects"]
    } == test_ids
    local_confusion = sum(np.array(local_report["test"]["confusion"]) for local_report in local_reports)
    assert local_confusion.sum(axis=1).tolist() == np.sum(tested_model.card.test.confusion, axis=1).tolist()
    assert not any(
        (node.get_run_directory(training_run.id) / LOCAL_REPORT_FILE_NAME).exists()
        for node in local_federation.nodes
    )
    default_model = load_run_model(default_run := local_federation.run())
    assert read_subject_ids(local_federation, default_run, "test") == test_ids
    assert default_model.card.test_openings == 2


def test_report_of_a_later_test_attributes_ablations_to_validation_subjects(tmp_path):
    fedmdd.synthesize(tmp_path / "data", subjects=90, eeg_seconds=12, audio_files=0)
    local_federation = federations.create_federation(
        tmp_path, tmp_path / "data", federations.FAST_STUDY, site_count=3
    )
    local_federation.run(job=JobSettings(test=False))
    test_run = local_federation.execute_queued_run(queue_test_job(local_federation.server.store, None))
    assert b"on the validation subjects who" in build_run_files(test_run)["report.html"]
    assert b"on the test subjects who" in build_run_files(local_federation.run())["report.html"]


def test_score_job_excludes_subjects_that_the_model_was_trained_on(tmp_path):
    rows_by_site = generate_site_rows()
    local_federation = create_table_federation(tmp_path, rows_by_site)
    model = load_run_model(local_federation.run())
    for site, rows in generate_site_rows(12, seed=1).items():
        renamed_rows = [row | {"subject": f"renamed-{index}"} for index, row in enumerate(rows_by_site[site])]
        write_subject_rows(
            tmp_path / site,
            renamed_rows + [row | {"subject": f"new-{index}"} for index, row in enumerate(rows)],
        )
    run = local_federation.execute_queued_run(
        queue_score_job(local_federation.server.store, model, TABLE_STUDY)
    )
    evaluation = read_exported_json(run, "evaluation.json")
    assert evaluation["subjects"] == model.card.subjects["test"] + 36
    assert evaluation["cohort"]["flow"]["absent"]["aside"] == 108 - model.card.subjects["test"]
    assert evaluation["run"] == model.card.run and evaluation["results"][0]["auc"] > 0.7


def test_private_model_spends_epsilon_on_each_test_set_evaluation(tmp_path):
    local_federation = create_table_federation(
        tmp_path,
        study=TABLE_STUDY.copy_with_changes(privacy={"epsilon": 3}),
        epsilon_budget=3.6,  # enough for three tests, but not for another run
    )
    training_run = local_federation.run(job=JobSettings(test=False))
    epsilons = [load_run_model(training_run).card.privacy.epsilon]
    for _ in range(2):
        local_federation.execute_queued_run(queue_test_job(local_federation.server.store, training_run.id))
        epsilons.append(load_run_model(training_run).card.privacy.epsilon)
    costs = [compute_cost(epsilon, 1e-5) / compute_cost(3, 1e-5) for epsilon in epsilons]
    assert epsilons[1] <= 3 and np.diff(costs) == pytest.approx([0.15, 0.15], abs=1e-3)
    assert "An earlier test gave" in load_run_model(training_run).card.text()
    auc_lower, auc_upper = load_run_model(training_run).card.test.intervals["auc"]
    assert auc_upper - auc_lower > 0.4  # the noise is far larger than the 20 test subjects
    run = local_federation.execute_queued_run(
        queue_score_job(local_federation.server.store, load_run_model(training_run), TABLE_STUDY)
    )
    assert read_exported_json(run, "evaluation.json")["cohort"] is None
    assert "epsilon_budget" in local_federation.run(job="survey").get_status().detail


class ServerKilled(BaseException):
    """A simulated kill of the server, which its handlers for `Exception` do not catch."""

    pass


@pytest.mark.parametrize("job", ["survey", "evaluate", "score", "test"])
def test_job_gives_the_same_results_after_repeated_server_kills(tmp_path, job):
    local_federation = create_table_federation(tmp_path, simulation=True)  # which seeds the noise
    store, model = (
        local_federation.server.store,
        load_run_model(local_federation.run(job=JobSettings(test=False))),
    )
    queue_new_run = {
        "survey": lambda: queue_job(store, "survey", RunRequest(TABLE_STUDY), by="test"),
        "evaluate": lambda: queue_job(store, "evaluate", RunRequest(TABLE_STUDY), {"folds": 2}, by="test"),
        "score": lambda: queue_score_job(store, model, TABLE_STUDY),
        "test": lambda: queue_test_job(store, None),
    }[job]

    def read_results(run):
        document = read_exported_json(run, next(iter(build_run_files(run))))
        return [document.get(key) for key in ("cohort", "results", "differences", "test")]

    expected_results = read_results(local_federation.execute_queued_run(queue_new_run()))
    run, interrupted_requests = queue_new_run(), set()

    def intercept_message(site, message, get_reply):
        """Return the site's reply, or raise `ServerKilled` to simulate a kill of the server.

        It raises once for each distinct sum request, at the site "north", which is the second to reply.
        """
        reply, request = get_reply(), message.content["fedmdd"]["head"]
        if (
            get_message_step(message).startswith("sum")
            and site == "north"
            and request not in interrupted_requests
        ):
            interrupted_requests.add(request)
            raise ServerKilled
        return reply

    for kill_count in itertools.count():
        try:
            execute_next_run(local_federation.server, local_federation.create_grid(intercept_message))
            break
        except ServerKilled:
            assert kill_count < 50
    assert kill_count and not run.list_restarts()
    assert read_results(run) == expected_results


def test_policy_restricts_the_table_columns_of_a_run(tmp_path):
    local_federation = create_federation_from_rows(tmp_path, generate_site_rows(), TABLE_STUDY)
    assert "table_columns" in local_federation.run().get_status().detail
    for node, columns in zip(local_federation.nodes, [["lab.*"], ["lab.1*", "age"], ["LAB.?"]], strict=True):
        write_policy(node.policy_file, Policy(table_columns=columns))
    assert load_run_model(local_federation.run()).card.inputs == {"table": ("lab.1",)}
    assert "do not include" in local_federation.run(table={"found": ["lab.1", "lab.2"]}).get_status().detail
