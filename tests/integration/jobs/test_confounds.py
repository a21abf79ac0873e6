"""Confounds that are tested over the whole federation, and the plan's further columns."""

from datetime import date, timedelta

import numpy as np
import pytest

from fedmdd_common.config.plan import AnalysisPlan
from fedmdd_common.config.study import Study
from fedmdd_common.errors import FedmddError
from fedmdd_server.jobs.export import build_run_files
from fedmdd_server.jobs.job import RunRequest
from fedmdd_server.jobs.requests import queue_job
from fedmdd_server.store.plans import set_plan
from support.covariates import TABLE_COLUMNS, TABLE_STUDY, generate_site_rows
from support.federations import (
    FAST_STUDY,
    create_federation,
    create_federation_from_rows,
    load_run_model,
    read_exported_json,
)


def test_husm_filter_is_named_over_four_sites_and_is_on_the_card(tmp_path, real_data):
    card = load_run_model(
        create_federation(tmp_path, real_data / "husm-eeg-19", FAST_STUDY).run()
    ).card.text()
    assert "Confound of EEG low-pass filter: MDD subjects differ" in card
    assert "could not be tested as confounds: age, sex, recording period" in card


@pytest.fixture
def federation(tmp_path):
    """Sites whose patients are older, often medicated, and recorded earlier at some and later at another."""
    rng, rows_by_site = np.random.default_rng(0), generate_site_rows(patient_age_offset=25)
    for site_index, rows in enumerate(rows_by_site.values()):
        for row in rows:
            is_patient = row["label"] == "MDD"
            day_count = int(rng.integers(100)) + 400 * (is_patient == bool(site_index % 2))
            row["Recording date"] = f"{date(2011, 1, 1) + timedelta(day_count):%d/%m/%Y}"
            row["Medication"] = "yes" if rng.random() < (0.75 if is_patient else 0.25) else "No"
            row["education"] = round(rng.normal(14, 2))
    federation = create_federation_from_rows(tmp_path, rows_by_site, TABLE_STUDY, table_columns=TABLE_COLUMNS)
    set_plan(
        federation.server.store,
        AnalysisPlan(covariates={"Medication": [0, 1], "education": [0, 30]}),
        by="test",
    )
    return federation


def test_card_names_each_confound_and_table_one_has_the_plans_columns(federation):
    run = queue_job(federation.server.store, "train", RunRequest(TABLE_STUDY), by="test")
    federation.execute_queued_run(run, federation.approve_and_retry)
    cohort, files = read_exported_json(run, "summary.json")["cohort"], build_run_files(run)
    for finding in ("age: MDD subjects are older", "recording period: MDD subjects differ"):
        assert f"Confound of {finding}" in files["card.txt"].decode()
    assert "medication" in cohort["tested"] and not cohort["untested"]
    assert cohort["table_one"][-1]["details"]["education"]["mean"] == pytest.approx(14, abs=1.5)
    assert b"Medication, %" in files["report.html"] and b"Education, mean (SD)" in files["report.html"]
    assert not any(
        b"/2011" in content or b"2011-" in content for name, content in files.items() if name != "report.html"
    )


def test_a_column_outside_the_plan_is_refused(federation):
    study = TABLE_STUDY.copy_with_changes(covariates={"hiv": [0, 1]})
    with pytest.raises(FedmddError, match="covariates do not include hiv"):
        queue_job(federation.server.store, "survey", RunRequest(study), by="test")
    with pytest.raises(ValueError, match="lowest, highest"):
        Study(covariates={"dose": [5, 5]})


def test_table_one_suppresses_a_column_that_one_site_has(tmp_path):
    rows_by_site = generate_site_rows()
    for rows in [*rows_by_site.values()][1:]:
        for row in rows:
            row["age"] = ""
    run = create_federation_from_rows(tmp_path, rows_by_site, TABLE_STUDY, table_columns=TABLE_COLUMNS).run()
    details = read_exported_json(run, "summary.json")["cohort"]["table_one"][-1]["details"]
    assert details["age"] is None and details["sex"]
