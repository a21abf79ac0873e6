"""`fedmdd evaluate` and `fedmdd reproduce`, and the files that they write. The data is synthetic."""

import csv
import json
import os
import signal
import subprocess
from dataclasses import replace

import numpy as np
import psutil
import pytest
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from fedmdd.evaluation.evaluate import evaluate
from fedmdd.evaluation.reproduce import reproduce
from fedmdd.simulation.homes import POLICY_NOTICE
from fedmdd_common.config.load import load_study
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.datasets.cohort.write import write_cohort
from support.browser import get_element_text, has_drawn_all_charts, launch_chromium
from support.commands import FEDMDD_COMMAND, run_fedmdd, wait_until

SITES = ["=1+1", "<b>St Mary's</b>"]


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def evaluation_output(tmp_path_factory, eeg_cohort):
    """The output directory, JSON output and stderr of `fedmdd evaluate` on a cohort with two sites.

    Its site names and subject ids need escaping in CSV and HTML, and the directory holds an earlier report.
    """
    directory, cohort = tmp_path_factory.mktemp("evaluated"), read_cohort(eeg_cohort)
    subjects = [
        replace(subject, id=f"@{subject.id}", site=SITES[index % 2])
        for index, subject in enumerate(cohort.subjects)
    ]
    write_cohort(subjects, directory / "data", source=cohort, copy=False)
    (directory / "out").mkdir()
    (directory / "out" / "report.html").write_text("an earlier report")
    options = ["--scheme", "site", "--rounds", 2, "--workers", 2, "--json"]
    result = run_fedmdd("evaluate", directory / "data", "--out", directory / "out", *options)
    return directory / "out", json.loads(result.stdout), result.stderr


def test_evaluate_json_lists_study_model_first(evaluation_output):
    directory, document, stderr = evaluation_output
    encoder = load_study().model.encoder
    assert [(result["model"], result["mode"]) for result in document["results"]] == [
        *((encoder, mode) for mode in ("pooled", "federated", "alone")),
        (f"{encoder} adapted", "federated"),
        *(("linear", mode) for mode in ("pooled", "federated")),
        ("age and sex", "pooled"),
    ]
    assert document["subjects"] == 32 and document["synthetic"] and POLICY_NOTICE in stderr
    assert all(
        result["ci95"][0] <= result["balanced_accuracy"] <= result["ci95"][1]
        for result in document["results"]
    )
    assert document == json.loads((directory / "evaluation.json").read_text())


def test_evaluate_metrics_match_sklearn_on_exported_predictions(evaluation_output):
    directory, document, _ = evaluation_output
    rows, results = (
        read_csv_rows(directory / "predictions.csv"),
        {result["name"]: result for result in document["results"]},
    )
    for name, result in results.items():
        is_patient, probabilities = zip(
            *((row["label"] == "MDD", float(row["probability MDD"])) for row in rows if row["name"] == name),
            strict=True,
        )
        assert result["pooled"]["auc"] == pytest.approx(roc_auc_score(is_patient, probabilities))
        # The two sites have equal size and prevalence, and their rows alternate in the table.
        assert result["auc"] == pytest.approx(
            np.mean(
                [
                    roc_auc_score(is_patient[site_index::2], probabilities[site_index::2])
                    for site_index in (0, 1)
                ]
            )
        )
        assert result["pooled"]["balanced_accuracy"] == pytest.approx(
            balanced_accuracy_score(is_patient, [probability > 0.5 for probability in probabilities])
        )
    assert len(document["differences"]) == 6
    for difference in document["differences"]:
        assert difference["auc"] == pytest.approx(
            results[difference["first"]]["auc"] - results[difference["second"]]["auc"]
        )


def test_csv_exports_escape_formulas_but_not_negative_numbers(evaluation_output):
    directory = evaluation_output[0]
    assert all(row["subject"].startswith("'@") for row in read_csv_rows(directory / "predictions.csv"))
    assert {"all", "F", "under 30", "'=1+1"} <= {
        row["group"] for row in read_csv_rows(directory / "results.csv")
    }
    assert min(float(row["auc_low"]) for row in read_csv_rows(directory / "differences.csv")) < 0


def test_evaluate_archives_existing_report(evaluation_output):
    assert [path.read_text() for path in evaluation_output[0].glob("earlier/*/*")] == ["an earlier report"]


def test_report_renders_charts_offline(evaluation_output):
    with launch_chromium() as browser:
        browser.get((evaluation_output[0] / "report.html").as_uri())
        wait_until(lambda: has_drawn_all_charts(browser))
        text, titles = get_element_text(browser), get_element_text(browser, "figure h3")
        assert browser.get_log("browser") == []
    assert all(
        title in titles for title in ("Balanced accuracy", "Difference", "ROC", "Calibration", "Confusion")
    )
    assert "Synthetic data" in text and SITES[1] in text and "@0" not in text


@pytest.mark.parametrize("interruption", ["ctrl-c", "kill"])
def test_interrupted_evaluate_leaves_no_workers_or_scratch_files(eeg_cohort, tmp_path, interruption):
    (scratch_directory := tmp_path / "scratch").mkdir()
    arguments = ["evaluate", eeg_cohort, "--out", tmp_path / "out", "--rounds", "10000", "--workers", "2"]
    environment = os.environ | {"TMPDIR": str(scratch_directory)}
    with psutil.Popen(
        [*FEDMDD_COMMAND, *arguments], stderr=subprocess.PIPE, env=environment, process_group=0
    ) as process:
        try:
            wait_until(lambda: len(list(scratch_directory.glob("*/*/site-1"))) == 2)  # both workers train
            children = process.children()
            os.killpg(process.pid, signal.SIGINT) if interruption == "ctrl-c" else process.kill()
            stderr = process.communicate(timeout=60)[1]
        finally:
            if process.poll() is None:
                process.kill()
    assert interruption == "kill" or b"Traceback" not in stderr
    wait_until(
        lambda: not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children),
        20,
    )
    assert not list(scratch_directory.glob("fedmdd-*"))


@pytest.mark.parametrize(
    ("options", "exit_status", "expected_message"),
    [
        (["--modes", "central"], 2, "--modes"),
        (["--modes", "pooled", "--strategies", "all"], 2, "--strategies"),
        (["--scheme", "site", "--sites", "3"], 2, "--sites"),
        (["--folds", "17"], 1, "Use --folds 16"),
    ],
)
def test_evaluate_rejects_invalid_options_with_remedy(
    eeg_cohort, tmp_path, options, exit_status, expected_message
):
    assert (
        expected_message
        in run_fedmdd("evaluate", eeg_cohort, "--out", tmp_path, *options, expected_status=exit_status).stderr
    )


def test_evaluate_rejects_output_inside_data_directory(eeg_cohort):
    assert (
        "never written to"
        in run_fedmdd("evaluate", eeg_cohort, "--out", eeg_cohort / "out", expected_status=1).stderr
    )
    assert not (eeg_cohort / "out").exists()


def test_multiclass_evaluation_has_one_roc_curve_per_class(eeg_cohort, linear_study, tmp_path):
    study = linear_study.copy_with_changes(target="phq9")
    evaluation = evaluate(eeg_cohort, out=tmp_path, study=study, folds=2, modes=["pooled"], workers=1)
    result = evaluation.to_json()["results"][0]
    assert len(result["roc"]) == 5 and result["recall"] == pytest.approx(result["balanced_accuracy"])
    assert "macro averages" in (tmp_path / "report.html").read_text()


def test_reproduce_reports_leaking_window_split_separately(eeg_cohort, tmp_path):
    study = load_study("gupta-2024").copy_with_changes(model={"units": 4}, federation={"rounds": 1})
    evaluation = reproduce(eeg_cohort, out=tmp_path, study=study, sites=2, folds=2, workers=1)
    models = [f"{encoder} on EEG" for encoder in ("bilstm", "lstm", "cnn")]
    modes = ("pooled", "federated, iid", "federated, size-skew")
    assert [result["name"] for result in evaluation.to_json()["results"]] == [
        f"{model}, {mode}" for model in models for mode in modes
    ]
    assert len({predictions.probabilities.tobytes() for predictions in evaluation.predictions.values()}) == 9
    leaking_results, rows = (
        evaluation.to_json()["leaking"]["window_split"],
        read_csv_rows(tmp_path / "paper.csv"),
    )
    assert [float(row["LEAKING: by window"]) for row in rows] == [
        round(result["window_accuracy"], 3) for result in leaking_results
    ]
    assert "The window split LEAKS" in (tmp_path / "report.html").read_text()
