"""Partitioning one cohort into simulated sites."""

from collections.abc import Sequence

import numpy as np

from fedmdd_common.arrays import Array
from fedmdd_common.config.schemes import PartitionScheme
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals import SIGNALS

# Dirichlet concentrations: lower values give more skew.
_LABEL_CONCENTRATION = 0.5
_SIZE_CONCENTRATION = 2.0


def partition_subjects(
    subjects: Sequence[PreparedSubject], site_count: int, scheme: PartitionScheme, seed: int
) -> list[list[PreparedSubject]]:
    """Partition `subjects` into `site_count` simulated sites, and return each site's subjects.

    No site is empty. The `scheme` "iid" balances the classes, "label-skew" and "size-skew" draw Dirichlet
    fractions, and "modality-skew" restricts some sites to one signal. "site" uses the subject table's sites,
    and ignores `site_count` and `seed`. Raise `FedmddError` if the subjects are too few, or lack the sites or
    signals that `scheme` needs.
    """
    if scheme == "site":
        return _group_by_table_site(subjects)
    if len(subjects) < site_count:
        raise FedmddError(
            f"There are fewer usable subjects ({len(subjects)}) than sites ({site_count}). Use fewer sites."
        )
    rng = np.random.default_rng(seed)
    shuffled_subjects = [subjects[index] for index in rng.permutation(len(subjects))]
    labels = np.array([-1 if prepared.label is None else prepared.label for prepared in shuffled_subjects])
    site_indices = np.empty(len(subjects), int)
    if scheme == "label-skew":
        for label in np.unique(labels):
            fractions = rng.dirichlet(np.full(site_count, _LABEL_CONCENTRATION))
            site_indices[labels == label] = _assign_proportionally(int((labels == label).sum()), fractions)
    elif scheme == "size-skew":
        site_indices = _assign_proportionally(
            len(subjects), rng.dirichlet(np.full(site_count, _SIZE_CONCENTRATION))
        )
    else:
        order = sorted(
            range(len(subjects)), key=lambda index: (labels[index], sorted(shuffled_subjects[index].windows))
        )
        site_indices[order] = np.arange(len(subjects)) % site_count
    for site_index in range(site_count):
        if site_index not in site_indices:  # an empty site takes one subject from the largest
            site_indices[np.argmax(site_indices == np.bincount(site_indices).argmax())] = site_index
    shards = [
        [shuffled_subjects[index] for index in np.flatnonzero(site_indices == site_index)]
        for site_index in range(site_count)
    ]
    return _apply_modality_skew(shards) if scheme == "modality-skew" else shards


def _group_by_table_site(subjects: Sequence[PreparedSubject]) -> list[list[PreparedSubject]]:
    """Return a shard for each site in the subject table, ordered by site name."""
    if ids_without_site := [prepared.subject.id for prepared in subjects if not prepared.subject.site]:
        raise FedmddError(
            f"--scheme site needs a site for every subject, and {len(ids_without_site)} subjects have none, "
            f"such as {ids_without_site[0]}. Fill in the table's site column, or choose another scheme."
        )
    site_names = sorted({str(prepared.subject.site) for prepared in subjects})
    if len(site_names) < 2:
        raise FedmddError(
            f"--scheme site needs two sites, and all subjects are at {site_names[0]}. Choose another scheme."
        )
    return [
        [prepared for prepared in subjects if prepared.subject.site == site_name] for site_name in site_names
    ]


def _assign_proportionally(subject_count: int, fractions: Array) -> Array:
    """Return a site index for each of `subject_count` subjects, in ascending order.

    Each site gets about its fraction of the subjects in `fractions` (n_sites,), which sum to 1.
    """
    return np.searchsorted(np.cumsum(fractions)[:-1], (np.arange(subject_count) + 0.5) / subject_count)


def _apply_modality_skew(shards: list[list[PreparedSubject]]) -> list[list[PreparedSubject]]:
    """Return `shards`, each a site's subjects, with some sites restricted to a single signal.

    Of every four sites, the second keeps only the first signal (EEG), and the third only the second (speech).
    Subjects who lack their site's signal move to the first site, but a site where all lack it is unchanged.
    Raise `FedmddError` if no subject has two signals.
    """
    largest_signal_set = max(
        (prepared.windows for site_subjects in shards for prepared in site_subjects), key=len
    )
    if len(largest_signal_set) < 2:
        raise FedmddError("modality-skew needs subjects who have both EEG and speech. Choose another scheme.")
    signal_by_position = dict(
        zip((1, 2), (signal for signal in SIGNALS if signal in largest_signal_set), strict=False)
    )
    skewed_shards: list[list[PreparedSubject]] = [[] for _ in shards]
    for site_index, site_subjects in enumerate(shards):
        signal = signal_by_position.get(site_index % 4)
        # Subjects without the site's signal move to the first site, unless that would empty this one.
        if signal is None or not any(signal in prepared.windows for prepared in site_subjects):
            skewed_shards[site_index] += site_subjects
            continue
        skewed_shards[site_index] += [
            prepared.keep_signals([signal]) for prepared in site_subjects if signal in prepared.windows
        ]
        skewed_shards[0] += [prepared for prepared in site_subjects if signal not in prepared.windows]
    return skewed_shards
