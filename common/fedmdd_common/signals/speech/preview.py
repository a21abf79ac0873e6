"""A sample of each speaker in one recording, for a data manager to listen to."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
from scipy import ndimage

from fedmdd_common.arrays import Array
from fedmdd_common.data_settings import DataSettings
from fedmdd_common.signals.recording import Diagnostics
from fedmdd_common.signals.speech.extraction import read_speech_recording
from fedmdd_common.signals.speech.settings import HOP_SECONDS, SpeechSettings
from fedmdd_common.signals.speech.speakers.detection import (
    SpeechRecording,
    find_speakers,
    read_voice_blocks,
    resample_blocks,
)
from fedmdd_common.signals.speech.speakers.diarisation import assign_speakers
from fedmdd_common.signals.speech.utterances import compute_block_gains, join_utterances

_SAMPLE_SECONDS, _SCAN_SECONDS = 10, 240


@dataclass(frozen=True)
class SpeakerPreview:
    """One speaker of a recording."""

    name: str
    seconds: float  # of their speech in the first minutes
    wav: bytes  # the start of that speech
    selector: dict[str, float]  # the keys of the `InterviewerSample` that means this speaker


def build_speaker_previews(
    path: Path, settings: SpeechSettings, data_settings: DataSettings
) -> list[SpeakerPreview]:
    """Return the speakers of the audio file at `path`. Raises FedmddError if it is unusable."""
    recording = read_speech_recording(path, settings, data_settings, Diagnostics())
    assert isinstance(recording, SpeechRecording)
    blocks = read_voice_blocks(recording, settings)
    gains = compute_block_gains(blocks, settings.silence_db)
    speakers = find_speakers(recording, blocks, gains, settings)
    scanned = slice(round(_SCAN_SECONDS / HOP_SECONDS) + int((gains > 0).argmax()))
    if is_diarised := not len(labels := speakers.block_speakers[scanned]):
        labels = (
            assign_speakers(resample_blocks(blocks[scanned], settings), gains[scanned], speakers.voices)
            if len(speakers.voices) > 1
            else np.zeros(len(gains[scanned]), int)
        )
    labels, previews = np.where(gains[scanned] > 0, labels, -1), []
    names = [*recording.roles] or [f"Channel {index + 1}" for index in speakers.channel_indices]
    for index in range(len(speakers.voices)):
        samples = join_utterances(blocks[scanned], gains[scanned] * (labels == index))
        soundfile.write(
            wav := io.BytesIO(),
            samples[: _SAMPLE_SECONDS * settings.sample_rate].clip(-1, 1),
            settings.sample_rate,
            format="WAV",
        )
        # Diarisation may number the voices otherwise under another study, so it gets times.
        selector: dict[str, float] = (
            _find_longest_turn(labels, index) if is_diarised else {"voice": index + 1.0}
        )
        previews.append(
            SpeakerPreview(
                names[index] if names else f"Speaker {index + 1}",
                len(samples) / settings.sample_rate,
                wav.getvalue(),
                selector,
            )
        )
    return previews


def _find_longest_turn(labels: Array, speaker: int) -> dict[str, float]:
    """Return the start and end in seconds of the turn in which `speaker` has most of the blocks `labels`."""
    turns = ndimage.label((labels == speaker) | (labels < 0))[0] * (labels == speaker)
    indices = np.flatnonzero(turns == np.bincount(turns, turns > 0).argmax())
    return {"start": round(indices[0] * HOP_SECONDS, 2), "end": round((indices[-1] + 1) * HOP_SECONDS, 2)}
