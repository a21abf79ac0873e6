"""A model's predictions for held-out subjects."""

from dataclasses import dataclass

import numpy as np

from fedmdd_common.arrays import Array, Floats


@dataclass(frozen=True)
class Predictions:
    """Labels and predictions of held-out subjects. Each repeat predicts every subject once.

    In the mode "alone", each site's model counts as a repeat too.
    """

    people: Array  # (n_subjects,): ascending indices into the cohort
    labels: Array  # (n_repeats, n_subjects), since shuffled labels differ between repeats
    probabilities: Floats  # (n_repeats, n_subjects, n_classes)
    counts: Floats | None = None  # (n_subjects,), if an entry stands for several subjects with one prediction
    sites: Array | None = None  # (n_subjects,), if the subjects come from real sites
    abstention_rate: float | None = None  # over all subjects and repeats

    def select_subjects(self, subject_indices: Array) -> "Predictions":
        """Return the predictions of only those subjects whose cohort index is in `subject_indices`."""
        mask = np.isin(self.people, subject_indices)
        counts, sites = (None if values is None else values[mask] for values in (self.counts, self.sites))
        return Predictions(
            self.people[mask], self.labels[:, mask], self.probabilities[:, mask], counts, sites
        )

    def get_entry_weights(self) -> Floats:
        """Return the number of subjects that each entry stands for: `counts`, or ones if it is None."""
        return np.ones(len(self.people)) if self.counts is None else self.counts


def compute_softmax(logits: Floats) -> Floats:
    """Return the float64 softmax of `logits` along the last axis."""
    exponentials: Floats = np.exp(logits - logits.max(axis=-1, keepdims=True), dtype=np.float64)
    return exponentials / exponentials.sum(axis=-1, keepdims=True)  # type: ignore[no-any-return]
