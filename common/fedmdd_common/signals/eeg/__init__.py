"""The resting-state EEG signal."""

import numpy as np

from fedmdd_common.runtime.lazy import Lazy
from fedmdd_common.signals.eeg import names
from fedmdd_common.signals.eeg.annotations import find_excluded_recordings
from fedmdd_common.signals.eeg.coarse import build_coarse_input
from fedmdd_common.signals.eeg.feature_groups import get_feature_groups
from fedmdd_common.signals.eeg.panel import PANEL
from fedmdd_common.signals.eeg.plausibility import get_implausibility_reason, split_summary
from fedmdd_common.signals.eeg.readers import files
from fedmdd_common.signals.eeg.settings import (
    CANDIDATE_CHANNELS,
    LOW_PASS_FILTERS,
    REFERENCE_SCHEMES,
    EegSettings,
    describe_eeg_features,
    select_common_channels,
)
from fedmdd_common.signals.signal import Inventory, Signal

EEG = Signal(
    name="eeg",
    title="EEG",
    settings_class=EegSettings,
    column="eeg",
    suffixes=files.SUFFIXES,
    read=Lazy("fedmdd_common.signals.eeg.readers.read:read_eeg"),
    extract=Lazy("fedmdd_common.signals.eeg.extraction:extract_eeg_features"),
    get_feature_names=names.get_feature_names,
    get_frame_count=names.get_frame_count,
    get_summary_names=names.get_summary_names,
    get_implausibility_reason=get_implausibility_reason,
    split_summary=split_summary,
    build_coarse_input=build_coarse_input,
    read_prefix=Lazy("fedmdd_common.signals.eeg.readers.read:read_eeg_prefix"),
    inventory=Inventory(
        settings_key="channels",
        candidates=CANDIDATE_CHANNELS,
        detect_candidates=Lazy("fedmdd_common.signals.eeg.readers.read:detect_candidate_channels"),
        select_inputs=select_common_channels,
    ),
    describe_features=describe_eeg_features,
    standard_setup_values={
        "sampling rate": tuple(f"{rate} Hz" for rate in (128, 200, 250, 256, 500, 512, 1000, 1024, 2048)),
        "reference": ("unnamed", "REF", "LE", "AVG", "A1", "A2", "A1/A2", "M1/M2", "CZ"),
        "reference scheme": REFERENCE_SCHEMES,
        "low-pass filter": LOW_PASS_FILTERS,
    },
    other_setup_keys=("channel set", "mains hum"),
    get_invariant_setup_keys=lambda settings: (
        ("sampling rate", "reference") if settings.uses_average_reference else ("sampling rate",)
    ),
    get_feature_groups=get_feature_groups,
    enabled_by_default=True,
    biomarkers=PANEL,
    column_aliases=("eegfile", "eegpath"),
    is_recording=files.is_recording,
    find_sidecar_files=files.find_sidecar_files,
    get_format_suffix=files.get_format_suffix,
    describe_unsupported_format=files.describe_unsupported_format,
    find_excluded_recordings=find_excluded_recordings,
    spectrum_frequencies_hz=np.arange(1, 70.5, 0.5),
)
