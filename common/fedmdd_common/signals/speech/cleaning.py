"""Isolating the patient's voice from a recording's channels: resampling, ICA and NLMS."""

import logging
from functools import cache

import numpy as np
import soxr

from fedmdd_common.arrays import Floats
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals.speech.separation import separate_sources
from fedmdd_common.signals.speech.settings import SpeechSettings
from fedmdd_common.signals.speech.windows import MIN_SPEECH_SECONDS

log = logging.getLogger(__name__)


def clean_voice(
    samples: Floats, *, rate: float, settings: SpeechSettings, patient_channel_index: int | None = None
) -> Floats:
    """Return the patient's voice, float32 (samples,) at `settings.sample_rate`.

    `samples` is (channels, samples) at `rate` Hz, in any unit. `patient_channel_index` is 0-based, and
    overrides `settings.patient`. Raises FedmddError if the audio is too short, silent or not finite, or lacks
    the noise channel.
    """
    channels = _normalize_and_resample(
        samples[:, : round(settings.max_seconds * rate)], rate, settings.sample_rate
    )
    noise = None
    if settings.noise_channel:
        if len(channels) < (min_channel_count := max(settings.noise_channel, 2)):
            raise FedmddError(
                f"has fewer than the {min_channel_count} channels that the study's noise_channel needs."
            )
        if patient_channel_index == settings.noise_channel - 1:
            raise FedmddError(
                f"has the patient on channel {settings.noise_channel}, which is the study's noise_channel."
            )
        noise = channels[settings.noise_channel - 1]
        channels = np.delete(channels, settings.noise_channel - 1, axis=0)
        patient_channel_index = patient_channel_index and patient_channel_index - (
            patient_channel_index >= settings.noise_channel
        )
    # ICA comes first, because it needs a constant mixing matrix, which adaptive filtering would destroy.
    voice = _select_patient_source(channels, settings, patient_channel_index)
    if not settings.nlms:
        return voice
    from fedmdd_common.signals.speech import nlms  # numba is slow to import.

    if noise is None:
        return nlms.enhance_voice(
            voice, rate=settings.sample_rate, tap_count=settings.nlms_taps, step_size=settings.nlms_step
        )
    return nlms.cancel_noise(voice, noise, tap_count=settings.nlms_taps, step_size=settings.nlms_step)


def _normalize_and_resample(samples: Floats, rate: float, new_rate: int) -> Floats:
    """Centre and scale `samples` (channels, samples), and resample from `rate` to `new_rate` Hz.

    Each channel gets zero mean, and all are divided by the largest peak-to-peak range, which makes every
    later step independent of the recording's gain. Raises FedmddError if the audio is too short, silent or
    not finite.
    """
    if samples.shape[1] < MIN_SPEECH_SECONDS * rate:
        raise FedmddError(f"is shorter than {MIN_SPEECH_SECONDS:g} s.")
    peak_to_peak = np.ptp(samples, axis=1).max()
    if not np.isfinite(peak_to_peak):
        raise FedmddError("holds samples that are not finite numbers.")
    if peak_to_peak == 0:
        raise FedmddError("is silent.")
    normalized = ((samples - samples.mean(axis=1, keepdims=True)) / peak_to_peak).astype(
        np.float32, copy=False
    )
    return (
        normalized
        if rate == new_rate
        else np.array([soxr.resample(channel, rate, new_rate) for channel in normalized])
    )


def _select_patient_source(
    channels: Floats, settings: SpeechSettings, microphone_index: int | None
) -> Floats:
    """Return the channel or ICA source (samples,) that is loudest at the patient's microphone.

    That microphone is row `microphone_index` of `channels`, or else the one that `settings.patient` names. If
    neither specifies it, return the loudest overall. ICA is used only if `settings.ica` is set. Raises
    FedmddError if the microphone is silent.
    """
    sources, gains = channels, np.diag(np.sqrt(np.vecdot(channels, channels)))
    if settings.ica:
        if separated := separate_sources(channels):
            sources, gains = separated
        else:
            _log_warning_once(
                "ICA needs two different microphones, so it is skipped for mono or duplicated channels."
            )
    if microphone_index is None:
        microphone_index = {"first-microphone": 0, "second-microphone": 1}.get(settings.patient)
    if microphone_index is not None and len(gains) > 1:
        gains = gains[[microphone_index]]
    if not gains.any():
        raise FedmddError("is silent at the patient's microphone.")
    voice: Floats = sources[(gains**2).sum(axis=0).argmax()]
    return voice


@cache
def _log_warning_once(message: str) -> None:
    log.warning(message)
