"""Voice activity detection by frame energy, relative to the recording's own level."""

import numpy as np

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.signals.speech.settings import HOP_SECONDS

_DIGITAL_SILENCE_RATIO = 1e-10
_NOISE_MARGIN_DB = 6
_MIN_SPEECH_RANGE_DB = 15
_PAUSE_CONTEXT_SECONDS = 2.0


def compute_frame_energy(frames: Floats) -> Floats:
    """Return the variance of each of `frames` (frames, samples), so that a DC offset adds no energy."""
    frame_length = frames.shape[1]
    energy: Floats = (
        np.vecdot(frames, frames) / frame_length - (np.einsum("ij->i", frames) / frame_length) ** 2
    )
    return energy


def estimate_energy_levels(energy: Floats) -> tuple[float, float]:
    """Return the background and peak levels of `energy` (frames,): its 5th and 98th percentiles.

    Frames of digital silence are ignored.
    """
    nonzero_energy = energy[energy > _DIGITAL_SILENCE_RATIO * energy.max(initial=0)]
    background, peak = np.quantile(nonzero_energy, (0.05, 0.98)) if len(nonzero_energy) else (1e-20, 1e-20)
    return float(background), float(peak)


def compute_vad_mask(energy: Floats, *, silence_db: float) -> Array:
    """Return a boolean mask (frames,) of the speech frames, from each frame's `energy`.

    Speech is within `silence_db` of the peak level and 6 dB above the background. A frame within 15 dB of the
    peak level is always speech.
    """
    background_db, peak_db = 10 * np.log10(estimate_energy_levels(energy))
    # A sustained vowel has no background to measure: its quietest frames are speech too.
    threshold_db = np.clip(
        background_db + _NOISE_MARGIN_DB, peak_db - silence_db, peak_db - _MIN_SPEECH_RANGE_DB
    )
    vad_mask: Array = energy > 10 ** (threshold_db / 10)
    return vad_mask


def compute_pause_fractions(vad_mask: Array) -> Floats:
    """Return the fraction of silent frames in the 2 s around each frame of `vad_mask` (frames,).

    Silence before the first speech frame and after the last is ignored.
    """
    first_index, last_index = np.flatnonzero(vad_mask)[[0, -1]]
    centre = np.clip(np.arange(len(vad_mask)), first_index, last_index)
    radius = round(_PAUSE_CONTEXT_SECONDS / HOP_SECONDS / 2)
    start, stop = np.maximum(centre - radius, first_index), np.minimum(centre + radius, last_index) + 1
    cumulative_silence = np.concatenate([[0], np.cumsum(~vad_mask)])
    fraction: Floats = (cumulative_silence[stop] - cumulative_silence[start]) / (stop - start)
    return fraction
