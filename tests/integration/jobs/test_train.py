"""Complete training runs of the ServerApp and ClientApp in one process."""

import json
import zlib
from collections import defaultdict
from dataclasses import replace
from unittest.mock import create_autospec
from uuid import uuid4

import numpy as np
import pytest
from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid

from fedmdd_client.app import app as client_app
from fedmdd_client.cohort.site_cohort import SiteCohort
from fedmdd_client.governance.ledger import Ledger
from fedmdd_client.governance.policy import Policy
from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.config.job import JobSettings
from fedmdd_common.errors import FedmddError
from fedmdd_common.jobs.stages import get_stage
from fedmdd_common.models.architecture import Architecture
from fedmdd_common.models.factory import get_layout, get_trainer
from fedmdd_common.models.file import StoredModel, read_model
from fedmdd_common.models.layout import WeightLayout
from fedmdd_common.models.training_data import TrainingSet
from fedmdd_common.protocol import flower
from fedmdd_common.protocol.fixed_point import serialise_words
from fedmdd_common.protocol.messages import Packet
from fedmdd_server.jobs.train import rounds
from fedmdd_server.monitoring.monitor import Monitor
from fedmdd_server.serve import execute_next_run
from fedmdd_server.store.events import RoundDone
from fedmdd_server.store.runs import find_run, queue_run
from support.federations import (
    FAST_FRONTAL_STUDY,
    FAST_STUDY,
    NO_NOISE,
    SHORT_TIMEOUTS,
    create_disconnect_reply,
    create_federation,
    get_message_step,
    load_run_model,
    parse_sum_request,
)

EXACT_STUDY = FAST_STUDY.copy_without_noise()
UNMASKED_STUDY = EXACT_STUDY.copy_with_changes(privacy={"secure_aggregation": False})


def drop_signal(prepared, signal):
    """Return the `prepared` subject without its recordings of `signal`."""
    recordings = {name: paths for name, paths in prepared.subject.recordings.items() if name != signal}
    return replace(prepared, subject=replace(prepared.subject, recordings=recordings))


def create_uneven_partitioner(speech_site_count):
    """Return a function that partitions subjects with both EEG and speech into four unequal sites.

    Only the first `speech_site_count` sites keep their speech recordings.
    """

    def partition_subjects(subjects):
        bimodal_subjects = [subject for subject in subjects if len(subject.windows) == 2]
        bimodal_subjects = [
            bimodal_subjects[index] for index in np.random.default_rng(0).permutation(len(bimodal_subjects))
        ]
        shards = [bimodal_subjects[:3], bimodal_subjects[3:7], bimodal_subjects[7:13], bimodal_subjects[13:]]
        return shards[:speech_site_count] + [
            [drop_signal(subject, "speech") for subject in shard] for shard in shards[speech_site_count:]
        ]

    return partition_subjects


def test_round_equals_the_reference_weighted_mean(tmp_path, small_cohort):
    local_federation, requests = (
        create_federation(tmp_path, small_cohort, FAST_FRONTAL_STUDY, partition=create_uneven_partitioner(3)),
        {},
    )

    def intercept_message(site, message, get_reply):
        if request := parse_sum_request(message):
            requests[request.stage] = request
        return get_reply()

    run = local_federation.run(intercept_message, federation={"rounds": 1}, privacy=NO_NOISE)
    fitted, initial_weights = requests["train"].fitted, requests["train"].array
    architecture, site_weights, subject_counts, eeg_windows = Architecture.from_fitted(fitted), [], [], []
    for node in local_federation.nodes:
        site_cohort = SiteCohort(node, Ledger(node.directory), run.id, fitted.study, Policy(), JobSettings())
        inputs, labels = site_cohort.get_labelled_inputs("training", fitted)
        rng = np.random.default_rng([0, 1, 0, zlib.crc32(node.settings.name.encode())])
        site_weights.append(
            get_trainer(architecture, fitted.study.training).train(
                initial_weights,
                TrainingSet(inputs, labels, fitted.compute_class_weights()[labels]),
                weight_decay=fitted.compute_weight_decays(),
                proximal_mu=0,
                rng=rng,
            )[0]
        )
        subject_counts.append(len(labels))
        eeg_windows += [subject.windows["eeg"] for subject in site_cohort.get_subjects("training", ["eeg"])]
    assert len(set(subject_counts)) > 2
    weights, speech_weight_count = load_run_model(run).weights, get_layout(architecture).sizes[0, 2]
    np.testing.assert_allclose(
        weights[:-speech_weight_count],
        np.average(site_weights, 0, subject_counts)[:-speech_weight_count],
        atol=1e-6,
    )
    np.testing.assert_allclose(
        weights[-speech_weight_count:],
        np.average(site_weights[:3], 0, subject_counts[:3])[-speech_weight_count:],
        atol=1e-6,
    )
    assert np.abs(weights - initial_weights).max() > 1e-3
    # The feature statistics are those of the training subjects alone, each counting once.
    np.testing.assert_allclose(
        fitted.arrays["eeg.mean"],
        np.mean([windows.mean(axis=(0, 1)) for windows in eeg_windows], 0),
        atol=1e-4,
    )


def test_run_omits_the_encoder_of_a_signal_with_too_few_sites(tmp_path, small_cohort):
    model = load_run_model(
        create_federation(tmp_path, small_cohort, partition=create_uneven_partitioner(2)).run()
    )
    assert model.fitted.signals == ("eeg",)
    assert "speech encoder is left out" in model.card.notes[0]


def test_run_after_a_dropout_equals_a_run_without_that_site(tmp_path, small_cohort):
    local_federation = create_federation(
        tmp_path,
        small_cohort,
        FAST_FRONTAL_STUDY.copy_with_changes(federation=SHORT_TIMEOUTS),
        partition=create_uneven_partitioner(3),
    )

    def intercept_message(site, message, get_reply):
        request = parse_sum_request(message)
        return (
            create_disconnect_reply(message)
            if site == "site-1" and request and (request.stage, request.round) == ("train", 2)
            else get_reply()
        )

    run, expected_model = (
        local_federation.run(intercept_message),
        load_run_model(replace(local_federation, nodes=local_federation.nodes[1:]).run()),
    )
    np.testing.assert_array_equal(load_run_model(run).weights, expected_model.weights)
    assert (load_run_model(run).card.subjects, expected_model.card.signals) == (
        expected_model.card.subjects,
        ("eeg",),
    )
    assert [event.round for event in Monitor(run.store).get_history(run.id).rounds] == [1, 2]


def test_seed_reproduces_weights_with_and_without_masking(tmp_path, eeg_cohort):
    first_weights, second_weights, exact_weights, unmasked_weights, other_seed_weights = (
        load_run_model(create_federation(tmp_path / str(index), eeg_cohort, study).run()).weights
        for index, study in enumerate(
            [FAST_STUDY, FAST_STUDY, EXACT_STUDY, UNMASKED_STUDY, FAST_STUDY.copy_with_changes(seed=1)]
        )
    )
    np.testing.assert_array_equal(first_weights, second_weights)
    # Without masks each site adds all the noise, so only exact sums are equal.
    np.testing.assert_array_equal(exact_weights, unmasked_weights)
    assert np.abs(first_weights - other_seed_weights).max() > 0.01


def test_each_site_stores_the_model_and_a_local_report(tmp_path, eeg_cohort):
    local_federation = create_federation(tmp_path, eeg_cohort, EXACT_STUDY)
    run = local_federation.run()
    reports = [
        json.loads((node.get_run_directory(run.id) / "local-report.json").read_text())
        for node in local_federation.nodes
    ]
    for node in local_federation.nodes:
        np.testing.assert_array_equal(
            read_model(node.get_run_directory(run.id)).weights, load_run_model(run).weights
        )
    total_confusion = np.sum([report["test"]["confusion"] for report in reports], axis=0)
    assert total_confusion.tolist() == load_run_model(run).card.test.confusion


def corrupt_upload(request, body, fault):
    """Return a corrupted version of `body`, a site's serialised vector in reply to `request`.

    `fault` is "negative" (values negated), "short" (truncated to 8 bytes) or "random" (random bytes of the
    same length).
    """
    encoding = get_stage(request).get_vector_layout(request).create_encoding(4)
    if fault == "negative":
        return serialise_words(
            encoding.encode(-encoding.decode(encoding.parse_words(body), vector_count=1)[0])
        )
    return body[:8] if fault == "short" else np.random.default_rng(0).bytes(len(body))


@pytest.mark.parametrize("fault", ["short", "random", "negative", "head"])
def test_malformed_contribution_does_not_affect_the_model(tmp_path, eeg_cohort, fault):
    def create_training_interceptor(build_reply):
        def intercept_message(site, message, get_reply):
            request = parse_sum_request(message)
            return (
                build_reply(message, get_reply)
                if site == "site-2" and request and request.stage == "train"
                else get_reply()
            )

        return intercept_message

    def build_corrupt_reply(message, get_reply):
        packet = Packet.from_record(get_reply().content)
        packet = (
            Packet("[]", packet.body)
            if fault == "head"
            else Packet(packet.head, corrupt_upload(parse_sum_request(message), packet.body, fault))
        )
        return Message(packet.record, reply_to=message)

    local_federation = create_federation(
        tmp_path, eeg_cohort, UNMASKED_STUDY.copy_with_changes(federation=SHORT_TIMEOUTS)
    )
    run = local_federation.run(create_training_interceptor(build_corrupt_reply))
    dropout_run = local_federation.run(
        create_training_interceptor(lambda message, _: create_disconnect_reply(message))
    )
    np.testing.assert_array_equal(load_run_model(run).weights, load_run_model(dropout_run).weights)
    assert "site-2: its answer was discarded" in run.list_restarts()[0].reason


def test_corrupt_masked_upload_is_detected_in_the_total(tmp_path, eeg_cohort):
    local_federation, corrupted_bodies = create_federation(tmp_path, eeg_cohort), []

    def create_corrupting_interceptor(max_corruption_count):
        def intercept_message(site, message, get_reply):
            reply = get_reply()
            body = Packet.from_record(reply.content).body
            if (
                site == "site-1"
                and (request := parse_sum_request(message))
                and request.stage == "train"
                and len(corrupted_bodies) < max_corruption_count
            ):
                corrupted_bodies.append(body)
                return Message(Packet(body=body[::-1]).record, reply_to=message)
            return reply

        return intercept_message

    np.testing.assert_array_equal(
        load_run_model(local_federation.run(create_corrupting_interceptor(1))).weights,
        load_run_model(local_federation.run()).weights,
    )
    assert "discarded 3 times" in local_federation.run(create_corrupting_interceptor(99)).get_status().detail


def test_non_finite_update_fails_the_run(tmp_path, eeg_cohort):
    diverging_settings = {"learning_rate": 10, "weight_decay": 1000, "local_epochs": 40}
    status = (
        create_federation(tmp_path, eeg_cohort, EXACT_STUDY).run(training=diverging_settings).get_status()
    )
    assert status.state == "failed"
    assert "not finite" in status.detail


class ServerCrash(BaseException):
    """A simulated crash of the server, which its handlers for `Exception` do not catch."""

    pass


@pytest.mark.parametrize("strategy", ["fedavg", "fedprox", "fedavgm", "fedadam"])
def test_resumed_run_ends_with_the_same_weights(tmp_path, eeg_cohort, strategy):
    # Seeded noise depends on the strategy, so only exact sums show that two strategies differ.
    study = (FAST_STUDY if strategy == "fedavg" else EXACT_STUDY).copy_with_changes(
        federation={"rounds": 4, "strategy": strategy, "average_last": 0.75}, training={"batch_size": 8}
    )
    local_federation = create_federation(tmp_path, eeg_cohort, study)
    expected_weights = load_run_model(local_federation.run()).weights

    def crash_in_last_round(site, message, get_reply):
        if (request := parse_sum_request(message)) and (request.stage, request.round) == ("train", 4):
            raise ServerCrash
        return get_reply()

    with pytest.raises(ServerCrash):
        local_federation.run(crash_in_last_round)
    run = find_run(local_federation.server.store, None)
    execute_next_run(local_federation.server, local_federation.create_grid())
    np.testing.assert_array_equal(load_run_model(run).weights, expected_weights)
    assert [event.round for event in run.list_events(RoundDone)] == [1, 2, 3, 4]
    fedavg_weights = load_run_model(local_federation.run(federation={"strategy": "fedavg"})).weights
    assert (strategy == "fedavg") == np.array_equal(expected_weights, fedavg_weights)


def test_run_waits_past_the_deadline_if_too_few_sites_remain(tmp_path, eeg_cohort):
    local_federation, missed_requests = (
        create_federation(
            tmp_path, eeg_cohort, FAST_STUDY.copy_with_changes(federation=SHORT_TIMEOUTS), site_count=3
        ),
        [],
    )

    def intercept_message(site, message, get_reply):
        if (
            site == "site-1"
            and (request := parse_sum_request(message))
            and (request.stage, request.round) == ("train", 2)
            and len(missed_requests) < 5
        ):
            missed_requests.append(site)
            return create_disconnect_reply(message)
        return get_reply()

    run = local_federation.run(intercept_message)
    assert not run.list_restarts() and run.list_events(RoundDone)[1].absent == {"site-1": "offline"}
    np.testing.assert_array_equal(load_run_model(run).weights, load_run_model(local_federation.run()).weights)


def test_round_is_stored_before_the_server_waits_for_sites(tmp_path, eeg_cohort):
    study = FAST_STUDY.copy_with_changes(split={"validation": 0}, privacy={"secure_aggregation": False})
    local_federation, trained_sites, stored_rounds = create_federation(tmp_path, eeg_cohort, study), [], []
    run = queue_run(local_federation.server.store, study, by="test")

    def intercept_message(site, message, get_reply):
        if (request := parse_sum_request(message)) and request.stage == "train":
            trained_sites.append(site)
        return get_reply()

    def get_online_sites():
        if run.get_status().state == "waiting":
            stored_rounds.append(run.get_status().round)
        return {} if trained_sites and not stored_rounds else all_sites

    grid = local_federation.create_grid(intercept_message)
    all_sites, grid.get_available_sites = grid.get_available_sites(), get_online_sites
    execute_next_run(local_federation.server, grid)
    assert stored_rounds[0] == 1
    assert [event.round for event in run.list_events(RoundDone)] == [1, 2]


def test_early_stopping_returns_the_weights_of_the_best_round(tmp_path, eeg_cohort):
    local_federation, weights_by_round = create_federation(tmp_path, eeg_cohort, EXACT_STUDY), {}

    def intercept_message(site, message, get_reply):
        if (request := parse_sum_request(message)) and request.stage == "train":
            weights_by_round[request.round - 1] = request.array
        return get_reply()

    run = local_federation.run(
        intercept_message, federation={"rounds": 200, "patience": 2}, training={"learning_rate": 0.5}
    )
    losses = [event.validation.loss for event in run.list_events(RoundDone)]
    assert len(losses) == np.argmin(losses) + 3 < 200
    np.testing.assert_array_equal(load_run_model(run).weights, weights_by_round[np.argmin(losses) + 1])


def test_site_fraction_trains_disjoint_subsets_of_sites(tmp_path, eeg_cohort):
    run = create_federation(tmp_path, eeg_cohort, site_count=6).run(
        federation={"rounds": 4, "site_fraction": 0.5}
    )
    site_subsets = {tuple(event.sites) for event in run.list_events(RoundDone)}
    assert len(site_subsets) == 2 and len(set().union(*site_subsets)) == 6
    assert {event.validation.subjects for event in run.list_events(RoundDone)} == {
        load_run_model(run).card.subjects["validation"]
    }
    assert all(len(subset) == 3 for subset in site_subsets)


def test_stored_model_rejects_corrupt_or_newer_files(tmp_path, eeg_cohort):
    content = create_federation(tmp_path, eeg_cohort).run().load_artifact("model")
    for corrupt_content in (b"", content[:-9], content[:50], b"\x80\x04pickle"):
        with pytest.raises(FedmddError, match="not a fedmdd model file"):
            StoredModel.from_bytes(corrupt_content, "m")
    with pytest.raises(FedmddError, match="format version 9"):
        StoredModel.from_bytes(content.replace(b'\\"format\\": 3', b'\\"format\\": 9'), "m")


def test_flower_grid_admits_only_nodes_that_prove_an_enrolled_key(tmp_path, eeg_cohort):
    local_federation = create_federation(tmp_path / "ours", eeg_cohort, site_count=5)
    unenrolled_node = create_federation(tmp_path / "theirs", eeg_cohort).nodes[0]  # also named site-1
    local_federation.server.registry.revoke_site("site-1", by="test")
    contexts = [
        Context(1, 0, {"home": str(node.directory)}, RecordDict(), {})
        for node in (*local_federation.nodes, unenrolled_node)
    ]
    flower.initialise_flower_runtime()
    replies, steps_by_node = {}, defaultdict(set)

    def push_messages(messages):
        for message in messages:
            flower.set_message_id(message, str(uuid4()))
            steps_by_node[message.metadata.dst_node_id].add(get_message_step(message))
            replies[message.metadata.message_id] = client_app(message, contexts[message.metadata.dst_node_id])
        return list(replies)

    grid = create_autospec(Grid, instance=True)
    grid.get_node_ids.return_value = range(6)
    grid.push_messages.side_effect = push_messages
    grid.pull_messages.side_effect = lambda message_ids: [
        replies.pop(message_id) for message_id in message_ids
    ]
    run = queue_run(local_federation.server.store, FAST_STUDY, by="test")
    execute_next_run(local_federation.server, grid)
    assert load_run_model(run).card.sites == 4
    assert steps_by_node[0] == steps_by_node[5] == {"hello"}
    assert "sum" in steps_by_node[1]


def test_batch_norm_variances_stay_positive_under_fedadam():
    """Check that FedAdam sets a batch-norm variance to the sites' mean, without an Adam step.

    Adam changes any weight by about its learning rate, which would make a small variance negative.
    """
    fitted = FittedStudy(
        study=EXACT_STUDY.copy_with_changes(federation={"strategy": "fedadam", "server_learning_rate": 1})
    )
    layout = WeightLayout(np.array([[2], [1], [1], [0]]))
    state = rounds.Checkpoint(np.array([1, 1, 0, 0.01], np.float32))
    for _ in range(5):
        trained_weights = state.weights * np.array([0.9, 0.9, 1, 0.5], np.float32)
        total = {
            "subjects": np.array([4.0]),
            "change": layout.compute_weighted_delta(state.weights, trained_weights, np.array([4.0])),
        }
        state = rounds._apply_update(state, fitted, layout, total)
        assert state.weights[3] == pytest.approx(trained_weights[3]) and state.weights[0] != pytest.approx(
            trained_weights[0]
        )
