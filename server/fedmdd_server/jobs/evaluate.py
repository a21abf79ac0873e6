"""The `evaluate` job: cross-validation of a study and its baselines, by subject or by site."""

from functools import partial

from fedmdd_common.errors import FedmddError
from fedmdd_common.evaluation.permutation import PermutationTest, find_permutation_obstacle
from fedmdd_common.evaluation.results import Evaluation
from fedmdd_common.evaluation.summary import RunListEntry
from fedmdd_common.jobs.stages.evaluation import PERMUTATION
from fedmdd_common.jobs.stages.vector import FieldValues
from fedmdd_common.protocol.messages import Request
from fedmdd_common.reports.evaluation import build_evaluation_files, render_evaluation
from fedmdd_common.reports.evaluation_tables import format_heading
from fedmdd_common.statistics.records import format_headline_metrics, format_metrics_summary
from fedmdd_common.tasks import get_task
from fedmdd_server.aggregation.federation import Federation
from fedmdd_server.aggregation.folds import FoldFederation, run_folds_concurrently
from fedmdd_server.jobs import cross_validation, model_evaluation
from fedmdd_server.jobs.job import JobRunner, RunPlan, RunRequest
from fedmdd_server.jobs.train import held_out, preprocessing
from fedmdd_server.jobs.train.fitting import fit_model
from fedmdd_server.store.database import Store
from fedmdd_server.store.results import load_result
from fedmdd_server.store.runs import RunRecord


def run_evaluate_job(federation: Federation) -> dict[str, bytes]:
    """Train every fold's models, evaluate them on the held-out subjects, and return the results to store."""
    run, job, study = federation.run, federation.run.job, federation.study
    fitted = preprocessing.select_trainable_signals(federation)
    cohort, description_total = model_evaluation.aggregate_cohort_description(federation, fitted.signals)
    model_evaluation.add_confound_notes(federation, cohort)
    if job.test and study.split.test:
        run.record_test_set_evaluation()
    if study.has_epsilon:
        run.add_note(
            "All folds share privacy.epsilon, so each model has more noise than one trained with the "
            "whole budget."
        )
    train_fold = partial(_train_fold, description_total)
    requests = run_folds_concurrently(
        federation, federation.roster.proposal.list_evaluated_fits(), train_fold
    )
    fitted = model_evaluation.attach_subject_counts(fitted, description_total)
    evaluation = cross_validation.evaluate_fold_models(federation, fitted, list(requests.values()), cohort)
    if not job.permutations:
        return encode_evaluation_results(evaluation)
    aucs = []
    for permutation in range(1 + job.permutations):
        fits = federation.roster.proposal.list_permutation_fits(permutation)
        if permutation:
            requests = run_folds_concurrently(federation, fits, train_fold)
        total = federation.aggregate_cached(
            PERMUTATION, fitted, round=permutation, models=[requests[fit] for fit in fits]
        )
        statistics = get_task(study).released_statistics.from_total(total, study, total.noise_stds)
        aucs.append(0.5 if (auc := statistics.compute_validation_metrics().auc) is None else auc)
    model_evaluation.add_noise_note(federation)
    changes = {"permutation_test": PermutationTest.from_aucs(aucs[0], aucs[1:]), "notes": run.list_notes()}
    return encode_evaluation_results(evaluation.model_copy(update=changes))


def plan_evaluation(store: Store, request: RunRequest) -> RunPlan:
    """Return the plan of an `evaluate` run. Raises FedmddError if its permutation test is impossible."""
    study = request.get_study()
    if request.settings.get("permutations") and (obstacle := find_permutation_obstacle(study)):
        raise FedmddError(f"The run cannot start, because {obstacle}")
    return RunPlan(study)


def _train_fold(description_total: FieldValues, fold: FoldFederation) -> Request:
    """Fit the model or demographic baseline of `fold`, and return the request that evaluates it."""
    if fold.fit.kind == "control":
        return cross_validation.fit_demographic_baseline(fold, description_total)
    fitted, weights, temperature = fit_model(fold, cross_validation.create_fold_study(fold))
    if fold.fit.kind == "own" and not fold.fit.permutation:
        fitted = held_out.fit_ood_detector(fold, fitted)
    return model_evaluation.build_evaluation_request(fold, fitted, weights, temperature, fold.fit)


def encode_evaluation_results(evaluation: Evaluation) -> dict[str, bytes]:
    """Return `evaluation` as JSON under "evaluation", and its run-list entry under "brief".

    The entry has the subject count and the metrics of the first model.
    """
    brief = RunListEntry(cohort_size=evaluation.subjects, scores=evaluation.results[0])
    return {"evaluation": evaluation.model_dump_json().encode(), "brief": brief.model_dump_json().encode()}


def load_evaluation(run: RunRecord) -> Evaluation:
    """Return the stored evaluation of `run`. Raises FedmddError if it is missing or has a newer format."""
    return Evaluation.from_bytes(load_result(run, "evaluation"), f"The evaluation of run {run.id}")


def format_run_headline(run: RunRecord) -> str:
    """Return a heading and one line of metrics for each model that `run` evaluated."""
    evaluation = load_evaluation(run)
    lines = [f"{result.model}: {format_metrics_summary(result)}" for result in evaluation.results]
    lines += [
        f"{difference.first} minus {difference.second}: {text}"
        for difference in evaluation.differences
        if (text := format_headline_metrics(difference))
    ]
    lines += [evaluation.permutation_test.describe()] if evaluation.permutation_test else []
    return "\n".join([format_heading(evaluation), *lines])


EVALUATE = JobRunner(
    run_evaluate_job,
    lambda run: build_evaluation_files(load_evaluation(run)),
    format_run_headline,
    lambda run: render_evaluation(load_evaluation(run)),
    plan_evaluation,
)
