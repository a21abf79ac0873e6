"""Frame descriptors other than the mel cepstrum. All but the LPCCs follow librosa's definitions."""

from functools import cache

import numpy as np
from librosa import filters

from fedmdd_common.arrays import Floats
from fedmdd_common.runtime.jit import jit_compile
from fedmdd_common.signals.speech.lpcc import compute_lpcc
from fedmdd_common.signals.speech.names import get_contrast_band_edges
from fedmdd_common.signals.speech.spectrogram import compute_bin_frequencies, compute_rms, get_fft_size

_ROLL_OFF_FRACTION = 0.85
_CONTRAST_QUANTILE = 0.02


def compute_descriptors(frames: Floats, power: Floats, *, rate: int) -> list[Floats]:
    """Return the descriptors in the order of their feature names, each as (frames,) or (frames, values).

    `frames` is (frames, samples) at `rate` Hz, and `power` is its strictly positive power spectrogram
    (frames, bins).
    """
    # With bins first, the loops below handle several frames with each vector instruction.
    magnitude = np.sqrt(power.T, order="C")
    return [
        compute_lpcc(power, rate=rate),
        *_compute_spectral_shape(magnitude, (compute_bin_frequencies(rate) / 1000).astype(np.float32)),
        *(
            _compute_spectral_contrast(magnitude[band], quantile_bin_count)
            for band, quantile_bin_count in _build_contrast_bands(rate)
        ),
        _compute_chroma(power, rate=rate),
        _compute_zero_crossing_rate(frames),
        compute_rms(frames),
    ]


@jit_compile()
def _compute_spectral_shape(
    magnitude: Floats, frequencies_khz: Floats
) -> tuple[Floats, Floats, Floats, Floats]:
    """Return each frame's centroid, bandwidth and roll-off in kHz, and flatness in dB.

    `magnitude` is (bins, frames), and `frequencies_khz` is (bins,).
    """
    bin_count, frame_count = magnitude.shape
    centroid, second_moment = frequencies_khz @ magnitude, frequencies_khz**2 @ magnitude
    total = np.ones(bin_count, np.float32) @ magnitude
    roll_off_threshold = np.float32(_ROLL_OFF_FRACTION) * total
    cumulative, roll_off_bin, power = (
        np.zeros_like(total),
        np.zeros(frame_count, np.int32),
        np.zeros_like(total),
    )
    product, log_sum = np.ones(frame_count), np.zeros(frame_count)
    for bin_index in range(bin_count):
        row = magnitude[bin_index]
        for frame in range(frame_count):
            cumulative[frame] += row[frame]
            roll_off_bin[frame] += cumulative[frame] < roll_off_threshold[frame]
        for frame in range(frame_count):
            power[frame] += row[frame] * row[frame]
            product[frame] *= row[frame]
        # Take one logarithm per 64 bins, whose product stays within the range of float64.
        if bin_index % 64 == 63 or bin_index == bin_count - 1:
            log_sum += np.log10(product)
            product[:] = 1
    centroid /= total
    bandwidth = np.sqrt(np.maximum(second_moment / total - centroid**2, 0))
    return (
        centroid,
        bandwidth,
        frequencies_khz[roll_off_bin],
        20 * log_sum / bin_count - 10 * np.log10(power / bin_count),
    )


def _compute_spectral_contrast(band: Floats, quantile_bin_count: int) -> Floats:
    """Return each frame's peak-to-valley ratio in dB for `band`, a magnitude array (bins, frames).

    Peak and valley are the `quantile_bin_count` largest and smallest bins (Jiang et al., 2002).
    """
    contrast_db: Floats = 10 * np.log10(
        _sum_largest_bins(band, quantile_bin_count) / -_sum_largest_bins(-band, quantile_bin_count)
    )
    return contrast_db


@jit_compile(fastmath=True)
def _sum_largest_bins(band: Floats, quantile_bin_count: int) -> Floats:
    """Return each frame's sum of the `quantile_bin_count` largest values of `band` (bins, frames).

    This branch-free insertion sort of only the top ranks is much faster than a full sort.
    """
    ranked = np.full((quantile_bin_count + 1, band.shape[1]), -1e30, np.float32)
    ranked[0] = 1e30
    for bin_index in range(len(band)):
        for rank in range(quantile_bin_count, 0, -1):
            for frame in range(band.shape[1]):
                ranked[rank, frame] = min(
                    ranked[rank - 1, frame], max(ranked[rank, frame], band[bin_index, frame])
                )
    total: Floats = ranked[1:].sum(axis=0)
    return total


@cache
def _build_contrast_bands(rate: int) -> list[tuple[slice, int]]:
    """Return each spectral contrast band's slice of bins, and the number of bins in its peak or valley."""
    frequencies_hz, lower_edges_hz = compute_bin_frequencies(rate), get_contrast_band_edges(rate)
    bands = []
    for low_hz, high_hz in zip(lower_edges_hz, [*lower_edges_hz[1:], None], strict=True):
        start = max(int(frequencies_hz.searchsorted(low_hz)) - 1, 0)
        stop = int(frequencies_hz.searchsorted(high_hz, "right")) if high_hz else len(frequencies_hz)
        quantile_bin_count = max(round(_CONTRAST_QUANTILE * (stop - start)), 1)
        bands.append((slice(start, stop - 1 if high_hz else stop), quantile_bin_count))
    return bands


def _compute_chroma(power: Floats, *, rate: int) -> Floats:
    """Return the power of each pitch class from C, relative to the frame's strongest, as (frames, 12)."""
    class_power = power @ _build_chroma_bank(rate)
    relative_power: Floats = class_power / class_power.max(axis=1, keepdims=True)
    return relative_power


def _compute_zero_crossing_rate(frames: Floats) -> Floats:
    """Return the fraction of samples at which the sign changes, for each of `frames` (frames, samples)."""
    is_negative = frames < 0
    fraction: Floats = (is_negative[:, 1:] != is_negative[:, :-1]).sum(
        axis=1, dtype=np.uint16
    ) / frames.shape[1]
    return fraction


@cache
def _build_chroma_bank(rate: int) -> Floats:
    return np.ascontiguousarray(filters.chroma(sr=rate, n_fft=get_fft_size(rate)).T)
