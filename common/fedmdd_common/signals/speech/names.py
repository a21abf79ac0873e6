"""The names and shapes of the speech features. It imports no audio library, so the server may import it."""

import numpy as np

from fedmdd_common.arrays import Floats
from fedmdd_common.signals.biomarkers import BIOMARKER_FRAME_COUNT, FEATURE_TYPE, Biomarker, BiomarkerPanel
from fedmdd_common.signals.speech.settings import SpeechSettings

LPC_ORDER = 13
# The standard N-d-P-k parameters of shifted delta cepstra are 7-1-3-7.
SDCC_COEFFICIENT_COUNT, SDCC_BLOCK_COUNT = 7, 7
_PROSODIC_CUE_NAMES = (
    "pitch: octaves above 55 Hz",
    "pitch: change in semitones",
    "periodicity: log of harmonics over noise",
    "energy: dB relative to the recording",
    "spectral change: dB",
    "pauses: share of time",
)
PANEL = BiomarkerPanel(
    [
        Biomarker("speech.speech_rate", "syllables/s"),
        Biomarker("speech.articulation_rate", "syllables/s"),
        Biomarker("speech.pause_fraction", "fraction"),
        Biomarker("speech.mean_pause_seconds", "s"),
        Biomarker("speech.f0_median", "Hz"),
        Biomarker("speech.f0_std", "semitones"),
        Biomarker("speech.intensity_std", "dB"),
        Biomarker("speech.cepstral_peak_prominence", "dB"),
    ],
    {
        "features": FEATURE_TYPE,
        "utterances": True,
        "embedding": "none",
        "sample_rate": 16_000,
        "vtln": False,
        "augmented_copies": 0,
    },
)
_PITCH_CLASS_NAMES = ("C", "C#", "D", "D#", "E", "F", "F#", "G", "G#", "A", "A#", "B")


def get_frame_count(settings: SpeechSettings) -> int:
    """Return the number of frames in a window: `settings.frames` in the sequence layout, otherwise 1."""
    if settings.features == FEATURE_TYPE:
        return BIOMARKER_FRAME_COUNT
    return settings.frames if settings.layout == "sequence" else 1


def get_feature_names(settings: SpeechSettings) -> list[str]:
    """Return the name of each column of a window, as "family: detail"."""
    if settings.features == FEATURE_TYPE:
        return [marker.name for marker in PANEL.markers]
    frame_feature_names = _get_frame_feature_names(settings)
    if settings.layout == "sequence":
        return frame_feature_names
    if settings.layout == "flat":
        suffixes = [f"frame {frame + 1}" for frame in range(settings.frames)]
    else:
        suffixes = [f"quantile {level:.3f}" for level in compute_quantile_levels(settings.frames).tolist()]
    return [f"{name}, {suffix}" for name in frame_feature_names for suffix in suffixes]


def get_summary_names(settings: SpeechSettings) -> list[str]:
    """Return the feature names of the study's pretrained encoder, or an empty list if it has none."""
    encoder = settings.pretrained_encoder
    return list(encoder.feature_names) if encoder else []


def compute_quantile_levels(level_count: int) -> Floats:
    """Return the midpoints of `level_count` equal intervals of [0, 1].

    Levels 0 and 1 are avoided, since the minimum and maximum depend on a window's length.
    """
    return (np.arange(level_count) + 0.5) / level_count


def get_contrast_band_edges(rate: int) -> list[int]:
    """Return the lower edge in Hz of each spectral contrast band below the Nyquist frequency of `rate`."""
    return [edge_hz for edge_hz in (0, 200, 400, 800, 1600, 3200, 6400) if edge_hz < rate / 2]


def _get_frame_feature_names(settings: SpeechSettings) -> list[str]:
    mfcc_names = [f"MFCC: {index}" for index in range(settings.mfccs)]
    if settings.features == "mfcc":
        return mfcc_names
    if settings.features == "voice":
        return [*mfcc_names, *_PROSODIC_CUE_NAMES]
    return [
        *mfcc_names,
        *(f"delta {name}" for name in mfcc_names),
        *(f"delta-delta {name}" for name in mfcc_names),
        *(
            f"SDCC: {index} in block {block}"
            for block in range(SDCC_BLOCK_COUNT)
            for index in range(SDCC_COEFFICIENT_COUNT)
        ),
        *(f"LPCC: {index + 1}" for index in range(LPC_ORDER)),
        "centroid: kHz",
        "bandwidth: kHz",
        "roll-off: kHz",
        "flatness: dB",
        *(f"contrast: from {edge_hz} Hz" for edge_hz in get_contrast_band_edges(settings.sample_rate)),
        *(f"chroma: {pitch_class}" for pitch_class in _PITCH_CLASS_NAMES),
        "zero crossings: share of samples",
        "RMS: relative to the recording",
    ]
