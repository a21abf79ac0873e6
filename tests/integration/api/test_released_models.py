"""The models that each released version stored still give the same predictions. The data is synthetic."""

import numpy as np
import pytest

import fedmdd
from fedmdd.simulation.in_process import train_in_process
from fedmdd.simulation.shards import partition_subjects
from fedmdd_client.governance import split_assignment
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.datasets.prepare import prepare_cohort
from fedmdd_common.datasets.random_split import hash_to_unit_interval
from fedmdd_common.models.file import read_model
from released import cohort
from released.expected import EXPECTED_BY_VERSION, RELEASED_DIRECTORY, assert_backward_compatible
from support.jobs import queue_score_job

MODELS = [(version, name) for version, expected in EXPECTED_BY_VERSION.items() for name in expected["models"]]


@pytest.mark.parametrize(("version", "name"), MODELS)
def test_stored_model_keeps_its_card_and_predictions(tmp_path, version, name):
    model, expected = (
        fedmdd.load_model(RELEASED_DIRECTORY / version / f"{name}.fedmdd"),
        EXPECTED_BY_VERSION[version]["models"][name],
    )
    assert_backward_compatible(model.card.to_json(), expected["card"])
    cases = cohort.write_prediction_cases(tmp_path)
    for case, expected_values in expected["predictions"].items():
        options = zip(cases[case][::2], cases[case][1::2], strict=True)
        prediction = model.predict(**{option.removeprefix("--"): path for option, path in options})
        values = prediction.probabilities or {"estimate": prediction.estimate}
        assert values == pytest.approx(expected_values, abs=1e-4), case
        assert values == pytest.approx(expected_values, rel=0.01, abs=0), case  # for probabilities near 0
        if "labels" in expected:
            assert prediction.label == expected["labels"][case], case


def assign_splits_as_in_0_2(subjects, study, site):
    """Return `subjects` as participants, in the splits that version 0.2 drew at `site`."""
    remaining = sorted(
        subjects, key=lambda item: (item.label, hash_to_unit_interval(study.seed, site, item.subject.id))
    )
    participants = []
    for split in ("test", "validation"):
        count, offset = (
            round(getattr(study.split, split) * len(subjects)),
            hash_to_unit_interval(study.seed, site, split),
        )
        indices = [int((index + offset) * len(remaining) / count) for index in range(count)]
        participants += [
            split_assignment.Participant(remaining.pop(index), split) for index in reversed(indices)
        ]
    return participants + [split_assignment.Participant(item, "training") for item in remaining]


@pytest.mark.parametrize("name", ["default", "gupta-2024"])
def test_study_of_a_0_2_model_fits_the_same_features_and_layers(tmp_path, monkeypatch, name):
    sites, get_split_key = {}, split_assignment.get_split_key
    monkeypatch.setattr(
        split_assignment,
        "get_split_key",
        lambda subjects, node_name: sites.setdefault(
            min(item.subject.id for item in subjects), get_split_key(subjects, node_name)
        ),
    )
    monkeypatch.setattr(
        split_assignment,
        "assign_splits",
        lambda subjects, _, study: assign_splits_as_in_0_2(
            subjects, study, sites[min(item.subject.id for item in subjects)]
        ),
    )
    stored = read_model(RELEASED_DIRECTORY / "0.2.0" / f"{name}.fedmdd")
    training_cohort, study = (
        read_cohort(cohort.write_data_directory(tmp_path, range(24))),
        stored.fitted.study,
    )
    retrained = train_in_process(
        training_cohort,
        partition_subjects(prepare_cohort(training_cohort, study).subjects, 3, "iid", study.seed),
        study,
    )
    assert retrained.weights.shape == stored.weights.shape
    for array_name, array in stored.fitted.arrays.items():
        np.testing.assert_allclose(retrained.fitted.arrays[array_name], array, atol=1e-3, err_msg=array_name)


def test_federation_refuses_to_score_a_model_adapted_with_labels(home):
    with pytest.raises(fedmdd.FedmddError, match="adapted with labels"):
        queue_score_job(home.store, read_model(RELEASED_DIRECTORY / "0.4.2/adapted.fedmdd"), None)
