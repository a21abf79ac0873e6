"""Turning each marker's regression into a standardised effect with its interval, p-value and q-value."""

import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from fedmdd_common.analysis.regression import Fit, adjust_p_values
from fedmdd_common.analysis.results import Estimate
from fedmdd_common.datasets.description.records import CohortDescription
from fedmdd_common.signals import SIGNALS

_E = TypeVar("_E", bound=Estimate)


def build_estimate(fit: Fit, index: int, *, step: float, raw_factor: float) -> Estimate:
    """Return the coefficient `index` of `fit` as the change of the marker for a `step` of that column.

    `raw_factor` converts the coefficient to the marker's unit. The standardised estimate's error includes
    that of the residual standard deviation (Hedges and Olkin, 1985).
    """
    from scipy.special import stdtr, stdtrit  # slow to import

    coefficient, degrees = float(fit.coefficients[index]), fit.degrees_of_freedom
    estimate = coefficient * step / fit.residual_std
    standard_error = math.sqrt(
        (fit.standard_error * step / fit.residual_std) ** 2 + estimate**2 / (2 * degrees)
    )
    margin = stdtrit(degrees, 0.975) * standard_error
    return Estimate(
        estimate=estimate,
        standard_error=standard_error,
        ci95=(estimate - margin, estimate + margin),
        p_value=2 * stdtr(degrees, -abs(coefficient) / fit.standard_error),
        raw_estimate=coefficient * raw_factor,
        raw_standard_error=fit.standard_error * raw_factor,
    )


def add_q_values(estimates: Sequence[_E]) -> list[_E]:
    """Return `estimates` with their q-values, as one family of tests."""
    q_values = adjust_p_values(np.array([estimate.p_value for estimate in estimates]))
    return [
        estimate.model_copy(update={"q_value": float(q_value)})
        for estimate, q_value in zip(estimates, q_values, strict=True)
    ]


def compute_i_squared(excess: float, site_count: float) -> float | None:
    """Return I² (Higgins and Thompson, 2002) from Q less `site_count`, or None for under two sites."""
    if (degrees := round(site_count) - 1) < 1:
        return None
    return 1 - degrees / max(excess + degrees + 1, degrees)


def list_marker_confounds(cohort: CohortDescription, signal: str, covariates: Sequence[str]) -> list[str]:
    """Return the confounds of `cohort` that could explain a marker of `signal`, except `covariates`."""
    other_prefixes = tuple(f"{other.title} " for name, other in SIGNALS.items() if name != signal)
    return [
        confound.name
        for confound in cohort.confounds
        if confound.where == "within sites"
        and confound.name not in covariates
        and not confound.name.startswith(other_prefixes)
    ]
