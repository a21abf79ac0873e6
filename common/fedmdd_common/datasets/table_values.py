"""Signals that come from the subject table instead of from recordings."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace

from blake3 import blake3

from fedmdd_common.config.covariates import BINARY_RANGE
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.formatting import format_name_list
from fedmdd_common.signals import SIGNALS
from fedmdd_common.subjects import TARGET_COLUMN, Cohort, Problem, Subject

ID_FINGERPRINT_PREFIX = "id "  # starts a fingerprint that derives from the subject id alone
_MIN_IDENTIFYING_VALUE_COUNT = 10


def list_table_signals(study: Study) -> list[str]:
    """Return the signals of `study` that are extracted from the subject table."""
    return [signal for signal in study.signals if SIGNALS[signal].extract_from_table]


def list_table_columns(study: Study) -> list[str]:
    """Return the table columns that the signals of `study` take as inputs."""
    return [name for signal in list_table_signals(study) for name in study.get_inventory_items(signal)]


def find_unreadable_covariates(cohort: Cohort, study: Study) -> Iterator[tuple[str, Problem]]:
    """Yield each of the study's covariates that `cohort` lacks or has invalid values of, with its warning."""
    headers = {header.strip().casefold() for header in cohort.other_headers}
    for name, (low, high) in study.covariates:
        key = TARGET_COLUMN if name == study.target else name
        values = {subject.id: subject.values[key] for subject in cohort.subjects if key in subject.values}
        expected = "yes or no" if (low, high) == BINARY_RANGE else f"a number from {low:g} to {high:g}"
        if invalid_ids := [subject_id for subject_id, value in values.items() if not low <= value <= high]:
            cause = f"is not {expected} for {len(invalid_ids)} subjects ({format_name_list(invalid_ids)})"
        elif not values:
            cause = f"is mostly not {expected}" if name in headers else "is not a column of the subject table"
        else:
            continue
        yield name, Problem(None, None, "warning", f"The covariate {name} {cause}, and counts as missing.")


def add_table_signals(prepared: PreparedSubject, study: Study, problems: list[Problem]) -> PreparedSubject:
    """Return `prepared` with the features that come from their row of the subject table added.

    They are added to `windows`, for each table signal of `study` that the row has values for. A subject with
    such features and no recordings gets the fingerprints of their row. Non-numeric cells append a warning to
    `problems`.
    """
    subject, windows = prepared.subject, {}
    for signal in study.signals:
        if (extract_row := SIGNALS[signal].extract_from_table) and (
            row := extract_row(subject, study.get_signal_settings(signal))
        ) is not None:
            windows[signal] = row
    if text_columns := [
        name for name in list_table_columns(study) if math.isnan(subject.values.get(name, 0))
    ]:
        message = (
            f"has no single, plain number in {format_name_list(text_columns)}, so that counts as missing."
        )
        problems.append(Problem(None, subject.id, "warning", message))
    if not windows:
        return prepared
    fingerprints = prepared.fingerprints or compute_row_fingerprints(subject)
    return replace(prepared, windows=prepared.windows | windows, fingerprints=fingerprints)


def compute_row_fingerprints(subject: Subject) -> frozenset[str]:
    """Return a fingerprint of the id of `subject`, and one of their table row if it is distinctive.

    That takes `_MIN_IDENTIFYING_VALUE_COUNT` non-integer values: two subjects may share a few covariates, but
    not many measurements.
    """
    measurements = sorted(value for value in subject.values.values() if value % 1 > 0)
    value_fingerprints = (
        [blake3(json.dumps(measurements).encode()).hexdigest()]
        if len(measurements) >= _MIN_IDENTIFYING_VALUE_COUNT
        else []
    )
    return frozenset(
        [ID_FINGERPRINT_PREFIX + blake3(subject.id.encode(errors="replace")).hexdigest(), *value_fingerprints]
    )
