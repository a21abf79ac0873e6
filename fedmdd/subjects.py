"""Preparing a cohort or a single subject for the Python API, and logging the problems found."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from fedmdd.arguments import PathLike, parse_path_argument
from fedmdd.default_directories import DEFAULT_NODE_HOME, NODE_HOME_VARIABLE
from fedmdd_client.governance.decisions import read_site_cohort
from fedmdd_client.governance.ledger import Ledger
from fedmdd_client.governance.withdrawal import read_active_cohort
from fedmdd_client.home import NodeHome
from fedmdd_common.config.study import Study
from fedmdd_common.data_settings import SETTINGS_FILE, DataSettings, read_data_settings
from fedmdd_common.datasets.cohort.files import find_recordings
from fedmdd_common.datasets.cohort.read import find_subject_tables, read_cohort
from fedmdd_common.datasets.prepare import PreparedCohort, prepare_cohort, prepare_single_subject
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.errors import FedmddError, OptionError
from fedmdd_common.formatting import format_name_list
from fedmdd_common.runtime.progress import ProgressCallback
from fedmdd_common.runtime.tensorflow_loader import load_tensorflow
from fedmdd_common.signals import SIGNALS
from fedmdd_common.subjects import Cohort, merge_similar_problems
from fedmdd_common.tasks.labels import format_first_error

log = logging.getLogger(__name__)
_MAX_LOGGED_PROBLEMS = 10


def read_local_cohort(directory: Path, home: PathLike | None) -> Cohort:
    """Return the cohort of `directory`, as the node `home` sees it if that node serves this directory."""
    node_home = NodeHome(Path(home or os.environ.get(NODE_HOME_VARIABLE) or DEFAULT_NODE_HOME))
    if not os.access(node_home.settings_file, os.F_OK) and home and Path(home) != DEFAULT_NODE_HOME:
        return read_site_cohort(node_home, directory)  # the console's decisions from before joining
    if not (os.access(node_home.settings_file, os.R_OK) and node_home.settings.data == directory.resolve()):
        return read_cohort(directory)
    with closing(Ledger(node_home.directory)) as ledger:
        return read_active_cohort(node_home, ledger)


def prepare_usable_subjects(
    cohort: Cohort,
    study: Study,
    progress: ProgressCallback,
    *,
    require_labels: bool = True,
    preload_tensorflow: bool = False,
) -> list[PreparedSubject]:
    """Return the usable subjects of `cohort`. See `prepare_usable_cohort` for logging and exceptions."""
    return prepare_usable_cohort(
        cohort, study, progress, require_labels=require_labels, preload_tensorflow=preload_tensorflow
    ).subjects


def prepare_usable_cohort(
    cohort: Cohort,
    study: Study,
    progress: ProgressCallback,
    *,
    require_labels: bool = True,
    preload_tensorflow: bool = False,
) -> PreparedCohort:
    """Extract and return the features of `cohort`, and log its first ten problems.

    With `require_labels`, unlabelled subjects are excluded. With `preload_tensorflow`, TensorFlow is imported
    while the recordings are read. Raise `FedmddError` if no subject is usable.
    """
    preload = load_tensorflow if preload_tensorflow else None
    prepared = prepare_cohort(
        cohort, study, require_labels=require_labels, download=True, progress=progress, while_waiting=preload
    )
    if not prepared.subjects:
        raise FedmddError(
            f"Nothing usable was found in {cohort.directory}.{format_first_error(prepared.problems)}"
        )
    problems = sorted(
        merge_similar_problems(prepared.problems), key=lambda problem: problem.severity != "error"
    )
    for problem in problems[:_MAX_LOGGED_PROBLEMS]:
        prefix = "Left out" if problem.severity == "error" else problem.severity.title()
        log.log(logging.INFO if problem.severity == "note" else logging.WARNING, "%s: %s", prefix, problem)
    if len(problems) > _MAX_LOGGED_PROBLEMS:
        log.warning("`fedmdd data check` lists %d more.", len(problems) - _MAX_LOGGED_PROBLEMS)
    return prepared


def prepare_subject_for_prediction(
    inputs_by_signal: Mapping[str, object], study: Study
) -> tuple[PreparedSubject, list[str]]:
    """Extract one subject's features, and return the subject and the warnings about their recordings.

    Each value of `inputs_by_signal` is a file, a directory, an in-memory recording or a list of these; for a
    table signal it is a dictionary by column. The nearest data settings file above the first path applies,
    as in training. Raise `FedmddError` if `study` lacks a signal or no input is usable.
    """
    recordings: dict[str, list[object]] = {}
    paths, table_values = [], dict[str, float]()
    for signal, signal_input in inputs_by_signal.items():
        if signal not in study.signals:
            raise FedmddError(
                f"The model was trained on {' and '.join(study.signals)} alone, so it cannot use {signal}."
            )
        if SIGNALS[signal].extract_from_table:
            table_values |= _parse_table_values(signal_input, study.get_inventory_items(signal))
            continue
        recordings[signal] = []
        for source in signal_input if isinstance(signal_input, list) else [signal_input]:
            is_path = isinstance(source, str | os.PathLike)
            paths += [parse_path_argument(source)] if is_path else []
            recordings[signal] += _list_recording_files(paths[-1], signal) if is_path else [source]
    parent_directories = paths[0].resolve().parents if paths else ()
    data_settings = next(
        (read_data_settings(parent) for parent in parent_directories if (parent / SETTINGS_FILE).exists()),
        DataSettings(),
    )
    prepared = prepare_single_subject(recordings, study, data_settings, table_values)
    if not prepared.subjects:
        raise FedmddError(f"Nothing usable was given.{format_first_error(prepared.problems)}")
    for note in (problem for problem in prepared.problems if problem.severity == "note"):
        log.info("Note: %s", note)
    return prepared.subjects[0], [str(problem) for problem in prepared.problems if problem.severity != "note"]


def _parse_table_values(table: object, columns: Sequence[str]) -> dict[str, float]:
    """Return the finite numbers of the `table` argument by case-folded column. None and NaN count as missing.

    A name that is not in `columns` raises `OptionError`, because it may be misspelt.
    """
    try:
        row = TypeAdapter(dict[str, float | None]).validate_python(table)
    except ValidationError:
        raise OptionError(
            "table", "give a dictionary of numbers by column. Sex is 1 for F, 0 for M."
        ) from None
    if unknown_columns := [name for name in row if name.casefold() not in columns]:
        raise OptionError(
            "table",
            f"the model has no column {format_name_list(unknown_columns)}. "
            f"It has {format_name_list(columns)}.",
        )
    return {
        name.casefold(): value for name, value in row.items() if value is not None and math.isfinite(value)
    }


def _list_recording_files(path: Path, signal: str) -> list[Path]:
    """Return the recordings of `signal` in the directory `path`, or `path` itself if it is a file."""
    if not os.path.lexists(path):
        raise FedmddError(f"{path} does not exist.")
    if path.is_dir() and find_subject_tables(path):
        raise FedmddError(f"{path} has a subject table. Predict it as DATA, not as one subject.")
    log_warning = partial(log.warning, "%s: %s")
    if not (files := find_recordings(path, signal, on_unsupported=log_warning) if path.is_dir() else [path]):
        raise FedmddError(f"{path} holds no {signal} recording.")
    return files
