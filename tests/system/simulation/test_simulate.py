"""The `simulate` and `predict` commands, run as subprocesses."""

import json
import os
import signal
import subprocess
import sys

import edfio
import psutil
import pytest
import soundfile

from fedmdd.synthetic import synthesize
from support.commands import FEDMDD_COMMAND, FULL_SIZE, run_fedmdd, wait_until


def run_predict_command(model_path, *arguments):
    return json.loads(run_fedmdd("predict", model_path, *arguments, "--json").stdout)


def test_simulate_trains_gain_invariant_model_on_real_eeg(tmp_path, real_data):
    run_directory, recording_path = tmp_path / "run", real_data / "husm-eeg/eeg/MDD S1 EC.edf"
    run_fedmdd("simulate", real_data / "husm-eeg", "--sites", 4, "--out", run_directory)
    summary = json.loads((run_directory / "summary.json").read_text())
    assert (summary["sites"], sum(summary["subjects"].values()), summary["synthetic"]) == (4, 54, False)
    assert summary["rounds"][-1]["loss"] < summary["rounds"][0]["loss"]
    assert len(list(run_directory.glob("sites/*/model.fedmdd"))) == 4
    for name in ("report.html", "card.txt"):
        assert "can be predicted from the EEG low-pass filter" in (run_directory / name).read_text()

    signals = [
        edfio.EdfSignal(
            10 * channel.data, channel.sampling_frequency, label=channel.label, physical_dimension="uV"
        )
        for channel in edfio.read_edf(recording_path).signals
    ]
    edfio.Edf(signals).write(tmp_path / "louder.edf")
    original, amplified = (
        run_predict_command(run_directory / "model.fedmdd", "--eeg", path)
        for path in (recording_path, tmp_path / "louder.edf")
    )
    assert (
        original["label"]
        == amplified["label"]
        == max(original["probabilities"], key=original["probabilities"].get)
    )
    assert amplified["probabilities"] == pytest.approx(original["probabilities"], abs=1e-3)
    assert original["usable_seconds"]["eeg"] > 60
    assert not original["warnings"]

    (tmp_path / "broken.edf").write_bytes(b"0" * 999)
    for arguments, expected_message in [
        (["--eeg", tmp_path / "broken.edf"], "broken.edf"),
        (["--eeg", tmp_path / "absent.edf"], "does not exist"),
        (["--audio", real_data / "parkinson-voice/audio/v01.wav"], "eeg alone"),
    ]:
        assert expected_message in run_fedmdd("predict", run_directory, *arguments, expected_status=1).stderr


def test_simulate_trains_on_real_speech_and_predict_classifies_directory(tmp_path, real_data):
    data_directory, run_directory = real_data / "parkinson-voice", tmp_path / "run"
    run_directory.mkdir()
    (run_directory / "model.fedmdd").write_text("an earlier model")
    run_fedmdd("simulate", data_directory, "--out", run_directory, "--rounds", 5)
    assert [path.read_text() for path in run_directory.glob("earlier/*/model.fedmdd")] == ["an earlier model"]
    samples, rate = soundfile.read(data_directory / "audio/v01.wav")
    soundfile.write(tmp_path / "louder.wav", 10 * samples, rate, "FLOAT")
    predictions_by_id = {
        prediction["id"]: prediction
        for prediction in run_predict_command(run_directory, data_directory)["subjects"]
    }
    amplified = run_predict_command(run_directory, "--audio", tmp_path / "louder.wav")
    assert len(predictions_by_id) == 81
    assert list(amplified["probabilities"]) == ["HC", "PD"]
    assert amplified["probabilities"] == pytest.approx(predictions_by_id["v01"]["probabilities"], abs=1e-3)
    out_of_distribution = run_predict_command(run_directory, "--audio", real_data / "read-speech/audio/0024")
    assert out_of_distribution["label"] is None and "fedmdd adapt" in out_of_distribution["reason"]
    assert sum(prediction["label"] is None for prediction in predictions_by_id.values()) <= 8


def test_simulate_metrics_are_at_chance_level_without_class_effect(tmp_path):
    subject_count = 1200 if FULL_SIZE else 300
    synthesize(
        tmp_path / "data", subjects=subject_count, effect=0, eeg_seconds=12, audio_files=1, audio_seconds=2
    )
    speech_settings = "" if FULL_SIZE else "\n[speech]\nembedding = 'none'"
    (tmp_path / "study.toml").write_text("[split]\ntest = 0.5\n[federation]\nrounds = 10" + speech_settings)
    result = run_fedmdd(
        "simulate", tmp_path / "data", "--out", tmp_path / "run", "--study", tmp_path / "study.toml", "--json"
    )
    summary = json.loads(result.stdout)
    assert summary["synthetic"]
    assert summary["signals"] == ["eeg", "speech"]
    test_metrics, error_scale = summary["test"], summary["test"]["subjects"] ** -0.5
    print(
        f"No effect, {test_metrics['subjects']} subjects: "
        f"balanced accuracy {test_metrics['balanced_accuracy']:.3f}, AUC {test_metrics['auc']:.3f}"
    )
    assert test_metrics["balanced_accuracy"] == pytest.approx(0.5, abs=3 * 0.5 * error_scale)
    assert test_metrics["auc"] == pytest.approx(0.5, abs=3 * 0.58 * error_scale)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_simulation_leaves_no_process(tmp_path, eeg_cohort, signal_number, request):
    process = subprocess.Popen(
        [
            *FEDMDD_COMMAND,
            "simulate",
            eeg_cohort,
            "--out",
            tmp_path / "run",
            "--sites",
            "2",
            "--rounds",
            "9999",
        ],
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        start_new_session=True,
    )
    request.addfinalizer(process.kill)
    stderr_lines = []
    while not stderr_lines or not stderr_lines[-1].startswith("Round 2"):
        stderr_lines.append(process.stderr.readline())
        assert stderr_lines[-1], f"simulate exited with status {process.wait()}:\n{''.join(stderr_lines)}"
    children = psutil.Process(process.pid).children(recursive=True)
    assert len([child for child in children if child.net_connections("tcp")]) >= 3
    os.killpg(process.pid, signal_number)
    assert "Traceback" not in process.communicate(timeout=60)[1]

    def list_running_children():
        return [child for child in children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE]

    wait_until(lambda: not list_running_children(), 0 if signal_number == signal.SIGINT else 10)
    assert signal_number == signal.SIGKILL or not list(tmp_path.glob("fedmdd-*"))


def test_simulate_rejects_single_class_and_too_few_subjects(tmp_path, real_data):
    eeg_directory = real_data / "husm-eeg/eeg"
    for labels, expected_message in (("HC HC HC HC", "single class"), ("HC MDD HC", "than sites (4)")):
        rows = [
            f"{number},{label},{eeg_directory}/H S{number} EC.edf"
            for number, label in enumerate(labels.split(), 1)
        ]
        (tmp_path / "data").mkdir(exist_ok=True)
        (tmp_path / "data/subjects.csv").write_text("\n".join(["subject,label,eeg", *rows]))
        assert (
            expected_message
            in run_fedmdd("simulate", tmp_path / "data", "--out", tmp_path / "run", expected_status=1).stderr
        )


def test_help_imports_no_slow_libraries():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *FEDMDD_COMMAND[1:], "--help"], capture_output=True, text=True
    )
    assert "simulate" in result.stdout
    imported_modules = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported_modules
    assert not imported_modules & {"tensorflow", "keras", "numpy", "flwr", "mne", "librosa"}
