"""Drafting of a subject table from the file names in a directory, for the user to complete."""

import re
from pathlib import Path

from fedmdd_common.config.study import DEPRESSION_CLASSES
from fedmdd_common.data_settings import read_data_settings
from fedmdd_common.datasets.cohort.builder import CohortBuilder
from fedmdd_common.datasets.cohort.files import detect_signal, find_recordings, get_recording_columns
from fedmdd_common.errors import FedmddError
from fedmdd_common.subjects import Cohort
from fedmdd_common.tasks.labels import normalise_label

_WORD = r"[^\W_]+"
# Names that distinguish the recordings of one subject, and are not subject ids.
_RECORDING_TYPES = (
    r"eeg|audio|speech|voice|wav|edf|raw|data|recordings?|rest(ing)?|still|ec|eo|task|interview|reading"
)
_SESSION_NAMES = r"(ses(sion)?|visit|run|take|part|day|week)[-_ ]?\d+"
_DATES = r"(19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d|[0-3]\d[-.][0-3]\d[-.](19|20)\d\d"


def draft_table(directory: Path) -> list[list[str]]:
    """Return a header and one row for each recording in `directory`, with ids and labels guessed from paths.

    Raises `FedmddError` if there is no recording.
    """
    paths = [path.relative_to(directory) for path in find_recordings(directory)]
    if not paths:
        raise FedmddError(f"{directory} holds no EEG or audio file in a supported format.")
    guesses = [(_guess_subject_id(path), _guess_label(path), path) for path in paths]
    labels_by_subject: dict[str, set[str]] = {}
    for subject_id, label, _ in guesses:
        labels_by_subject.setdefault(subject_id, set()).update([label] if label else [])
    rows, columns = [], get_recording_columns()
    for subject_id, label, path in guesses:
        cells = [path.as_posix() if detect_signal(path) == signal else "" for signal in columns]
        # Patients and controls are often numbered from 1, in separate directories.
        rows.append(
            [f"{label}_{subject_id}" if len(labels_by_subject[subject_id]) > 1 else subject_id, label, *cells]
        )
    return [["subject", "label", *columns.values()], *sorted(rows)]


def draft_cohort(directory: Path) -> Cohort:
    """Return the unlabelled subjects of `draft_table` for the absolute `directory`, without writing to it."""
    builder = CohortBuilder(read_data_settings(directory))
    for subject_id, _, *cells in draft_table(directory)[1:]:
        for signal, cell in zip(get_recording_columns(), cells, strict=True):
            builder.add_recordings(subject_id, signal, [directory / cell] if cell else [])
    return builder.build_cohort(directory)


def _guess_subject_id(path: Path) -> str:
    """Return a subject id guessed from the recording's `path`.

    It is the BIDS id in the file name, or else the innermost directory name that looks like a subject's, or
    else the file's stem without suffixes such as "_eeg" or "_visit1".
    """
    if bids_match := re.match(r"sub-[^_.]+", path.name):
        return bids_match[0]
    for name in reversed(path.parent.parts):
        if (
            re.search(r"\d", name)
            and not re.fullmatch(_SESSION_NAMES, name, re.I)
            and not _is_grouping_directory(name)
        ):
            return name
    if (
        re.fullmatch(rf"({_RECORDING_TYPES}|{_SESSION_NAMES})([-_ ]?\d+)?", path.stem, re.I)
        and path.parent.name
    ):
        directory_name = next(
            (name for name in reversed(path.parent.parts) if not _is_grouping_directory(name)), None
        )
        if directory_name and not re.fullmatch(_SESSION_NAMES, directory_name, re.I):
            return directory_name
    stem = re.sub(rf"(?<=\w)([-_ ]+({_RECORDING_TYPES}|{_SESSION_NAMES}))+$", "", path.stem, flags=re.I)
    # After a number, the first such word or a date ends the id.
    return re.sub(
        rf"(?<=\d)[-_ ]+({_RECORDING_TYPES}|{_SESSION_NAMES}|{_DATES}|baseline|follow.?up)([-_ .].*)?$",
        "",
        stem,
        flags=re.I,
    )


def _is_grouping_directory(name: str) -> bool:
    """Return whether the directory `name` is a class, year, site, batch, ward or recording type."""
    words = re.findall(_WORD, name)
    is_class = not name.isdigit() and normalise_label(name) in DEPRESSION_CLASSES
    return (
        is_class
        or bool(re.fullmatch(r"(19|20)\d\d|(site|batch|ward)[-_ ]?\d+", name, re.I))
        or any(re.fullmatch(_RECORDING_TYPES, word, re.I) for word in words)
    )


def _guess_label(path: Path) -> str:
    """Return the one depression class that the words of `path` name, or "" for none or both."""
    text = re.sub(r"(?i)(?<![a-z])no[nt]?[-_ ]?(mdd|depress(ed|ion))", "hc", path.with_suffix("").as_posix())
    words = {word.casefold() for word in re.findall(r"[^\W\d_]+", text)} - {"no", "yes", "true", "false"}
    classes = {normalise_label(word) for word in words} & set(DEPRESSION_CLASSES)
    return classes.pop() if len(classes) == 1 else ""
