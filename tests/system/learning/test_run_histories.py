"""Over any sequence of runs and table edits, nobody whom a model has seen is scored as unseen."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from fedmdd_client.governance import withdrawal
from fedmdd_client.governance.split_assignment import RECORD_FILE_NAME, read_participant_entries
from fedmdd_common.questionnaires import QUESTIONNAIRES
from fedmdd_server.jobs.job import RunRequest
from fedmdd_server.jobs.requests import queue_job
from support.commands import FULL_SIZE
from support.consortium import STUDY, Consortium
from support.federations import create_disconnect_reply, load_run_model, parse_sum_request
from support.jobs import queue_score_job, queue_test_job, queue_warm_start


def mutate_table(table, rng, create_subject, *, permutes_ids):
    """Return a copy of the subject list `table` with one random removal, edit or addition.

    `create_subject` makes the added subjects. With `permutes_ids` an edit may permute the ids, and otherwise
    it may replace a subject's recording. A site never does both, since its subjects would then look like new
    ones.
    """
    table, index = list(table), rng.integers(len(table))
    subject = table[index]
    match rng.integers(8):
        case 0:
            del table[index]
        case 1:
            table[index] = replace(subject, label="HC" if subject.label == "MDD" else "MDD")
        case 2:
            table[index] = replace(subject, phq9=int(rng.integers(28)))
        case 3 | 5 if not permutes_ids:
            table[index] = replace(subject, recording_index=1 - subject.recording_index)
        case 4:
            table[index] = replace(subject, has_audio=not subject.has_audio)
        case 3 | 5:
            table = [
                replace(row, id=other.id) for row, other in zip(table, rng.permutation(table), strict=True)
            ]
        case _:
            label, has_audio = rng.choice(["HC", "MDD"]), bool(rng.integers(2))
            table += [create_subject(str(label), has_audio=has_audio) for _ in range(rng.integers(1, 5))]
    return table


def sample_study_settings(rng):
    target = str(rng.choice(["label", "label", "phq9"]))
    return {
        "seed": int(rng.integers(2**31)),
        "target": target,
        "classes": list(QUESTIONNAIRES[target].bands if target in QUESTIONNAIRES else ("HC", "MDD")),
        "signals": [["eeg"], ["speech"], ["eeg", "speech"]][rng.integers(3)],
        "split": {"test": rng.uniform(0, 0.5), "validation": rng.uniform(0, 0.3)},
        "training": {"within_sites": bool(rng.integers(2))},
    }


def queue_random_job(rng, store, study, training_runs):
    """Queue a random job and return its run. One that needs a model takes it from `training_runs`."""
    job, uses_test_set = (
        rng.choice(["train", "survey", "evaluate", "score", "test", "continue"]),
        bool(rng.integers(2)),
    )
    if job == "survey":
        return queue_job(store, "survey", RunRequest(study), by="test")
    if job == "evaluate":
        return queue_job(
            store,
            "evaluate",
            RunRequest(study),
            {"folds": int(rng.integers(2, 4)), "test": uses_test_set},
            by="test",
        )
    if job == "train" or not training_runs:
        return queue_job(store, "train", RunRequest(study), {"test": uses_test_set}, by="test")
    base_run = rng.choice(training_runs)
    if job == "continue":
        return queue_warm_start(store, load_run_model(base_run), split=dict(study.split))
    if job == "test":
        return queue_test_job(store, base_run.id)
    return queue_score_job(store, load_run_model(base_run), study)


def iterate_history(directory, seed):
    """Execute random jobs, outages, withdrawals and table edits, and yield (consortium, finished run)."""
    rng, consortium, finished_runs = (
        np.random.default_rng(seed),
        Consortium(directory, (18,) * 4),
        [],
    )
    for site in consortium.nodes:
        speech_subjects = [consortium.create_subject(label, has_audio=True) for label in ("HC", "MDD") * 4]
        consortium.write_table(site, consortium.tables[site] + speech_subjects)
    finished_runs.append(consortium.execute_run())
    yield consortium, finished_runs[0]
    for _ in range(16 if FULL_SIZE else 6):
        offline_site, stage = (
            rng.choice([*consortium.nodes, "", ""]),
            rng.choice(["count", "train", "test", "describe", "judge"]),
        )

        def inject_outage(
            site,
            message,
            get_reply,
            offline_site=offline_site,
            stage=stage,
            outages=iter(range(3, 0, -1)),  # noqa: B008
        ):
            request = parse_sum_request(message)
            is_offline = site == offline_site and request and request.stage == stage and next(outages, 0)
            if is_offline:
                return create_disconnect_reply(message)
            return consortium.build_federation().approve_and_retry(site, message, get_reply)

        training_runs = [run for run in finished_runs if run.job.name == "train"]
        run = queue_random_job(
            rng, consortium.server.store, STUDY.copy_with_changes(**sample_study_settings(rng)), training_runs
        )
        if consortium.execute_run(inject_outage, queued_run=run).get_status().state == "finished":
            finished_runs.append(run)
            yield consortium, run
        for site, node in consortium.nodes.items():
            if rng.random() < 0.2:
                withdrawal.forget_subject(
                    node,
                    withdrawal.find_subject_references(node, rng.choice(consortium.tables[site]).id),
                    requested_by="test",
                )
            for _ in range(rng.integers(4)):
                consortium.write_table(
                    site,
                    mutate_table(
                        consortium.tables[site], rng, consortium.create_subject, permutes_ids=site < "c"
                    ),
                )
    # A withdrawal rules out a warm start from an earlier model.
    yield consortium, (run := consortium.execute_run(consortium.build_federation().approve_and_retry))
    base_model = load_run_model(run)
    run = queue_warm_start(consortium.server.store, base_model, split={"test": 0.5})
    yield consortium, consortium.execute_run(consortium.build_federation().approve_and_retry, queued_run=run)


@pytest.mark.parametrize("seed", range(20 if FULL_SIZE else 2))
def test_no_seen_subject_is_ever_a_test_subject_of_the_same_model(tmp_path, seed):
    seen_ids_by_run, checked_count = defaultdict(set), 0
    for consortium, run in iterate_history(tmp_path, seed):
        ids_by_split = defaultdict(set)
        for site, node in consortium.nodes.items():
            true_ids = {row.id: row.true_id for row in consortium.tables[site]}
            if (path := node.get_run_directory(run.id) / RECORD_FILE_NAME).exists():
                for subject_id, entry in read_participant_entries(path).items():
                    ids_by_split[entry["role"]].add(true_ids[subject_id])
        inherited_ids = set().union(*(seen_ids_by_run[run_id] for run_id in run.job.training_run_ids))
        assert not ids_by_split["test"] & inherited_ids
        seen_ids_by_run[run.id] = inherited_ids | ids_by_split["training"] | ids_by_split["validation"]
        checked_count += bool(ids_by_split["test"] and inherited_ids)
    assert checked_count
