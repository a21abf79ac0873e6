"""A trained model through the Python API. The data is synthetic."""

import json
import subprocess
import sys
from dataclasses import replace

import mne
import numpy as np
import pytest
import soundfile
from scipy.special import softmax

import fedmdd
from fedmdd_common.inference.prediction import count_weights
from fedmdd_common.models.file import read_model
from released.cohort import write_data_directory, write_subject_recordings
from released.expected import EXPECTED_BY_VERSION
from support.commands import REPOSITORY

MODEL_DIRECTORY = REPOSITORY / "tests/released" / "0.2.0"


@pytest.fixture(scope="module")
def model():
    return fedmdd.load_model(MODEL_DIRECTORY / "default.fedmdd")


@pytest.fixture(scope="module")
def recording_paths(tmp_path_factory):
    """One patient's recordings, keyed by the keyword of `Model.predict`."""
    return dict(
        zip(("eeg", "audio"), write_subject_recordings(tmp_path_factory.mktemp("subject"), 101), strict=True)
    )


def test_predict_gives_same_result_for_arrays_and_files(model, recording_paths):
    raw = mne.io.RawArray(
        1e-7 * np.loadtxt(recording_paths["eeg"]).T, mne.create_info(["Fp1", "Fpz", "Fp2"], 250, "eeg")
    )
    original_eeg, (samples, rate) = raw.get_data(), soundfile.read(recording_paths["audio"])
    expected = model.predict(**recording_paths).probabilities
    for audio in (
        samples,
        samples[None],
        np.stack([samples, samples / 2], axis=1),
        (samples * 32768).astype("i2"),
    ):
        assert model.predict(eeg=raw, audio=(audio, rate)).probabilities == pytest.approx(expected, abs=1e-4)
    np.testing.assert_array_equal(raw.get_data(), original_eeg)


def test_predict_excludes_bad_segments_of_mne_raw_with_warning(model, recording_paths):
    raw = mne.io.RawArray(
        1e-7 * np.loadtxt(recording_paths["eeg"]).T, mne.create_info(["Fp1", "Fpz", "Fp2"], 250, "eeg")
    )
    prediction = model.predict(eeg=raw.set_annotations(mne.Annotations([0], [8], ["BAD_movement"])))
    assert prediction.usable_seconds == {"eeg": 8} and "are excluded" in prediction.warnings[0]


def test_predict_rejects_cohort_directory_as_recording(model, tmp_path):
    with pytest.raises(fedmdd.FedmddError, match="has a subject table"):
        model.predict(eeg=write_data_directory(tmp_path, range(2)))


def test_windows_applies_same_vtln_warp_to_array_and_file(recording_paths):
    model = fedmdd.load_model(MODEL_DIRECTORY / "kwho-cnn.fedmdd")
    from_file, from_array = (
        model.windows(audio=audio)
        for audio in (recording_paths["audio"], soundfile.read(recording_paths["audio"]))
    )
    np.testing.assert_allclose(from_array["speech"], from_file["speech"], atol=1e-4)


@pytest.mark.parametrize(
    ("recordings", "expected_message"),
    [
        ({}, "one or more of eeg, audio"),
        ({"speech": "x.wav"}, "one or more of eeg, audio"),
        ({"eeg": np.ones((3, 999))}, "Give a path or an mne.io.Raw"),
        ({"audio": np.ones(16_000)}, "samples and their rate"),
        ({"audio": (np.zeros(16_000), 16_000)}, "is silent"),
        ({"audio": (np.zeros(0), 16_000)}, "zero frames"),
        ({"audio": "absent.wav"}, "does not exist"),
        ({"audio": (np.ones(16_000), 16)}, "their rate in Hz"),
        ({"eeg": ""}, "is not a path"),
    ],
)
def test_predict_rejects_invalid_recordings(model, recordings, expected_message):
    with pytest.raises(fedmdd.FedmddError, match=expected_message):
        model.predict(**recordings)


def test_keras_export_of_each_preset_predicts_the_same_without_fedmdd(tmp_path, recording_paths):
    models = {
        preset: fedmdd.load_model(MODEL_DIRECTORY / f"{preset}.fedmdd")
        for preset in EXPECTED_BY_VERSION["0.2.0"]["models"]
    }
    stored = read_model(MODEL_DIRECTORY / "default.fedmdd")
    linear_fitted = stored.fitted.model_copy(
        update={"study": stored.fitted.study.copy_with_changes(model={"encoder": "linear"})}
    )
    weights = np.random.default_rng(0).normal(0, 0.1, count_weights(linear_fitted)).astype(np.float32)
    models["linear"] = fedmdd.Model(replace(stored, fitted=linear_fitted, weights=weights), tmp_path)
    expected = {}
    for name, model in models.items():
        for columns in (["audio"], ["eeg", "audio"])[: len(model.card.signals)]:
            recordings, case = (
                {column: recording_paths[column] for column in columns},
                f"{name}-{len(columns)}",
            )
            windows = model.windows(**recordings)
            model.to_keras(list(windows)).save(tmp_path / f"{case}.keras")
            np.savez(tmp_path / f"{case}.npz", **windows)
            expected[case] = list(model.predict(**recordings).probabilities.values())
    code = """
import json, pathlib, sys, keras, numpy
logits = {
    path.stem: keras.saving.load_model(path)(dict(numpy.load(path.with_suffix(".npz")))).numpy().tolist()
    for path in pathlib.Path().glob("*.keras")
}
assert not any(name.startswith("fedmdd") for name in sys.modules)
print(json.dumps(logits))
"""
    logits = json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path))
    for case, probabilities in expected.items():
        assert softmax(np.mean(logits[case], axis=0)) == pytest.approx(probabilities, abs=1e-5), case


def test_predict_uses_every_recording_of_an_in_memory_list(model, tmp_path):
    paths = [write_subject_recordings(tmp_path, number)[1] for number in (100, 101)]
    prediction, expected = (model.predict(audio=audio) for audio in (list(map(soundfile.read, paths)), paths))
    assert prediction.usable_seconds == expected.usable_seconds
    assert prediction.probabilities == pytest.approx(expected.probabilities, abs=1e-4)
