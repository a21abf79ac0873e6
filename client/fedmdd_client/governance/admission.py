"""Selection of the usable subjects who take part in a run, and their assignment to splits and folds."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace

from fedmdd_client.governance import split_assignment
from fedmdd_client.governance.content_hashes import compute_subject_hashes
from fedmdd_client.governance.ledger import Ledger
from fedmdd_client.governance.policy import Policy
from fedmdd_client.governance.register import ListedSubject, Register, read_register
from fedmdd_client.governance.seen_subjects import (
    add_prefix_hashes,
    add_replaced_fingerprints,
    is_seen,
    read_fingerprints,
)
from fedmdd_client.governance.shared_recordings import read_duplicate_hashes
from fedmdd_client.governance.split_assignment import Participant
from fedmdd_client.home import NodeHome
from fedmdd_common.config.cross_validation import compute_repeat_seed
from fedmdd_common.config.job import JobSettings
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.prepare import PreparedCohort
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.datasets.random_split import assign_stratified_folds
from fedmdd_common.protocol.roster import RunConfig
from fedmdd_common.subjects import Cohort

log = logging.getLogger(__name__)


def admit_participants(
    home: NodeHome,
    ledger: Ledger,
    policy: Policy,
    run_config: RunConfig,
    cohort: Cohort,
    prepared_cohort: PreparedCohort,
    study: Study,
) -> None:
    """Select the run's participants, assign their splits and folds, and write them to roles.json.

    `study` is restricted to the signals that `policy` allows. A subject whose recording another site also
    holds and uses is excluded. The register in `ledger` is updated, except in a simulation, whose splits
    follow from the study's seed.
    """
    job, directory = run_config.job, home.get_run_directory(run_config.run)
    subjects = add_prefix_hashes(prepared_cohort.subjects, cohort)
    for run_id in job.training_run_ids:
        subjects = add_replaced_fingerprints(
            subjects, home.get_run_directory(run_id) / split_assignment.RECORD_FILE_NAME
        )
    duplicate_hashes = read_duplicate_hashes(directory)
    duplicate_subjects = [subject for subject in subjects if subject.fingerprints & duplicate_hashes]
    subjects = [subject for subject in subjects if not subject.fingerprints & duplicate_hashes]
    if duplicate_subjects:
        log.warning(
            "Another site holds %d subjects too, and counts them. %s names them.",
            len(duplicate_subjects),
            directory / split_assignment.RECORD_FILE_NAME,
        )
    split_key, usable_ids = (
        split_assignment.get_split_key(subjects, home.settings.name),
        {prepared.subject.id for prepared in subjects},
    )
    # A simulation's register is not stored, so it need not recognise anyone again. With `privacy.epsilon`,
    # nobody is enrolled.
    listed = [
        ListedSubject(
            row,
            set() if policy.simulation or study.has_epsilon else compute_subject_hashes(row, cohort.settings),
            row.id in usable_ids,
        )
        for row in cohort.subjects
    ]
    with ledger.begin_transaction():  # `node forget` may change the register meanwhile
        register = (
            Register(secret=f"{study.seed} {split_key}") if policy.simulation else read_register(ledger)
        )
        if study.has_epsilon:
            positions = split_assignment.draw_independent_positions(prepared_cohort.subjects, register.secret)
        elif study.outcome:
            classes = {prepared.subject.id: study.classes[prepared.label or 0] for prepared in subjects}
            listed_with_outcome = [
                replace(entry, subject=replace(entry.subject, label=classes[entry.subject.id]))
                for entry in listed
                if entry.is_usable
            ]
            positions = register.enrol_for_outcome(study.outcome.get_key(), listed_with_outcome)
        else:
            positions = register.enrol_subjects(listed)
        if not policy.simulation:
            ledger.save_register(register.model_dump_json())
    candidates = split_assignment.assign_splits(subjects, positions, study)
    if held_back_count := len(subjects) - len(candidates):
        log.warning("%d subjects are held back. `fedmdd node status` says why.", held_back_count)
    key = split_key if policy.simulation else register.secret
    participants = (
        _select_unseen_participants(candidates, home, job)
        if job.model_run
        else _move_seen_subjects_to_training(candidates, home, job)
    )
    participants = (
        _assign_participant_folds(participants, job, study, key) if job.is_cross_validation else participants
    )
    for run_id in job.compared_runs:
        predicted_ids = split_assignment.read_predictions(home.get_run_directory(run_id)).keys()
        participants = [
            participant for participant in participants if participant.prepared.subject.id in predicted_ids
        ]
    if job.is_dry_run and not study.has_epsilon and len(participants) < policy.min_site_subjects:
        candidates, participants, held_back_count = [], [], len(subjects)
    flow_counts = {
        "elsewhere": len(duplicate_subjects),
        "waiting": held_back_count,
        "aside": len(candidates) - len(participants),
    }
    split_assignment.write_run_record(
        directory,
        participants,
        prepared_cohort.subjects,
        study,
        duplicate_subjects=duplicate_subjects,
        flow_counts=prepared_cohort.compute_flow_counts() | flow_counts,
        job_name=job.name,
        inherited_fingerprints=read_run_fingerprints(
            home, job.training_run_ids, split_assignment.LOCALLY_SEEN_SPLITS
        ),
    )


def read_run_fingerprints(
    home: NodeHome, run_ids: Sequence[str], splits: Collection[str] = split_assignment.SEEN_SPLITS
) -> set[str]:
    """Return the recording fingerprints of the subjects who were in `splits` in any of `run_ids`.

    A run in which the site took no part adds none.
    """
    return read_fingerprints(
        (home.get_run_directory(run_id) / split_assignment.RECORD_FILE_NAME for run_id in run_ids), splits
    )


def _move_seen_subjects_to_training(
    candidates: Sequence[Participant], home: NodeHome, job: JobSettings
) -> list[Participant]:
    """Return `candidates`, with the subjects whom a base model has seen moved to the training split.

    A base model is one from which `job` is warm-started. Subjects who were in the validation split of the
    latest base model may stay in the validation split.
    """
    seen_fingerprints = read_run_fingerprints(home, job.training_run_ids)
    trained_fingerprints = seen_fingerprints - read_run_fingerprints(
        home, job.training_run_ids[-1:], ["validation"]
    )
    excluded_by_split = {"test": seen_fingerprints, "validation": trained_fingerprints, "training": set()}
    return [
        replace(participant, split="training")
        if is_seen(participant.prepared, excluded_by_split[participant.split])
        else participant
        for participant in candidates
    ]


def _select_unseen_participants(
    candidates: Sequence[Participant], home: NodeHome, job: JobSettings
) -> list[Participant]:
    """Return the `candidates` whom the job's model has not seen, all moved to the test split.

    A model has seen its training and validation subjects. With `job.uses_only_test_subjects`, they must also
    have been test subjects in the model's own run.
    """
    seen_fingerprints, test_fingerprints = (
        read_run_fingerprints(home, job.training_run_ids),
        read_run_fingerprints(home, job.training_run_ids[-1:], ["test"]),
    )

    def is_eligible(subject: PreparedSubject) -> bool:
        return not is_seen(subject, seen_fingerprints) and (
            not job.uses_only_test_subjects or is_seen(subject, test_fingerprints)
        )

    return [
        replace(participant, split="test") for participant in candidates if is_eligible(participant.prepared)
    ]


def _assign_participant_folds(
    candidates: Sequence[Participant], job: JobSettings, study: Study, key: str
) -> list[Participant]:
    """Return the participants `candidates`, each with a cross-validation fold for each repeat.

    Folds are seeded by the study's seed and `key`, and stratified by class unless the study sets
    `privacy.epsilon`. Test subjects move to the training split, or are dropped if `job.test` is False.
    """
    participants = [participant for participant in candidates if job.test or participant.split != "test"]
    subjects = [participant.prepared for participant in participants]

    def assign_folds(fold_count: int, seed: int) -> list[int]:
        if not study.has_epsilon:
            return assign_stratified_folds(subjects, fold_count, seed, key)
        positions = split_assignment.draw_independent_positions(subjects, key, seed)
        return [int(position * fold_count) for position in positions.values()]

    folds_by_repeat = [
        assign_folds(job.folds, compute_repeat_seed(study.seed, repeat))
        for repeat in range(job.repeats)
        if job.folds
    ]
    return [
        replace(
            participant,
            split="training" if participant.split == "test" else participant.split,
            folds=tuple(folds[index] for folds in folds_by_repeat),
        )
        for index, participant in enumerate(participants)
    ]
