"""The kwho-cnn preset, end to end over gRPC."""

import json

import numpy as np
import soundfile

from fedmdd.synthetic import synthesize
from fedmdd_common.models.file import read_model
from support.commands import FULL_SIZE, run_fedmdd

SMALL_SIZE_SETTINGS = """
[speech]
augmented_copies = 1
[selection]
start_share = 0.1
iterations = 10
"""


def simulate_kwho_cnn(data_directory, directory, study_text, *options):
    """Run `fedmdd simulate` with the kwho-cnn preset on four sites, and return the run's summary.

    `study_text` is TOML that overrides the preset, and `options` are further command-line options. The output
    goes to `directory`/run.
    """
    (directory / "study.toml").write_text(
        f'preset = "kwho-cnn"\n{study_text}{"" if FULL_SIZE else SMALL_SIZE_SETTINGS}'
    )
    run_fedmdd(
        "simulate",
        data_directory,
        "--study",
        directory / "study.toml",
        "--sites",
        4,
        "--out",
        directory / "run",
        *options,
    )
    return json.loads((directory / "run/summary.json").read_text())


def test_kwho_cnn_selects_features_and_is_gain_invariant_on_real_speech(real_data, tmp_path):
    data_directory = real_data / "parkinson-voice"
    summary = simulate_kwho_cnn(data_directory, tmp_path, "", *([] if FULL_SIZE else ["--rounds", 2]))
    print(summary["test"]["balanced_accuracy"], summary["test"]["auc"], summary["test"]["ci95"])
    model_path = tmp_path / "run/model.fedmdd"
    arrays = read_model(model_path).fitted.arrays
    assert 0 < len(arrays["speech.selected"]) < len(arrays["speech.mean"]) / 2
    assert arrays["speech.reference"].any()

    unseen_directory = tmp_path / "new"
    unseen_directory.mkdir()
    for name, source, gain in [("a", "v01", 1), ("b", "v01", 10), ("c", "v02", 1)]:
        samples, rate = soundfile.read(data_directory / f"audio/{source}.wav")
        soundfile.write(unseen_directory / f"{name}.wav", gain * samples, rate, "FLOAT")
    (unseen_directory / "subjects.csv").write_text(
        "subject,label,audio\na,HC,a.wav\nb,HC,b.wav\nc,PD,c.wav\n"
    )
    predictions = json.loads(run_fedmdd("predict", model_path, unseen_directory, "--json").stdout)["subjects"]
    original, amplified, other_speaker = (prediction["probabilities"]["PD"] for prediction in predictions)
    assert abs(amplified - original) < min(1e-4, abs(other_speaker - original) / 10)


def test_kwho_cnn_is_above_chance_on_five_classes_with_label_skew(tmp_path):
    subject_count = 300 if FULL_SIZE else 120
    synthesize(
        tmp_path / "data", subjects=subject_count, effect=4, eeg_seconds=0, audio_files=1, audio_seconds=6
    )
    rounds_option = [] if FULL_SIZE else ["--rounds", 16]
    study_text = 'target = "bdi"\n[split]\nvalidation = 0\ntest = 0.5\n'
    test_metrics = simulate_kwho_cnn(
        tmp_path / "data", tmp_path, study_text, "--scheme", "label-skew", *rounds_option
    )["test"]
    print(
        test_metrics["subjects"], test_metrics["balanced_accuracy"], test_metrics["auc"], test_metrics["ci95"]
    )
    class_counts = np.sum(test_metrics["confusion"], axis=1)
    assert len(class_counts) == 5
    # Three standard deviations above chance level.
    assert test_metrics["balanced_accuracy"] > 0.2 + 3 * np.sqrt(0.2 * 0.8 * (1 / class_counts).sum()) / 5
