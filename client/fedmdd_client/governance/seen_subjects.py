"""The check of whether a model has seen a subject, shared by `fedmdd score` and a node's runs."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from fedmdd_client.governance import split_assignment
from fedmdd_client.governance.content_hashes import compute_prefix_hashes
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.subjects import Cohort


def read_fingerprints(
    record_paths: Iterable[Path], splits: Collection[str] = split_assignment.SEEN_SPLITS
) -> set[str]:
    """Return the recording fingerprints of the subjects in `splits`, from those run records that exist."""
    records = (
        split_assignment.read_fingerprints_by_subject(path, splits) for path in record_paths if path.exists()
    )
    return {
        fingerprint for record in records for fingerprints in record.values() for fingerprint in fingerprints
    }


def is_seen(subject: PreparedSubject, seen_fingerprints: Collection[str]) -> bool:
    """Return whether any of the subject's recordings is among `seen_fingerprints`, whatever their id."""
    return not subject.fingerprints.isdisjoint(seen_fingerprints)


def add_prefix_hashes(subjects: Sequence[PreparedSubject], cohort: Cohort) -> list[PreparedSubject]:
    """Return copies of `subjects` whose fingerprints include a hash of each recording's start.

    The recordings are those listed in `cohort`. Unlike a fingerprint, the hash of the first samples survives
    a change of study and a truncation of the recording.
    """
    rows = {row.id: row for row in cohort.subjects}
    return [
        replace(
            prepared,
            fingerprints=prepared.fingerprints
            | compute_prefix_hashes(rows[prepared.subject.id], cohort.settings),
        )
        for prepared in subjects
    ]


def add_replaced_fingerprints(
    subjects: Sequence[PreparedSubject], record_path: Path
) -> list[PreparedSubject]:
    """Return copies of `subjects` with the fingerprints that they had in the run record at `record_path`.

    A subject whose recordings were all replaced since, as by a new export, is matched by id. That applies
    only where neither the subject's recordings nor those of the record's entry match any other.
    """
    if not record_path.exists():
        return list(subjects)
    recorded = split_assignment.read_fingerprints_by_subject(
        record_path, (*split_assignment.SEEN_SPLITS, "test")
    )
    current_fingerprints = {fingerprint for prepared in subjects for fingerprint in prepared.fingerprints}
    recorded_fingerprints = frozenset().union(*recorded.values())
    replaced = {
        subject_id: fingerprints
        for subject_id, fingerprints in recorded.items()
        if fingerprints.isdisjoint(current_fingerprints)
    }
    return [
        prepared
        if is_seen(prepared, recorded_fingerprints)
        else replace(
            prepared, fingerprints=prepared.fingerprints.union(replaced.get(prepared.subject.id, ()))
        )
        for prepared in subjects
    ]
