"""Jobs at four sites of 13 or 14 synthetic subjects, with default policies."""

from dataclasses import replace

import pytest

from fedmdd_common.config.job import JobSettings
from support.consortium import STUDY, Consortium
from support.federations import load_run_model, read_exported_json, read_subject_ids
from support.jobs import queue_score_job, queue_test_job


@pytest.fixture
def consortium(tmp_path):
    return Consortium(tmp_path, (13, 14, 13, 14))


def test_test_job_runs_with_two_test_subjects_at_each_site(consortium: Consortium):
    training_run = consortium.execute_run(job=JobSettings(test=False))
    assert load_run_model(training_run).card.subjects["training"] == 38
    run = consortium.execute_run(queued_run=queue_test_job(consortium.server.store, training_run.id))
    assert read_exported_json(run, "summary.json")["test"]["subjects"] == 8


def test_subjects_whose_recordings_were_exported_again_are_not_scored_as_unseen(consortium: Consortium):
    def list_test_ids(run):
        return read_subject_ids(consortium.build_federation("a"), run, "test")

    training_run = consortium.execute_run()
    consortium.write_table("a", [replace(row, recording_index=1) for row in consortium.tables["a"]])
    run = queue_score_job(consortium.server.store, load_run_model(training_run), STUDY)
    assert consortium.execute_run(queued_run=run).get_status().state == "finished"
    assert list_test_ids(run) == list_test_ids(training_run) != set()


def test_evaluation_of_a_study_without_noise_has_its_linear_baseline(consortium: Consortium):
    run = consortium.execute_run(
        consortium.build_federation().approve_and_retry,
        job=JobSettings(name="evaluate", folds=2),
        selection={"method": "kwho", "iterations": 1, "population": 4},
    )
    assert any(
        "default linear" in result["name"] for result in read_exported_json(run, "evaluation.json")["results"]
    )
