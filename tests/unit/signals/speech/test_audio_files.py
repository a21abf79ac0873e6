"""Decoding and validating audio files."""

import shutil

import av
import numpy as np
import pytest
import soundfile
import soxr

from fedmdd_common.signals.recording import Diagnostics
from fedmdd_common.signals.speech.audio import read_audio
from fedmdd_common.signals.speech.extraction import extract_speech_features
from fedmdd_common.signals.speech.settings import SpeechSettings
from support.recordings import (
    check_single_recording,
    check_subject_rows,
    generate_voice,
    overwrite_bytes,
    write_wav,
)


def extract_windows(samples):
    return extract_speech_features(
        samples[None].astype(np.float32), rate=16_000, settings=SpeechSettings()
    ).windows


@pytest.mark.parametrize(
    ("filename", "subtype", "channels"),
    [
        ("a.wav", "PCM_16", 1),
        ("a.WAV", "PCM_24", 2),
        ("a.wav", "PCM_32", 1),
        ("a.Wav", "FLOAT", 1),
        ("a.wav", "DOUBLE", 4),
        ("a.flac", "PCM_16", 2),
        ("a.FLAC", "PCM_24", 1),
    ],
)
def test_lossless_format_gives_same_features_as_samples(tmp_path, filename, subtype, channels):
    soundfile.write(tmp_path / filename, np.tile(generate_voice()[:, None], channels), 16_000, subtype)
    subject, problems = check_single_recording(tmp_path / filename)
    assert not problems
    np.testing.assert_allclose(subject.windows["speech"], extract_windows(generate_voice()), atol=0.01)


def write_encoded_audio(path, container, codec, *tracks, rate=16_000):
    """Encode each of `tracks`, mono samples at 16 kHz, as an audio stream of `path`. Return `path`."""
    with av.open(path, "w", format=container) as file:
        streams = [file.add_stream(codec, rate=rate, layout="mono") for _ in tracks]
        for stream, samples in zip(streams, tracks, strict=True):
            frame = av.AudioFrame.from_ndarray((samples[None] * 2**15).astype(np.int16), "s16p", "mono")
            frame.sample_rate, frame.pts = 16_000, 0
            file.mux([*stream.encode(frame), *stream.encode(None)])
    return path


@pytest.mark.parametrize(
    ("filename", "container", "codec"),
    [
        ("a.webm", "webm", "libopus"),
        ("a.wav", "webm", "libopus"),
        ("a.aac", "adts", "aac"),
        ("a.3gp", "3gp", "aac"),
        ("a.ts", "mpegts", "mp2"),
        ("memo", "matroska", "flac"),
    ],
)
def test_audio_in_subject_directory_is_detected_by_content(tmp_path, filename, container, codec):
    (tmp_path / "a").mkdir()
    write_encoded_audio(tmp_path / "a" / filename, container, codec, generate_voice())
    (tmp_path / "a" / "notes.pdf").write_bytes(b"%PDF")
    subject, problems = check_single_recording(tmp_path / "a", column="audio")
    assert not problems and subject.recorded_seconds["speech"] == pytest.approx(2, abs=0.15)


def test_unsupported_file_in_subject_directory_is_reported(tmp_path):
    write_wav(tmp_path / "a" / "1.wav")
    (tmp_path / "a" / "2.ds2").write_bytes(b"\3ds2" + bytes(2000))
    assert "2.ds2" in str(check_subject_rows(tmp_path, [("a", "HC", "a")], column="audio").problems)


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile good.wav\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\ngood.wav\n#EXT-X-ENDLIST\n",
    ],
)
def test_decoder_does_not_follow_playlist(tmp_path, playlist):
    (tmp_path / "a.m3u8").write_text(playlist)
    assert check_single_recording(tmp_path / "a.m3u8", column="audio")[0] is None


@pytest.mark.parametrize(
    ("filename", "container", "codec"),
    [("a.mp3", "mp3", "libmp3lame"), ("a.ogg", "ogg", "libopus"), ("a.wav", "wav", "pcm_s16le")],
)
def test_decoder_reads_concatenated_files_completely(tmp_path, filename, container, codec):
    path = tmp_path / filename
    path.write_bytes(
        b"".join(
            write_encoded_audio(path, container, codec, generate_voice(seed)).read_bytes()
            for seed in range(3)
        )
    )
    assert check_single_recording(path)[0].recorded_seconds["speech"] == pytest.approx(6, abs=0.4)


def test_decoder_accepts_non_utf8_tag(tmp_path):
    path = write_encoded_audio(tmp_path / "a.mkv", "matroska", "flac", generate_voice())
    assert b"Lavf" in path.read_bytes()  # the tag that names the encoder
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"M\xfcll"))
    subject, problems = check_single_recording(path, column="audio")
    assert not problems and subject.recorded_seconds == {"speech": 2}


def test_decoder_ignores_tags_after_data_chunk(tmp_path):
    path = write_wav(tmp_path / "a.wav")
    path.write_bytes(path.read_bytes() + b"LIST" + (9000).to_bytes(4, "little") + bytes(9000))
    subject, problems = check_single_recording(path)
    assert not problems and subject.recorded_seconds == {"speech": 2}


@pytest.mark.parametrize(("filename", "setting"), [("a.wav", "patient_channel"), ("a.mkv", "patient_track")])
def test_data_settings_select_patient_channel_or_track(tmp_path, filename, setting):
    is_clinician_turn = np.arange(64_000) < 32_000
    clinician, patient = (
        generate_voice(40, seconds=4) * (0.02 + is_clinician_turn) * 2,
        generate_voice(1, seconds=4) * (0.02 + ~is_clinician_turn),
    )
    clinician, patient = np.rint(np.array([clinician, patient]) * 2**15) / 2**15
    if filename == "a.wav":
        soundfile.write(tmp_path / filename, np.array([clinician, patient]).T, 16_000)
    else:
        write_encoded_audio(tmp_path / filename, "matroska", "flac", clinician, patient)
    problems = check_single_recording(tmp_path / filename, column="audio")[1]
    assert setting in problems
    (tmp_path / "data-settings.toml").write_text(f"{setting} = 2\nsingle_speaker = true")
    subject, problems = check_single_recording(tmp_path / filename, column="audio")
    assert not problems
    np.testing.assert_allclose(subject.windows["speech"], extract_windows(patient), atol=0.01)


def test_same_voice_on_two_channels_gives_no_warning(tmp_path):
    soundfile.write(
        tmp_path / "a.wav", np.array([generate_voice(), 0.3 * np.roll(generate_voice(), 40)]).T, 16_000
    )
    assert check_single_recording(tmp_path / "a.wav")[1] == ""


TIME, NOISE = np.arange(48_000) / 16_000, np.random.default_rng(0).standard_normal(48_000)


@pytest.mark.parametrize(
    ("samples", "expected_message"),
    [
        (np.rint(NOISE / 2) / 2**15, "nearly silent"),
        (NOISE / 500, "steady noise"),
        (
            sum(np.sin(2 * np.pi * 59.97 * k * TIME) / k for k in range(1, 6)) / 9 + NOISE / 900,
            "hum at 60 Hz",
        ),
        (
            sum(np.sin(2 * np.pi * k * (120 * TIME + 0.1 * np.sin(30 * TIME))) / k for k in range(1, 9))
            * (1 + TIME / 12)
            / 9,
            None,
        ),
    ],
    ids=["muted", "hiss", "hum", "held vowel"],
)
def test_content_check_reports_recording_without_speech(tmp_path, samples, expected_message):
    soundfile.write(tmp_path / "a.wav", samples, 16_000)
    subject, problems = check_single_recording(tmp_path / "a.wav")
    assert (
        (not subject and expected_message in problems and "clipped" not in problems)
        if expected_message
        else not problems
    )


@pytest.mark.parametrize("filename", ["a.M4A", "misnamed.wav"])
def test_lossless_m4a_gives_same_features_as_samples(tmp_path, filename):
    subject, problems = check_single_recording(
        write_encoded_audio(tmp_path / filename, "ipod", "alac", generate_voice())
    )
    assert not problems
    np.testing.assert_allclose(subject.windows["speech"], extract_windows(generate_voice()), atol=0.01)


@pytest.mark.parametrize(
    ("write_file", "expected_message"),
    [
        (lambda path: path.touch(), "0 bytes"),
        (lambda path: soundfile.write(path, np.zeros(0), 16_000), "zero frames"),
        (lambda path: soundfile.write(path, np.zeros(32_000), 16_000), "silent"),
        (lambda path: soundfile.write(path, np.append(generate_voice(), np.nan), 16_000, "FLOAT"), "NaN"),
        (lambda path: path.write_bytes(write_wav(path).read_bytes()[44:]), "no RIFF header"),
        (lambda path: soundfile.write(path, np.zeros(30_000), 1), "hours, over the limit"),
        (lambda path: soundfile.write(path, np.zeros((10, 17)), 16_000), "channels, over the limit"),
    ],
)
def test_unusable_audio_is_rejected_with_reason(tmp_path, write_file, expected_message):
    write_file(tmp_path / "a.wav")
    subject, problems = check_single_recording(tmp_path / "a.wav")
    assert subject is None
    assert expected_message in problems


@pytest.mark.parametrize(
    ("filename", "patches"),
    [
        ("a.wav", {4: b"\0" * 4, 40: b"\0" * 4}),
        ("a.wav", {4: b"\x24\0\0\0", 40: b"\0" * 4}),
        ("a.wav", {4: b"\xff" * 4, 40: b"\xff" * 4}),
        ("a.flac", {22: b"\0" * 4}),
    ],
)
def test_decoder_reads_to_end_when_header_has_no_length(tmp_path, filename, patches):
    path = write_wav(tmp_path / filename)
    for offset, content in patches.items():
        overwrite_bytes(path, offset, content)
    subject, problems = check_single_recording(path)
    assert "gives no length" in problems
    assert subject.recorded_seconds == {"speech": 2}
    np.testing.assert_allclose(subject.windows["speech"], extract_windows(generate_voice()), atol=0.01)


def test_truncated_or_clipped_audio_is_used_with_warning(tmp_path):
    path = write_wav(tmp_path / "a.wav", seconds=4)
    path.write_bytes(path.read_bytes()[:64_044])
    subject, problems = check_single_recording(path)
    assert subject.recorded_seconds == {"speech": 2} and "truncated to 50%" in problems
    soundfile.write(path, np.clip(generate_voice() * 10, -1, 1), 16_000)
    subject, problems = check_single_recording(path)
    assert subject and "clipped" in problems


def test_read_audio_stops_at_max_seconds(tmp_path):
    recording = read_audio(write_wav(tmp_path / "a.wav", seconds=5), 2, Diagnostics())
    assert recording.duration_seconds == 5
    np.testing.assert_array_equal(recording.segments[0], [generate_voice(seconds=5)[:32_000]])


def test_read_audio_decodes_real_clip_in_nine_encodings(real_data, tmp_path):
    directory = shutil.copytree(real_data / "formats" / "audio", tmp_path / "audio")
    original = soxr.resample(*soundfile.read(directory / "float32_16k.wav"), 8000)[:36_000]
    paths = sorted(directory.iterdir())
    assert len(paths) == 9
    for path in paths:
        recording = read_audio(path, 100, Diagnostics())
        assert recording.duration_seconds == pytest.approx(4.67, abs=0.06), path
        decoded = soxr.resample(recording.segments[0][0], recording.rate, 8000)[:36_000]
        assert np.corrcoef(decoded, original)[0, 1] > 0.95, path
        check_result = check_subject_rows(tmp_path, [("a", "HC", path)], column="audio")
        assert check_result.people and not [
            problem for problem in check_result.problems if problem.subject
        ], path
