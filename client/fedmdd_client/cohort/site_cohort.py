"""A site's subjects in one run. All state here is a cache of the recordings and the run's directory."""

import copy
import itertools
import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from blake3 import blake3

from fedmdd_client.cohort import folds
from fedmdd_client.cohort.availability import require_available_recordings
from fedmdd_client.cohort.changes import CohortWatcher
from fedmdd_client.governance import admission, limits, split_assignment, withdrawal
from fedmdd_client.governance.ledger import Ledger
from fedmdd_client.governance.policy import Policy
from fedmdd_client.governance.shared_recordings import find_identifying_prefix_hashes
from fedmdd_client.governance.split_assignment import Participant
from fedmdd_client.home import NodeHome
from fedmdd_common.arrays import Array, Floats
from fedmdd_common.config.cross_validation import FoldFit
from fedmdd_common.config.fitted import SPLITS, FittedStudy, Split, compute_window_moments
from fedmdd_common.config.job import JobSettings
from fedmdd_common.config.plan import AnalysisPlan
from fedmdd_common.config.study import Study, get_signal_name
from fedmdd_common.datasets.description.local import compute_cohort_digest
from fedmdd_common.datasets.extraction_result import MISSING_FILE_MESSAGE
from fedmdd_common.datasets.inventory import find_common_candidates
from fedmdd_common.datasets.prepare import PreparedCohort, prepare_cohort
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.datasets.snapshot import CURRENT_SNAPSHOT
from fedmdd_common.datasets.table_values import find_unreadable_covariates
from fedmdd_common.datasets.visits import select_visits
from fedmdd_common.errors import RecordingsUnavailableError, RequestRejectedError
from fedmdd_common.inference.prediction import build_subject_inputs
from fedmdd_common.models.batches import SubjectInputs
from fedmdd_common.protocol.roster import RunConfig
from fedmdd_common.runtime.tensorflow_loader import load_tensorflow
from fedmdd_common.selection.fitness import Fitness
from fedmdd_common.signals.signal import Inventory
from fedmdd_common.signals.table.columns import match_columns
from fedmdd_common.statistics.site_stratified import has_class_contrast
from fedmdd_common.tasks import get_task
from fedmdd_common.tasks.labels import is_signal_listed, list_available_signals

log = logging.getLogger(__name__)
_CHANGE_CHECK_TIME_FRACTION = 0.02  # of a site's time, spent on checking whether its data has changed
_SCHEDULING_KEYS = {"quorum", "deadline_seconds", "preparation_seconds", "gather_seconds"}
_MAX_FOLD_CACHE_BYTES = 1 << 30  # for the model inputs of all folds. Further folds are rebuilt in each round.


class SiteCohort:
    """A site's subjects in one run, with their splits and model inputs. Stage handlers read from it.

    Recordings are read only when the subjects are first needed, because a run asks for the electrodes first.
    """

    def __init__(
        self, home: NodeHome, ledger: Ledger, run_id: str, study: Study, policy: Policy, job: JobSettings
    ) -> None:
        self._home, self._ledger, self.policy, self.job = home, ledger, policy, job
        self._watcher = CohortWatcher(
            lambda: require_available_recordings(withdrawal.read_active_cohort(home, ledger), ledger)
        )
        self._listed_cohort = self._watcher.cohort  # with every visit
        self._selected_cohort = select_visits(self._listed_cohort, study)
        self._next_check_time, self._phase = time.monotonic() + 1, ""
        self._study = study.copy_with_changes(
            signals=[signal for signal in study.requested_signals if policy.is_signal_allowed(signal)]
        )
        self._run_directory = home.get_run_directory(run_id)
        self.site = home.settings.name
        self.listed_count = len(self._selected_cohort.subjects)
        self.is_synthetic = self._selected_cohort.synthetic
        self.fitness_cache: dict[str, Fitness] = {}  # by model input
        self._participant_cache: dict[tuple[str, ...], list[Participant]] = {}
        self.rng = np.random.default_rng()  # seeded by the secret of the current request
        self._fitted: FittedStudy | None = None
        self._input_cache: dict[Split, list[SubjectInputs]] = {}
        self._moment_cache: dict[str, list[Floats]] = {}  # by model input
        self._fold_cache: dict[FoldFit, SiteCohort] = {}

    @cached_property
    def _prepared(self) -> PreparedCohort:
        prepared = prepare_cohort(
            self._selected_cohort,
            self._study,
            while_waiting=load_tensorflow if self.job.traits.uses_model else None,
        )
        if prepared.unusable_recording_count:  # an outage may have begun, and ended, during the preparation
            require_available_recordings(self._listed_cohort, self._ledger)
            if any(
                problem.message == MISSING_FILE_MESSAGE and Path(problem.path or "").exists()
                for problem in prepared.problems
            ):
                raise RecordingsUnavailableError(
                    "Some recordings could not be reached for a time, and are read again."
                )
        if error_count := sum(problem.severity == "error" for problem in prepared.problems):
            log.warning("Excluded %d recordings or subjects. `fedmdd data check` says why.", error_count)
        if names := dict(find_unreadable_covariates(self._selected_cohort, self._study)):
            log.warning(
                "The plan's covariates %s are missing or invalid for some subjects.", ", ".join(names)
            )
        return prepared

    @cached_property
    def participants(self) -> list[Participant]:
        """The subjects admitted to the run. Raises `SiteStateChangedError` if one is missing or changed."""
        return split_assignment.load_participants(self._run_directory, self._prepared.subjects, self._study)

    @cached_property
    def split_key(self) -> str:
        """The site name that, with the study's seed, seeds the random splits and training batches."""
        return split_assignment.get_split_key(
            [participant.prepared for participant in self.participants], self.site
        )

    def drop_stale_cache_entries(self) -> None:
        """Delete the cached features of recordings that are no longer in the site's data."""
        withdrawal.drop_stale_cache_entries(self._listed_cohort, self._ledger)

    def admit_subjects(self, run_config: RunConfig) -> dict[str, Any]:
        """Assign subjects to splits for the whole run, and return the signals that the site can use.

        The result has the signals that the site has subjects for under "holds", and those whose subjects
        count in the loss under "trains". "fills_folds" says whether every fold has one of its subjects.
        Raises `RequestRejectedError` if the study needs too much memory or the site has too few subjects.
        """
        study, min_count = self._study, self.policy.min_site_subjects
        listed_signals = [
            signal
            for signal in list_available_signals(study, self._selected_cohort)
            if signal in study.signals
        ]
        limits.check_memory(study, listed_signals, self.listed_count, self.policy)
        admission.admit_participants(
            self._home,
            self._ledger,
            self.policy,
            run_config,
            self._listed_cohort,
            self._prepared,
            study,
        )
        if study.has_epsilon:
            # Count listed subjects: being usable depends on the label and features, and this has no noise.
            listed_counts = Counter(
                signal
                for subject in self._selected_cohort.subjects
                for signal in study.signals
                if is_signal_listed(subject, signal, study)
            )
            held_signals = [signal for signal in study.signals if listed_counts[signal] >= min_count]
            return {"holds": held_signals, "trains": [] if self.job.model_run else held_signals}
        if self.job.model_run and study.has_noise and self.participants:
            # The sums are those of a training run's test stage, for which a small site has one or two
            # subjects.
            require_min_subjects(len(self._prepared.subjects), min_count, "that the study can use")
        elif not self.job.is_dry_run:
            qualifier = "that are new to the model" if self.job.model_run else "that the study can use"
            qualifier = "that both runs predicted" if self.job.compared_runs else qualifier
            require_min_subjects(len(self.participants), min_count, qualifier)
        held_signals = [
            signal
            for signal in study.signals
            if self.get_subjects("test" if self.job.model_run else "training", [signal])
        ]
        # A site that cannot train in some fold would not hide the other sites in that fold's aggregates.
        fits = [fit for fit in run_config.list_evaluated_fits() if fit.kind == "own" and not fit.site]
        fold_cohorts = list(map(self.get_fold_cohort, fits))
        return {
            "holds": held_signals,
            "fills_folds": all(
                any(folds.is_held_out(fit, participant, self.site) for participant in self.participants)
                for fit in fits
            ),
            "trains": [
                signal
                for signal in held_signals
                if all(cohort.can_train_signal(signal) for cohort in fold_cohorts or [self])
            ],
        }

    def list_allowed_columns(self, plan: AnalysisPlan) -> dict[str, tuple[str, ...]]:
        """Return, by signal, the subject table's columns that the study, the policy and `plan` allow.

        It covers only the signals for which the study has no list of columns yet.
        """
        study, subjects = self._study, self._selected_cohort.subjects
        return {
            signal: match_columns(
                plan.select_columns(inventory.list_columns(subjects, study.get_signal_settings(signal))),
                self.policy.table_columns,
            )
            for signal, inventory in study.get_unresolved_inventories().items()
            if inventory.list_columns and signal in study.signals
        }

    def list_prefix_hashes(self) -> set[str]:
        """Return the prefix hashes of the labelled subjects' recordings, to find cross-site duplicates."""
        labelled_ids = get_task(self._study).assign_strata(self._selected_cohort.subjects, [])
        return find_identifying_prefix_hashes(self._listed_cohort, labelled_ids, self.policy.signals)

    def get_flow_counts(self, signals: Sequence[str]) -> dict[str, int]:
        """Return the counts of listed subjects and recordings, and of exclusions by reason.

        The key "other signals" counts the participants who have none of `signals`.
        """
        return split_assignment.read_flow_counts(self._run_directory) | {
            "other signals": len(self.participants) - len(self.get_all_participants(signals))
        }

    def compute_participant_digest(self, signals: Sequence[str]) -> bytes:
        """Return a digest of the participants who have any of `signals`, keyed by the site's private key."""
        key = blake3(b"cohort" + self._home.key_file.read_bytes()).digest()
        return compute_cohort_digest(
            [participant.prepared for participant in self.get_all_participants(signals)], key
        )

    def iterate_single_subject_cohorts(self) -> Iterator["SiteCohort"]:
        """Yield a cohort for each participant, which holds that participant alone."""
        return (self._copy_with_participants([participant]) for participant in self.participants)

    def derive_simulation_secret(self, position: tuple[int, ...]) -> bytes:
        """Return the 32 bytes that seed a simulation's noise for the protocol step at `position`.

        They follow from the site's data and from the settings that affect the result, so the same command
        gives the same model, and nobody without the data can remove the noise.
        """
        return blake3(repr(position).encode(), key=self._simulation_key).digest()

    @cached_property
    def _simulation_key(self) -> bytes:
        settings = self._study.model_dump(
            exclude={"name": True, "privacy": True, "federation": _SCHEDULING_KEYS}
        ) | self._study.privacy.model_dump(include={"clip_norm", "score_bins"})
        states = [
            split_assignment.compute_state_digest(participant.prepared, self._study)
            for participant in self.participants
        ]
        return blake3(repr([settings, self.job.model_digest, states]).encode()).digest()

    def get_permuted_cohort(self, permutation: int) -> "SiteCohort":
        """Return the cohort under the site's secret `permutation` of its recordings, or itself for 0."""
        if not permutation:
            return self
        context = f"permutation {self._run_directory.name} {permutation}".encode()
        seed = blake3(context + self._home.key_file.read_bytes()).digest()
        return self._copy_with_participants(
            folds.permute_recordings(self.participants, np.random.default_rng(list(seed)))
        )

    def save_predictions(self, subjects: Sequence[PreparedSubject], outputs: Floats) -> None:
        """Store the `outputs` (n_repeats, n_subjects, n_outputs) of `subjects` in the run record."""
        states = {
            participant.prepared.subject.id: split_assignment.compute_state_digest(
                participant.prepared, self._study
            )
            for participant in self.participants
        }
        outputs_by_state = {
            states[prepared.subject.id]: outputs[:, index] for index, prepared in enumerate(subjects)
        }
        with self._ledger.begin_transaction():  # `node forget` may change the record meanwhile
            split_assignment.write_predictions(self._run_directory, outputs_by_state)

    def load_predictions(self, run_id: str, subjects: Sequence[PreparedSubject]) -> Floats:
        """Return the outputs (n_repeats, n_subjects, n_outputs) that run `run_id` stored for `subjects`."""
        outputs_by_id = split_assignment.read_predictions(self._home.get_run_directory(run_id))
        return np.stack([outputs_by_id[prepared.subject.id] for prepared in subjects], axis=1)

    def get_fold_cohort(self, fit: FoldFit) -> "SiteCohort":
        """Return a copy of the cohort with the participants of `fit`. See `select_fold_participants`."""
        if fit in self._fold_cache:
            return self._fold_cache[fit]
        for cached_fit in [key for key in self._fold_cache if key.permutation != fit.permutation]:
            del self._fold_cache[cached_fit]  # the permutations are trained one after another
        remaining = folds.select_fold_participants(
            self.get_permuted_cohort(fit.permutation).participants,
            fit,
            self.site,
            validates_on_held_out=self.job.trains_after_folds,
        )

        cohort = self._copy_with_participants(remaining)
        byte_count = sum(
            windows.nbytes for participant in remaining for windows in participant.prepared.windows.values()
        )
        if byte_count * len(self._fold_cache) < _MAX_FOLD_CACHE_BYTES:
            self._fold_cache[fit] = cohort
        return cohort

    def _copy_with_participants(self, participants: list[Participant]) -> "SiteCohort":
        cohort = copy.copy(self)
        cohort.participants, cohort.split_key = participants, self.split_key
        cohort._participant_cache, cohort._fitted, cohort.fitness_cache = {}, None, {}

        return cohort

    def is_stale(self, phase: str) -> bool:
        """Return whether the site's data has changed since this cohort was read.

        The check runs when the run's `phase`, such as "training", differs from that of the last check.
        Otherwise it is rate-limited, and a skipped check returns False. It is always skipped while a data
        snapshot is active.
        """
        if (
            (start_time := time.monotonic()) < self._next_check_time and phase == self._phase
        ) or CURRENT_SNAPSHOT.get().is_active:
            return False
        has_changed = self._watcher.has_changed()
        self._next_check_time, self._phase = (
            start_time + (time.monotonic() - start_time) / _CHANGE_CHECK_TIME_FRACTION,
            phase,
        )
        return has_changed

    def get_common_input_mask(self, signal: str, inventory: Inventory) -> Array:
        """Return which of the possible inputs, such as electrodes, nearly all subjects have.

        The boolean mask (n_candidates,) is over `inventory.candidates`. It is all False if the policy does
        not allow `signal`.
        """
        is_allowed = signal in self._study.signals
        return (
            find_common_candidates(self._selected_cohort, signal, inventory)
            if is_allowed
            else np.zeros(len(inventory.candidates), bool)
        )

    def can_train_signal(self, signal: str) -> bool:
        """Return whether any training subject who has `signal` counts in the loss.

        If classes are balanced within sites, a subject counts only if their site has more than one class.
        """
        subjects = self.get_subjects("training", self._study.signals)
        if self._study.should_train_within_sites:
            labels = np.array([subject.label for subject in subjects])
            subjects = list(
                itertools.compress(subjects, has_class_contrast(labels, get_table_sites(subjects)))
            )
        return any(signal in subject.windows for subject in subjects)

    def get_split_sites(self, split: Split, fitted: FittedStudy) -> Array:
        """Return the site name (n_subjects,) in the subject table of each subject in `split`.

        The order is that of `get_labelled_inputs`. One node may hold subjects from several sites.
        """
        return get_table_sites(self.get_subjects(split, fitted.signals))

    def get_subjects(self, split: Split, signals: Sequence[str]) -> list[PreparedSubject]:
        """Return the subjects in `split` who have any of `signals`, restricted to those signals."""
        return [participant.prepared for participant in self.get_participants(split, signals)]

    def get_all_participants(self, signals: Sequence[str]) -> list[Participant]:
        """Return the participants of all splits who have any of `signals`, restricted to those signals."""
        return [participant for split in SPLITS for participant in self.get_participants(split, signals)]

    def get_ground_truth(self, subjects: Sequence[PreparedSubject]) -> Array:
        """Return the true values against which the model's outputs for `subjects` are evaluated.

        They are class indices (n_subjects,) for classification. For regression they are (n_subjects, 3): the
        class index, the questionnaire score and the mean score at the subject's site.
        """
        all_subjects = [participant.prepared for participant in self.participants]
        return get_task(self._study).get_ground_truth(subjects, self.coarsen_scores(all_subjects))

    def coarsen_scores(self, subjects: Sequence[PreparedSubject]) -> Sequence[PreparedSubject]:
        """Return `subjects`, for computing their site's mean target.

        With noise, a continuous target is replaced by a typical one of the subject's class. The mean then
        depends only on the class counts, and so no subject's score affects another's contribution.
        """
        task = get_task(self._study)
        if not self._study.has_noise or task.get_stratum_score(0) is None:
            return subjects
        return [replace(subject, score=task.get_stratum_score(subject.label or 0)) for subject in subjects]

    def get_participants(self, split: Split, signals: Sequence[str]) -> list[Participant]:
        """Return the participants in `split` who have any of `signals`, restricted to those signals."""
        if (cache_key := (split, *signals)) not in self._participant_cache:
            self._participant_cache[cache_key] = [
                replace(participant, prepared=participant.prepared.keep_signals(signals))
                for participant in self.participants
                if participant.split == split and not participant.prepared.windows.keys().isdisjoint(signals)
            ]
        return self._participant_cache[cache_key]

    def get_labelled_inputs(self, split: Split, fitted: FittedStudy) -> tuple[list[SubjectInputs], Array]:
        """Return the model inputs and the ground truth of the subjects in `split`.

        Training inputs are augmented. Inputs are cached until the signals or arrays of `fitted` change.
        """
        self._clear_stale_caches(fitted)
        subjects = self.get_subjects(split, fitted.signals)
        if split not in self._input_cache:
            self._input_cache[split] = [
                build_subject_inputs(subject, fitted, augment=split == "training") for subject in subjects
            ]
        return self._input_cache[split], self.get_ground_truth(subjects)

    def get_window_moments(self, input_name: str, fitted: FittedStudy) -> list[Floats]:
        """Return the cached `compute_window_moments` of each training subject who has the model input
        `input_name`.
        """
        self._clear_stale_caches(fitted)
        if input_name not in self._moment_cache:
            self._moment_cache[input_name] = [
                compute_window_moments(subject.get_adapted_windows(input_name, fitted))
                for subject in self.get_subjects("training", [get_signal_name(input_name)])
            ]
        return self._moment_cache[input_name]

    def _clear_stale_caches(self, fitted: FittedStudy) -> None:
        """Empty the caches of inputs and moments, unless they were filled with the preprocessing of
        `fitted`.
        """
        if self._fitted is None or not _has_same_preprocessing(fitted, self._fitted):
            self._fitted, self._input_cache, self._moment_cache = fitted, {}, {}


def require_min_subjects(
    subject_count: int, min_count: int, qualifier: str = "that the study can use"
) -> None:
    """Raise `RequestRejectedError` if `subject_count` is below `min_count`.

    The message says which subjects count by `qualifier`. It omits `subject_count`, which stays at the site.
    """
    if subject_count < min_count:
        raise RequestRejectedError(
            f"it has fewer than {min_count} subjects {qualifier} (its policy's min_site_subjects). "
            "`fedmdd data check` at the site says why."
        )


def get_table_sites(subjects: Sequence[PreparedSubject]) -> Array:
    """Return each subject's site in the subject table (n_subjects,), or "" for one who has none."""
    return np.array([prepared.subject.site or "" for prepared in subjects], str)


def _has_same_preprocessing(fitted: FittedStudy, other: FittedStudy) -> bool:
    return (
        fitted.signals == other.signals
        and fitted.arrays.keys() == other.arrays.keys()
        and all(np.array_equal(array, other.arrays[name]) for name, array in fitted.arrays.items())
    )
