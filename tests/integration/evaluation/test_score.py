"""`fedmdd score`, which evaluates a saved model on unseen subjects. The data is synthetic."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from fedmdd import adapt, score
from fedmdd.evaluation.score import score_cohort
from fedmdd.evaluation.split_records import find_split_records
from fedmdd.simulation import in_process
from fedmdd_client.governance.split_assignment import read_participant_entries
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.datasets.cohort.write import write_cohort
from fedmdd_common.errors import FedmddError
from fedmdd_common.reports import evaluation_tables
from fedmdd_common.runtime.progress import ignore_progress
from support.commands import run_fedmdd
from support.federations import create_federation, load_run_model


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory, eeg_cohort, linear_study):
    """A finished three-site training run, as a namespace.

    It holds the `model`, the `run_id`, the first site's `node`, every site's `run_directories` and
    `split_files` (roles.json), and the `test_subject_ids`.
    """
    study = linear_study.copy_with_changes(classes=["HC", "MDD"], split={"test": 0.4})
    local_federation = create_federation(tmp_path_factory.mktemp("trained"), eeg_cohort, study, site_count=3)
    run = local_federation.run_without_noise()  # so that the card has the exact test counts
    run_directories = [node.get_run_directory(run.id) for node in local_federation.nodes]
    split_files = [directory / "roles.json" for directory in run_directories]
    test_subject_ids = {
        subject_id
        for path in split_files
        for subject_id, assignment in read_participant_entries(path).items()
        if assignment["role"] == "test"
    }
    return SimpleNamespace(
        model=load_run_model(run),
        run_id=run.id,
        node=local_federation.nodes[0],
        run_directories=run_directories,
        split_files=split_files,
        test_subject_ids=test_subject_ids,
    )


def score_trained_model(trained_run, cohort, split_files=None, alone=False):
    """Return the evaluation of the model of `trained_run` on the unseen subjects of `cohort`.

    `split_files` are the roles.json files that identify its training subjects, by default those of all the
    sites. With `alone`, also cross-validate a single-site model for comparison.
    """
    split_files = trained_run.split_files if split_files is None else split_files
    return score_cohort(
        trained_run.model,
        cohort,
        split_files,
        compare_single_site=alone,
        fold_count=2,
        worker_count=1,
        progress=ignore_progress,
    )


def filter_cohort(cohort, predicate):
    return replace(cohort, subjects=tuple(filter(predicate, cohort.subjects)))


def test_score_reproduces_run_test_metrics_after_subjects_are_renamed(trained_run, eeg_cohort):
    cohort = read_cohort(eeg_cohort)
    renamed = replace(
        cohort, subjects=tuple(replace(subject, id=f"new {subject.id}") for subject in cohort.subjects)
    )
    evaluation = score_trained_model(trained_run, renamed)
    assert {
        subject_id.removeprefix("new ") for subject_id in evaluation.subject_ids
    } == trained_run.test_subject_ids
    assert evaluation.to_json()["left_out"] == 32 - len(trained_run.test_subject_ids)
    assert evaluation.to_json()["results"][0]["confusion"] == trained_run.model.card.test.confusion


def test_single_site_model_is_evaluated_on_same_subjects_without_leakage(
    trained_run, eeg_cohort, monkeypatch
):
    training_ids_by_fold, original_train = [], in_process.train_in_process

    def record_and_train(cohort, shards, study):
        training_ids_by_fold.append({prepared.subject.id for shard in shards for prepared in shard})
        model = original_train(cohort, shards, study)
        return (
            replace(model, weights=np.zeros_like(model.weights)) if len(training_ids_by_fold) == 1 else model
        )

    monkeypatch.setattr(in_process, "train_in_process", record_and_train)
    evaluation = score_trained_model(trained_run, read_cohort(eeg_cohort), alone=True)
    saved_model_predictions, single_site_predictions = evaluation.predictions.values()
    assert saved_model_predictions.people.tolist() == single_site_predictions.people.tolist()
    # The first fold's model has zero weights, so equal probabilities identify that fold's held-out subjects.
    first_fold_ids = {
        subject_id
        for subject_id, probabilities in zip(
            evaluation.subject_ids, single_site_predictions.probabilities[0], strict=True
        )
        if probabilities[0] == 0.5
    }
    all_ids = {subject.id for subject in read_cohort(eeg_cohort).subjects}
    assert training_ids_by_fold == [
        all_ids - first_fold_ids,
        all_ids - (trained_run.test_subject_ids - first_fold_ids),
    ]


def test_split_files_are_found_beside_model_at_simulated_sites_and_in_node_home(trained_run, tmp_path):
    absent_home, model_path = tmp_path / "no home", tmp_path / "model.fedmdd"
    assert find_split_records(model_path, trained_run.run_id, absent_home) == []
    assert (
        find_split_records(model_path, trained_run.run_id, trained_run.node.directory)
        == trained_run.split_files[:1]
    )
    assert (
        find_split_records(trained_run.run_directories[0] / "model.fedmdd", trained_run.run_id, absent_home)
        == trained_run.split_files[:1]
    )
    for index, directory in enumerate(trained_run.run_directories):
        shutil.copytree(directory, tmp_path / "sites" / f"site-{index}")
    assert len(find_split_records(tmp_path, trained_run.run_id, absent_home)) == 3
    assert find_split_records(tmp_path, "another-run", absent_home) == []


def test_score_notes_incomplete_or_ambiguous_split_records(trained_run, eeg_cohort):
    cohort = read_cohort(eeg_cohort)
    document = score_trained_model(trained_run, cohort, []).to_json()
    assert document["subjects"] == 32 and "No record was found" in document["notes"][0]
    assert "The records here name" in " ".join(
        score_trained_model(trained_run, cohort, trained_run.split_files[:1]).to_json()["notes"]
    )
    training_subject_id = next(
        subject.id for subject in cohort.subjects if subject.id not in trained_run.test_subject_ids
    )
    subject_with_same_id = replace(
        next(subject for subject in cohort.subjects if subject.id in trained_run.test_subject_ids),
        id=training_subject_id,
    )
    notes = score_trained_model(
        trained_run, replace(cohort, subjects=(subject_with_same_id,)), alone=True
    ).to_json()["notes"]
    assert "have the id of a training subject" in " ".join(notes)


def test_score_reports_only_defined_metrics_for_single_class(trained_run, eeg_cohort):
    patients = filter_cohort(read_cohort(eeg_cohort), lambda subject: subject.label == "MDD")
    evaluation = score_trained_model(trained_run, patients, alone=True)
    saved_model_result, single_site_result = evaluation.to_json()["results"]
    assert saved_model_result["balanced_accuracy"] is saved_model_result["ci95"] is None
    assert saved_model_result["sensitivity"] > 0 and single_site_result["sensitivity"] == 1


def test_score_is_site_stratified_only_with_multiple_sites(trained_run, eeg_cohort):
    cohort = read_cohort(eeg_cohort)
    for sites in ("A", "AB"):
        subjects = tuple(
            replace(subject, site=sites[index % len(sites)]) for index, subject in enumerate(cohort.subjects)
        )
        evaluation = score_trained_model(trained_run, replace(cohort, subjects=subjects), [])
        assert ("site-stratified" in evaluation_tables.format_heading(evaluation)) == (len(sites) > 1)
        assert bool(evaluation_tables.build_pooled_rows(evaluation)[1:]) == (len(sites) > 1)


def test_score_excludes_subjects_whose_labels_were_used_for_adaptation(trained_run, eeg_cohort, tmp_path):
    cohort, data_directory = read_cohort(eeg_cohort), tmp_path / "data"
    unlabelled_subjects = [replace(subject, label=None, scores={}) for subject in cohort.subjects[1::2]]
    write_cohort([*cohort.subjects[::2], *unlabelled_subjects], data_directory, source=cohort, copy=False)
    adapted_model = adapt(trained_run.run_directories[0], data_directory, out=tmp_path / "first")
    evaluation = score(adapted_model, eeg_cohort, alone=False)
    assert set(evaluation.subject_ids) == {subject.id for subject in unlabelled_subjects}
    notes = " ".join(evaluation.notes)
    assert "Left out 16 subjects whose labels" in notes and "before that" not in notes
    write_cohort(unlabelled_subjects, tmp_path / "blank", source=cohort, copy=False)
    readapted_model = adapt(adapted_model, tmp_path / "blank", out=tmp_path / "again", prevalence=0.5)
    assert score(readapted_model, eeg_cohort, alone=False).subjects == 32


def test_score_rejects_cohort_without_unseen_subjects_and_corrupt_split_file(
    trained_run, eeg_cohort, tmp_path
):
    cohort = read_cohort(eeg_cohort)
    with pytest.raises(FedmddError, match="was trained on all"):
        score_trained_model(
            trained_run, filter_cohort(cohort, lambda subject: subject.id not in trained_run.test_subject_ids)
        )
    (tmp_path / "roles.json").write_text("{")
    with pytest.raises(FedmddError, match="is damaged"):
        score_trained_model(trained_run, cohort, [tmp_path / "roles.json"])


def test_score_command_matches_local_report_of_delivered_model(trained_run, tmp_path):
    run_directory, data_directory = trained_run.run_directories[0], trained_run.node.settings.data
    result = run_fedmdd(
        "score",
        run_directory / "model.fedmdd",
        data_directory,
        "--json",
        "--folds",
        2,
        "--workers",
        1,
        "--out",
        tmp_path,
    )
    saved_model_result, single_site_result = json.loads(result.stdout)["results"]
    local_predictions = json.loads((run_directory / "local-report.json").read_text())["subjects"]
    assert saved_model_result["subjects"] == single_site_result["subjects"] == len(local_predictions)
    expected_auc = roc_auc_score(
        [prediction["label"] == "MDD" for prediction in local_predictions],
        [prediction["probabilities"]["MDD"] for prediction in local_predictions],
    )
    assert saved_model_result["auc"] == pytest.approx(expected_auc)
    assert "Synthetic data" in (tmp_path / "report.html").read_text()
