"""The format-independent interface to an EEG file."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date

from fedmdd_common.arrays import Floats
from fedmdd_common.signals.eeg.annotations import Annotation


@dataclass(frozen=True)
class Traces:
    """The samples and annotations read from the picked channels of an EEG file."""

    samples: Floats  # (n_picks, n_samples), in microvolts when `calibrated`
    rate: float  # sampling rate in Hz
    duration_seconds: float  # the length of the whole recording
    calibrated: bool = True
    gap_indices: list[int] = field(default_factory=list)  # indices of the samples that follow a gap
    annotations: list[Annotation] = field(default_factory=list)
    min_rate: float | None = None  # the lowest rate of the picked channels, in Hz, if they can differ


@dataclass(frozen=True)
class EegSource:
    """An EEG file whose header has been parsed, with a function that reads its samples."""

    channel_names: list[str]  # channel names
    # Takes ascending channel indices and the maximum duration in seconds.
    read: Callable[[list[int], float], Traces]
    bad_channels: frozenset[str] = frozenset()
    reference: str = ""  # free text, if the file states a reference outside its channel names
    start_date: date | None = None


def format_length_mismatch(actual_length: int, stated_length: int) -> str:
    """Return the warning for a file whose `actual_length` differs from its header's `stated_length`."""
    verb = "is truncated to" if actual_length < stated_length else "holds"
    fraction = actual_length / max(stated_length, 1)
    return f"{verb} {fraction:.0%} of the length that its header states. The available samples are used."
