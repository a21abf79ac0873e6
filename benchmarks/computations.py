"""Benchmarks of single computations. fedmdd and the baseline alternate, so that both see the same load."""

import json
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import soundfile
from benchmark_support import BASELINE_PYTHON, Comparison, get_real_data_directory, select_worst_comparison
from deployment import compute_median_interval, deploy_federation, time_run

from fedmdd.synthetic import synthesize
from fedmdd_common.config.job import JobSettings
from fedmdd_common.config.load import load_study
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.datasets.prepare import prepare_cohort
from fedmdd_common.signals.eeg.settings import TEN_TWENTY_CHANNELS
from fedmdd_server.store.events import SelectionStep
from support.federations import create_federation
from support.large_cohorts import MODMA_SIZE

WORKER_SCRIPT = Path(__file__).with_name("worker.py")


def compare_workload(input_directory, workload, repeat_count, *, baseline_suffixes=("",), call_count=6):
    """Time `workload` in a fedmdd worker and in a baseline worker for each of `baseline_suffixes`.

    The workers alternate `repeat_count` times, with `call_count` calls each. A workload that is called once
    warms up by itself. Return the `Comparison` of the median times with the fastest
    baseline, then the values that fedmdd's calls returned, and those of the first baseline.
    """
    commands = [
        (sys.executable, "fedmdd_workloads", workload),
        *((BASELINE_PYTHON, "baselines.workloads", workload + suffix) for suffix in baseline_suffixes),
    ]
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        workers = [
            stack.enter_context(
                subprocess.Popen([python, WORKER_SCRIPT, module, name, input_directory], **pipes)
            )
            for python, module, name in commands
        ]

        def time_one_call(worker):
            print(file=worker.stdin)
            return json.loads(worker.stdout.readline())

        # Each repeat discards its first call, during which code compiles and the other workers' idle threads
        # stop spinning.
        results_by_worker = [[], *([] for _ in baseline_suffixes)]
        for _ in range(repeat_count):
            for worker, results in zip(workers, results_by_worker, strict=True):
                results += [time_one_call(worker) for _ in range(call_count)][call_count > 1 :]
    fedmdd_seconds, *baseline_seconds = (
        np.median([seconds for seconds, _ in results]) for results in results_by_worker
    )
    fedmdd_values, baseline_values = ([value for _, value in results] for results in results_by_worker[:2])
    return Comparison(fedmdd_seconds, min(baseline_seconds)), fedmdd_values, baseline_values


def benchmark_bilstm(input_directory):
    """Compare one local epoch of 64 subjects for each preset and signal, and report the lowest speedup."""
    comparisons = {}
    for preset in ("default", "gupta-2024"):
        study = load_study(preset)
        if preset == "default":
            study = study.copy_with_changes(eeg={"channels": TEN_TWENTY_CHANNELS})
        (input_directory / f"{preset}.json").write_text(study.model_dump_json())
        for signal in ("eeg", "speech"):
            shape = (
                64,
                study.training.windows_per_subject,
                study.get_frame_count(signal),
                len(study.get_feature_names(signal)),
            )
            if preset == "default" or signal == "eeg":  # both signals of gupta-2024 have the same shape
                windows = np.random.default_rng(0).standard_normal(shape, np.float32)
                np.savez(input_directory / f"{preset}.npz", windows=windows, labels=np.arange(64) % 2)
                workload = f"bilstm_{preset.removesuffix('-2024')}"
                comparisons[f"{preset} {signal}"] = compare_workload(
                    input_directory, workload, 3, baseline_suffixes=("", "_xla")
                )[0]
    return {"bilstm": select_worst_comparison(comparisons)}


def benchmark_speech(input_directory):
    """Compare feature extraction, the pretrained encoder and NLMS denoising on 7 s of real speech."""
    audio_paths = sorted((get_real_data_directory() / "read-speech/audio").glob("*/*"))[:5]
    voice = np.concatenate([soundfile.read(audio_path, dtype="float32")[0] for audio_path in audio_paths])
    np.save(input_directory / "voice.npy", voice[: 7 * 16_000])
    return {
        "speech-features": compare_and_check_sizes(input_directory, "speech_features", 10),
        "speech-embedding": compare_and_check_sizes(input_directory, "speech_embedding", 3),
        "nlms": compare_workload(input_directory, "nlms", 2)[0],
    }


def benchmark_eeg(input_directory):
    """Compare feature extraction from 20 synthetic minutes of EDF and text, and report the lower speedup."""
    for file_name, options in (("eeg.txt", {}), ("eeg.edf", {"hospitals": 1})):
        synthesize(
            data_directory := input_directory / f"data-{file_name}",
            subjects=2,
            eeg_seconds=1200,
            audio_files=0,
            **options,
        )
        shutil.copy(read_cohort(data_directory).subjects[0].recordings["eeg"][0], input_directory / file_name)
    return {
        "eeg-features": select_worst_comparison(
            {
                file_format: compare_and_check_sizes(input_directory, f"eeg_{file_format}", 3)
                for file_format in ("edf", "text")
            }
        )
    }


def benchmark_cold_cohort(input_directory):
    """Compare the way from files to features for a synthetic cohort of MODMA's size, with an empty cache."""
    synthesize(input_directory / "data", **MODMA_SIZE)
    write_recording_list(input_directory, [input_directory / "data"])
    return {"cold-cohort": compare_and_check_sizes(input_directory, "cold_cohort", 1, call_count=1)}


def benchmark_biomarkers(input_directory):
    """Compare the biomarker panel of 54 subjects' real EEG and 32 subjects' real speech, uncached."""
    write_recording_list(
        input_directory, [get_real_data_directory() / name for name in ("husm-eeg-19", "read-speech")]
    )
    return {"biomarkers": compare_and_check_sizes(input_directory, "biomarkers", 1, call_count=3)}


def write_recording_list(input_directory, data_directories):
    """Write recordings.json, which has each subject's paths by signal for each of `data_directories`."""
    recordings = {
        str(directory): [subject.recordings for subject in read_cohort(directory).subjects]
        for directory in data_directories
    }
    (input_directory / "recordings.json").write_text(json.dumps(recordings, default=str))


def compare_and_check_sizes(input_directory, workload, repeat_count, **options):
    """Return the `Comparison` for `workload`, and assert that both sides return the same output sizes."""
    comparison, fedmdd_sizes, baseline_sizes = compare_workload(
        input_directory, workload, repeat_count, **options
    )
    assert fedmdd_sizes == baseline_sizes
    return comparison


def benchmark_kwho(input_directory):
    """Compare one feature-selection iteration on the speech features of 55 synthetic subjects.

    fedmdd's iteration is a secure aggregation over four sites. The baseline runs on pooled data.
    """
    search_settings = {"population": 30, "iterations": 10}
    study = load_study("kwho-cnn").copy_with_changes(
        signals=["speech"],
        speech={"vtln": False, "augmented_copies": 0},
        selection=search_settings,
        model={"encoder": "linear"},
        federation={"rounds": 1},
    )
    synthesize(input_directory / "data", subjects=55, eeg_seconds=4, audio_files=1)
    local_federation = create_federation(input_directory, input_directory / "data", study)
    with deploy_federation(local_federation):
        run = time_run(local_federation, study, JobSettings(reports=False))[0]
    fedmdd_seconds = compute_median_interval(
        [event.time for event in run.store.list_events(SelectionStep, run=run.id)]
    )

    subjects = prepare_cohort(read_cohort(input_directory / "data"), run.study).subjects
    features = np.array([prepared.windows["speech"].mean(axis=(0, 1)) for prepared in subjects])
    np.savez(
        input_directory / "subjects.npz",
        rows=(features - features.mean(axis=0)) / (features.std(axis=0) + 1e-9),
        labels=[prepared.label for prepared in subjects],
    )
    (input_directory / "search.json").write_text(json.dumps(search_settings))
    command = [BASELINE_PYTHON, WORKER_SCRIPT, "baselines.workloads", "kwho", input_directory]
    stdout = subprocess.run(command, input="\n\n", stdout=subprocess.PIPE, text=True, check=True).stdout
    return {"kwho": Comparison(fedmdd_seconds, json.loads(stdout.splitlines()[-1])[1])}
