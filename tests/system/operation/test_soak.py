"""Soak test: jobs give the same results under process kills, pauses, full disks and slow links as without."""

import random
import time

import numpy as np
import pytest

from fedmdd_client.governance.audit import AuditLog
from fedmdd_client.governance.ledger import Ledger
from fedmdd_client.governance.policy import load_policy, write_policy
from fedmdd_common.config.job import JobSettings
from fedmdd_common.privacy.mechanism import compute_study_cost
from fedmdd_server.store.runs import get_pending_deliveries
from support.commands import FULL_SIZE, wait_until
from support.deployment import Deployment
from support.federations import load_run_model, read_exported_json
from support.tcp_relay import TcpRelay

JOBS = [
    ("train", {"federation": {"rounds": 150, "strategy": "fedadam"}}),
    (JobSettings(name="evaluate", folds=2), {"federation": {"rounds": 25}}),
    ("train", {"federation": {"rounds": 15}, "privacy": {"epsilon": 1}}),
    ("survey", {}),
]
FAULTS = ("kill", "pause", "full disk", "slow link")


def inject_fault(deployment: Deployment, relays, fault, process_name, rng):
    """Apply `fault`, one of `FAULTS`, to the process `process_name`, and then undo it.

    A killed process is started again at once. A pause, a full disk or a slow link lasts 0.5 to 3 s, sampled
    with `rng`. `relays` holds the TCP relay of each site; a slow link of the server throttles that of "east".
    """
    duration_seconds = rng.uniform(0.5, 3)
    if fault == "kill":
        deployment.kill(process_name)
        deployment.start(process_name)
    elif fault == "pause":
        deployment.processes[process_name].suspend()
        time.sleep(duration_seconds)
        deployment.processes[process_name].resume()
    elif fault == "full disk":
        node = deployment.nodes.get(process_name)
        max_file_bytes = (node.directory / "audit.jsonl").stat().st_size + rng.randrange(600) if node else 0
        with deployment.simulate_full_disk(process_name, max_file_bytes):
            time.sleep(duration_seconds)
    else:
        relay = relays.get(process_name, relays["east"])
        relay.rate = 15_000
        time.sleep(duration_seconds)
        relay.rate = None


def get_deterministic_result(run):
    """Return the weights or reported results of `run`, or None for private training, which adds noise."""
    if run.job.name == "train":
        return None if run.study.has_epsilon else load_run_model(run).weights
    document = read_exported_json(run, "survey.json" if run.job.is_dry_run else "evaluation.json")
    return [document.get(key) for key in ("cohort", "results", "differences")]


@pytest.mark.parametrize("seed", range(2 if FULL_SIZE else 1))
def test_results_audit_logs_and_ledgers_are_correct_after_faults(tmp_path, seed):
    rng = random.Random(seed)
    with Deployment(tmp_path) as deployment:
        relays = {
            name: deployment.enter_context(TcpRelay(node.settings.address))
            for name, node in deployment.nodes.items()
        }
        for name, node in deployment.nodes.items():
            node.save_settings(node.settings.model_copy(update={"address": relays[name].address}))
            # A simulation seeds its noise, so that two runs of one study can be compared.
            write_policy(
                node.policy_file, load_policy(node.policy_file).model_copy(update={"simulation": True})
            )
        deployment.start()
        reference_runs = [
            deployment.wait_for_success(deployment.submit_run(job, **overrides)) for job, overrides in JOBS
        ]
        process_names = ("server", "east", "north") if FULL_SIZE else ("server", "east")
        faults = [(fault, name) for fault in FAULTS for name in process_names] * (3 if FULL_SIZE else 1)
        fault_count = len(faults)
        faults, faulted_runs = rng.sample(faults, fault_count), []
        while faults or len(faulted_runs) % len(JOBS):
            job, overrides = JOBS[len(faulted_runs) % len(JOBS)]
            faulted_runs.append(run := deployment.submit_run(job, **overrides))
            for _ in range(3):
                last_round = run.get_status().round
                wait_until(
                    lambda run=run, last_round=last_round: (
                        run.get_status().round > last_round or run.job.is_dry_run or run.has_ended()
                    )
                )
                if faults and not run.has_ended():
                    inject_fault(deployment, relays, *faults.pop(), rng)
            deployment.wait_for_success(run)
        wait_until(lambda: not get_pending_deliveries(deployment.store))
        assert all(process.poll() is None for process in deployment.processes.values())

    print(f"{len(faulted_runs)} runs with {fault_count} injected faults")
    for index, run in enumerate(faulted_runs):
        assert not run.list_restarts()
        np.testing.assert_equal(
            get_deterministic_result(run), get_deterministic_result(reference_runs[index % len(JOBS)])
        )
    private_runs = [run for run in reference_runs + faulted_runs if run.study.has_epsilon]
    for name, node in deployment.nodes.items():
        assert "Traceback" not in deployment.read_log(name) + deployment.read_log("server")
        released_rounds = {
            (entry.get("run"), entry.get("round"))
            for entry in AuditLog(node.directory).read_entries()
            if entry["event"] == "release"
        }
        assert {
            (run.id, round_index + 1) for run in faulted_runs for round_index in range(run.get_status().round)
        } <= released_rounds
        costs = [Ledger(node.directory).get_shared_cost(run.id) for run in private_runs]
        assert all(
            0 < cost <= compute_study_cost(run.study) * (1 + 1e-9)
            for cost, run in zip(costs, private_runs, strict=True)
        )
        assert costs == pytest.approx([run.get_status().privacy_cost for run in private_runs])
