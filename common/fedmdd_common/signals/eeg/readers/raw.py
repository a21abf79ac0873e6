"""Conversion of an `mne.io.Raw` to an `EegSource`, shared by every format that MNE reads."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from typing import Any

import numpy as np

from fedmdd_common import limits
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals.eeg.annotations import Annotation
from fedmdd_common.signals.eeg.readers.source import EegSource, Traces

# MNE's log level and its lazy imports are process-wide state.
_MNE_LOCK = threading.Lock()


@contextmanager
def use_mne() -> Iterator[Any]:
    """Import and yield the `mne` module, holding a process-wide lock and silencing its log.

    The lock is not reentrant.
    """
    with _MNE_LOCK:
        import mne

        with mne.use_log_level("CRITICAL"), redirect_stdout(io.StringIO()):  # mffpy prints
            yield mne


def open_mne_raw(raw: object) -> EegSource:
    """Open an in-memory `mne.io.Raw`, whose samples annotated as bad are read as NaN.

    Raise FedmddError if `raw` has another type.
    """
    with use_mne() as mne:
        if not isinstance(raw, mne.io.BaseRaw):
            raise FedmddError(f"is of the type {type(raw).__name__}. Give a path or an mne.io.Raw.")
    source = wrap_mne_raw(raw)

    def read_traces(picks: list[int], max_seconds: float) -> Traces:
        traces = source.read(picks, max_seconds)
        with use_mne():
            masked_samples = raw.get_data(picks[:1], stop=traces.samples.shape[1], reject_by_annotation="NaN")
        # Exclude samples annotated as bad regardless of the study's settings, as MNE's users expect.
        traces.samples[:, np.isnan(masked_samples[0])] = np.nan
        return traces

    return replace(source, read=read_traces)


def wrap_mne_raw(raw: Any, *, microvolts_per_unit: float = 1e6) -> EegSource:
    """Wrap the `mne.io.Raw` object `raw`, scaling its samples by `microvolts_per_unit`.

    Raise FedmddError if its duration or sampling rate exceeds the limit.
    """
    rate = float(raw.info["sfreq"])
    duration_seconds = int(raw.n_times) / rate
    limits.check_upper_limit(duration_seconds / 3600, limits.MAX_EEG_HOURS, "hours")
    limits.check_upper_limit(rate, limits.MAX_EEG_SAMPLE_RATE, "samples a second")

    def read_traces(picks: list[int], max_seconds: float) -> Traces:
        with use_mne():
            samples = raw.get_data(picks, stop=min(raw.n_times, int(max_seconds * rate)))
        annotations = [
            Annotation(
                annotation["onset"] - raw.first_time, annotation["duration"], annotation["description"]
            )
            for annotation in raw.annotations
        ]
        return Traces(samples * microvolts_per_unit, rate, duration_seconds, annotations=annotations)

    has_average_reference = any(
        projector["active"] and "average eeg" in projector["desc"].lower() for projector in raw.info["projs"]
    )
    return EegSource(
        list(raw.ch_names),
        read_traces,
        frozenset(raw.info["bads"]),
        "average" if has_average_reference else "",
        raw.info["meas_date"] and raw.info["meas_date"].date(),
    )
