"""Running a signal's `Combination`, which makes one set of features from all recordings of a subject."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fedmdd_common.config.study import Study
from fedmdd_common.data_settings import DataSettings
from fedmdd_common.datasets.extract import extract_recording
from fedmdd_common.datasets.extraction_result import ExtractionResult, build_settings_key, look_up_result
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals import SIGNALS
from fedmdd_common.signals.recording import Diagnostics
from fedmdd_common.signals.signal import CombinedRecordings, ExtractedRecording, Signal
from fedmdd_common.subjects import Problem

ExtractionJob = tuple[Path, str]  # a recording and its signal
SubjectResults = dict[ExtractionJob, ExtractionResult]
_Tasks = Iterable[Callable[[], CombinedRecordings]]


def combine_recordings(
    results_by_subject: Mapping[str, SubjectResults],
    study: Study,
    data_settings: DataSettings,
    problems: list[Problem],
    run_tasks: Callable[[_Tasks], Iterable[CombinedRecordings]],
    in_memory_sources: Mapping[Path, object],
) -> DataSettings:
    """Update each subject's usable results in place, and return `data_settings` with what was inferred.

    A recording that is not used is removed, and its cause is appended to `problems`. Of the rest, the first
    gets the cache key and the usable seconds of the combined features, and the others get none.
    `in_memory_sources` has each recording that is not a file, by its placeholder path.
    """
    for signal in map(SIGNALS.__getitem__, study.signals):
        settings = study.get_signal_settings(signal.name)
        if not (signal.combination and signal.combination.is_enabled(settings)):
            continue

        recordings_by_subject = {
            subject_id: [
                ExtractedRecording(
                    path,
                    result.cache_key,
                    partial(
                        signal.read, in_memory_sources.get(path, path), settings, data_settings, Diagnostics()
                    ),
                )
                for (path, name), result in results.items()
                if name == signal.name
            ]
            for subject_id, results in results_by_subject.items()
            if any(name == signal.name for _, name in results)
        }
        if not recordings_by_subject:
            continue
        tasks, data_settings = signal.combination.plan_subjects(
            list(recordings_by_subject.values()),
            settings,
            data_settings,
            partial(_extract_file, signal, study, data_settings),
        )
        for subject_id, combined in zip(recordings_by_subject, run_tasks(tasks), strict=True):
            results = results_by_subject[subject_id]
            for path, severity, message in combined.problems:
                problems.append(Problem(str(path), subject_id or None, severity, message))
                if path not in combined.used_paths:
                    results.pop((path, signal.name), None)
            for index, path in enumerate(combined.used_paths):
                key, seconds = ("", 0.0) if index else (combined.cache_key, combined.usable_seconds)
                results[path, signal.name] = replace(
                    results[path, signal.name], cache_key=key, usable_seconds=seconds
                )
    return data_settings


def _extract_file(
    signal: Signal[Any], study: Study, data_settings: DataSettings, path: Path
) -> ExtractedRecording:
    """Return the recording at `path`, which no subject need have. Raises FedmddError if it is unusable."""
    result = look_up_result(path, signal, build_settings_key(signal, study, data_settings))
    if isinstance(result, str):
        result = extract_recording(path, signal, result, study, data_settings)
    if result.error:
        raise FedmddError(result.error)
    read = partial(signal.read, path, study.get_signal_settings(signal.name), data_settings, Diagnostics())
    return ExtractedRecording(path, result.cache_key, read)
