"""The speakers of one recording, from its transcript, its channels or diarisation."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
import soxr
from scipy import ndimage

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals.recording import Recording
from fedmdd_common.signals.speech.cleaning import clean_voice
from fedmdd_common.signals.speech.content import has_different_voices
from fedmdd_common.signals.speech.naturalness import is_sustained_vowel
from fedmdd_common.signals.speech.settings import HOP_SECONDS, SpeechSettings
from fedmdd_common.signals.speech.silence import compute_frame_energy, estimate_energy_levels
from fedmdd_common.signals.speech.speakers import diarisation
from fedmdd_common.signals.speech.speakers.transcripts import Turn
from fedmdd_common.signals.speech.utterances import compute_block_gains, join_utterances, split_into_blocks
from fedmdd_common.signals.speech.windows import MIN_SPEECH_SECONDS
from fedmdd_common.storage import cache

_CHANNEL_SMOOTHING_BLOCKS = 15

_NO_VOICES = np.zeros((0, diarisation.EMBEDDING_SIZE), np.float32)


@dataclass(frozen=True, kw_only=True)
class SpeechRecording(Recording):
    """A recording of audio, with what its transcript and the site's settings say about its speakers."""

    turns: Sequence[Turn] = ()
    roles: dict[str, int]  # for each speaker of `turns`, the result of `classify_speaker`
    is_single_speaker: bool


@dataclass(frozen=True)
class Speakers:
    """What is cached about the speakers of one recording."""

    voices: Floats  # (n_speakers, 256); zeros without the speaker encoder
    roles: Array  # (n_speakers,): 1 for the patient, -1 for an interviewer, and 0 if unknown
    levels: Floats  # (n_blocks,): the level in dB of each block of speech, and NaN for a pause
    candidates: Floats  # see `find_voices`
    block_speakers: (
        Array  # (n_blocks,): each one's speaker, or -1. Empty unless a transcript or channels say.
    )
    channel_indices: Array  # (n_speakers,) if each has a channel of their own, and otherwise empty

    @classmethod
    def from_cache(cls, cache_key: str) -> "Speakers":
        """Return the speakers in the cache entry of a recording."""
        return cls(*cache.require_arrays(cache_key, *(field.name for field in fields(cls))))


def read_voice_blocks(
    recording: Recording, settings: SpeechSettings, channel_index: int | None = None
) -> Floats:
    """Return the cleaned voice of `recording` as blocks, from `channel_index` or the patient's."""
    index = recording.patient_channel_index if channel_index is None else channel_index
    voice = clean_voice(
        recording.segments[0], rate=recording.rate, settings=settings, patient_channel_index=index
    )
    return split_into_blocks(voice, settings.sample_rate)


def resample_blocks(blocks: Floats, settings: SpeechSettings) -> Floats:
    """Return `blocks` at the speaker encoder's sample rate. Their number is unchanged."""
    if settings.sample_rate == diarisation.SAMPLE_RATE:
        return blocks
    samples = soxr.resample(blocks.ravel(), blocks.shape[1] / HOP_SECONDS, diarisation.SAMPLE_RATE)
    return np.resize(samples, (len(blocks), round(HOP_SECONDS * diarisation.SAMPLE_RATE)))


def compute_speaker_voice(blocks: Floats, is_speaker: Array, settings: SpeechSettings) -> Floats:
    """Return the voice (256,) in those of `blocks` that `is_speaker` marks, or else zeros."""
    gains = compute_block_gains(blocks, settings.silence_db, is_speaker)
    if not (settings.uses_speaker_encoder and gains.any()):
        return np.zeros(diarisation.EMBEDDING_SIZE, np.float32)
    return diarisation.compute_voice((resample_blocks(blocks, settings) * gains[:, None])[gains > 0])


def find_speakers(
    recording: SpeechRecording, blocks: Floats, gains: Floats, settings: SpeechSettings
) -> Speakers:
    """Return the speakers of `recording`, whose `read_voice_blocks` are `blocks`, with `gains`.

    Raises FedmddError if it holds too little speech, or its transcript does not fit it.
    """
    if np.count_nonzero(gains) * HOP_SECONDS < MIN_SPEECH_SECONDS:
        raise FedmddError(f"holds less than {MIN_SPEECH_SECONDS:g} s of sound above its background.")
    levels = np.where(gains > 0, 10 * np.log10(np.abs(compute_frame_energy(blocks)) + 1e-12), np.nan).astype(
        np.float32
    )
    empty = np.zeros(0, np.int16)
    if recording.turns:
        block_speakers = _label_blocks(recording, len(blocks))
        voices = np.array(
            [
                compute_speaker_voice(blocks, block_speakers == index, settings)
                for index in range(len(recording.roles))
            ]
        )
        return Speakers(
            voices, np.array([*recording.roles.values()]), levels, _NO_VOICES, block_speakers, empty
        )
    samples = recording.segments[0]
    has_speaker_channels = len(samples) > 1 and not (
        settings.ica or settings.noise_channel or settings.patient != "loudest"
    )
    if (
        has_speaker_channels
        and not recording.is_single_speaker
        and has_different_voices(samples, recording.rate)
    ):
        return _find_channel_speakers(recording, levels, settings)
    if recording.is_single_speaker or not settings.uses_speaker_encoder:
        return Speakers(
            np.zeros((1, diarisation.EMBEDDING_SIZE), np.float32),
            np.ones(1, int),
            levels,
            _NO_VOICES,
            empty,
            empty,
        )
    if is_sustained_vowel(join_utterances(blocks, gains), settings.sample_rate):  # it has no turns to find
        voice = compute_speaker_voice(blocks, np.ones(len(blocks), bool), settings)
        return Speakers(voice[None], np.zeros(1, int), levels, _NO_VOICES, empty, empty)
    voices, candidates = diarisation.find_voices(
        (resample_blocks(blocks, settings) * gains[:, None])[gains > 0]
    )
    return Speakers(voices, np.zeros(len(voices), int), levels, candidates, empty, empty)


def _label_blocks(recording: SpeechRecording, block_count: int) -> Array:
    """Return the index into `recording.roles` of each block's speaker, or -1 for none or for several."""
    if max(turn.end for turn in recording.turns) > 1.01 * recording.duration_seconds + 2:
        raise FedmddError(
            "has a transcript whose turns go on after its end. Its times must be seconds from the start "
            "of the recording."
        )
    names = list(recording.roles)
    is_speaking = np.zeros((len(names), block_count), bool)
    for start, end, name in recording.turns:
        is_speaking[names.index(name), round(start / HOP_SECONDS) : round(end / HOP_SECONDS)] = True
    return np.where(is_speaking.sum(axis=0) == 1, is_speaking.argmax(axis=0), -1).astype(np.int16)


def _find_channel_speakers(recording: SpeechRecording, levels: Floats, settings: SpeechSettings) -> Speakers:
    """Return a speaker for each channel that is ever the loudest, relative to its own peak level."""
    channel_blocks = {
        index: read_voice_blocks(recording, settings, index)
        for index, channel in enumerate(recording.segments[0])
        if np.ptp(channel)
    }
    energies = [compute_frame_energy(blocks) for blocks in channel_blocks.values()]
    relative_energies = np.array([energy / estimate_energy_levels(energy)[1] for energy in energies])
    block_speakers = ndimage.uniform_filter1d(relative_energies, _CHANNEL_SMOOTHING_BLOCKS).argmax(axis=0)
    voices = [
        compute_speaker_voice(blocks, block_speakers == speaker, settings)
        for speaker, blocks in enumerate(channel_blocks.values())
    ]
    channel_indices = np.array([*channel_blocks])
    roles = (channel_indices == recording.patient_channel_index).astype(int)
    return Speakers(
        np.array(voices), roles, levels, _NO_VOICES, block_speakers.astype(np.int16), channel_indices
    )
