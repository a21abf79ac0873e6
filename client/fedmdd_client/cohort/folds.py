"""A site's participants as one fit of a cross-validation sees them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedmdd_client.governance.split_assignment import Participant
from fedmdd_common.config.cross_validation import FoldFit


def is_held_out(fit: FoldFit, participant: Participant, site_name: str) -> bool:
    """Return whether `fit` holds out `participant`, alone or with all of their site, `site_name`."""
    if fit.kind == "final":
        return False
    return fit.site == site_name if fit.site else participant.folds[fit.repeat] == fit.fold


def select_fold_participants(
    participants: Sequence[Participant], fit: FoldFit, site_name: str, *, validates_on_held_out: bool
) -> list[Participant]:
    """Return `participants` without those whom `fit` holds out.

    With `validates_on_held_out` they are the validation split instead, except for the demographic baseline,
    which is fitted on every split.
    """
    return [
        replace(participant, split="validation") if is_held_out(fit, participant, site_name) else participant
        for participant in participants
        if not is_held_out(fit, participant, site_name) or (validates_on_held_out and fit.kind != "control")
    ]


def permute_recordings(participants: Sequence[Participant], rng: np.random.Generator) -> list[Participant]:
    """Return `participants` with their recordings permuted, and their labels, splits and folds unchanged.

    Recordings move only between subjects who have the same signals and the same site in the subject table.
    """
    indices_by_stratum, permuted = defaultdict(list), list(participants)
    for index, participant in enumerate(participants):
        indices_by_stratum[participant.prepared.subject.site, *sorted(participant.prepared.windows)].append(
            index
        )
    for indices in indices_by_stratum.values():
        for index, source_index in zip(indices, rng.permutation(indices), strict=True):
            prepared = replace(participants[source_index].prepared, label=participants[index].prepared.label)
            permuted[index] = replace(participants[index], prepared=prepared)
    return permuted
