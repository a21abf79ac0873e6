"""The short-time Fourier analysis that all window features of speech share."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from fedmdd_common.arrays import Floats
from fedmdd_common.signals.speech.settings import HOP_SECONDS

# Frames transformed at a time: few enough to fit in the CPU cache.
_BLOCK_FRAME_COUNT = 48


def split_into_frames(samples: Floats, *, rate: int) -> Floats:
    """Return half-overlapping 40 ms frames of `samples` at `rate` Hz, as a view (frames, samples).

    The samples are not padded.
    """
    hop_length = round(HOP_SECONDS * rate)
    return sliding_window_view(samples, 2 * hop_length)[::hop_length]


@cache
def build_hann_window(rate: int) -> Floats:
    """Return a float32 periodic Hann window with the length of one frame at `rate` Hz."""
    return np.hanning(2 * round(HOP_SECONDS * rate) + 1)[:-1].astype(np.float32)


def get_fft_size(rate: int) -> int:
    """Return the FFT length at `rate` Hz: a power of two above 1.4 times the frame length.

    The zero padding keeps the autocorrelation from wrapping around at the period of a low voice.
    """
    return 1 << int(1.4 * len(build_hann_window(rate))).bit_length()


def compute_bin_frequencies(rate: int) -> Floats:
    """Return the frequency in Hz of each spectrogram bin at sample rate `rate`."""
    return np.fft.rfftfreq(get_fft_size(rate), 1 / rate)


def compute_power_spectrogram(frames: Floats, *, rate: int) -> Floats:
    """Return the Hann-windowed power spectra of `frames` (frames, samples), as float32 (frames, bins)."""
    padded = np.zeros((_BLOCK_FRAME_COUNT, get_fft_size(rate)), np.float32)
    power = np.empty((len(frames), get_fft_size(rate) // 2 + 1), np.float32)
    for start in range(0, len(frames), _BLOCK_FRAME_COUNT):
        block = frames[start : start + _BLOCK_FRAME_COUNT]
        np.multiply(block, build_hann_window(rate), out=padded[: len(block), : block.shape[1]])
        real_and_imaginary = fft.rfft(padded[: len(block)]).view(np.float32)
        real_and_imaginary *= real_and_imaginary
        np.add(
            real_and_imaginary[:, ::2],
            real_and_imaginary[:, 1::2],
            out=power[start : start + _BLOCK_FRAME_COUNT],
        )
    return power


def compute_rms(frames: Floats) -> Floats:
    """Return the root mean square of each of `frames` (frames, samples)."""
    frame_rms: Floats = np.sqrt(np.vecdot(frames, frames) / frames.shape[1])
    return frame_rms
