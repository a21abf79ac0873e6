"""Synthetic frontal EEG: a 1/f background with oscillations, blinks, drift and mains interference."""

import numpy as np

from fedmdd.synthetic.waveforms import (
    compute_spectral_peak,
    generate_background_spectrum,
    generate_blinks,
    generate_coloured_noise,
)
from fedmdd_common.arrays import Array, Floats

SAMPLE_RATE = 250


def generate_frontal_eeg(traits: Floats, *, seconds: float, rng: np.random.Generator) -> Array:
    """Return `seconds` of resting EEG at `SAMPLE_RATE`, as signed ADC counts with shape (3, n_samples).

    The channels are Fp1, Fpz and Fp2. `traits` (6,) are the subject's standardised latent traits.
    """
    theta, alpha, beta, asymmetry, slowing, gamma = traits
    sample_count = max(2, round(seconds * SAMPLE_RATE))
    frequencies = np.fft.rfftfreq(sample_count, 1 / SAMPLE_RATE)

    def generate_correlated_noise(amplitude: Floats) -> Floats:
        """Return noise (3, n_samples) with the spectrum `amplitude`, correlated like adjacent electrodes."""
        sources = generate_coloured_noise(
            amplitude, row_count=4, sample_count=sample_count, sample_rate=SAMPLE_RATE, rng=rng
        )
        mixed: Floats = 0.8 * sources[0] + 0.6 * sources[1:]
        return mixed

    band_peaks = (
        3.5 * np.exp(0.3 * theta) * compute_spectral_peak(frequencies, 5.5, 1.1)
        + 1.8 * np.exp(0.3 * beta) * compute_spectral_peak(frequencies, 19, 3)
        + 0.9 * np.exp(-0.3 * gamma) * compute_spectral_peak(frequencies, 35, 5)
    )
    alpha_peak = 5 * np.exp(-0.3 * alpha) * compute_spectral_peak(frequencies, 10.3 - 0.35 * slowing, 0.9)
    hemisphere_gains = np.exp(0.12 * asymmetry * np.array([[1], [0], [-1]]))
    microvolts = generate_correlated_noise(
        np.hypot(generate_background_spectrum(frequencies, rng), band_peaks)
    ) + hemisphere_gains * generate_correlated_noise(alpha_peak)
    times = np.arange(sample_count) / SAMPLE_RATE
    microvolts += generate_blinks(sample_count, sample_rate=SAMPLE_RATE, rng=rng) + rng.uniform(
        1, 8
    ) * np.sin(2 * np.pi * 50 * times)
    microvolts += rng.normal(0, 300, (3, 1)) * np.exp(-times / 120) + rng.normal(0, 200, (3, 1))
    adc_counts: Array = np.rint(microvolts * rng.lognormal(np.log(40), 0.4)).astype(np.int64)
    return adc_counts
