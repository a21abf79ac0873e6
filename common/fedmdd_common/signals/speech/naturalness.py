"""Recognising music, and speech that plays at a wrong speed. Both have the loudness of speech.

The limits lie outside the range of read speech, acted speech and sustained vowels, so a mild fault passes.
"""

from dataclasses import dataclass

import numpy as np
import soxr
from scipy import ndimage

from fedmdd_common.arrays import Floats
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals.recording import Diagnostics
from fedmdd_common.signals.speech.cepstra import build_mel_bank, compute_mfcc
from fedmdd_common.signals.speech.prosody import estimate_pitch
from fedmdd_common.signals.speech.silence import compute_frame_energy
from fedmdd_common.signals.speech.spectrogram import compute_power_spectrogram, split_into_frames

_RATE, _MIN_SECONDS, _MAX_VOWEL_SECONDS, _MAX_SECONDS = 16_000, 4, 8, 30
_HARMONIC_BINS = slice(6, 200)  # about 100 to 3,100 Hz
_PHONE_LAG, _SYLLABLE_LAG, _NOTE_LAG = 3, 6, 40  # in frames of 20 ms
_WRONG_RATE_REMEDY = "The sampling rate in its header is probably wrong."


@dataclass(frozen=True)
class _Dynamics:
    """How a sound changes. The comments give the range of natural, connected speech."""

    pitch_hz: float  # the median: 75 to 295
    pitch_spread: float  # the interquartile range in semitones, which is under 2 for a sustained vowel
    envelope_spread: float  # of the spectral envelope: above 33, and mostly under 25 for a sustained vowel
    envelope_change: float  # the fraction of that variance which is reached in 60 ms: 0.21 to 0.98
    short_persistence: float  # the correlation of the harmonics with those 0.12 s later: mostly under 0.35
    long_persistence: float  # the same after 0.8 s


def check_natural_speech(voice: Floats, rate: int, diagnostics: Diagnostics) -> None:
    """Raise FedmddError if the joined utterances `voice` at `rate` Hz are music, or far too slow or fast.

    Appends a warning to `diagnostics` if they only may be. Under 4 s is not checked.
    """
    if len(voice) < _MIN_SECONDS * rate or not (
        sound := _measure_dynamics(soxr.resample(voice[: _MAX_SECONDS * rate], rate, _RATE))
    ):
        return
    is_changing = sound.long_persistence < 0.85 * sound.short_persistence  # unlike a sustained vowel
    is_long = len(voice) > _MAX_VOWEL_SECONDS * rate
    is_vowel = not (is_changing and (is_long or sound.pitch_hz < 100))
    is_slow = not is_vowel and sound.envelope_spread > 33 and sound.envelope_change < 0.2
    has_notes = (
        is_changing and sound.pitch_spread > 2.5 and sound.short_persistence > (0.65 if is_slow else 0.42)
    )
    if has_notes:
        raise FedmddError("is not speech: it holds a sequence of steady notes, as music does.")
    if (is_slow and sound.short_persistence > 0.38) or (sound.pitch_hz > 310 and sound.envelope_change > 0.7):
        raise FedmddError(
            f"is not natural speech: it plays far too {'slowly' if is_slow else 'fast'}. {_WRONG_RATE_REMEDY}"
        )
    if sound.envelope_spread < 30 and sound.pitch_spread > 2.5 and is_long:
        diagnostics.warnings.append("may be music or loud noise, and not speech. Listen to it.")
    if (is_slow and sound.pitch_hz < 130) or (sound.pitch_hz > 270 and sound.envelope_change > 0.62):
        diagnostics.warnings.append(
            f"may not be natural speech: it seems to play too {'slowly' if is_slow else 'fast'}. Listen to "
            "it, since the sampling rate in its header may be wrong."
        )


def is_sustained_vowel(voice: Floats, rate: int) -> bool:
    """Return whether the joined utterances `voice` at `rate` Hz are short, and steady in pitch and timbre."""
    if not _MIN_SECONDS * rate <= len(voice) <= _MAX_VOWEL_SECONDS * rate:
        return False
    sound = _measure_dynamics(soxr.resample(voice, rate, _RATE))
    return bool(sound and sound.pitch_spread < 2 and sound.envelope_change < 0.2)


def _measure_dynamics(voice: Floats) -> _Dynamics | None:
    """Return the dynamics of the loud frames of `voice` at 16 kHz, or None if they are too few."""
    frames = split_into_frames(voice, rate=_RATE)
    energy, power = (
        compute_frame_energy(frames),
        np.maximum(compute_power_spectrogram(frames, rate=_RATE), 1e-8),
    )
    is_loud = energy > np.quantile(energy, 0.9) / 30
    starts = {
        lag: np.flatnonzero(is_loud[lag:] & is_loud[:-lag]) for lag in (_PHONE_LAG, _SYLLABLE_LAG, _NOTE_LAG)
    }
    pitch_hz, periodicity = estimate_pitch(power, rate=_RATE)
    if not (all(map(len, starts.values())) and (is_voiced := is_loud & (periodicity > 0.6)).any()):
        return None
    log_power = np.log(power[:, _HARMONIC_BINS])
    harmonics = log_power - ndimage.uniform_filter1d(log_power, 31, axis=1)
    harmonics /= np.linalg.norm(harmonics, axis=1, keepdims=True) + 1e-9
    mel_bank = build_mel_bank(_RATE, band_count=24, low_hz=0, high_hz=4000, warp=1.0)
    envelopes = compute_mfcc(power, mel_bank, coefficient_count=8)[:, 1:]
    variance = 2 * envelopes[is_loud].var(axis=0).sum() + 1e-9
    changes = envelopes[starts[_PHONE_LAG] + _PHONE_LAG] - envelopes[starts[_PHONE_LAG]]
    return _Dynamics(
        float(np.median(pitch_hz[is_voiced])),
        float(np.ptp(np.quantile(12 * np.log2(pitch_hz[is_voiced]), (0.25, 0.75)))),
        float(np.sqrt(variance)),
        float(np.square(changes).sum(axis=1).mean() / variance),
        *(
            float(np.vecdot(harmonics[starts[lag]], harmonics[starts[lag] + lag]).mean())
            for lag in (_SYLLABLE_LAG, _NOTE_LAG)
        ),
    )
