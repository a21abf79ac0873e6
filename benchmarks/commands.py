"""Time each command and API call on synthetic data: `python commands.py [small] [modma] [tenfold]`."""

import json
import os
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from deployment import deploy_federation

import fedmdd
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.storage.files import is_locked
from support.commands import FEDMDD_COMMAND, wait_until
from support.federations import create_federation, run_server_subprocess
from support.large_cohorts import MODMA_SIZE, replicate_cohort

COHORT_SIZES = {"small": {"subjects": 32, "audio_files": 1}, "modma": MODMA_SIZE, "tenfold": MODMA_SIZE}


def measure_process_tree_memory(process):
    """Return the bytes of memory of `process` and its descendants, with shared pages counted once (PSS)."""
    with suppress(psutil.Error):
        return sum(member.memory_full_info().pss for member in (process, *process.children(recursive=True)))
    return 0


def time_command(title, *arguments, ready_text=None):
    """Run `fedmdd` with `arguments`, and print its wall time and peak memory under `title`.

    A long-running command is timed until it prints `ready_text`, and then terminated.
    """
    start, peak_bytes, last_sample_seconds = time.perf_counter(), 0, 0
    with tempfile.NamedTemporaryFile() as output:
        process = psutil.Popen([*FEDMDD_COMMAND, *map(str, arguments)], stdout=output, stderr=output)
        read_output = Path(output.name).read_text
        while process.poll() is None and not (ready_text and ready_text in read_output()):
            time.sleep(0.01)
            # Sampling a large process's memory is slow, so the interval grows exponentially, up to 1 s.
            if (seconds := time.perf_counter() - start) > min(
                1.3 * last_sample_seconds, last_sample_seconds + 1
            ):
                peak_bytes, last_sample_seconds = (
                    max(peak_bytes, measure_process_tree_memory(process)),
                    seconds,
                )
        assert process.returncode == (None if ready_text else 0), read_output()
        with suppress(psutil.NoSuchProcess):
            process.terminate()
        process.wait()
    print(f"  {title:34} {seconds:6.1f} s {peak_bytes / 1e6:6.0f} MB", flush=True)


def time_api_call(title, function, *arguments, **keywords):
    """Call `function`, print its wall time under `title`, and return its result."""
    start = time.perf_counter()
    result = function(*arguments, **keywords)
    print(f"  {title:34} {time.perf_counter() - start:7.2f} s", flush=True)
    return result


def time_simulation(title, data_directory, output_directory, study_text):
    """Time `fedmdd simulate` with the TOML `study_text`, and print the time and traffic of its last round."""
    (study_path := output_directory.with_suffix(".toml")).write_text(study_text)
    time_command(title, "simulate", data_directory, "--out", output_directory, "--study", study_path)
    last_round = json.loads((output_directory / "summary.json").read_text())["rounds"][-1]
    kilobytes_per_site = last_round["bytes_from_sites"] / 4e3
    print(f"    per round: {last_round['seconds']:.2f} s, {kilobytes_per_site:.0f} kB per site", flush=True)


def time_all_commands(directory, data_directory):
    """Time every command and API call on `data_directory`, with outputs and caches under `directory`."""
    os.environ["FEDMDD_CACHE"], run_directory = str(directory / "cache"), directory / "run"
    time_command("--help", "--help")
    time_command("data check, cold", "data", "check", data_directory)
    time_command("data check, cached", "data", "check", data_directory)
    time_simulation("simulate", data_directory, run_directory, "# defaults")
    time_simulation("simulate with privacy", data_directory, directory / "private", "[privacy]\nepsilon = 3")
    time_simulation(
        "simulate with the attention CNN",
        data_directory,
        directory / "cnn",
        "[model]\nencoder = 'attention-cnn'",
    )
    time_command("evaluate", "evaluate", data_directory, "--out", directory / "scores")
    time_command("data split", "data", "split", data_directory, "--sites", 4, "--out", directory / "shards")
    shutil.rmtree(directory / "shards")
    time_model_commands(directory, data_directory, run_directory)
    time_python_api(directory, data_directory, run_directory)
    time_federation_commands(directory, data_directory)
    time_command(
        "reproduce, 2 rounds", "reproduce", data_directory, "--rounds", 2, "--out", directory / "papers"
    )
    os.environ["FEDMDD_CACHE"] = str(directory / "cold")
    eeg_paths = [
        subject.recordings["eeg"][0]
        for subject in read_cohort(data_directory).subjects
        if "eeg" in subject.recordings
    ]
    time_command("predict, one EEG, cold", "predict", run_directory, "--eeg", eeg_paths[0])
    time_command(
        "predict --explain",
        "predict",
        run_directory,
        "--eeg",
        eeg_paths[0],
        "--explain",
        directory / "page.html",
    )
    time_api_call("Model.predict, one EEG, cold", fedmdd.load_model(run_directory).predict, eeg=eeg_paths[1])


def time_python_api(directory, data_directory, run_directory):
    """Time the Python API, except `evaluate`, `reproduce` and `score`, whose start-up cost is negligible."""
    eeg_path = time_api_call("check", fedmdd.check, data_directory).people[0].subject.recordings["eeg"][0]
    time_api_call("load_study", fedmdd.load_study)
    time_api_call("simulate", fedmdd.simulate, data_directory, out=directory / "api")
    time_api_call("split", fedmdd.split, data_directory, sites=4, out=directory / "shards")
    shutil.rmtree(directory / "shards")
    time_api_call("adapt", fedmdd.adapt, run_directory, data_directory, out=directory / "api-adapted.fedmdd")
    time_api_call(
        "threshold", fedmdd.threshold, run_directory, sensitivity=0.9, out=directory / "api-threshold.fedmdd"
    )
    model = time_api_call("load_model", fedmdd.load_model, run_directory)
    time_api_call("Model.predict_folder", model.predict_folder, data_directory)
    time_api_call("Model.windows", model.windows, eeg=eeg_path)
    time_api_call("Model.to_keras", model.to_keras)


def time_model_commands(directory, data_directory, run_directory):
    """Time the commands that use the trained model in `run_directory`."""
    time_command("predict, the directory", "predict", run_directory, data_directory)
    time_command("card", "card", run_directory)
    time_command(
        "threshold", "threshold", run_directory, "--sensitivity", 0.9, "--out", directory / "threshold.fedmdd"
    )
    time_command("adapt", "adapt", run_directory, data_directory, "--out", directory / "adapted.fedmdd")
    time_command("score", "score", run_directory, data_directory)
    time_command("dashboard, until it serves", "dashboard", run_directory, ready_text="http://")


def time_federation_commands(directory, data_directory):
    """Time the commands of a deployed federation. The memory excludes the server and its four nodes."""
    local_federation = create_federation(directory, data_directory, Study())
    server_option, node_option = (
        ("--home", local_federation.server.directory),
        ("--home", local_federation.nodes[0].directory),
    )
    with run_server_subprocess(local_federation):
        wait_until(lambda: is_locked(local_federation.server.directory))
        time_command("node start, until connected", "node", "start", *node_option, ready_text="Connected")
    with deploy_federation(local_federation):
        time_command("run survey", "run", "survey", "--wait", *server_option)
        time_command("run evaluate", "run", "evaluate", "--no-test", "--wait", *server_option)
        time_command("run start", "run", "start", "--no-test", "--wait", *server_option)
        time_command("run test", "run", "test", *server_option)
        time_command("run export", "run", "export", "--out", directory / "paper", *server_option)
        time_command("run score", "run", "score", directory / "paper/model.fedmdd", "--wait", *server_option)
        time_command("server backup", "server", "backup", "--out", directory / "backup.zip", *server_option)
        time_command("node audit", "node", "audit", *node_option)
        time_api_call(
            "train",
            fedmdd.train,
            home=local_federation.server.directory,
            test=False,
            out=directory / "trained",
        )
        first_subject, second_subject = read_cohort(local_federation.nodes[0].settings.data).subjects[:2]
        time_command("node forget", "node", "forget", first_subject.id, "--yes", *node_option)
        time_api_call("forget", fedmdd.forget, second_subject.id, home=local_federation.nodes[0].directory)


for size_name in sys.argv[1:] or COHORT_SIZES:
    with tempfile.TemporaryDirectory() as scratch_directory:
        cohort_directory = Path(scratch_directory, "data")
        fedmdd.synthesize(cohort_directory, **COHORT_SIZES[size_name])
        if size_name == "tenfold":
            cohort_directory = replicate_cohort(cohort_directory, Path(scratch_directory, "tenfold"), 10)
            shutil.rmtree(Path(scratch_directory, "data"))
        print(f"{size_name}: {len(read_cohort(cohort_directory).subjects)} synthetic subjects", flush=True)
        time_all_commands(Path(scratch_directory), cohort_directory)
