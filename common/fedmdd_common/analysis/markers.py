"""The markers of a study: each signal's biomarkers, and its table's columns."""

from collections.abc import Sequence

import numpy as np

from fedmdd_common.arrays import Floats
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals import SIGNALS
from fedmdd_common.signals.biomarkers import BIOMARKER_FRAME_COUNT, FEATURE_TYPE, Biomarker


def build_marker_study(study: Study) -> Study:
    """Return `study` with each signal's biomarkers as its features, and without a model's held-out splits."""
    changes = {
        name: dict(panel.settings) for name in study.configured_signals if (panel := SIGNALS[name].biomarkers)
    }
    return study.copy_with_changes(
        **changes,
        selection={"method": "none"},
        model={"encoder": "linear"},
        federation={"patience": 0},
        split={"validation": 0, "test": 0},
    )


def require_trainable_features(study: Study) -> None:
    """Raise FedmddError if `study` has biomarkers as features, since a model cannot take missing values."""
    for name, settings in study.signal_tables:
        if getattr(settings, "features", None) == FEATURE_TYPE:
            raise FedmddError(
                f"{name}.features = biomarkers is for analyses. To train on biomarkers, write them with "
                "`fedmdd biomarkers`, and name their columns under [table]."
            )


def list_markers(study: Study, signals: Sequence[str]) -> list[tuple[str, Biomarker]]:
    """Return the signal and the definition of each marker of `signals`, in the order of `stack_markers`."""
    return [(signal, marker) for signal in signals for marker in _list_signal_markers(study, signal)]


def stack_markers(subjects: Sequence[PreparedSubject], study: Study, signals: Sequence[str]) -> Floats:
    """Return the markers (n_subjects, 3, n_markers) of `subjects`, with NaN for a missing one.

    The rows are those of `BIOMARKER_FRAME_COUNT`. Each is the mean over the recordings that support it.
    """
    parts = [np.zeros((len(subjects), BIOMARKER_FRAME_COUNT, 0))]
    for signal in signals:
        parts.append(np.full((*parts[0].shape[:2], len(_list_signal_markers(study, signal))), np.nan))
        for values, prepared in zip(parts[-1], subjects, strict=True):
            if signal in prepared.windows and values.size:
                windows = prepared.windows[signal].astype(float)
                values[: windows.shape[1]] = np.ma.masked_invalid(windows).mean(axis=0).filled(np.nan)
    return np.concatenate(parts, axis=2)


def _list_signal_markers(study: Study, signal: str) -> Sequence[Biomarker]:
    if panel := SIGNALS[signal].biomarkers:
        return panel.markers if study.get_signal_settings(signal).features == FEATURE_TYPE else []
    return (
        [Biomarker(name, "") for name in study.get_inventory_items(signal)]
        if SIGNALS[signal].extract_from_table
        else []
    )
