"""What a site's staff have decided about its data in the console. It is kept in the node's directory."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from fedmdd_client.governance.audit import AuditLog
from fedmdd_client.home import NodeHome
from fedmdd_common.config.study import merge_settings
from fedmdd_common.data_settings import DataSettings, read_data_settings, resolve_settings_paths
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.settings import Section, validate_settings
from fedmdd_common.storage.files import (
    check_format_version,
    translate_parse_errors,
    try_file_lock,
    write_atomically,
)
from fedmdd_common.subjects import Cohort, Problem

_FORMAT_VERSION, _FILE_NAME = 1, "decisions.json"
EXCLUSION_NOTE = "was excluded in the console"
_Recordings = Mapping[str, tuple[Path, ...]]


class Decisions(Section):
    """The content of decisions.json. A recording is named as by `get_recording_name`."""

    format: int = _FORMAT_VERSION
    tables: dict[str, dict[str, str]] = Field(default_factory=dict)  # that extend those of data-settings.toml
    excluded: dict[str, Annotated[str, Field(min_length=1, max_length=500)]] = Field(
        default_factory=dict
    )  # the reason, by recording
    # By recording: the keys of an `InterviewerSample` for each speaker who is not the patient.
    other_speakers: dict[str, list[dict[str, float]]] = Field(default_factory=dict)

    def apply_to_settings(self, directory: Path) -> DataSettings:
        """Return the data settings of the DATA `directory` with these decisions added."""
        values: dict[str, Any] = read_data_settings(directory).model_dump(exclude_unset=True)
        additions: dict[str, list[Any]] = {
            "interviewers": [
                {"file": name, **sample}
                for name, samples in self.other_speakers.items()
                for sample in samples
                if (directory / name).exists()
            ],
            "patient_only": [name for name, samples in self.other_speakers.items() if not samples],
        }
        values |= {key: [*values.get(key, ()), *items] for key, items in additions.items() if items}
        return resolve_settings_paths(
            validate_settings(DataSettings, merge_settings(values, self.tables), "The console's decision"),
            directory,
        )

    def exclude_recordings(self, cohort: Cohort) -> Cohort:
        """Return `cohort` without the excluded recordings, and with a note on each."""
        reasons, problems = (
            {cohort.directory / name: reason for name, reason in self.excluded.items()},
            list(cohort.problems),
        )

        def filter_recordings(recordings: _Recordings) -> dict[str, tuple[Path, ...]]:
            kept = {
                signal: tuple(path for path in paths if path not in reasons)
                for signal, paths in recordings.items()
            }
            return {signal: paths for signal, paths in kept.items() if paths}

        subjects = []
        for subject in cohort.subjects:
            problems += [
                Problem(str(path), subject.id, "note", f"{EXCLUSION_NOTE}: {reasons[path]}")
                for paths in subject.recordings.values()
                for path in paths
                if path in reasons
            ]
            visits = {
                name: replace(visit, recordings=filter_recordings(visit.recordings))
                for name, visit in subject.visits.items()
            }
            subjects.append(replace(subject, recordings=filter_recordings(subject.recordings), visits=visits))
        return replace(cohort, subjects=tuple(subjects), problems=tuple(problems))


def get_recording_name(path: Path, directory: Path) -> str:
    """Return the path of a recording relative to the DATA `directory`, or absolute if it is outside."""
    return (path.relative_to(directory) if path.is_relative_to(directory) else path).as_posix()


def read_decisions(home: NodeHome) -> Decisions:
    """Return the decisions of the node `home`, which are none if it has no file."""
    if not (path := home.directory / _FILE_NAME).exists():
        return Decisions()
    with translate_parse_errors(path):
        decisions = Decisions.model_validate_json(path.read_bytes())
    check_format_version(decisions.format, _FORMAT_VERSION, path)
    return decisions


def update_decisions(home: NodeHome, change: Callable[[Decisions], object], *, kind: str, by: str) -> None:
    """Let `change` modify the stored decisions' dictionaries, and audit that as a `kind` of decision.

    The audit log is permanent, so it gets neither the recording nor the reason.
    """
    with (home.directory / "decisions.lock").open("ab") as lock_file, try_file_lock(lock_file, blocking=True):
        change(decisions := read_decisions(home))
        content = (
            validate_settings(Decisions, dict(decisions), "The decision").model_dump_json(indent=1).encode()
        )
        AuditLog(home.directory).append(event="decision", kind=kind, reason=f"by {by}")
        write_atomically(home.directory / _FILE_NAME, content, private=True)


def forget_recordings(home: NodeHome, names: Collection[str], *, by: str) -> None:
    """Delete every decision about the recordings `names`, which belong to a subject who has withdrawn."""

    def delete_entries(decisions: Decisions) -> None:
        for name in names:
            decisions.excluded.pop(name, None)
            decisions.other_speakers.pop(name, None)

    stored = read_decisions(home)
    if not {*stored.excluded, *stored.other_speakers}.isdisjoint(names):
        update_decisions(home, delete_entries, kind="erasure", by=by)


def read_site_cohort(
    home: NodeHome, directory: Path | None = None, *, include_excluded: bool = False
) -> Cohort:
    """Return the cohort of `directory`, by default the node's, under the node's decisions.

    With `include_excluded`, it keeps the subjects and the recordings that are marked as excluded.
    """
    directory, decisions = directory or home.settings.data, read_decisions(home)
    cohort = read_cohort(
        directory, settings=decisions.apply_to_settings(directory), include_excluded=include_excluded
    )
    return cohort if include_excluded or not decisions.excluded else decisions.exclude_recordings(cohort)
