"""Detecting speech in a cleaned voice, and dividing it into windows of features."""

from dataclasses import dataclass

import numpy as np

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals.speech.features import compute_window_features
from fedmdd_common.signals.speech.settings import HOP_SECONDS, SpeechSettings
from fedmdd_common.signals.speech.silence import (
    compute_frame_energy,
    compute_pause_fractions,
    compute_vad_mask,
)
from fedmdd_common.signals.speech.spectrogram import split_into_frames

MIN_SPEECH_SECONDS = 0.2


@dataclass(frozen=True)
class SpeechFrames:
    """The frames of one recording, scaled so that its speech has unit power, with their windows."""

    frames: Floats  # (frames, samples)
    vad_mask: Array  # (frames,), false in silence
    window_indices: list[Array]  # the indices of each window's frames
    usable_seconds: float


def detect_speech(voice: Floats, settings: SpeechSettings) -> SpeechFrames:
    """Split `voice` into frames, detect those with speech, and group the frames into windows.

    `voice` is (samples,) at `settings.sample_rate`, and at least one frame long. The frames are scaled so
    that speech has unit power, and the windows omit silent ones if `settings.remove_silence` is set. Raises
    FedmddError if there is less than MIN_SPEECH_SECONDS of speech.
    """
    energy = compute_frame_energy(split_into_frames(voice, rate=settings.sample_rate))
    vad_mask = compute_vad_mask(energy, silence_db=settings.silence_db)
    if vad_mask.sum() < round(MIN_SPEECH_SECONDS / HOP_SECONDS):
        raise FedmddError(f"holds less than {MIN_SPEECH_SECONDS:g} s of sound above its background.")
    frame_indices = np.flatnonzero(vad_mask) if settings.remove_silence else np.arange(len(vad_mask))
    frames = split_into_frames(voice / np.sqrt(energy[vad_mask].mean()), rate=settings.sample_rate)
    return SpeechFrames(
        frames, vad_mask, _split_into_windows(frame_indices, settings), len(frame_indices) * HOP_SECONDS
    )


def compute_speech_windows(speech: SpeechFrames, settings: SpeechSettings, *, warp: float = 1.0) -> Floats:
    """Return the features of each window of `speech`, float32 (windows, frames, features).

    `warp` is the VTLN warp factor. In spontaneous speech a frame index holds a different sound in every
    window, whereas a quantile is comparable across windows of any length. Quantiles discard order, so in that
    layout the SDCC blocks duplicate each other.
    """
    pause_fractions = compute_pause_fractions(speech.vad_mask)
    windows = [
        compute_window_features(speech.frames[window], pause_fractions[window], settings=settings, warp=warp)
        for window in speech.window_indices
    ]
    return np.array(windows, np.float32)


def _split_into_windows(frame_indices: Array, settings: SpeechSettings) -> list[Array]:
    """Split `frame_indices` into at most `settings.max_windows` evenly spaced, non-overlapping windows.

    A final partial window is included if it is at least half full, or is the only one.
    """
    window_length = round(settings.window_seconds / HOP_SECONDS)
    window_count = max(1, (len(frame_indices) + window_length // 2) // window_length)
    starts = (
        np.linspace(0, window_count - 1, min(window_count, settings.max_windows)).round().astype(int)
        * window_length
    )
    return [frame_indices[start : start + window_length] for start in starts]
