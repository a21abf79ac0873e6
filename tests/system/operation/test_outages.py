"""Real server and node processes under server crashes, long runs and many sites."""

import random
import time

import numpy as np
import psutil
import pytest

from fedmdd.simulation.workers import Workers
from fedmdd.synthetic import synthesize
from fedmdd_server.store.events import PhaseStarted, RoundDone, SiteConnected
from fedmdd_server.store.runs import queue_run
from support.commands import FULL_SIZE, wait_until
from support.federations import (
    FAST_FRONTAL_STUDY,
    FAST_STUDY,
    create_federation,
    load_run_model,
    run_server_subprocess,
    run_subprocess,
)


def measure_memory_at_round(run, round_number, process):
    """Wait until `run` reaches `round_number` or ends, and return the resident memory of `process` in MB."""
    wait_until(lambda: run.get_status().round >= round_number or run.has_ended(), 1800)
    return process.memory_info().rss / 1e6


def test_randomly_killed_server_loses_no_round_and_produces_same_weights(tmp_path, eeg_cohort):
    kill_count = 20 if FULL_SIZE else 5
    study = FAST_STUDY.copy_with_changes(
        federation={"rounds": 10 * kill_count, "strategy": "fedadam", "average_last": 0.9}
    )
    local_federation, rng = create_federation(tmp_path, eeg_cohort, study), random.Random(0)
    store, rounds_at_kill = local_federation.server.store, []
    with Workers(4) as workers:
        workers.start([node.directory for node in local_federation.nodes])
        reference_run = queue_run(store, study, by="test")
        with run_server_subprocess(local_federation):
            wait_until(reference_run.has_ended, 600)
        round_seconds = np.median([event.seconds for event in reference_run.list_events(RoundDone)])
        run = queue_run(store, study, by="test")
        for kill_index in range(kill_count):
            last_event_id, event_type = (
                store.list_events()[-1].id,
                PhaseStarted if kill_index < 2 or kill_index % 2 else RoundDone,
            )
            with run_server_subprocess(local_federation):
                wait_until(
                    lambda last_event_id=last_event_id, event_type=event_type: store.list_events(
                        event_type, run=run.id, after=last_event_id
                    )
                )
                time.sleep(rng.uniform(0, 4 * round_seconds))
                rounds_at_kill.append(run.get_status().round)
            assert run.get_status().round >= rounds_at_kill[-1]
            assert not run.has_ended()
        with run_server_subprocess(local_federation):
            wait_until(run.has_ended, 600)
    assert len(set(rounds_at_kill)) > 1
    assert [event.round for event in run.list_events(RoundDone)] == list(range(1, 10 * kill_count + 1))
    np.testing.assert_array_equal(load_run_model(run).weights, load_run_model(reference_run).weights)


def test_node_stays_connected_with_constant_memory(tmp_path, small_cohort):
    round_count = 200
    study = FAST_STUDY.copy_with_changes(
        model={"units": 32}, federation={"rounds": round_count + 10}, privacy={"min_sites": 1}
    )
    local_federation = create_federation(tmp_path, small_cohort, study, site_count=1)
    run = queue_run(local_federation.server.store, study, by="test")
    with (
        run_server_subprocess(local_federation),
        run_subprocess(
            "node", "start", "--home", local_federation.nodes[0].directory, log_path=tmp_path / "log"
        ) as node_process,
    ):
        early_megabytes, late_megabytes = (
            measure_memory_at_round(run, round_number, psutil.Process(node_process.pid))
            for round_number in (20, round_count)
        )
        wait_until(run.has_ended)
    print(
        f"Node memory: {early_megabytes:.1f} MB at round 20, {late_megabytes:.1f} MB at round {round_count}"
    )
    load_run_model(run)
    assert len(local_federation.server.store.list_events(SiteConnected)) == 1
    # Leaking each round's weights and masked vector would add 50 MB.
    assert late_megabytes - early_megabytes < 10


@pytest.mark.parametrize("site_count", [100 if FULL_SIZE else 24])
def test_server_memory_is_constant_with_many_sites(tmp_path, site_count):
    synthesize(tmp_path / "data", subjects=site_count, eeg_seconds=12, audio_files=0)
    study = FAST_FRONTAL_STUDY.copy_with_changes(
        model={"units": 32}, federation={"rounds": 20}, privacy={"secure_aggregation": False}
    )
    local_federation = create_federation(tmp_path, tmp_path / "data", study, site_count=site_count)
    run = queue_run(
        local_federation.server.store, study.copy_with_changes(federation={"gather_seconds": 300}), by="test"
    )
    with Workers(site_count) as workers, run_server_subprocess(local_federation) as server_process:
        workers.start([node.directory for node in local_federation.nodes])
        early_megabytes, late_megabytes = (
            measure_memory_at_round(run, round_number, psutil.Process(server_process.pid))
            for round_number in (5, 20)
        )
        wait_until(run.has_ended)
    round_seconds = np.median([event.seconds for event in run.list_events(RoundDone)])
    print(
        f"{site_count} sites: {round_seconds:.2f} s per round; "
        f"server memory {early_megabytes:.0f} MB at round 5, {late_megabytes:.0f} MB at round 20"
    )
    assert [len(event.sites) for event in run.list_events(RoundDone)] == [site_count] * 20
    round_megabytes = run.list_events(RoundDone)[-1].bytes_from_sites / 1e6
    # Leaking the replies would add 15 times `round_megabytes`.
    assert late_megabytes - early_megabytes < 4 * round_megabytes + 5
