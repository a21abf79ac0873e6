"""The permutation test of a cross-validation (Ojala and Garriga, 2010).

Under the null hypothesis, the recordings of a site's subjects are exchangeable. Each permutation therefore
reassigns the recordings within each site, keeps every label in its split and fold, and trains all folds
again. The true labels' statistic is released with the same noise as the others, so the test is exact.
"""

from collections.abc import Sequence

from fedmdd_common.config.study import Study
from fedmdd_common.records import Record
from fedmdd_common.tasks import get_task


class PermutationTest(Record):
    """The AUC of a cross-validation's first repeat, with the true labels and with each permutation."""

    auc: float
    permuted_aucs: list[float]
    p_value: float

    @classmethod
    def from_aucs(cls, auc: float, permuted_aucs: Sequence[float]) -> "PermutationTest":
        """Return the one-sided test, in which the true labels count as one of the permutations."""
        exceeding_count = sum(permuted_auc >= auc for permuted_auc in permuted_aucs)
        return cls(
            auc=auc,
            permuted_aucs=list(permuted_aucs),
            p_value=(1 + exceeding_count) / (1 + len(permuted_aucs)),
        )

    def describe(self) -> str:
        """Return the result as one sentence."""
        return (
            f"Permutation test: p = {self.p_value:.2g}, where the smallest possible is "
            f"{1 / (1 + len(self.permuted_aucs)):.2g}. Its own AUC, of the first repeat with fresh noise, "
            f"was {self.auc:.2f} with the true labels, and {min(self.permuted_aucs):.2f} to "
            f"{max(self.permuted_aucs):.2f} in {len(self.permuted_aucs)} permutations within sites."
        )


def find_permutation_obstacle(study: Study) -> str | None:
    """Return why `study` cannot have a permutation test, or None.

    In both cases, one subject would change more than one clipped contribution.
    """
    if study.has_epsilon:
        return "a permutation test cannot be combined with privacy.epsilon."
    return None if get_task(study).has_class_logits else "a permutation test needs a classification task."
