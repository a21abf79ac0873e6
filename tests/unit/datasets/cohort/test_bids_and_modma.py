"""Reading of MODMA and BIDS datasets, tested on synthetic files that follow their published descriptions."""

import json

import openpyxl
import pytest

from fedmdd.api.data_check.result import check_data
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.datasets.cohort.write import write_cohort
from fedmdd_common.errors import FedmddError
from support.recordings import embed_in_egi_net, generate_eeg, write_edf, write_matlab, write_text, write_wav

EEG_3_DIRECTORY, EEG_128_DIRECTORY = (
    "EEG_3channels_resting_lanzhou_2015",
    "EEG_128channels_resting_lanzhou_2015",
)
AUDIO_DIRECTORY, ERP_DIRECTORY = "audio_lanzhou_2015", "EEG_128channels_ERP_lanzhou_2015"


def create_modma_directory(directory, *subjects):
    """Create and return `directory`, with a MODMA workbook that lists the (id, label) pairs `subjects`."""
    workbook = openpyxl.Workbook()
    headers = ["subject id", "type", "age", "gender", "education\uff08years\uff09", "PHQ-9", "CTQ-SF", "LES"]
    workbook.active.append([*headers, None, None])
    for subject_id, label in subjects:
        workbook.active.append(
            [subject_id, label, 30, "F", 16, 21 if label == "MDD" else 2, 40, -7, None, "legend"]
        )
    workbook.active.append([None] * 9 + ["PHQ-9: Patient Health Questionnaire"])
    directory.mkdir(parents=True)
    workbook.save(directory / f"subjects_information_{directory.name}.xlsx")
    (directory / "Methodology.pdf").touch()
    return directory


@pytest.fixture(scope="module")
def modma_root(tmp_path_factory):
    """A directory with MODMA's four downloads, including corrupt and unlisted recordings."""
    root = tmp_path_factory.mktemp("modma")
    eeg_3_directory = create_modma_directory(root / EEG_3_DIRECTORY, (2010001, "MDD"), ("02020001", "HC"))
    for seed, subject_id in enumerate(["02010001", "02020001", "02030009"]):
        write_text(eeg_3_directory / f"{subject_id}_still.txt", generate_eeg(seed))
    (eeg_3_directory / "02020001_again.txt").write_text("<html>Not found</html>")
    (eeg_3_directory / "ReadMe.txt").write_text("Recorded in 2015.")
    eeg_128_directory = create_modma_directory(
        root / "unzipped" / EEG_128_DIRECTORY, (2010002, "MDD"), (2010008, "MDD"), (2010021, "MDD")
    )
    names = [
        "02010002rest 20150416 1017..mat",
        "02010008_rest 20150619 1653.mat",
        "02010021 20150805 1730.mat.mat",
    ]
    for seed, name in enumerate(names, 10):
        write_matlab(eeg_128_directory / name, generate_eeg(seed))
    audio_directory = create_modma_directory(root / AUDIO_DIRECTORY, ("02010002", "MDD"), (2010004, "MDD"))
    for seed, name in enumerate(["02010002/01.wav", "02010002/02.wav", "02010004/01.wav"]):
        write_wav(audio_directory / name, seed)
    (audio_directory / "02010004/02.wav").write_bytes(b"\1\2" * 9000)
    (create_modma_directory(root / ERP_DIRECTORY, (2010002, "MDD")) / "02010002erp.raw").touch()
    return root


def test_check_data_merges_modma_directories_under_one_parent(modma_root):
    check = check_data(modma_root, Study())
    actual = {
        subject["id"]: (subject["label"], subject["eeg_seconds"], subject["audio_seconds"])
        for subject in check.to_json()["subjects"]
    }
    assert actual == {
        "02010001": ("MDD", 12, 0),
        "02010002": ("MDD", 12, 4),
        "02010004": ("MDD", 0, 2),
        "02010008": ("MDD", 12, 0),
        "02010021": ("MDD", 12, 0),
        "02020001": ("HC", 12, 0),
    }
    errors = {problem.subject: problem.message for problem in check.problems if problem.severity == "error"}
    assert errors.keys() == {"02010004", "02020001", "02030009"}
    assert "not columns of numbers" in errors["02020001"]
    assert "no RIFF header" in errors["02010004"]
    assert errors["02030009"] == "has no label."  # the label is not inferred from the id's prefix


@pytest.mark.parametrize(
    ("directory", "expected_count"),
    [(EEG_3_DIRECTORY, 3), (f"unzipped/{EEG_128_DIRECTORY}", 3), (AUDIO_DIRECTORY, 2)],
)
def test_read_cohort_reads_a_single_modma_directory(modma_root, directory, expected_count):
    subjects = read_cohort(modma_root / directory).subjects
    assert len(subjects) == expected_count
    assert (subjects[0].label, subjects[0].scores["phq9"], subjects[0].sex, subjects[0].age) == (
        "MDD",
        21,
        "F",
        30,
    )


def test_check_data_reads_the_modma_bids_release(tmp_path):
    root = tmp_path / "EEG_LZU_2015_2_resting state"
    for number in (1, 2):
        path = root / f"sub-00{number}/eeg/sub-00{number}_task-Resting-state_eeg.EDF"
        write_edf(
            path,
            embed_in_egi_net(generate_eeg(number))[:128],
            names=[f"E{channel_number}" for channel_number in range(1, 129)],
        )
    (root / "participants.tsv").write_text(
        "participant_id\tgender\t\tage\tgroup\nsub-001\t\tf\t18\t\tMDD\nsub-002\tm\tn/a\tHC\n"
    )
    check = check_data(tmp_path, Study())
    actual = [
        (prepared.subject.id, check.get_class_name(prepared), prepared.subject.age)
        for prepared in check.people
    ]
    assert actual == [("sub-001", "MDD", 18), ("sub-002", "HC", None)]


def test_read_bids_skips_a_row_with_ambiguous_column_alignment(tmp_path):
    (tmp_path / "participants.tsv").write_text("participant_id\tage\tgroup\nsub-1\t\tMDD\nsub-2\t\t\t1\n")
    cohort = read_cohort(tmp_path)
    assert [(subject.id, subject.label) for subject in cohort.subjects] == [("sub-1", "MDD")]
    assert "row 3" in cohort.problems[0].message


def test_read_bids_selects_the_resting_task_of_every_session(tmp_path):
    names = [
        "ses-1/eeg/sub-01_task-rest_eeg.edf",
        "ses-2/eeg/sub-01_task-rest_eeg.bdf",
        "eeg/sub-01_task-go_eeg.edf",
    ]
    paths = [tmp_path / "sub-01" / name for name in names]
    for path in paths:
        path.parent.mkdir(parents=True)
        path.touch()
    (tmp_path / "participants.tsv").write_text("participant_id\tgroup\n1\tHC\n")
    assert [(subject.id, subject.recordings) for subject in read_cohort(tmp_path).subjects] == [
        ("sub-01", {"eeg": (*paths[:2],)})
    ]
    (tmp_path / "data-settings.toml").write_text('bids_task = "go"')
    assert read_cohort(tmp_path).subjects[0].recordings == {"eeg": (paths[2],)}
    (tmp_path / "data-settings.toml").write_text('bids_task = "sleep"')
    with pytest.raises(FedmddError, match="has the tasks go, rest"):
        read_cohort(tmp_path)


def write_and_check_bids(root, files):
    """Write a two-subject BIDS dataset and `files` (text or JSON by path), and return its data check."""
    for number in (1, 2):
        write_edf(root / f"sub-{number}/eeg/sub-{number}_task-rest_eeg.edf", generate_eeg(number))
    for name, content in (
        {"participants.tsv": "participant_id\tgroup\nsub-1\tHC\nsub-2\tMDD\n"} | files
    ).items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return check_data(root, Study())


def test_read_bids_applies_sidecar_levels_and_phenotype_tables(tmp_path):
    levels = {"1": "Healthy group", "2": {"Description": "Patients with major depressive disorder (DSM-5)"}}
    files = {
        "participants.tsv": "participant_id\tgroup\tsex\nsub-1\t1\t0\nsub-2\t2\t1\n",
        "participants.json": {"group": {"Levels": levels}, "sex": {"Levels": {"0": "female", "1": "male"}}},
        "phenotype/bdi.tsv": "participant_id\ttotal\ttype\nsub-1\t3\t1\nsub-2\t30\t0\n",
    }
    check = write_and_check_bids(tmp_path, files)
    actual = [
        (check.get_class_name(prepared), prepared.subject.sex, prepared.subject.scores.get("bdi"))
        for prepared in check.people
    ]
    assert actual == [("HC", "F", 3), ("MDD", "M", 30)]
    assert {problem.severity for problem in check.problems} == {"note"}


def test_bids_sidecars_are_inherited_and_copied_by_write_cohort(tmp_path):
    files = {
        "task-rest_eeg.json": {"EEGReference": "linked mastoids", "SamplingFrequency": 250},
        "task-rest_events.json": {"value": {"Levels": {"20": "eyes open", "30": "eyes closed"}}},
        "sub-1/eeg/sub-1_task-rest_eeg.json": {"EEGReference": "Cz"},
        "sub-2/eeg/sub-2_task-rest_events.tsv": "onset\tduration\tvalue\n0\tn/a\t20\n4\tn/a\t30\n",
    }
    check = write_and_check_bids(tmp_path / "bids", files)
    write_cohort(check.cohort.subjects, tmp_path / "copy", source=check.cohort, copy=True)
    for subjects in (check.people, check_data(tmp_path / "copy", Study()).people):
        assert [
            (subject.setup["eeg"]["reference"], subject.usable_seconds["eeg"]) for subject in subjects
        ] == [
            ("CZ", 12),
            ("LE", 8),
        ]
    changed_check = write_and_check_bids(
        tmp_path / "bids", {"sub-1/eeg/sub-1_channels.tsv": "name\tstatus\nFp2\tbad\n"}
    )
    assert "marks the channel Fp2 as bad" in changed_check.problems[0].message


def test_check_data_reports_an_unfetched_datalad_file(tmp_path):
    write_and_check_bids(tmp_path, {})
    (path := tmp_path / "sub-1/eeg/sub-1_task-rest_eeg.edf").unlink()
    path.symlink_to("../../.git/annex/objects/aa/bb/MD5E-s1--0.edf")
    assert "datalad get" in check_data(tmp_path, Study()).problems[0].message


def test_check_data_rejects_recordings_whose_sidecar_says_eyes_open(tmp_path):
    check = write_and_check_bids(
        tmp_path, {"task-rest_eeg.json": {"TaskDescription": "Resting state, eyes open"}}
    )
    assert not check.people and "eeg.eyes" in check.problems[0].message
