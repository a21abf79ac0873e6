"""What a default model discloses about real subjects, at four sites with default policies."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from fedmdd.simulation.homes import enrol_node_locally
from fedmdd_client.governance.policy import Policy
from fedmdd_client.governance.split_assignment import RECORD_FILE_NAME, read_participant_entries
from fedmdd_common.config.job import JobSettings
from fedmdd_common.config.study import Study
from fedmdd_common.inference.out_of_distribution import compute_ood_ratios
from fedmdd_common.inference.prediction import build_subject_inputs, compute_model_logits
from fedmdd_common.protocol.wire import reserve_loopback_address
from fedmdd_server.home import ServerHome
from support.commands import FULL_SIZE, run_fedmdd
from support.disclosure import measure_differencing
from support.federations import LocalFederation, create_federation, load_run_model

pytestmark = pytest.mark.skipif(
    not FULL_SIZE, reason="needs FEDMDD_FULL_SIZE; test_known_attacks.py is the small version"
)


@pytest.mark.parametrize("dataset_name", ["husm-eeg-19", "parkinson-voice"])
def test_two_models_that_differ_by_one_subject_do_not_reveal_their_features(
    tmp_path, real_data, cohort_loader, dataset_name
):
    run_fedmdd("data", "split", real_data / dataset_name, "--sites", 4, "--out", tmp_path / "shards")
    server = ServerHome.create(tmp_path / "server", reserve_loopback_address())
    nodes = [
        enrol_node_locally(server, shard.name, tmp_path / shard.name, shard, Policy())
        for shard in sorted((tmp_path / "shards").iterdir())
    ]
    study = Study(classes=cohort_loader(real_data / dataset_name, Study())[2].classes)
    correlation, standard_error = measure_differencing(LocalFederation(server, nodes, study), study, 2, 5)
    print(f"{dataset_name}: correlation {correlation:.3f}, standard error {standard_error:.3f}")
    assert correlation + 2 * standard_error < 0.2


def test_membership_inference_from_one_recording_is_weak(tmp_path, real_data, cohort_loader):
    """Check three attacks on 20 models. One model's AUC varies by about 0.1, and so their mean by 0.025."""
    _, subjects, study = cohort_loader(real_data / "husm-eeg-19", Study())
    labels, aucs = np.array([subject.label for subject in subjects]), []
    for seed in range(20):
        federation = create_federation(tmp_path / str(seed), real_data / "husm-eeg-19", study)
        run = federation.run(job=JobSettings(reports=False, test=False), seed=seed)
        model, entries = load_run_model(run), {}
        for node in federation.nodes:
            entries |= read_participant_entries(node.get_run_directory(run.id) / RECORD_FILE_NAME)
        is_member = [entries[subject.subject.id]["role"] == "training" for subject in subjects]
        inputs = [build_subject_inputs(subject, model.fitted) for subject in subjects]
        margins = np.diff(compute_model_logits(model, inputs))[:, 0]
        distances = np.array([compute_ood_ratios(item, model.fitted)["eeg"] for item in inputs])
        attacks = (-distances, np.abs(margins), margins * (2 * labels - 1))
        aucs.append([roc_auc_score(is_member, scores) for scores in attacks])
    print(
        "AUC by distance, confidence and loss:", np.mean(aucs, axis=0), np.std(aucs, axis=0, ddof=1) / 20**0.5
    )
    assert np.mean(aucs, axis=0).max() < 0.68
