"""A recording's summary: the mean activations of a pretrained encoder.

The encoder was trained on many microphones and rooms, so the summary depends little on either.
"""

import math

import numpy as np
import soxr

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.signals.signal import subsample_evenly
from fedmdd_common.signals.speech.pretrained.encoder import PretrainedEncoder
from fedmdd_common.signals.speech.pretrained.inference import encode_samples
from fedmdd_common.signals.speech.settings import HOP_SECONDS
from fedmdd_common.signals.speech.silence import compute_frame_energy
from fedmdd_common.signals.speech.spectrogram import split_into_frames
from fedmdd_common.signals.speech.utterances import split_into_blocks

_MAX_SEGMENT_SECONDS, _MAX_SEGMENT_COUNT = 10, 12
_FIXED_SEGMENT_FRAME_COUNT, _MAX_FIXED_SEGMENT_COUNT = round(3 / HOP_SECONDS), 40
# An encoder's output may depend on the gain, so speech is scaled to the RMS of a typical recording.
_TARGET_RMS = 0.05


def compute_embeddings(encoder: PretrainedEncoder, voice: Floats, vad_mask: Array, *, rate: int) -> Floats:
    """Return the mean activations over the speech frames of each segment, float32 (segments, features).

    `voice` is (samples,) at `rate` Hz, and `vad_mask` (frames,) marks its speech frames. Each segment of up
    to 10 s is encoded with its pauses. Segments with little speech are skipped, and of the rest at most 12
    are used, evenly spaced.
    """
    if rate != encoder.sample_rate:
        voice = soxr.resample(voice, rate, encoder.sample_rate)
    hop_length = round(HOP_SECONDS * encoder.sample_rate)
    speech_indices = np.flatnonzero(vad_mask)
    span = np.arange(speech_indices[0], speech_indices[-1] + 1)
    segments = np.array_split(span, math.ceil(len(span) * HOP_SECONDS / _MAX_SEGMENT_SECONDS))
    max_speech_frame_count = max(vad_mask[segment].sum() for segment in segments)
    segments = [segment for segment in segments if vad_mask[segment].sum() >= max_speech_frame_count / 4]
    embeddings = []
    for index in subsample_evenly(np.arange(len(segments)), _MAX_SEGMENT_COUNT):
        segment = segments[int(index)]
        samples = voice[segment[0] * hop_length : (segment[-1] + 2) * hop_length]
        embeddings.append(_embed_segment(encoder, samples, vad_mask[segment]))
    return np.array(embeddings, np.float32)


def compute_utterance_embeddings(
    encoder: PretrainedEncoder, voice: Floats, vad_mask: Array, *, rate: int
) -> Floats:
    """Return what `compute_embeddings` does, for up to 40 evenly spaced segments of exactly 3 s.

    An encoder's activations depend on their position, so segments of other lengths would have another mean.
    `voice` has no long pauses, and is repeated if it is shorter than a segment.
    """
    if rate != encoder.sample_rate:
        voice = soxr.resample(voice, rate, encoder.sample_rate)
    blocks, frame_count = split_into_blocks(voice, encoder.sample_rate), _FIXED_SEGMENT_FRAME_COUNT
    segment_count = min(math.ceil(len(vad_mask) / frame_count), _MAX_FIXED_SEGMENT_COUNT)
    starts = np.linspace(0, max(len(vad_mask) - frame_count, 0), segment_count).astype(int)
    segments = (starts[:, None] + np.arange(frame_count + 1)) % min(len(vad_mask), len(blocks))
    return np.array(
        [
            _embed_segment(encoder, blocks[segment].ravel(), vad_mask[segment[:-1]])
            for segment in segments
            if vad_mask[segment[:-1]].any()
        ],
        np.float32,
    )


def _embed_segment(encoder: PretrainedEncoder, samples: Floats, vad_mask: Array) -> Floats:
    """Return the mean activations (features,) over the frames of `samples` that `vad_mask` marks."""
    energy = compute_frame_energy(split_into_frames(samples, rate=encoder.sample_rate))
    speech_rms = np.sqrt(energy[vad_mask[: len(energy)]].mean())
    activations = encode_samples(encoder, samples * (_TARGET_RMS / speech_rms))
    # Frame i of `vad_mask` is centred i + 1 hops after the first sample.
    centre_seconds = (np.flatnonzero(vad_mask) + 1) * HOP_SECONDS
    output_indices = np.rint(centre_seconds / encoder.hop_seconds).astype(int)
    embedding: Floats = activations[output_indices[output_indices < len(activations)]].mean(axis=0)
    return embedding
