"""The EEG biomarkers of one recording. One that its electrodes or its spectrum cannot support is NaN."""

from collections.abc import Sequence

import numpy as np
from scipy import fft, ndimage

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.signals.eeg.panel import BANDS_HZ, PANEL, REGIONS
from fedmdd_common.signals.eeg.settings import MIN_AVERAGE_REFERENCE_CHANNELS

_FIT_RANGE_HZ, _PEAK_RANGE_HZ = (2, 30), (7, 14)
_MIN_PEAK_HEIGHT = 0.15  # in log10 power above the aperiodic fit
_MIN_CONNECTIVITY_WINDOWS = 4
_ASYMMETRY_PAIRS = {"frontal": ("f4", "f3"), "prefrontal": ("fp2", "fp1")}
_CORDANCE_ELECTRODES = ("Fp1", "Fpz", "Fp2", "Fz")


def compute_eeg_biomarkers(windows: Floats, channels: Sequence[str], rate: float) -> Floats:
    """Return the panel (1, 3, n_markers) of clean `windows` (n_windows, n_channels, n_samples) at `rate` Hz.

    The rows are from all windows, from the first half of them and from the second.
    """
    centred = windows - windows.mean(axis=2, keepdims=True)
    spectra = fft.rfft(centred * np.hanning(windows.shape[2] + 1)[:-1])
    frequencies_hz = fft.rfftfreq(windows.shape[2], 1 / rate)
    rows = [
        _measure_spectra(part, frequencies_hz, [name.lower() for name in channels]) if len(part) else {}
        for part in (spectra, *np.array_split(spectra, 2))
    ]
    return np.array(
        [[[row.get(marker.name, np.nan) for marker in PANEL.markers] for row in rows]], np.float32
    )


def _measure_spectra(spectra: Array, frequencies_hz: Floats, channels: list[str]) -> dict[str, float]:
    """Return the markers, by name, that the Fourier `spectra` (n_windows, n_channels, n_bins) support."""
    power = np.square(np.abs(spectra)).mean(axis=0)
    band_masks = {
        band: (low <= frequencies_hz) & (frequencies_hz < high) for band, (low, high) in BANDS_HZ.items()
    }
    band_powers = {band: power[:, mask].sum(axis=1) for band, mask in band_masks.items()}
    total_power = np.sum(list(band_powers.values()), axis=0)
    regions = {
        name: np.isin(channels, [item.lower() for item in electrodes]) for name, electrodes in REGIONS.items()
    }
    covers_scalp = all(map(np.any, regions.values())) and len(channels) >= MIN_AVERAGE_REFERENCE_CHANNELS
    regions["global"] = np.full(len(channels), covers_scalp)
    markers = {
        f"eeg.relative_power.{band}.{region}": (band_power / total_power)[mask].mean()
        for band, band_power in band_powers.items()
        for region, mask in regions.items()
        if mask.any()
    }
    for region, pair in _ASYMMETRY_PAIRS.items():
        if set(pair) <= set(channels):
            right, left = (band_powers["alpha"][channels.index(name)] for name in pair)
            markers[f"eeg.{region}_alpha_asymmetry"] = np.log(right / left)
    markers["eeg.aperiodic_exponent"] = -fit_aperiodic_line(power.mean(axis=0), frequencies_hz)[0]
    if regions["posterior"].any():
        markers["eeg.alpha_peak_frequency"] = find_alpha_peak(
            power[regions["posterior"]].mean(axis=0), frequencies_hz
        )
    if (
        covers_scalp
        and (is_midline := np.isin(channels, [name.lower() for name in _CORDANCE_ELECTRODES])).any()
    ):
        theta_powers = (band_powers["theta"], band_powers["theta"] / total_power)
        cordance = np.sum([(root - root.mean()) / root.std() for root in np.sqrt(theta_powers)], axis=0)
        markers["eeg.theta_cordance.frontal"] = cordance[is_midline].mean()
    if covers_scalp and len(spectra) >= _MIN_CONNECTIVITY_WINDOWS:
        markers |= {
            f"eeg.connectivity.{band}": compute_mean_wpli(spectra[..., mask])
            for band, mask in band_masks.items()
        }
    return markers


def fit_aperiodic_line(power: Floats, frequencies_hz: Floats) -> Floats:
    """Return the slope and intercept of log10 `power` (n_bins,) over log10 frequency, without its peaks.

    Peaks only add power, so the line is refitted on the half of the bins that lie lowest against it.
    """
    is_fitted = (_FIT_RANGE_HZ[0] <= frequencies_hz) & (frequencies_hz <= _FIT_RANGE_HZ[1])
    x, y = np.log10(frequencies_hz[is_fitted]), _smooth_log_power(power, frequencies_hz)[is_fitted]
    is_aperiodic = np.ones(len(x), bool)
    for _ in range(6):
        line = np.polyfit(x[is_aperiodic], y[is_aperiodic], 1)
        residuals = y - np.polyval(line, x)
        is_aperiodic = residuals <= np.median(residuals)
    return line


def find_alpha_peak(power: Floats, frequencies_hz: Floats) -> float:
    """Return the frequency of the highest alpha peak of `power` (n_bins,) above its aperiodic fit, or NaN."""
    indices = np.flatnonzero((_PEAK_RANGE_HZ[0] <= frequencies_hz) & (frequencies_hz <= _PEAK_RANGE_HZ[1]))
    line = fit_aperiodic_line(power, frequencies_hz)
    excess = _smooth_log_power(power, frequencies_hz)[indices] - np.polyval(
        line, np.log10(frequencies_hz[indices])
    )
    if not 0 < (peak := int(excess.argmax())) < len(excess) - 1 or excess[peak] < _MIN_PEAK_HEIGHT:
        return np.nan
    left, centre, right = excess[peak - 1 : peak + 2]
    offset = (right - left) / (2 * (2 * centre - left - right))  # the vertex of the parabola through them
    return float(frequencies_hz[indices[peak]] + offset * frequencies_hz[1])


def compute_mean_wpli(spectra: Array) -> float:
    """Return the debiased squared wPLI (Vinck et al., 2011) of `spectra` (n_windows, n_channels, n_bins).

    It is the mean over the bins and over all pairs of channels.
    """
    scale = np.abs(spectra).mean()  # so that float32 holds the fourth power of any unit
    real, imaginary = ((part / scale).astype(np.float32) for part in (spectra.real, spectra.imag))
    indices = []
    for first in range(spectra.shape[1] - 1):
        lags = imaginary[:, [first]] * real[:, first + 1 :] - real[:, [first]] * imaginary[:, first + 1 :]
        squares = np.square(lags).sum(axis=0)
        denominators = np.abs(lags).sum(axis=0) ** 2 - squares
        indices.append(
            np.divide(lags.sum(axis=0) ** 2 - squares, denominators, out=0 * squares, where=denominators > 0)
        )
    return float(np.concatenate(indices).mean())


def _smooth_log_power(power: Floats, frequencies_hz: Floats) -> Floats:
    """Return log10 `power`, smoothed by a Gaussian with a standard deviation of 0.3 Hz."""
    return np.asarray(ndimage.gaussian_filter1d(np.log10(power + 1e-30), 0.3 / frequencies_hz[1]))
