"""The layout of EEG features: frame counts, feature names, frequency bands and electrode pairs."""

import re
from collections.abc import Sequence
from itertools import combinations, combinations_with_replacement, pairwise

import numpy as np

from fedmdd_common.arrays import Floats
from fedmdd_common.signals.biomarkers import BIOMARKER_FRAME_COUNT, FEATURE_TYPE
from fedmdd_common.signals.eeg.panel import PANEL
from fedmdd_common.signals.eeg.settings import EegSettings


def get_frame_count(settings: EegSettings) -> int:
    """Return the number of half-overlapping frames in one window."""
    if settings.features == FEATURE_TYPE:
        return BIOMARKER_FRAME_COUNT
    frame_length = round(settings.frame_seconds * settings.sample_rate)
    return (round(settings.window_seconds * settings.sample_rate) - frame_length) // (frame_length // 2) + 1


def get_feature_names(settings: EegSettings) -> list[str]:
    """Return the name of each feature of a window, as "family: detail"."""
    if settings.features == FEATURE_TYPE:
        return [marker.name for marker in PANEL.markers]
    if settings.features == "mfcc":
        return [f"EEG MFCC: {index}" for index in range(settings.bands)]
    channels = settings.channels
    pairs = find_symmetric_pairs(channels) if settings.features == "bands" else []
    traces = [*channels, *(f"{channels[left]}-{channels[right]}" for left, right in pairs)]
    return [
        f"{trace} power: {centre_hz:.1f} Hz"
        for trace in traces
        for centre_hz in compute_filter_edges(settings)[1:-1]
    ]


def get_summary_names(settings: EegSettings) -> list[str]:
    """Return the name of each covariance feature, or [] unless `settings.features` is "scalp"."""
    if settings.features != "scalp":
        return []
    pairs_by_kind = {"covariance": list(combinations_with_replacement(settings.channels, 2))}
    if settings.imaginary_coherency:
        pairs_by_kind["imaginary coherency"] = list(combinations(settings.channels, 2))
    return [
        f"{low:g}-{high:g} Hz {kind}: {first} {second}"
        for kind, pairs in pairs_by_kind.items()
        for low, high in get_frequency_bands(settings)
        for first, second in pairs
    ]


def get_frequency_bands(settings: EegSettings) -> list[tuple[float, float]]:
    """Return the (low, high) edges in Hz of the standard frequency bands within the pass band.

    The bands are delta, theta, alpha, low beta, high beta and gamma.
    """
    inner_edges_hz = [
        edge for edge in (4, 8, 13, 20, 30) if settings.low_hz + 1 <= edge <= settings.high_hz - 1
    ]
    return list(pairwise([settings.low_hz, *inner_edges_hz, settings.high_hz]))


def compute_filter_edges(settings: EegSettings) -> Floats:
    """Return the corner frequencies in Hz of the triangular filters, with shape (settings.bands + 2,).

    The spacing is narrowest at low frequencies, but never narrower than one FFT bin.
    """
    bin_width_hz = 1 / settings.frame_seconds
    fractions = np.linspace(0, 1, settings.bands + 2)
    start_hz, range_hz = settings.low_hz - bin_width_hz / 2, settings.high_hz - settings.low_hz + bin_width_hz
    linear_range_hz = bin_width_hz * (settings.bands + 1)
    return start_hz + linear_range_hz * fractions + (range_hz - linear_range_hz) * fractions**2


def find_symmetric_pairs(channels: Sequence[str]) -> list[tuple[int, int]]:
    """Return the (left, right) indices in `channels` of the symmetric electrode pairs.

    In the 10-20 system, an odd-numbered electrode mirrors the one with the next even number.
    """
    index_by_name = {name.lower(): index for index, name in enumerate(channels)}
    pairs = []
    for name, index in index_by_name.items():
        match = re.fullmatch(r"([a-df-z][a-z]*)(\d*[13579])", name)
        if match and (right_name := f"{match[1]}{int(match[2]) + 1}") in index_by_name:
            pairs.append((index, index_by_name[right_name]))
    return pairs
