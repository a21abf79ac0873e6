"""EEG quality checks: flat, clipped and missing samples, mains hum, bridged electrodes and amplitude."""

from collections.abc import Sequence

import numpy as np

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.errors import FedmddError
from fedmdd_common.formatting import format_name_list
from fedmdd_common.signals.eeg.settings import MIN_AVERAGE_REFERENCE_CHANNELS
from fedmdd_common.signals.recording import Diagnostics

# Scalp EEG lies well inside this range, and outside it once multiplied or divided by a thousand.
PLAUSIBLE_MICROVOLTS = (0.3, 1000.0)


def find_flat_or_invalid_channels(samples: Floats) -> Array:
    """Return a bool mask of the bad channels of `samples` (n_channels, n_samples).

    A channel is bad if it is flat, or its missing or clipped fraction exceeds the median channel's by 0.2.
    """
    invalid_fractions = np.ones(len(samples))
    for index, channel in enumerate(samples):
        finite_samples, minimum, maximum = _get_finite_range(channel)
        if minimum < maximum:
            invalid_fractions[index] = 1 - np.count_nonzero(
                (minimum < finite_samples) & (finite_samples < maximum)
            ) / len(channel)
    is_bad: Array = (invalid_fractions == 1) | (invalid_fractions > np.median(invalid_fractions) + 0.2)
    return is_bad


def find_valid_samples(samples: Floats, names: Sequence[str], diagnostics: Diagnostics) -> Array:
    """Return a bool mask (n_samples,) of the `samples` that are neither missing nor clipped in any channel.

    `samples` has shape (n_channels, n_samples). Warn in `diagnostics` of each affected channel. Raise
    FedmddError if a channel is flat or all NaN.
    """
    valid_mask = np.ones(samples.shape[1], bool)
    for name, channel in zip(names, samples, strict=True):
        finite_samples, minimum, maximum = _get_finite_range(channel)
        if not len(finite_samples):
            raise FedmddError(f"the channel {name} contains only NaN.")
        if len(finite_samples) < len(channel):
            finite = np.isfinite(channel)
            diagnostics.warnings.append(
                f"{name} is NaN for {_format_percentage(~finite)} of its samples, which are excluded."
            )
            valid_mask &= finite
        if minimum == maximum:
            raise FedmddError(f"the channel {name} is flat. Its electrode may have been off.")
        at_extreme = (channel == minimum) | (channel == maximum)
        # Only a saturated amplifier stays at the minimum or maximum for three consecutive samples.
        if np.count_nonzero(at_extreme[2:] & at_extreme[1:-1] & at_extreme[:-2]) > 0.001 * len(channel):
            diagnostics.warnings.append(
                f"{name} is clipped for {_format_percentage(at_extreme)} of its samples, which are excluded."
            )
            valid_mask &= ~at_extreme
    return valid_mask


def find_hum_only_channels(
    samples: Floats, rate: float, names: Sequence[str], diagnostics: Diagnostics
) -> Array:
    """Return a bool mask of the channels of `samples` (n_channels, n_samples) that contain only mains hum.

    `rate` is in Hz. Warn in `diagnostics` of bridged electrodes. Raise FedmddError if all channels record the
    same signal.
    """
    frame_length = min(round(2 * rate), samples.shape[1])
    frame_starts = np.unique(np.linspace(0, samples.shape[1] - frame_length, 12).astype(int))
    frames = np.nan_to_num(
        np.stack([samples[:, start : start + frame_length] for start in frame_starts], axis=1)
    )
    spectra = np.fft.rfft((frames - frames.mean(axis=2, keepdims=True)) * np.hanning(frame_length))
    frequencies_hz = np.fft.rfftfreq(frame_length, 1 / rate)
    band_spectra = spectra[..., (frequencies_hz >= 1) & (frequencies_hz <= 20)].transpose(1, 0, 2)
    cross_powers = (band_spectra @ band_spectra.conj().mT).real  # (n_frames, n_channels, n_channels)
    frame_powers = np.diagonal(cross_powers, axis1=1, axis2=2)
    band_power = frame_powers.sum(axis=0)
    mains_power = (np.abs(spectra[..., np.abs(np.abs(frequencies_hz - 55) - 5) <= 1.5]) ** 2).sum(axis=(1, 2))
    # A channel with EEG under strong hum still has 1-20 Hz power comparable to that of the other channels.
    is_hum_only: Array = (band_power < 1e-4 * mains_power) | (
        (band_power < 1e-2 * mains_power) & (band_power < 1e-2 * np.median(band_power))
    )
    active_indices = np.flatnonzero(~is_hum_only & (band_power > 0))
    if len(active_indices) > 1:
        first_indices, second_indices = active_indices[np.array(np.triu_indices(len(active_indices), 1))]
        # The electrical distance (Tenke and Kayser, 2001). Unlike an artefact, a bridge affects every frame.
        distances = (
            frame_powers[:, first_indices]
            + frame_powers[:, second_indices]
            - 2 * cross_powers[:, first_indices, second_indices]
        )
        # A few adjacent electrodes may record nearly the same signal, so their threshold is stricter.
        is_identical = (
            distances
            <= (5e-4 if len(active_indices) >= MIN_AVERAGE_REFERENCE_CHANNELS else 1e-5)
            * frame_powers[:, first_indices]
        )
        if is_identical.all():
            raise FedmddError("has one and the same signal in all its channels: the electrodes are bridged.")
        is_close = distances < 0.005 * np.median(distances, axis=1, keepdims=True)
        is_bridged = (is_identical | is_close).all(axis=0)
        if is_bridged.any():
            pairs = [
                f"{names[first]} with {names[second]}"
                for first, second in zip(first_indices[is_bridged], second_indices[is_bridged], strict=True)
            ]
            diagnostics.warnings.append(
                f"has bridged electrodes, which record the same signal: {format_name_list(pairs)}."
            )
    return is_hum_only


def check_zero_padding(samples: Floats, rate: float) -> None:
    """Raise FedmddError if constant stretches recur in the first minute of `samples` (n_channels, n_samples).

    A disconnection gives one such stretch, and an exporter that pads its data records gives one in each.
    """
    block_length = max(round(rate / 10), 2)
    block_count = min(samples.shape[1] // block_length, 600)
    blocks = samples[:, : block_count * block_length].reshape(len(samples), block_count, block_length)
    is_repeated = (blocks[..., 1:] == blocks[..., :-1]).all(axis=0)
    is_constant = is_repeated.all(axis=1)
    if np.count_nonzero(is_constant[1:] & ~is_constant[:-1]) >= max(5, block_count / 50):
        raise FedmddError(
            f"is constant for {is_repeated.mean():.0%} of the time, in short recurring stretches: its data "
            "records are padded, or "
            "samples were lost. Export it again."
        )


def find_overwhelming_artefacts(samples: Floats, rate: float) -> Array:
    """Return a bool mask (n_samples,) of seconds in which most channels of `samples` far exceed EEG.

    `samples` is (n_channels, n_samples) in microvolts. Window rejection is relative, so it would take the EEG
    beside many such seconds for flat. It handles a few of them, for which the mask is all False.
    """
    frame_length, mask = max(int(rate), 2), np.zeros(samples.shape[1], bool)
    frames = samples[:, : len(mask) // frame_length * frame_length].reshape(len(samples), -1, frame_length)
    if frames.shape[1]:
        amplitudes = np.median(np.nan_to_num(frames[..., :: max(frame_length // 32, 1)].std(axis=2)), axis=0)
        typical = np.quantile(amplitudes, 0.2)
        if 2 <= typical <= 100 and (is_artefact := amplitudes > max(30 * typical, 300)).mean() > 0.05:
            mask[: frames[0].size] = np.repeat(is_artefact, frame_length)
    return mask


def find_segments(valid_mask: Array, breaks: Sequence[int], *, min_length: float) -> list[slice]:
    """Return the contiguous ranges of samples in which `valid_mask` is True.

    Segments are also split at the sample indices `breaks`. Those under `min_length` samples are dropped.
    """
    edges = np.unique([0, *breaks, *(np.flatnonzero(valid_mask[1:] != valid_mask[:-1]) + 1), len(valid_mask)])
    is_retained = valid_mask[edges[:-1]] & (np.diff(edges) >= min_length)
    return [
        slice(start, stop)
        for start, stop in zip(edges[:-1][is_retained], edges[1:][is_retained], strict=True)
    ]


def estimate_amplitude(segment: Floats, rate: float) -> float:
    """Return the median standard deviation of one-second frames of `segment`, or 0 if all are flat.

    `segment` is (n_channels, n_samples) at `rate` Hz. The result is robust to offset, slow drift and blinks.
    """
    frame_length = max(2, int(rate))
    frames = segment[:, : segment.shape[1] // frame_length * frame_length].reshape(
        len(segment), -1, frame_length
    )
    frame_std = frames[:, :: max(1, frames.shape[1] // 60)].std(axis=2)
    return float(np.median(frame_std[frame_std > 0])) if frame_std.any() else 0.0


def _get_finite_range(channel: Floats) -> tuple[Floats, float, float]:
    """Return the finite samples of `channel`, their minimum and their maximum."""
    minimum, maximum = channel.min(), channel.max()
    if np.isfinite(minimum) and np.isfinite(maximum):
        return channel, minimum, maximum
    finite_samples = channel[np.isfinite(channel)]
    return finite_samples, finite_samples.min(initial=np.inf), finite_samples.max(initial=-np.inf)


def _format_percentage(mask: Array) -> str:
    return f"{100 * mask.mean():.3g}%"
