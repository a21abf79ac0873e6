"""Regression on a questionnaire score. The data is synthetic."""

import numpy as np
import pytest

import fedmdd
from fedmdd_common.config.job import JobSettings
from fedmdd_server.jobs.export import export_run
from support.commands import FULL_SIZE
from support.covariates import TABLE_COLUMNS, TABLE_STUDY, generate_site_rows
from support.federations import (
    create_federation_from_rows,
    load_run_model,
    read_exported_json,
    write_subject_rows,
)

REGRESSION_STUDY = TABLE_STUDY.copy_with_changes(
    target="phq9", task="score", classes=[], federation={"rounds": 15}
)


@pytest.mark.parametrize("effect", [1, 0])
def test_regression_beats_the_site_mean_only_with_a_signal(tmp_path, effect):
    fedmdd.synthesize(
        tmp_path,
        subjects=240 if FULL_SIZE else 120,
        hospitals=3,
        effect=effect,
        eeg_seconds=20,
        audio_files=0,
    )
    study = {"target": "phq9", "task": "score"} | ({} if FULL_SIZE else {"model": {"encoder": "linear"}})
    evaluation = fedmdd.evaluate(
        tmp_path,
        study=study,
        scheme="site",
        folds=3,
        modes=["federated"],
        rounds=None if FULL_SIZE else 10,
        workers=1,
        out=tmp_path.with_name(f"out-{effect}"),
    )
    result = evaluation.results[0]
    print(
        effect,
        {
            name: result.get_estimate(name)
            for name in (*result.headline_names, "error_reduction", "weighted_kappa")
        },
    )
    assert (result.intervals["error_reduction"][0] > 0) == bool(effect)
    assert (result.intervals["correlation"][0] > 0) == bool(effect)


def test_federation_trains_validates_and_predicts_with_regression(tmp_path):
    local_federation = create_federation_from_rows(
        tmp_path, generate_site_rows(60, effect=2), REGRESSION_STUDY, table_columns=TABLE_COLUMNS
    )
    evaluation = read_exported_json(
        local_federation.run(job=JobSettings(name="evaluate", folds=3)), "evaluation.json"
    )
    model_result, _, baseline_result = evaluation["results"]
    assert (
        model_result["intervals"]["error_reduction"][0]
        > 0
        > baseline_result["intervals"]["error_reduction"][0]
    )
    assert evaluation["differences"][1]["intervals"]["mean_absolute_error"][1] < 0

    run = local_federation.run()
    export_run(run, tmp_path / "run")
    assert "mean absolute error" in load_run_model(run).card.text()
    assert "Mean absolute error" in (tmp_path / "run" / "report.html").read_text()
    rows, model = generate_site_rows(100, effect=2, seed=1)["north"], fedmdd.load_model(tmp_path / "run")
    predictions = model.predict_folder(write_subject_rows(tmp_path / "new", rows))
    estimates, true_scores = np.array([(predictions[row["subject"]].estimate, row["phq9"]) for row in rows]).T
    assert np.abs(estimates - true_scores).mean() < 0.75 * np.abs(true_scores - true_scores.mean()).mean()
    values = {name: value for name, value in rows[0].items() if name.startswith("lab.")}
    assert model.predict(table=values).estimate == pytest.approx(estimates[0], abs=1e-4)
    assert 2.7 * model.to_keras()(model.windows(table=values)).numpy().item() == pytest.approx(
        estimates[0], abs=1e-3
    )
