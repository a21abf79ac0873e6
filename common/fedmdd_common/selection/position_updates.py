"""The position updates of the grey wolf optimiser and the krill herd algorithm.

Positions are float32 (population, n_features) in the unit cube, sorted by ascending fitness, so the best is
first. `progress` runs from 0 to 1 over the search.

The KWHO paper gives no constants for the krill. Here their time step grows with the square root of the number
of features, since linear growth would send every krill to a bound. The food position's fitness is not
evaluated, which saves a round trip to the sites. There is no crossover or mutation.
"""

import numpy as np

from fedmdd_common.arrays import Floats

_LEADER_COUNT = 3
# The standard speeds of the krill herd algorithm.
_INDUCED_SPEED, _FORAGING_SPEED = 0.01, 0.02
# The time step is multiplied by the length of the cube's diagonal. Diffusion shifts a coordinate by at most a
# fifth of its range.
_TIME_STEP, _DIFFUSION = 8, 0.2
_EPSILON = 1e-9


def update_wolf_positions(positions: Floats, *, progress: float, rng: np.random.Generator) -> Floats:
    """Return the `positions` after one grey wolf update (Mirjalili et al., 2014).

    Each is the mean of three random moves, one around each of the three best positions.
    """
    step_scale = 2 * (1 - progress)
    position_sums = np.zeros_like(positions)
    for leader in positions[:_LEADER_COUNT]:
        step_factor, leader_weight = 2 * rng.random((2, *positions.shape), np.float32)
        position_sums += leader - step_scale * (step_factor - 1) * np.abs(leader_weight * leader - positions)
    return position_sums / _LEADER_COUNT


def update_krill_positions(
    positions: Floats, fitness: Floats, motion: Floats, *, progress: float, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """Return the `positions` and `motion` after one krill herd update (Gandomi and Alavi, 2012).

    The update combines induced motion, foraging and diffusion. `fitness` is (population,), and `motion` is
    the previous velocity, with the shape of `positions`.
    """
    population_size, feature_count = positions.shape
    weights = 1 / (fitness + _EPSILON)
    weights /= weights.sum()
    # The last attractor is the food position. Evaluating it would cost a round trip to every site, so it is
    # assigned the best krill's fitness.
    attractors = np.vstack([positions, weights.astype(np.float32) @ positions])
    fitness_gain = (fitness[:, None] - np.append(fitness, fitness[0])) / (np.ptp(fitness) + _EPSILON)
    products = attractors @ attractors.T
    squared_norms = products.diagonal()
    distance = np.sqrt(
        np.maximum(squared_norms[:population_size, None] + squared_norms - 2 * products[:population_size], 0)
    )

    attraction = np.zeros_like(fitness_gain)
    is_neighbour = (
        distance[:, :population_size] < distance[:, :population_size].mean(axis=1, keepdims=True) / 5
    )
    attraction[:, :population_size] = _INDUCED_SPEED * is_neighbour
    attraction[:, 0] += _INDUCED_SPEED * 2 * (rng.random(population_size) + progress)
    attraction[:, population_size] = _FORAGING_SPEED * 2 * (1 - progress)
    # Each attraction acts along the unit vector to its attractor, so their sum is one matrix product.
    attraction = np.divide(
        attraction * fitness_gain, distance, out=np.zeros_like(attraction), where=distance > 1e-3
    )
    attraction[np.diag_indices(population_size)] -= attraction.sum(axis=1)
    motion = attraction.astype(np.float32) @ attractors + (0.9 - 0.8 * progress) * motion
    diffusion = _DIFFUSION * (1 - progress) * (2 * rng.random(positions.shape, np.float32) - 1)
    return positions + _TIME_STEP * feature_count**0.5 * motion + diffusion, motion
