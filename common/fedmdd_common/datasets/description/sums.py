"""The additive statistics that describe a site's subjects. None is a feature or a recording's header."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import get_args

import numpy as np

from fedmdd_common.arrays import Floats
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.attributes import list_attributes
from fedmdd_common.datasets.description.associations import get_association_shapes, sum_associations
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.questionnaires import QUESTIONNAIRES
from fedmdd_common.signals import SIGNALS
from fedmdd_common.subjects import COVARIATES, AttritionReason
from fedmdd_common.tasks.task import get_labels

# Why a usable subject does not participate: another site has them too, they wait or are retired,
# the job excludes them, or they have none of the run's signals.
ABSENCE_REASONS = ("elsewhere", "waiting", "aside", "other signals")
FLOW_STEPS = ("listed", *get_args(AttritionReason), *ABSENCE_REASONS, "recordings", "unusable recordings")
TESTED_COVARIATES = ("age", "sex")
FINGERPRINT_BYTES = 16


def get_covariate_ranges(study: Study) -> dict[str, tuple[float, float]]:
    """Return the lowest and highest value of each covariate of Table 1, starting with `COVARIATES`."""
    maxima = {"age": 100, "sex": 1} | {name: scale.high for name, scale in QUESTIONNAIRES.items()}
    return {name: (0.0, float(maxima[name])) for name in COVARIATES} | dict(study.covariates)


def stack_covariates(subjects: Sequence[PreparedSubject], study: Study) -> Floats:
    """Return the covariates (n_covariates, n_subjects) of `subjects`, with NaN for a missing one.

    A value of `study.covariates` outside its range counts as missing.
    """
    rows = [prepared.subject.get_numeric_values() for prepared in subjects]
    values = np.array([[row.get(name, np.nan) for row in rows] for name in get_covariate_ranges(study)])
    for column, (_, (low, high)) in zip(values[len(COVARIATES) :], study.covariates, strict=True):
        column[(column < low) | (column > high)] = np.nan
    return values


def list_equipment_keys(signals: Sequence[str]) -> list[tuple[str, str, tuple[str, ...]]]:
    """Return (signal, key, categories) for each recording setting of `signals`, such as the rate.

    The categories, by which sites are counted, are the key's standard values, "other" and "mixed".
    """
    return [
        (signal, key, (*standard_values, "other", "mixed"))
        for signal in signals
        for key, standard_values in SIGNALS[signal].standard_setup_values.items()
    ]


def get_sum_shapes(study: Study, signals: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """Return the shape of each array of `compute_site_sums`, by name."""
    class_count = len(study.classes)
    return {
        "flow": (len(FLOW_STEPS),),
        "by_class": (class_count,),
        "by_signal": (len(signals), class_count),
        # For each covariate and class: the number of known values, their sum, and their sum of squares.
        "details": (3, len(get_covariate_ranges(study)), class_count),
        **get_association_shapes(len(list_attributes(study, signals)), class_count),
        # For each class and tested covariate: the number of sites with data, and (site sum)² / site size.
        "between": (2, class_count + len(TESTED_COVARIATES)),
        "equipment": (sum(len(values) for _, _, values in list_equipment_keys(signals)),),  # counts of sites
        "fingerprint": (FINGERPRINT_BYTES,),
    }


def compute_site_sums(
    subjects: Sequence[PreparedSubject],
    study: Study,
    signals: Sequence[str],
    *,
    flow: Mapping[str, int],
    digest: bytes,
) -> dict[str, Floats]:
    """Return the arrays that describe `subjects` and can be added across sites. See `get_sum_shapes`.

    `flow` has counts by the names in `FLOW_STEPS`, and `digest` is a digest of all of `subjects` together. If
    the subject table names several sites, each counts as a separate site.
    """
    sums: dict[str, Floats] = {
        name: np.zeros(shape) for name, shape in get_sum_shapes(study, signals).items()
    }
    sums["flow"] += [flow.get(step, 0) for step in FLOW_STEPS]
    sums["fingerprint"] += list(digest[:FINGERPRINT_BYTES])
    subjects_by_site = defaultdict(list)
    for prepared in subjects:
        subjects_by_site[prepared.subject.site].append(prepared)
    for site_subjects in subjects_by_site.values():
        for name, values in _compute_single_site_sums(site_subjects, study, signals).items():
            sums[name] += values
    return sums


def _compute_single_site_sums(
    subjects: Sequence[PreparedSubject], study: Study, signals: Sequence[str]
) -> dict[str, Floats]:
    """Return the summable cohort statistics of `subjects`, who are all from one site, by name.

    They are counts by class and signal, covariate sums, rank statistics and equipment flags: the arrays of
    `get_sum_shapes`, except "flow" and "fingerprint".
    """
    one_hot_labels = np.eye(len(study.classes))[get_labels(subjects)]
    values = stack_covariates(subjects, study)
    is_known, values = np.isfinite(values), np.nan_to_num(values)
    tested_rows = [COVARIATES.index(name) for name in TESTED_COVARIATES]
    sizes = np.append(np.full(len(study.classes), len(subjects)), is_known[tested_rows].sum(axis=1))
    totals = np.append(one_hot_labels.sum(axis=0), values[tested_rows].sum(axis=1))

    return {
        "by_class": one_hot_labels.sum(axis=0),
        "by_signal": np.array(
            [[signal in prepared.windows for prepared in subjects] for signal in signals]
        ).reshape(-1, len(subjects))
        @ one_hot_labels,
        "details": np.array([is_known, values, values**2]) @ one_hot_labels,
        **sum_associations(subjects, list_attributes(study, signals), len(study.classes)),
        "between": np.array([sizes > 0, totals**2 / np.maximum(sizes, 1)]),
        "equipment": np.array(
            [flag for key in list_equipment_keys(signals) for flag in _encode_equipment(subjects, *key)],
            float,
        ),
    }


def _encode_equipment(
    subjects: Sequence[PreparedSubject], signal: str, key: str, values: tuple[str, ...]
) -> list[bool]:
    """Return a site's value of the recording setting `key` of `signal`, one-hot over `values`.

    It is the value of at least three quarters of the `subjects` with the signal ("other" if not in `values`),
    or else "mixed", so that no single subject's value is revealed. All entries are False if no subject has
    the signal.
    """
    counts = Counter(subject.setup[signal].get(key) for subject in subjects if signal in subject.setup)
    if not counts:
        return [False] * len(values)
    ((most_common_value, count),) = counts.most_common(1)
    if count < 0.75 * counts.total():
        site_value = "mixed"
    else:
        site_value = most_common_value if most_common_value in values else "other"
    return [value == site_value for value in values]
