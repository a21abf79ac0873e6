"""The description of a cohort, built from the total of its sites' sums."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import get_args

from pydantic import Field

from fedmdd_common.arrays import Floats
from fedmdd_common.config.covariates import BINARY_RANGE
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.attributes import list_attributes
from fedmdd_common.datasets.description.confound_tests import (
    Confound,
    find_between_site_confounds,
    find_within_site_confounds,
)
from fedmdd_common.datasets.description.sums import (
    ABSENCE_REASONS,
    FLOW_STEPS,
    get_covariate_ranges,
    list_equipment_keys,
)
from fedmdd_common.records import Record
from fedmdd_common.subjects import AttritionReason

MIN_CELL_COUNT = 5  # a federation's report suppresses non-zero counts below this


class SubjectFlow(Record):
    """The counts from the listed subjects to the participating ones. A suppressed count is None."""

    listed: int
    unusable: dict[str, int | None]  # by reason, without zero counts
    usable: int  # a subject whom two sites hold counts once
    absent: dict[str, int | None]  # usable but not participating, by reason, without zero counts
    taking_part: int
    recordings: int
    unusable_recordings: int | None


class CovariateSummary(Record):
    """The summary statistics of one covariate in a column of Table 1."""

    known: int  # the number of subjects with a value
    mean: float  # for sex the fraction who are female, and for yes or no the fraction of yes
    deviation: float  # the sample standard deviation


class TableOneColumn(Record):
    """A column of Table 1: one class, or all subjects. A suppressed value is None."""

    name: str
    subjects: int | None
    signals: dict[str, int | None]  # the number of subjects with each signal
    details: dict[str, CovariateSummary | None]  # by covariate, for those that any subject has


class EquipmentCounts(Record):
    """The distribution over the sites of one `key` of a signal's recording setup, such as the rate."""

    signal: str
    key: str
    sites: dict[str, int]  # the number of sites with each value


class CohortDescription(Record):
    """The flow of subjects, Table 1, equipment and confounds of a cohort."""

    flow: SubjectFlow
    table_one: list[TableOneColumn]  # of the participating subjects
    equipment: list[EquipmentCounts]
    confounds: list[Confound]
    # The attributes that were tested as confounds, and those that no site knows for two classes.
    tested: list[str] = Field(default_factory=list)
    untested: list[str] = Field(default_factory=list)
    has_noise: bool = Field(False, exclude_if=lambda has_noise: not has_noise)  # in the covariates
    binary_covariates: list[str] = Field(default_factory=list, exclude_if=lambda names: not names)
    fingerprint: str  # changes with any participant's recordings or label, and identifies no subject


def build_cohort_description(
    total: Mapping[str, Floats],
    study: Study,
    signals: Sequence[str],
    *,
    min_cell_count: int,
    association_noise_std: float = 0,
) -> CohortDescription:
    """Return the cohort description from `total`, the sum of `compute_site_sums` over the sites.

    A non-zero count below `min_cell_count` is suppressed, and so is a mean over so few subjects.
    """
    site_counts = iter(total["equipment"].round().astype(int).tolist())
    equipment = [
        EquipmentCounts(
            signal=signal,
            key=key,
            sites={value: site_count for value in values if (site_count := next(site_counts))},
        )
        for signal, key, values in list_equipment_keys(signals)
    ]
    classes = list(enumerate(study.classes))
    columns = [*(([index], name) for index, name in classes), ([index for index, _ in classes], "All")]
    confounds, tested_names = find_within_site_confounds(total, study, signals, association_noise_std)
    return CohortDescription(
        flow=_build_flow(total, min_cell_count),
        table_one=[
            _build_column(total, study, name, class_indices, signals, min_cell_count)
            for class_indices, name in columns
        ],
        equipment=[entry for entry in equipment if entry.sites],
        confounds=[*confounds, *find_between_site_confounds(total, study)],
        tested=tested_names,
        has_noise=association_noise_std > 0 or (study.has_epsilon and min_cell_count > 1),
        binary_covariates=[name for name, bounds in study.covariates if bounds == BINARY_RANGE],
        untested=[
            attribute.name
            for attribute in list_attributes(study, signals)
            if attribute.name not in tested_names
        ],
        fingerprint=hashlib.sha256(total["fingerprint"].round().astype("<i8").tobytes()).hexdigest()[:16],
    )


def _suppress_small_count(count: float, min_count: int) -> int | None:
    """Return `count` rounded, or None if that is positive and below `min_count`."""
    return None if 0 < round(count) < min_count else round(count)


def _build_flow(total: Mapping[str, Floats], min_count: int) -> SubjectFlow:
    counts = dict(zip(FLOW_STEPS, total["flow"].round().astype(int).tolist(), strict=True))
    unusable_reasons, absence_reasons = (*get_args(AttritionReason), ABSENCE_REASONS[0]), ABSENCE_REASONS[1:]
    return SubjectFlow(
        listed=counts["listed"],
        unusable={
            reason: _suppress_small_count(counts[reason], min_count)
            for reason in unusable_reasons
            if counts[reason]
        },
        usable=counts["listed"] - sum(counts[reason] for reason in unusable_reasons),
        absent={
            reason: _suppress_small_count(counts[reason], min_count)
            for reason in absence_reasons
            if counts[reason]
        },
        taking_part=round(total["by_class"].sum()),
        recordings=counts["recordings"],
        unusable_recordings=_suppress_small_count(counts["unusable recordings"], min_count),
    )


def _build_column(
    total: Mapping[str, Floats],
    study: Study,
    name: str,
    class_indices: list[int],
    signals: Sequence[str],
    min_count: int,
) -> TableOneColumn:
    """Return the column `name` of Table 1, for the subjects of the classes `class_indices`."""
    summaries = dict[str, CovariateSummary | None]()
    for (covariate, bounds), (known_counts, sums, square_sums) in zip(
        get_covariate_ranges(study).items(), total["details"].swapaxes(0, 1), strict=True
    ):
        count, value_sum = round(known_counts[class_indices].sum()), sums[class_indices].sum()
        # Each class is checked, or a suppressed one could be recovered by subtracting the rest from "All".
        cell_counts = [
            *known_counts[class_indices],
            *(
                [*sums[class_indices], *(known_counts - sums)[class_indices]]
                if bounds == BINARY_RANGE
                else []
            ),
        ]
        if count and all(
            _suppress_small_count(cell_count, min_count) is not None for cell_count in cell_counts
        ):
            variance = max(square_sums[class_indices].sum() - value_sum**2 / count, 0) / max(count - 1, 1)
            summaries[covariate] = CovariateSummary(
                known=count,
                mean=round(value_sum / count, 4),
                deviation=round(variance**0.5, 4),
            )
        elif known_counts.any():
            summaries[covariate] = None
    return TableOneColumn(
        name=name,
        subjects=_suppress_small_count(total["by_class"][class_indices].sum(), min_count),
        signals={
            signal: _suppress_small_count(row[class_indices].sum(), min_count)
            for signal, row in zip(signals, total["by_signal"], strict=True)
        },
        details=summaries,
    )
