"""The extension point: a pretrained encoder that is defined and registered outside the packages."""

import hashlib
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import soundfile
from safetensors.numpy import load_file, save

from fedmdd.cli import data as data_commands
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.datasets.prepare import prepare_cohort
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals.speech import pretrained
from fedmdd_common.signals.speech.pretrained import PRETRAINED_ENCODERS, inference
from fedmdd_common.signals.speech.pretrained.encoder import PretrainedEncoder
from fedmdd_common.storage.pinned_weights import PinnedWeights
from fedmdd_common.storage.weight_files import copy_weights
from fedmdd_deploy.images import write_build_context

TOY_WEIGHTS = save({"kernel": np.array([[1, -2]], np.float32)})
TOY_FEATURE_NAMES = ("toy: RMS", "toy: RMS times -2")


def compute_frame_rms(samples):
    """Return the RMS of each 50 ms of `samples` at 8 kHz, as (frames, 1)."""
    return samples[: len(samples) // 400 * 400].reshape(-1, 400).std(axis=1, keepdims=True)


def build_toy_model(weights_path):
    import keras

    frame_rms = keras.Input((None, 1))
    model = keras.Model(frame_rms, keras.layers.Dense(2, use_bias=False)(frame_rms))
    model.set_weights([load_file(weights_path)["kernel"]])
    return model


@pytest.fixture
def toy_encoder(monkeypatch):
    """A toy pretrained speech encoder, registered in `PRETRAINED_ENCODERS` during the test.

    Its sample rate and hop differ from Whisper's, and its weights file has the same name.
    """
    encoder = PretrainedEncoder(
        name="toy",
        weights=PinnedWeights(
            repository="example/toy",
            revision="0" * 40,
            filename="model.safetensors",
            sha256=hashlib.sha256(TOY_WEIGHTS).hexdigest(),
            size_bytes=len(TOY_WEIGHTS),
        ),
        sample_rate=8000,
        preprocess=compute_frame_rms,
        build_model=build_toy_model,
        hop_seconds=0.05,
        feature_names=TOY_FEATURE_NAMES,
    )
    monkeypatch.setitem(PRETRAINED_ENCODERS, encoder.name, encoder)
    return encoder


@pytest.fixture(autouse=True)
def weights_path(toy_encoder, tmp_path, monkeypatch):
    """The toy encoder's file under FEDMDD_WEIGHTS. The feature cache starts empty."""
    monkeypatch.setenv("FEDMDD_CACHE", str(tmp_path / "cache"))
    copy_weights(pretrained.SPEAKER_WEIGHTS, tmp_path / "weights")
    monkeypatch.setenv("FEDMDD_WEIGHTS", str(tmp_path / "weights"))
    path = tmp_path / "weights" / toy_encoder.weights.relative_path
    path.parent.mkdir(parents=True)
    path.write_bytes(TOY_WEIGHTS)
    return path


@pytest.fixture
def toy_study(toy_encoder):
    return Study().copy_with_changes(
        signals=["speech"], speech={"embedding": toy_encoder.name, "diarisation": False}
    )


@pytest.fixture
def speech_cohort(tmp_path, make_vowel):
    """One subject, with a vowel between two pauses."""
    directory = tmp_path / "data"
    directory.mkdir()
    soundfile.write(directory / "a.wav", np.pad(make_vowel(), 16_000), 16_000)
    (directory / "subjects.csv").write_text("subject,label,audio\na,HC,a.wav\n")
    return read_cohort(directory)


def test_study_rejects_unregistered_encoder():
    with pytest.raises(FedmddError, match=r"speech\.embedding: .*'whisper-tiny', 'toy', 'none', not 'other'"):
        Study().copy_with_changes(speech={"embedding": "other"})


def test_prepare_extracts_registered_encoder_features_under_its_names(toy_study, speech_cohort):
    assert toy_study.get_feature_names("speech_summary") == list(TOY_FEATURE_NAMES)
    subject = prepare_cohort(speech_cohort, toy_study, require_labels=False).subjects[0]
    # Speech is scaled to an RMS of 0.05, and pauses are excluded from the mean.
    np.testing.assert_allclose(subject.summaries["speech"].mean(axis=0), [[0.05, -0.1]], rtol=0.05)


@pytest.mark.parametrize("content", [save({"kernel": np.ones((1, 2), np.float32)}), TOY_WEIGHTS[:-1]])
def test_prepare_rejects_weights_with_wrong_digest_or_size(toy_study, speech_cohort, weights_path, content):
    weights_path.write_bytes(content)
    with pytest.raises(FedmddError, match=r"is not the weights of example/toy.*SHA-256"):
        prepare_cohort(speech_cohort, toy_study, require_labels=False)


def test_prepare_does_not_cache_tensorflow_load_failure(toy_study, speech_cohort, monkeypatch):
    def raise_backend_error():
        raise FedmddError("Keras runs on jax in this process.")

    with monkeypatch.context() as patch:
        patch.setattr(inference, "load_tensorflow", raise_backend_error)
        patch.setattr(inference, "require_encoder", lambda encoder, download: None)
        assert "Keras runs on jax" in str(
            prepare_cohort(speech_cohort, toy_study, require_labels=False).problems
        )
    assert prepare_cohort(speech_cohort, toy_study, require_labels=False).subjects


def test_data_fetch_and_image_context_include_registered_encoder(toy_encoder, tmp_path, monkeypatch):
    monkeypatch.setattr(pretrained, "PRETRAINED_ENCODERS", {toy_encoder.name: toy_encoder})
    data_commands.fetch_weights(tmp_path / "copy")
    write_build_context(tmp_path / "context", "node", None)
    for directory in ("copy", "context/requirements/weights"):
        assert (tmp_path / directory / "example--toy/model.safetensors").read_bytes() == TOY_WEIGHTS


def test_registered_weights_have_distinct_paths():
    paths = {encoder.weights.relative_path for encoder in PRETRAINED_ENCODERS.values()}
    assert len(paths) == len(PRETRAINED_ENCODERS)


def test_encode_samples_builds_model_once_for_all_threads(toy_encoder):
    build_calls = []

    def build_model_slowly(path):
        build_calls.append(path)
        time.sleep(0.1)
        return build_toy_model(path)

    encoder = replace(toy_encoder, build_model=build_model_slowly)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda size: inference.encode_samples(encoder, np.ones(size)), range(2000, 6000, 1000)))
    assert len(build_calls) == 1


def test_encode_samples_rejects_wrong_feature_name_count(toy_encoder):
    with pytest.raises(ValueError, match="outputs 2 features, but feature_names has 1"):
        inference.encode_samples(replace(toy_encoder, feature_names=("toy: RMS",)), np.ones(2000))
