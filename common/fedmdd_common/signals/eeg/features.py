"""Windowed spectral features of resting-state EEG."""

from collections.abc import Sequence

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals.eeg.bandpass import apply_bandpass
from fedmdd_common.signals.eeg.blinks import regress_blinks
from fedmdd_common.signals.eeg.names import compute_filter_edges, find_symmetric_pairs
from fedmdd_common.signals.eeg.settings import EegSettings

# Relative to the recording's squared median amplitude, so that the features stay invariant to gain.
_POWER_FLOOR = 1e-6
# A window is flat if a channel's peak-to-peak amplitude is at most this fraction of its 90th percentile.
_FLAT_AMPLITUDE_RATIO = 0.02


def compute_window_features(segments: Sequence[Floats], *, rate: float, settings: EegSettings) -> Floats:
    """Return the features of the artefact-free windows, as float32 (n_windows, n_frames, n_features).

    Each of `segments` is finite and gap-free, with shape (n_channels, n_samples), sampled at `rate` Hz, and
    has its channels in the study's order. Its unit matters only when `settings.scale` is "microvolts". Raise
    FedmddError if `rate` is too low or no window is usable.
    """
    return compute_log_power(
        drop_bad_windows(filter_into_windows(segments, rate=rate, settings=settings), settings), settings
    )


def filter_into_windows(segments: Sequence[Floats], *, rate: float, settings: EegSettings) -> Floats:
    """Resample, band-pass filter and split `segments` into (n_windows, n_channels, n_samples).

    Raise FedmddError if `rate` (Hz) is below twice `settings.high_hz`, or no segment fills a window.
    """
    if rate < 2 * settings.high_hz:
        raise FedmddError(f"sampled at {rate:g} Hz, too slowly for the study's {settings.high_hz:g} Hz.")
    long_segments = [segment for segment in segments if segment.shape[1] >= settings.window_seconds * rate]
    if not long_segments:
        raise FedmddError(f"has no segment as long as one window of {settings.window_seconds:g} s.")
    windows = np.concatenate(
        [
            _split_into_windows(_resample_and_filter(segment, rate, settings), settings)
            for segment in long_segments
        ]
    )
    return (
        regress_blinks(windows, settings.channels, settings.sample_rate)
        if settings.remove_blinks
        else windows
    )


def drop_bad_windows(windows: Floats, settings: EegSettings) -> Floats:
    """Return the `windows` (n_windows, n_channels, n_samples) that are not flat and have no artefact.

    Raise FedmddError if none remains.
    """
    retained_windows: Floats = windows[find_clean_windows(windows, settings.artefact_limit)]
    if not len(retained_windows):
        raise FedmddError("every window is flat or contains a gross artefact.")
    return retained_windows


def compute_log_power(windows: Floats, settings: EegSettings) -> Floats:
    """Return the log band power of `windows`, or its cepstrum if `settings.features` is "mfcc".

    `windows` has shape (n_windows, n_channels, n_samples). The result is float32 (n_windows, n_frames,
    n_features), and is independent of gain unless `settings.scale` is "microvolts".
    """
    median_amplitude = _compute_median_amplitude(windows)
    scaled_windows = np.divide(windows, median_amplitude, out=np.empty(windows.shape, np.float32))
    power = _compute_band_power(scaled_windows, settings)
    log_powers: Floats = np.log(power + _POWER_FLOOR)
    if settings.scale == "microvolts":
        log_powers += 2 * np.log(median_amplitude)
    else:
        # Normalise by the mean log power, which weights all bands equally. Frontal amplitude would be a
        # poor normaliser, because it is mostly eye movement.
        log_powers -= log_powers[:, : len(settings.channels)].mean(dtype=np.float64)
    if settings.features == "mfcc":
        log_powers = fft.dct(log_powers, norm="ortho")
    return (
        log_powers.transpose(0, 2, 1, 3).reshape(len(log_powers), log_powers.shape[2], -1).astype(np.float32)
    )


def _resample_and_filter(segment: Floats, rate: float, settings: EegSettings) -> Floats:
    """Detrend, resample and band-pass filter each channel of `segment` (n_channels, n_samples)."""
    ramp = np.linspace(0, 1, segment.shape[1])
    trend = np.empty(segment.shape[1])
    detrended = np.empty(segment.shape[1], np.float32)
    resampled_channels = []
    for channel in segment:
        # Detrend first: the resampler zero-pads its input, so an offset or drift would ring at the ends.
        np.multiply(ramp, channel[-1] - channel[0], out=trend)
        trend += channel[0]
        np.subtract(channel, trend, out=detrended)  # soxr computes in float32 for any input dtype
        # At the default 100 Hz, soxr's anti-aliasing filter also removes both 50 and 60 Hz mains.
        resampled_channels.append(soxr.resample(detrended, rate, settings.sample_rate))
    return apply_bandpass(
        np.stack(resampled_channels),
        rate=settings.sample_rate,
        low_hz=settings.low_hz,
        high_hz=settings.high_hz,
    )


def _split_into_windows(segment: Floats, settings: EegSettings) -> Floats:
    """Split `segment` into (n_windows, n_channels, n_samples), dropping an incomplete last window."""
    window_length = round(settings.window_seconds * settings.sample_rate)
    window_count = segment.shape[1] // window_length
    return (
        segment[:, : window_count * window_length]
        .reshape(len(segment), window_count, window_length)
        .transpose(1, 0, 2)
    )


def find_clean_windows(windows: Floats, artefact_limit: float) -> Array:
    """Return a bool mask (n_windows,) of the windows with a normal amplitude in every channel.

    A normal peak-to-peak amplitude is not flat, and is below `artefact_limit` times the channel's median.
    """
    peak_to_peak = np.ptp(windows, axis=2)
    # Exclude flat windows first, so that they do not set the median of a mostly flat recording.
    is_not_flat: Array = (peak_to_peak > _FLAT_AMPLITUDE_RATIO * np.quantile(peak_to_peak, 0.9, axis=0)).all(
        axis=1
    )
    if not is_not_flat.any():
        return is_not_flat
    is_clean: Array = is_not_flat & (
        peak_to_peak < artefact_limit * np.median(peak_to_peak[is_not_flat], axis=0)
    ).all(axis=1)
    return is_clean


def _compute_median_amplitude(windows: Floats) -> float:
    """Return the median absolute sample. One partition is several times as fast as `numpy.median`."""
    amplitudes, middle_index = np.abs(windows).ravel(), windows.size // 2
    amplitudes.partition(middle_index)
    return float(amplitudes[middle_index])


def _compute_band_power(windows: Floats, settings: EegSettings) -> Floats:
    """Return the power (n_windows, n_traces, n_frames, n_bands) in each triangular filter's band.

    `windows` (n_windows, n_channels, n_samples) is split into half-overlapping frames. The traces depend on
    `settings.features`: the channels for "scalp", the channels and their left-right differences for "bands",
    and one trace of the channels' mean power for "mfcc".
    """
    if settings.features == "bands":
        # Blinks and the reference electrode are common to both hemispheres, and cancel in a difference.
        pairs = find_symmetric_pairs(settings.channels)
        windows = np.hstack([windows, *(windows[:, [left]] - windows[:, [right]] for left, right in pairs)])
    frame_length = round(settings.frame_seconds * settings.sample_rate)
    taper = np.hanning(frame_length + 1)[:-1].astype(np.float32)
    spectrum = fft.rfft(
        sliding_window_view(windows, frame_length, axis=2)[:, :, :: frame_length // 2] * taper
    )
    edges_hz = compute_filter_edges(settings)
    frequencies_hz = fft.rfftfreq(frame_length, 1 / settings.sample_rate)
    filter_bank = np.array(
        [np.interp(frequencies_hz, edges_hz[band : band + 3], (0, 1, 0)) for band in range(settings.bands)]
    )
    filter_bank /= filter_bank.sum(axis=1, keepdims=True) * (taper**2).sum()
    power: Floats = (spectrum.real**2 + spectrum.imag**2) @ filter_bank.T.astype(np.float32)
    return power.mean(axis=1, keepdims=True) if settings.features == "mfcc" else power
