"""KWHO as a scikit-learn selector, for centralised data."""

from typing import Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.feature_selection import SelectorMixin
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_consistent_length
from sklearn.utils.validation import check_is_fitted, validate_data

from fedmdd_common.arrays import Array
from fedmdd_common.config.selection import SelectionSettings
from fedmdd_common.selection.fitness import Fitness
from fedmdd_common.selection.swarm import Swarm

_KWHO = SelectionSettings(method="kwho")


class KwhoSelector(SelectorMixin, BaseEstimator):  # type: ignore[misc]
    """A scikit-learn feature selector that uses krill wolf hybrid optimisation (KWHO).

    After `fit`, `support_` is the selected mask and `convergence_` the best fitness at each iteration.
    """

    def __init__(self, settings: SelectionSettings = _KWHO, *, random_state: int = 0) -> None:
        self.settings = settings
        self.random_state = random_state

    def fit(self, X: Array, y: Array, groups: Array | None = None) -> Self:
        """Select features of `X` (n_rows, n_features) for the labels `y`, and return the selector.

        `groups` has the subject of each row. If it is None, every row is a subject. Raises ValueError unless
        `y` has more than one class, and a class with two or more subjects.
        """
        rows, labels = validate_data(self, X, y)
        subject_ids = np.arange(len(rows)) if groups is None else np.asarray(groups)
        check_consistent_length(rows, subject_ids)
        fitness = Fitness(StandardScaler().fit_transform(rows), labels, subject_ids)
        if len(set(labels)) < 2 or not fitness.subject_count:
            raise ValueError("y must have more than one class, and a class with two or more subjects.")
        swarm = Swarm(rows.shape[1], self.settings, self.random_state)
        self.convergence_ = []
        for _ in range(0 if self.settings.method == "none" else self.settings.iterations):
            swarm.report_errors(fitness.sum_errors(swarm.propose_masks()) / fitness.subject_count)
            self.convergence_.append(swarm.best_fitness)
        self.support_ = swarm.best_mask
        return self

    def _get_support_mask(self) -> Array:
        check_is_fitted(self)
        return self.support_
