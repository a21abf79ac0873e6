"""Assigning subjects to folds and sites. All of a subject's data is on one side of a fold.

Under modality skew, the pooled model trains on the same recordings as the sites, and held-out subjects keep
all their signals.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedmdd.simulation.shards import partition_subjects
from fedmdd_common.arrays import Array
from fedmdd_common.config.cross_validation import CrossValidationDesign
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.datasets.random_split import assign_stratified_folds
from fedmdd_common.errors import FedmddError
from fedmdd_common.subjects import TARGET_COLUMN, Subject


@dataclass(frozen=True)
class Fold:
    """The held-out subjects of one fold, and each site's training subjects."""

    held_out: tuple[int, ...]  # indices into the list of subjects
    shards: tuple[tuple[Subject, ...], ...]  # by site; a shard may be empty


def make_folds(subjects: Sequence[PreparedSubject], design: CrossValidationDesign, seed: int) -> list[Fold]:
    """Return the folds of one repeat. If `design.folds` is None, each fold holds out one site.

    Subjects are partitioned into sites once, so a site is the same hospital in every fold. Raise
    `FedmddError` if the classes are too small for the number of folds.
    """
    site_shards = partition_subjects(subjects, design.sites, design.scheme, seed)
    if design.folds is None:
        site_indices = {
            prepared.subject.id: index
            for index, site_shard in enumerate(site_shards)
            for prepared in site_shard
        }
        held_out_by_fold = _group_indices([site_indices[prepared.subject.id] for prepared in subjects])
    else:
        _check_class_sizes(np.array([prepared.label for prepared in subjects]), design.folds)
        held_out_by_fold = split_folds(subjects, design.folds, seed)
    folds = []
    for held_out in held_out_by_fold:
        held_out_ids = {subjects[index].subject.id for index in held_out}
        shards = [
            tuple(prepared.subject for prepared in site_shard if prepared.subject.id not in held_out_ids)
            for site_shard in site_shards
        ]
        if design.folds is None:
            # Rotate to start after the held-out site, so that each site has each position in one fold.
            held_out_site_index = shards.index(())
            shards = shards[held_out_site_index + 1 :] + shards[:held_out_site_index]
        folds.append(Fold(tuple(held_out.tolist()), tuple(shards)))
    return folds


def split_folds(subjects: Sequence[PreparedSubject], fold_count: int, seed: int) -> list[Array]:
    """Split `subjects` into `fold_count` folds, and return each non-empty fold's held-out indices.

    Folds are stratified by site and class. The assignment is the one that a node of each site in the subject
    table would make.
    """
    return _group_indices(assign_stratified_folds(subjects, fold_count, seed))


def _group_indices(fold_numbers: Sequence[int]) -> list[Array]:
    """Return, for each distinct fold number in ascending order, the indices at which it occurs."""
    return [np.flatnonzero(np.equal(fold_numbers, fold)) for fold in np.unique(fold_numbers)]


def shuffle_labels(subjects: Sequence[PreparedSubject], seed: int) -> list[PreparedSubject]:
    """Return `subjects` with their labels and questionnaire scores permuted between them.

    The fields of `Subject` are permuted too, because sites read labels from there and can derive a label
    from a questionnaire score.
    """
    label_sources = [subjects[index] for index in np.random.default_rng([seed, 1]).permutation(len(subjects))]
    return [
        replace(
            prepared,
            label=source.label,
            score=source.score,
            subject=replace(
                prepared.subject,
                label=source.subject.label,
                scores=source.subject.scores,
                values={
                    **prepared.subject.values,
                    **{name: value for name, value in source.subject.values.items() if name == TARGET_COLUMN},
                },
            ),
        )
        for prepared, source in zip(subjects, label_sources, strict=True)
    ]


def _check_class_sizes(labels: Array, fold_count: int) -> None:
    """Raise `FedmddError` unless at least two classes have `fold_count` subjects each."""
    class_sizes = sorted(Counter(labels).values(), reverse=True)
    second_largest_size = class_sizes[1] if len(class_sizes) > 1 else 0
    if second_largest_size < fold_count:
        remedy = (
            f"Use --folds {second_largest_size}."
            if second_largest_size > 1
            else "`fedmdd data check` lists the usable subjects."
        )
        raise FedmddError(
            f"{fold_count} folds need two classes of {fold_count} usable subjects each, "
            f"and the second largest has {second_largest_size}. {remedy}"
        )
