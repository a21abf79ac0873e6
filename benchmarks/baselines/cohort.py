"""One subject's default features by MNE and librosa, with fedmdd's Keras builds of the two pretrained models.

Those builds take short input, so they are faster than the published export of Whisper, which pads to 30 s.
The baseline does less than fedmdd: no checks of the signals, no fingerprints, no pitch and no cache.
"""

import os
import sys
from functools import cache
from pathlib import Path

import librosa
import numpy as np
from baselines.scalp import extract_text_features
from numpy.lib.stride_tricks import sliding_window_view
from scipy.cluster import hierarchy

RATE = 16_000


@cache
def load_encoders():
    """Return the modules and the traced models of Whisper's encoder and of the speaker encoder."""
    os.environ |= dict.fromkeys(
        ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"), "1"
    )  # a process per core
    repository = Path(__file__).parents[2]  # its environment has what fedmdd's modules import
    sys.path += map(str, [repository / "common", *repository.glob(".venv/lib/*/site-packages")])
    import tensorflow as tf

    from fedmdd_common.signals.speech import pretrained
    from fedmdd_common.signals.speech.pretrained import ge2e, whisper
    from fedmdd_common.storage.weight_files import locate_weights

    weights = {
        whisper: pretrained.PRETRAINED_ENCODERS["whisper-tiny"].weights,
        ge2e: pretrained.SPEAKER_WEIGHTS,
    }
    models = {
        module: module.build_model(locate_weights(weights[module], download=False)) for module in weights
    }
    return [
        (module, tf.function(model, input_signature=[tf.TensorSpec(model.input_shape)]))
        for module, model in models.items()
    ]


def extract_subject_features(recordings):
    """Return the features of the `recordings` by signal of one subject."""
    features = [extract_text_features(path) for path in recordings.get("eeg", ())]
    if paths := recordings.get("speech"):
        (whisper, encode), (ge2e, embed_speakers) = load_encoders()
        voices = []
        for path in paths:
            samples = librosa.load(path, sr=RATE)[0]
            voices.append(
                np.concatenate(
                    [samples[start:end] for start, end in librosa.effects.split(samples, top_db=35)]
                )
            )
            windows = sliding_window_view(np.resize(voices[-1], max(len(voices[-1]), 2 * RATE)), 19_200)[
                ::6400
            ]
            features.append(
                hierarchy.linkage(embed_speakers(ge2e.compute_mel_power(windows)).numpy(), "ward")
            )
        voice = np.concatenate(voices)
        segments = sliding_window_view(voice, 3 * RATE)
        starts = np.linspace(0, len(segments) - 1, min(40, -(-len(voice) // (3 * RATE)))).astype(int)
        features.append(
            encode(np.array([whisper.compute_log_mel(segments[start]) for start in starts]))
            .numpy()
            .mean(axis=1)
        )
        features.append(
            librosa.feature.mfcc(y=voice, sr=RATE, n_mfcc=13, n_fft=1024, hop_length=320, n_mels=40)
        )
    return features
