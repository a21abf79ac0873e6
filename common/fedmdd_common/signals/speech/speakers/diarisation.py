"""Speaker diarisation: clustering the speaker embeddings of short windows of speech.

A voice is the unit-length mean of its windows' embeddings, and the similarity of two is their dot product.
Voices are biometric data. They are kept only in the feature cache, under their recording's digest.
"""

import numpy as np
from scipy import ndimage
from scipy.cluster import hierarchy

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.signals.speech.pretrained.inference import embed_speaker_windows
from fedmdd_common.signals.speech.settings import HOP_SECONDS

SAMPLE_RATE = 16_000
EMBEDDING_SIZE = 256
_WINDOW_BLOCKS = round(1.2 / HOP_SECONDS)
# Counting the voices takes a sample of windows. Only a recording with several is then scanned in full.
_SAMPLE_HOP_BLOCKS, _MAX_SAMPLE_COUNT, _SCAN_HOP_BLOCKS, _BATCH_SIZE = 20, 64, 12, 64
_MAX_CLUSTER_COUNT, _MIN_CLUSTER_WINDOWS, _MIN_VOICE_SECONDS = 6, 3, 1.5
# Two clusters are one speaker from this similarity, after allowing for the noise of `_WINDOW_VARIANCE`.
_SAME_SPEAKER_SIMILARITY, _WINDOW_VARIANCE = 0.87, 0.6
_MAJORITY_FRACTION = 0.6  # an utterance is one speaker's if this much of it is theirs


def normalise_voices(sums: Floats) -> Floats:
    """Return `sums` (..., 256) of embeddings scaled to unit length."""
    return np.asarray(sums / np.maximum(np.linalg.norm(sums, axis=-1, keepdims=True), 1e-9))


def compute_voice(speech_blocks: Floats) -> Floats:
    """Return the voice (256,) of one speaker's levelled `speech_blocks` (blocks, samples) at 16 kHz."""
    return normalise_voices(
        _embed_windows(speech_blocks, _sample_window_starts(len(speech_blocks))).sum(axis=0)
    )


def find_voices(speech_blocks: Floats) -> tuple[Floats, Floats]:
    """Return the distinct voices (n_voices, 256) in `speech_blocks`, and candidates for further ones.

    The candidates (n_candidates, 256) are clusters before they were merged. Two of them may be similar
    speakers, which a known interviewer's voice can tell.
    """
    starts = _sample_window_starts(len(speech_blocks))
    embeddings, candidates = _embed_windows(speech_blocks, starts), np.zeros((0, EMBEDDING_SIZE), np.float32)
    clusters = [embeddings]
    if len(starts) >= 2 * _MIN_CLUSTER_WINDOWS:
        cluster_count = min(_MAX_CLUSTER_COUNT, len(starts) // _MIN_CLUSTER_WINDOWS)
        labels = hierarchy.fcluster(hierarchy.linkage(embeddings, "ward"), cluster_count, "maxclust")
        clusters = [embeddings[labels == label] for label in np.unique(labels)]
    hop_blocks = len(speech_blocks) / len(starts)
    while len(clusters) > 1:
        voices = normalise_voices(np.array([cluster.sum(axis=0) for cluster in clusters]))
        sizes = np.array(list(map(len, clusters)))
        # Overlapping windows are not independent, and a mean of few lies further from the speaker's voice.
        corrections = np.sqrt(1 + _WINDOW_VARIANCE / (1 + (sizes - 1) * min(hop_blocks / _WINDOW_BLOCKS, 1)))
        similarities = voices @ voices.T * np.outer(corrections, corrections)
        np.fill_diagonal(similarities, -np.inf)
        is_small = (sizes < _MIN_CLUSTER_WINDOWS) | (sizes * hop_blocks * HOP_SECONDS < _MIN_VOICE_SECONDS)
        is_mergeable = (similarities >= _SAME_SPEAKER_SIMILARITY) | is_small[:, None]
        if not is_mergeable.any():
            break
        first, second = np.unravel_index(
            np.where(is_mergeable, similarities, -np.inf).argmax(), similarities.shape
        )
        if (sizes > 1).sum() > 1 and (not len(candidates) or (len(clusters) == 2 and not is_small.any())):
            candidates = voices[sizes > 1]
        merged = np.concatenate([clusters[first], clusters[second]])
        clusters = [
            merged,
            *(cluster for index, cluster in enumerate(clusters) if index not in (first, second)),
        ]
    return normalise_voices(np.array([cluster.sum(axis=0) for cluster in clusters])), candidates


def assign_speakers(blocks: Floats, gains: Floats, voices: Floats) -> Array:
    """Return the index into `voices` of the speaker of each of `blocks` (blocks, samples), or -1 for a pause.

    `gains` is from `compute_block_gains`. The voices are refined on this recording first.
    """
    is_speech = gains > 0
    speech_blocks = blocks[is_speech] * gains[is_speech, None]
    starts = np.arange(0, max(len(speech_blocks) - _WINDOW_BLOCKS, 0) + _SCAN_HOP_BLOCKS, _SCAN_HOP_BLOCKS)
    embeddings = _embed_windows(speech_blocks, starts)
    for _ in range(2):
        voices = normalise_voices(
            voices + np.eye(len(voices))[(embeddings @ voices.T).argmax(axis=1)].T @ embeddings
        )
    positions, centres = np.arange(len(speech_blocks)), starts + _WINDOW_BLOCKS / 2
    speakers = np.full(len(blocks), -1)
    speakers[is_speech] = np.argmax(
        [np.interp(positions, centres, row) for row in voices @ embeddings.T], axis=0
    )
    # A window blurs a change of speaker, which nearly always falls in a pause.
    for (utterance,) in ndimage.find_objects(ndimage.label(is_speech)[0]):
        counts = np.bincount(speakers[utterance])
        if counts.max() >= max(_MAJORITY_FRACTION * counts.sum(), counts.sum() - _WINDOW_BLOCKS * 2 / 3):
            speakers[utterance] = counts.argmax()
    return speakers


def _sample_window_starts(block_count: int) -> Array:
    last_start = max(block_count - _WINDOW_BLOCKS, 0)
    return np.linspace(0, last_start, min(1 + last_start // _SAMPLE_HOP_BLOCKS, _MAX_SAMPLE_COUNT)).astype(
        int
    )


def _embed_windows(speech_blocks: Floats, starts: Array) -> Floats:
    """Return the embeddings (n_starts, 256) of the windows at `starts`. Short speech is repeated."""
    starts = np.minimum(starts, max(len(speech_blocks) - _WINDOW_BLOCKS, 0))
    indices = (starts[:, None] + np.arange(_WINDOW_BLOCKS)) % len(speech_blocks)
    batches = np.split(indices, range(_BATCH_SIZE, len(indices), _BATCH_SIZE))
    return np.concatenate(
        [embed_speaker_windows(speech_blocks[batch].reshape(len(batch), -1)) for batch in batches]
    )
