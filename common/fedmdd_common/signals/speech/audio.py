"""Reading and validating audio, at its native sample rate and with all its channels."""

from numbers import Real
from pathlib import Path

import numpy as np

from fedmdd_common.errors import FedmddError
from fedmdd_common.signals.recording import Diagnostics, Recording
from fedmdd_common.signals.speech.containers import DecodedAudio, compute_max_frame_count, decode_file
from fedmdd_common.signals.speech.content import require_sound


def read_audio(
    source: object, max_seconds: float, diagnostics: Diagnostics, *, track: int | None = None
) -> Recording:
    """Return at most the first `max_seconds` of `source` as a recording of one float32 segment.

    `source` is a path or a pair (samples, rate in Hz), and `track` is the 1-based audio track of a file.
    Appends warnings and notes to `diagnostics`. Raises FedmddError if the audio is unreadable, empty, silent
    or not finite.
    """
    if isinstance(source, Path):
        audio, file_format = decode_file(source, max_seconds, track, diagnostics), source.suffix.lower()
    else:
        audio, file_format = _decode_array(source, max_seconds), "array"
    samples = audio.samples
    if not samples.size:
        raise FedmddError("holds no audio: it has zero frames.")
    channel_min, channel_max = samples.min(axis=1), samples.max(axis=1)
    if not np.isfinite([channel_min, channel_max]).all():
        raise FedmddError("holds samples that are NaN or infinite.")
    if (channel_min == channel_max).all():
        raise FedmddError(
            "is silent: all its samples are zero or the same. The microphone may have been off."
        )
    require_sound(samples[(channel_max - channel_min).argmax()])
    if (channel_min == channel_max).any():
        diagnostics.warnings.append("has a silent channel.")
    active_channels = samples if (channel_min < channel_max).all() else samples[channel_min < channel_max]
    clipped_fraction = (
        np.count_nonzero(active_channels == channel_min.min())
        + np.count_nonzero(active_channels == channel_max.max())
    ) / active_channels.size
    if clipped_fraction > 0.01:
        diagnostics.warnings.append(
            f"is clipped for {clipped_fraction:.0%} of its samples. Record at a lower level."
        )
    if audio.duration_seconds > samples.shape[1] / audio.rate + 1:
        diagnostics.notes.append(
            f"Only the first {samples.shape[1] / audio.rate:.0f} s of long audio are used."
        )
    setup = {
        "sampling rate": f"{audio.rate} Hz",
        "channel count": str(len(audio.samples)),
        "file format": file_format,
    }
    return Recording([samples], audio.rate, audio.duration_seconds, setup)


def _decode_array(source: object, max_seconds: float) -> DecodedAudio:
    """Convert a pair (samples, rate in Hz) to float32 (channels, samples), truncated to `max_seconds`."""
    match source:
        case (np.ndarray(ndim=1 | 2) as values, Real() as rate) if float(rate) >= 1000:
            samples, rate_hz = np.atleast_2d(values), round(float(rate))
        case _:
            raise FedmddError("is not a path, or a pair of an array of samples and their rate in Hz.")
    # librosa puts the channel axis first and soundfile puts it last. It is always the shorter axis.
    samples = samples if len(samples) <= samples.shape[1] or not samples.size else samples.T
    seconds = samples.shape[1] / rate_hz
    frame_count = compute_max_frame_count(rate_hz, max(len(samples), 1), seconds, max_seconds)
    return DecodedAudio(samples[:, :frame_count].astype(np.float32), rate_hz, seconds)
