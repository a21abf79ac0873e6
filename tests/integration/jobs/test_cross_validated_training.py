"""`run start --cross-validate`, `run compare` and the permutation test, on synthetic tables."""

import numpy as np
import pytest

from fedmdd_client.cohort import folds
from fedmdd_client.governance.split_assignment import read_predictions
from fedmdd_common.errors import FedmddError
from fedmdd_common.evaluation.permutation import PermutationTest
from fedmdd_common.models.file import read_model
from fedmdd_server.jobs import get_job_runner
from fedmdd_server.jobs.export import build_run_files
from fedmdd_server.jobs.job import RunRequest
from fedmdd_server.jobs.requests import queue_job
from support.commands import run_fedmdd
from support.covariates import TABLE_COLUMNS, TABLE_STUDY
from support.federations import (
    create_federation_from_rows,
    load_run_model,
    read_exported_json,
    read_subject_ids,
)
from support.jobs import queue_test_job


def run_job(federation, name, study=None, **options):
    """Queue and execute the job `name` as the command does, with every site approving it."""
    run = queue_job(federation.server.store, name, RunRequest(study), options, by="test")
    return federation.execute_queued_run(run, federation.approve_and_retry)


def create_table_federation(directory, rows_by_site):
    return create_federation_from_rows(directory, rows_by_site, TABLE_STUDY, table_columns=TABLE_COLUMNS)


def generate_rows(effect, seed=0):
    """Return 54 subjects at four sites, whose first column differs by `effect` between the classes."""
    rng, rows_by_site = np.random.default_rng(seed), {}
    for site, subject_count in zip("abcd", (14, 14, 13, 13), strict=True):
        rows_by_site[site] = [
            {"subject": f"{site}{index}", "label": ("HC", "MDD")[index % 2], "age": int(rng.integers(20, 60))}
            | {f"lab.{column}": rng.normal(effect * (index % 2) * (column == 0)) for column in range(6)}
            for index in range(subject_count)
        ]
    return rows_by_site


def create_study(*columns):
    return TABLE_STUDY.copy_with_changes(name="+".join(columns), table={"columns": columns})


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A federation with a clear signal, and its cross-validated training run."""
    federation = create_table_federation(tmp_path_factory.mktemp("trained"), generate_rows(3))
    return federation, run_job(federation, "train", create_study("lab.0", "lab.1"), cross_validate=True)


def test_model_trains_on_every_subject_and_its_card_names_the_estimate(trained):
    federation, run = trained
    model = load_run_model(run)
    assert len(read_subject_ids(federation, run, "training")) == sum(model.fitted.class_counts) == 54
    assert model.card.subjects == {"training": 54, "validation": 0, "test": 0}
    assert model.card.test.subjects == 54 and model.card.test.auc > 0.85
    assert "Cross-validation in 5 folds: balanced accuracy" in model.card.text()
    assert "would get no label" in model.card.text() and "Test:" not in model.card.text()
    assert model.card.held_out.subjects == (28, 26)
    assert {"table.limit", "table.class_logits"} <= model.fitted.arrays.keys()
    for node in federation.nodes:
        assert read_model(node.get_run_directory(run.id)).to_bytes() == model.to_bytes()
    report = build_run_files(run)["report.html"].decode()
    assert "Cross-validated estimate" in report and "5-fold cross-validation by subject" in report
    with pytest.raises(FedmddError, match="no test subjects"):
        queue_test_job(federation.server.store, run.id)


def test_cross_validated_model_of_noise_scores_at_chance(tmp_path):
    """A fold that trained on its held-out subjects would separate 54 of them in 200 columns."""
    rng, rows_by_site = np.random.default_rng(1), generate_rows(0)
    for row in (row for rows in rows_by_site.values() for row in rows):
        row |= {f"lab.{column}": rng.normal() for column in range(200)}
    study = create_study("lab.*").copy_without_noise()
    run = run_job(create_table_federation(tmp_path, rows_by_site), "train", study, cross_validate=True)
    results = read_exported_json(run, "summary.json")["evaluation"]["results"]
    assert [result["model"] for result in results][-1] == "age and sex"
    assert all(result["auc"] < 0.8 for result in results)  # three standard deviations above chance


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"privacy": {"epsilon": 3}}, {}, "privacy.epsilon"),
        ({"federation": {"patience": 3}}, {}, "early stopping"),
        ({}, {"test": False}, "locked test set"),
    ],
)
def test_cross_validation_is_refused_with_settings_that_need_a_split(trained, changes, options, message):
    with pytest.raises(FedmddError, match=message):
        run_job(trained[0], "train", TABLE_STUDY.copy_with_changes(**changes), cross_validate=True, **options)


def test_compare_finds_the_better_study(trained):
    federation, first = trained
    second = run_job(federation, "evaluate", create_study("lab.2", "lab.3"), baselines=False)
    comparison = run_job(federation, "compare", first=first.id, second=second.id)
    evaluation = read_exported_json(comparison, "evaluation.json")
    (difference,) = evaluation["differences"]
    assert evaluation["subjects"] == 54 and first.id in difference["first"] and difference["auc"] > 0.15
    assert " minus " in get_job_runner(comparison).format_headline(comparison)
    other_folds = run_job(federation, "evaluate", create_study("lab.2"), baselines=False, folds=3)
    for other_id, message in ((other_folds.id, "folds is 5 in"), (comparison.id, "not a finished cross-val")):
        result = run_fedmdd(
            "run", "compare", first.id, other_id, "--home", federation.server.directory, expected_status=1
        )
        assert message in " ".join(result.stderr.split())


def test_compare_without_noise_equals_the_difference_of_the_runs_and_omits_a_withdrawn_subject(tmp_path):
    federation = create_table_federation(tmp_path, generate_rows(1.5))
    runs = [
        run_job(federation, "evaluate", create_study(*columns).copy_without_noise(), baselines=False)
        for columns in (("lab.0",), ("lab.0", "lab.1", "lab.2"))
    ]
    first, second = (read_exported_json(run, "evaluation.json")["results"][0] for run in runs)
    comparison = read_exported_json(
        run_job(federation, "compare", first=runs[0].id, second=runs[1].id), "evaluation.json"
    )
    (difference,) = comparison["differences"]
    assert difference["auc"] == pytest.approx(first["auc"] - second["auc"], abs=1e-4)
    assert np.ptp(difference["intervals"]["auc"]) < np.ptp(first["intervals"]["auc"])  # because it is paired
    directory = federation.nodes[0].get_run_directory(runs[0].id)
    assert "a0" in read_predictions(directory)
    run_fedmdd("node", "forget", "a0", "--yes", "--home", federation.nodes[0].directory)
    assert "a0" not in read_predictions(directory)
    later = read_exported_json(
        run_job(federation, "compare", first=runs[0].id, second=runs[1].id), "evaluation.json"
    )
    assert later["subjects"] < 54 and any("paired on the" in note for note in later["notes"])


def test_permutation_test_retrains_on_permuted_recordings(trained, monkeypatch):
    permute_recordings, permutations = folds.permute_recordings, []

    def record_permutation(participants, rng):
        permutations.append((participants, permute_recordings(participants, rng)))
        return permutations[-1][1]

    monkeypatch.setattr(folds, "permute_recordings", record_permutation)
    study = create_study("lab.0").copy_with_changes(federation={"rounds": 3})
    run = run_job(trained[0], "evaluate", study, baselines=False, folds=2, permutations=9)
    test = read_exported_json(run, "evaluation.json")["permutation_test"]
    assert test["p_value"] == 0.1 and len(set(test["permuted_aucs"])) == 9
    assert np.mean(test["permuted_aucs"]) == pytest.approx(0.5, abs=0.15)  # four standard errors
    assert "Permutation test: p = 0.1" in get_job_runner(run).format_headline(run)
    for original, permuted in permutations:
        slots = [
            [(item.prepared.label, item.split, item.folds) for item in items]
            for items in (original, permuted)
        ]
        assert slots[0] == slots[1]
    with pytest.raises(FedmddError, match="permutation test cannot"):
        run_job(trained[0], "evaluate", study.copy_with_changes(privacy={"epsilon": 3}), permutations=9)


def test_permutation_p_value_counts_the_true_labels_and_ties():
    assert PermutationTest.from_aucs(0.7, [0.7, 0.8, 0.5, 0.4]).p_value == 3 / 5
