"""Removal of subjects with duplicate recordings, which could otherwise fall on both sides of a split."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.formatting import format_name_list
from fedmdd_common.subjects import Problem


def drop_duplicate_subjects(
    subjects: Sequence[PreparedSubject],
    channel_fingerprints: Mapping[str, Sequence[Mapping[str, str]]],
    problems: list[Problem],
) -> list[PreparedSubject]:
    """Return `subjects` without duplicates, sorted by id, and append the removals to `problems`.

    Of subjects linked by shared recordings, the one with the most recordings is kept, or none if their labels
    differ. `channel_fingerprints` has, by subject id, `Recording.compute_channel_fingerprints` of each
    recording.
    """
    fingerprint_sets = _collect_fingerprints(subjects, channel_fingerprints, problems)
    indices_by_fingerprint = dict[str, list[int]]()
    for index, fingerprints in enumerate(fingerprint_sets):
        for fingerprint in fingerprints:
            indices_by_fingerprint.setdefault(fingerprint, []).append(index)
    unique_subjects, visited = [], set()
    for start_index in range(len(subjects)):
        if start_index in visited:
            continue
        component = [start_index]
        visited.add(start_index)
        for index in component:  # breadth-first search: the list grows during the iteration
            for fingerprint in fingerprint_sets[index]:
                neighbours = [
                    other_index
                    for other_index in indices_by_fingerprint.pop(fingerprint, [])
                    if other_index not in visited
                ]
                visited.update(neighbours)
                component += neighbours
        unique_subjects += _resolve_duplicates([subjects[index] for index in sorted(component)], problems)
    return sorted(unique_subjects, key=lambda prepared: prepared.subject.id)


def _collect_fingerprints(
    subjects: Sequence[PreparedSubject],
    channel_fingerprints: Mapping[str, Sequence[Mapping[str, str]]],
    problems: list[Problem],
) -> list[set[str]]:
    """Return the set of recording fingerprints (content hashes) of each of `subjects`.

    If most channels of a recording are identical to an earlier subject's, the set also gets a fingerprint of
    that subject, which links the two as duplicates. Fewer identical channels append a warning to `problems`.
    `channel_fingerprints` has, by subject id, each recording's channel names by channel fingerprint.
    """
    fingerprint_sets = [set(prepared.fingerprints) for prepared in subjects]
    first_index_by_channel = dict[str, int]()
    for index, prepared in enumerate(subjects):
        for recording in channel_fingerprints[prepared.subject.id]:
            shared_channels = defaultdict(list)
            for fingerprint, channel_name in recording.items():
                if (other_index := first_index_by_channel.setdefault(fingerprint, index)) != index:
                    shared_channels[other_index].append(channel_name)
            for other_index, channel_names in shared_channels.items():
                if 2 * len(channel_names) > len(recording):
                    fingerprint_sets[index].add(min(subjects[other_index].fingerprints))
                else:
                    message = (
                        f"has the same samples as {subjects[other_index].subject.id} in "
                        f"{format_name_list(channel_names)}. "
                        "That is a test signal, or a copy of one recording."
                    )
                    problems.append(Problem(None, prepared.subject.id, "warning", message))
    return fingerprint_sets


def _resolve_duplicates(duplicates: list[PreparedSubject], problems: list[Problem]) -> list[PreparedSubject]:
    """Return a list of the subject of `duplicates` with most recordings, or [] if labels differ.

    An error is appended to `problems` for each subject that is dropped.
    """
    labels_agree = len({prepared.label for prepared in duplicates}) == 1
    retained = max(duplicates, key=lambda prepared: len(prepared.fingerprints))
    for prepared in duplicates:
        if not labels_agree:
            other_ids = ", ".join(other.subject.id for other in duplicates[:10] if other is not prepared)
            message = (
                f"shares an identical recording with {other_ids}, and their labels differ. All are left out."
            )
        elif prepared is not retained:
            message = f"has an identical recording to {retained.subject.id}, so this duplicate is left out."
        else:
            continue
        paths = [path for paths in prepared.subject.recordings.values() for path in paths]
        problems.append(
            Problem(str(paths[0]) if len(paths) == 1 else None, prepared.subject.id, "error", message)
        )
    return [retained] if labels_agree else []
