"""Reading EEG files in every supported format, including damaged and unsupported ones."""

import shutil
from functools import partial

import edfio
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmdd_common.data_settings import DataSettings
from fedmdd_common.signals.eeg.features import compute_window_features
from fedmdd_common.signals.eeg.readers.edf import open_edf
from fedmdd_common.signals.eeg.readers.read import read_eeg
from fedmdd_common.signals.eeg.readers.text import open_text
from fedmdd_common.signals.eeg.settings import EegSettings
from fedmdd_common.signals.recording import Diagnostics
from support import recordings
from support.recordings import (
    check_single_recording,
    generate_eeg,
    overwrite_bytes,
    write_brainvision,
    write_edf,
)

WRITERS = {
    "a.edf": write_edf,
    "plus.EDF": partial(write_edf, annotations=[edfio.EdfAnnotation(1, None, "eyes closed")]),
    "millivolts.edf": lambda path, values: write_edf(path, values / 1000, unit="mV"),
    "capitals.edf": partial(write_edf, unit="UV"),
    "reordered.edf": lambda path, values: write_edf(path, values[::-1], names=("FP2-LE", "FPZ-LE", "FP1-LE")),
    "a.bdf": write_edf,
    "a.vhdr": write_brainvision,
    "a.set": recordings.write_eeglab,
    "embedded.set": partial(recordings.write_eeglab, embedded=True),
    "a_raw.fif": recordings.write_fif,
    "a.raw": recordings.write_egi,
    "counts.raw": partial(recordings.write_egi, counts=True),
    "02010002rest 20150416 1017..mat": recordings.write_matlab,
    "a_raw.fif.gz": recordings.write_fif,
    "a.mff": recordings.write_mff,
    "a.cnt": recordings.write_neuroscan,
    "a.EEG": recordings.write_nihon_kohden,
    "a.csv": recordings.write_csv,
    "german.csv": partial(recordings.write_csv, delimiter=";", time="timestamp", step=4),
    "headed.txt": partial(recordings.write_csv, delimiter="\t"),
    "tabs.txt": recordings.write_text,
    "spaces.txt": partial(recordings.write_text, delimiter="  "),
}
MICROVOLT_SETTINGS = {"scale": "microvolts"}


def compute_expected_features(values, rate=250, **settings):
    """Return the window features of the in-memory samples `values`, without reading any file."""
    return compute_window_features(
        [values], rate=rate, settings=EegSettings(channels=recordings.FRONTAL_CHANNELS, **settings)
    )


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("uppercase_suffix", [False, True])
def test_read_eeg_gives_same_features_for_every_format(tmp_path, name, uppercase_suffix):
    path = WRITERS[name](tmp_path / name, generate_eeg())
    if uppercase_suffix and not name.endswith((".gz", ".mff")):
        path = path.rename(path.with_suffix(path.suffix.upper()))
    if name.endswith((".txt", ".csv")):
        (tmp_path / "data-settings.toml").write_text("text_microvolts = 0.001")
    subject, problems = check_single_recording(path, eeg=MICROVOLT_SETTINGS)
    assert not problems
    assert subject.recorded_seconds == {"eeg": 12}
    np.testing.assert_allclose(
        subject.windows["eeg"], compute_expected_features(generate_eeg(), **MICROVOLT_SETTINGS), atol=0.02
    )


@pytest.mark.parametrize(("rate", "mains_hz"), [(200, 50), (256, 60), (500, 50), (2048, 60)])
def test_eeg_features_are_invariant_to_sampling_rate_and_mains_frequency(tmp_path, rate, mains_hz):
    def generate_tones(rate):
        phases = np.random.default_rng(0).uniform(0, 7, (3, 160, 1))
        frequencies_hz = np.arange(1, 161)[:, None] / 4
        return (
            np.sin(frequencies_hz * 2 * np.pi * np.arange(20 * rate) / rate + phases)
            * 20
            / (20 + frequencies_hz)
        ).sum(axis=1)

    hum = 100 * np.sin(2 * np.pi * mains_hz * np.arange(20 * rate) / rate)
    subject, _ = check_single_recording(write_edf(tmp_path / "a.edf", generate_tones(rate) + hum, rate=rate))
    np.testing.assert_allclose(
        subject.windows["eeg"][1:-1], compute_expected_features(generate_tones(250))[1:-1], atol=0.05
    )


@given(
    st.lists(st.tuples(*[st.integers(-(2**31), 2**31 - 1)] * 3), min_size=1, max_size=5),
    st.sampled_from(" \t"),
)
def test_open_text_decodes_unsigned_negative_counts(tmp_path_factory, rows, separator):
    path = tmp_path_factory.getbasetemp() / "counts.txt"
    path.write_text("".join(separator.join(str(value % 2**32) for value in row) + "\r\n" for row in rows))
    traces = open_text(path, DataSettings(), Diagnostics()).read([0, 1, 2], 10)
    assert traces.samples.T.tolist() == [list(row) for row in rows]


@pytest.mark.parametrize(
    ("unit", "expected_message"),
    [("", "blank or unknown unit"), ("V", "unit is probably wrong"), ("mV", "unit")],
)
def test_read_eeg_reports_blank_or_wrong_unit(tmp_path, unit, expected_message):
    path = write_edf(tmp_path / "a.edf", generate_eeg(), unit=unit)
    subject, problems = check_single_recording(path)
    assert expected_message in problems
    np.testing.assert_allclose(subject.windows["eeg"], compute_expected_features(generate_eeg()), atol=0.02)
    subject, problems = check_single_recording(path, eeg=MICROVOLT_SETTINGS)
    assert subject is None
    assert "edf_unit" in problems
    (tmp_path / "data-settings.toml").write_text('edf_unit = "uV"')
    subject, problems = check_single_recording(path, eeg=MICROVOLT_SETTINGS)
    assert not problems
    np.testing.assert_allclose(
        subject.windows["eeg"], compute_expected_features(generate_eeg(), **MICROVOLT_SETTINGS), atol=0.02
    )


def test_read_eeg_splits_discontinuous_edf_at_gap(tmp_path):
    path = write_edf(tmp_path / "a.edf", generate_eeg(), annotations=[edfio.EdfAnnotation(0, None, "start")])
    content = path.read_bytes().replace(b"EDF+C", b"EDF+D")
    path.write_bytes(content)
    assert len(check_single_recording(path)[0].windows["eeg"]) == 3
    for second in range(6, 12):
        old, new = b"+%d\x14\x14\0" % second, b"+%d\x14\x14\0" % (second + 50)
        assert content.count(old + b"\0") == 1
        content = content.replace(old.ljust(len(new), b"\0"), new)
    path.write_bytes(content)
    subject, problems = check_single_recording(path)
    assert "1 gap" in problems
    expected_windows = compute_window_features(
        np.split(generate_eeg(), 2, axis=1),
        rate=250,
        settings=EegSettings(channels=recordings.FRONTAL_CHANNELS),
    )
    np.testing.assert_allclose(subject.windows["eeg"], expected_windows, atol=0.02)


def test_read_eeg_validates_mixed_sampling_rates(tmp_path):
    slow_unused_channel_path = write_edf(
        tmp_path / "a.edf",
        [*generate_eeg(), generate_eeg(rate=10)[0]],
        names=(*recordings.FRONTAL_CHANNELS, "SpO2"),
        rate=[250, 250, 250, 10],
    )
    assert check_single_recording(slow_unused_channel_path)[1] == ""
    mixed_rate_path = write_edf(
        tmp_path / "a.edf", [*generate_eeg()[:2], generate_eeg(rate=125)[2]], rate=[250, 250, 125]
    )
    subject, problems = check_single_recording(mixed_rate_path)
    assert subject and "different rates" in problems
    low_rate_path = write_edf(
        tmp_path / "a.edf", [*generate_eeg()[:2], generate_eeg(rate=25)[2]], rate=[250, 250, 25]
    )
    subject, problems = check_single_recording(low_rate_path)
    assert not subject and "25 Hz, too slowly" in problems


def test_open_edf_decodes_non_utf8_annotations(tmp_path):
    path = write_edf(
        tmp_path / "a.edf", generate_eeg(), annotations=[edfio.EdfAnnotation(8, None, "Augen geoffnet")]
    )
    path.write_bytes(path.read_bytes().replace(b"geoffnet", b"ge\xf6ffnet"))
    assert check_single_recording(path)[0].usable_seconds == {"eeg": 8}


def test_open_edf_accepts_unknown_record_count(tmp_path):
    overwrite_bytes(path := write_edf(tmp_path / "a.edf", generate_eeg()), 236, b"-1      ")
    assert check_single_recording(path)[0].recorded_seconds == {"eeg": 12}


@pytest.mark.parametrize("name", ["a.edf", "a.bdf", "a.vhdr"])
@pytest.mark.parametrize(
    ("stated_seconds", "expected_message"), [(24, "truncated to 50%"), (6, "holds 200%")]
)
def test_read_eeg_uses_data_length_when_header_length_differs(
    tmp_path, name, stated_seconds, expected_message
):
    path = WRITERS[name](tmp_path / name, generate_eeg())
    if name == "a.vhdr":
        path.write_bytes(
            path.read_bytes().replace(b"DataFormat", b"DataPoints=%d\nDataFormat" % (250 * stated_seconds))
        )
    else:
        overwrite_bytes(path, 236, b"%-8d" % stated_seconds)
    subject, problems = check_single_recording(path)
    assert subject.usable_seconds == {"eeg": 12} and expected_message in problems


@pytest.mark.parametrize(
    ("offset", "content"),
    [
        (8, b"X X X X c3Vi=="),
        (8, b"J\xfcrgen M 99-XXX-1900"),
        (88, b"Startdate ?"),
        (168, b"31/31/XX25:61:60"),
        (184, b"0       "),
    ],
)
def test_open_edf_ignores_invalid_unused_header_fields(tmp_path, offset, content):
    overwrite_bytes(path := write_edf(tmp_path / "a.edf", generate_eeg()), offset, content)
    assert check_single_recording(path)[1] == ""


def test_open_edf_detects_bdf_by_content(tmp_path):
    subject, _ = check_single_recording(
        write_edf(tmp_path / "a.bdf", generate_eeg()).rename(tmp_path / "a.edf")
    )
    np.testing.assert_allclose(subject.windows["eeg"], compute_expected_features(generate_eeg()), atol=0.02)


@pytest.mark.parametrize("name", ["test.edf", "test.bdf", "test_uneven_samp.edf"])
def test_open_edf_matches_mne_on_real_files(real_data, name):
    import mne

    path = real_data / "formats" / "mne-python" / name
    source = open_edf(path, DataSettings(edf_unit="uV"), Diagnostics())
    raw = mne.io.read_raw(
        path, include=source.channel_names[:2], stim_channel=None, preload=True, verbose="error"
    )
    unit = np.where([raw._orig_units[channel_name] == "µV" for channel_name in raw.ch_names], 1e6, 1)[:, None]
    np.testing.assert_allclose(source.read([0, 1], 7200).samples, raw.get_data() * unit, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("a.e", b"\1" * 999, "Nicolet format, which is not read. Please export it as EDF"),
        ("a.TRC", b"\1" * 999, "Micromed"),
        ("a.cnt", b"RIFF" + b"\1" * 999, "ANT Neuro"),
        ("a.cnt", b"Version 3.0" + b"\0" * 999, "Neuroscan"),
        ("a.eeg", b"EEG-1100C V01.00" + b"\0" * 999, "Nihon Kohden recording"),
        ("a.csv", b"n,Fp1,Fp2\n" + b"1,2,3\n" * 999, "Set text_rate"),
        ("a.edf", b"/annex/objects/MD5E-s1--0.edf\n", "datalad get"),
        ("a.edf", b"version https://git-lfs.example/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_check_data_identifies_unsupported_formats(tmp_path, name, content, expected_message):
    (tmp_path / name).write_bytes(content)
    assert expected_message in check_single_recording(tmp_path / name)[1]


def test_open_eeglab_rejects_epoched_data(tmp_path):
    assert (
        "is cut into epochs"
        in check_single_recording(recordings.write_eeglab(tmp_path / "a.set", generate_eeg(), trials=3))[1]
    )


def test_open_text_infers_rate_and_gaps_from_time_column(tmp_path):
    time = np.arange(3000) / 250 + 100 * (np.arange(3000) >= 1500)
    np.savetxt(path := tmp_path / "a.txt", np.vstack([time, generate_eeg()[[0, 2]]]).T, "%.3f")
    assert "column 1 that counts time" in check_single_recording(path)[1]
    (tmp_path / "data-settings.toml").write_text('text_channels = ["time", "Fp1", "Fp2"]\ntext_rate = 500')
    subject, problems = check_single_recording(path)
    assert subject.usable_seconds == {"eeg": 8}
    assert "1 gap" in problems and "250 Hz by its time column" in problems


@pytest.mark.parametrize("name", ["a.vhdr", "a.set", "embedded.set", "a_raw.fif", "a.raw", "a.mat"])
def test_read_eeg_rejects_truncated_file(tmp_path, name):
    path = WRITERS.get(name, recordings.write_matlab)(tmp_path / name, generate_eeg())
    data_path = max(tmp_path.iterdir(), key=lambda file: file.stat().st_size)
    data_path.write_bytes(data_path.read_bytes()[: data_path.stat().st_size * 2 // 3 + 1])
    subject, problems = check_single_recording(path)
    assert subject is None
    assert "truncated" in problems


@pytest.mark.parametrize("suffix", [".edf", ".bdf", ".vhdr", ".set", ".fif", ".raw", ".mat", ".txt", ".pdf"])
@pytest.mark.parametrize(
    "content", [b"", b"<html>Not found</html>", np.random.default_rng(0).bytes(5000)], ids=len
)
def test_read_eeg_rejects_non_eeg_content(tmp_path, suffix, content):
    (path := tmp_path / f"a{suffix}").write_bytes(content)
    subject, problems = check_single_recording(path)
    assert subject is None
    assert problems.startswith("error")


@pytest.mark.parametrize(
    ("offset", "content", "expected_message"),
    [(252, b"9999", "channels, over the limit"), (244, b"99999   ", "hours, over the limit")],
)
def test_open_edf_enforces_limits_from_header(tmp_path, offset, content, expected_message):
    overwrite_bytes(path := write_edf(tmp_path / "a.edf", generate_eeg()), offset, content)
    assert expected_message in check_single_recording(path)[1]


def test_read_eeg_reads_only_first_max_seconds(tmp_path):
    path = write_edf(tmp_path / "a.edf", generate_eeg(seconds=60))
    recording = read_eeg(
        path,
        EegSettings(channels=recordings.FRONTAL_CHANNELS, max_seconds=10.5),
        DataSettings(),
        Diagnostics(),
    )
    assert recording.duration_seconds == 60
    np.testing.assert_allclose(recording.segments[0], generate_eeg(seconds=60)[:, :2625], atol=0.01)


def test_open_brainvision_reports_renamed_missing_and_ambiguous_sidecars(tmp_path):
    path = write_brainvision(tmp_path / "a.vhdr", generate_eeg())
    for suffix in (".vhdr", ".vmrk", ".eeg"):
        path.with_suffix(suffix).rename(tmp_path / f"b{suffix}")
    path = tmp_path / "b.vhdr"
    subject, problems = check_single_recording(path)
    assert subject and "renamed b.eeg" in problems
    (tmp_path / "b.vmrk").unlink()
    subject, problems = check_single_recording(path)
    assert subject and "a.vmrk is missing" in problems
    generate_eeg(5).T.astype("<f4").tofile(tmp_path / "a.eeg")
    subject, problems = check_single_recording(path)
    assert not subject and "another recording" in problems
    (tmp_path / "a.eeg").unlink()
    (tmp_path / "b.eeg").unlink()
    subject, problems = check_single_recording(path)
    assert not subject and "a.eeg is missing" in problems


def test_open_brainvision_rejects_data_file_in_other_format(tmp_path):
    path = write_brainvision(tmp_path / "a.vhdr", generate_eeg())
    for wrong_file in (path.with_suffix(".vmrk"), write_edf(tmp_path / "other.edf", generate_eeg())):
        shutil.copyfile(wrong_file, path.with_suffix(".eeg"))
        assert "another kind of file" in check_single_recording(path)[1]


def test_open_brainvision_treats_channel_with_distinct_reference_as_bipolar(tmp_path):
    path = write_brainvision(tmp_path / "a.vhdr", generate_eeg())
    header = path.read_bytes()
    path.write_bytes(header.replace(b",,1,", b",Cz,1,"))
    assert check_single_recording(path)[1] == ""
    path.write_bytes(header.replace(b"Fp1,,1,", b"Fp1,F7,1,"))
    assert "Fp1-F7 reads as a bipolar" in check_single_recording(path)[1]


def test_read_eeg_treats_brainvision_new_segment_as_gap(tmp_path):
    path = write_brainvision(tmp_path / "a.vhdr", generate_eeg(), markers="Mk2=New Segment,,1501,1,0\n")
    subject, problems = check_single_recording(path)
    assert "1 gap" in problems
    assert subject.usable_seconds == {"eeg": 8}


def test_open_eeglab_rejects_data_file_with_different_stem(tmp_path):
    path = recordings.write_eeglab(tmp_path / "a.set", generate_eeg()).rename(tmp_path / "b.set")
    assert "rename that b.fdt" in check_single_recording(path)[1]
    (tmp_path / "a.fdt").rename(tmp_path / "b.fdt")
    assert check_single_recording(path)[1] == ""


@pytest.mark.parametrize(
    ("segment", "value", "expected_message", "usable_seconds"),
    [
        (slice(None), 3.0, "Fp2 is flat", None),
        (slice(None), np.nan, "only NaN", None),
        (slice(1100, 1200), np.nan, "Fp2 is NaN", 8),
        (slice(1100, 1200), 90.0, "Fp2 is clipped", 8),
    ],
)
def test_read_eeg_reports_flat_clipped_and_nan_channels(
    tmp_path, segment, value, expected_message, usable_seconds
):
    values = generate_eeg()
    values[2, segment] = value
    subject, problems = check_single_recording(write_brainvision(tmp_path / "a.vhdr", values))
    assert expected_message in problems
    assert (subject and subject.usable_seconds["eeg"]) == usable_seconds
    assert subject is None or np.isfinite(subject.windows["eeg"]).all()


# File name: (electrode to request, expected error message or None).
REAL_FILES = {
    "duplicate_channel_labels.edf": ("F1", "2 channels for F1"),
    "test.bdf": ("Fp1", None),
    "test.edf": ("A1", None),
    "test.vhdr": ("Fpz", None),
    "test.eeg": ("Fp1", "Name the .vhdr"),
    "test.vmrk": ("Fp1", "Name the .vhdr"),
    "test_bin_raw.fif": ("Fp1", "lacks the channel Fp1. It has EEG 001"),
    "test_egi.raw": ("Fp1", "shorter than one window"),
    "test_old_layout_latin1_software_filter.vhdr": ("F7", None),
    "test_uneven_samp.edf": ("Fp1", "lacks the channel Fp1"),
}


@pytest.mark.parametrize("name", REAL_FILES)
def test_read_eeg_loads_real_file_or_reports_reason(real_data, tmp_path, name):
    channel, reason = REAL_FILES[name]
    rows = [("a", "HC", real_data / "formats" / "mne-python" / name)]
    check = recordings.check_subject_rows(tmp_path, rows, eeg={"channels": [channel], "window_seconds": 1})
    errors = [problem.message for problem in check.problems if problem.severity == "error"]
    assert (reason in errors[0]) if reason else (check.people and not errors), errors
