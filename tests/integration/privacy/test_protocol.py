"""A site's validation of the coordinator's messages, and the binding of a run to the site's data."""

import json
import shutil
import time
import tracemalloc
from contextlib import closing
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from blake3 import blake3

from fedmdd_client.app import get_site
from fedmdd_client.governance.approval import propose_plan
from fedmdd_client.governance.ledger import Ledger
from fedmdd_client.governance.split_assignment import read_participant_entries
from fedmdd_client.handlers import compute_site_vector
from fedmdd_common.config.encoders import ENCODERS
from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.inference.prediction import count_weights
from fedmdd_common.models.architecture import Architecture
from fedmdd_common.models.factory import initialize_weights
from fedmdd_common.protocol.messages import Packet
from fedmdd_server.serve import execute_next_run
from fedmdd_server.store.plans import get_plan
from fedmdd_server.store.results import load_summary
from fedmdd_server.store.runs import queue_run
from support.commands import run_fedmdd
from support.consortium import STUDY, Consortium
from support.coordinator import ScriptedCoordinator
from support.federations import create_disconnect_reply, get_message_step, load_run_model, parse_sum_request

LONG_DEADLINE = {"deadline_seconds": 300}


@pytest.fixture
def consortium(tmp_path):
    return Consortium(tmp_path)


@pytest.fixture
def fixed_noise(monkeypatch):
    """The same noise and window samples in every run, for each site and step, so that runs can be
    compared.
    """

    def compute_seeded_vector(request, cohort, mechanism, *, share_count, secret):
        step_secret = blake3(
            f"{cohort.site} {request.stage} {request.view} {request.round}".encode()
        ).digest()
        return compute_site_vector(request, cohort, mechanism, share_count=share_count, secret=step_secret)

    monkeypatch.setattr("fedmdd_client.site.compute_site_vector", compute_seeded_vector)


def make_round_two_interceptor(action):
    """Return a message interceptor that calls `action` once, before the first request of round 2.

    The interceptor returns each site's reply unchanged.
    """
    pending_actions = [action]

    def intercept_message(site, message, get_reply):
        if (
            (request := parse_sum_request(message))
            and (request.stage, request.round) == ("train", 2)
            and pending_actions
        ):
            pending_actions.pop()()
        return get_reply()

    return intercept_message


@pytest.mark.parametrize("forgery", ["key", "replay", "alias", "missing site", "signals"])
def test_site_rejects_forged_roster(consortium: Consortium, forgery):
    earlier_responses, coordinator = (
        ScriptedCoordinator(consortium).send_offer(),
        ScriptedCoordinator(consortium),
    )
    responses = coordinator.send_offer()
    responses["b"] = {
        "key": responses["b"].model_copy(update={"key": earlier_responses["b"].key}),
        "signals": responses["b"].model_copy(update={"holds": ("eeg", "speech")}),
        "replay": earlier_responses["b"],
        "alias": earlier_responses["c"],
    }.get(forgery)
    responses = {site: response for site, response in responses.items() if response}
    expected = "they differ in b." if forgery == "missing site" else "roster.adverts['b'] is not signed"
    assert expected in coordinator.send_roster(responses, "a")["a"]
    assert "before the roster" in coordinator.request_vectors("count", "a")["a"]


def test_site_rejects_small_roster_and_unpinned_peers(consortium: Consortium):
    coordinator = ScriptedCoordinator(consortium, sites="ab")
    reason = coordinator.send_packet("offer", coordinator.run_config.to_packet())["a"]
    assert "has 2 sites; expected at least privacy.min_sites = 3" in reason
    identities = consortium.server.sites.get_key_fingerprints()
    consortium.set_policy("a", peers=(identities["b"], identities["c"]))
    assert load_summary(consortium.execute_run()).site_names == ["b", "c", "d"]
    assert load_summary(consortium.execute_run(sites="abc")).site_names == ["a", "b", "c"]
    statuses = [
        json.loads(run_fedmdd("node", "status", "--json", "--home", consortium.nodes[site].directory).stdout)
        for site in "ab"
    ]
    assert statuses[0]["roster"] == statuses[1]["roster"] and statuses[0]["identity"] == identities["a"]


def test_site_rejects_request_with_wrong_study_order_round_or_shape(consortium: Consortium):
    coordinator = ScriptedCoordinator(consortium).complete_handshake()
    other_fitted = coordinator.fitted.model_copy(update={"study": STUDY.copy_with_changes(seed=1)})
    reason = coordinator.request_vectors("count", fitted=other_fitted)["a"]
    assert (
        f"study has the hash {other_fitted.study.compute_digest()[:12]}; "
        f"expected {STUDY.compute_digest()[:12]}" in reason
    )
    assert "cannot add noise" in coordinator.request_vectors("statistics", view="eeg")["a"]
    assert isinstance(
        coordinator.request_vectors("scaling-step", view="eeg", array=np.ones((4, 24)))["a"], Packet
    )
    assert "stage 'count' (round 0) is out of order" in coordinator.request_vectors("count")["a"]
    weights = np.zeros(count_weights(coordinator.fitted), np.float32)
    assert "no such step" in coordinator.request_vectors("train", round=3, array=weights)["a"]
    assert (
        "no such step"
        in coordinator.request_vectors("fitness", round=1, view="eeg", array=np.ones((30, 24), bool))["a"]
    )
    assert (
        f"request.array for stage 'train' has shape ({len(weights) - 1},); expected ({len(weights)},)"
        in coordinator.request_vectors("train", round=1, array=weights[1:])["a"]
    )


def test_site_never_reuses_a_mask_for_a_different_vector(consortium: Consortium):
    coordinator = ScriptedCoordinator(consortium).complete_handshake()
    first_responses = coordinator.request_vectors("count", "a")
    get_site.cache_clear()  # simulates a node restart
    assert coordinator.request_vectors("count", "a") == first_responses
    with mock.patch("fedmdd_client.site.compute_site_vector", lambda *_, **__: (np.ones(9), False)):
        assert "cannot reproduce its earlier response" in coordinator.request_vectors("count", "a")["a"]


@pytest.mark.parametrize("encoder", ENCODERS)
def test_count_weights_matches_initialized_model(encoder):
    fitted = FittedStudy(
        study=STUDY.copy_with_changes(model={"encoder": encoder}), signals=("eeg",)
    ).copy_with_unit_scale()
    assert count_weights(fitted) == len(initialize_weights(Architecture.from_fitted(fitted), 0))


@pytest.mark.parametrize("encoder", ["bilstm", "cnn"])
def test_site_rejects_oversized_model_before_allocating_weights(consortium: Consortium, encoder):
    oversized_model = {"encoder": encoder, "units": 1024, "layers": 4}
    with mock.patch("keras.Variable._initialize_with_initializer", side_effect=AssertionError) as initializer:
        count_weights(
            FittedStudy(
                study=STUDY.copy_with_changes(model={"encoder": encoder}), signals=("eeg",)
            ).copy_with_unit_scale()
        )
        tracemalloc.start()
        detail, peak_bytes = (
            consortium.execute_run(model=oversized_model).get_status().detail,
            tracemalloc.get_traced_memory()[1],
        )
        tracemalloc.stop()
    assert "at most 10,000,000 weights" in detail
    assert not initializer.called and peak_bytes < 4 * 10_000_000


@pytest.mark.parametrize("step", ["offer", "roster", "sum"])
def test_site_reconnecting_before_deadline_leaves_weights_and_cost_unchanged(
    consortium: Consortium, step, fixed_noise
):
    dropped_keys = set()

    def drop_first_reply(site, message, get_reply):
        """Return the site's reply, or a disconnect error that simulates a restart of site "a".

        The error replaces that site's first reply to each distinct request of the protocol step `step`.
        """
        reply, request = get_reply(), parse_sum_request(message)
        if (
            site == "a"
            and get_message_step(message) == step
            and (key := request and (request.stage, request.view, request.round)) not in dropped_keys
        ):
            dropped_keys.add(key)
            get_site.cache_clear()
            return create_disconnect_reply(message)
        return reply

    interrupted_run = consortium.execute_run(drop_first_reply, federation=LONG_DEADLINE)
    assert dropped_keys and not interrupted_run.list_restarts()
    uninterrupted_run, ledger = (
        consortium.execute_run(federation=LONG_DEADLINE),
        Ledger(consortium.nodes["a"].directory),
    )
    np.testing.assert_array_equal(
        load_run_model(interrupted_run).weights, load_run_model(uninterrupted_run).weights
    )
    assert (
        ledger.get_privacy_cost(run_id=interrupted_run.id)
        == ledger.get_privacy_cost(run_id=uninterrupted_run.id)
        > 0
    )
    assert interrupted_run.compute_epsilon_spent() == uninterrupted_run.compute_epsilon_spent()


@pytest.mark.parametrize("restarts_node", [False, True])
def test_active_run_ignores_new_ids_and_new_subjects(consortium: Consortium, restarts_node, fixed_noise):
    expected_model, table = load_run_model(consortium.execute_run()), consortium.tables["a"]

    def reverse_ids_and_add_subjects():
        renamed = [replace(subject, id=other.id) for subject, other in zip(table, table[::-1], strict=True)]
        consortium.write_table("a", renamed + [consortium.create_subject("HC") for _ in range(3)])
        if restarts_node:
            get_site.cache_clear()

    run = consortium.execute_run(make_round_two_interceptor(reverse_ids_and_add_subjects))
    assert not run.list_restarts() and load_run_model(run).card.test == expected_model.card.test
    np.testing.assert_array_equal(load_run_model(run).weights, expected_model.weights)


@pytest.mark.parametrize("change", ["label", "recording", "withdrawal", "directory"])
def test_run_restarts_when_site_data_changes(consortium: Consortium, change):
    home = consortium.nodes["a"].directory

    def delete_node_records():
        for path in (*home.glob("ledger.*"), *home.glob("audit.*")):
            path.unlink()
        shutil.rmtree(home / "runs")
        get_site.cache_clear()
        with closing(Ledger(home)) as ledger:
            propose_plan(ledger, get_plan(consortium.server.store))
        consortium.approve_pending("a")

    action = {
        "label": lambda: consortium.update_subject("a", 0, label="MDD"),
        "recording": lambda: consortium.update_subject("a", 0, recording_index=1),
        "withdrawal": lambda: consortium.write_table("a", consortium.tables["a"][1:]),
        "directory": delete_node_records,
    }[change]
    card = load_run_model(
        consortium.execute_run(make_round_two_interceptor(action), federation=LONG_DEADLINE)
    ).card
    reason = "no record" if change == "directory" else "labels, recordings"
    assert card.notes[0].startswith("The run restarted. a: ") and reason in card.notes[0]
    assert (card.sites, sum(card.subjects.values())) == (
        4,
        46 if change == "withdrawal" else 48,
    )


def test_site_identifies_subjects_by_samples_despite_new_ids_headers_and_electrodes(consortium: Consortium):
    load_run_model(consortium.execute_run())
    for path in (consortium.directory / "a").glob("*.edf"):
        content = path.read_bytes()
        path.write_bytes(content[:8] + b"Y" + content[9:])  # in the EDF header's patient field
    consortium.write_table(
        "a", [replace(subject, id=f"new-{subject.id}") for subject in consortium.tables["a"][1:]]
    )
    consortium.execute_run(eeg={"channels": ["Fp1"]})
    assert sum(load_run_model(consortium.execute_run()).card.subjects.values()) == 46


def test_site_whose_recordings_are_all_exported_again_keeps_its_subjects_and_splits(consortium: Consortium):
    def read_splits(run):
        entries = read_participant_entries(consortium.nodes["a"].get_run_directory(run.id) / "roles.json")
        return {subject_id: entry["role"] for subject_id, entry in entries.items()}

    first_splits = read_splits(consortium.execute_run())
    consortium.write_table("a", [replace(subject, recording_index=1) for subject in consortium.tables["a"]])
    assert read_splits(consortium.execute_run(seed=1)) == first_splits and len(first_splits) == 12


def test_restarted_run_waits_for_sites_that_did_not_drop_out(consortium: Consortium):
    run, grid = (
        queue_run(consortium.server.store, STUDY.copy_with_changes(federation={"gather_seconds": 60}), by=""),
        consortium.build_federation().create_grid(),
    )
    run.restart("A test.", ["lost"])
    all_sites, reconnect_time = grid.get_available_sites(), time.monotonic() + 0.5
    grid.get_available_sites = lambda: {
        site: node_id
        for site, node_id in all_sites.items()
        if site != "d" or time.monotonic() > reconnect_time
    }
    execute_next_run(consortium.server, grid)
    assert load_run_model(run).card.sites == 4


def test_status_and_data_check_report_waiting_subjects_and_split_sizes(consortium: Consortium):
    consortium.execute_run()
    consortium.write_table("a", [*consortium.tables["a"], new_subject := consortium.create_subject("HC")])
    consortium.execute_run()
    status_output = run_fedmdd("node", "status", "--home", consortium.nodes["a"].directory).stdout
    assert f"3 or more at a time: {new_subject.id}" in status_output
    check_output = run_fedmdd("data", "check", consortium.directory / "b").stdout
    assert "8 training, 2 validation, 2 test." in check_output


def test_default_round_takes_one_exchange_and_four_bytes_per_weight(tmp_path):
    consortium, steps = Consortium(tmp_path, (30, 30, 30)), []

    def record_step(site, message, get_reply):
        if site == "a" and (request := parse_sum_request(message)) and request.stage in ("train", "validate"):
            steps.append((request.stage, request.round))
        return get_reply()

    summary = load_summary(
        consortium.execute_run(record_step, model={"encoder": "bilstm"}, federation={"rounds": 4})
    )
    assert steps == [("train", 1), ("train", 2), ("train", 3), ("train", 4), ("validate", 4)]
    assert all(round_record.validation.subjects == 12 for round_record in summary.rounds)
    assert summary.rounds[2].bytes_from_sites / 3 / summary.weights == pytest.approx(4, abs=0.15)
