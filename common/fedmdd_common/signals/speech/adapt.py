"""Speech extraction steps that are deferred until a run: VTLN and augmentation.

VTLN needs the mean over all sites, and augmentation needs the split. A subject is identified by `cache_keys`,
the feature cache keys of their recordings.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from fedmdd_common.arrays import Floats
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals.signal import subsample_evenly
from fedmdd_common.signals.speech.augment import augment_voice
from fedmdd_common.signals.speech.settings import SpeechSettings
from fedmdd_common.signals.speech.vtln import UNWARPED_INDEX, select_warp_factor
from fedmdd_common.signals.speech.windows import compute_speech_windows, detect_speech
from fedmdd_common.storage import cache


def compute_voice_moments(cache_keys: Sequence[str], settings: SpeechSettings) -> Floats:
    """Return the means, then the mean squares, of a subject's MFCCs 1 to 12, without VTLN warping.

    `cache_keys` are the feature cache keys of the subject's recordings, which are weighted by usable
    duration. The result is float64 (VOICE_MOMENT_COUNT,), and its mean over the training subjects is the VTLN
    reference.
    """
    moments: Floats = _average_warp_moments(cache_keys)[UNWARPED_INDEX]
    return moments


def estimate_subject_warp(cache_keys: Sequence[str], reference: Floats) -> float:
    """Return the one VTLN warp factor that best fits all of a subject's recordings to `reference`.

    `cache_keys` are the recordings' feature cache keys. `reference` has the training subjects' means, then
    mean squares, of MFCCs 1 to 12.
    """
    return select_warp_factor(_average_warp_moments(cache_keys), reference)


def adapt_subject_windows(
    cache_keys: Sequence[str], settings: SpeechSettings, reference: Floats | None, augment: bool
) -> Floats | None:
    """Return a subject's feature windows after VTLN, followed by augmented copies if `augment`.

    `cache_keys` are the feature cache keys of the subject's recordings. VTLN applies if `settings.vtln` is
    set and there is a `reference`, the training subjects' mean of `compute_voice_moments`. The shape is
    (windows, frames, features). Returns None if the warp factor is 1 and there are no copies.
    """
    warp = estimate_subject_warp(cache_keys, reference) if settings.vtln and reference is not None else 1.0
    copy_count = settings.augmented_copies if augment else 0
    if warp == 1 and not copy_count:
        return None
    return np.concatenate(
        [
            _compute_variant_windows(cache_keys, settings, warp, copy_index)
            for copy_index in range(copy_count + 1)
        ]
    )


def _compute_variant_windows(
    cache_keys: Sequence[str], settings: SpeechSettings, warp: float, copy_index: int
) -> Floats:
    """Return and cache a subject's feature windows, recomputed with the VTLN warp factor `warp`.

    `cache_keys` are the feature cache keys of the subject's recordings. `copy_index` 0 is the original audio,
    and any other seeds a random augmentation. The result is (windows, frames, features), with at most
    `settings.max_windows` windows.
    """
    variant_key = cache.compute_cache_key(
        "adapted speech",
        *cache_keys,
        str(warp),
        str(copy_index),
        source=cache.get_source_digest(cache_keys[0]),
    )
    if entry := cache.load_entry(variant_key):
        return entry["windows"]
    windows = []
    for recording_key in cache_keys:
        voice = cache.require_arrays(recording_key, "voice")[0]
        speech = detect_speech(voice, settings)
        if copy_index:
            # The seed derives from the samples, so a copy is the same on every machine and in every version.
            rng = np.random.default_rng([copy_index, len(voice), int(voice.argmax())])
            # If augmentation leaves too little speech, the original recording is used as the copy.
            with suppress(FedmddError):
                speech = detect_speech(augment_voice(voice, rate=settings.sample_rate, rng=rng), settings)
        windows.append(compute_speech_windows(speech, settings, warp=warp))
    selected_windows = subsample_evenly(np.concatenate(windows), settings.max_windows)
    cache.store_entry(variant_key, {"windows": selected_windows})
    return selected_windows


def _average_warp_moments(cache_keys: Sequence[str]) -> Floats:
    """Return the MFCC means and mean squares under each VTLN warp factor, averaged over recordings.

    The recordings are read from the feature cache by `cache_keys`, and weighted by their usable duration. The
    result is (warp factors, VOICE_MOMENT_COUNT).
    """
    usable_seconds = [cache.require_arrays(key, "usable_seconds")[0] for key in cache_keys]
    moments: Floats = np.average(
        [cache.require_arrays(key, "warp_moments")[0] for key in cache_keys], axis=0, weights=usable_seconds
    )
    return moments
