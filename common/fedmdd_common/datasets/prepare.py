"""Preparation of a cohort's features: the one pipeline that training, checking and prediction share."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from fedmdd_common.arrays import Floats
from fedmdd_common.config.study import Study
from fedmdd_common.data_settings import SETTINGS_FILE, DataSettings
from fedmdd_common.datasets.combine import ExtractionJob, combine_recordings
from fedmdd_common.datasets.duplicates import drop_duplicate_subjects
from fedmdd_common.datasets.extract import extract_recording
from fedmdd_common.datasets.extraction_result import ExtractionResult, build_settings_key, look_up_result
from fedmdd_common.datasets.inventory import resolve_study_inputs
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.datasets.snapshot import CURRENT_SNAPSHOT
from fedmdd_common.datasets.table_values import add_table_signals, find_unreadable_covariates
from fedmdd_common.datasets.visits import select_visits
from fedmdd_common.formatting import format_name_list
from fedmdd_common.runtime.blas import limit_blas_threads
from fedmdd_common.runtime.cancellation import CURRENT_CANCELLATION_TOKEN
from fedmdd_common.runtime.progress import ProgressCallback, ignore_progress
from fedmdd_common.runtime.resources import get_core_count
from fedmdd_common.signals import SIGNALS
from fedmdd_common.signals.signal import CombinedRecordings, subsample_evenly
from fedmdd_common.storage import cache
from fedmdd_common.subjects import AttritionReason, Cohort, Problem, Subject
from fedmdd_common.tasks import get_task
from fedmdd_common.tasks.labels import describe_missing_labels

_PROGRESS_STEP, _COMBINATION_STEP = "Reading recordings", "Combining recordings"
_NO_RECORDING_MESSAGE = "has no recording of a signal that the study uses."
_NO_RECORDINGS_MESSAGE = (
    "no recording. List the files in a column eeg or audio, or train on the table's own columns with "
    "[table] in a study."
)

_MAX_THREADS = 8  # each holds a recording in memory


@dataclass(frozen=True)
class PreparedCohort:
    """A cohort's usable subjects with their features, and the problems and counts from preparing them."""

    subjects: list[PreparedSubject]  # sorted by id, which may correlate with label: shuffle before splitting
    problems: list[Problem]  # the cohort's own, then those of its recordings
    # The number of listed subjects who are not in `subjects`, by reason.
    attrition_counts: Counter[AttritionReason] = field(default_factory=Counter)
    recording_count: int = 0
    unusable_recording_count: int = 0
    # The cohort's, with what was inferred from all subjects. A subset is prepared alike only with these.
    settings: DataSettings = field(default_factory=DataSettings)

    def compute_flow_counts(self) -> dict[str, int]:
        """Return the counts for the subject flow: listed subjects, exclusions by reason, and recordings."""
        recording_counts = {
            "recordings": self.recording_count,
            "unusable recordings": self.unusable_recording_count,
        }
        counts_by_reason = {str(reason): count for reason, count in self.attrition_counts.items()}
        return (
            {"listed": len(self.subjects) + self.attrition_counts.total()}
            | counts_by_reason
            | recording_counts
        )


def prepare_cohort(
    cohort: Cohort,
    study: Study,
    *,
    require_labels: bool = True,
    download: bool = False,
    progress: ProgressCallback = ignore_progress,
    while_waiting: Callable[[], None] | None = None,
) -> PreparedCohort:
    """Return the subjects of `cohort` with the features of the signals of `study`, using the cache.

    With `require_labels`, subjects without a class and duplicates are dropped. `download` allows fetching
    pretrained weights that are not yet on this machine. `while_waiting` is called if this thread has to wait
    for worker threads to read recordings.
    """
    cohort = select_visits(cohort, study)
    study = resolve_study_inputs(study, cohort)
    problems = [*cohort.problems, *dict(find_unreadable_covariates(cohort, study)).values()]
    if label_error := require_labels and describe_missing_labels(cohort, study):
        problems.append(Problem(None, None, "error", label_error))
    label_by_id = get_task(study).assign_strata(
        cohort.subjects, problems if require_labels and not label_error else []
    )
    subjects = [subject for subject in cohort.subjects if not require_labels or subject.id in label_by_id]
    subjects.sort(key=lambda subject: subject.id)
    jobs = list(dict.fromkeys(job for subject in subjects for job in _list_jobs(subject, study)))
    _require_signal_files({signal for _, signal in jobs}, study, download=download)
    results = _run_jobs(jobs, cohort, study, progress, while_waiting)
    if require_labels:  # a prediction abstains on these, and says why
        results |= {
            job: replace(result, error=result.implausibility, attrition_reason="unsound")
            for job, result in results.items()
            if result.implausibility
        }
    prepared_subjects, attrition, fingerprints_by_id = [], Counter[AttritionReason](), {}
    attrition["unlabelled"] = len(cohort.subjects) - len(subjects)
    usable_by_id, has_recordings = {}, any(subject.recordings.keys() & study.signals for subject in subjects)
    for subject in subjects:
        problems += _report_excluded_recordings(subject, study)
        subject_results = {job: results[job] for job in _list_jobs(subject, study)}
        usable_by_id[subject.id] = _select_usable_results(subject, subject_results, problems)
    settings = combine_recordings(
        usable_by_id, study, cohort.settings, problems, partial(_run_combinations, progress), {}
    )
    for subject in subjects:
        usable_results = usable_by_id[subject.id]
        prepared = _build_prepared_subject(
            subject, label_by_id.get(subject.id), usable_results, study, problems
        )
        fingerprints_by_id[subject.id] = [result.channel_fingerprints for result in usable_results.values()]
        if prepared.windows:
            prepared_subjects.append(prepared)
        else:
            failures = (results[job] for job in _list_jobs(subject, study))
            attrition[
                next(
                    (result.attrition_reason if result.error else "unsound" for result in failures),
                    "unrecorded",
                )
            ] += 1
        if has_recordings and not (prepared.windows or subject.recordings.keys() & study.signals):
            problems.append(Problem(None, subject.id, "error", _NO_RECORDING_MESSAGE))
    if not has_recordings and (unrecorded_count := attrition["unrecorded"]):
        problems.append(
            Problem(None, None, "error", f"{unrecorded_count} subjects have {_NO_RECORDINGS_MESSAGE}")
        )
    problems += _report_ignored_markers(results.values())
    note_counts = Counter(note for result in results.values() for note in result.notes)
    problems += [
        Problem(None, None, "note", f"{note} ({count} of the recordings)")
        for note, count in note_counts.items()
    ]
    unique_subjects = (
        drop_duplicate_subjects(prepared_subjects, fingerprints_by_id, problems)
        if require_labels
        else prepared_subjects
    )
    attrition["copied"] = len(prepared_subjects) - len(unique_subjects)
    return PreparedCohort(
        unique_subjects,
        problems,
        attrition,
        len(jobs),
        sum(bool(result.error) for result in results.values()),
        settings,
    )


def prepare_single_subject(
    sources_by_signal: Mapping[str, Sequence[object]],
    study: Study,
    data_settings: DataSettings,
    table_values: Mapping[str, float],
) -> PreparedCohort:
    """Prepare one unlabelled subject from `sources_by_signal` and the `table_values` of their row.

    Each source is a path or a recording in memory. Missing pretrained weights are downloaded. The result has
    no subjects if no signal is usable.
    """
    _require_signal_files(sources_by_signal, study, download=True)
    paths_by_signal = {
        signal: tuple(source for source in sources if isinstance(source, Path))
        for signal, sources in sources_by_signal.items()
    }
    subject, problems = Subject("", None, paths_by_signal, values=table_values), list[Problem]()
    results = _run_jobs(
        _list_jobs(subject, study), Cohort(Path(), (subject,), settings=data_settings), study, ignore_progress
    )
    in_memory_sources = {}
    for signal, sources in sources_by_signal.items():
        recordings = [source for source in sources if not isinstance(source, Path)]
        for number, recording in enumerate(recordings, 1):
            suffix = f" {number}" if len(recordings) > 1 else ""
            placeholder_path = Path(f"The given {SIGNALS[signal].title}{suffix}")
            in_memory_sources[placeholder_path] = recording
            results[placeholder_path, signal] = extract_recording(
                recording, SIGNALS[signal], None, study, data_settings
            )
    problems += _report_excluded_recordings(subject, study)
    usable_results = _select_usable_results(subject, results, problems)
    combine_recordings(
        {"": usable_results},
        study,
        data_settings,
        problems,
        partial(_run_combinations, ignore_progress),
        in_memory_sources,
    )
    problems += [Problem(None, None, "note", note) for result in results.values() for note in result.notes]
    problems += _report_ignored_markers(results.values())
    prepared = _build_prepared_subject(subject, None, usable_results, study, problems)
    return PreparedCohort([prepared] if prepared.windows else [], list(dict.fromkeys(problems)))


def _require_signal_files(signals: Iterable[str], study: Study, *, download: bool) -> None:
    """Check that the files that `signals` need, such as pretrained weights, exist or can be downloaded."""
    for signal in signals:
        SIGNALS[signal].require_files(study.get_signal_settings(signal), download)


def _list_jobs(subject: Subject, study: Study) -> list[ExtractionJob]:
    """Return the path and signal of each recording of `subject` that `study` uses."""
    jobs = []
    for signal in study.signals:
        paths = subject.recordings.get(signal, ())
        excluded_paths = SIGNALS[signal].find_excluded_recordings(paths, study.get_signal_settings(signal))
        jobs += [(path, signal) for path in paths if path not in excluded_paths]
    return jobs


def _report_excluded_recordings(subject: Subject, study: Study) -> Iterator[Problem]:
    """Yield a problem for each recording of `subject` that the settings of `study` exclude.

    It is an error if no recording of that signal remains, and otherwise a note.
    """
    for signal in study.signals:
        paths = subject.recordings.get(signal, ())
        causes = SIGNALS[signal].find_excluded_recordings(paths, study.get_signal_settings(signal))
        for path, cause in causes.items():
            yield Problem(str(path), subject.id, "error" if len(causes) == len(paths) else "note", cause)


def _report_ignored_markers(results: Iterable[ExtractionResult]) -> Iterator[Problem]:
    """Yield one note that lists the markers which are not understood in any of `results`, commonest first."""
    if counts := Counter(marker for result in results for marker in result.ignored_markers):
        names = format_name_list([marker for marker, _ in counts.most_common()], 12)
        message = (
            f"These markers are not understood, and exclude nothing: {names}. Give their meaning under "
            f"[markers] in {SETTINGS_FILE}."
        )
        yield Problem(None, None, "note", message)


def _run_jobs(
    jobs: list[ExtractionJob],
    cohort: Cohort,
    study: Study,
    progress: ProgressCallback,
    while_waiting: Callable[[], None] | None = None,
) -> dict[ExtractionJob, ExtractionResult]:
    """Return the feature extraction result of each (path, signal) in `jobs`, by job and in order.

    Results come from the cache, or from extraction in a thread pool. `while_waiting` is called once after
    jobs are submitted to the pool, if any are.
    """
    settings_keys = {
        signal: build_settings_key(SIGNALS[signal], study, cohort.settings) for signal in study.signals
    }
    results: dict[ExtractionJob, ExtractionResult] = {}
    extracted_suffixes, cancellation, active_snapshot = (
        set[str](),
        CURRENT_CANCELLATION_TOKEN.get(),
        CURRENT_SNAPSHOT.get(),
    )

    def run_job(job: ExtractionJob) -> ExtractionResult:
        cancellation.raise_if_cancelled()
        return active_snapshot.get_or_compute((job[0], settings_keys[job[1]]), lambda: load_or_extract(*job))

    def load_or_extract(path: Path, signal: str) -> ExtractionResult:
        result_or_key = look_up_result(path, SIGNALS[signal], settings_keys[signal])
        if isinstance(result_or_key, ExtractionResult):
            return result_or_key
        result = extract_recording(path, SIGNALS[signal], result_or_key, study, cohort.settings)
        if not result.error:
            extracted_suffixes.add(path.suffix)
        return result

    # Libraries import lazily, and a second thread can catch a module half-imported. So files are processed
    # serially until one with the same suffix has been extracted, which is also efficient with a warm cache.
    deferred_jobs = []
    progress(_PROGRESS_STEP, 0, len(jobs))
    for job in jobs:
        if job[0].suffix in extracted_suffixes:
            deferred_jobs.append(job)
        else:
            results[job] = run_job(job)
            progress(_PROGRESS_STEP, len(results), len(jobs))
    if deferred_jobs:
        with _open_thread_pool() as pool:
            pool_results = pool.map(run_job, deferred_jobs)
            if while_waiting:
                while_waiting()
            for job, result in zip(deferred_jobs, pool_results, strict=True):
                results[job] = result
                progress(_PROGRESS_STEP, len(results), len(jobs))
    return {job: results[job] for job in jobs}


def _run_combinations(
    progress: ProgressCallback, tasks: Iterable[Callable[[], CombinedRecordings]]
) -> list[CombinedRecordings]:
    """Return the result of each of `tasks`. The first runs alone, to import libraries in one thread."""
    (first_task, *other_tasks), cancellation = tasks, CURRENT_CANCELLATION_TOKEN.get()

    def run_task(task: Callable[[], CombinedRecordings]) -> CombinedRecordings:
        cancellation.raise_if_cancelled()
        return task()

    results = [run_task(first_task)]
    with _open_thread_pool() as pool:
        for result in pool.map(run_task, other_tasks):
            results.append(result)
            progress(_COMBINATION_STEP, len(results), 1 + len(other_tasks))
    return results


@contextmanager
def _open_thread_pool() -> Iterator[ThreadPoolExecutor]:
    """Yield a thread pool, with BLAS limited to one thread. Exit, as on Ctrl-C, cancels the queued jobs.

    It uses threads because forking is unsafe with gRPC and TensorFlow.
    """
    pool = ThreadPoolExecutor(min(get_core_count(), _MAX_THREADS))
    with limit_blas_threads():
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)


def _select_usable_results(
    subject: Subject, results: dict[ExtractionJob, ExtractionResult], problems: list[Problem]
) -> dict[ExtractionJob, ExtractionResult]:
    """Return the extraction `results` of `subject`, except failed and duplicate recordings.

    Each omission, and each warning of any result, is appended to `problems`.
    """
    usable_results, first_path_by_fingerprint = {}, dict[str, Path]()
    for (path, signal), result in results.items():
        problems += [
            Problem(str(path), subject.id, "warning", message)
            for message in (*result.warnings, "" if result.error else result.implausibility)
            if message
        ]
        if result.error:
            problems.append(Problem(str(path), subject.id, "error", result.error))
        elif (original_path := first_path_by_fingerprint.setdefault(result.fingerprint, path)) != path:
            message = f"is identical to {original_path.name}, so it is used once."
            problems.append(Problem(str(path), subject.id, "warning", message))
        else:
            usable_results[path, signal] = result
    return usable_results


def _build_prepared_subject(
    subject: Subject,
    label: int | None,
    usable_results: dict[ExtractionJob, ExtractionResult],
    study: Study,
    problems: list[Problem],
) -> PreparedSubject:
    """Return `subject` with the features of their `usable_results` and of their table row."""
    signals = list(dict.fromkeys(signal for _, signal in usable_results))
    paths = {
        signal: tuple(path for path, job_signal in usable_results if job_signal == signal)
        for signal in signals
    }
    results = {signal: [usable_results[path, signal] for path in paths[signal]] for signal in signals}
    cache_keys = {
        signal: tuple(result.cache_key for result in results[signal] if result.cache_key)
        for signal in signals
    }

    model_inputs = {signal: _load_model_inputs(cache_keys[signal], study, signal) for signal in signals}
    prepared = PreparedSubject(
        subject=replace(subject, recordings=paths),
        label=label,
        windows={signal: arrays[0] for signal, arrays in model_inputs.items()},
        summaries={signal: arrays[1][:, None] for signal, arrays in model_inputs.items() if len(arrays) > 1},
        recorded_seconds={
            signal: sum(result.recorded_seconds for result in results[signal]) for signal in signals
        },
        usable_seconds={
            signal: sum(result.usable_seconds for result in results[signal]) for signal in signals
        },
        fingerprints=frozenset(result.fingerprint for result in usable_results.values()),
        cache_keys=cache_keys,
        setup={signal: _merge_setups(results[signal]) for signal in signals},
        setup_metrics={signal: results[signal][0].setup_metrics for signal in signals},
        score=get_task(study).get_score(subject),
        recording_day=subject.recording_date.toordinal()
        if subject.recording_date
        else min(filter(None, (result.start_day for result in usable_results.values())), default=None),
    )
    return add_table_signals(prepared, study, problems)


def _load_model_inputs(cache_keys: tuple[str, ...], study: Study, signal: str) -> list[Floats]:
    """Load one subject's features of `signal` from the cache, given their recordings' `cache_keys`.

    Return [windows], or [windows, summaries] if `study` uses summaries of the signal. Each array is
    concatenated over the recordings, and subsampled evenly to at most `max_windows` rows.
    """
    array_names = ["windows", "summary"][: len(study.get_input_names(signal))]
    max_windows = study.get_signal_settings(signal).max_windows

    def load_arrays() -> list[Floats]:
        arrays_by_input = zip(*(cache.require_arrays(key, *array_names) for key in cache_keys), strict=True)
        return [subsample_evenly(np.concatenate(arrays), max_windows) for arrays in arrays_by_input]

    return CURRENT_SNAPSHOT.get().get_or_compute(
        cache_keys, load_arrays
    )  # the cache keys cover the settings too


def _merge_setups(results: list[ExtractionResult]) -> dict[str, str]:
    """Return the recording setup of `results`, with the different values of a key joined by " and "."""
    return {
        name: " and ".join(sorted({result.setup[name] for result in results})) for name in results[0].setup
    }
