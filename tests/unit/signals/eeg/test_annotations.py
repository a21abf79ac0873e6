"""Exclusion of synthetic EEG by annotations, and by file names that state the eye state or a task."""

from pathlib import Path

import edfio
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmdd_common.data_settings import DataSettings
from fedmdd_common.signals.eeg.annotations import Annotation, compute_rest_mask, find_excluded_recordings
from fedmdd_common.signals.eeg.readers.read import read_eeg
from fedmdd_common.signals.eeg.settings import EegSettings
from fedmdd_common.signals.recording import Diagnostics
from support import recordings
from support.recordings import check_single_recording, check_subject_rows, generate_eeg


def get_retained_intervals(annotation_tuples, seconds=100, **settings):
    """Return the [start, stop] intervals, in seconds, that `compute_rest_mask` keeps as resting EEG.

    The recording lasts `seconds` and has the (onset, duration, text) `annotation_tuples`. `settings` are
    those of `EegSettings`.
    """
    rest_mask = compute_rest_mask(
        [Annotation(*annotation) for annotation in annotation_tuples],
        seconds,
        1,
        EegSettings(**settings),
        Diagnostics(),
    )
    return np.flatnonzero(np.diff(rest_mask, prepend=False, append=False)).reshape(-1, 2).tolist()


@pytest.mark.parametrize(
    ("annotations", "expected"),
    [
        ([(10, 5, "BAD_muscle"), (30, 0, "Artefact")], [[0, 10], [15, 30], [31, 100]]),
        ([(10, 0, "HV Start"), (20, 0, "eyes closed"), (60, 0, "HV End")], [[60, 100]]),
        ([(50, 0, "Hyperventilation")], [[0, 50]]),
        ([(0, 0, "Calibration"), (5, 0, "Eyes closed"), (80, 0, "Photic 15 Hz")], [[5, 80]]),
        ([(20, 0, "Pause"), (70, 0, "Pause end")], [[0, 20], [70, 100]]),
        ([(20, 0, "Comment/Augen auf"), (30, 0, "Comment/Augen zu")], [[0, 20], [30, 100]]),
        ([(20, 0, "yeux fermés"), (60, 0, "YO")], [[20, 60]]),
        ([(20, 10, "EyesOpen")], [[0, 20], [30, 100]]),
        ([(20, 10, "EC")], [[20, 30]]),
        ([(10, 10, "eyes_open"), (30, 10, "eyes_closed")], [[30, 40]]),
        ([(10, 0, "eyes closed start"), (40, 0, "eyes closed end")], [[10, 40]]),
        ([(1, 0, "闭眼")], [[0, 100]]),
        ([(20, 0, "Sleep onset"), (90, 0, "Patient wakes up")], [[0, 20], [90, 100]]),
        ([(20, 0, "N2")], [[0, 20]]),
        ([(0, 1, "Eyes closed"), (20, 1, "HV Begin"), (70, 1, "HV End")], [[0, 20], [70, 100]]),
        ([(20, 0, "pt opens eyes"), (30, 0, "closed")], [[0, 20], [30, 100]]),
        ([(9, 0, "no HV (asthma)"), (20, 0, "Pt awake, not asleep"), (30, 0, "Photo taken")], [[0, 100]]),
        (
            [
                (5, 0, "Stimulus/S  1"),
                (9, 0, "ECG on"),
                (20, 30, "Sleep stage W"),
                (60, 0, "Recording starts"),
            ],
            [[0, 100]],
        ),
    ],
)
def test_compute_rest_mask_retains_only_eyes_closed_rest(annotations, expected):
    assert get_retained_intervals(annotations) == expected


def test_compute_rest_mask_applies_eyes_and_annotations_settings():
    annotations = [(0, 40, "eyes open"), (40, 50, "eyes closed"), (90, 10, "BAD")]
    assert get_retained_intervals(annotations, eyes="open") == [[0, 40]]
    assert get_retained_intervals(annotations, eyes="either") == [[0, 90]]
    assert get_retained_intervals(annotations, eyes="either", annotations=False) == [[0, 100]]


ANNOTATION_TEXTS = st.sampled_from(["BAD", "HV", "HV end", "eyes open", "eyes closed", "boundary", "x"])


@given(st.lists(st.tuples(st.integers(-5, 105), st.integers(0, 30), ANNOTATION_TEXTS), max_size=8))
def test_compute_rest_mask_never_retains_excluded_annotation_interval(annotations):
    retained_seconds = {
        second for start, stop in get_retained_intervals(annotations) for second in range(start, stop)
    }
    for onset, duration, text in annotations:
        if text in ("BAD", "HV", "eyes open"):
            assert retained_seconds.isdisjoint(range(onset, onset + duration))


def write_annotated_edf(path, values, annotations):
    return recordings.write_edf(
        path, values, annotations=[edfio.EdfAnnotation(*annotation) for annotation in annotations]
    )


def write_annotated_brainvision(path, values, annotations):
    lines = (
        f"Mk{number}=Comment,{text},{250 * onset + 1},{250 * duration},0\n"
        for number, (onset, duration, text) in enumerate(annotations, 2)
    )
    return recordings.write_brainvision(path, values, markers="".join(lines))


def write_annotated_eeglab(path, values, annotations):
    fields = [("type", object), ("latency", float), ("duration", float)]
    return recordings.write_eeglab(
        path,
        values,
        event=np.array(
            [(text, 250 * onset + 1, 250 * duration) for onset, duration, text in annotations], fields
        ),
    )


def write_edf_with_events_sidecar(path, values, annotations):
    rows = "".join("\t".join(map(str, annotation)) + "\n" for annotation in annotations)
    path.with_name("task-rest_events.tsv").write_text(f"onset\tduration\ttrial_type\n{rows}")
    return recordings.write_edf(path, values)


ANNOTATED_WRITERS = {
    "a.edf": write_annotated_edf,
    "a.bdf": write_annotated_edf,
    "a.vhdr": write_annotated_brainvision,
    "a.set": write_annotated_eeglab,
    "sub-1_task-rest_eeg.edf": write_edf_with_events_sidecar,
    "a_raw.fif": lambda path, values, annotations: recordings.write_fif(
        path, values, annotations=annotations
    ),
    "in memory": lambda path, values, annotations: recordings.create_mne_raw(values, annotations),
}


@pytest.mark.parametrize("name", ANNOTATED_WRITERS)
def test_read_eeg_excludes_same_samples_in_every_format(tmp_path, name):
    values, settings = generate_eeg(seconds=24), EegSettings(channels=recordings.FRONTAL_CHANNELS)
    path_or_raw = ANNOTATED_WRITERS[name](
        tmp_path / name, values, [(0, 4, "Calibration"), (12, 6, "BAD_muscle")]
    )
    segments = read_eeg(path_or_raw, settings, DataSettings(), Diagnostics()).segments
    np.testing.assert_allclose(np.hstack(segments), values[:, np.r_[1000:3000, 4500:6000]], atol=0.01)


def test_open_edf_shifts_annotation_onset_after_gap(tmp_path):
    path = write_annotated_edf(tmp_path / "a.edf", generate_eeg(seconds=30), [(26, 4, "BAD")])
    content = path.read_bytes().replace(b"EDF+C", b"EDF+D").replace(b"+26\x154", b"+76\x154")
    for second in range(10, 30):
        content = content.replace(b"+%d\x14\x14" % second, b"+%d\x14\x14" % (second + 50))
    path.write_bytes(content)
    segments = read_eeg(
        path, EegSettings(channels=recordings.FRONTAL_CHANNELS), DataSettings(), Diagnostics()
    ).segments
    assert [span.shape[1] / 250 for span in segments] == [10, 16]


def test_check_data_detects_duplicate_without_annotations(tmp_path):
    write_annotated_edf(tmp_path / "a.edf", generate_eeg(), [(0, 4, "BAD")])
    recordings.write_edf(tmp_path / "b.edf", generate_eeg())
    assert len(check_subject_rows(tmp_path, [("a", "HC", "a.edf"), ("b", "HC", "b.edf")]).people) == 1


@pytest.mark.parametrize(
    ("names", "expected_excluded"),
    [
        (["H S1 EC.edf", "H S1 EO.edf"], ["H S1 EO.edf"]),
        (["MDD S2 EO.edf"], ["MDD S2 EO.edf"]),
        (["S1_EC.edf", "S1_HV.edf", "S1 TASK.edf"], ["S1_HV.edf", "S1 TASK.edf"]),
        (["S1 TASK.edf"], []),
        (["s1_eyesopen.edf", "s1_rest.edf"], ["s1_eyesopen.edf"]),
        (["sub-1_task-restEO_eeg.edf"], ["sub-1_task-restEO_eeg.edf"]),
        (["sub-1_task-rest_acq-eo_eeg.edf"], ["sub-1_task-rest_acq-eo_eeg.edf"]),
        (["EO.edf", "leo.edf", "s1_EC_EO.edf"], []),
    ],
)
def test_find_excluded_recordings_matches_eye_state_and_task_but_not_initials(names, expected_excluded):
    assert list(find_excluded_recordings(list(map(Path, names)), EegSettings())) == list(
        map(Path, expected_excluded)
    )


def test_check_data_error_for_other_eye_state_names_eyes_setting(tmp_path):
    for path in (
        write_annotated_edf(tmp_path / "a.edf", generate_eeg(), [(0, 12, "Eyes open")]),
        recordings.write_edf(tmp_path / "eyes-open.edf", generate_eeg()),
    ):
        subject, problems = check_single_recording(path)
        assert not subject and problems.count("error") == 1 and "eeg.eyes" in problems
        assert check_single_recording(path, eeg={"eyes": "open"})[0]
