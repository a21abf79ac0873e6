"""The confounds that the total of the sites' sums shows, within sites and between them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from fedmdd_common.arrays import Floats
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.attributes import list_attributes
from fedmdd_common.datasets.description.associations import Association, iterate_associations
from fedmdd_common.datasets.description.sums import TESTED_COVARIATES
from fedmdd_common.records import Record, create_optional_field
from fedmdd_common.subjects import COVARIATES

_SIGNIFICANCE_LEVEL = 0.01


class Confound(Record):
    """An attribute that is associated with the class within sites, or that differs between sites."""

    kind: str
    where: Literal["within sites", "between sites"]
    finding: str
    attribute: str | None = create_optional_field()  # such as "EEG low-pass filter", for the kind "equipment"

    @property
    def name(self) -> str:
        """The most specific name of what is confounded."""
        return self.attribute or self.kind


def find_within_site_confounds(
    total: Mapping[str, Floats], study: Study, signals: Sequence[str], noise_std: float
) -> tuple[list[Confound], list[str]]:
    """Return the attributes that are associated with the class within sites, and the names of those tested.

    `total` is the sum of `compute_site_sums` over the sites, whose "associations" have `noise_std`.
    """
    associations = list(
        iterate_associations(
            total["associations"],
            total["association scales"],
            noise_std,
            list_attributes(study, signals),
            len(study.classes),
        )
    )
    confounds = [
        Confound(
            kind=association.attribute.kind,
            attribute=association.attribute.name,
            where="within sites",
            finding=_describe_association(association, study),
        )
        for association in associations
        if association.is_possible
    ]
    return confounds, [association.attribute.name for association in associations]


def _describe_association(association: Association, study: Study) -> str:
    attribute = association.attribute
    comparison = (
        f"{attribute.comparatives[not association.is_higher]} than"
        if attribute.comparatives
        else f"differ in the {attribute.name} from"
    )
    qualifier = "" if association.is_significant else " With so few subjects, that may be chance."
    return (
        f"{study.classes[association.class_index]} subjects {comparison} the others of their site. That "
        f"alone gives an AUC of {association.auc:.2f} ({_format_p_value(association.p_value)}).{qualifier}"
    )


def find_between_site_confounds(total: Mapping[str, Floats], study: Study) -> Iterator[Confound]:
    """Yield the significant differences between sites: in class (Pearson's χ²), age and sex (ANOVA)."""
    (site_counts, site_square_sums), class_counts = total["between"], total["by_class"]
    class_count, is_present = len(class_counts), class_counts > 0
    if site_counts[0] < 2:
        return
    from scipy.special import chdtrc, fdtrc  # slow to import

    if is_present.sum() > 1:
        statistic = class_counts.sum() * (
            (site_square_sums[:class_count][is_present] / class_counts[is_present]).sum() - 1
        )
        if (
            p_value := chdtrc((site_counts[0] - 1) * (is_present.sum() - 1), statistic)
        ) < _SIGNIFICANCE_LEVEL:
            finding = f"The sites differ in their class proportions ({_format_p_value(p_value)})."
            yield Confound(kind="class", where="between sites", finding=finding)
    for index, kind in enumerate(TESTED_COVARIATES, class_count):
        known_count, value_sum, square_sum = total["details"][:, COVARIATES.index(kind)].sum(axis=1)
        if 1 < site_counts[index] < known_count:
            between_variance = (site_square_sums[index] - value_sum**2 / known_count) / (
                site_counts[index] - 1
            )
            within_variance = max(square_sum - site_square_sums[index], 1e-3) / (
                known_count - site_counts[index]
            )
            if (
                p_value := fdtrc(
                    site_counts[index] - 1,
                    known_count - site_counts[index],
                    between_variance / within_variance,
                )
            ) < _SIGNIFICANCE_LEVEL:
                yield Confound(
                    kind=kind,
                    where="between sites",
                    finding=f"The sites differ in {kind} ({_format_p_value(p_value)}).",
                )


def _format_p_value(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"
