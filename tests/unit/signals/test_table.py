"""The table signal: numeric columns, missing values, and what a group may release of them."""

import numpy as np
import pytest

import fedmdd
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.errors import FedmddError
from support.commands import FULL_SIZE
from support.covariates import TABLE_COLUMNS, TABLE_STUDY, generate_site_rows, pool_site_rows
from support.federations import create_federation_from_rows, load_run_model, write_subject_rows


def read_table_values(directory, text):
    """Write `text` to subjects.csv in `directory`, and return each subject's numeric values by column."""
    (directory / "subjects.csv").write_text(text)
    return [dict(subject.values) for subject in read_cohort(directory).subjects]


@pytest.mark.parametrize(
    "text",
    [
        "subject,label,CRP,note\na,HC,1.25,calm\nb,MDD,-3,\nc,MDD,,tired",
        "Subject;Label; crp ;note\n\na;HC;1,25;calm\nb;MDD;\N{MINUS SIGN}3;\nc;MDD;n/a;tired",
        "subject,label,CRP,id,group\na,HC,1.25,1,0\na,HC,1.250,1,0\nb,MDD,-3e0,2,1\nc,MDD,NaN,3,1",
    ],
)
def test_read_cohort_parses_numeric_column_in_every_csv_dialect(tmp_path, text):
    assert read_table_values(tmp_path, text) == [{"crp": 1.25}, {"crp": -3}, {}]


def test_check_reports_non_numeric_cells_by_subject(tmp_path):
    rows = [f"p{index},{index % 2},{index}.5,{index}" for index in range(6)]
    read_table_values(tmp_path, "\n".join(["subject,label,crp,iq", *rows, 'x,1,"1,234",90', "y,0,<5,95"]))
    problems = fedmdd.check(tmp_path, study={"table": {"columns": ["crp", "iq"]}}).problems
    assert [
        problem.subject for problem in problems if "no single, plain number in crp" in problem.message
    ] == ["x", "y"]


def test_check_excludes_questionnaires_from_patterns_and_rejects_target_column(tmp_path):
    data_directory = write_subject_rows(tmp_path, pool_site_rows(generate_site_rows(6)))
    selected_columns = fedmdd.check(
        data_directory, study={"table": {"columns": ["*"]}}
    ).study.get_inventory_items("table")
    assert {"age", "sex", "lab.0"} < set(selected_columns) and "phq9" not in selected_columns
    with pytest.raises(FedmddError, match="phq9 is the target"):
        fedmdd.check(data_directory, study={"target": "phq9", "table": {"columns": ["PHQ9"]}})
    with pytest.raises(FedmddError, match="no numeric column"):
        fedmdd.check(data_directory, study={"signals": ["table"], "table": {"columns": ["absent"]}})


def test_model_imputes_missing_value_with_observed_mean(tmp_path):
    rows_by_site = generate_site_rows()
    for row in pool_site_rows(rows_by_site)[::3]:
        row["lab.0"] = ""
    study = TABLE_STUDY.copy_with_changes(split={"test": 0, "validation": 0})
    model = load_run_model(
        create_federation_from_rows(
            tmp_path, rows_by_site, study, table_columns=TABLE_COLUMNS
        ).run_without_noise()
    )
    observed_values = [row["lab.0"] for row in pool_site_rows(rows_by_site) if row["lab.0"] != ""]
    assert model.fitted.arrays["table.mean"][0] == pytest.approx(np.mean(observed_values), abs=1e-5)
    assert model.fitted.arrays["table.scale"][0] == pytest.approx(np.std(observed_values), abs=1e-4)
    predict = fedmdd.Model(model, tmp_path).predict
    missing_probabilities, mean_probabilities = (
        predict(table={"lab.0": value, "LAB.1": 1}).probabilities
        for value in (None, np.mean(observed_values))
    )
    assert missing_probabilities == pytest.approx(mean_probabilities, abs=1e-5)
    with pytest.raises(FedmddError, match="no column lab0"):
        predict(table={"lab0": 1})


def test_outlier_barely_changes_the_mean_and_a_corrected_table_keeps_every_subject(tmp_path):
    rows_by_site = generate_site_rows(100)
    federation = create_federation_from_rows(tmp_path, rows_by_site, TABLE_STUDY, table_columns=TABLE_COLUMNS)
    before = load_run_model(federation.run()).fitted
    for row in rows_by_site["east"][:2]:
        row["lab.0"] += 1e6
    write_subject_rows(tmp_path / "east", [row | {"lab.new": 0.5} for row in rows_by_site["east"]])
    after = load_run_model(federation.run()).fitted
    assert after.subjects == before.subjects
    means = [
        np.sinh(fitted.arrays["table.mean"][0]) * fitted.arrays["table.asinh_unit"][0] / 2
        for fitted in (before, after)
    ]
    assert abs(means[1] - means[0]) < 1  # the column's std; the exact mean changes by thousands


def test_training_is_invariant_to_units_and_log_transforms_skewed_columns(tmp_path):
    def train_with_transform(name, transform):
        rows_by_site = generate_site_rows()
        for row in pool_site_rows(rows_by_site):
            row |= {column: transform(row[column]) for column in ("lab.0", "lab.1")}
        return load_run_model(
            create_federation_from_rows(
                tmp_path / name, rows_by_site, TABLE_STUDY, table_columns=TABLE_COLUMNS, simulation=True
            ).run_without_noise()
        )

    baseline_weights = train_with_transform("baseline", float).weights
    for name, transform in {
        "large": lambda value: 1e7 * value,
        "small": lambda value: 1e-7 * value,
        "skewed": np.exp,
    }.items():
        np.testing.assert_allclose(
            train_with_transform(name, transform).weights, baseline_weights, atol=1e-3, err_msg=name
        )


def test_kwho_selects_informative_columns(tmp_path):
    study = TABLE_STUDY.copy_with_changes(selection={"method": "kwho", "population": 12, "iterations": 12})
    federation = create_federation_from_rows(
        tmp_path, generate_site_rows(60, effect=2), study, table_columns=TABLE_COLUMNS
    )
    fitted = load_run_model(federation.run(federation.approve_and_retry)).fitted
    selected_columns = {
        fitted.study.get_inventory_items("table")[index] for index in fitted.arrays["table.selected"]
    }
    assert len(selected_columns & {f"lab.{index}" for index in range(4)}) >= 2 and len(selected_columns) < 12


def test_simulate_trains_on_table_and_eeg_signals(tmp_path, eeg_cohort):
    study = {"table": {"columns": ["age", "sex"]}, "model": {"units": 4}}
    summary = fedmdd.simulate(eeg_cohort, sites=1, rounds=1, study=study, out=tmp_path / "run")
    assert summary.signals == ("eeg", "table") and summary.inputs["table"] == ("age", "sex")


def test_evaluate_reaches_auc_threshold_on_real_band_power_and_coherence(real_data):
    study = {"table": {"columns": ["AB.*", "COH.*"]}, "privacy": {"noise": FULL_SIZE}}
    size_options = {"repeats": 5} if FULL_SIZE else {"folds": 2, "rounds": 10}
    evaluation = fedmdd.evaluate(
        real_data / "park-features",
        study=study,
        modes=["federated"],
        workers=1,
        **size_options,
    )
    print([(result.name, result.auc) for result in evaluation.results])
    assert evaluation.results[0].auc >= (0.76 if FULL_SIZE else 0.7)
