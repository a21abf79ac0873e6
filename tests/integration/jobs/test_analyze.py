"""Adjusted effects from a federation, against statsmodels on the pooled table and against planted effects."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from statsmodels.stats.multitest import multipletests

import fedmdd
from fedmdd_server.jobs.analyze import load_analysis
from fedmdd_server.jobs.job import RunRequest
from fedmdd_server.jobs.requests import queue_job
from support.commands import FULL_SIZE
from support.covariates import TABLE_COLUMNS, TABLE_STUDY, generate_site_rows, pool_site_rows
from support.federations import create_federation_from_rows, write_subject_rows

EFFECTS = np.repeat([0, 0, 0.5, 1.2], 7)
STUDY = {"signals": ["table"], "table": {"columns": ["m*"]}}


@pytest.mark.parametrize(("target", "interaction"), [("label", None), ("phq9", None), ("label", "sex")])
def test_without_noise_a_federation_equals_statsmodels(tmp_path, target, interaction):
    rows_by_site = generate_site_rows(subjects_per_site=22)
    for row in rows_by_site["east"][::5]:
        row["lab.1"] = ""
    study = TABLE_STUDY.copy_with_changes(
        classes=[], target=target, privacy={"noise": False}, analysis={"interaction": interaction}
    )
    federation = create_federation_from_rows(tmp_path, rows_by_site, study, table_columns=TABLE_COLUMNS)
    analysis = load_analysis(
        federation.execute_queued_run(
            queue_job(federation.server.store, "analyze", RunRequest(study), by="test"),
            federation.approve_and_retry,
        )
    )
    table = (
        pd.DataFrame(pool_site_rows(rows_by_site))
        .replace("", np.nan)
        .assign(label=lambda rows: 1 * (rows.label == "MDD"), female=lambda rows: 1 * (rows.sex == "F"))
    )
    assert len(analysis.effects) == 12
    for effect in analysis.effects:
        data = table.assign(y=table[effect.marker].astype(float))
        fit = smf.ols(f"y ~ {target} + age + female + C(site)", data).fit()
        expected = [fit.params[target], fit.bse[target], fit.pvalues[target], fit.nobs]
        assert [
            effect.raw_estimate,
            effect.raw_standard_error,
            effect.p_value,
            effect.subjects,
        ] == pytest.approx(expected, rel=1e-3, abs=1e-6)
        if target == "label":
            assert effect.estimate == pytest.approx(fit.params[target] / fit.scale**0.5, abs=1e-4)
        if interaction:
            fit = smf.ols("y ~ label * female + age + C(site)", data).fit()
            assert [effect.interaction.raw_estimate, effect.interaction.p_value] == pytest.approx(
                [fit.params["label:female"], fit.pvalues["label:female"]], abs=1e-4
            )
    expected = multipletests([effect.p_value for effect in analysis.effects], method="fdr_bh")[1]
    assert [effect.q_value for effect in analysis.effects] == pytest.approx(expected)


def write_markers(directory, seed, effects, site_spread=0):
    """Write 65 synthetic subjects at 3 sites, whose markers differ in unit, site and age, with `effects`."""
    rng, rows = np.random.default_rng(seed), []
    offsets, site_effects = (
        rng.normal(0, 0.4, (3, len(effects))),
        effects + site_spread * np.array([[-1], [0], [1]]),
    )
    for index in range(65):
        is_patient, site = rng.random() < 0.35 + index % 3 * 0.15, index % 3
        age = round(rng.normal(45 + 4 * is_patient, 9))
        values = rng.normal(size=len(effects)) + offsets[site] + is_patient * site_effects[site] + age / 40
        row = {
            "subject": index + 1,
            "label": "MDD" if is_patient else "HC",
            "site": site,
            "age": age,
            "sex": rng.choice(["F", "M"]),
        }
        rows.append(
            row | {f"m{column:02}": value * 10.0 ** (column % 4 - 2) for column, value in enumerate(values)}
        )
    directory.mkdir()
    write_subject_rows(directory, rows)
    return directory


def test_intervals_with_noise_cover_and_are_barely_wider(tmp_path):
    """Each trial has 28 independent markers, so 20 trials give the coverage a standard error of 0.01."""
    is_covered, width_ratios = [], []
    for seed in range(100 if FULL_SIZE else 20):
        data = write_markers(tmp_path / str(seed), seed, EFFECTS)
        intervals = np.array([effect.ci95 for effect in fedmdd.analyze(data, study=STUDY).effects])
        is_covered.append((intervals[:, 0] < EFFECTS) & (intervals[:, 1] > EFFECTS))
        if seed % 4 == 0:
            exact = fedmdd.analyze(data, study=STUDY | {"privacy": {"noise": False}})
            width_ratios.append(np.diff(intervals) / np.diff([effect.ci95 for effect in exact.effects]))
    print(f"Coverage {np.mean(is_covered):.3f}, and width ratio {np.mean(width_ratios):.3f}")
    assert np.mean(is_covered) >= 0.92 and np.mean(width_ratios) <= 1.15


def test_false_discovery_rate_holds_without_any_effect(tmp_path):
    """The rate is then that of any finding. Its limit is 0.05 plus three standard errors."""
    trial_count = 300 if FULL_SIZE else 20
    analyses = [
        fedmdd.analyze(write_markers(tmp_path / str(seed), seed, 0 * EFFECTS), study=STUDY)
        for seed in range(trial_count)
    ]
    rate = np.mean([bool(analysis.list_findings()) for analysis in analyses])
    p_values = np.array([effect.p_value for analysis in analyses for effect in analysis.effects])
    print(f"False discovery rate {rate:.3f}, and p < 0.05 in {np.mean(p_values < 0.05):.3f}")
    assert rate <= 0.05 + 3 * (0.05 * 0.95 / trial_count) ** 0.5 and np.mean(p_values < 0.05) < 0.08


def test_heterogeneity_is_high_only_if_the_sites_effects_differ(tmp_path):
    analyses = (
        fedmdd.analyze(write_markers(tmp_path / str(spread), 0, EFFECTS, spread), study=STUDY)
        for spread in (0, 1.5)
    )
    alike, different = (np.mean([effect.i_squared for effect in analysis.effects]) for analysis in analyses)
    assert alike < 0.4 and different > 0.7


def test_a_small_cohort_with_many_markers_fits_the_default_policy(tmp_path):
    rng, rows_by_site = np.random.default_rng(0), generate_site_rows()
    for rows in rows_by_site.values():
        del rows[::2]
        for row in rows:
            row.update({f"m{index}": rng.normal() for index in range(100)})
    federation = create_federation_from_rows(tmp_path, rows_by_site, TABLE_STUDY, table_columns=["*"])
    run = queue_job(
        federation.server.store, "analyze", RunRequest(TABLE_STUDY.copy_with_changes(**STUDY)), by="test"
    )
    assert len(load_analysis(federation.execute_queued_run(run, federation.approve_and_retry)).effects) >= 100
    assert 1500 < run.compute_epsilon_spent() < 2400
