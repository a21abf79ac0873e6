"""Withdrawal of a subject with `fedmdd node forget`. The EEG is synthetic noise."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

import fedmdd
from fedmdd_client.governance.audit import AuditLog
from fedmdd_client.governance.ledger import Ledger
from fedmdd_client.governance.split_assignment import read_participant_entries
from fedmdd_client.governance.withdrawal import find_subject_references
from fedmdd_client.node.notices import send_retraining_notices
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.datasets.prepare import prepare_cohort
from fedmdd_common.errors import FedmddError
from fedmdd_common.models.file import StoredModel
from fedmdd_server.jobs.export import build_run_files
from fedmdd_server.monitoring.dashboard.api import download_summary
from fedmdd_server.store.events import RetrainingAdvised
from fedmdd_server.store.runs import advise_retraining
from support.commands import run_fedmdd, wait_until
from support.consortium import STUDY, Consortium
from support.federations import load_run_model, parse_sum_request, run_server_subprocess
from support.jobs import queue_warm_start


@pytest.fixture
def consortium(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDMDD_CACHE", str(tmp_path / "cache"))
    consortium = Consortium(tmp_path, (18, 18, 18))
    consortium.write_table(
        "a", [replace(subject, id=f"Patient-{subject.true_id:02}x") for subject in consortium.tables["a"]]
    )
    return consortium


def get_subject_id(consortium: Consortium, run, split):
    """Return the id of a subject of site "a" who is in `split` in `run`."""
    entries = read_participant_entries(consortium.nodes["a"].get_run_directory(run.id) / "roles.json")
    return next(subject_id for subject_id, entry in entries.items() if entry["role"] == split)


def compute_feature_bytes(consortium: Consortium, subject_id, **study_changes):
    """Return the bytes of the first EEG feature window of `subject_id` at site "a"."""
    subjects = prepare_cohort(
        read_cohort(consortium.directory / "a"), STUDY.copy_with_changes(signals=["eeg"], **study_changes)
    ).subjects
    return next(
        prepared.windows["eeg"][0].tobytes() for prepared in subjects if prepared.subject.id == subject_id
    )


def find_files_containing(consortium: Consortium, *patterns):
    """Return the names of the files in the cache and in the node of site "a" that hold any of `patterns`."""
    directories = consortium.nodes["a"].directory, consortium.directory / "cache"
    files = [path for directory in directories for path in directory.rglob("*") if path.is_file()]
    return {path.name for path in files if any(pattern in path.read_bytes() for pattern in patterns)}


@pytest.mark.parametrize("split", ["training", "test"])
def test_forget_removes_subject_id_and_features_from_all_files(consortium: Consortium, split):
    base_run, home = consortium.execute_run(), consortium.nodes["a"].directory
    warm_start_run = consortium.execute_run(
        queued_run=queue_warm_start(consortium.server.store, load_run_model(base_run))
    )
    consortium.execute_run(job="survey", eeg={"bands": 6})
    subject_id = get_subject_id(consortium, base_run, split)
    patterns = (
        subject_id.encode(),
        compute_feature_bytes(consortium, subject_id),
        compute_feature_bytes(consortium, subject_id, eeg={"bands": 6}),
    )
    assert all(find_files_containing(consortium, pattern) for pattern in patterns)

    result = json.loads(
        run_fedmdd("node", "forget", subject_id.lower(), "--home", home, "--yes", "--json").stdout
    )
    assert sorted(result["models"]) == sorted([base_run.id, warm_start_run.id] if split == "training" else [])
    assert not find_files_containing(consortium, *patterns)

    # The subject's row stays in the table, under a new id.
    consortium.write_table(
        "a",
        [
            replace(subject, id="other") if subject.id == subject_id else subject
            for subject in consortium.tables["a"]
        ],
    )
    later_run = consortium.execute_run()
    assert sum(load_run_model(later_run).card.subjects.values()) == 54 - 2
    assert not find_files_containing(consortium, *patterns)
    assert [entry["event"] for entry in AuditLog(home).read_entries()].count("forget") == 1


def test_forget_removes_waiting_subject_id_from_ledger(consortium: Consortium):
    consortium.execute_run()
    consortium.write_table(
        "a", [*consortium.tables["a"], replace(consortium.create_subject("HC"), id="Waiting-Patient")]
    )
    consortium.execute_run()
    assert find_files_containing(consortium, b"Waiting-Patient")
    assert not fedmdd.forget("Waiting-Patient", home=consortium.nodes["a"].directory).models
    assert not find_files_containing(consortium, b"Waiting-Patient")
    with pytest.raises(FedmddError, match="Neither the subject table"):
        fedmdd.forget("nobody", home=consortium.nodes["a"].directory)


def test_forget_restarts_active_run_without_the_subject(consortium: Consortium):
    results = []

    def forget_subject_in_round_two(site, message, get_reply):
        if (request := parse_sum_request(message)) and request.round == 2 and not results:
            results.append(fedmdd.forget("Patient-00x", home=consortium.nodes["a"].directory))
        return get_reply()

    run = consortium.execute_run(forget_subject_in_round_two)
    assert len(run.list_restarts()) == 1 and sum(load_run_model(run).card.subjects.values()) == 54 - 2
    assert (
        not consortium.nodes["a"]
        .directory.joinpath("runs", run.id, "roles.json")
        .read_text()
        .count("Patient-00x")
    )
    assert run.id not in results[0].models


def test_restart_after_withdrawal_in_test_stage_clears_retraining_flag(consortium: Consortium):
    flagged_run_ids, node = [], consortium.nodes["a"]

    def forget_subject_in_test_stage(site, message, get_reply):
        if (
            site == "a"
            and (request := parse_sum_request(message))
            and request.stage == "test"
            and not flagged_run_ids
        ):
            subject_id = get_subject_id(consortium, SimpleNamespace(id=request.run), "training")
            flagged_run_ids.extend(fedmdd.forget(subject_id, home=node.directory).models)
            advise_retraining(consortium.server.store, flagged_run_ids, "a")
        return get_reply()

    run = consortium.execute_run(forget_subject_in_test_stage)
    assert flagged_run_ids == [run.id] and len(run.list_restarts()) == 1
    assert not run.get_status().retrain and not Ledger(node.directory).get_runs_to_retrain()


def test_forget_is_idempotent_and_handles_changed_id_and_cache_directory(
    consortium: Consortium, tmp_path, monkeypatch
):
    run, home = consortium.execute_run(), consortium.nodes["a"].directory
    subject_id = get_subject_id(consortium, run, "training")
    feature_bytes = compute_feature_bytes(consortium, subject_id)
    consortium.write_table(
        "a",
        [
            replace(subject, id="new") if subject.id == subject_id else subject
            for subject in consortium.tables["a"]
        ],
    )
    monkeypatch.setenv("FEDMDD_CACHE", str(tmp_path / "another cache"))
    with pytest.raises(FedmddError, match="now lists under 'new'"):
        fedmdd.forget(subject_id, home=home)
    assert [fedmdd.forget("new", home=home).models for _ in range(2)] == [[run.id]] * 2
    assert not find_files_containing(consortium, subject_id.encode(), feature_bytes)

    test_subject_id = get_subject_id(consortium, run, "test")
    fedmdd.forget(test_subject_id, home=home)
    scored_ids = fedmdd.score(home / "runs" / run.id, tmp_path / "a", alone=False, home=home).subject_ids
    assert scored_ids and test_subject_id not in scored_ids


def test_retraining_notice_reveals_only_run_ids_to_coordinator(consortium: Consortium, tmp_path):
    run, node, store = consortium.execute_run(), consortium.nodes["a"], consortium.server.store
    assert not fedmdd.forget(
        get_subject_id(consortium, run, "training"), home=node.directory
    ).coordinator_told
    with pytest.raises(AssertionError, match="should be retrained"):
        load_run_model(consortium.execute_run(queued_run=queue_warm_start(store, load_run_model(run))))
    with run_server_subprocess(consortium.build_federation()):
        wait_until(lambda: "Listening" in (consortium.directory / "server.log").read_text())
        send_retraining_notices(node)
    events = [event for event in store.list_events(RetrainingAdvised) if event.run == run.id]
    assert [(event.site, event.data.to_json()) for event in events] == [(None, {})]
    assert (
        "should be retrained"
        in run_fedmdd("run", "show", run.id, "--home", consortium.server.directory).stdout
    )
    assert b"should be retrained" in build_run_files(run)["card.txt"]
    assert b"should be retrained" in download_summary(run).body
    exported_model = StoredModel.from_bytes(build_run_files(run)["model.fedmdd"], "The exported model")
    assert "should be retrained" in exported_model.card.text()
    assert exported_model.weights.tobytes() == load_run_model(run).weights.tobytes()
    for model, expects_warning in ((exported_model, True), (load_run_model(run), False)):
        (model_path := tmp_path / "model.fedmdd").write_bytes(model.to_bytes())
        predictions = fedmdd.load_model(model_path).predict_folder(node.settings.data).values()
        assert {"should be retrained" in " ".join(prediction.describe()) for prediction in predictions} == {
            expects_warning
        }
    with pytest.raises(FedmddError, match="should be retrained"):
        queue_warm_start(store, load_run_model(run))


def test_run_deletes_cached_features_of_removed_recording(consortium: Consortium):
    consortium.execute_run()
    removed_bytes, remaining_bytes = (
        compute_feature_bytes(consortium, f"Patient-0{index}x") for index in (0, 1)
    )
    consortium.write_table("a", consortium.tables["a"][1:])
    consortium.execute_run()
    assert find_files_containing(consortium, remaining_bytes)
    assert not find_files_containing(consortium, removed_bytes)


def test_forget_finds_a_subject_that_the_table_marks_as_withdrawn(consortium: Consortium):
    table_path = consortium.nodes["a"].settings.data / "subjects.csv"
    header, first_row, *other_rows = table_path.read_text().splitlines()
    table_path.write_text(
        "\n".join([f"{header},withdrawn", f"{first_row},yes", *(f"{row}," for row in other_rows)])
    )
    assert find_subject_references(consortium.nodes["a"], first_row.split(",")[0]).is_listed
