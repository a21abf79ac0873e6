"""The survey job, on synthetic sites with planted data problems."""

import shutil

import numpy as np
import pytest

from fedmdd_client.governance.policy import Policy, write_policy
from fedmdd_client.governance.split_assignment import read_participant_entries
from fedmdd_common.config.job import JobSettings
from fedmdd_common.config.study import Study
from fedmdd_common.protocol.messages import Packet
from fedmdd_common.signals.eeg.settings import TEN_TWENTY_CHANNELS
from fedmdd_server.jobs import get_job_runner
from fedmdd_server.jobs.export import build_run_files
from support.federations import (
    create_federation_from_rows,
    get_message_step,
    load_run_model,
    read_exported_json,
)
from support.hospitals import apply_amplifier_filters, write_eeg
from support.jobs import queue_score_job

STUDY = Study().copy_with_changes(
    classes=["HC", "MDD"],
    model={"encoder": "linear"},
    training={"windows_per_subject": 2},
    federation={"rounds": 1, "gather_seconds": 0},
)


def write_site_recordings(directory, *, with_problems):
    """Write EEG files for the sites a to d, and return the rows of their subject tables by site name.

    With `with_problems`, b has a 30 Hz low-pass filter, c and d lack Pz, patients are older, and d has a
    duplicate of a patient of a.
    """
    rng, rows_by_site = np.random.default_rng(0), {}
    for site in "abcd":
        electrodes, rows_by_site[site] = (
            [name for name in TEN_TWENTY_CHANNELS if name != "Pz" or site < "c" or not with_problems],
            [],
        )
        (directory / site).mkdir()
        for index in range(14):
            eeg = apply_amplifier_filters(
                rng.normal(0, 20, (len(electrodes), 1536))
                + rng.normal(0, 30, (len(electrodes), 1)) * np.sin(np.arange(1536) / 2),
                128,
                None,
                30 if with_problems and site == "b" else 0,
            )
            path = write_eeg(directory / site / f"secret-file-{index}.edf", eeg, electrodes, 128)
            row = {"subject": f"secret-{site}{index}", "label": ("HC", "MDD")[index % 2], "eeg": path.name}
            age = int(rng.integers(25, 55)) + (25 if with_problems and index % 2 else 0)
            rows_by_site[site].append(row | {"age": age, "sex": "FM"[index // 2 % 2]})
    if with_problems:
        shutil.copy(directory / "a" / "secret-file-1.edf", directory / "d" / "other-name.edf")
        rows_by_site["d"].append(
            rows_by_site["a"][1] | {"subject": "secret-other-id", "eeg": "other-name.edf"}
        )
    return rows_by_site


@pytest.fixture(scope="module")
def flawed_federation(tmp_path_factory):
    """A four-site federation with data problems, and its subject table rows by site name.

    Site b has a low-pass filter, c and d lack Pz, patients are older, and a and d share a recording.
    """
    directory = tmp_path_factory.mktemp("planted")
    rows_by_site = write_site_recordings(directory, with_problems=True)
    return create_federation_from_rows(directory, rows_by_site, STUDY), rows_by_site


def test_survey_reports_the_planted_problems(flawed_federation):
    run = flawed_federation[0].run(job="survey")
    survey, headline = read_exported_json(run, "survey.json"), get_job_runner(run).format_headline(run)
    assert "low-pass filter: from 28 to 42 Hz at 1, none below 42 Hz at 3" in headline
    assert "2 of the sites lack the EEG electrode Pz, so the study omits it" in headline
    assert "Confound of age, within sites" in headline and "MDD subjects are older" in headline
    assert "share a recording with another site" in headline
    assert (survey["subjects"], survey["cohort"]["flow"]["listed"]) == (56, 57)
    assert survey["signals"][0]["inputs"] == [name for name in TEN_TWENTY_CHANNELS if name != "Pz"]
    assert not any(
        b"secret" in content.replace(b"secrets", b"")
        for name, content in build_run_files(run).items()
        if name != "report.html"
    )


def test_survey_table_one_without_noise_matches_the_pooled_tables(flawed_federation):
    local_federation, rows_by_site = flawed_federation
    columns = read_exported_json(local_federation.run_without_noise("survey"), "survey.json")["cohort"][
        "table_one"
    ]
    for column in columns[:2]:
        class_rows = [
            row for rows in rows_by_site.values() for row in rows[:14] if row["label"] == column["name"]
        ]
        ages = [row["age"] for row in class_rows]
        assert column["subjects"] == len(class_rows)
        assert column["details"]["age"] == pytest.approx(
            {"known": 28, "mean": np.mean(ages), "deviation": np.std(ages, ddof=1)}, abs=1e-3
        )
        assert column["details"]["sex"]["mean"] == pytest.approx(
            np.mean([row["sex"] == "F" for row in class_rows]), abs=1e-3
        )


def test_cross_site_duplicate_counts_once_and_server_sees_no_matching_tags(flawed_federation):
    local_federation, relayed_tags = flawed_federation[0], []

    def intercept_message(site, message, get_reply):
        reply = get_reply()
        if get_message_step(message) == "roster" and (body := Packet.from_record(reply.content).body):
            relayed_tags.append({body[start : start + 8] for start in range(0, len(body), 8)})
        return reply

    run = local_federation.run(intercept_message)
    assert sum(load_run_model(run).card.subjects.values()) == 56
    assert "secret-other-id" not in read_participant_entries(
        local_federation.nodes[3].get_run_directory(run.id) / "roles.json"
    )
    assert [len(tags) for tags in relayed_tags] == [64] * 4 and len(set().union(*relayed_tags)) == 4 * 64


def test_survey_has_no_advice_and_a_stable_fingerprint_for_valid_data(tmp_path):
    rows_by_site = write_site_recordings(tmp_path, with_problems=False)
    local_federation = create_federation_from_rows(tmp_path, rows_by_site, STUDY)
    first_survey, second_survey = (
        read_exported_json(local_federation.run(job="survey", seed=seed), "survey.json") for seed in (0, 1)
    )
    assert first_survey["advice"] == []
    assert first_survey["cohort"]["fingerprint"] == second_survey["cohort"]["fingerprint"]

    for index in range(14):
        (tmp_path / "d" / f"secret-file-{index}.edf").write_bytes(b"damaged %d" % index)
    (tmp_path / "a" / "secret-file-0.edf").unlink()
    survey = read_exported_json(local_federation.run(job="survey"), "survey.json")
    flow = survey["cohort"]["flow"]
    assert (survey["subjects"], flow["unusable_recordings"]) == (41, 15)
    assert sum(filter(None, flow["unusable"].values())) >= 14
    assert flow["absent"] == {}
    assert "Too few subjects can take part at d." in [advice["finding"] for advice in survey["advice"]]
    assert survey["cohort"]["fingerprint"] != first_survey["cohort"]["fingerprint"]


def test_survey_finishes_for_a_study_that_cannot_train(flawed_federation):
    run = flawed_federation[0].run(job="survey", eeg={"channels": ["Pz", "O1"]})
    survey, headline = read_exported_json(run, "survey.json"), get_job_runner(run).format_headline(run)
    assert survey["cohort"]["flow"]["unusable"]["lacking"] == 28
    assert "2 of the sites lack the EEG electrode Pz, which the study names" in headline
    assert "2 sites can train on it, and an aggregation needs 3" in headline
    assert survey["cohort"]["table_one"][-1]["subjects"] == 0  # too few sites to hide their counts


def test_policy_can_disable_duplicate_matching(tmp_path):
    local_federation = create_federation_from_rows(
        tmp_path, write_site_recordings(tmp_path, with_problems=True), STUDY
    )
    write_policy(local_federation.nodes[0].policy_file, Policy(find_shared_recordings=False))
    assert read_exported_json(local_federation.run(job="survey"), "survey.json")["subjects"] == 57


def test_score_job_keeps_a_cross_site_duplicate_at_one_site(tmp_path):
    rows_by_site = write_site_recordings(tmp_path, with_problems=False)
    rows_by_site["d"] += [
        row | {"subject": f"copy-{index}", "eeg": tmp_path / "a" / row["eeg"]}
        for index, row in enumerate(rows_by_site["a"])
    ]
    local_federation = create_federation_from_rows(tmp_path, rows_by_site, STUDY)
    model = load_run_model(local_federation.run(job=JobSettings(test=False)))
    assert sum(model.card.subjects.values()) == 56
    scoring_run = queue_score_job(local_federation.server.store, model, STUDY)
    evaluation = read_exported_json(local_federation.execute_queued_run(scoring_run), "evaluation.json")
    assert (evaluation["subjects"], evaluation["cohort"]["flow"]["usable"]) == (
        model.card.subjects["test"],
        56,
    )
