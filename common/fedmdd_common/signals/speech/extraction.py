"""Reading one speech recording and extracting the features that are cached for it."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fedmdd_common.arrays import Floats
from fedmdd_common.data_settings import SETTINGS_FILE, DataSettings
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals.recording import Diagnostics, Recording
from fedmdd_common.signals.signal import Features
from fedmdd_common.signals.speech.audio import read_audio
from fedmdd_common.signals.speech.cleaning import clean_voice
from fedmdd_common.signals.speech.content import has_different_voices, require_speech
from fedmdd_common.signals.speech.embedding import compute_embeddings, compute_utterance_embeddings
from fedmdd_common.signals.speech.naturalness import check_natural_speech
from fedmdd_common.signals.speech.settings import SpeechSettings
from fedmdd_common.signals.speech.speakers.detection import SpeechRecording, find_speakers, read_voice_blocks
from fedmdd_common.signals.speech.speakers.transcripts import classify_speaker, find_transcripts, read_turns
from fedmdd_common.signals.speech.utterances import compute_block_gains, join_utterances
from fedmdd_common.signals.speech.vtln import compute_warp_moments
from fedmdd_common.signals.speech.windows import compute_speech_windows, detect_speech

_MAX_UNTRANSCRIBED_FRACTION = 0.25


def read_speech_recording(
    source: object, settings: SpeechSettings, data_settings: DataSettings, diagnostics: Diagnostics
) -> Recording:
    """Read `source`, a path or a pair (samples, rate in Hz), and set its `patient_channel_index`.

    The index comes from `data_settings.patient_channel`. Appends warnings to `diagnostics`. Raises
    FedmddError if the audio is unusable, lacks that channel, or holds only hum or steady noise. The last is
    not checked if the study has a noise channel, or if only the study names the patient's microphone.
    """
    recording = read_audio(source, settings.max_seconds, diagnostics, track=data_settings.patient_track)
    samples, patient_channel = recording.segments[0], data_settings.patient_channel
    if len(samples) > 1 and patient_channel:
        if patient_channel > len(samples):
            raise FedmddError(f"has {len(samples)} channels, fewer than patient_channel in {SETTINGS_FILE}.")
        recording = replace(recording, patient_channel_index=patient_channel - 1)
    loudest_index = int(samples.var(axis=1).argmax()) if len(samples) > 1 else 0
    if not settings.noise_channel and (patient_channel or settings.patient == "loudest"):
        require_speech(
            samples[
                loudest_index if recording.patient_channel_index is None else recording.patient_channel_index
            ],
            recording.rate,
        )
        is_channel_unknown = len(samples) > 1 and not (patient_channel or settings.utterances)
        if is_channel_unknown and has_different_voices(samples, recording.rate):
            diagnostics.warnings.append(
                f"has channels that hold different voices. The louder, on channel {loudest_index + 1}, "
                f"is used. Give the patient's as patient_channel in {SETTINGS_FILE}."
            )
    transcripts = find_transcripts(source) if isinstance(source, Path) and settings.utterances else []
    turns = [turn for path in transcripts for turn in read_turns(path)]
    if transcripts and not turns:
        diagnostics.warnings.append(
            f"has a file {transcripts[0].name} beside it that is not used as its transcript, because it "
            "does not give each turn's start, end and speaker."
        )
    roles = {turn.speaker: classify_speaker(turn.speaker, data_settings.patient_names) for turn in turns}
    return SpeechRecording(
        **vars(recording), turns=turns, roles=roles, is_single_speaker=data_settings.single_speaker
    )


def read_speech_prefix(path: Path, data_settings: DataSettings) -> Recording:
    """Return the first 10 s of the audio file at `path`, which do not depend on any study."""
    return read_audio(path, 10, Diagnostics(), track=data_settings.patient_track)


def extract_recording_features(
    recording: Recording, settings: SpeechSettings, diagnostics: Diagnostics
) -> Features:
    """Return the speech features of `recording` under `settings`.

    With `settings.utterances`, they hold only its speakers, and `plan_subjects` extracts the rest.
    """
    if settings.utterances:
        assert isinstance(recording, SpeechRecording)
        blocks = read_voice_blocks(recording, settings)
        gains = compute_block_gains(blocks, settings.silence_db)
        check_natural_speech(join_utterances(blocks, gains), settings.sample_rate, diagnostics)
        speakers = find_speakers(recording, blocks, gains, settings)
        if (
            recording.turns
            and (fraction := np.mean(speakers.block_speakers[gains > 0] < 0)) > _MAX_UNTRANSCRIBED_FRACTION
        ):
            diagnostics.warnings.append(
                f"has a transcript that gives no single speaker for {fraction:.0%} of its speech, which is "
                "not used. The transcript may be incomplete, or its times may be wrong."
            )
        return Features(np.zeros(0, np.float32), 0, vars(speakers))
    return extract_speech_features(
        recording.segments[0],
        rate=int(recording.rate),
        settings=settings,
        patient_channel_index=recording.patient_channel_index,
    )


def extract_speech_features(
    samples: Floats, *, rate: float, settings: SpeechSettings, patient_channel_index: int | None = None
) -> Features:
    """Return the windowed features of `samples`, with any pretrained embeddings as `summary`.

    `samples` is (channels, samples) at `rate` Hz in any unit, and `patient_channel_index` is 0-based. With
    VTLN or augmentation, the result's `arrays` also hold the inputs of the `adapt` module: "voice" and, for
    VTLN, "warp_moments". Raises FedmddError for unusable audio.
    """
    voice = clean_voice(samples, rate=rate, settings=settings, patient_channel_index=patient_channel_index)
    return extract_voice_features(voice, settings)


def extract_voice_features(voice: Floats, settings: SpeechSettings) -> Features:
    """Return the features of one cleaned `voice` (samples,), as `extract_speech_features` does."""
    speech, arrays = detect_speech(voice, settings), {}
    if settings.vtln or settings.augmented_copies:
        arrays["voice"] = voice
    if settings.vtln:
        arrays["warp_moments"] = compute_warp_moments(speech, rate=settings.sample_rate)
    summary = None
    if encoder := settings.pretrained_encoder:
        compute_summary = compute_utterance_embeddings if settings.utterances else compute_embeddings
        summary = compute_summary(encoder, voice, speech.vad_mask, rate=settings.sample_rate)
    return Features(compute_speech_windows(speech, settings), speech.usable_seconds, arrays, summary=summary)
