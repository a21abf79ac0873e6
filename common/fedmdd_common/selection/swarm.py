"""The search over feature subsets. It needs only their errors and no data, so the server can run it."""

import numpy as np

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.config.selection import SelectionSettings
from fedmdd_common.selection.position_updates import update_krill_positions, update_wolf_positions


class Swarm:
    """An ask-and-tell optimiser of feature masks: Algorithm 1 of Gaikwad and Venkatesan.

    Call `propose_masks`, then `report_errors`, `settings.iterations` times. The search is deterministic given
    `seed` and the errors, so replaying the errors resumes it.
    """

    def __init__(self, feature_count: int, settings: SelectionSettings, seed: int) -> None:
        self._settings = settings
        self._rng = np.random.default_rng(seed)
        self._iteration = 0
        self._trials: Floats = self._rng.random((settings.population, feature_count), np.float32)
        self._trial_motion: Floats = np.zeros_like(self._trials)
        self._positions = self._motion = self._trials[:0]
        self._fitness: Floats = np.zeros(0)

    @property
    def best_mask(self) -> Array:
        """The best subset so far, as a mask that is never empty. Initially it has every feature."""
        return (
            self._threshold_positions(self._positions[:1])[0]
            if self._iteration
            else np.ones(self._trials.shape[1], bool)
        )

    @property
    def best_fitness(self) -> float:
        """The best subset's error plus the penalty for its size. It never increases."""
        return float(self._fitness.min(initial=np.inf))

    def propose_masks(self) -> Array:
        """Return the subsets to evaluate next, as boolean masks (population, n_features)."""
        return self._threshold_positions(self._trials)

    def report_errors(self, errors: Floats) -> None:
        """Advance one iteration, given the `errors` (population,) of the masks from `propose_masks`.

        The best of the current and trial positions are retained, and new trials are generated from them.
        Raises ValueError if `errors` has another shape or is not finite.
        """
        settings = self._settings
        if np.shape(errors) != (settings.population,) or not np.isfinite(errors).all():
            raise ValueError(
                f"errors must be {settings.population} finite values, one for each proposed mask."
            )
        trial_fitness = np.maximum(errors, 0) + settings.feature_price * self.propose_masks().mean(axis=1)
        fitness = np.concatenate([self._fitness, trial_fitness])
        best_indices = np.argsort(fitness, kind="stable")[: settings.population]
        self._fitness = fitness[best_indices]
        self._positions = np.vstack([self._positions, self._trials])[best_indices]
        self._motion = np.vstack([self._motion, self._trial_motion])[best_indices]
        self._generate_trials()
        self._iteration += 1

    def _generate_trials(self) -> None:
        """Set the next trial positions. KWHO alternates between grey wolf and krill herd updates."""
        method = self._settings.method
        progress = min(self._iteration / self._settings.iterations, 1)
        if method == "grey-wolf" or (method != "krill-herd" and self._iteration % 2 == 0):
            new_positions = update_wolf_positions(self._positions, progress=progress, rng=self._rng)
            self._trial_motion = self._motion
        else:
            new_positions, self._trial_motion = update_krill_positions(
                self._positions, self._fitness, self._motion, progress=progress, rng=self._rng
            )
        self._trials = np.clip(new_positions, 0, 1)

    def _threshold_positions(self, positions: Floats) -> Array:
        """Convert `positions` (n_subsets, n_features) to boolean feature masks of the same shape.

        A coordinate above 1 - `settings.start_share` is selected. So is each row's largest, so that no mask
        is empty.
        """
        masks = positions > 1 - self._settings.start_share
        masks[np.arange(len(masks)), positions.argmax(axis=1)] = True
        return masks
