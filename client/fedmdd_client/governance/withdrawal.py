"""Withdrawal of a subject: removal from the node's records and cache, and exclusion from later runs."""

import json
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedmdd_client.governance import split_assignment
from fedmdd_client.governance.audit import AuditLog
from fedmdd_client.governance.content_hashes import (
    compute_file_digests,
    compute_json_digest,
    compute_subject_hashes,
)
from fedmdd_client.governance.decisions import forget_recordings, get_recording_name, read_site_cohort
from fedmdd_client.governance.ledger import Ledger
from fedmdd_client.governance.register import read_register
from fedmdd_client.governance.session import Session
from fedmdd_client.home import NodeHome
from fedmdd_common.datasets.cohort.cells import normalise_name
from fedmdd_common.datasets.table_values import ID_FINGERPRINT_PREFIX
from fedmdd_common.errors import FedmddError
from fedmdd_common.models.file import read_model
from fedmdd_common.storage import cache
from fedmdd_common.storage.files import write_atomically
from fedmdd_common.subjects import Cohort

LOCAL_REPORT_FILE_NAME = "local-report.json"


@dataclass(frozen=True)
class SubjectReferences:
    """All references that a node has to one subject."""

    normalised_id: str  # the subject's id after `normalise_name`
    subject_ids: set[str]  # its spellings in the subject table and the run records
    content_hashes: set[str]  # the digests of the subject's files, samples and table row
    ids_by_record: dict[Path, list[str]]  # by run record, the ids under which it has the subject
    recording_names: list[str]  # as in the console's decisions
    is_listed: bool  # whether the subject table still has their row
    run_ids: list[
        str
    ]  # the runs whose models learnt from the subject, or were warm-started from one that did


def read_active_cohort(home: NodeHome, ledger: Ledger) -> Cohort:
    """Read the site's cohort, without the subjects who have withdrawn."""
    return exclude_withdrawn_subjects(read_site_cohort(home), ledger)


def drop_stale_cache_entries(cohort: Cohort, ledger: Ledger) -> None:
    """Delete the cached features of the recordings that `ledger` lists and `cohort` lacks.

    The ledger's list of recordings is replaced with that of `cohort`.
    """
    cache.drop_entries(
        ledger.replace_recording_digests(set().union(*map(compute_file_digests, cohort.subjects))),
        _get_cache_directories(ledger),
    )


def find_subject_references(home: NodeHome, subject_id: str) -> SubjectReferences:
    """Return all references to `subject_id` in the node's data and run records, or raise `FedmddError`.

    A record's entry matches if it has the subject's recordings, or has their id and no other subject's
    recordings.
    """
    cohort, normalised_id = (
        read_site_cohort(home, include_excluded=True),
        normalise_name(subject_id.strip()),
    )
    matching_rows = [row for row in cohort.subjects if normalise_name(row.id) == normalised_id]
    other_hashes = set().union(
        *(compute_subject_hashes(row, cohort.settings) for row in cohort.subjects if row not in matching_rows)
    )
    hashes = (
        set().union(*(compute_subject_hashes(row, cohort.settings) for row in matching_rows)) - other_hashes
    )
    records = {
        path: split_assignment.read_all_entries(path)
        for path in sorted(home.directory.glob(f"runs/*/{split_assignment.RECORD_FILE_NAME}"))
    }
    for entry_id, entry in (item for entries in records.values() for item in entries.items()):
        if normalise_name(entry_id) == normalised_id and other_hashes.isdisjoint(entry["recordings"]):
            hashes.update(
                fingerprint
                for fingerprint in entry["recordings"]
                if not fingerprint.startswith(ID_FINGERPRINT_PREFIX)
            )

    def is_matching_entry(entry_id: str, fingerprints: list[str]) -> bool:
        return not hashes.isdisjoint(fingerprints) or (
            normalise_name(entry_id) == normalised_id and other_hashes.isdisjoint(fingerprints)
        )

    ids_by_record = {
        path: [
            entry_id
            for entry_id, entry in entries.items()
            if is_matching_entry(entry_id, entry["recordings"])
        ]
        for path, entries in records.items()
    }
    with closing(Ledger(home.directory)) as ledger:
        withdrawn_digests = ledger.get_withdrawn_digests()
        is_in_ledger = _compute_withdrawal_digest(normalised_id) in withdrawn_digests or normalised_id in map(
            normalise_name, read_register(ledger).waiting
        )
        flagged_run_ids = [
            run_id
            for run_id in sorted(ledger.get_runs_to_retrain())
            if _compute_withdrawal_digest(f"{normalised_id} {run_id}") in withdrawn_digests
        ]
    if not (matching_rows or is_in_ledger or any(ids_by_record.values())):
        raise _build_not_found_error(subject_id, records.values(), cohort)
    seen_run_ids = {
        path.parent.name
        for path, entry_ids in ids_by_record.items()
        for entry_id in entry_ids
        if records[path][entry_id]["role"] in split_assignment.SEEN_SPLITS
    }
    cards = [read_model(path).card for path in sorted(home.directory.glob("runs/*/model.fedmdd"))]
    run_ids = [card.run for card in cards if not seen_run_ids.isdisjoint(card.training_run_ids)]
    # An evaluated model may not be delivered yet. A run that is still training restarts without the subject.
    with closing(Ledger(home.directory)) as ledger:
        evaluated_run_ids = [
            run_id
            for run_id in sorted(seen_run_ids)
            if (record := ledger.get_run(run_id)) and record["weights"]
        ]
    run_ids += [
        run_id
        for run_id in evaluated_run_ids
        if run_id not in run_ids and split_assignment.is_training_run(home.get_run_directory(run_id))
    ]
    return SubjectReferences(
        normalised_id,
        {row.id for row in matching_rows}.union(*ids_by_record.values()),
        hashes,
        ids_by_record,
        [
            get_recording_name(path, cohort.directory)
            for row in matching_rows
            for paths in row.recordings.values()
            for path in paths
        ],
        bool(matching_rows),
        list(dict.fromkeys([*run_ids, *flagged_run_ids])),
    )


def forget_subject(home: NodeHome, references: SubjectReferences, *, requested_by: str) -> None:
    """Remove the subject of `references` from the node's records and cache, and exclude them from later runs.

    It is idempotent, and safe while the node runs: an active run that has the subject restarts. The audit
    log records `requested_by`.
    """
    with closing(Ledger(home.directory)) as ledger:
        session_row = ledger.get_session()
        active_run_id = session_row and Session.model_validate_json(session_row["content"]).proposal.run
        if any(
            entry_ids and path.parent.name == active_run_id
            for path, entry_ids in references.ids_by_record.items()
        ):
            ledger.end_session()
        with ledger.begin_transaction():
            # These let `find_subject_references` list the runs after the records have lost the subject.
            run_keys = (f"{references.normalised_id} {run_id}" for run_id in references.run_ids)
            ledger.record_withdrawal(
                set(
                    map(
                        _compute_withdrawal_digest,
                        (references.normalised_id, *references.content_hashes, *run_keys),
                    )
                ),
                references.run_ids,
            )
            if ledger.get_register():
                register = read_register(ledger)
                register.waiting = {
                    subject_id: reason
                    for subject_id, reason in register.waiting.items()
                    if normalise_name(subject_id) != references.normalised_id
                }
                register.erase_member(references.subject_ids, references.content_hashes)
                ledger.save_register(register.model_dump_json())
        for path, entry_ids in references.ids_by_record.items():
            equivalent_ids = [
                entry_id
                for entry_id in split_assignment.read_all_entries(path)
                if normalise_name(entry_id) == references.normalised_id
            ]
            if entry_ids or equivalent_ids:
                _remove_report_subjects(path.with_name(LOCAL_REPORT_FILE_NAME), [*entry_ids, *equivalent_ids])
                split_assignment.remove_subjects(path, entry_ids, anonymised_ids=equivalent_ids)
        drop_stale_cache_entries(read_active_cohort(home, ledger), ledger)
        cache.drop_entries(references.content_hashes, _get_cache_directories(ledger))
        ledger.purge_deleted_rows()
        revision = ledger.get_revision()
    forget_recordings(home, references.recording_names, by=requested_by)
    AuditLog(home.directory).append(
        event="forget", kind="subject", reason=f"by {requested_by}", ledger=revision
    )


def exclude_withdrawn_subjects(cohort: Cohort, ledger: Ledger) -> Cohort:
    """Return `cohort` without the subjects whose id, recordings or row `ledger` records as withdrawn."""
    if not (withdrawn_digests := ledger.get_withdrawn_digests()):
        return cohort
    # Check the id and file digests first, because reading a recording would cache its prefix hash again.
    remaining = [
        subject
        for subject in cohort.subjects
        if _has_no_withdrawal([normalise_name(subject.id), *compute_file_digests(subject)], withdrawn_digests)
        and _has_no_withdrawal(compute_subject_hashes(subject, cohort.settings), withdrawn_digests)
    ]
    return replace(cohort, subjects=tuple(remaining))


def _get_cache_directories(ledger: Ledger) -> set[Path]:
    """Return every feature cache that the node has used, and record the current one in `ledger`."""
    return ledger.register_cache_directory(cache.get_cache_directory().absolute())


def _build_not_found_error(
    subject_id: str, records: Iterable[dict[str, dict[str, Any]]], cohort: Cohort
) -> FedmddError:
    """Return the error for an unknown `subject_id`. It names the id that now has their recordings."""
    normalised_id = normalise_name(subject_id.strip())
    fingerprints = {
        fingerprint
        for entries in records
        for entry_id in entries
        if normalise_name(entry_id) == normalised_id
        for fingerprint in entries[entry_id]["recordings"]
    }
    if current_ids := [
        subject.id
        for subject in cohort.subjects
        if fingerprints and fingerprints & compute_subject_hashes(subject, cohort.settings)
    ]:
        return FedmddError(
            f"Earlier runs had the subject {subject_id!r:.80} with recordings that the table now lists under "
            f"{current_ids[0]!r}. If that subject is withdrawing, forget {current_ids[0]!r}: both ids are "
            "then removed from the records."
        )
    return FedmddError(
        f"Neither the subject table nor any record of this node has the subject {subject_id!r:.80}."
    )


def _has_no_withdrawal(identifiers: Iterable[str], withdrawn_digests: set[str]) -> bool:
    """Return whether none of a subject's `identifiers` has its digest among `withdrawn_digests`."""
    return withdrawn_digests.isdisjoint(map(_compute_withdrawal_digest, identifiers))


def _compute_withdrawal_digest(identifier: str) -> str:
    """Return the digest that the ledger stores instead of a withdrawn subject's id or hash."""
    return compute_json_digest("forgotten", identifier)


def _remove_report_subjects(path: Path, subject_ids: list[str]) -> None:
    """Remove the entries of `subject_ids` from the local report at `path`, if it exists."""
    if path.exists():
        report = json.loads(path.read_bytes())
        report["subjects"] = [entry for entry in report["subjects"] if entry["id"] not in subject_ids]
        write_atomically(path, json.dumps(report, indent=2).encode(), private=True)
