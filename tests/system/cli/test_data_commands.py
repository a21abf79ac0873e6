"""The `fedmdd data` commands: synth, split, check and init."""

import csv
import json
from pathlib import Path

import pytest

from fedmdd_common.datasets.cohort.draft import draft_table
from fedmdd_common.datasets.cohort.read import read_cohort
from support.commands import run_fedmdd
from support.recordings import check_subject_rows, generate_eeg, write_edf, write_wav


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


def test_split_of_synthetic_data_writes_independent_sites_and_leaves_source_unchanged(tmp_path):
    data_directory, sites_directory = tmp_path / "data", tmp_path / "sites"
    run_fedmdd(
        "data",
        "synth",
        data_directory,
        "--subjects",
        6,
        "--eeg-seconds",
        12,
        "--audio-files",
        2,
        "--audio-seconds",
        2,
    )
    original_times = get_modification_times(data_directory)
    assert (
        "fewer usable subjects"
        in run_fedmdd(
            "data", "split", data_directory, "--sites", 7, "--out", sites_directory, expected_status=1
        ).stderr
    )
    run_fedmdd("data", "split", data_directory, "--sites", 3, "--out", sites_directory)
    assert get_modification_times(data_directory) == original_times
    data_directory.rename(tmp_path / "gone")
    assert sorted(path.name for path in sites_directory.iterdir()) == ["site-1", "site-2", "site-3"]
    report = json.loads(run_fedmdd("data", "check", sites_directory / "site-2", "--json").stdout)
    assert report["synthetic"]
    labels_and_durations = sorted(
        (subject["label"], subject["eeg_seconds"], subject["audio_seconds"]) for subject in report["subjects"]
    )
    assert labels_and_durations == [("HC", 12, 4), ("MDD", 12, 4)]


def test_split_by_site_column_needs_no_site_count_and_prints_site_names(tmp_path):
    data_directory, rows = tmp_path / "data", ["subject,label,eeg,site"]
    for index, site in enumerate(["York", "York", "Bath", "Bath"]):
        eeg_path = write_edf(data_directory / f"{index}.edf", generate_eeg(index))
        rows.append(f"p{index},{index % 2},{eeg_path.name},{site}")
    (data_directory / "subjects.csv").write_text("\n".join(rows))
    split_arguments = ("data", "split", data_directory, "--out", tmp_path / "sites")
    assert "give the number of sites" in run_fedmdd(*split_arguments, expected_status=2).stderr
    assert (
        "omit it" in run_fedmdd(*split_arguments, "--scheme", "site", "--sites", 3, expected_status=2).stderr
    )
    stdout = run_fedmdd(*split_arguments, "--scheme", "site").stdout
    assert "site-1 (Bath): 1 HC, 1 MDD" in stdout and "site-2 (York)" in stdout


def test_check_lists_problems_and_escapes_html(tmp_path):
    data_directory, page_path = tmp_path / "data", tmp_path / "check.html"
    write_edf(data_directory / "a.edf", generate_eeg())
    check_subject_rows(
        data_directory, [("<img src=x onerror=alert(1)>", "<u>sick", "a.edf"), ("[bold]b", "HC", "<i>.edf")]
    )
    stdout = run_fedmdd("data", "check", data_directory, "--html", page_path).stdout
    assert "error: <i>.edf ([bold]b): does not exist." in stdout
    assert "1 usable subjects: 0 HC, 1 <u>sick." in stdout
    html = page_path.read_text()
    assert "&lt;img src=x" in html and "12.0 of 12.0 s" in html
    assert not any(
        tag in html for tag in ("<img src=x", "u003cimg", "<u>sick", "u003cu", "<i>.edf", "<script src")
    )
    run_fedmdd("data", "check", data_directory, "--html", data_directory / "check.html", expected_status=2)
    (data_directory / "a.edf").unlink()
    report = json.loads(run_fedmdd("data", "check", data_directory, "--json", expected_status=1).stdout)
    assert report["subjects"] == []
    assert report["problems"][0].keys() == {"path", "subject", "severity", "message"}


def test_init_writes_subject_table_and_does_not_overwrite_it(tmp_path):
    write_edf(tmp_path / "depressed" / "=p1.edf", generate_eeg())
    write_wav(tmp_path / "controls" / "c1" / "01.wav")
    assert "data init" in run_fedmdd("data", "check", tmp_path, expected_status=1).stderr
    run_fedmdd("data", "init", tmp_path)
    assert list(csv.reader((tmp_path / "subjects.csv").read_text().splitlines()))[1][0] == "'=p1"
    assert [(subject.id, subject.label) for subject in read_cohort(tmp_path).subjects] == [
        ("=p1", "MDD"),
        ("c1", "HC"),
    ]
    assert "already exists" in run_fedmdd("data", "init", tmp_path, expected_status=1).stderr


@pytest.mark.parametrize(
    "expected",
    [
        {"eeg/p01_rest.edf": ("p01", ""), "audio/p01/01.wav": ("p01", ""), "audio/p01/02.wav": ("p01", "")},
        {
            "MDD S1 EC.edf": ("MDD S1", "MDD"),
            "MDD S1 EO.edf": ("MDD S1", "MDD"),
            "H S1 EC.edf": ("H S1", "HC"),
        },
        {"mdd/1.edf": ("MDD_1", "MDD"), "non-depressed/1.edf": ("HC_1", "HC"), "2023/0.edf": ("0", "")},
        {"anna/rest.edf": ("anna", ""), "anna/interview.wav": ("anna", ""), "7/visit2/a.wav": ("7", "")},
        {"eeg/a.edf": ("a", ""), "eeg/b.edf": ("b", ""), "sub-3/eeg/sub-3_task-rest_eeg.edf": ("sub-3", "")},
    ],
)
def test_draft_table_infers_ids_and_labels_from_common_layouts(tmp_path, expected):
    for path in map(tmp_path.joinpath, expected):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert {
        eeg or audio: (subject, label) for subject, label, eeg, audio in draft_table(tmp_path)[1:]
    } == expected


def test_check_counts_classes_and_finds_duplicates_in_real_eeg(real_data):
    report = json.loads(run_fedmdd("data", "check", real_data / "husm-eeg", "--json").stdout)
    labels = [subject["label"] for subject in report["subjects"]]
    assert (labels.count("HC"), labels.count("MDD")) == (25, 29)
    duplicate_files = {
        Path(problem["path"]).name for problem in report["problems"] if problem["severity"] == "error"
    }
    assert duplicate_files == {"H S30 EC.edf", "MDD S34 EC.edf"}
