"""Fake runs written directly to a store, for states that a real federation is slow to reach."""

import math
import random
import time

from fedmdd_common.config.study import Study
from fedmdd_common.evaluation.summary import Summary
from fedmdd_server.store.events import PhaseStarted, RoundDone, RunStarted, SelectionStep
from fedmdd_server.store.runs import queue_run


def add_fake_sites(home, site_names, **columns):
    """Add an enrolled site without keys for each of `site_names`. `columns` overrides its table row."""
    row = {"state": "enrolled", "release": "0.1.0", "last_seen": time.time()}
    row |= {"certificate_expires": time.time() + 300 * 86_400} | columns
    with home.store.open_transaction():
        for name in site_names:
            home.sites.add(name)
            home.sites.update(name, **row)


def start_fake_run(home, round_count=100, **study_changes):
    """Return a new run of `round_count` rounds in the training stage, with `study_changes` applied."""
    run = queue_run(
        home.store,
        Study().copy_with_changes(federation={"rounds": round_count}).copy_with_changes(**study_changes),
        by="test",
    )
    run.update(state="running", stage="training", started=time.time(), synthetic=True)
    run.record_event(RunStarted())
    run.record_event(PhaseStarted(stage="training"))
    return run


def add_round(run, site_seconds, *, loss=0.5, validation_loss=0.6, absent=None, site_metrics=None):
    """Record a fake completed round of `run`, and increment its round number.

    By site name, `site_seconds` holds the response time, `absent` the condition of a site that missed the
    round, such as "late" or "offline", and `site_metrics` the metrics that the site releases.
    """
    round_number, absent = run.get_status().round + 1, absent or {}
    accuracy = max(1 - validation_loss / 1.5, 0.5)
    run.update(round=round_number)
    round_result = RoundDone(
        round=round_number,
        loss=loss,
        validation={
            "subjects": 20,
            "loss": validation_loss,
            "balanced_accuracy": accuracy,
            "auc": accuracy**0.7,
        },
        seconds=max(site_seconds.values()),
        sites=sorted(site_seconds.keys() - absent.keys()),
        site_seconds=site_seconds,
        absent=absent,
        site_figures=site_metrics or {},
        bytes_to_sites=1000 * len(site_seconds),
        bytes_from_sites=900 * len(site_seconds),
        epsilon=None,
    )
    run.record_event(round_result)


def add_rounds(run, site_names, round_count, *, seed=0):
    """Record `round_count` rounds with a decreasing loss, in which each site drops out 1% of the time."""
    rng = random.Random(seed)
    with run.store.open_transaction():
        for round_index in range(round_count):
            loss = 0.15 + 0.5 * math.exp(-3 * round_index / round_count) + rng.gauss(0, 0.004)
            absent = {name: rng.choice(["late", "offline"]) for name in site_names if rng.random() < 0.01}
            site_seconds = {name: round(rng.uniform(1, 2), 4) for name in site_names}
            add_round(run, site_seconds, loss=loss, validation_loss=0.2 + 0.7 * loss, absent=absent)


def finish_fake_run(run, **summary_changes):
    """Finish `run` with fixed results and a placeholder model, and return its summary.

    `summary_changes` overrides fields of the summary.
    """
    roc = {"false_positive_rate": [0, 0.1, 0.3, 1], "true_positive_rate": [0, 0.7, 0.9, 1]}
    intervals = {"balanced_accuracy": [0.61, 0.93], "auc": [0.68, 0.97]}
    test_metrics = {
        "subjects": 20,
        "loss": 0.4,
        "balanced_accuracy": 0.8,
        "auc": 0.86,
        "intervals": intervals,
    }
    subject_counts = {"training": [30, 30], "validation": [10, 10], "test": [10, 10]}
    rounds = run.list_events(RoundDone)
    summary = {
        "run": run.id,
        "release": "0.1.0",
        "intended_use": "Research.",
        "synthetic": True,
        "model": "bilstm of the study default",
        "classes": run.study.classes,
        "signals": ["eeg"],
        "sites": len(rounds[0].site_seconds),
        "site_names": sorted(rounds[0].site_seconds),
        "subjects": {split: sum(class_counts) for split, class_counts in subject_counts.items()},
        "subjects_by_class": subject_counts,
        "test": test_metrics | {"confusion": [[9, 1], [3, 7]], "roc": [roc, roc]},
        "privacy": {"secure_aggregation": True, "min_sites": 3, "epsilon": None, "delta": None},
        "notes": [],
        "limits": [],
        "study": run.study.model_dump(mode="json"),
        "weights": 1000,
        "temperature": 1,
        "selection": run.list_events(SelectionStep),
        "families": [],
        "rounds": rounds,
    } | summary_changes
    summary = Summary.model_validate(summary)
    run.finish({"summary": summary.model_dump_json().encode(), "model": b"not a model"})
    return summary
