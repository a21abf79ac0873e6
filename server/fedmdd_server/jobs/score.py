"""The jobs that evaluate a finished model: `score` on all unseen subjects, `test` on its run's test set."""

from dataclasses import replace

from fedmdd_common.config.job_registry import get_job_traits
from fedmdd_common.errors import FedmddError
from fedmdd_common.evaluation.accumulator import build_evaluation_result
from fedmdd_common.evaluation.results import Evaluation
from fedmdd_common.evaluation.summary import RunListEntry
from fedmdd_common.models.file import StoredModel
from fedmdd_common.privacy.mechanism import compute_cost, compute_epsilon
from fedmdd_common.statistics.operating_point import LogOddsMoments
from fedmdd_common.statistics.records import HeldOutMetrics
from fedmdd_server.aggregation.federation import Federation
from fedmdd_server.jobs import model_evaluation
from fedmdd_server.jobs.evaluate import EVALUATE, encode_evaluation_results
from fedmdd_server.jobs.job import JobRunner, RunPlan, RunRequest
from fedmdd_server.jobs.train import TRAIN, held_out
from fedmdd_server.store.database import Store
from fedmdd_server.store.events import RetrainingAdvised, StoreRolledBack
from fedmdd_server.store.results import load_result, load_summary
from fedmdd_server.store.runs import (
    INPUT_MODEL_NAME,
    RunRecord,
    count_test_set_evaluations,
    find_run,
    list_runs,
)

_TEST_NOTE_PREFIX = "In the latest test: "


def plan_scoring(store: Store, request: RunRequest) -> RunPlan:
    """Return the plan of a `score` run, which evaluates `request.model` on unseen subjects.

    The plan uses the model's study, with the federation settings, `secure_aggregation`, `min_sites`, `noise`
    and `score_bins` of the requested study. Raises FedmddError if the model was adapted with labelled
    subjects.
    """
    model, requested_study = request.model, request.get_study()
    assert model  # `queue_job` has checked it
    if model.labelled_fingerprints:
        raise FedmddError(
            "The model was adapted with labels. The sites cannot exclude those subjects, and its file has "
            "digests of their recordings. Score it at its hospital with `fedmdd score`."
        )
    study = model.fitted.study.copy_with_changes(signals=model.fitted.signals)
    aggregation_settings = requested_study.privacy.model_dump(
        include={"secure_aggregation", "min_sites", "score_bins"}
        | (set() if study.has_epsilon else {"noise"})
    )
    changes = {
        "privacy": study.privacy.model_copy(update=aggregation_settings),
        "federation": requested_study.federation.model_copy(update={"rounds": 1, "patience": 0}),
    }
    settings = {
        "model_run": model.card.run,
        "ancestors": model.card.training_run_ids[:-1],
        "model_digest": model.compute_digest(),
    }
    return RunPlan(study.model_copy(update=changes), settings, model.to_bytes())


def plan_test(store: Store, request: RunRequest) -> RunPlan:
    """Plan the test-set evaluation of the run `request.model_run_id`, or of the latest finished training run.

    Raises FedmddError if that run does not exist, or has no model or no test set.
    """
    training_run_ids = [
        run.id for run in list_runs(store) if run.state == "finished" and get_job_traits(run.job).trains_model
    ]
    if not (request.model_run_id or training_run_ids):
        raise FedmddError("No run has trained a model yet. Start one with `fedmdd run start --no-test`.")
    content = load_result(
        training_run := find_run(store, request.model_run_id or training_run_ids[-1]), "model"
    )
    model = StoredModel.from_bytes(content, f"The model of run {training_run.id}")
    fitted = model.fitted
    if not fitted.study.split.test:
        raise FedmddError(
            f"Run {training_run.id} has no test subjects: its model was trained without a test split."
        )
    settings = {
        "model_run": training_run.id,
        "ancestors": training_run.job.ancestors,
        "model_digest": model.compute_digest(),
    }
    return RunPlan(fitted.study.copy_with_changes(signals=fitted.signals), settings, content)


def run_score_job(federation: Federation) -> dict[str, bytes]:
    """Evaluate the run's input model on unseen subjects, and return the results to store."""
    run, model = federation.run, _load_input_model(federation)
    run.add_note(
        "Each site excluded the subjects that its records show the model was trained on. "
        "A model that was trained outside this federation has no such records."
    )
    if run.store.list_events(RetrainingAdvised, run=model.card.run):
        run.add_note(RetrainingAdvised().describe(model.card.run, None))
    if model.card.operating_point:
        run.add_note(
            "These predictions use a threshold at even odds. "
            "`fedmdd score` gives those at the model's stored threshold."
        )
    if model.card.synthetic:
        run.add_note("The model was trained on synthetic data: it says nothing about real patients.")
    return encode_evaluation_results(_evaluate_input_model(federation, model))


def run_test_job(federation: Federation) -> dict[str, bytes]:
    """Evaluate a training run's model on its test set, and return the run-list entry as "brief".

    The metrics are written to the model card and the summary of the training run, only once if the run
    resumes.
    """
    run, model, training_run = (
        federation.run,
        _load_input_model(federation),
        _get_training_run(federation.run),
    )
    test_metrics = held_out.compute_test_metrics(federation, model.fitted, model.weights, model.temperature)
    test_moments = held_out.aggregate_log_odds_moments(
        federation, model.fitted, model.weights, model.temperature
    )
    evaluation = (
        None if federation.study.has_epsilon else _evaluate_input_model(federation, model, follows_test=True)
    )
    if evaluation:
        test_metrics = test_metrics.model_copy(
            update={
                "site_only": evaluation.results[0].site_only,
                "abstention_rate": evaluation.results[0].abstention_rate,
            }
        )
    if run.store.get_latest_event(StoreRolledBack):
        run.add_note(
            "The server's directory was once restored, so the card may lack earlier tests and their ε."
        )
    model = StoredModel.from_bytes(load_result(training_run, "model"), "The run's model")
    if test_moments and model.card.held_out and model.card.test_locked:
        # While the test set was locked, the card's moments covered only the validation subjects.
        combined_moments = LogOddsMoments.from_array(test_moments.to_array() + model.card.held_out.to_array())
        model = replace(model, card=model.card.model_copy(update={"held_out": combined_moments}))
    with run.store.open_transaction():
        if not run.load_artifact("card written"):
            _store_test_results(run, training_run, model, test_metrics, evaluation)
            run.save_artifact("card written", b"yes")
    return {
        "brief": RunListEntry(cohort_size=test_metrics.subjects, scores=test_metrics)
        .model_dump_json()
        .encode()
    }


def _store_test_results(
    run: RunRecord,
    training_run: RunRecord,
    model: StoredModel,
    test_metrics: HeldOutMetrics,
    evaluation: Evaluation | None,
) -> None:
    """Update the model card and the summary of `training_run` with the results of the test `run`.

    The notes of an earlier test are replaced, and its metrics become a note. The ε of a model with noise
    grows by that of the test.
    """
    card, privacy = model.card, model.card.privacy
    if privacy.epsilon and privacy.delta:  # each test of a model with noise adds to its privacy cost
        cost = compute_cost(privacy.epsilon, privacy.delta) + run.get_status().privacy_cost
        privacy = privacy.model_copy(update={"epsilon": compute_epsilon(cost, privacy.delta)})
    earlier_test_notes = [f"An earlier test gave {card.format_test_result()}."] if card.test else []
    retained_notes = [note for note in card.notes if not note.startswith(_TEST_NOTE_PREFIX)]
    notes = (
        *retained_notes,
        *earlier_test_notes,
        *(_TEST_NOTE_PREFIX + note for note in run.list_notes() if note not in retained_notes),
    )
    test_evaluation_count = count_test_set_evaluations(run.store)
    test_fields = {"test": test_metrics, "test_locked": False, "test_openings": test_evaluation_count}
    changes = test_fields | {"privacy": privacy, "notes": notes, "held_out": card.held_out}
    training_run.save_artifact("model", replace(model, card=card.model_copy(update=changes)).to_bytes())
    training_run.mark_undelivered()
    summary = load_summary(training_run)
    provenance = summary.provenance and summary.provenance.model_copy(
        update={
            "job": f"{training_run.job.describe()}; tested by run {run.id}",
            "test_openings": test_evaluation_count,
        }
    )
    summary = summary.model_copy(update=changes | {"evaluation": evaluation, "provenance": provenance})
    training_run.save_artifact("summary", summary.model_dump_json().encode())


def _load_input_model(federation: Federation) -> StoredModel:
    """Return the run's input model, with its study replaced by the study that the roster admitted."""
    model = StoredModel.from_bytes(load_result(federation.run, INPUT_MODEL_NAME), "The input model")
    return replace(model, fitted=model.fitted.model_copy(update={"study": federation.study}))


def _evaluate_input_model(
    federation: Federation, model: StoredModel, *, follows_test: bool = False
) -> Evaluation:
    """Evaluate `model` on the sites' subjects, and record a test-set evaluation in the run.

    Returns an `Evaluation` with one result, "saved model". With `privacy.epsilon`, it has no cohort
    description. Otherwise, within-site confounds are added to the run's notes. `follows_test` is passed to
    `evaluate_models`.
    """
    fitted, study, run = model.fitted, federation.study, federation.run
    evaluation_fields = {
        "run": model.card.run,
        "synthetic": run.get_status().synthetic or model.card.synthetic,
    }
    if study.has_epsilon:  # the privacy budget covers only the test stage
        statistics = held_out.aggregate_test_statistics(federation, fitted, model.weights, model.temperature)
        result = build_evaluation_result(statistics, study, "saved model", "federated")
        return model_evaluation.build_run_evaluation(
            federation, None, subjects=result.subjects, results=[result], **evaluation_fields
        )
    cohort, description_total = model_evaluation.aggregate_cohort_description(federation, fitted.signals)
    model_evaluation.add_confound_notes(federation, cohort)
    run.record_test_set_evaluation()
    model_request = model_evaluation.build_evaluation_request(
        federation, fitted, model.weights, model.temperature
    )
    fitted_with_counts = model_evaluation.attach_subject_counts(fitted, description_total).model_copy(
        update={"subjects": fitted.subjects}
    )
    return model_evaluation.evaluate_models(
        federation,
        fitted_with_counts,
        [model_request],
        ["saved model"],
        cohort,
        follows_test=follows_test,
        **evaluation_fields,
    )


def _get_training_run(run: RunRecord) -> RunRecord:
    """Return the run that trained the model that `run` evaluates."""
    assert run.job.model_run
    return RunRecord(run.store, run.job.model_run)


SCORE = replace(EVALUATE, run=run_score_job, plan_run=plan_scoring)
TEST = JobRunner(
    run_test_job,
    lambda run: TRAIN.build_files(_get_training_run(run)),
    lambda run: TRAIN.format_headline(_get_training_run(run)),
    lambda run: TRAIN.render_results(_get_training_run(run)),
    plan_test,
)
