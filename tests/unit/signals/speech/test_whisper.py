"""The Keras model of whisper-tiny's encoder."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fedmdd_common.signals.speech.pretrained import PRETRAINED_ENCODERS
from fedmdd_common.signals.speech.pretrained.inference import encode_samples

WHISPER = PRETRAINED_ENCODERS["whisper-tiny"]
RATE = 16_000


def test_whisper_matches_transformers_on_chirp():
    """Check the Whisper encoder's four block outputs on a 1 s chirp against stored values.

    The expected values are from transformers 5.17 on PyTorch 2.13, with 50 position embeddings.
    """
    time = np.arange(RATE) / RATE
    chirp = 0.3 * np.sin(2 * np.pi * (100 * time + 1500 * time**2)) * np.sin(np.pi * time) ** 2
    activations = encode_samples(WHISPER, chirp + 0.05 * np.sin(2 * np.pi * 220 * time))
    block_outputs = np.array(np.split(activations, 4, axis=1))
    expected = [
        [0.4756, 0.3610, 0.4326],
        [0.3567, 0.2202, 0.5962],
        [-0.3069, -0.2122, 1.2301],
        [0.1815, -0.4425, -0.4278],
    ]
    np.testing.assert_allclose(block_outputs[:, [0, 20, 49], [0, 100, 383]], expected, atol=3e-4)
    np.testing.assert_allclose(
        block_outputs.std(axis=(1, 2)), [0.33003, 0.42058, 0.62569, 1.46089], atol=1e-4
    )


@pytest.mark.parametrize(
    ("sample_count", "frame_count"), [(3200, 10), (3359, 10), (3360, 11), (480_000, 1500)]
)
def test_whisper_outputs_finite_frame_every_20_ms_for_silence(sample_count, frame_count):
    activations = encode_samples(WHISPER, np.zeros(sample_count, np.float32))
    assert (activations.shape, activations.dtype) == ((frame_count, 1536), np.float32)
    assert np.isfinite(activations).all()


@pytest.mark.parametrize("shape", [3199, 480_001, (RATE, 2)])
def test_whisper_rejects_unsupported_input_shape(shape):
    with pytest.raises(ValueError, match="30 s of mono"):
        encode_samples(WHISPER, np.zeros(shape, np.float32))


def test_encode_samples_gives_identical_results_in_concurrent_threads(make_vowel):
    clips = [make_vowel(seconds=seconds) for seconds in (0.5, 1, 1.5, 2)]
    with ThreadPoolExecutor(4) as pool:
        concurrent_results = list(pool.map(lambda clip: encode_samples(WHISPER, clip), clips))
    for clip, concurrent_result in zip(clips, concurrent_results, strict=True):
        np.testing.assert_array_equal(concurrent_result, encode_samples(WHISPER, clip))


def test_whisper_first_use_prints_nothing_and_preserves_global_random_state():
    script = """
import random, numpy
from fedmdd_common.runtime.process import configure_process
from fedmdd_common.runtime.tensorflow_loader import load_tensorflow
from fedmdd_common.signals.speech.pretrained import PRETRAINED_ENCODERS
from fedmdd_common.signals.speech.pretrained.inference import encode_samples
configure_process()
load_tensorflow()
random_state = random.getstate()
encode_samples(PRETRAINED_ENCODERS["whisper-tiny"], numpy.zeros(3200))
assert random.getstate() == random_state
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
