"""The subgroups of a cohort that are evaluated separately: by sex, age band, available signals and site."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from fedmdd_common.arrays import Array
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.signals import SIGNALS

Subgroup = tuple[str, str]  # the grouping variable and its category, such as ("sex", "F")
_AGE_BANDS = {"under 30": 0, "30 to 44": 30, "45 to 59": 45, "60 and over": 60}  # with their minimum ages


def list_subgroups(signals: Sequence[str], sites: Sequence[str]) -> list[Subgroup]:
    """Return every possible subgroup: each sex, age band, nonempty subset of `signals`, and site.

    There are no subgroups by signal if `signals` has only one.
    """
    subsets = [subset for size in range(len(signals)) for subset in itertools.combinations(signals, size + 1)]
    categories_by_variable: dict[str, Iterable[str]] = {
        "sex": "FM",
        "age": _AGE_BANDS,
        "signals": map(_format_signal_titles, subsets if subsets[1:] else ()),
        "site": sites,
    }
    return [
        (variable, category)
        for variable, categories in categories_by_variable.items()
        for category in categories
    ]


def find_subgroup_indices(
    subjects: Sequence[PreparedSubject], signals: Sequence[str], sites: Sequence[str | None]
) -> dict[Subgroup, Array]:
    """Return the indices into `subjects` of each nonempty subgroup. `sites` has each subject's site."""
    categories: dict[str, Sequence[str | None]] = {
        "sex": [prepared.subject.sex for prepared in subjects],
        "age": [_get_age_band(prepared.subject.age) for prepared in subjects],
        "signals": [
            _format_signal_titles([signal for signal in signals if signal in prepared.windows])
            for prepared in subjects
        ],
        "site": sites,
    }
    subgroup_indices = {
        (variable, category): np.flatnonzero([value == category for value in categories[variable]])
        for variable, category in list_subgroups(signals, sorted(set(filter(None, sites))))
    }
    return {subgroup: indices for subgroup, indices in subgroup_indices.items() if len(indices)}


def suppress_small_cells(
    subgroup_indices: dict[Subgroup, Array], labels: Array, min_count: int
) -> dict[Subgroup, Array]:
    """Return `subgroup_indices` without the subjects of any cell smaller than `min_count`.

    A cell is a subgroup's subjects who share one of `labels` (n_subjects,). The subjects of a label who
    remain in no subgroup of a variable, such as age, could be counted by subtraction. So if there are some,
    but fewer than `min_count`, the smallest remaining cell is removed too.
    """
    masks = {subgroup: np.zeros(len(labels), bool) for subgroup in subgroup_indices}
    for variable, label in itertools.product(
        {variable for variable, _ in subgroup_indices}, np.unique(labels)
    ):
        cells = {
            subgroup: indices[labels[indices] == label]
            for subgroup, indices in subgroup_indices.items()
            if subgroup[0] == variable
        }
        retained = sorted(
            (subgroup for subgroup in cells if len(cells[subgroup]) >= min_count),
            key=lambda subgroup: len(cells[subgroup]),
        )
        if 0 < (labels == label).sum() - sum(len(cells[subgroup]) for subgroup in retained) < min_count:
            retained = retained[1:]
        for subgroup in retained:
            masks[subgroup][cells[subgroup]] = True
    return {subgroup: np.flatnonzero(mask) for subgroup, mask in masks.items()}


def _get_age_band(age: float | None) -> str | None:
    return None if age is None else [band for band, min_age in _AGE_BANDS.items() if age >= min_age][-1]


def _format_signal_titles(signals: Sequence[str]) -> str:
    return " and ".join(SIGNALS[signal].title for signal in signals)
