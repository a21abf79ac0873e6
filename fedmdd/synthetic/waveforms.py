"""The spectra and waveforms that synthetic recordings are built from."""

import numpy as np

from fedmdd_common.arrays import Floats


def compute_spectral_peak(frequencies: Floats, centre: float, width: float) -> Floats:
    """Return a Gaussian peak of height 1 at `frequencies`, with mean `centre` and std `width`, all in Hz."""
    peak: Floats = np.exp(-0.5 * ((frequencies - centre) / width) ** 2)
    return peak


def generate_background_spectrum(frequencies: Floats, rng: np.random.Generator) -> Floats:
    """Return a 1/f amplitude spectral density in µV/√Hz at `frequencies` (Hz), with a random exponent."""
    amplitude: Floats = 6 / np.sqrt(frequencies + 0.5) ** rng.normal(1.2, 0.05)
    return amplitude


def compute_bandpass_gain(frequencies: Floats, band: tuple[float, float]) -> Floats:
    """Return the gain at `frequencies` of a Butterworth band-pass filter with the edges `band`, in Hz.

    The high-pass is of order 2 and the low-pass of order 4.
    """
    low, high = band
    gain: Floats = frequencies**2 / np.sqrt((frequencies**4 + low**4) * (1 + (frequencies / high) ** 8))
    return gain


def generate_coloured_noise(
    amplitude: Floats, *, row_count: int, sample_count: int, sample_rate: int, rng: np.random.Generator
) -> Floats:
    """Return independent Gaussian noise with shape (row_count, sample_count).

    `amplitude` is its amplitude spectral density at the real FFT's frequencies, shared or for each row.
    """
    white_spectrum = rng.standard_normal((row_count, sample_count // 2 + 1, 2)).view(np.complex128)[..., 0]
    noise: Floats = (
        np.fft.irfft(white_spectrum * amplitude, sample_count) * np.sqrt(sample_count * sample_rate) / 2
    )
    return noise


def generate_blinks(sample_count: int, *, sample_rate: int, rng: np.random.Generator) -> Floats:
    """Return a forehead signal (sample_count,) in µV, with a random rate of two to eight blinks a minute."""
    onset_mask = rng.random(sample_count) < rng.uniform(2, 8) / 60 / sample_rate
    blink_waveform = np.hanning(int(0.35 * sample_rate))
    return np.convolve(onset_mask * rng.uniform(50, 120, sample_count), blink_waveform)[:sample_count]
