"""Feature extraction for one EEG recording. The caller caches the result."""

import numpy as np

from fedmdd_common.arrays import Floats
from fedmdd_common.signals.biomarkers import FEATURE_TYPE
from fedmdd_common.signals.eeg.biomarkers import compute_eeg_biomarkers
from fedmdd_common.signals.eeg.features import compute_window_features
from fedmdd_common.signals.eeg.plausibility import get_implausibility_reason
from fedmdd_common.signals.eeg.scalp import clean_windows, compute_scalp_features
from fedmdd_common.signals.eeg.settings import LOW_PASS_FILTERS, EegSettings
from fedmdd_common.signals.eeg.signal_type import check_mains_frequency, check_signal_type, take_sample
from fedmdd_common.signals.recording import Diagnostics, Recording
from fedmdd_common.signals.signal import Features

_FREQUENCIES_HZ = np.arange(1, 61, 0.5)
_MIN_COVARIANCE_WINDOWS = 5  # fewer give too noisy a covariance to exclude a recording by


def extract_eeg_features(recording: Recording, settings: EegSettings, diagnostics: Diagnostics) -> Features:
    """Return the features of `recording`, with its detected low-pass filter and mains hum ratio.

    Warn in `diagnostics` if less than half of the analysed duration is usable. Raise FedmddError if no window
    is usable or too many electrodes are bad.
    """
    segments, rate, summary = recording.segments, recording.rate, None
    if settings.features == FEATURE_TYPE:
        windows = clean_windows(segments, rate, settings, diagnostics, recording.setup["reference"])[0]
    elif settings.features == "scalp":
        windows, summary = compute_scalp_features(
            segments,
            rate=rate,
            settings=settings,
            diagnostics=diagnostics,
            reference=recording.setup["reference"],
        )
    else:
        windows = compute_window_features(segments, rate=rate, settings=settings)
    cause = ""
    if len(sample := take_sample(recording)):
        check_mains_frequency(sample, rate)
        cause = check_signal_type(sample, rate)
    if not cause and summary is not None and len(windows) >= _MIN_COVARIANCE_WINDOWS:
        cause = get_implausibility_reason(summary[None], settings) or ""
    if cause:
        diagnostics.implausibility = f"is not EEG: {cause}."
    usable_seconds = len(windows) * settings.window_seconds
    if usable_seconds < 0.5 * (
        min(recording.duration_seconds, settings.max_seconds) - recording.excluded_seconds
    ):
        diagnostics.warnings.append(
            f"has only {usable_seconds:g} s that are usable: the remainder is flat, fragmented or has "
            "artefacts."
        )
    if settings.features == FEATURE_TYPE:
        windows = compute_eeg_biomarkers(windows, settings.channels, settings.sample_rate)
    spectrum = recording.compute_spectrum(_FREQUENCIES_HZ)
    setup = {"low-pass filter": _detect_low_pass_filter(spectrum)}
    return Features(
        windows, usable_seconds, summary=summary, setup=setup, setup_metrics=_measure_mains_hum(spectrum)
    )


def _measure_mains_hum(spectrum: Floats) -> dict[str, float]:
    """Return {metric name: ratio of the mains peak's power to the power 2 to 6 Hz below it}.

    The ratio is the greater of those at 50 and 60 Hz, and at least 10. `spectrum` is in dB at
    `_FREQUENCIES_HZ`. The result is empty if the sampling rate is too low for 50 Hz.
    """
    peaks_db = [
        spectrum[np.abs(_FREQUENCIES_HZ - mains_hz) <= 0.5].max()
        - np.median(spectrum[np.abs(_FREQUENCIES_HZ - mains_hz + 4) <= 2])
        for mains_hz in (50, 60)
    ]
    # The ratio has a floor of 10 (10 dB): a smaller peak is spectral noise, not a mains line.

    return {} if np.isnan(peaks_db[0]) else {"mains hum": float(10 ** (max(np.nanmax(peaks_db), 10) / 10))}


def _detect_low_pass_filter(spectrum: Floats) -> str:
    """Return the entry of `LOW_PASS_FILTERS` that describes the roll-off of `spectrum` (in dB).

    Even a 1/f^3 spectrum falls by only 7 dB from 16 to 28 Hz and by 5 dB more to 42 Hz. A filter is steeper.
    """
    db_at_16_hz, db_at_28_hz, db_at_42_hz = (
        np.median(spectrum[np.abs(_FREQUENCIES_HZ - centre_hz) <= 2]) for centre_hz in (16, 28, 42)
    )
    if db_at_16_hz - db_at_28_hz > 20:
        return LOW_PASS_FILTERS[0]
    return LOW_PASS_FILTERS[1 if db_at_28_hz - db_at_42_hz > 12 else 2]
