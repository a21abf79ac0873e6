"""Recordings that are not EEG, or whose metadata is easily taken for absent."""

import json
import struct

import edfio
import numpy as np
import pytest

import fedmdd
from support.recordings import (
    check_single_recording,
    check_subject_rows,
    generate_eeg,
    overwrite_bytes,
    write_brainvision,
    write_edf,
    write_mff,
    write_neuroscan,
)

TIME = np.arange(24 * 250) / 250


def generate_ecg(rng, rate_per_minute):
    """Return three leads of heart beats, whose intervals vary by 5%."""
    beats = np.cumsum(rng.normal(60, 3, 80) / rate_per_minute)[:, None]
    waves = 800 * np.exp(-(((TIME - beats) / 0.015) ** 2)) + 150 * np.exp(
        -(((TIME - beats - 0.25) / 0.06) ** 2)
    )
    return np.outer([1, 0.6, -0.4], waves.sum(axis=0)) + rng.normal(0, 8, (3, len(TIME)))


FAULTY_SIGNALS = {
    "as an ECG": lambda rng: generate_ecg(rng, rng.uniform(55, 100)),
    "as that of noise": lambda rng: rng.normal(0, 20, (3, len(TIME))),
    "records are padded": lambda rng: generate_eeg(seconds=24) * (rng.uniform(0.5, 1.5) > TIME % 2),
    "mains line at 40 Hz": lambda rng: (
        generate_eeg(seconds=24) + 30 * np.sin(2 * np.pi * rng.normal(40, 0.03) * TIME)
    ),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("cause", FAULTY_SIGNALS)
def test_a_signal_that_cannot_be_eeg_is_left_out(tmp_path, cause, seed):
    prepared, messages = check_single_recording(
        write_edf(tmp_path / "a.edf", FAULTY_SIGNALS[cause](np.random.default_rng(seed)))
    )
    assert prepared is None and cause in messages


def test_eeg_with_mains_hum_and_a_cardiac_artefact_is_used(tmp_path):
    samples = (
        generate_eeg(seconds=24)
        + 30 * np.sin(2 * np.pi * 60 * TIME)
        + generate_ecg(np.random.default_rng(0), 70) / 20
    )
    assert check_single_recording(write_edf(tmp_path / "a.edf", samples))[1] == ""


def test_eeg_beside_a_long_overwhelming_artefact_is_not_taken_for_flat(tmp_path):
    samples = generate_eeg(seconds=24) + np.random.default_rng(0).normal(0, 3000, (3, len(TIME))) * (TIME < 8)
    prepared, messages = check_single_recording(write_edf(tmp_path / "a.edf", samples))
    assert prepared.usable_seconds == {"eeg": 16} and "artefacts far larger than EEG in 33%" in messages


def test_channels_referenced_to_each_side_are_another_setup(tmp_path):
    path = write_edf(tmp_path / "a.edf", generate_eeg(), names=["Fp1-M1", "Fpz-M1", "Fp2-M2"])
    prepared, messages = check_single_recording(path)
    assert prepared.setup["eeg"]["reference scheme"] == "different between channels" and "M1/M2" in messages


def test_unknown_markers_are_listed_once_and_a_setting_maps_them(tmp_path):
    markers = "Mk2=Stimulus,S  1,1,1,0\nMk3=Stimulus,S  2,2001,1,0\n"
    for seed in range(2):
        write_brainvision(tmp_path / f"{seed}.vhdr", generate_eeg(seed, seconds=24), markers=markers)
    rows = [("a", "HC", "0.vhdr"), ("b", "MDD", "1.vhdr")]
    (problem,) = check_subject_rows(tmp_path, rows).problems
    assert "Stimulus/S 1, Stimulus/S 2" in problem.message
    (tmp_path / "data-settings.toml").write_text('[markers]\nS1 = "eyes open"\n"s 2" = "eyes closed"')
    check = check_subject_rows(tmp_path, rows)
    assert [prepared.usable_seconds["eeg"] for prepared in check.people] == [
        16,
        16,
    ] and "not understood" not in str(check.problems)


def test_annotations_in_a_legacy_encoding_need_its_name(tmp_path):
    path = write_edf(
        tmp_path / "a.edf", generate_eeg(seconds=24), annotations=[edfio.EdfAnnotation(12, None, "open")]
    )
    path.write_bytes(path.read_bytes().replace(b"\x14open", b"\x14" + "開眼".encode("shift_jis")))
    assert "annotation_encoding" in check_single_recording(path)[1]
    (tmp_path / "data-settings.toml").write_text('annotation_encoding = "shift_jis"')
    assert check_single_recording(path)[0].usable_seconds == {"eeg": 12}


def test_a_directory_name_gives_the_eye_state(tmp_path):
    names = ["Eyes Open/a.edf", "EC/a.edf", "oddball/a.edf"]
    for seed, name in enumerate(names):
        write_edf(tmp_path / name, generate_eeg(seed))
    (prepared,) = check_subject_rows(tmp_path, [("a", "HC", name) for name in names]).people
    assert prepared.subject.recordings["eeg"] == (tmp_path / "EC/a.edf",)


def test_bids_levels_belong_to_their_column_and_sidecars_merge(tmp_path):
    stem = tmp_path / "sub-1/eeg/sub-1_task-rest"
    write_edf(stem.with_name(f"{stem.name}_eeg.edf"), generate_eeg(seconds=24))
    (tmp_path / "participants.tsv").write_text("participant_id\tgroup\nsub-1\tHC")
    (tmp_path / "task-rest_events.json").write_text(
        json.dumps({"value": {"Levels": {"1": "Eyes closed", "2": "Eyes open"}}})
    )
    stem.with_name(f"{stem.name}_events.json").write_text(
        json.dumps({"block": {"Levels": {"1": "First", "2": "Second"}}})
    )
    stem.with_name(f"{stem.name}_events.tsv").write_text(
        "onset\tduration\ttrial_type\tblock\tvalue\n0\t8\tcue\t1\t2\n8\tn/a\tcue\t2\t1\n"
    )
    assert fedmdd.check(tmp_path).people[0].usable_seconds == {"eeg": 16}


def test_a_biosemi_status_channel_gives_pauses_and_triggers(tmp_path):
    status = 2**16 * ((TIME < 1) | (np.abs(TIME - 10.5) < 0.5)) + 7 * (np.abs(TIME - 3) < 0.1)
    signals = [
        edfio.BdfSignal(row, 250, label=name, physical_dimension="uV")
        for row, name in zip(generate_eeg(seconds=24), ("Fp1", "Fpz", "Fp2"), strict=True)
    ]
    edfio.Bdf(
        [
            *signals,
            edfio.BdfSignal(status.astype(float), 250, label="Status", physical_range=(-(2**23), 2**23 - 1)),
        ]
    ).write(tmp_path / "a.bdf")
    check = check_subject_rows(tmp_path, [("a", "HC", "a.bdf")])
    assert check.people[0].usable_seconds == {"eeg": 20} and "exclude nothing: 7." in str(check.problems)


def test_clock_times_give_the_rate_and_event_rows_are_skipped(tmp_path):
    lines = [
        f"2020-01-01 09:00:{time:06.3f},{a:.2f},{b:.2f},{c:.2f},1"
        for time, a, b, c in zip(TIME, *generate_eeg(seconds=24), strict=True)
    ]
    lines.insert(900, "2020-01-01 09:00:03.598,,,,,/muse/elements/blink")
    (tmp_path / "a.csv").write_text("\n".join(["TimeStamp,Fp1,Fpz,Fp2,HeadBandOn,Elements", *lines]))
    prepared, _ = check_single_recording(tmp_path / "a.csv")
    assert (prepared.setup["eeg"]["sampling rate"], prepared.usable_seconds) == ("250 Hz", {"eeg": 24})


def test_a_neuroscan_file_without_a_sample_count_is_read(tmp_path):
    overwrite_bytes(
        path := write_neuroscan(
            tmp_path / "a.cnt", generate_eeg() / 3 + 20 * np.sin(TIME[:3000] * [[30], [41], [53]])
        ),
        864,
        struct.pack("<i", 0),
    )
    assert check_single_recording(path)[0].usable_seconds == {"eeg": 12}


def test_an_mff_directory_is_one_recording_and_prints_nothing(tmp_path, capsys):
    path = write_mff(tmp_path / "a.mff", generate_eeg())
    (path / "log.txt").write_text("1 2 3 4\n" * 9)
    (path / "PkgInfo").write_text("BNDL")
    capsys.readouterr()
    assert check_single_recording(path)[1] == "" and not capsys.readouterr().out
