"""Each marker's least-squares regression, from the total of the sites' centred products."""

from dataclasses import dataclass

import numpy as np

from fedmdd_common.arrays import Array, Floats

_MIN_SUM_OF_SQUARES = 1e-6
_MIN_DEGREES_OF_FREEDOM = 5


@dataclass(frozen=True)
class Fit:
    """The regression of one marker, in scaled units."""

    coefficients: Floats  # (n_columns - 1,), which are 0 for a column that is not in the model
    standard_error: float  # of the tested coefficient, with the privacy noise
    residual_std: float
    degrees_of_freedom: float  # of the residual variance, fewer by the noise in it


def pool_regressor_products(products: Floats, noise_stds: Floats, degrees: Floats) -> tuple[Floats, Floats]:
    """Return `products` (n_markers, n_columns, n_columns) and their noise, after averaging over the markers.

    Markers share their regressors, except for missing values, so their products differ mostly by noise. An
    average replaces each one that is more precise. `degrees` (n_markers,) has the subject counts less the
    sites.
    """
    weights = np.maximum(degrees, 0) / max(np.square(np.maximum(degrees, 0)).sum(), 1)
    means = np.einsum("m,mij->ij", weights, products) * degrees[:, None, None]
    is_pooled = np.ones(products.shape[1:], bool)
    is_pooled[-1] = is_pooled[:, -1] = False
    is_pooled = is_pooled & (np.abs(products - means) < 5 * noise_stds)
    pooled_stds = noise_stds * np.linalg.norm(weights) * degrees[:, None, None]
    return np.where(is_pooled, means, products), np.where(is_pooled, pooled_stds, noise_stds)


def fit_marker(
    products: Floats, noise_stds: Floats, degrees: float, is_used: Array, tested_index: int
) -> Fit | None:
    """Return the regression of the last column on those marked in `is_used`, or None if it cannot be fitted.

    `products` and its `noise_stds` are (n_columns, n_columns), and `degrees` is the number of subjects less
    the number of sites. A column that does not vary beyond the noise is left out.
    """
    is_varying = np.diag(products) > np.maximum(2 * np.diag(noise_stds), _MIN_SUM_OF_SQUARES)
    indices = np.flatnonzero(is_used & is_varying[:-1])
    degrees -= len(indices)
    if tested_index not in indices or not is_varying[-1] or degrees < _MIN_DEGREES_OF_FREEDOM:
        return None
    selection, position = np.ix_([*indices, -1], [*indices, -1]), indices.tolist().index(tested_index)
    matrix, stds = products[selection], noise_stds[selection]
    if np.linalg.eigvalsh(matrix[:-1, :-1])[0] < _MIN_SUM_OF_SQUARES:  # collinear within the sites
        return None
    inverse = np.linalg.inv(matrix[:-1, :-1])
    coefficients = inverse @ matrix[:-1, -1]
    # By the delta method, noise N in the matrix moves the coefficient by a'Nv, and the residual sum by v'Nv.
    a, v = np.append(inverse[position], 0), np.append(-coefficients, 1)
    coefficient_noise, residual_noise = (_compute_noise_variance(left, v, stds) for left in (a, v))
    residual_sum = max(float(v @ matrix @ v), np.sqrt(residual_noise), _MIN_SUM_OF_SQUARES)
    all_coefficients = np.zeros(len(is_used))
    all_coefficients[indices] = coefficients
    return Fit(
        all_coefficients,
        float(np.sqrt(residual_sum / degrees * inverse[position, position] + coefficient_noise)),
        float(np.sqrt(residual_sum / degrees)),
        1 / (1 / degrees + residual_noise / residual_sum**2 / 2),
    )


def _compute_noise_variance(left: Floats, right: Floats, stds: Floats) -> float:
    """Return the variance of `left` N `right`, for symmetric noise N with independent entries of `stds`."""
    weights = np.outer(left, right)
    return float(np.square((np.triu(weights) + np.triu(weights.T, 1)) * stds).sum())


def adjust_p_values(p_values: Floats) -> Floats:
    """Return the false discovery rate q of each of `p_values` (Benjamini and Hochberg, 1995)."""
    order = np.argsort(p_values)[::-1]
    q_values = np.empty(len(p_values))
    q_values[order] = np.minimum.accumulate(p_values[order] * len(order) / np.arange(len(order), 0, -1))
    return q_values
