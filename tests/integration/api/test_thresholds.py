"""Decision thresholds, prevalence adjustment and undecided predictions. The data is synthetic."""

import numpy as np
import pytest
from scipy.special import expit, ndtr

import fedmdd
from fedmdd_common.statistics.operating_point import (
    ABSTENTION_MARGIN,
    LogOddsMoments,
    compute_log_odds_moments,
    compute_operating_point,
)
from fedmdd_server.jobs.export import export_run
from support.commands import run_fedmdd
from support.covariates import TABLE_COLUMNS, TABLE_STUDY, generate_site_rows, pool_site_rows
from support.federations import create_federation_from_rows, write_subject_rows


@pytest.fixture(scope="module")
def run_and_unseen_rows(tmp_path_factory):
    """A tuple of an exported run directory and the table rows of 1,800 unseen subjects.

    The run's model was fitted on the tabular data of 900 other subjects of the same sites.
    """
    directory, rows_by_site = tmp_path_factory.mktemp("trained"), generate_site_rows(900)
    local_federation = create_federation_from_rows(
        directory,
        {site: rows[::3] for site, rows in rows_by_site.items()},
        TABLE_STUDY,
        table_columns=TABLE_COLUMNS,
    )
    export_run(local_federation.run_without_noise(), directory / "run")
    return directory / "run", [row for index, row in enumerate(pool_site_rows(rows_by_site)) if index % 3]


def test_threshold_achieves_requested_sensitivity_on_unseen_subjects(run_and_unseen_rows, tmp_path):
    run_directory, rows = run_and_unseen_rows
    stdout = run_fedmdd(
        "threshold", run_directory, "--sensitivity", 0.9, "--prevalence", 0.1, "--out", tmp_path / "m"
    ).stdout
    model = fedmdd.load_model(tmp_path / "m")
    assert "sensitivity 0.90" in stdout and stdout.splitlines()[-1] in model.card.text()
    predictions = model.predict_folder(write_subject_rows(tmp_path / "new", rows))
    # Exclude out-of-distribution subjects, for which the model abstains.
    label_pairs = [
        (row["label"], prediction.label)
        for row in rows
        if (prediction := predictions[row["subject"]]).label or prediction.undecided
    ]
    sensitivity, specificity = (
        np.mean(
            [
                predicted_label == true_label
                for true_label, predicted_label in label_pairs
                if true_label == class_name
            ]
        )
        for class_name in ("MDD", "HC")
    )
    chosen_point = model.card.operating_point
    print(sensitivity, specificity, chosen_point)
    # With 150 held-out patients the true sensitivity has a std of 0.02, and measuring it adds 0.01.
    assert sensitivity == pytest.approx(0.9, abs=0.06)
    assert specificity == pytest.approx(chosen_point.specificity, abs=0.12)
    false_positive_rate = np.mean(
        [predicted_label == "MDD" for true_label, predicted_label in label_pairs if true_label == "HC"]
    )
    assert chosen_point.positive_predictive_value == pytest.approx(
        0.1 * sensitivity / (0.1 * sensitivity + 0.9 * false_positive_rate), abs=0.06
    )


def test_operating_point_is_unbiased_and_interval_covers_for_small_samples():
    rng, labels, trials = np.random.default_rng(0), np.arange(20) % 2, []
    for _ in range(400):
        moments = compute_log_odds_moments(np.outer(rng.normal(2 * labels - 1, 1.5), [0, 1]), labels, 1)
        chosen_point = compute_operating_point(
            LogOddsMoments.from_array(moments), sensitivity=0.9, specificity=None, prevalence=None
        )
        true_sensitivity, (low, high) = (
            ndtr((1 - chosen_point.threshold - ABSTENTION_MARGIN) / 1.5),
            chosen_point.intervals["sensitivity"],
        )
        trials.append((true_sensitivity, low <= true_sensitivity <= high))
    assert np.mean(trials, axis=0) == pytest.approx([0.9, 0.95], abs=0.035)
    assert np.mean(trials, axis=0)[0] == pytest.approx(0.9, abs=0.015)  # four standard errors


def test_operating_point_interval_stays_wide_for_small_separable_sample():
    labels = np.arange(18) % 2
    moments = compute_log_odds_moments(np.outer(20 * labels - 10 + np.linspace(0, 1, 18), [0, 1]), labels, 1)
    chosen_point = compute_operating_point(
        LogOddsMoments.from_array(moments), sensitivity=0.9, specificity=None, prevalence=None
    )
    # The Clopper-Pearson interval for 9 of 9.
    assert chosen_point.intervals["specificity"] == pytest.approx((0.664, 1), abs=1e-3)


def test_predict_adjusts_for_prevalence_and_is_undecided_near_threshold(run_and_unseen_rows):
    predict = fedmdd.load_model(run_and_unseen_rows[0]).predict
    unadjusted, adjusted = (
        predict(table={"lab.0": 1.5}, prevalence=prevalence) for prevalence in (None, 0.1)
    )
    odds = unadjusted.probabilities["MDD"] / unadjusted.probabilities["HC"] / 9
    assert (adjusted.label, adjusted.probabilities["MDD"]) == ("MDD", pytest.approx(expit(np.log(odds))))
    predictions = [predict(table={"lab.0": value}) for value in np.linspace(-2, 2, 60)]
    assert {prediction.label for prediction in predictions} == {"HC", None, "MDD"}
    for prediction in predictions:
        assert (
            prediction.undecided
            == (abs(prediction.probabilities["MDD"] - 0.5) < 0.02)
            == prediction.describe()[0].startswith("Undecided")
        )


def test_threshold_uses_local_data_and_rejects_invalid_options(run_and_unseen_rows, tmp_path):
    run_directory, rows = run_and_unseen_rows
    data_directory = write_subject_rows(tmp_path / "new", rows[::6])
    model = fedmdd.threshold(run_directory, specificity=0.95, data=data_directory, out=tmp_path / "m")
    assert sum(model.card.operating_point.subjects) == 300
    threshold_metrics = fedmdd.score(model, data_directory, alone=False).results[1]
    assert threshold_metrics.specificity == pytest.approx(0.95, abs=0.04)
    updated_model = fedmdd.threshold(model, prevalence=0.3, out=tmp_path / "later")
    assert updated_model.card.operating_point.specificity == pytest.approx(0.95)
    assert "a prevalence of 0.3" in updated_model.predict(table={"lab.0": 1.5}).describe()[2]
    for options, expected_message in [
        ({"sensitivity": 90}, "sensitivity"),
        ({}, "give at least one of"),
        ({"prevalence": 0.1}, "already exists"),
    ]:
        with pytest.raises(fedmdd.FedmddError, match=expected_message):
            fedmdd.threshold(run_directory, out=tmp_path / "m", **options)


def test_threshold_never_writes_into_data(run_and_unseen_rows, tmp_path):
    run_directory, rows = run_and_unseen_rows
    data = write_subject_rows(tmp_path / "data", rows[:60])
    with pytest.raises(fedmdd.FedmddError, match="never written to"):
        fedmdd.threshold(run_directory, out=data / "model.fedmdd", sensitivity=0.9, data=data)


def test_score_excludes_table_subjects_whose_labels_adapted_the_model(run_and_unseen_rows, tmp_path):
    run_directory, rows = run_and_unseen_rows
    adapted = fedmdd.adapt(
        run_directory, write_subject_rows(tmp_path / "a", rows[:40]), out=tmp_path / "model"
    )
    evaluation = fedmdd.score(adapted, write_subject_rows(tmp_path / "b", rows[:100]), alone=False)
    assert (evaluation.left_out, evaluation.subjects) == (40, 60)
