"""Selection of the inputs that a study leaves unspecified, such as electrodes, from a cohort's data."""

from pathlib import Path

import numpy as np

from fedmdd_common.arrays import Array
from fedmdd_common.config.study import Study
from fedmdd_common.data_settings import COHORT_SETTING_KEYS, DataSettings
from fedmdd_common.datasets.extraction_result import compute_recording_key, list_recording_files
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals import SIGNALS
from fedmdd_common.signals.signal import Inventory
from fedmdd_common.storage import cache
from fedmdd_common.subjects import Cohort


def find_common_candidates(cohort: Cohort, signal: str, inventory: Inventory) -> Array:
    """Return a mask of the possible inputs, such as electrodes, that nearly all subjects have.

    The mask is over `inventory.candidates`, and only subjects with a readable recording of `signal` count. A
    subject has an input if all their readable recordings do. Up to a tenth of the subjects may lack it, or
    one subject if there are four to nine.
    """
    subject_masks = []
    for subject in cohort.subjects:
        recording_masks = [
            _detect_candidates_cached(path, signal, inventory, cohort.settings)
            for path in subject.recordings.get(signal, ())
        ]
        if recording_masks := [mask for mask in recording_masks if mask.any()]:
            subject_masks.append(np.all(recording_masks, axis=0))
    if not subject_masks:
        return np.zeros(len(inventory.candidates), bool)
    # A few atypical recordings must not remove an electrode for all other subjects.
    max_missing_count = max(len(subject_masks) // 10, len(subject_masks) >= 4)
    is_common: Array = np.sum(subject_masks, axis=0) >= len(subject_masks) - max_missing_count
    return is_common


def resolve_study_inputs(study: Study, cohort: Cohort) -> Study:
    """Return `study` with its empty input lists (electrodes, table columns) filled in from `cohort` alone.

    Raises `FedmddError` if a table signal matches no numeric column.
    """
    for signal, inventory in study.get_unresolved_inventories().items():
        if inventory.list_columns:
            if not (
                column_names := inventory.list_columns(cohort.subjects, study.get_signal_settings(signal))
            ):
                raise FedmddError(
                    f"{cohort.directory} has no numeric column that the study's [{signal}] names."
                )
            study = study.copy_with_inventory_items(signal, column_names)
            continue
        is_common = find_common_candidates(cohort, signal, inventory)
        # If none is common, all are required, so that each recording's error lists the inputs that it has.
        study = study.resolve_inventory(signal, is_common | ~is_common.any())
    return study


def _detect_candidates_cached(
    path: Path, signal: str, inventory: Inventory, data_settings: DataSettings
) -> Array:
    """Return a mask of the possible inputs, such as electrodes, in the recording at `path`.

    The mask is over `inventory.candidates`, and is cached on disk. It is all False if the recording cannot be
    opened. `prepare_cohort` reports the cause.
    """
    try:
        key = compute_recording_key(
            list_recording_files(path, SIGNALS[signal]),
            f"inventory {signal} {data_settings.model_dump_json(exclude=COHORT_SETTING_KEYS)}",
        )
        if entry := cache.load_entry(key):
            return entry["held"]
        mask = np.array(inventory.detect_candidates(path, data_settings), bool)
    except Exception:  # parsers can raise any exception type on a corrupt file
        return np.zeros(len(inventory.candidates), bool)
    cache.store_entry(key, {"held": mask})
    return mask
