"""Decoding audio files with libsndfile or FFmpeg, even where the suffix or the header's length is wrong."""

import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from fedmdd_common import limits
from fedmdd_common.arrays import Floats
from fedmdd_common.data_settings import SETTINGS_FILE
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals.recording import Diagnostics

# The maximum number of decoded samples over all channels. It bounds memory use.
MAX_SAMPLE_COUNT = 60_000_000
_UNKNOWN_FRAME_COUNT = 2**62  # libsndfile reports the maximum integer for an unknown length
# FFmpeg misdetects 1 in 20 headerless files as a rare format, so any other format needs a matching suffix.
_RELIABLY_DETECTED_FORMATS = [
    "aac",
    "ac3",
    "aiff",
    "amr",
    "asf",
    "au",
    "avi",
    "caf",
    "dss",
    "flac",
    "flv",
    "matroska",
    "mov",
    "mp3",
    "mpeg",
    "mpegts",
    "ogg",
    "w64",
    "wav",
    "wv",
]
_READ_TO_END_WARNING = "has a header that gives no length, or too short a one, so it was read to its end."


@dataclass(frozen=True)
class DecodedAudio:
    """Decoded samples, with their rate in Hz and the duration of the whole source."""

    samples: Floats  # float32 (channels, samples)
    rate: int
    duration_seconds: float


def has_audio_stream(path: Path) -> bool:
    """Return whether FFmpeg finds an audio stream in the file at `path`."""
    with suppress(FedmddError, OSError), _open_container(path) as container:
        return bool(container.streams.audio)
    return False


def compute_max_frame_count(
    rate: int, channel_count: int, duration_seconds: float, max_seconds: float
) -> int:
    """Return the maximum number of samples per channel to decode, given `max_seconds` and the memory bound.

    Raises FedmddError if `rate` (Hz), `channel_count` or `duration_seconds` exceeds its limit.
    """
    limits.check_upper_limit(channel_count, limits.MAX_AUDIO_CHANNELS, "channels")
    limits.check_upper_limit(rate, limits.MAX_AUDIO_SAMPLE_RATE, "samples a second")
    limits.check_upper_limit(duration_seconds / 3600, limits.MAX_AUDIO_HOURS, "hours")
    return min(int(max_seconds * rate), MAX_SAMPLE_COUNT // channel_count)


def decode_file(path: Path, max_seconds: float, track: int | None, diagnostics: Diagnostics) -> DecodedAudio:
    """Decode at most the first `max_seconds` of the file at `path`. `track` is its 1-based audio track.

    libsndfile is tried first, since it loads faster. FFmpeg decodes what libsndfile would reject or truncate.
    Appends warnings to `diagnostics`, and raises FedmddError if the file is not readable audio.
    """
    if not _has_samples_after_data_chunk(path, diagnostics):
        try:
            file = soundfile.SoundFile(path)
        except soundfile.LibsndfileError:
            return _decode_with_ffmpeg(path, max_seconds, track, diagnostics)
        with file:
            header_seconds = 0 if file.frames >= _UNKNOWN_FRAME_COUNT else file.frames / file.samplerate
            frame_count = compute_max_frame_count(file.samplerate, file.channels, header_seconds, max_seconds)
            if (
                file.format not in ("MP3", "OGG", "FLAC")
                or _sum_packet_seconds(path) <= 1.02 * header_seconds + 0.3
            ):
                return DecodedAudio(
                    file.read(frame_count, "float32", always_2d=True).T, file.samplerate, header_seconds
                )
    diagnostics.warnings.append(_READ_TO_END_WARNING)
    return _decode_with_ffmpeg(path, max_seconds, track, diagnostics, ignore_length="1")


def _has_samples_after_data_chunk(path: Path, diagnostics: Diagnostics) -> bool:
    """Return whether `path` is a WAV file with samples after its data chunk, which libsndfile would not read.

    Also appends a warning to `diagnostics` if the chunk extends past the end of the file, which libsndfile
    accepts silently.
    """
    file_size, data_end = path.stat().st_size, None
    with path.open("rb") as file:
        if file.read(12)[:4] != b"RIFF":
            return False
        while not data_end and len(header := file.read(8)) == 8:
            chunk_id, chunk_size = struct.unpack("<4sI", header)
            chunk_end = file.seek(chunk_size + chunk_size % 2, 1)
            data_end = chunk_end if chunk_id == b"data" else None
        next_header = file.read(8)
    if data_end and data_end > file_size + 1:
        is_size_unknown = data_end >= 0x7FFF0000 > file_size
        diagnostics.warnings.append(
            _READ_TO_END_WARNING
            if is_size_unknown
            else f"is truncated to {file_size / data_end:.0%} of its length. What is there is used."
        )
    if not data_end or file_size - data_end < 4096 or next_header.startswith(b"ID3"):
        return False
    chunk_id, chunk_size = struct.unpack("<4sI", next_header)
    return chunk_id == b"RIFF" or not (
        re.fullmatch(rb"[\w ]{4}", chunk_id) and data_end + chunk_size <= file_size
    )


def _sum_packet_seconds(path: Path) -> float:
    """Return the total duration of the first audio track's packets, or 0 if FFmpeg cannot read the file.

    The header of concatenated files holds only the first file's duration.
    """
    with suppress(FedmddError), _open_container(path) as container:
        return float(
            sum(packet.duration * packet.time_base for packet in container.demux(audio=0) if packet.duration)
        )
    return 0


@contextmanager
def _open_container(path: Path, **options: str) -> Iterator[Any]:
    """Open `path` as a PyAV container with the FFmpeg `options`. Raises FedmddError if it is unreadable."""
    import av

    with path.open("rb") as file:
        try:
            # With no protocol, FFmpeg cannot follow a playlist to other files or hosts.
            with av.open(file, "r", options=options | {"protocol_whitelist": "none"}) as container:
                container_format = container.format
                if (
                    container_format.name.partition(",")[0] in _RELIABLY_DETECTED_FORMATS
                    or path.suffix[1:].lower() in container_format.extensions
                ):
                    yield container
                    return
                cause = "its format is not known"
        except av.FFmpegError as error:
            cause = error.strerror or "its format is not known"
        file.seek(0)
        if path.suffix.lower() == ".wav" and file.read(4) != b"RIFF":
            cause = "it has no RIFF header, so its rate and depth are unknown"
    raise FedmddError(f"is not readable audio: {cause}.")


def _decode_with_ffmpeg(
    path: Path, max_seconds: float, track: int | None, diagnostics: Diagnostics, **options: str
) -> DecodedAudio:
    """Decode at most the first `max_seconds` of the 1-based audio `track`, or of track 1 if it is None."""
    with _open_container(path, **options) as container:
        if not (tracks := container.streams.audio):
            raise FedmddError("holds no audio track.")
        if len(tracks) > 1 and not track:
            diagnostics.warnings.append(
                f"has {len(tracks)} audio tracks, and track 1 is used. "
                f"Give the patient's as patient_track in {SETTINGS_FILE}."
            )
        if 1 < len(tracks) < (track or 1):
            raise FedmddError(f"has {len(tracks)} audio tracks, fewer than patient_track in {SETTINGS_FILE}.")
        stream = tracks[min(track or 1, len(tracks)) - 1]
        rate, channel_count, header_seconds = (
            stream.cctx.rate,
            stream.cctx.channels,
            (container.duration or 0) / 1e6,
        )
        max_frame_count = compute_max_frame_count(rate, channel_count, header_seconds, max_seconds)
        blocks, frame_count = [np.empty((channel_count, 0), np.float32)], 0
        for block in _decode_blocks(container, stream, diagnostics):
            blocks.append(block)
            if (frame_count := frame_count + block.shape[1]) >= max_frame_count:
                break
    return DecodedAudio(
        np.hstack(blocks)[:, :max_frame_count],
        rate,
        frame_count / rate if frame_count < max_frame_count else max(header_seconds, frame_count / rate),
    )


def _decode_blocks(container: Any, stream: Any, diagnostics: Diagnostics) -> Iterator[Floats]:
    """Yield float32 blocks (channels, samples) of `stream`, all at its initial rate and channel layout.

    Concatenated files may change both, and have tags between packets. Invalid packets are skipped, with a
    warning in `diagnostics`.
    """
    import av

    output_format, resamplers, invalid_packet_count = (
        {"format": "fltp", "layout": stream.cctx.layout.name, "rate": stream.cctx.rate},
        {},
        0,
    )
    for packet in container.demux(stream):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            frames, invalid_packet_count = [], invalid_packet_count + 1
        for frame in frames:
            if (input_format := (frame.format.name, frame.layout.name, frame.rate)) not in resamplers:
                resamplers[input_format] = av.AudioResampler(**output_format)
            yield from (
                resampled.to_ndarray().astype(np.float32)
                for resampled in resamplers[input_format].resample(frame)
            )
    if invalid_packet_count and _READ_TO_END_WARNING not in diagnostics.warnings:
        diagnostics.warnings.append("has damaged packets, which are left out.")
