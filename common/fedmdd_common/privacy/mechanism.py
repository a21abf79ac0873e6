"""The Gaussian mechanism for subject-level differential privacy, and its privacy accounting.

Every noised sum is this mechanism on bounded contributions, one per subject. By default, neighbouring
federations have the same counts and differ in one subject's contribution being replaced by a neutral one.
With `privacy.epsilon`, they differ by one subject added or removed. Gaussian mechanisms compose exactly:
their costs μ² add up to the cost of a single equivalent mechanism (Dong, Roth and Su, 2022).
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from blake3 import blake3

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.config.study import Study
from fedmdd_common.privacy.calibration import Calibration

# A site shares the noise of a sum with at most this many sites whose identities it has not pinned.
MAX_UNVERIFIED_SHARES = 10


@dataclass(frozen=True)
class GaussianMechanism:
    """The clipping and noise of one sum. A field that `calibrations` lacks is released exactly."""

    calibrations: Mapping[str, Calibration]  # by field name, each with the cost at which it is released

    @classmethod
    def from_calibrations(
        cls, calibrations: Mapping[str, Calibration], budget: float | None
    ) -> "GaussianMechanism":
        """Return the mechanism with the default noise of `calibrations`, raised to cost at most `budget`.

        With a `budget` of None, counts are exact. Otherwise the fields share it in proportion to their costs.
        """
        noised = {name: calibration for name, calibration in calibrations.items() if calibration.cost}
        if budget is None:
            return cls(
                {name: calibration for name, calibration in noised.items() if not calibration.is_count}
            )
        factor = budget / (sum(calibration.cost for calibration in noised.values()) or 1)
        return cls(
            {
                name: replace(
                    calibration, cost=calibration.cost * (factor if calibration.is_count else min(factor, 1))
                )
                for name, calibration in noised.items()
            }
        )

    @property
    def cost(self) -> float:
        """The privacy cost μ² of the sum, which is additive under composition."""
        return sum(calibration.cost for calibration in self.calibrations.values())

    def get_noise_std(self, field_name: str) -> float:
        """Return the standard deviation of the noise that each value of a field needs, 0 for an exact one."""
        calibration = self.calibrations.get(field_name)
        return calibration.sensitivity / math.sqrt(calibration.cost) if calibration else 0

    def clip_contribution(self, field_name: str, values: Array) -> Array:
        """Return one contribution's `values` of a field, clipped if it needs that, or zeros if they are not
        finite.
        """
        if not (calibration := self.calibrations.get(field_name)):
            return values
        return clip_vector(values, calibration.sensitivity if calibration.needs_clipping else math.inf)

    def add_noise(self, sums: Mapping[str, Array], *, share_count: int, secret: bytes) -> dict[str, Array]:
        """Return a site's `sums`, by field name, plus its part of the noise.

        The noise variance is divided among `share_count` sites. The 32-byte `secret` seeds the noise, so
        a repeated request gets the same reply.
        """
        noisy_sums = dict(sums)
        for name in self.calibrations:
            noise = _sample_standard_normal(sums[name].size, name, secret).reshape(sums[name].shape)
            noisy_sums[name] = sums[name] + noise * (self.get_noise_std(name) / math.sqrt(share_count))
        return noisy_sums


def clip_vector(values: Array, max_norm: float) -> Array:
    """Return `values` scaled down to an L2 norm of at most `max_norm`, or zeros if their norm is
    not finite.
    """
    if not math.isfinite(norm := float(np.linalg.norm(values))):
        return np.zeros_like(values)
    return values * (max_norm / norm) if norm > max_norm else values


def compute_study_cost(study: Study) -> float:
    """Return the privacy cost that `privacy.epsilon` allows a run of `study`, or infinity if it is
    not set.
    """
    privacy = study.privacy
    return math.inf if privacy.epsilon is None else compute_cost(privacy.epsilon, privacy.delta)


@functools.lru_cache
def compute_epsilon(cost: float, delta: float) -> float:
    """Return the ε, at `delta`, of Gaussian mechanisms whose privacy costs add up to `cost`."""
    if not cost:
        return 0.0
    from dp_accounting import gaussian_mechanism  # slow to import

    with np.errstate(divide="ignore"):  # its search takes the logarithm of 0 at a large cost
        return float(gaussian_mechanism.get_epsilon_gaussian(cost**-0.5, delta))


@functools.lru_cache
def compute_cost(epsilon: float, delta: float) -> float:
    """Return the largest privacy cost that satisfies (`epsilon`, `delta`)-differential privacy."""
    from dp_accounting import gaussian_mechanism

    # The margin prevents rounding errors from taking a finished run above its epsilon.
    with np.errstate(divide="ignore"):
        return float(gaussian_mechanism.get_sigma_gaussian(epsilon, delta) * (1 + 1e-6)) ** -2


def _sample_standard_normal(size: int, field_name: str, secret: bytes) -> Floats:
    """Return standard normal noise (size,) from a BLAKE3 stream, reproducible only with `secret`."""
    from scipy.special import ndtri

    stream = blake3(b"noise " + field_name.encode(), key=secret).digest(8 * size)
    return np.asarray(ndtri(((np.frombuffer(stream, np.uint64) >> np.uint64(12)) + 0.5) / 2**52))
