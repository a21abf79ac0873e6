"""The speech biomarkers of one subject. One that their speech cannot support is NaN."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import fft, ndimage, signal

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.signals.signal import Features
from fedmdd_common.signals.speech.names import PANEL
from fedmdd_common.signals.speech.prosody import estimate_pitch
from fedmdd_common.signals.speech.settings import HOP_SECONDS, SpeechSettings
from fedmdd_common.signals.speech.silence import compute_frame_energy, compute_vad_mask
from fedmdd_common.signals.speech.spectrogram import (
    build_hann_window,
    compute_power_spectrogram,
    split_into_frames,
)

_MIN_PAUSE_SECONDS = 0.3
_MIN_DIP_DB, _NUCLEUS_RANGE_DB = 2, 25  # of de Jong and Wempe (2009)
_MIN_PERIODICITY, _MIN_NUCLEUS_PERIODICITY = 0.6, 0.45
_MIN_VOICED_SECONDS, _MIN_NUCLEUS_COUNT, _MIN_SYLLABLE_RATE = 0.5, 8, 1.5
_MAX_PITCH_DEVIATION = 9  # in semitones from the median. Further values are mostly octave errors.
_CEPSTRAL_PITCH_RANGE_HZ = (60, 330)
_CHUNK_FRAME_COUNT = 2000
_FRAME_TYPE = np.dtype(
    [(name, np.float32) for name in ("level_db", "pitch_hz", "prominence_db")]
    + [(name, bool) for name in ("is_nucleus", "is_speech", "is_pause", "starts_pause", "is_timed")]
)


@dataclass(frozen=True)
class PatientSpeech:
    """One recording, with the patient's part of it. The masks are (n_blocks,)."""

    blocks: Floats  # (n_blocks, n_samples)
    is_patient: Array  # where the patient may speak
    # Where another speaks, or None if that is unknown, so that a pause cannot be told from another's turn.
    is_other: Array | None


def extract_speech_biomarkers(recordings: Iterable[PatientSpeech], settings: SpeechSettings) -> Features:
    """Return the panel as windows (1, 3, n_markers): from all speech, from its first half and its second."""
    frames = np.concatenate([_describe_frames(recording, settings) for recording in recordings])
    rows = [_measure_frames(part) for part in (frames, *np.array_split(frames, 2))]
    values = np.array(
        [[[row.get(marker.name, np.nan) for marker in PANEL.markers] for row in rows]], np.float32
    )
    return Features(values, float(frames["is_speech"].sum() * HOP_SECONDS))


def _describe_frames(recording: PatientSpeech, settings: SpeechSettings) -> Array:
    """Return a `_FRAME_TYPE` record for each frame within the patient's turns, pauses included."""
    rate = settings.sample_rate
    samples = split_into_frames(recording.blocks.ravel(), rate=rate)
    is_patient = recording.is_patient[1:] & recording.is_patient[:-1]
    energy = np.maximum(compute_frame_energy(samples), 0) * is_patient
    frames = np.zeros(len(samples), _FRAME_TYPE)
    if not (is_speech := compute_vad_mask(energy, silence_db=settings.silence_db)).any():
        return frames[:0]
    periodicity, level_db = np.zeros(len(frames)), np.full(len(frames), -200.0)
    for indices in np.array_split(np.flatnonzero(is_speech), 1 + is_speech.sum() // _CHUNK_FRAME_COUNT):
        power = compute_power_spectrogram(samples[indices], rate=rate)
        frames["pitch_hz"][indices], periodicity[indices] = estimate_pitch(power, rate=rate)
        frames["prominence_db"][indices] = _compute_cepstral_prominence(power, rate)
        level_db[indices] = 10 * np.log10(
            compute_frame_energy(samples[indices] * build_hann_window(rate)) + 1e-20
        )
    frames["pitch_hz"][periodicity < _MIN_PERIODICITY] = np.nan
    frames["level_db"], frames["is_speech"] = level_db - level_db[is_speech].mean(), is_speech
    peaks = signal.find_peaks(
        level_db, height=np.quantile(level_db[is_speech], 0.99) - _NUCLEUS_RANGE_DB, prominence=_MIN_DIP_DB
    )[0]
    frames["is_nucleus"][peaks] = periodicity[peaks] > _MIN_NUCLEUS_PERIODICITY
    frames["is_timed"], is_in_turn = recording.is_other is not None, is_speech.copy()
    for (gap,) in ndimage.find_objects(ndimage.label(~is_speech)[0]):
        is_pause = (gap.stop - gap.start + 1) * HOP_SECONDS >= _MIN_PAUSE_SECONDS
        is_own = not is_pause or (recording.is_other is not None and not recording.is_other[gap].any())
        if is_own and gap.start and gap.stop < len(frames):
            is_in_turn[gap], frames["is_pause"][gap], frames["starts_pause"][gap.start] = (
                True,
                is_pause,
                is_pause,
            )
    return frames[is_in_turn]


def _compute_cepstral_prominence(power: Floats, rate: int) -> Floats:
    """Return how far the cepstral peak of each row of `power` is above the cepstrum's trend line, in dB."""
    cepstra = 20 * np.log10(
        np.abs(fft.irfft(np.log(power + 1e-6 * power.mean(axis=1, keepdims=True)))) + 1e-12
    )
    quefrencies = np.arange(rate // 1000, rate // _CEPSTRAL_PITCH_RANGE_HZ[0] + 1)  # in samples
    slopes, intercepts = np.polyfit(quefrencies, cepstra[:, quefrencies].T, 1)
    candidates = quefrencies[quefrencies >= rate // _CEPSTRAL_PITCH_RANGE_HZ[1]]
    peaks = candidates[cepstra[:, candidates].argmax(axis=1)]
    return np.asarray(cepstra[np.arange(len(power)), peaks] - slopes * peaks - intercepts)


def _measure_frames(frames: Array) -> dict[str, float]:
    """Return the markers, by name, that `frames` support."""
    voiced = frames[frames["is_speech"] & np.isfinite(frames["pitch_hz"])]
    if len(voiced) * HOP_SECONDS < _MIN_VOICED_SECONDS:
        return {}
    semitones = 12 * np.log2(voiced["pitch_hz"] / np.median(voiced["pitch_hz"]))
    markers = {
        "speech.f0_median": np.median(voiced["pitch_hz"]),
        "speech.f0_std": semitones[np.abs(semitones) < _MAX_PITCH_DEVIATION].std(),
        "speech.intensity_std": frames["level_db"][frames["is_speech"]].std(),
        "speech.cepstral_peak_prominence": voiced["prominence_db"].mean(),
    }
    articulation_rate = frames["is_nucleus"].sum() / (~frames["is_pause"]).sum() / HOP_SECONDS
    if frames["is_nucleus"].sum() < _MIN_NUCLEUS_COUNT or articulation_rate < _MIN_SYLLABLE_RATE:
        return markers  # a sustained vowel, or a few words
    markers["speech.articulation_rate"] = articulation_rate
    if len(timed := frames[frames["is_timed"]]):
        markers["speech.speech_rate"] = timed["is_nucleus"].mean() / HOP_SECONDS
        markers["speech.pause_fraction"] = timed["is_pause"].mean()
    if pause_count := timed["starts_pause"].sum():
        markers["speech.mean_pause_seconds"] = timed["is_pause"].sum() * HOP_SECONDS / pause_count
    return markers
