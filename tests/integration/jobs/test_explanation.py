"""Feature attribution of trained models. The EEG is synthetic noise, plus an oscillation in patients."""

import numpy as np
import pytest

import fedmdd
from fedmdd_common.config.study import Study
from fedmdd_common.inference.attribution import build_cohort_explanation, compute_attribution_sums
from fedmdd_common.signals.eeg.settings import TEN_TWENTY_CHANNELS
from fedmdd_server.jobs.export import build_run_files, export_run
from support.commands import FULL_SIZE, run_fedmdd
from support.covariates import TABLE_COLUMNS, TABLE_STUDY, generate_site_rows
from support.federations import create_federation_from_rows, load_run_model
from support.hospitals import write_eeg

EEG_STUDY = Study().copy_with_changes(
    classes=["HC", "MDD"], model={"units": 4}, federation={"rounds": 4, "gather_seconds": 0}
)


def train_with_planted_oscillation(directory, frequency_hz, electrodes, *, shuffle_labels=False):
    """Train on synthetic EEG at three sites in `directory`, and return the run.

    Patients have an added sinusoid near `frequency_hz` on `electrodes`. With `shuffle_labels`, the labels are
    independent of that sinusoid.
    """
    rng, rows_by_site, time = np.random.default_rng(frequency_hz), {}, np.arange(12 * 128) / 128
    for site in "abc":
        (directory / site).mkdir(parents=True)
        rows_by_site[site] = []
        for index, label in enumerate(rng.permutation(24) % 2 if shuffle_labels else np.arange(24) % 2):
            eeg = rng.normal(0, 20, (19, len(time))) * rng.uniform(0.8, 1.2, (19, 1))
            eeg += 12 * np.sin(
                2 * np.pi * 3 * time + np.arange(19)[:, None]
            )  # or it is left out as white noise
            for name in electrodes:
                eeg[TEN_TWENTY_CHANNELS.index(name)] += (
                    index % 2 * 12 * np.sin(2 * np.pi * (frequency_hz + rng.normal(0, 0.3)) * time)
                )
            path = write_eeg(directory / site / f"{index}.edf", eeg, TEN_TWENTY_CHANNELS, 128)
            rows_by_site[site].append({"subject": index, "label": label, "eeg": path.name})
    return create_federation_from_rows(directory, rows_by_site, EEG_STUDY).run()


@pytest.mark.parametrize(
    ("frequency_hz", "band", "electrodes"),
    [(6, "theta", {"F3", "F7"}), *([(10, "alpha", {"O1", "O2"}), (16, "beta", {"C4"})] if FULL_SIZE else [])],
)
def test_explanation_ranks_the_planted_band_and_electrodes_first(tmp_path, frequency_hz, band, electrodes):
    run = train_with_planted_oscillation(tmp_path, frequency_hz, sorted(electrodes))
    explanation = load_run_model(run).card.explanation
    top_findings = explanation.findings[: len(electrodes)]
    assert {(finding.family, finding.place) for finding in top_findings} == {
        (band, name) for name in electrodes
    }
    assert explanation.families[0].family == band and "higher in MDD" in top_findings[0].evidence
    assert explanation.signals == pytest.approx({"eeg": 1})
    assert f'aria-label="{band.capitalize()}"' in build_run_files(run)["report.html"].decode()

    export_run(run, tmp_path / "run")
    run_fedmdd(
        "predict", tmp_path / "run", "--eeg", tmp_path / "a" / "1.edf", "--explain", tmp_path / "page.html"
    )
    assert f"<td>{band} at {top_findings[0].place}</td>" in (tmp_path / "page.html").read_text()


def test_explanation_has_no_findings_with_shuffled_labels(tmp_path):
    run = train_with_planted_oscillation(tmp_path, 6, ["F3", "F7"], shuffle_labels=True)
    explanation = load_run_model(run).card.explanation
    assert not (explanation.findings or explanation.maps or explanation.signals)
    assert b"nothing is claimed" in build_run_files(run)["report.html"]


@pytest.fixture(scope="module")
def table_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("table")
    return load_run_model(
        create_federation_from_rows(
            directory, generate_site_rows(60), TABLE_STUDY, table_columns=TABLE_COLUMNS
        ).run_without_noise()
    )


def test_explanation_has_a_false_positive_rate_near_one_percent(table_model):
    """Check that 1 to 20 of 1,000 cohorts with no class signal get an explanation with findings.

    At a rate of 1%, the probability of more than 20 is 1/600. The attributions are those of weights that fit
    each cohort's noise.
    """
    rng, sites, false_positive_count = np.random.default_rng(0), np.arange(60) // 20, 0
    for _ in range(1000):
        targets = np.eye(2)[(rng.random(60) < 0.2 + 0.3 * sites).astype(int)]
        window_means = rng.normal(size=(60, 12)) + sites[:, None]
        sums = compute_attribution_sums(np.zeros((60, 2, 12)), window_means, targets, sites)
        sums[0] = sums[1]
        false_positive_count += bool(
            build_cohort_explanation(table_model.fitted, {"table": sums}, {"table": 60}).findings
        )
    assert 0 < false_positive_count <= 20


def test_linear_model_attributions_add_up_to_the_subject_score(table_model, tmp_path):
    assert {finding.family for finding in table_model.card.explanation.findings} == {
        f"lab.{index}" for index in range(4)
    }
    predict = fedmdd.Model(table_model, tmp_path).predict

    def compute_log_odds(**values):
        probabilities = predict(table=values).probabilities
        return np.log(probabilities["MDD"] / probabilities["HC"])

    explanation = predict(table={"lab.0": 2, "lab.7": -1}, explain=True).explanation
    assert explanation.score == pytest.approx(compute_log_odds(**{"lab.0": 2, "lab.7": -1}), abs=1e-4)
    assert explanation.findings[0].family == "lab.0"
    assert explanation.findings[0].value == pytest.approx(
        explanation.score - compute_log_odds(**{"lab.7": -1}), abs=1e-3
    )
