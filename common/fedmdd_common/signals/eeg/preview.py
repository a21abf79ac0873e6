"""One recording as a data manager sees it: its traces, the stretches that are used, and channel quality."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soxr

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.data_settings import DataSettings
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals.eeg.bandpass import apply_bandpass
from fedmdd_common.signals.eeg.features import filter_into_windows, find_clean_windows
from fedmdd_common.signals.eeg.interpolation import find_bad_channels
from fedmdd_common.signals.eeg.readers.channels import select_channels
from fedmdd_common.signals.eeg.readers.read import open_source, read_eeg
from fedmdd_common.signals.eeg.scalp import prepare_windows
from fedmdd_common.signals.eeg.settings import EegSettings
from fedmdd_common.signals.recording import Diagnostics

DISPLAY_RATE = 100
_DISPLAY_BAND_HZ = (1, 35)
_MAX_UNMATCHED_CHANNELS = 32


@dataclass(frozen=True)
class EegPreview:
    """The channels of one recording, filtered for display."""

    names: list[str]  # as in the file
    qualities: list[str]  # "good", "flat or marked bad", "noisy" or "not used"
    traces: Floats  # (n_channels, n_samples) at `DISPLAY_RATE`
    is_used: Array  # (n_samples,): whether the study's windows include the sample
    is_calibrated: bool  # whether `traces` are in microvolts


def list_channel_names(path: Path, data_settings: DataSettings) -> list[str]:
    """Return the names of the channels in the EEG file at `path`."""
    return list(open_source(path, data_settings, Diagnostics()).channel_names)


def build_eeg_preview(path: Path, settings: EegSettings, data_settings: DataSettings) -> EegPreview:
    """Return the preview of the file at `path`. If the study cannot use it, no sample is marked as used."""
    source = open_source(path, data_settings, Diagnostics())
    selection = select_channels(
        source.channel_names,
        settings.channels,
        data_settings.channels,
        max_absent_count=len(settings.channels),
        stated_reference=source.reference,
    )
    picks = selection.picks or list(range(min(len(source.channel_names), _MAX_UNMATCHED_CHANNELS)))
    raw = source.read(picks, settings.max_seconds)
    centred = np.nan_to_num(raw.samples - np.nanmedian(raw.samples, axis=1, keepdims=True)).astype(np.float32)
    low_hz, high_hz = _DISPLAY_BAND_HZ
    traces = np.stack(
        [
            apply_bandpass(
                soxr.resample(channel, raw.rate, DISPLAY_RATE),
                rate=DISPLAY_RATE,
                low_hz=low_hz,
                high_hz=high_hz,
            )
            for channel in centred
        ]
    )
    qualities, is_used = ["not used"] * len(picks), np.zeros(traces.shape[1], bool)
    with suppress(FedmddError):  # the data check gives the cause
        recording = read_eeg(path, settings, data_settings, Diagnostics())
        by_segment = [
            filter_into_windows([segment], rate=recording.rate, settings=settings)
            for segment in recording.segments
        ]
        for is_flat, is_noisy, indices in zip(
            *find_bad_channels(np.concatenate(by_segment)), selection.pick_indices_by_electrode, strict=True
        ):
            if len(indices) == 1:
                qualities[indices[0]] = "flat or marked bad" if is_flat else "noisy" if is_noisy else "good"
        windows = prepare_windows(
            recording.segments, recording.rate, settings, Diagnostics(), selection.reference
        )[0]
        starts = np.concatenate(
            [
                start + settings.window_seconds * np.arange(len(part))
                for start, part in zip(recording.segment_start_seconds, by_segment, strict=True)
            ]
        )
        for start in starts[find_clean_windows(windows, settings.artefact_limit)]:
            is_used[round(start * DISPLAY_RATE) : round((start + settings.window_seconds) * DISPLAY_RATE)] = (
                True
            )
    return EegPreview(
        [source.channel_names[index] for index in picks], qualities, traces, is_used, raw.calibrated
    )
