"""Reading of one recording, and extraction and caching of its features."""

from typing import Any

from blake3 import blake3

from fedmdd_common.config.study import Study
from fedmdd_common.data_settings import DataSettings
from fedmdd_common.datasets.extraction_result import (
    ExtractionResult,
    build_settings_key,
    build_unreadable_result,
    store_extraction_result,
)
from fedmdd_common.errors import FedmddError, MissingInputsError
from fedmdd_common.signals.recording import Diagnostics, Recording
from fedmdd_common.signals.signal import Signal
from fedmdd_common.storage import cache
from fedmdd_common.subjects import AttritionReason


def extract_recording(
    source: object, signal: Signal[Any], cache_key: str | None, study: Study, data_settings: DataSettings
) -> ExtractionResult:
    """Read `source`, extract its features under `study`, cache them, and return the result.

    `source` is a path with its `cache_key`, or a recording in memory with None, whose key is computed from
    its samples. A failure to read or extract is returned in the result's `error`, not raised.
    """
    settings, diagnostics = study.get_signal_settings(signal.name), Diagnostics()
    try:
        recording = signal.read(source, settings, data_settings, diagnostics)
        cache_key = cache_key or cache.compute_cache_key(
            build_settings_key(signal, study, data_settings), _compute_samples_digest(recording)
        )
        features = signal.extract(recording, settings, diagnostics)
    except FedmddError as error:
        attrition_reason: AttritionReason = "lacking" if isinstance(error, MissingInputsError) else "unsound"
        result = ExtractionResult(
            str(error), cache_key or "", diagnostics.warnings, attrition_reason=attrition_reason
        )
        arrays = {}
    except Exception as error:  # parsers can raise any exception type on a corrupt file
        return build_unreadable_result(error)
    else:
        arrays = features.to_arrays()
        if signal.spectrum_frequencies_hz is not None:
            arrays["recording_spectrum"] = recording.compute_spectrum(signal.spectrum_frequencies_hz)
        result = ExtractionResult(
            cache_key=cache_key,
            warnings=diagnostics.warnings,
            notes=diagnostics.notes,
            ignored_markers=diagnostics.ignored_markers,
            implausibility=diagnostics.implausibility,
            recorded_seconds=recording.duration_seconds,
            usable_seconds=float(features.usable_seconds),
            fingerprint=recording.compute_fingerprint(),
            setup={**recording.setup, **features.setup},
            setup_metrics=dict(features.setup_metrics),
            start_day=recording.start_date.toordinal() if recording.start_date else None,
            channel_fingerprints=recording.compute_channel_fingerprints(),
        )
    if result.cache_key:
        store_extraction_result(result, arrays)
    return result


def _compute_samples_digest(recording: Recording) -> str:
    digest = blake3(repr((recording.rate, [segment.shape for segment in recording.segments])).encode())
    for segment in recording.segments:
        digest.update(segment.tobytes())
    return digest.hexdigest()
