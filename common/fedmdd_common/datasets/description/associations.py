"""Site-stratified rank tests of each attribute against the class, from sums over sites (van Elteren, 1960).

A site ranks its own subjects on the attribute, so no value or date leaves it. It sums each subject's rank
times their centred class indicator, which is a scaled Mann-Whitney statistic. One site's patients may have
the newer amplifier and another's the older, so the statistics' absolute values are summed too.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedmdd_common.arrays import Floats
from fedmdd_common.datasets.attributes import Attribute
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.statistics.site_stratified import (
    compute_rank_scores,
    compute_site_contrasts,
    get_compared_classes,
)
from fedmdd_common.tasks.task import get_labels

# An attribute with a shared direction has one test, and each other one has two.
_DIRECTIONAL_LEVEL, _OTHER_LEVEL = 0.01, 0.0025
# A small cohort cannot reach those levels, so a strong association is reported as possible at this one.
_POSSIBLE_LEVEL, _MIN_POSSIBLE_AUC = 0.05, 0.75
# A statistic's mean absolute value over its std is 0.80 if it is normal, and at most about this otherwise.
_MEAN_ABSOLUTE_RATIO = math.sqrt(3) / 2


@dataclass(frozen=True)
class Association:
    """The strongest association of an attribute with one class against the others."""

    attribute: Attribute
    class_index: int
    auc: float  # of the attribute alone, within sites; at least 0.5
    is_higher: bool  # whether the class has the higher values
    p_value: float

    @property
    def is_significant(self) -> bool:
        """Whether the association is unlikely to be chance, among all the attributes."""
        return self.p_value < (_DIRECTIONAL_LEVEL if self.attribute.comparatives else _OTHER_LEVEL)

    @property
    def is_possible(self) -> bool:
        """Whether the association is significant, or strong enough to matter if it is real."""
        return self.is_significant or (self.p_value < _POSSIBLE_LEVEL and self.auc >= _MIN_POSSIBLE_AUC)


def get_association_shapes(attribute_count: int, class_count: int) -> dict[str, tuple[int, ...]]:
    """Return the shape of each array of `sum_associations`, by name."""
    row_count = len(get_compared_classes(class_count))
    return {
        "associations": (2, attribute_count, row_count),
        "association scales": (3, attribute_count, row_count),
    }


def sum_associations(
    subjects: Sequence[PreparedSubject], attributes: Sequence[Attribute], class_count: int
) -> dict[str, Floats]:
    """Return the test statistics of `subjects`, who are all from one site.

    "associations" has each statistic and its absolute value. "association scales" has its null variance
    without ties, the root of that, and its largest possible value. Those depend only on counts.
    """
    sums: dict[str, Floats] = {
        name: np.zeros(shape) for name, shape in get_association_shapes(len(attributes), class_count).items()
    }
    for index, attribute in enumerate(attributes):
        if not (
            known_subjects := [subject for subject in subjects if attribute.get_value(subject) is not None]
        ):
            continue
        indicators = np.eye(class_count)[get_labels(known_subjects)][:, get_compared_classes(class_count)]
        contrasts, variance_factors = compute_site_contrasts(indicators, np.zeros(len(indicators)))
        scores, score_variance = compute_rank_scores(np.array(list(map(attribute.get_value, known_subjects))))
        statistics, variances = scores @ contrasts, variance_factors * score_variance
        sums["associations"][:, index] = statistics, np.abs(statistics)
        sums["association scales"][:, index] = (
            variances,
            np.sqrt(variances),
            np.abs(contrasts).sum(axis=0) / 2,
        )
    return sums


def iterate_associations(
    statistics: Floats, scales: Floats, noise_std: float, attributes: Sequence[Attribute], class_count: int
) -> Iterator[Association]:
    """Yield the association of each of `attributes` that some site knows for two classes.

    `statistics`, which has `noise_std`, and `scales` are the totals over sites of `sum_associations`.
    """
    for index, attribute in enumerate(attributes):
        candidates = [
            _test_attribute(
                attribute, class_index, statistics[:, index, row], scales[:, index, row], noise_std
            )
            for row, class_index in enumerate(get_compared_classes(class_count))
            if scales[0, index, row] > 1e-6
        ]
        if candidates:  # with Bonferroni's correction for the classes
            strongest = min(candidates, key=lambda association: association.p_value)
            yield replace(strongest, p_value=strongest.p_value * len(candidates))


def _test_attribute(
    attribute: Attribute, class_index: int, statistics: Floats, scales: Floats, noise_std: float
) -> Association:
    from scipy.special import gammaincc  # slow to import

    (signed_sum, absolute_sum), (variance, std_sum, largest_sum) = statistics, scales
    tests = [(math.erfc(abs(signed_sum) / math.sqrt(2 * (variance + noise_std**2))), abs(signed_sum))]
    if not attribute.comparatives:  # a sum of half-normal terms is about gamma-distributed
        mean = _MEAN_ABSOLUTE_RATIO * std_sum
        scale = ((1 - 2 / math.pi) * variance + noise_std**2) / mean
        tests.append((gammaincc(mean / scale, max(absolute_sum, 0) / scale), absolute_sum))
    p_value, effect = min(tests)
    return Association(
        attribute, class_index, min(0.5 + effect / largest_sum / 2, 1), signed_sum > 0, p_value
    )
