"""Keyed random splits of a site's subjects, identical in a federation and in a single directory."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Sequence

from fedmdd_common.datasets.prepared import PreparedSubject


def hash_to_unit_interval(*parts: object) -> float:
    """Return a pseudo-random number in [0, 1) that depends only on the JSON-serialisable `parts`."""
    return int.from_bytes(hashlib.sha256(json.dumps(parts).encode()).digest()[:6]) / 2**48


def assign_stratified_folds(
    subjects: Sequence[PreparedSubject], fold_count: int, seed: int, key: str | None = None
) -> list[int]:
    """Return each subject's cross-validation fold index, stratified by site and class.

    The assignment is pseudo-random, and depends on `seed` and a node's `key`, or without one on the name of
    the subject's site. Every class of a site starts at the same fold, so that the site holds out its classes
    together, unless that would leave a fold without any of the site's subjects.
    """
    strata = defaultdict(list)
    for index, prepared in enumerate(subjects):
        strata[prepared.subject.site, prepared.label].append(
            (hash_to_unit_interval(key or prepared.subject.site, seed, prepared.subject.id), index)
        )
    fold_indices = [0] * len(subjects)
    largest_sizes, next_folds = Counter[str | None](), dict[str | None, int]()
    for (site, _), hashed_indices in strata.items():
        largest_sizes[site] = max(largest_sizes[site], len(hashed_indices))
    for (site, _), hashed_indices in sorted(strata.items(), key=lambda item: item[0][1] or 0):
        first_fold = next_folds.get(site, int(hash_to_unit_interval(key or site, seed, site) * fold_count))
        for position, (_, index) in enumerate(sorted(hashed_indices), first_fold):
            fold_indices[index] = position % fold_count
        if largest_sizes[site] < fold_count:
            next_folds[site] = first_fold + len(hashed_indices)
    return fold_indices
