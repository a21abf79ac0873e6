"""Reducing a voice to its utterances, each at one level, so that files, padding and gain do not matter."""

import numpy as np
from scipy import ndimage

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.signals.speech.settings import HOP_SECONDS
from fedmdd_common.signals.speech.silence import compute_frame_energy, compute_vad_mask

_MARGIN_SECONDS = 0.1  # kept on each side of speech, so a pause of twice this separates two utterances
_MIN_UTTERANCE_SECONDS = 0.15
# A sound this far below the nearby speech is a breath or a rustle, which levelling would amplify.
_MAX_RELATIVE_DEPTH_DB, _CONTEXT_SECONDS = 20, 1.0
_TARGET_RMS = 0.05


def split_into_blocks(voice: Floats, rate: int) -> Floats:
    """Return `voice` (samples,) at `rate` Hz as adjacent blocks (blocks, samples) of `HOP_SECONDS`."""
    block_length = round(HOP_SECONDS * rate)
    return voice[: len(voice) // block_length * block_length].reshape(-1, block_length)


def compute_block_gains(blocks: Floats, silence_db: float, is_allowed: Array | None = None) -> Floats:
    """Return the gain (blocks,) that levels each block's utterance, or 0 for a block outside any.

    `blocks` is from `split_into_blocks`. Only those marked in `is_allowed` (blocks,) are used.
    """
    is_allowed = np.ones(len(blocks), bool) if is_allowed is None else is_allowed
    energy = np.maximum(compute_frame_energy(blocks), 0) * is_allowed
    is_speech = compute_vad_mask(energy, silence_db=silence_db)
    margin, context = (
        2 * round(seconds / HOP_SECONDS) + 1 for seconds in (_MARGIN_SECONDS, _CONTEXT_SECONDS)
    )
    labels, utterance_count = ndimage.label(ndimage.maximum_filter1d(is_speech, margin) & is_allowed)
    speech_counts = np.bincount(labels, is_speech, utterance_count + 1)
    levels = np.bincount(labels, energy * is_speech, utterance_count + 1) / np.maximum(speech_counts, 1)
    nearby_levels = ndimage.maximum(
        ndimage.maximum_filter1d(levels[labels], context), labels, np.arange(len(levels))
    )
    is_kept = (speech_counts * HOP_SECONDS >= _MIN_UTTERANCE_SECONDS) & (
        levels > nearby_levels * 10 ** (-_MAX_RELATIVE_DEPTH_DB / 10)
    )
    gains: Floats = np.divide(_TARGET_RMS, np.sqrt(levels), out=np.zeros(len(levels)), where=is_kept)[labels]
    return gains


def join_utterances(blocks: Floats, gains: Floats) -> Floats:
    """Return the float32 samples of the `blocks` that have one of `gains`, multiplied by it."""
    return (blocks[gains > 0] * gains[gains > 0, None]).astype(np.float32).ravel()
