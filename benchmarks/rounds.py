"""Benchmarks of whole federations, each with a server process and a process for each of four sites."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager

from benchmark_support import (
    BASELINE_PYTHON,
    BASELINES_DIRECTORY,
    Comparison,
    get_real_data_directory,
    select_median_comparison,
)
from deployment import (
    compute_median_interval,
    compute_round_seconds,
    deploy_federation,
    start_latency_relay,
    time_run,
)

from fedmdd.synthetic import synthesize
from fedmdd_common.config.job import JobSettings
from fedmdd_common.config.load import load_study
from fedmdd_common.config.study import Study
from fedmdd_common.protocol.wire import reserve_loopback_address
from support.commands import run_fedmdd
from support.federations import create_federation, load_run_model
from support.flower_runtime import start_flower_runtime, write_certificates

ROUND_COUNT = 20
DEFAULT_STUDY = Study().copy_with_changes(federation={"rounds": ROUND_COUNT, "gather_seconds": 600})
# A Bi-LSTM of 1 MB, with no validation.
ONE_MEGABYTE_STUDY = load_study("frontal").copy_with_changes(
    classes=["HC", "MDD"],
    signals=["eeg"],
    model={"units": 144},
    split={"validation": 0},
    federation={"rounds": 100, "average_last": 0, "gather_seconds": 600},
)


def run_baseline(module, *arguments):
    """Run `baselines.<module>` in the baselines' environment, and return its last output line as JSON."""
    command = [BASELINE_PYTHON, "-m", f"baselines.{module}", *map(str, arguments)]
    result = subprocess.run(command, cwd=BASELINES_DIRECTORY.parent, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def run_warm_flower(directory, *, round_trip_seconds=0, **settings):
    """Run baselines/warm_flower.py with `settings`, and return its start time and each round's end time."""
    address = reserve_loopback_address()
    write_certificates(directory, address)
    connection_settings = {
        "address": address,
        "dial": start_latency_relay(address, round_trip_seconds),
        "tls": str(directory),
    }
    return run_baseline("warm_flower", json.dumps(settings | connection_settings))


def create_real_eeg_federation(directory):
    """Return a fedmdd federation on real EEG, and each site's data directory for the baseline."""
    local_federation = create_federation(directory, get_real_data_directory() / "husm-eeg-19", DEFAULT_STUDY)
    return local_federation, [str(node.settings.data) for node in local_federation.nodes]


@contextmanager
def deploy_stub_federation(directory):
    """Deploy nodes that skip training, and yield a function that times a run with secure aggregation.

    The function returns the seconds per round and the number of weights.
    """
    synthesize(directory / "data", subjects=24, eeg_seconds=12, audio_files=0)
    local_federation = create_federation(directory, directory / "data", ONE_MEGABYTE_STUDY)

    def time_rounds():
        run = time_run(local_federation, ONE_MEGABYTE_STUDY, JobSettings(reports=False))[0]
        return compute_round_seconds(run), len(load_run_model(run).weights)

    with deploy_federation(
        local_federation,
        node_command=[sys.executable, BASELINES_DIRECTORY.with_name("stub_training_node.py")],
    ):
        yield time_rounds


def benchmark_end_to_end(directory):
    """Compare the time from process start to a trained model, with a cold cache."""
    data_directory, comparisons, site_directories = (
        get_real_data_directory() / "husm-eeg-19",
        [],
        create_real_eeg_federation(directory)[1],
    )
    for repeat in range(3):
        cold_cache_environment, start = (
            os.environ | {"FEDMDD_CACHE": str(directory / f"cache-{repeat}")},
            time.time(),
        )
        run_fedmdd(
            "simulate",
            data_directory,
            "--sites",
            4,
            "--rounds",
            ROUND_COUNT,
            "--out",
            directory / f"run-{repeat}",
            env=cold_cache_environment,
        )
        fedmdd_seconds, start = time.time() - start, time.time()
        comparisons.append(
            Comparison(
                fedmdd_seconds,
                run_warm_flower(directory, sites=site_directories, rounds=ROUND_COUNT)[-1] - start,
            )
        )
    return {"end-to-end": select_median_comparison(comparisons)}


def benchmark_secure_round(directory):
    """Compare a round of secure aggregation of 1 MB with an unmasked Flower round, both without training."""
    comparisons = []
    with deploy_stub_federation(directory) as time_rounds:
        for _ in range(5):
            fedmdd_seconds, weight_count = time_rounds()
            comparisons.append(
                Comparison(
                    fedmdd_seconds,
                    compute_median_interval(run_warm_flower(directory, weights=weight_count, rounds=100)),
                )
            )
    return {"secure-round": select_median_comparison(comparisons)}


def benchmark_slow_link(directory):
    """Compare a training round over a link with a round-trip time of 50 ms."""
    local_federation, site_directories = create_real_eeg_federation(directory)
    with deploy_federation(local_federation, round_trip_seconds=0.05):
        comparisons = [
            Comparison(
                compute_round_seconds(time_run(local_federation, DEFAULT_STUDY)[0]),
                compute_median_interval(
                    run_warm_flower(
                        directory, round_trip_seconds=0.05, sites=site_directories, rounds=ROUND_COUNT
                    )
                ),
            )
            for _ in range(3)
        ]
    return {"slow-link": select_median_comparison(comparisons)}


def benchmark_private_round(directory):
    """Compare a round with per-subject clipping and noise, which the baseline does in a loop."""
    local_federation, site_directories = create_real_eeg_federation(directory)
    with deploy_federation(local_federation):
        comparisons = [
            Comparison(
                compute_round_seconds(time_run(local_federation, DEFAULT_STUDY)[0]),
                compute_median_interval(
                    run_warm_flower(directory, sites=site_directories, rounds=ROUND_COUNT, private=True)
                ),
            )
            for _ in range(3)
        ]
    return {"private-round": select_median_comparison(comparisons)}


def benchmark_cross_validation(directory):
    """Compare five-fold cross-validation after a warm-up on both sides. fedmdd is timed from queueing."""
    (local_federation, site_directories), job = (
        create_real_eeg_federation(directory),
        JobSettings(name="evaluate", folds=5, baselines=False),
    )
    with deploy_federation(local_federation):
        fedmdd_seconds = [time_run(local_federation, DEFAULT_STUDY, job)[1] for _ in range(4)][1:]
    end_times = run_warm_flower(directory, sites=site_directories, rounds=ROUND_COUNT, folds=6)
    return {"cross-validation": Comparison(sorted(fedmdd_seconds)[1], end_times[-1] - end_times[ROUND_COUNT])}


def benchmark_other_runtimes(directory):
    """Compare a round with SecAgg+ on Flower's runtime and with FLARE's simulator.

    These have no target, since both runtimes mostly wait.
    """
    with deploy_stub_federation(directory) as time_rounds:
        fedmdd_seconds, weight_count = time_rounds()
    result_path = directory / "result.json"
    with start_flower_runtime(directory / "flower", bin_directory=BASELINE_PYTHON.parent) as flower:
        for number in range(1, 5):
            flower.add_node(directory / f"site-{number}")
        flower.wait_until(lambda: all(process.children() for process in flower.processes))
        run_config = f"weights={weight_count} rounds=4 result='{result_path}'"
        flower.run_flwr(
            "run", BASELINES_DIRECTORY / "flower_secagg", "consortium", "--run-config", run_config
        )
        flower.wait_until(lambda: result_path.exists() and result_path.stat().st_size, 3600)
    return {
        "secure-round-secagg": Comparison(
            fedmdd_seconds, compute_median_interval(json.loads(result_path.read_text()))
        ),
        "secure-round-flare": Comparison(
            fedmdd_seconds, compute_median_interval(run_baseline("flare", directory, weight_count, 8))
        ),
    }
