"""Noise reduction by the regularised NLMS filter (Gaikwad and Venkatesan, eqs. 2 to 6)."""

import numpy as np

from fedmdd_common.arrays import Floats
from fedmdd_common.runtime.jit import jit_compile
from fedmdd_common.signals.speech.silence import compute_frame_energy, estimate_energy_levels
from fedmdd_common.signals.speech.spectrogram import split_into_frames


def enhance_voice(voice: Floats, *, rate: int, tap_count: int, step_size: float) -> Floats:
    """Return `voice` (samples,) at `rate` Hz with white noise reduced by an adaptive line enhancer.

    Past samples predict voiced speech, but not white noise. The filter has `tap_count` taps and the NLMS step
    `step_size`. A sustained vowel has no background to measure, and loses some of its breathiness. Hum is
    predictable, so only `cancel_noise` removes it.
    """
    residual = voice - run_nlms_filter(
        voice,
        np.pad(voice, (tap_count, 0))[:-1],
        step_size=step_size,
        epsilon=tap_count * _compute_mean_power(voice),
    )
    # Consonants and onsets are unpredictable too. So each 40 ms frame loses only the fraction of its residual
    # that the background energy accounts for, which is the Wiener estimate of the noise.
    frames = split_into_frames(residual, rate=rate)
    energy = compute_frame_energy(frames)
    background_energy, _ = estimate_energy_levels(energy)
    frame_centres = np.arange(1, len(frames) + 1) * frames.shape[1] // 2
    noise_fraction = np.interp(
        np.arange(len(voice)), frame_centres, background_energy / np.maximum(energy, background_energy)
    )
    return voice - noise_fraction.astype(np.float32) * residual


def cancel_noise(voice: Floats, noise: Floats, *, tap_count: int, step_size: float) -> Floats:
    """Return `voice` (samples,) minus its NLMS estimate from `noise`, a reference channel without speech."""
    # A quarter of the taps look ahead, since the noise may reach the patient's microphone first.
    reference = np.pad(noise, (tap_count - 1 - tap_count // 4, tap_count // 4))
    return voice - run_nlms_filter(
        voice, reference, step_size=step_size, epsilon=tap_count * _compute_mean_power(noise)
    )


def run_nlms_filter(desired: Floats, reference: Floats, *, step_size: float, epsilon: float) -> Floats:
    """Return the NLMS estimate of each `desired[n]` from `reference[n : n + tap_count]`, as float32.

    `reference` is tap_count - 1 samples longer than `desired`. The weights start at zero, and the regulariser
    `epsilon` must be positive.
    """
    desired, reference = (
        np.ascontiguousarray(desired, np.float32),
        np.ascontiguousarray(reference, np.float32),
    )
    estimate: Floats = _run_filter_loop(desired, reference, np.float32(step_size), np.float32(epsilon))
    return estimate


def _compute_mean_power(samples: Floats) -> float:
    """Return the mean square of `samples`, plus a small positive floor.

    As a regulariser, it makes the filter independent of gain, and nearly halts adaptation in pauses.
    """
    return float(samples @ samples) / len(samples) + 1e-20


@jit_compile(fastmath=True)
def _run_filter_loop(
    desired: Floats, reference: Floats, step_size: np.float32, epsilon: np.float32
) -> Floats:
    tap_count = len(reference) - len(desired) + 1
    weights = np.zeros(tap_count, np.float32)
    estimate = np.empty_like(desired)
    for sample_index in range(len(desired)):
        tap_inputs = reference[sample_index : sample_index + tap_count]
        output, norm = np.float32(0), epsilon
        for tap in range(tap_count):
            output += weights[tap] * tap_inputs[tap]
            norm += tap_inputs[tap] * tap_inputs[tap]
        gain = step_size / norm * (desired[sample_index] - output)
        for tap in range(tap_count):
            weights[tap] += gain * tap_inputs[tap]
        estimate[sample_index] = output
    return estimate
