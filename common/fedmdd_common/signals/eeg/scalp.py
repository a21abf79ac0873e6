"""Whole-scalp features of one recording: power at each electrode, and the covariance between electrodes."""

from collections.abc import Sequence

import numpy as np
from scipy import fft

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals.eeg.features import compute_log_power, drop_bad_windows, filter_into_windows
from fedmdd_common.signals.eeg.interpolation import (
    ChannelInterpolation,
    find_bad_channels,
    plan_interpolation,
)
from fedmdd_common.signals.eeg.names import get_frequency_bands
from fedmdd_common.signals.eeg.settings import EegSettings
from fedmdd_common.signals.recording import Diagnostics

# The fraction of a band's mean variance that is added to each electrode's variance. It keeps the logarithm
# of a cleaned, low-rank recording finite, and suppresses the smallest eigenvalues, which are amplifier noise.
_SHRINKAGE = 0.02


def compute_scalp_features(
    segments: Sequence[Floats],
    *,
    rate: float,
    settings: EegSettings,
    diagnostics: Diagnostics,
    reference: str = "unnamed",
) -> tuple[Floats, Floats]:
    """Return the log power of the windows of `segments`, and the log covariance of each frequency band.

    The shapes are (n_windows, n_frames, n_features) and (1, n_summary_features). Each segment is (n_channels,
    n_samples) at `rate` Hz, with zeros for an absent electrode. `reference` is the reference that the file
    states. With enough electrodes, bad ones are interpolated, with a warning in `diagnostics`, and the data
    are re-referenced to their average. Raise FedmddError if the recording is unusable.
    """
    windows, interpolation = clean_windows(segments, rate, settings, diagnostics, reference)
    cross_spectra = _compute_cross_spectra(windows, settings)
    covariances = cross_spectra.real.copy()
    if interpolation:
        centring_matrix = _build_centring_matrix(len(settings.channels))
        covariances += [
            centring_matrix @ interpolation.estimate_error_covariance(covariance) @ centring_matrix
            for covariance in covariances
        ]
    summary = _compute_log_covariances(covariances).ravel()
    if settings.imaginary_coherency:  # Nolte et al. (2004)
        amplitudes = np.sqrt(np.diagonal(covariances, axis1=1, axis2=2))
        coherency = cross_spectra.imag / (amplitudes[:, None] * amplitudes[..., None])
        summary = np.append(summary, coherency[:, *np.triu_indices(len(settings.channels), 1)])
    return compute_log_power(windows, settings), summary[None].astype(np.float32)


def clean_windows(
    segments: Sequence[Floats], rate: float, settings: EegSettings, diagnostics: Diagnostics, reference: str
) -> tuple[Floats, ChannelInterpolation | None]:
    """Return the clean, filtered windows (n_windows, n_channels, n_samples), and any interpolation.

    The arguments are those of `compute_scalp_features`.
    """
    windows, interpolation = prepare_windows(segments, rate, settings, diagnostics, reference)
    return drop_bad_windows(windows, settings), interpolation


def prepare_windows(
    segments: Sequence[Floats], rate: float, settings: EegSettings, diagnostics: Diagnostics, reference: str
) -> tuple[Floats, ChannelInterpolation | None]:
    """Return what `clean_windows` does, but with the windows that have artefacts."""
    windows, interpolation = filter_into_windows(segments, rate=rate, settings=settings), None
    if settings.uses_average_reference:
        centring_matrix = _build_centring_matrix(len(settings.channels))
        interpolation = _plan_bad_channel_interpolation(windows, settings, diagnostics, reference)
        windows = (centring_matrix @ interpolation.matrix if interpolation else centring_matrix).astype(
            np.float32
        ) @ windows
    return windows, interpolation


def _build_centring_matrix(channel_count: int) -> Floats:
    return np.eye(channel_count) - 1 / channel_count


def _plan_bad_channel_interpolation(
    windows: Floats, settings: EegSettings, diagnostics: Diagnostics, reference: str
) -> ChannelInterpolation | None:
    """Return the interpolation of the flat and noisy electrodes of `windows`, or None if there are none.

    Report them in `diagnostics`. Raise FedmddError if more than `settings.max_interpolated_count` need
    interpolation.
    """
    flat, noisy = find_bad_channels(windows)
    if not (flat | noisy).any():
        return None
    names, interpolation = np.array(settings.channels), None
    if (flat | noisy).sum() <= settings.max_interpolated_count + 1:  # one of them may be the reference
        interpolation = plan_interpolation(
            windows, settings.channels, flat=flat, noisy=noisy, reference_name=reference
        )
    if interpolation is None or interpolation.interpolated_mask.sum() > settings.max_interpolated_count:
        raise FedmddError(
            f"has no usable signal at {', '.join(names[flat | noisy])}. "
            f"At most {settings.max_interpolated_count} of the study's electrodes may be absent or bad."
        )
    if interpolation.interpolated_mask.any():
        diagnostics.warnings.append(
            f"has no usable signal at {', '.join(names[interpolation.interpolated_mask])}, "
            "so the signal there is interpolated from the other electrodes."
        )
    for name in names[flat & ~interpolation.interpolated_mask]:
        diagnostics.notes.append(
            f"{name} is absent or flat, and appears to be the reference, so it is treated as the reference."
        )
    return interpolation


def _compute_cross_spectra(windows: Floats, settings: EegSettings) -> Array:
    """Return the mean complex covariance of `windows` by band, as (n_bands, n_electrodes, n_electrodes).

    Each window's covariance is normalised to trace 1, so that a movement artefact cannot dominate.
    """
    spectra = fft.rfft(windows * np.hanning(windows.shape[2]).astype(np.float32))
    frequencies_hz, band_covariances = fft.rfftfreq(windows.shape[2], 1 / settings.sample_rate), []
    for low_hz, high_hz in get_frequency_bands(settings):
        band_spectra = spectra[..., (low_hz <= frequencies_hz) & (frequencies_hz < high_hz)]
        window_covariances = band_spectra @ band_spectra.conj().mT
        band_covariances.append(
            (window_covariances / np.trace(window_covariances, axis1=1, axis2=2).real[:, None, None]).mean(
                axis=0, dtype=complex
            )
        )
    return np.array(band_covariances)


def _compute_log_covariances(covariances: Floats) -> Floats:
    """Return the upper triangle of the matrix logarithm of each of `covariances` (Barachant et al., 2012).

    Each band is scaled to a mean variance of 1, so the result is invariant to any gain or filter that the
    electrodes share.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(covariances)
    logarithms = (
        eigenvectors * np.log(eigenvalues / eigenvalues.mean(axis=1, keepdims=True) + _SHRINKAGE)[:, None]
    ) @ eigenvectors.mT
    upper_triangles: Floats = logarithms[:, *np.triu_indices(covariances.shape[1])]
    return upper_triangles
