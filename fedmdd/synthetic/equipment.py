"""Models of a hospital's EEG amplifier and microphone: referencing, filtering and added noise."""

from dataclasses import dataclass

import numpy as np
import soxr

from fedmdd.synthetic import speech
from fedmdd.synthetic.scalp import ELECTRODES
from fedmdd.synthetic.waveforms import compute_bandpass_gain
from fedmdd_common.arrays import Floats

_MODERN_NAMES = {"T3": "T7", "T4": "T8", "T5": "P7", "T6": "P8"}
_SENSOR_NOISE_MICROVOLTS = 0.5


@dataclass(frozen=True, kw_only=True)
class Amplifier:
    """An EEG amplifier's montage, passband, mains frequency, sample rate and gain."""

    channels: str  # the electrodes in the file's order and spelling, separated by spaces
    label: str  # the format of a channel name, with {} for its electrode
    reference: str  # the electrodes whose mean is subtracted, separated by spaces
    passband_hz: tuple[float, float]  # Hz
    mains_frequency: int  # Hz
    sample_rate: int  # Hz
    gain: float

    def record(self, scalp_potentials: Floats, rng: np.random.Generator) -> dict[str, Floats]:
        """Return the recorded microvolts (n_samples,) by channel name.

        `scalp_potentials` (n_electrodes, n_samples) are in µV at `sample_rate`, in the order of `ELECTRODES`.
        """
        sample_count = scalp_potentials.shape[1]
        line_noise = np.sin(2 * np.pi * self.mains_frequency * np.arange(sample_count) / self.sample_rate)
        # Line noise differs between electrodes, so no reference cancels it completely.
        measured = (scalp_potentials + rng.uniform(1, 8, (len(scalp_potentials), 1)) * line_noise).astype(
            np.float32
        )
        measured += _SENSOR_NOISE_MICROVOLTS * rng.standard_normal(scalp_potentials.shape, np.float32)
        referenced = measured[_get_electrode_indices(self.channels)] - measured[
            _get_electrode_indices(self.reference)
        ].mean(axis=0)
        response = self.gain * compute_bandpass_gain(
            np.fft.rfftfreq(sample_count, 1 / self.sample_rate), self.passband_hz
        )
        filtered = np.fft.irfft(np.fft.rfft(referenced) * response.astype(np.float32), sample_count)
        return dict(zip(map(self.label.format, self.channels.split()), filtered, strict=True))


@dataclass(frozen=True, kw_only=True)
class Microphone:
    """A microphone's passband, spectral tilt, noise floor and sample rate."""

    passband_hz: tuple[float, float]  # Hz
    tilt: float  # dB per octave, with 0 dB at 1 kHz
    noise_dbfs: float  # dBFS
    sample_rate: int  # Hz

    def record(self, waveform: Floats, rng: np.random.Generator) -> Floats:
        """Return the mono `waveform` (at `speech.SAMPLE_RATE`) filtered, with noise, and at `sample_rate`."""
        sample_count = len(waveform)
        frequencies = np.fft.rfftfreq(sample_count, 1 / speech.SAMPLE_RATE)
        octaves = np.log2(np.maximum(frequencies, 50) / 1000)
        response = compute_bandpass_gain(frequencies, self.passband_hz) * 10 ** (self.tilt * octaves / 20)
        filtered = np.fft.irfft(np.fft.rfft(waveform) * response.astype(np.float32), sample_count)
        filtered += 10 ** (self.noise_dbfs / 20) * rng.standard_normal(sample_count, np.float32)
        samples: Floats = soxr.resample(filtered, speech.SAMPLE_RATE, self.sample_rate)
        return samples


def _get_electrode_indices(names: str) -> list[int]:
    """Return the indices into `ELECTRODES` of the space-separated `names`, which may be old 10-20 names."""
    return [ELECTRODES.index(_MODERN_NAMES.get(name, name)) for name in names.split()]
