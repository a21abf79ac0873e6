"""Assignment of a site's subjects to splits, and the run record (roles.json) that binds a run to them."""

import json
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedmdd_client.governance.content_hashes import compute_feature_digest, compute_json_digest
from fedmdd_common.arrays import Floats
from fedmdd_common.config.fitted import Split
from fedmdd_common.config.job_registry import get_job_traits
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.datasets.random_split import hash_to_unit_interval
from fedmdd_common.datasets.table_values import ID_FINGERPRINT_PREFIX
from fedmdd_common.errors import FedmddError, SiteStateChangedError
from fedmdd_common.storage.files import check_format_version, translate_parse_errors, write_atomically
from fedmdd_common.subjects import TARGET_COLUMN

FORMAT_VERSION = 3
RECORD_FILE_NAME = "roles.json"
# The splits that a run's model has seen at this site. "elsewhere" adds the subjects of cross-site duplicates,
# whom it may have seen at another site.
LOCALLY_SEEN_SPLITS = ("training", "validation")
SEEN_SPLITS = (*LOCALLY_SEEN_SPLITS, "elsewhere")
_CORRUPT_RECORD_REMEDY = (
    "The run's subjects are therefore unknown. Restore it, or move it away if no subject in this data took "
    "part."
)


@dataclass(frozen=True)
class Participant:
    """A subject who takes part in a run, with their split and cross-validation folds."""

    prepared: PreparedSubject
    split: Split
    folds: tuple[int, ...] = ()  # for each repeat, the fold that holds this subject out


def assign_splits(
    subjects: Sequence[PreparedSubject], positions: Mapping[str, float], study: Study
) -> list[Participant]:
    """Return those of `subjects` who have one of `positions`, by id, as participants in the order of those.

    The lowest positions are the test split and the highest the validation split, in the fractions of `study`.
    """
    validation_start = 1 - study.split.validation if study.has_round_validation else 1

    def get_split(position: float) -> Split:
        return (
            "test"
            if position < study.split.test
            else "validation"
            if position > validation_start
            else "training"
        )

    positioned = [prepared for prepared in subjects if prepared.subject.id in positions]
    return [
        Participant(prepared, get_split(positions[prepared.subject.id]))
        for prepared in sorted(
            positioned, key=lambda prepared: (positions[prepared.subject.id], prepared.label or 0)
        )
    ]


def draw_independent_positions(subjects: Sequence[PreparedSubject], *key: object) -> dict[str, float]:
    """Return a position between 0 and 1 for each of `subjects` by id, from a hash of `key` and their
    fingerprint.

    It is for `privacy.epsilon`, under which one subject's presence must not change another's split or fold.
    """
    return {
        prepared.subject.id: hash_to_unit_interval(*key, min(prepared.fingerprints)) for prepared in subjects
    }


def get_split_key(subjects: Sequence[PreparedSubject], node_name: str) -> str:
    """Return the site name that seeds the random splits: that of all `subjects`, or `node_name`.

    It is `node_name` unless the subject table gives every subject the same site. Using the table's site gives
    `fedmdd evaluate` and a deployed node the same splits.
    """
    first_site, *other_sites = {prepared.subject.site for prepared in subjects} or {None}
    return first_site if first_site and not other_sites else node_name


def write_run_record(
    directory: Path,
    participants: Sequence[Participant],
    subjects: Sequence[PreparedSubject],
    study: Study,
    *,
    duplicate_subjects: Sequence[PreparedSubject],
    flow_counts: dict[str, int],
    job_name: str,
    inherited_fingerprints: Collection[str],
) -> None:
    """Write the run record of `participants` to roles.json in `directory`, readable only by its owner.

    `subjects` are as prepared from the data. `duplicate_subjects` take part at another site.
    `inherited_fingerprints` identify the recordings that the model has seen before this run.
    """
    state_digests = {prepared.subject.id: compute_state_digest(prepared, study) for prepared in subjects}
    entries = {
        participant.prepared.subject.id: {
            "role": participant.split,
            "recordings": sorted(participant.prepared.fingerprints),
            "folds": participant.folds,
            "state": state_digests[participant.prepared.subject.id],
        }
        for participant in participants
    }
    duplicate_entries = {
        prepared.subject.id: {"role": "elsewhere", "recordings": sorted(prepared.fingerprints)}
        for prepared in duplicate_subjects
    }
    record = {
        "subjects": entries,
        "elsewhere": duplicate_entries,
        "flow": flow_counts,
        "job": job_name,
        "unnamed": sorted(inherited_fingerprints),
    }
    write_atomically(
        directory / RECORD_FILE_NAME, json.dumps({"format": FORMAT_VERSION} | record).encode(), private=True
    )


def remove_subjects(path: Path, subject_ids: Collection[str], *, anonymised_ids: Collection[str]) -> None:
    """Remove `subject_ids` from the run record at `path`, and give the other `anonymised_ids` random ids.

    If the model has seen a removed subject, their fingerprints stay, so that they never count as unseen.
    """
    record = _read_record(path)
    for entries in (record["subjects"], record.get("elsewhere", {})):
        for subject_id in entries.keys() & {*subject_ids, *anonymised_ids}:
            entry = entries.pop(subject_id)
            if subject_id not in subject_ids:
                entries[f"unnamed {secrets.token_hex(4)}"] = entry
            elif entry["role"] in SEEN_SPLITS:
                fingerprints = [
                    fingerprint
                    for fingerprint in entry["recordings"]
                    if not fingerprint.startswith(ID_FINGERPRINT_PREFIX)
                ]
                record["unnamed"] = sorted({*record.get("unnamed", ()), *fingerprints})
    write_atomically(path, json.dumps(record).encode(), private=True)


def write_predictions(directory: Path, outputs_by_state: Mapping[str, Floats]) -> None:
    """Add out-of-fold outputs (n_repeats, n_outputs), by state digest, to the run record in `directory`.

    They are kept in the subjects' entries, so that a withdrawal removes them too.
    """
    record = _read_record(path := directory / RECORD_FILE_NAME)
    for entry in record["subjects"].values():
        if entry["state"] in outputs_by_state:
            entry["outputs"] = outputs_by_state[entry["state"]].tolist()
    write_atomically(path, json.dumps(record).encode(), private=True)


def read_predictions(directory: Path) -> dict[str, list[list[float]]]:
    """Return the outputs of `write_predictions` by subject id, or none if `directory` has no record."""
    path = directory / RECORD_FILE_NAME
    entries = read_participant_entries(path) if path.exists() else {}
    return {subject_id: entry["outputs"] for subject_id, entry in entries.items() if "outputs" in entry}


def load_participants(
    directory: Path, subjects: Sequence[PreparedSubject], study: Study
) -> list[Participant]:
    """Return the participants in the run record in `directory`, matched to `subjects` by content, not by id.

    Subjects added since are ignored. Raises `SiteStateChangedError` if the record is missing or corrupt, or
    if a participant has changed or is missing.
    """
    subjects_by_state, path = (
        {compute_state_digest(subject, study): subject for subject in subjects},
        directory / RECORD_FILE_NAME,
    )
    try:
        entries = read_participant_entries(path).values()
    except (FileNotFoundError, FedmddError):
        raise SiteStateChangedError("its record of the run's subjects is missing or damaged.") from None
    if any(entry["state"] not in subjects_by_state for entry in entries):
        raise SiteStateChangedError("its labels, recordings or subjects have changed since the run began.")
    return [
        Participant(subjects_by_state[entry["state"]], entry["role"], tuple(entry["folds"]))
        for entry in entries
    ]


def read_participant_entries(path: Path) -> dict[str, dict[str, Any]]:
    """Return the participants' entries in the run record at `path`, by subject id.

    Each has at least its split under "role", and its fingerprints under "recordings".
    """
    return dict(_read_record(path)["subjects"])


def read_flow_counts(directory: Path) -> dict[str, int]:
    """Return the counts of listed subjects and recordings, and of exclusions by reason, for a run.

    They are read from the run record, roles.json, in `directory`.
    """
    return dict(_read_record(directory / RECORD_FILE_NAME)["flow"])


def is_training_run(directory: Path) -> bool:
    """Return whether the job in the run record in `directory` trains a model."""
    return get_job_traits(_read_record(directory / RECORD_FILE_NAME).get("job", "train")).trains_model


def read_all_entries(path: Path) -> dict[str, dict[str, Any]]:
    """Return all entries of the run record at `path` by subject id, cross-site duplicates included."""
    record = _read_record(path)
    return dict(record["subjects"] | record.get("elsewhere", {}))


def read_fingerprints_by_subject(
    path: Path, splits: Collection[str] = SEEN_SPLITS
) -> dict[str, frozenset[str]]:
    """Return the fingerprints of the subjects in `splits` by subject id, from the run record at `path`.

    If `splits` includes "training", the key "" has the seen fingerprints that the record has no id for.
    """
    with translate_parse_errors(path, _CORRUPT_RECORD_REMEDY):
        fingerprints_by_id = {
            subject_id: frozenset(entry["recordings"])
            for subject_id, entry in read_all_entries(path).items()
            if entry["role"] in splits
        }
        anonymous_fingerprints = frozenset(_read_record(path).get("unnamed", ()))
    return fingerprints_by_id | (
        {"": anonymous_fingerprints} if anonymous_fingerprints and "training" in splits else {}
    )


def _read_record(path: Path) -> dict[str, Any]:
    """Return the run record at `path`. Raises `FedmddError` if it is corrupt or has a newer format."""
    with translate_parse_errors(path, _CORRUPT_RECORD_REMEDY):
        record: dict[str, Any] = json.loads(path.read_bytes())
        check_format_version(record["format"], FORMAT_VERSION, path)
    return record


def compute_state_digest(prepared: PreparedSubject, study: Study) -> str:
    """Return a digest of what a run uses of a subject: fingerprints, features, label, site and covariates."""
    feature_digests = [compute_feature_digest(prepared, signal) for signal in sorted(prepared.windows)]
    subject, scores = prepared.subject, dict(prepared.subject.scores)
    # The layout is stored in run records, so the later additions come last, and only if they have a value.
    attributes = [
        subject.site,
        subject.age,
        subject.sex,
        *(scores.pop(name, None) for name in ("phq9", "bdi", "hamd")),
        *scores.items(),
        *filter(None, [subject.values.get(TARGET_COLUMN)]),
    ]
    return compute_json_digest(sorted(prepared.fingerprints), feature_digests, prepared.label, attributes)
