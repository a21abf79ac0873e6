"""Bad-channel detection and interpolation.

The scalp potential is modelled as a smooth random field plus a constant, which is the unknown reference.
Interpolation is then ordinary kriging, which the field's precision matrix gives in closed form.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals.eeg.readers.channels import normalize_electrode_name
from fedmdd_common.signals.eeg.readers.raw import use_mne

# The chord length, on a head of radius 1, at which the field's correlation falls to about 0.5.
_CORRELATION_RANGE = 1.0
# An electrode is flat if its standard deviation is at most _FLAT_STD_RATIO times the median electrode's. It
# is noisy if that ratio exceeds _NOISY_STD_RATIO and its correlation with all others is below the minimum.
_FLAT_STD_RATIO, _NOISY_STD_RATIO, _MIN_CORRELATION = 0.02, 6.0, 0.6


@dataclass(frozen=True)
class ChannelInterpolation:
    """A linear interpolation of absent and bad electrodes from the others, with its error model."""

    matrix: Floats  # (n_electrodes, n_electrodes): maps the recorded potentials to those of all electrodes
    interpolated_mask: Array  # bool (n_electrodes,)
    # (n_electrodes, n_electrodes): the covariance of the interpolation errors, for a field of variance 1.
    unit_error_covariance: Floats
    # (n_known, n_electrodes): gives each known electrode's leave-one-out residual, scaled to that variance.
    residual_weights: Floats

    def estimate_error_covariance(self, covariance: Floats) -> Floats:
        """Return the covariance of the interpolation errors, given the `covariance` of the EEG.

        Both have shape (n_electrodes, n_electrodes). The scale is the median variance of the known
        electrodes' leave-one-out residuals. Without this term, the covariance of interpolated data is
        rank-deficient.
        """
        variance = np.median(
            np.einsum("ij,jk,ik->i", self.residual_weights, covariance, self.residual_weights)
        )
        error_covariance: Floats = variance * self.unit_error_covariance
        return error_covariance


def find_bad_channels(windows: Floats) -> tuple[Array, Array]:
    """Return bool masks (n_electrodes,) of the mostly flat electrodes and of the noisy electrodes.

    `windows` has shape (n_windows, n_electrodes, n_samples).
    """
    recorded_std = np.median(windows.std(axis=2), axis=0)
    flat = recorded_std <= _FLAT_STD_RATIO * np.median(recorded_std)
    if flat.all():
        return flat, ~flat
    # Re-reference to the median across electrodes, because a noisy electrode would corrupt the mean.
    window_subset = windows[:: len(windows) // 30 + 1]
    window_subset = window_subset - np.median(window_subset[:, ~flat], axis=1, keepdims=True)
    rereferenced_std = np.median(window_subset.std(axis=2), axis=0)
    # A strong oscillation can have as high an amplitude as noise, but correlates with another electrode.
    traces = window_subset.transpose(1, 0, 2).reshape(len(rereferenced_std), -1)
    traces /= np.linalg.norm(traces, axis=1, keepdims=True) + 1e-300
    uncorrelated = (
        np.abs(traces @ traces.T - np.eye(len(rereferenced_std)))[:, ~flat].max(axis=1) < _MIN_CORRELATION
    )
    return flat, ~flat & uncorrelated & (
        rereferenced_std > _NOISY_STD_RATIO * np.median(rereferenced_std[~flat])
    )


def plan_interpolation(
    windows: Floats, names: Sequence[str], *, flat: Array, noisy: Array, reference_name: str
) -> ChannelInterpolation:
    """Return the interpolation of the electrodes in the bool masks `flat` (or absent) and `noisy`.

    A flat electrode that is the recording's reference stays at zero. `reference_name` is the reference that
    the file states. If it is "unnamed" or "REF", the reference is inferred from `windows` (n_windows,
    n_electrodes, n_samples). Raise FedmddError if one of `names` has no standard position.
    """
    interpolation = _build_kriging_interpolation(names, flat | noisy)
    if reference_name.lower() in {"unnamed", "ref"}:
        is_reference = _infer_reference(
            windows, interpolation, flat & np.strings.endswith(np.strings.lower(names), "z")
        )
    else:
        is_reference = flat & [
            normalize_electrode_name(name) == normalize_electrode_name(reference_name) for name in names
        ]
    interpolation = _build_kriging_interpolation(names, (flat | noisy) & ~is_reference)
    return replace(interpolation, matrix=interpolation.matrix * ~is_reference)


def _infer_reference(windows: Floats, interpolation: ChannelInterpolation, is_candidate: Array) -> Array:
    """Return a bool mask (n_electrodes,) of the probable reference electrode, all False if none.

    `is_candidate` marks the flat midline electrodes, because a scalp reference lies on the midline. At the
    reference, the variance that `interpolation` predicts from the other electrodes of `windows` is little
    more than the interpolation error. So the candidate with the lowest such ratio is chosen, if it is below
    4.
    """
    covariance = np.einsum("wct,wdt->cd", windows, windows, optimize=True)
    predicted_variance = np.diag(interpolation.matrix @ covariance @ interpolation.matrix.T)
    variance_ratios = np.full(len(is_candidate), np.inf)
    np.divide(
        predicted_variance,
        np.diag(interpolation.estimate_error_covariance(covariance)),
        out=variance_ratios,
        where=is_candidate,
    )
    is_reference: Array = (np.arange(len(is_candidate)) == variance_ratios.argmin()) & (variance_ratios < 4)
    return is_reference


def _build_kriging_interpolation(names: Sequence[str], unknown: Array) -> ChannelInterpolation:
    """Return the kriging interpolation of the electrodes in the bool mask `unknown` from the others."""
    positions, known = _get_electrode_positions(tuple(names)), ~unknown
    distance = np.sqrt(3) * np.linalg.norm(positions[:, None] - positions, axis=2) / _CORRELATION_RANGE
    # A Matérn 3/2 kernel, a nugget, and a large constant that models the unknown reference.
    field_covariance = (1 + distance) * np.exp(-distance) + 1e-3 * np.eye(len(names)) + 1e6
    precision = np.linalg.inv(field_covariance)
    unit_error_covariance = np.zeros_like(field_covariance)
    weights = np.diag(known.astype(float))
    unit_error_covariance[np.ix_(unknown, unknown)] = np.linalg.inv(precision[np.ix_(unknown, unknown)])
    weights -= unit_error_covariance @ (precision * known)
    known_precision = np.linalg.inv(field_covariance[np.ix_(known, known)])
    residual_weights = np.zeros((known.sum(), len(names)))
    residual_weights[:, known] = known_precision / np.sqrt(np.diag(known_precision))[:, None]
    return ChannelInterpolation(weights, unknown, unit_error_covariance, residual_weights)


@functools.cache
def _get_electrode_positions(names: tuple[str, ...]) -> Floats:
    """Return the standard 10-05 positions of `names` as unit vectors (n_electrodes, 3)."""
    with use_mne() as mne:
        positions = mne.channels.make_standard_montage("spherical_1005").get_positions()["ch_pos"]
    positions_by_name = {
        name.lower(): position / np.linalg.norm(position) for name, position in positions.items()
    }
    if unknown_names := [name for name in names if normalize_electrode_name(name) not in positions_by_name]:
        raise FedmddError(
            f"has an absent or bad electrode, and the position of {unknown_names[0]} is unknown."
        )
    return np.array([positions_by_name[normalize_electrode_name(name)] for name in names])
