"""The ten attacks that succeeded against version 0.4.2, under default policies. The data is synthetic.

`tests/system/learning/test_disclosure.py` measures attacks 3 and 5 on real recordings.
"""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import fedmdd
from fedmdd_client.governance.audit import AuditLog
from fedmdd_client.governance.ledger import Ledger
from fedmdd_common.config.job import JobSettings
from fedmdd_common.jobs.stages import get_stage
from fedmdd_common.privacy.mechanism import GaussianMechanism, compute_epsilon
from fedmdd_common.protocol.messages import Packet
from fedmdd_common.questionnaires import QUESTIONNAIRES
from fedmdd_server.store.events import RunWaiting
from support import covariates
from support.consortium import STUDY, Consortium
from support.coordinator import ScriptedCoordinator
from support.disclosure import measure_differencing
from support.federations import create_federation_from_rows, load_run_model, read_exported_json
from support.jobs import queue_score_job, queue_warm_start

PRIVATE_STUDY = STUDY.copy_with_changes(privacy={"epsilon": 3, "method": "gradient"})


@pytest.fixture
def consortium(tmp_path):
    return Consortium(tmp_path)


def assert_run_waits_without_any_release(consortium: Consortium, run):
    """Execute the queued `run` until it waits for approval, stop it, and assert that no site released
    anything.
    """

    def stop_waiting_run(site, message, get_reply):
        if run.list_events(RunWaiting) and not run.has_ended():
            run.stop(by="test")
        return get_reply()

    consortium.execute_run(stop_waiting_run, queued_run=run)
    assert "yet to approve the foreign model" in run.list_events(RunWaiting)[0].detail
    for node in consortium.nodes.values():
        events = {
            entry["event"] for entry in AuditLog(node.directory).read_entries() if entry.get("run") == run.id
        }
        assert events == {"request", "refusal"}


@pytest.mark.parametrize("edit", ["weights", "classes"])
def test_attack_1_warm_start_from_an_edited_model_waits_for_approval(consortium: Consortium, edit):
    model = load_run_model(consortium.execute_run())
    edited_study = model.fitted.study.copy_with_changes(classes=["HC", "MDD", *"abcdefghijklmnopqr"])
    edited_model = {
        "weights": replace(model, weights=1.001 * model.weights),
        "classes": replace(model, fitted=model.fitted.model_copy(update={"study": edited_study})),
    }[edit]
    run = queue_warm_start(consortium.server.store, edited_model, classes=edited_model.fitted.study.classes)
    assert_run_waits_without_any_release(consortium, run)


def test_attack_2_scoring_an_edited_severity_model_waits_for_approval(consortium: Consortium):
    model = load_run_model(
        consortium.execute_run(target="phq9", task="score", classes=list(QUESTIONNAIRES["phq9"].bands))
    )
    edited_model = replace(
        model, fitted=model.fitted.copy_with_arrays({"eeg.scale": model.fitted.arrays["eeg.scale"] / 1e3})
    )
    assert_run_waits_without_any_release(
        consortium, queue_score_job(consortium.server.store, edited_model, STUDY)
    )


def test_attack_2_approval_of_one_model_does_not_cover_other_weights(consortium: Consortium):
    model = load_run_model(consortium.execute_run(split={"test": 0.5}))
    job = JobSettings(name="score", model_run=model.card.run, model_digest=model.compute_digest())
    coordinator = ScriptedCoordinator(consortium, model.fitted.study.copy_with_changes(signals=["eeg"]))
    coordinator.run_config = coordinator.run_config.model_copy(update={"job": job})
    coordinator.complete_handshake().fitted = model.fitted.model_copy(
        update={"study": coordinator.run_config.study}
    )
    fields = {"temperature": model.temperature}
    assert (
        "not that of job.model_digest"
        in coordinator.request_vectors("test", array=2 * model.weights, **fields)["a"]
    )
    assert isinstance(coordinator.request_vectors("test", array=model.weights, **fields)["a"], Packet)


def test_attack_3_two_models_that_differ_by_one_subject_do_not_reveal_three_columns(tmp_path):
    rows_by_site = covariates.generate_site_rows(14, sites=("a", "b", "c", "d"))
    study = covariates.TABLE_STUDY.copy_with_changes(
        table={"columns": ["lab.0", "lab.1", "lab.5"]}, federation={"rounds": 1}
    )
    federation = create_federation_from_rows(
        tmp_path, rows_by_site, study, table_columns=covariates.TABLE_COLUMNS
    )
    exact_correlation, _ = measure_differencing(
        federation, study.copy_with_changes(privacy={"noise": False}), 4, 3
    )
    correlation, standard_error = measure_differencing(federation, study, 16, 3)
    assert exact_correlation > 0.9 and correlation < 0.2 + 2 * standard_error


def test_attack_4_surveys_around_a_withdrawal_reveal_neither_class_nor_age(tmp_path):
    rows_by_site = covariates.generate_site_rows(14, sites=("a", "b", "c", "d"))
    federation = create_federation_from_rows(
        tmp_path, rows_by_site, covariates.TABLE_STUDY, table_columns=covariates.TABLE_COLUMNS
    )

    def survey_repeatedly():
        """Return each class's count (2,), and its sums of age (n_surveys, 2) in each of ten surveys."""
        tables = [
            read_exported_json(federation.run(job="survey"), "survey.json")["cohort"]["table_one"][:2]
            for _ in range(10)
        ]
        age_sums = [
            [column["subjects"] * column["details"]["age"]["mean"] for column in table] for table in tables
        ]
        return np.array([column["subjects"] for column in tables[0]]), np.array(age_sums)

    counts_before, sums_before = survey_repeatedly()
    fedmdd.forget(rows_by_site["a"][0]["subject"], home=federation.nodes[0].directory)
    counts_after, sums_after = survey_repeatedly()
    assert (counts_before - counts_after).tolist() == [1, 1]
    # The noise of one difference is nominally 55 years, which is several times the spread of the subjects'
    # ages.
    assert (sums_before - sums_after).std(axis=0, ddof=1).mean() > 25


def test_attack_5_model_file_has_no_principal_components(consortium: Consortium):
    arrays = load_run_model(consortium.execute_run()).fitted.arrays
    assert {name for name, array in arrays.items() if array.ndim > 1} <= {"eeg.class_logits"}
    assert "eeg_summary.limit" in arrays


def test_attack_6_folds_that_lie_at_too_few_sites_are_refused(consortium: Consortium):
    run = consortium.execute_run(job=JobSettings(name="evaluate", folds=30, baselines=False))
    assert run.get_status().state == "failed" and "Use fewer folds" in run.get_status().detail
    coordinator = ScriptedCoordinator(consortium)
    coordinator.run_config = coordinator.run_config.model_copy(
        update={"job": JobSettings(name="evaluate", folds=30)}
    )
    assert "a subject in every fold" in coordinator.send_roster(coordinator.send_offer(), "a")["a"]


def test_attack_6_no_total_stays_in_the_files_of_the_store(consortium: Consortium):
    run = consortium.execute_run(job=JobSettings(name="evaluate", folds=2, baselines=False))
    assert run.get_status().state == "finished"
    assert not any(
        b'"total":{"dtype"' in path.read_bytes() for path in consortium.server.directory.glob("store.db*")
    )


@pytest.mark.parametrize(
    ("arrays", "expected_reason"),
    [
        ({"eeg.unit": np.ones((4000, 1, 1, 1))}, "has shape (4000, 1, 1, 1)"),
        ({"eeg.unknown": np.ones(24)}, "expected only arrays of the study's model"),
        ({"eeg.mean": np.ones(24, np.int8)}, "has dtype int8"),
        ({"eeg.mean": np.full(24, np.nan)}, "expected finite values"),
        ({"eeg.scale": np.zeros(24)}, "above 0"),
        ({"eeg.selected": np.array([0, 99])}, "ascending from 0 to 23"),
    ],
)
def test_attack_7_malformed_array_is_refused_before_any_subject_is_read(
    consortium: Consortium, arrays, expected_reason
):
    coordinator = ScriptedCoordinator(consortium, PRIVATE_STUDY).complete_handshake()
    with mock.patch("fedmdd_client.site.compute_site_vector") as compute_vector:
        replies = coordinator.request_vectors(
            "scaling-step",
            view="eeg",
            array=np.ones((4, 24)),
            fitted=coordinator.fitted.copy_with_arrays(arrays),
        )
    assert all(expected_reason in reply for reply in replies.values()) and not compute_vector.called


def test_attack_7_failure_is_charged_and_invisible_under_a_budget(consortium: Consortium):
    coordinator = ScriptedCoordinator(consortium, PRIVATE_STUDY).complete_handshake()
    fields = {"view": "eeg", "array": np.ones((4, 24))}
    with mock.patch("fedmdd_client.handlers.preprocessing.Estimates", side_effect=MemoryError):
        uploads = coordinator.request_vectors("scaling-step", **fields)
    assert not coordinator.decode_aggregate(list(uploads.values()), "scaling-step", **fields)[1]
    assert Ledger(consortium.nodes["a"].directory).get_privacy_cost() > 0


def test_attack_8_tiny_scale_changes_a_sum_by_no_more_than_its_sensitivity(consortium: Consortium):
    totals, estimates = [], np.array([[1], [0], [1e-9], [1]]) * np.ones(24)
    fields = {"view": "eeg", "round": 3, "array": estimates}
    for run_id in ("with", "without"):
        coordinator = ScriptedCoordinator(
            consortium, PRIVATE_STUDY.copy_with_changes(split={"test": 0}), run_id
        ).complete_handshake()
        assert "does not have the stage components" in coordinator.request_vectors("components")["a"]
        with mock.patch.object(GaussianMechanism, "add_noise", lambda _, sums, **__: sums):
            uploads = coordinator.request_vectors("scaling-step", **fields)
        totals.append(
            coordinator.decode_aggregate(list(uploads.values()), "scaling-step", **fields)[0]["values"]
        )
        consortium.write_table("a", consortium.tables["a"][1:])
    request = coordinator.build_request("scaling-step", **fields)
    mechanism = get_stage(request).get_mechanism(request, coordinator.run_config)
    assert np.linalg.norm(totals[0] - totals[1]) == pytest.approx(
        mechanism.calibrations["values"].sensitivity, rel=1e-4
    )
    assert Ledger(consortium.nodes["a"].directory).get_shared_cost("without") == pytest.approx(mechanism.cost)


@pytest.mark.parametrize(
    ("policy", "expected_share_count"),
    [({"min_sites": 10}, 9), ({"epsilon_budget": 3}, 1), ({"colluders": 9}, 1)],
)
def test_attack_9_ledger_counts_only_the_sites_own_noise_unless_peers_are_pinned(
    tmp_path, policy, expected_share_count
):
    consortium = Consortium(tmp_path, (6,) * 10)
    consortium.set_policy("a", **policy)
    consortium.set_policy("b", peers=tuple(consortium.server.sites.get_key_fingerprints().values()))
    study = STUDY.copy_with_changes(privacy={"epsilon": 3, "min_sites": 10})
    coordinator = ScriptedCoordinator(consortium, study).complete_handshake()
    with (
        mock.patch("fedmdd_common.privacy.mechanism._sample_standard_normal", lambda size, *_: np.ones(size)),
        mock.patch("fedmdd_client.governance.session.Session.mask_vector"),
    ):
        uploads = coordinator.request_vectors("count", "ab")
    # Forged peers know their masks and add no noise, so the attacker sees the site's own vector.
    own_noise_std = coordinator.decode_aggregate([uploads["a"]], "count")[0]["by_role"][
        1, 0
    ]  # a cell that is 0
    true_cost = 2 / own_noise_std**2  # of two fields, each with a sensitivity of 1
    costs = {site: Ledger(consortium.nodes[site].directory).get_privacy_cost() for site in "ab"}
    assert compute_epsilon(costs["a"], 1e-5) == pytest.approx(compute_epsilon(true_cost, 1e-5), rel=1e-4)
    assert costs["a"] / costs["b"] == pytest.approx(expected_share_count)


def test_attack_10_unknown_job_and_undeclared_stage_are_refused(consortium: Consortium):
    coordinator = ScriptedCoordinator(consortium, job="audit")
    replies = coordinator.send_packet("offer", coordinator.run_config.to_packet())
    assert len(replies) == 4 and all("does not have the job 'audit'" in reply for reply in replies.values())
    coordinator = ScriptedCoordinator(consortium, job="survey").complete_handshake()
    assert "expected a stage that the job 'survey' has" in coordinator.request_vectors("count")["a"]
