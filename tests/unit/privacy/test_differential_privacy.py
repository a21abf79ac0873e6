import json
import math
import os
from dataclasses import replace
from unittest import mock

import dp_accounting
import numpy as np
import pytest
from dp_accounting.pld import PLDAccountant

from fedmdd_client.app import get_site
from fedmdd_client.governance.ledger import Ledger
from fedmdd_client.governance.policy import Policy, write_policy
from fedmdd_common.config.job import JobSettings
from fedmdd_common.config.load import parse_study
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.datasets.prepare import prepare_cohort
from fedmdd_common.inference.prediction import build_subject_inputs, compute_model_logits
from fedmdd_common.jobs.stages.vector import VectorField, VectorLayout
from fedmdd_common.privacy.calibration import Calibration, calibrate_count
from fedmdd_common.privacy.mechanism import GaussianMechanism, compute_epsilon
from fedmdd_common.privacy.one_release import build_class_codes
from support.consortium import STUDY, Consortium
from support.coordinator import ScriptedCoordinator
from support.federations import (
    FAST_STUDY,
    SHORT_TIMEOUTS,
    create_disconnect_reply,
    create_federation,
    load_run_model,
    parse_sum_request,
)

PRIVATE_STUDY = FAST_STUDY.copy_with_changes(privacy={"epsilon": 3.0})
GRADIENT_SETTINGS = {"model": {"encoder": "linear"}, "privacy": {"method": "gradient"}}


def compute_spent_epsilon(node):
    """Return the ε of all runs at `node`, if the other sites added their noise."""
    ledger = Ledger(node.directory)
    return compute_epsilon(
        sum(ledger.get_shared_cost(path.name) for path in node.directory.glob("runs/*")), 1e-5
    )


def test_mechanism_clips_each_contribution_to_its_sensitivity():
    layout = VectorLayout({"values": VectorField((2,))})
    contributions = [{"values": np.array(values)} for values in ([3e30, 4e30], [0.3, 0.4], [np.nan, 1])]
    sums = layout.sum_contributions(contributions, GaussianMechanism({"values": Calibration(2, 1)}))
    np.testing.assert_allclose(sums["values"], [1.5, 2.0])


def test_noise_of_honest_clients_sums_to_full_gaussian_noise():
    site_noises = [
        GaussianMechanism({"values": Calibration(2, 1.5**-2)}).add_noise(
            {"values": np.zeros(200_000)}, share_count=3, secret=os.urandom(32)
        )["values"]
        for _ in range(3)
    ]
    assert sum(site_noises).std() == pytest.approx(3, rel=0.01)  # six standard errors
    assert np.mean(np.abs(sum(site_noises)) > 6) == pytest.approx(math.erfc(math.sqrt(2)), abs=0.003)


def test_private_runs_with_same_seed_have_different_noise(tmp_path, eeg_cohort):
    local_federation = create_federation(tmp_path, eeg_cohort, PRIVATE_STUDY)
    assert not np.allclose(
        load_run_model(local_federation.run()).weights, load_run_model(local_federation.run()).weights
    )


@pytest.mark.parametrize(
    ("values", "one_release"),
    [
        ({}, True),
        ({"model": {"encoder": "linear"}}, True),
        ({"model": {"encoder": "bilstm"}}, False),
        ({"preset": "frontal"}, False),
        ({"eeg": {"features": "mfcc"}}, False),
    ],
)
def test_private_study_uses_one_release_unless_it_specifies_a_network(values, one_release):
    study = parse_study(values | {"privacy": {"epsilon": 3}}, "study")
    assert study.uses_one_release == one_release
    assert Study.model_validate_json(study.model_dump_json()) == study
    assert not study.copy_with_changes(model={"encoder": "cnn"}).uses_one_release


@pytest.mark.parametrize("classes", [2, 3, 5])
def test_build_class_codes_returns_unit_vectors_that_sum_to_zero(classes):
    codes = build_class_codes(classes)
    np.testing.assert_allclose(codes @ codes.T, (classes * np.eye(classes) - 1) / (classes - 1), atol=1e-12)


@pytest.mark.parametrize(
    ("job", "study"),
    [
        ("train", FAST_STUDY),
        ("train", PRIVATE_STUDY),
        ("train", PRIVATE_STUDY.copy_with_changes(**GRADIENT_SETTINGS)),
        ("survey", PRIVATE_STUDY),
        (JobSettings(name="evaluate", folds=2), PRIVATE_STUDY),
    ],
)
def test_run_epsilon_matches_dp_accounting_composition(tmp_path, small_cohort, job, study):
    local_federation = create_federation(tmp_path, small_cohort, study)
    with mock.patch.object(
        GaussianMechanism, "add_noise", autospec=True, side_effect=GaussianMechanism.add_noise
    ) as spy:
        run = local_federation.run(job=job)
    assert run.get_status().state == "finished", run.get_status().detail
    multipliers = [
        mechanism.get_noise_std(name) / calibration.sensitivity
        for mechanism in (call.args[0] for call in spy.call_args_list)
        for name, calibration in mechanism.calibrations.items()
    ]
    # Each of the four sites applies every mechanism once.
    event = dp_accounting.GaussianDpEvent((sum(multiplier**-2 for multiplier in multipliers) / 4) ** -0.5)
    expected_epsilon = (
        PLDAccountant(value_discretization_interval=1e-4 if study.has_epsilon else 0.1)
        .compose(event)
        .get_epsilon(1e-5)
    )
    assert run.compute_epsilon_spent() == pytest.approx(expected_epsilon, rel=0.01)
    assert compute_spent_epsilon(local_federation.nodes[0]) == pytest.approx(run.compute_epsilon_spent())
    assert 2 < run.compute_epsilon_spent() <= (study.privacy.epsilon or math.inf)
    if job == "train":
        assert load_run_model(run).card.privacy.epsilon == run.compute_epsilon_spent()
        assert {entry["loss"] is None for entry in json.loads(run.load_artifact("summary"))["rounds"]} == {
            study.has_epsilon
        }


def test_large_epsilon_does_not_lower_the_default_noise():
    calibrations = {"features": Calibration(1, 5), "counts": calibrate_count()}
    default_mechanism = GaussianMechanism.from_calibrations(calibrations, None)
    assert (default_mechanism.cost, default_mechanism.get_noise_std("counts")) == (5, 0)
    assert GaussianMechanism.from_calibrations(calibrations, 1e6).calibrations["features"].cost == 5
    assert GaussianMechanism.from_calibrations(calibrations, 0.6).cost == pytest.approx(0.6)


def test_one_release_separates_training_classes_at_large_epsilon(tmp_path, small_cohort):
    """Check that one-shot private training with ε = 1000 classifies its subjects above chance.

    This shows that the stored weights are the difference between the classes. It is in-sample and synthetic,
    so not a benchmark.
    """
    run = create_federation(tmp_path, small_cohort, PRIVATE_STUDY).run(
        privacy={"epsilon": 1000}, split={"test": 0}
    )
    model = load_run_model(run)
    subjects = prepare_cohort(
        read_cohort(small_cohort), model.fitted.study.copy_with_changes(signals=model.fitted.signals)
    ).subjects
    logits = compute_model_logits(
        model, [build_subject_inputs(subject, model.fitted) for subject in subjects]
    )
    assert np.mean(logits.argmax(axis=1) == [subject.label for subject in subjects]) > 0.5 + 3 * 0.5 / 32**0.5
    assert 0.3 < np.diff(logits).std() < 10


def test_site_enforces_epsilon_budget_across_restarts(tmp_path, eeg_cohort):
    local_federation = create_federation(tmp_path, eeg_cohort, PRIVATE_STUDY)
    for node in local_federation.nodes:
        write_policy(node.policy_file, Policy(epsilon_budget=3, min_federation_subjects=0, simulation=True))
    assert "must set privacy.epsilon" in replace(local_federation, study=FAST_STUDY).run().get_status().detail
    load_run_model(local_federation.run())
    spent_epsilon = compute_spent_epsilon(local_federation.nodes[0])
    get_site.cache_clear()  # as after a restart
    assert "past its privacy budget" in local_federation.run(privacy={"epsilon": 2}).get_status().detail
    assert compute_spent_epsilon(local_federation.nodes[0]) == spent_epsilon


def test_retries_of_failing_site_spend_no_extra_budget(tmp_path, eeg_cohort):
    local_federation, failures = create_federation(tmp_path, eeg_cohort, PRIVATE_STUDY), []

    def intercept_message(site, message, get_reply):
        request = parse_sum_request(message)
        if site == "site-1" and request and request.stage == "contrast" and len(failures) < 4:
            failures.append(site)
            with mock.patch.object(
                Ledger, "record_response", side_effect=OSError(28, "No space left on device")
            ):
                return get_reply()
        return get_reply()

    epsilon = load_run_model(local_federation.run(intercept_message)).card.privacy.epsilon
    assert len(failures) == 4 and 2.5 < epsilon <= 3
    assert list(map(compute_spent_epsilon, local_federation.nodes)) == pytest.approx([epsilon] * 4)


@pytest.mark.parametrize(
    ("stage", "expected_note"), [("centre", "so this one had ε = 2."), ("test", "has no test")]
)
def test_run_with_site_dropout_stays_within_epsilon(tmp_path, eeg_cohort, stage, expected_note):
    def intercept_message(site, message, get_reply):
        request = parse_sum_request(message)
        return (
            create_disconnect_reply(message)
            if site == "site-1" and request and request.stage == stage
            else get_reply()
        )

    local_federation = create_federation(tmp_path, eeg_cohort, PRIVATE_STUDY)
    card = load_run_model(local_federation.run(intercept_message, federation=SHORT_TIMEOUTS)).card
    assert expected_note in " ".join(card.notes)
    assert max(card.privacy.epsilon, *map(compute_spent_epsilon, local_federation.nodes)) <= 3


def test_join_response_signals_do_not_depend_on_subject_label(tmp_path):
    consortium = Consortium(tmp_path)
    study = STUDY.copy_with_changes(classes=["MDD", "other"], privacy={"epsilon": 3})
    advertised_signals = []
    for label in ("HC", "MDD"):
        consortium.update_subject("a", 0, label=label, has_audio=True)
        advertised_signals.append(ScriptedCoordinator(consortium, study).send_offer()["a"].holds)
    assert advertised_signals == [("eeg",)] * 2


def test_earlier_offer_does_not_increase_run_allowance(tmp_path):
    consortium = Consortium(tmp_path)
    for epsilon in (100, 2, 100):
        ScriptedCoordinator(consortium, STUDY.copy_with_changes(privacy={"epsilon": epsilon})).send_offer()
    assert compute_epsilon(
        Ledger(consortium.nodes["a"].directory).get_run("r")["allowance"], 1e-5
    ) == pytest.approx(2, rel=1e-4)
