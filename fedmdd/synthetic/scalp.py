"""Synthetic whole-scalp EEG: a source under each electrode, spatially blurred by volume conduction."""

import numpy as np

from fedmdd.synthetic.waveforms import (
    compute_spectral_peak,
    generate_background_spectrum,
    generate_blinks,
    generate_coloured_noise,
)
from fedmdd_common.arrays import Floats

# 10-20 and ear electrodes, in degrees: polar angle from the vertex, and azimuth clockwise from the nose.
_ANGLES = {
    "Fp1": (90, -18), "Fp2": (90, 18),
    "F7": (90, -54), "F3": (60, -39), "Fz": (45, 0), "F4": (60, 39), "F8": (90, 54),
    "T7": (90, -90), "C3": (45, -90), "Cz": (0, 0), "C4": (45, 90), "T8": (90, 90),
    "P7": (90, -126), "P3": (60, -141), "Pz": (45, 180), "P4": (60, 141), "P8": (90, 126),
    "O1": (90, -162), "O2": (90, 162),
    "A1": (125, -90), "A2": (125, 90),
}  # fmt: skip
ELECTRODES = tuple(_ANGLES)
_POLAR_ANGLES, _AZIMUTHS = np.radians(list(_ANGLES.values())).T
_LATERAL_POSITIONS = np.sin(_POLAR_ANGLES) * np.sin(_AZIMUTHS)
_POSITIONS = np.column_stack(
    [_LATERAL_POSITIONS, np.sin(_POLAR_ANGLES) * np.cos(_AZIMUTHS), np.cos(_POLAR_ANGLES)]
)
# Traits affect only lower frequencies, so that no hospital's low-pass filter removes a class effect.
_MAX_TRAIT_FREQUENCY_HZ = 20


def generate_scalp_eeg(traits: Floats, *, seconds: int, sample_rate: int, rng: np.random.Generator) -> Floats:
    """Return reference-free scalp potentials in µV, with shape (n_electrodes, seconds * sample_rate).

    Rows follow `ELECTRODES`. `traits` (6,) are the subject's standardised latent traits.
    """
    sample_count = seconds * sample_rate
    amplitude = _compute_source_spectra(traits, np.fft.rfftfreq(sample_count, 1 / sample_rate), rng)
    sources = generate_coloured_noise(
        amplitude, row_count=len(ELECTRODES), sample_count=sample_count, sample_rate=sample_rate, rng=rng
    )
    mixing_matrix = np.hstack([_compute_spatial_weights(name, width=0.55) for name in ELECTRODES])
    # The random gain models differences in skull attenuation.
    mixing_matrix *= rng.lognormal(0, 0.08) / np.linalg.norm(mixing_matrix, axis=1, keepdims=True)
    microvolts: Floats = mixing_matrix @ sources + _compute_spatial_weights(
        "Fp1", "Fp2", width=0.5
    ) * generate_blinks(sample_count, sample_rate=sample_rate, rng=rng)
    return microvolts


def _compute_source_spectra(traits: Floats, frequencies: Floats, rng: np.random.Generator) -> Floats:
    """Return each source's amplitude spectral density in µV/√Hz, with shape (n_electrodes, n_frequencies).

    Each oscillation is spatially local, so an average reference does not cancel it.
    """
    theta, alpha, beta, asymmetry, slowing, gamma = traits
    posterior_weights = (0.35 + _compute_spatial_weights("O1", "Pz", "O2", width=0.6)) * np.exp(
        -0.35 * asymmetry * _LATERAL_POSITIONS[:, None]
    )
    low_frequencies = frequencies[frequencies < _MAX_TRAIT_FREQUENCY_HZ]
    band_peaks = (
        7
        * np.exp(0.4 * theta)
        * _compute_spatial_weights("Fz", width=0.7)
        * compute_spectral_peak(low_frequencies, 5.5, 1.1),
        9
        * np.exp(-0.4 * alpha)
        * posterior_weights
        * compute_spectral_peak(low_frequencies, 10.3 - 0.35 * slowing, 0.9),
        5
        * np.exp(0.4 * beta)
        * _compute_spatial_weights("F3", "F4", width=0.5)
        * compute_spectral_peak(low_frequencies, 15, 1.2),
        # The gamma trait has to act below the limit too, so it scales an 18 Hz posterior temporal peak.
        6
        * np.exp(-0.4 * gamma)
        * _compute_spatial_weights("P7", "P8", width=0.5)
        * compute_spectral_peak(low_frequencies, 18, 0.7),
    )
    high_beta = (
        rng.lognormal(0.3, 0.3)
        * _compute_spatial_weights("C3", "C4", width=0.6)
        * compute_spectral_peak(frequencies, rng.normal(23, 1), 3)
    )
    power = generate_background_spectrum(frequencies, rng) ** 2 + high_beta**2
    power[:, : len(low_frequencies)] += np.square(band_peaks).sum(axis=0)
    amplitude: Floats = np.sqrt(power) * rng.lognormal(0, 0.05, (len(ELECTRODES), 1))
    return amplitude


def _compute_spatial_weights(*centres: str, width: float) -> Floats:
    """Return weights (n_electrodes, 1) that decay from 1 at the nearest of `centres` over `width` radians."""
    cosines = _POSITIONS @ _POSITIONS[[ELECTRODES.index(name) for name in centres]].T
    weights: Floats = np.exp((cosines.max(axis=1, keepdims=True) - 1) / width**2)
    return weights
