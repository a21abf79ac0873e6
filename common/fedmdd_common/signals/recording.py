"""The samples and diagnostics that a signal's reader returns."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property

import numpy as np
from blake3 import blake3

from fedmdd_common.arrays import Array, Floats


@dataclass
class Diagnostics:
    """Warnings and notes collected while a recording is read and its features are extracted.

    They are separate from `Recording` because they are also reported when the recording is rejected.
    """

    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # each is reported once, however many recordings have it
    ignored_markers: list[str] = field(default_factory=list)
    implausibility: str = ""  # why the recording does not seem to be of its signal


@dataclass(frozen=True)
class Recording:
    """The usable samples of one recording, with its sampling rate and acquisition setup."""

    segments: list[Floats]  # finite, gap-free (n_channels, n_samples) segments of the samples that were read
    rate: float  # sampling rate in Hz
    duration_seconds: float  # the length of the whole recording
    setup: dict[str, str]  # acquisition properties that could confound the label

    channels: Sequence[str] = ()  # channel names, if the format has them
    segments_before_exclusion: list[Floats] | None = (
        None  # the segments with annotations ignored, if that differs
    )
    segment_start_seconds: Sequence[float] = ()
    excluded_seconds: float = 0  # the duration that annotations exclude
    start_date: date | None = None  # from the header. It never leaves the site.
    patient_channel_index: int | None = (
        None  # index of the channel with the subject's voice, if the site sets one
    )

    @cached_property
    def _rising_masks(self) -> list[Array]:
        """Per segment, whether each sample exceeds the previous one: bool (n_channels, n_samples - 1)."""
        return [
            segment[:, 1:] > segment[:, :-1] for segment in self.segments_before_exclusion or self.segments
        ]

    def compute_fingerprint(self) -> str:
        """Return a SHA-256 hex digest that identifies duplicates of this recording.

        It hashes only whether each sample exceeds the previous one, so a copy has the same fingerprint
        whatever its format, gain, unit or annotations.
        """
        digest = hashlib.sha256()
        for rising_mask in self._rising_masks:
            digest.update(np.packbits(rising_mask).tobytes())
        return digest.hexdigest()

    def compute_channel_fingerprints(self) -> dict[str, str]:
        """Return {fingerprint: channel name}, to detect duplicated channels. Flat ones are omitted.

        A fingerprint is a hex digest of whether each of the channel's samples exceeds the previous one.
        """
        packed_rows = np.hstack([np.packbits(rising_mask, axis=1) for rising_mask in self._rising_masks])
        names = self.channels or [f"channel {number}" for number in range(1, len(packed_rows) + 1)]
        return {
            blake3(packed_row.tobytes()).hexdigest(12): name
            for packed_row, name in zip(packed_rows, names, strict=True)
            if packed_row.any()
        }

    def compute_spectrum(self, frequencies_hz: Floats) -> Floats:
        """Return the power spectrum at `frequencies_hz` in dB relative to its median, as float32.

        It averages 16 unfiltered frames of the longest segment, and is NaN above the Nyquist frequency.
        """
        segment = max(self.segments, key=lambda segment: segment.shape[1])
        frame_length = min(segment.shape[1], round(2 * self.rate / frequencies_hz[0]))
        frame_starts = np.linspace(0, segment.shape[1] - frame_length, 16).astype(int)
        frames = np.stack([segment[:, start : start + frame_length] for start in frame_starts]).astype(
            np.float64
        )
        frames = (frames - frames.mean(axis=2, keepdims=True)) * np.hanning(frame_length)
        power = (np.abs(np.fft.rfft(frames)) ** 2).mean(axis=(0, 1))
        power_db = 10 * np.log10(power + 1e-300)
        sampled_db = np.interp(
            frequencies_hz, np.fft.rfftfreq(frame_length, 1 / self.rate), power_db, right=np.nan
        )
        relative_db: Floats = (sampled_db - np.nanmedian(sampled_db)).astype(np.float32)
        return relative_db
