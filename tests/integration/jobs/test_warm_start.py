"""Warm start from a base model after a site joins. The data is synthetic."""

import numpy as np
import pytest

import fedmdd
from fedmdd.simulation.workers import Workers
from fedmdd_client.governance import admission
from fedmdd_common.errors import FedmddError
from fedmdd_server.jobs.export import export_run
from support.covariates import TABLE_COLUMNS, TABLE_STUDY, generate_site_rows
from support.federations import (
    LocalFederation,
    create_federation_from_rows,
    load_run_model,
    parse_sum_request,
    read_exported_json,
    read_subject_ids,
    run_server_subprocess,
)
from support.jobs import queue_score_job, queue_warm_start

SITES = ("east", "north", "south", "west", "annex")


@pytest.fixture
def federation_with_base_run(tmp_path):
    """A federation of five sites, and a run of the first four with a small test set."""
    local_federation = create_federation_from_rows(
        tmp_path, generate_site_rows(sites=SITES), TABLE_STUDY, table_columns=TABLE_COLUMNS
    )
    four_sites = LocalFederation(local_federation.server, local_federation.nodes[:4], TABLE_STUDY)
    return local_federation, four_sites.run(split={"test": 0.05})


def run_warm_start(local_federation, run, interceptor=None, **study_changes):
    """Execute a warm start from the model of `run`, and return the new run."""
    queued_run = queue_warm_start(local_federation.server.store, load_run_model(run), **study_changes)
    return local_federation.execute_queued_run(queued_run, interceptor or local_federation.approve_and_retry)


def test_warm_start_uses_base_weights_and_never_tests_on_ancestor_training_subjects(federation_with_base_run):
    (local_federation, base_run), first_round_requests = federation_with_base_run, []

    def intercept_message(site, message, get_reply):
        if (request := parse_sum_request(message)) and (request.stage, request.round) == ("train", 1):
            first_round_requests.append(request)
        return local_federation.approve_and_retry(
            site, message, get_reply
        )  # the model is foreign to the annex

    second_run = run_warm_start(local_federation, base_run, intercept_message, split={"test": 0.5})
    base_model, new_model = load_run_model(base_run), load_run_model(second_run)
    assert len(first_round_requests) == 5 and all(
        np.array_equal(request.array, base_model.weights) for request in first_round_requests
    )
    np.testing.assert_array_equal(
        new_model.fitted.arrays["table.mean"], base_model.fitted.arrays["table.mean"]
    )
    fitted_ids = read_subject_ids(local_federation, base_run, "training", "validation")
    test_ids = read_subject_ids(local_federation, second_run, "test")
    assert not fitted_ids & test_ids
    assert {subject_id.partition("-")[0] for subject_id in test_ids} == set(SITES)

    # A site that missed the intermediate run still excludes the base run's training subjects from its test.
    without_east = LocalFederation(local_federation.server, local_federation.nodes[1:], TABLE_STUDY)
    third_run = run_warm_start(local_federation, run_warm_start(without_east, base_run), split={"test": 0.5})
    assert not fitted_ids & read_subject_ids(local_federation, third_run, "test")
    assert [ancestor.sites for ancestor in load_run_model(third_run).card.lineage] == [4, 4]
    assert f"Continues: run {base_run.id}" in load_run_model(third_run).card.text()
    scoring_run = local_federation.execute_queued_run(
        queue_score_job(local_federation.server.store, load_run_model(third_run), TABLE_STUDY)
    )
    assert (
        read_exported_json(scoring_run, "evaluation.json")["subjects"]
        == load_run_model(third_run).card.subjects["test"]
    )


def test_warm_start_without_lineage_records_would_test_on_training_subjects(
    federation_with_base_run, monkeypatch
):
    local_federation, base_run = federation_with_base_run
    monkeypatch.setattr(admission, "read_run_fingerprints", lambda *_: set())
    assert read_subject_ids(local_federation, base_run, "training") & read_subject_ids(
        local_federation, run_warm_start(local_federation, base_run, split={"test": 0.5}), "test"
    )


def test_warm_start_rejects_changed_features_and_models_of_other_servers(federation_with_base_run, tmp_path):
    local_federation, base_run = federation_with_base_run
    other_federation = create_federation_from_rows(tmp_path / "other", {}, TABLE_STUDY)
    with pytest.raises(FedmddError, match=r"keeps its (eeg|table)\.\w+, and"):
        run_warm_start(local_federation, base_run, table={"columns": ["age"]})
    with pytest.raises(FedmddError, match=r"not this server's.*split\.test = 0"):
        run_warm_start(other_federation, base_run)


def test_train_api_warm_starts_on_a_running_server(federation_with_base_run, tmp_path):
    local_federation, base_run = federation_with_base_run
    export_run(base_run, tmp_path / "first")
    run_warm_start(local_federation, base_run)  # in which the annex approves the model
    with run_server_subprocess(local_federation), Workers(5) as workers:
        workers.start([node.directory for node in local_federation.nodes])
        study = {"federation": {"quorum": 5}}
        summary = fedmdd.train(
            home=local_federation.server.directory,
            start_from=tmp_path / "first",
            study=study,
            rounds=2,
            out=tmp_path / "next",
        )
    assert (summary.sites, summary.lineage[0].run) == (5, base_run.id)
