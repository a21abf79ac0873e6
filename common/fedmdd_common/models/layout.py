"""The layout of the flat weight vector, and federated averaging of weight deltas through one sum."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from fedmdd_common.arrays import Array, Floats

# "other" is whatever else is not trainable, such as a frozen layer's weights.
WEIGHT_KINDS = ("trainable", "moving_mean", "moving_variance", "other")


@dataclass(frozen=True)
class WeightLayout:
    """The position of each weight in the flat vector.

    A model's submodules are the shared classifier, then a branch for each model input. The vector holds the
    weights of the first of `WEIGHT_KINDS` for every submodule, then those of the second, and so on.
    """

    sizes: Array  # (n_kinds, n_submodules): the number of weights in each block

    @property
    def submodule_count(self) -> int:
        """The number of submodules."""
        return int(self.sizes.shape[1])

    @cached_property
    def size(self) -> int:
        """The length of the flat vector."""
        return int(self.sizes.sum())

    @cached_property
    def trainable_slice(self) -> slice:
        """The slice of the trainable weights, which come first."""
        return slice(0, int(self.sizes[0].sum()))

    def compute_weighted_delta(self, before: Floats, after: Floats, subject_counts: Floats) -> Floats:
        """Return a site's weight delta `after - before`, scaled for federated averaging.

        Both are flat weight vectors. The weights of each submodule (the classifier, then each model input's
        branch) are multiplied by its entry in `subject_counts` (n_submodules,), the number of subjects that
        trained it. Batch-norm variances are converted to second moments.
        """
        delta = after - before
        means, variances = self._batch_norm_slices
        # Average second moments, not variances, so the result includes the variance between the sites' means.
        delta[variances] += delta[means] * (after[means] + before[means])
        for submodule_index, block in self._blocks:
            delta[block] *= float(subject_counts[submodule_index])
        return delta

    def compute_average_weights(self, before: Floats, total: Floats, subject_counts: Floats) -> Floats:
        """Return the weighted mean of the sites' weights, given the weights `before` the round.

        `total` is the sum of `compute_weighted_delta` over sites, and `subject_counts` (n_submodules,) the
        sum of their counts. A submodule that no subject trained is unchanged.
        """
        delta = np.empty(self.size, np.float32)
        for submodule_index, block in self._blocks:
            np.multiply(total[block], 1 / max(subject_counts[submodule_index], 1), out=delta[block])
        means, variances = self._batch_norm_slices
        delta[variances] -= delta[means] * (2 * before[means] + delta[means])
        after = np.add(delta, before, out=delta)
        after[variances] = np.maximum(after[variances], 0)
        return after

    @cached_property
    def _batch_norm_slices(self) -> tuple[slice, slice]:
        """The slices of the moving means and of the moving variances."""
        start, middle, end, _ = np.cumsum(self.sizes.sum(axis=1))
        return slice(start, middle), slice(middle, end)

    @cached_property
    def _blocks_by_submodule(self) -> list[list[slice]]:
        """For each submodule, its slice of each of `WEIGHT_KINDS`."""
        blocks = [slice(*edges) for edges in pairwise([0, *np.cumsum(self.sizes).tolist()])]
        return [blocks[index :: self.submodule_count] for index in range(self.submodule_count)]

    @cached_property
    def _blocks(self) -> list[tuple[int, slice]]:
        """Each non-empty slice of the vector, with the index of its submodule."""
        indexed_blocks = enumerate(self._blocks_by_submodule)
        return [
            (index, block) for index, blocks in indexed_blocks for block in blocks if block.stop > block.start
        ]
