"""Attacks by which a coordinator could learn about one subject or one site. The data is synthetic.

`test_known_attacks.py` has the attacks that succeeded against version 0.4.2.
"""

import json
from dataclasses import replace

import numpy as np
import pytest

from fedmdd_client.governance.ledger import Ledger
from fedmdd_common.inference.prediction import count_weights
from fedmdd_common.jobs.stages import get_stage
from fedmdd_common.privacy.mechanism import compute_epsilon
from fedmdd_common.protocol import certificates, masking
from fedmdd_common.protocol.messages import ModelDelivery, Packet
from fedmdd_server.store.results import load_summary
from support.consortium import STUDY, Consortium
from support.coordinator import ScriptedCoordinator
from support.federations import create_disconnect_reply, get_message_step, load_run_model, parse_sum_request

POOLED_TRAINING = {"within_sites": False}
PRIVATE_STUDY = STUDY.copy_with_changes(privacy={"epsilon": 3})


def create_consortium_with_small_site(directory) -> Consortium:
    """Return a `Consortium` of three sites of 12 subjects, and a site "d" of three patients."""
    consortium = Consortium(directory, (12, 12, 12, 0))
    consortium.write_table("d", [consortium.create_subject("MDD") for _ in range(3)])
    return consortium


@pytest.mark.parametrize("stage", ["train", "test"])
def test_site_dropout_restarts_run_so_all_aggregates_cover_the_same_sites(tmp_path, stage):
    def disconnect_small_site(site, message, get_reply):
        request = parse_sum_request(message)
        return (
            create_disconnect_reply(message)
            if site == "d" and request and request.stage == stage
            else get_reply()
        )

    consortium = create_consortium_with_small_site(tmp_path)
    summary = load_summary(consortium.execute_run(disconnect_small_site, training=POOLED_TRAINING))
    assert summary.site_names == ["a", "b", "c"] == summary.rounds[0].sites
    assert summary.test.subjects == sum(summary.subjects_by_class["test"])
    assert (summary.sites, sum(summary.subjects.values())) == (3, 36)
    assert "restarted. d: its connection ended" in summary.notes[0]


def test_roster_excludes_sites_without_the_signal(tmp_path):
    consortium = Consortium(tmp_path, (12,) * 5)
    consortium.write_table("a", [replace(subject, has_audio=True) for subject in consortium.tables["a"]])
    assert consortium.execute_run(signals=["speech"]).get_status().state == "failed"
    coordinator = ScriptedCoordinator(consortium).complete_handshake()  # for EEG, which all sites have
    speech_fitted = coordinator.fitted.model_copy(update={"signals": ("speech",)})
    reason = coordinator.request_vectors("count", fitted=speech_fitted)["a"]
    assert "request.fitted.signals is ('speech',); expected ('eeg',)" in reason
    for site in "bc":
        consortium.write_table(
            site, [replace(subject, has_audio=True) for subject in consortium.tables[site]]
        )
    assert load_run_model(consortium.execute_run(signals=["speech"])).card.sites == 3


def test_rounds_send_no_histogram_of_validation_predictions(tmp_path):
    consortium, bin_counts = Consortium(tmp_path, (30, 30, 30)), {}

    def record_bin_counts(site, message, get_reply):
        if request := parse_sum_request(message):
            fields = get_stage(request).get_fields(request)
            bin_counts[request.stage] = [
                fields[name].shape[-1] for name in ("histogram", "losses") if name in fields
            ]
        return get_reply()

    assert load_summary(consortium.execute_run(record_bin_counts)).rounds[0].validation.auc is not None
    assert (bin_counts["train"], bin_counts["validate"], bin_counts["test"]) == ([1], [1], [8, 1])
    assert "at most 8 bins" in consortium.execute_run(privacy={"score_bins": 256}).get_status().detail


@pytest.mark.parametrize("epsilon", [None, 3])
@pytest.mark.parametrize(("weight", "temperature"), [(1, 1), (1, 1e-320), (1e30, 1)])
def test_site_response_size_is_independent_of_model_outputs(tmp_path, weight, temperature, epsilon):
    study = STUDY.copy_with_changes(privacy={"epsilon": epsilon, "method": "gradient"})
    coordinator = ScriptedCoordinator(Consortium(tmp_path), study).complete_handshake()
    weights = np.full(count_weights(coordinator.fitted), weight, np.float32)
    for stage, fields in [("train", {"round": 1}), ("test", {"temperature": temperature})]:
        uploads = list(coordinator.request_vectors(stage, array=weights, **fields).values())
        assert all(isinstance(upload, Packet) for upload in uploads) and len(set(map(len, uploads))) == 1
        fault_count = coordinator.decode_aggregate(uploads, stage, array=weights, **fields)[1]
    assert not fault_count
    for other_temperature in (1e-300, 1e-200):
        assert (
            "already answered"
            in coordinator.request_vectors("test", array=weights, temperature=other_temperature)["a"]
        )


def test_copied_public_key_is_rejected_and_gives_different_masks(tmp_path):
    consortium = Consortium(tmp_path, (12, 12, 12))
    coordinator = ScriptedCoordinator(consortium)
    responses = coordinator.send_offer()
    forged_response = responses["a"].model_copy(update={"key": responses["c"].key})
    signature = certificates.sign_payload(
        consortium.nodes["a"].key, forged_response.build_signed_payload(coordinator.run_config)
    )
    responses["a"] = forged_response.model_copy(update={"signature": signature})
    assert "the same key for a, c" in coordinator.send_roster(responses, "b")["b"]
    # Even if the roster were accepted, b's masks for a and for c would differ, and so not cancel.
    pair_keys = masking.derive_pair_keys(
        "b", bytes(32), {site: response.key for site, response in responses.items()}, b""
    )
    assert pair_keys["a"] != pair_keys["c"]


def test_upload_is_bound_to_one_run_and_its_whole_roster(tmp_path):
    consortium = Consortium(tmp_path)
    first_coordinator = ScriptedCoordinator(consortium).complete_handshake()
    uploads = first_coordinator.request_vectors("count")
    assert first_coordinator.decode_aggregate(list(uploads.values()), "count")[0]["by_role"].sum() == 48
    assert "no record of joining run 'other'" in first_coordinator.request_vectors("count", run="other")["a"]
    assert first_coordinator.request_vectors("count", "abc") == {site: uploads[site] for site in "abc"}
    with pytest.raises(ValueError, match="checksum"):
        first_coordinator.decode_aggregate([uploads[site] for site in "abc"], "count")
    second_coordinator = ScriptedCoordinator(consortium, run_id="other", sites="abc").complete_handshake()
    assert second_coordinator.request_vectors("count")["a"] != uploads["a"]
    assert "no record of joining run 'r'" in first_coordinator.request_vectors("count")["a"]


def test_approval_covers_one_run_and_its_epsilon(tmp_path):
    consortium = Consortium(tmp_path)
    consortium.set_policy("a", require_approval=True)
    ledger, coordinator = (
        Ledger(consortium.nodes["a"].directory),
        ScriptedCoordinator(consortium, PRIVATE_STUDY),
    )

    def send_offer_to_site_a(sender: ScriptedCoordinator):
        return str(sender.send_packet("offer", sender.run_config.to_packet(), "a")["a"])

    assert "yet to approve" in send_offer_to_site_a(coordinator)
    assert consortium.approve_pending("a") == ["run"]
    assert "yet to approve" in send_offer_to_site_a(
        ScriptedCoordinator(consortium, PRIVATE_STUDY, sites="abc")
    )
    assert "yet to approve" in send_offer_to_site_a(
        ScriptedCoordinator(consortium, PRIVATE_STUDY, run_id="other")
    )
    coordinator.complete_handshake()
    first_upload, initial_cost = coordinator.request_vectors("count")["a"], ledger.get_privacy_cost()
    assert (coordinator.request_vectors("count")["a"], ledger.get_privacy_cost()) == (
        first_upload,
        initial_cost,
    )
    assert "no such step" in coordinator.request_vectors("count", round=1)["a"]
    assert "already answered" in coordinator.request_vectors("count", temperature=2)["a"]

    # At a site that requires no approval, a run that restarts repeatedly still stops at its epsilon.
    for _ in range(21):
        response = (
            ScriptedCoordinator(consortium, PRIVATE_STUDY, sites="bcd")
            .complete_handshake()
            .request_vectors("count", "b")["b"]
        )
    assert "past its epsilon" in response
    assert compute_epsilon(Ledger(consortium.nodes["b"].directory).get_shared_cost("r"), 1e-5) <= 3


def test_site_rejects_delivered_model_that_differs_from_the_run(tmp_path):
    consortium = Consortium(tmp_path)
    run = consortium.execute_run(
        lambda _, message, get_reply: (
            create_disconnect_reply(message) if get_message_step(message) == "deliver" else get_reply()
        )
    )
    model, coordinator = load_run_model(run), ScriptedCoordinator(consortium)

    def deliver_model(delivered_model):
        return coordinator.send_packet(
            "deliver", ModelDelivery(run=run.id).to_packet(delivered_model.to_bytes()), "a"
        )["a"]

    forged_fitted = model.fitted.model_copy(
        update={"study": model.fitted.study.copy_with_changes(classes=["x", "y"])}
    )
    for forged_model in (
        replace(model, fitted=forged_fitted),
        replace(model, weights=2 * model.weights),
        replace(
            model, fitted=model.fitted.copy_with_arrays({"eeg.mean": model.fitted.arrays["eeg.mean"] + 1})
        ),
    ):
        assert deliver_model(forged_model) == (
            f"the delivered model is not that of run {run.id!r}; expected the run's study, the weights and "
            "feature statistics that it last evaluated, and the same model as any earlier delivery."
        )
    assert (
        deliver_model(replace(model, card=model.card.model_copy(update={"run": "other"})))
        == f"the delivered model has card.run = 'other'; expected {run.id!r}."
    )
    consortium.write_table(
        "a", consortium.tables["a"][:2]
    )  # the reply must not reveal that the site has shrunk
    assert deliver_model(model) == Packet()
    assert (
        json.loads(run.load_artifact("summary"))["run"]
        in (consortium.nodes["a"].get_run_directory(run.id) / "card.txt").read_text()
    )
