"""Measure how the cost of a round scales with the number of sites: `python scaling.py [SITES...]`."""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
from deployment import compute_median_interval

from fedmdd.simulation.workers import Workers
from fedmdd.synthetic import synthesize
from fedmdd_common.config.study import Study
from fedmdd_server.store.events import RoundDone
from fedmdd_server.store.runs import queue_run
from support.commands import wait_until
from support.federations import create_federation, load_run_model, run_server_subprocess

SUBJECTS_PER_SITE = 8


def benchmark_site_count(directory, site_count, round_count):
    """Run the default study over gRPC with `site_count` sites, and print the cost of a round.

    The nodes are threads of a few processes, whose CPU time is divided by `site_count`.
    """
    synthesize(directory / "data", subjects=SUBJECTS_PER_SITE * site_count, eeg_seconds=12, audio_files=0)
    study = Study().copy_with_changes(federation={"rounds": round_count + 1, "gather_seconds": 600})
    local_federation = create_federation(directory, directory / "data", study, site_count=site_count)
    run = queue_run(local_federation.server.store, study, by="benchmark")
    with run_server_subprocess(local_federation) as server, Workers(site_count) as workers:
        workers.start([node.directory for node in local_federation.nodes])
        server_process = psutil.Process(server.pid)

        def measure_cpu_at_round(round_number):
            """Wait for `round_number`, and return (round, server CPU seconds, CPU seconds per site)."""
            wait_until(lambda: run.get_status().round >= round_number or run.has_ended(), 3600)
            node_processes = set(psutil.Process().children(recursive=True)) - {server_process}
            seconds = [sum(process.cpu_times()[:2]) for process in (server_process, *node_processes)]
            return np.array([run.get_status().round, seconds[0], sum(seconds[1:]) / site_count])

        warm_up_usage = measure_cpu_at_round(1)
        measured_round_count, server_seconds, site_seconds = measure_cpu_at_round(round_count) - warm_up_usage
        megabytes = server_process.memory_info().rss / 1e6
        wait_until(run.has_ended, 3600)
    load_run_model(run)
    events = run.store.list_events(RoundDone, run=run.id)
    assert all(len(event.data.sites) == site_count for event in events)
    round_seconds = compute_median_interval([event.time for event in events])
    print(
        f"{site_count:3} sites: {round_seconds:.2f} s per round, "
        f"with CPU time of {site_seconds / measured_round_count:.3f} s per site "
        f"and {server_seconds / measured_round_count:.3f} s at the server ({megabytes:.0f} MB); "
        f"{events[-1].data.bytes_from_sites / site_count / 1e3:.0f} kB from each site",
        flush=True,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch_directory:
        os.environ["FEDMDD_CACHE"] = f"{scratch_directory}/cache"
        for site_count in map(int, sys.argv[1:] or (4, 16, 128, 500)):
            benchmark_site_count(
                Path(scratch_directory, f"{site_count}-sites"), site_count, max(3, 160 // site_count)
            )
