"""Helpers that queue the jobs that take a model."""

from fedmdd_server.jobs.job import RunRequest
from fedmdd_server.jobs.requests import queue_job


def queue_warm_start(store, model, **study_changes):
    """Queue a training run that starts from the weights of `model`, with `study_changes` applied."""
    return queue_job(store, "train", RunRequest(study_changes=study_changes, model=model), by="test")


def queue_score_job(store, model, study):
    """Queue a run that evaluates `model` on unseen subjects."""
    return queue_job(store, "score", RunRequest(study, model=model), by="test")


def queue_test_job(store, run_id):
    """Queue and return a run that evaluates the model of the run `run_id` on its test split.

    A `run_id` of None selects the latest finished training run.
    """
    return queue_job(store, "test", RunRequest(model_run_id=run_id), by="test")
