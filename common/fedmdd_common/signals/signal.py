"""The interface between a signal type and the rest of fedmdd. Other details stay in the signal's package."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, NoReturn, TypeVar

import numpy as np

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.data_settings import DataSettings
from fedmdd_common.errors import FedmddError
from fedmdd_common.settings import Section
from fedmdd_common.signals.biomarkers import BiomarkerPanel
from fedmdd_common.signals.recording import Diagnostics, Recording
from fedmdd_common.subjects import Severity, Subject

SettingsT = TypeVar("SettingsT", bound=Section)


@dataclass(frozen=True)
class Features:
    """The features that a signal extracts from one recording."""

    windows: Floats  # float32 (n_windows, n_frames, n_features)
    usable_seconds: float
    arrays: Mapping[str, Array] = field(default_factory=dict)  # also cached, for the signal's `Adaptation`
    setup: Mapping[str, str] = field(default_factory=dict)  # equipment properties inferred from the samples
    # Numeric equipment properties, all positive.
    setup_metrics: Mapping[str, float] = field(default_factory=dict)
    # float32 (n_segments, n_features): features measured over more than one window.
    summary: Floats | None = None

    def to_arrays(self) -> dict[str, Array]:
        """Return the arrays that are cached, by name."""
        summary = {} if self.summary is None else {"summary": self.summary}
        return {
            "windows": self.windows,
            "usable_seconds": np.array(self.usable_seconds),
            **self.arrays,
            **summary,
        }


@dataclass(frozen=True)
class Inventory:
    """A list of inputs in a signal's settings which, if empty, is filled with those that the sites share.

    The inputs are either selected from fixed `candidates`, or are table columns given by `list_columns`.
    """

    settings_key: str  # the list's key in the signal's settings
    # The possible inputs. The number of sites that have each is found by aggregation.
    candidates: tuple[str, ...] = ()
    # Returns whether the recording at a path has each of `candidates`.
    detect_candidates: Callable[[Path, DataSettings], Sequence[bool]] = lambda path, data_settings: ()
    # Selects the study's inputs from the candidates that every site has.
    select_inputs: Callable[[Sequence[str]], tuple[str, ...]] = tuple
    # Returns the columns of a site's subject table that match the signal's settings.
    list_columns: Callable[[Iterable[Subject], Any], tuple[str, ...]] | None = None


@dataclass(frozen=True)
class CoarseInput:
    """A fixed projection of a subject's features to a few dozen values, for differentially private training.

    The values are `projection @ (window_mean - prior_mean)`, and each should have a standard deviation of
    about 1 across subjects. Neither array depends on any subject's data.
    """

    projection: Floats  # (n_values, n_features)
    prior_mean: Floats  # (n_features,)


@dataclass(frozen=True)
class Adaptation(Generic[SettingsT]):
    """Extraction steps that are deferred to a run, because they need the federation's mean or the split.

    Each function receives a subject as the cache keys of that subject's recordings.
    """

    is_enabled: Callable[[SettingsT], bool]
    # Returns the number of values whose mean and mean square over all training subjects form the reference.
    get_reference_size: Callable[[SettingsT], int]
    # Returns one subject's contribution to the reference, with shape (2 * reference_size,).
    compute_moments: Callable[[Sequence[str], SettingsT], Floats]
    # Takes the cache keys, the settings, the reference (or None) and whether to augment.
    # Returns the adapted windows, or None to leave the windows unchanged.
    adapt_windows: Callable[[Sequence[str], SettingsT, Floats | None, bool], Floats | None]


@dataclass(frozen=True)
class ExtractedRecording:
    """A usable recording whose `Features.arrays` are in the cache."""

    path: Path
    cache_key: str
    read: Callable[[], Recording]  # reads its samples again


@dataclass(frozen=True)
class CombinedRecordings:
    """The features of all of one subject's recordings of a signal."""

    cache_key: str  # of an entry with the arrays of a recording's; empty if nothing is usable
    usable_seconds: float
    used_paths: Sequence[Path]
    problems: Sequence[tuple[Path, Severity, str]]  # one for each other recording, with the cause


@dataclass(frozen=True)
class Combination(Generic[SettingsT]):
    """Extraction steps that need all recordings of a subject, and those of the other subjects."""

    is_enabled: Callable[[SettingsT], bool]
    # Takes each subject's recordings, the study's and the site's settings, and a function that extracts any
    # further file. Returns a function for each subject, which may run in any thread, and the site's settings
    # with what was inferred from the whole cohort, so that a subset of it gives the same results.
    plan_subjects: Callable[
        [
            Sequence[Sequence[ExtractedRecording]],
            SettingsT,
            DataSettings,
            Callable[[Path], ExtractedRecording],
        ],
        tuple[Sequence[Callable[[], CombinedRecordings]], DataSettings],
    ]


def _raise_not_recording_signal(*arguments: object) -> NoReturn:
    """Raise FedmddError. This is the default `read` and `extract`, for a signal without recordings."""
    raise FedmddError("is not a signal that comes from recordings.")


@dataclass(frozen=True)
class Signal(Generic[SettingsT]):
    """The definition of one signal type: its settings, file formats, reader and feature extractor.

    The server imports every `Signal`, so wrap a function that needs a heavy library in `Lazy`.
    """

    name: str  # its entry in a study's `signals`, and the name of its settings section
    title: str  # the display name, for messages
    settings_class: type[SettingsT]  # must have the key `max_windows` if the signal comes from recordings
    column: str  # its column in the subject table, and its keyword in `Model.predict`
    get_feature_names: Callable[[SettingsT], list[str]]  # each name has the form "family: detail"
    get_frame_count: Callable[[SettingsT], int]  # frames per window

    suffixes: tuple[str, ...] = ()
    # `read` takes a path or an in-memory recording. Both raise FedmddError for an unusable recording.
    read: Callable[[Any, SettingsT, DataSettings, Diagnostics], Recording] = _raise_not_recording_signal
    extract: Callable[[Recording, SettingsT, Diagnostics], Features] = _raise_not_recording_signal
    # For a signal without recordings: returns windows from the subject table, with NaN for a missing value,
    # or None if the subject has no value.
    extract_from_table: Callable[[Subject, SettingsT], Floats | None] | None = None

    # The standard values of each `Recording.setup` key that a survey compares. No other value leaves a site.
    standard_setup_values: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # The further keys of a recording's setup and setup metrics, which are only tested as confounds.
    other_setup_keys: tuple[str, ...] = ()
    # Returns the setup keys whose values do not affect the features.
    get_invariant_setup_keys: Callable[[SettingsT], tuple[str, ...]] = lambda settings: ()
    # For feature attribution: returns the (family, electrode or None) groups that a feature name belongs to.
    get_feature_groups: Callable[[str], list[tuple[str, str | None]]] = lambda name: [
        (name.partition(":")[0], None)
    ]
    # Returns a phrase for a report's Methods paragraph, which completes "The <title> gave ...".
    describe_features: Callable[[SettingsT], str] | None = None
    encoder: str | None = None  # overrides the study's `model.encoder`
    # Returns the names of the columns of `Features.summary`, which feeds only a linear head.
    get_summary_names: Callable[[SettingsT], list[str]] = lambda settings: []
    # Returns why a subject's summary cannot come from this signal, or None. The model abstains on a reason.
    get_implausibility_reason: Callable[[Floats, SettingsT], str | None] = lambda summary, settings: None
    # Splits a standardised summary (n_features,) into the parts that out-of-distribution detection measures.
    split_summary: Callable[[Floats, SettingsT], list[Floats]] = lambda summary, settings: [summary]
    # Reads a recording's first seconds, independently of the study. A site re-identifies a subject by them.
    read_prefix: Callable[[Path, DataSettings], Recording] | None = None
    inventory: Inventory | None = None
    # For a signal without an encoder.
    build_coarse_input: Callable[[SettingsT], CoarseInput | None] = lambda settings: None
    # Raises FedmddError unless the files that extraction needs, such as pretrained weights, are on this
    # machine. The second argument allows it to download them.
    require_files: Callable[[SettingsT, bool], object] = lambda settings, download: None
    enabled_by_default: bool = False  # whether a study that lists no signals uses it
    column_aliases: tuple[str, ...] = ()  # alternative headers of `column`, in lower case and without spaces
    # Returns whether a file with one of `suffixes` is a recording.
    is_recording: Callable[[Path], bool] = lambda path: True
    # Returns the other files of a recording.
    find_sidecar_files: Callable[[Path], list[Path]] = lambda path: []
    get_format_suffix: Callable[[Path], str] = lambda path: path.suffix.lower()
    # Returns whether a file whose suffix is not in `suffixes` is a recording, by its content.
    has_recording_content: Callable[[Path], bool] = lambda path: False
    # Returns the error message for a file that neither its suffix nor its content identifies as a recording.
    describe_unsupported_format: Callable[[Path], str] = lambda path: "is not in a supported format."
    # Returns the reason for each of a subject's recordings that the study excludes by its file name.
    find_excluded_recordings: Callable[[Sequence[Path], SettingsT], Mapping[Path, str]] = (
        lambda paths, settings: {}
    )
    spectrum_frequencies_hz: Floats | None = (
        None  # the frequencies at which the data check report plots a spectrum
    )
    adaptation: Adaptation[SettingsT] | None = None
    combination: Combination[SettingsT] | None = None
    biomarkers: BiomarkerPanel | None = None
    # Returns whether the windows feed a linear head beside their encoder, if the model has linear heads.
    has_linear_head: Callable[[SettingsT], bool] = lambda settings: True


def subsample_evenly(windows: Array, max_count: int) -> Array:
    """Return at most `max_count` entries of `windows` along axis 0, evenly spaced from first to last."""
    if len(windows) <= max_count:
        return windows
    return np.take(windows, np.linspace(0, len(windows) - 1, max_count).round().astype(np.intp), axis=0)
