import os
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from fedmdd_common.config.load import load_study
from fedmdd_common.config.study import Study
from fedmdd_common.datasets import digests
from fedmdd_common.datasets import prepare as preparation
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.datasets.prepare import prepare_cohort
from fedmdd_common.datasets.snapshot import freeze_recordings
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals.eeg.features import compute_window_features
from fedmdd_common.signals.signal import subsample_evenly
from fedmdd_common.storage import cache
from support.recordings import check_subject_rows, generate_eeg, write_brainvision, write_edf, write_wav

STUDY = load_study("frontal").copy_with_changes(classes=("HC", "MDD"), signals=("eeg",))


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("FEDMDD_CACHE", str(tmp_path_factory.mktemp("isolated") / "cache"))
    monkeypatch.setattr(digests, "MIN_STABLE_AGE_SECONDS", -1)


@pytest.fixture
def extracted_names(monkeypatch):
    """A list that collects the file name of each recording whose features are computed.

    A recording whose features are loaded from the cache is not added.
    """
    names, original_extract = [], preparation.extract_recording
    monkeypatch.setattr(
        preparation,
        "extract_recording",
        lambda path, *args: names.append(path.name) or original_extract(path, *args),
    )
    return names


def write_eeg_cohort(directory, subject_count):
    """Write `subject_count` EEG recordings with alternating labels, and return their cohort."""
    paths = [write_edf(directory / f"{index}.edf", generate_eeg(index)) for index in range(subject_count)]
    rows = [f"s{index},{('HC', 'MDD')[index % 2]},{path.name}" for index, path in enumerate(paths)]
    (directory / "subjects.csv").write_text("\n".join(["subject,label,eeg", *rows]))
    return read_cohort(directory)


def test_prepare_cohort_drops_duplicates_regardless_of_format_and_gain(tmp_path):
    for name, seed, gain in [("a", 1, 1), ("b", 1, 4), ("c", 2, 1), ("d", 2, 1), ("e", 3, 1), ("e2", 3, 1)]:
        write_brainvision(tmp_path / f"{name}.vhdr", gain * generate_eeg(seed))
    labels = {"b": "HC", "a": "HC", "c": "HC", "d": "MDD", "e": "MDD", "e2": "MDD"}
    check = check_subject_rows(tmp_path, [(name[0], label, f"{name}.vhdr") for name, label in labels.items()])
    assert [(prepared.subject.id, prepared.recorded_seconds["eeg"]) for prepared in check.people] == [
        ("a", 12),
        ("e", 12),
    ]
    message_by_id = {problem.subject: problem.message for problem in check.problems}
    assert "identical recording to a" in message_by_id["b"] and "used once" in message_by_id["e"]
    assert "labels differ" in message_by_id["c"] and "labels differ" in message_by_id["d"]
    assert len(prepare_cohort(check.cohort, STUDY, require_labels=False).subjects) == 5


def test_prepare_cohort_keeps_usable_recordings_of_study_signals(tmp_path):
    for seed in (1, 2):
        write_edf(tmp_path / f"{seed}.edf", generate_eeg(seed)[[0, 2]], names=("Fp1", "Fp2"))
    (tmp_path / "broken.wav").write_text("not read, since the study has no speech")
    (tmp_path / "subjects.csv").write_text(
        "subject,label,eeg,audio\na,MDD,1.edf,broken.wav\na,,absent.edf\na,,2.edf\nb,,2.edf\nc,HC,,broken.wav"
    )
    prepared = prepare_cohort(read_cohort(tmp_path), STUDY.copy_with_changes(eeg={"max_windows": 2}))
    (prepared_subject,) = prepared.subjects
    assert prepared_subject.label == 1
    assert prepared_subject.subject.recordings == {"eeg": (tmp_path / "1.edf", tmp_path / "2.edf")}
    first_windows, last_windows = (
        compute_window_features(
            [np.array([left, (left + right) / 2, right])], rate=250, settings=STUDY.get_signal_settings("eeg")
        )
        for left, _, right in (generate_eeg(1), generate_eeg(2))
    )
    np.testing.assert_allclose(
        prepared_subject.windows["eeg"], [first_windows[0], last_windows[-1]], atol=0.02
    )
    assert [cache.load_entry(key)["windows"].shape for key in prepared_subject.cache_keys["eeg"]] == [
        first_windows.shape
    ] * 2
    assert [(problem.subject, problem.message[:15]) for problem in prepared.problems] == [
        ("b", "has no label."),
        ("a", "does not exist."),
        ("c", "has no recordin"),
        (None, "Fpz was not rec"),
    ]
    assert [
        subject.label
        for subject in prepare_cohort(read_cohort(tmp_path), STUDY, require_labels=False).subjects
    ] == [
        1,
        None,
    ]


def test_subsample_evenly_selects_equally_spaced_rows():
    assert subsample_evenly(np.arange(9.0), 5).tolist() == [0, 2, 4, 6, 8]
    assert subsample_evenly(np.arange(3.0), 5).tolist() == [0, 1, 2]


def test_prepare_cohort_recomputes_only_changed_files_and_settings(tmp_path, extracted_names):
    cohort = write_eeg_cohort(tmp_path, 3)
    before = prepare_cohort(cohort, STUDY).subjects
    extracted_names.clear()
    status = (tmp_path / "1.edf").stat()
    write_edf(tmp_path / "1.edf", generate_eeg(50))
    os.utime(tmp_path / "1.edf", ns=(status.st_atime_ns, status.st_mtime_ns))
    (tmp_path / "2.edf").touch()
    after = prepare_cohort(cohort, STUDY.copy_with_changes(seed=5)).subjects
    assert extracted_names == ["1.edf"]
    assert [
        np.array_equal(old_subject.windows["eeg"], new_subject.windows["eeg"])
        for old_subject, new_subject in zip(before, after, strict=True)
    ] == [1, 0, 1]
    assert (
        prepare_cohort(cohort, STUDY.copy_with_changes(eeg={"bands": 5})).subjects[0].windows["eeg"].shape[2]
        == 20
    )


def test_prepare_cohort_detects_changed_sidecar_file(tmp_path):
    rows = [("a", "HC", write_brainvision(tmp_path / "a.vhdr", generate_eeg()))]
    check_subject_rows(tmp_path, rows)
    generate_eeg(seconds=16).T.astype("<f4").tofile(tmp_path / "a.eeg")
    assert check_subject_rows(tmp_path, rows).people[0].recorded_seconds == {"eeg": 16}


def test_prepare_cohort_resumes_after_interruption(tmp_path, extracted_names):
    def interrupt_after_three(step, done_count, total_count):
        if done_count == 3:
            raise KeyboardInterrupt

    cohort = write_eeg_cohort(tmp_path, 30)
    with pytest.raises(KeyboardInterrupt):
        prepare_cohort(cohort, STUDY, progress=interrupt_after_three)
    assert 3 <= len(extracted_names) < 30
    steps = []
    assert len(prepare_cohort(cohort, STUDY, progress=lambda *step: steps.append(step)).subjects) == 30
    assert len(extracted_names) == 30
    assert steps == [("Reading recordings", done_count, 30) for done_count in range(31)]


@pytest.mark.parametrize(
    ("utterances", "libraries"), [(False, {"scipy", "librosa", "soundfile"}), (True, set())]
)
def test_prepare_cohort_with_warm_cache_imports_no_signal_library(tmp_path, utterances, libraries):
    """Choosing the patient's utterances compares the cached speakers of each run, which needs SciPy."""
    write_edf(tmp_path / "a.edf", generate_eeg())
    write_wav(tmp_path / "a.wav")
    (tmp_path / "subjects.csv").write_text("subject,label,eeg,audio\na,HC,a.edf,a.wav")
    study = Study(classes=("HC", "MDD"), signals=("eeg", "speech"), speech={"utterances": utterances})
    assert len(prepare_cohort(read_cohort(tmp_path), study).subjects[0].windows) == 2
    script = (
        "import sys, pathlib; from fedmdd.api.data_check.result import *;"
        f"study = Study(speech=dict(utterances={utterances}));"
        "assert len(check_data(pathlib.Path(sys.argv[1]), study).people[0].windows) == 2;"
        f"assert not {libraries | {'mne', 'tensorflow'}} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


def test_cache_has_epsilon_and_recomputes_corrupt_entries(tmp_path):
    cohort = write_eeg_cohort(tmp_path, 2)
    before = prepare_cohort(cohort, STUDY).subjects[1].windows["eeg"]
    for path in [cache.get_cache_directory(), *cache.get_cache_directory().rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)
        if path.is_file():
            path.write_bytes(path.read_bytes()[:-3])
    np.testing.assert_array_equal(prepare_cohort(cohort, STUDY).subjects[1].windows["eeg"], before)


def test_cache_entries_are_atomic_under_concurrent_writes():
    key = cache.compute_cache_key("shared")

    def store_and_verify_entry(fill_value):
        cache.store_entry(key, {"values": np.full((200, 300), fill_value).T, "scalar": np.array(fill_value)})
        entry = cache.load_entry(key)
        return entry["scalar"].shape == () and (entry["values"] == entry["scalar"]).all()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(store_and_verify_entry, range(100)))


def test_prepare_cohort_names_remedy_for_unwritable_cache(tmp_path, monkeypatch):
    cohort = write_eeg_cohort(tmp_path, 1)
    monkeypatch.setenv("FEDMDD_CACHE", str(tmp_path / "0.edf" / "cache"))
    with pytest.raises(FedmddError, match="Set FEDMDD_CACHE"):
        prepare_cohort(cohort, STUDY)


def test_compute_cache_key_changes_with_source_constants(tmp_path):
    package = shutil.copytree(Path(cache.__file__).parents[1], tmp_path / "fedmdd_common")

    def compute_key_in_subprocess():
        code = "from fedmdd_common.storage import cache; print(cache.compute_cache_key('same'))"
        return subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)

    original_key, settings_file = compute_key_in_subprocess(), package / "signals/speech/settings.py"
    assert compute_key_in_subprocess() == original_key
    settings_file.write_text(settings_file.read_text().replace("HOP_SECONDS = 0.02", "HOP_SECONDS = 0.01"))
    assert compute_key_in_subprocess() != original_key


def test_freeze_recordings_reads_each_recording_once_until_block_ends(tmp_path):
    def prepare_windows(**eeg_settings):
        study = Study(classes=("HC", "MDD")).copy_with_changes(signals=["eeg"], eeg=eeg_settings)
        return prepare_cohort(read_cohort(tmp_path), study).subjects[0].windows["eeg"]

    (tmp_path / "subjects.csv").write_text("subject,label,eeg\na,MDD,a.edf")
    write_edf(tmp_path / "a.edf", generate_eeg(0))
    with freeze_recordings():
        first_windows = prepare_windows()
        write_edf(tmp_path / "a.edf", generate_eeg(1))
        assert prepare_windows() is first_windows
        assert len(prepare_windows(max_windows=1)) == 1 < len(first_windows)
    assert not np.array_equal(prepare_windows(), first_windows)
