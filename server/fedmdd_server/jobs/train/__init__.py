"""The `train` job: preprocessing, federated training, calibration and held-out evaluation of a model."""

from dataclasses import replace

from fedmdd_common.reports.training import render_training_findings
from fedmdd_server.aggregation.federation import Federation
from fedmdd_server.jobs.job import JobRunner, RunPlan, RunRequest
from fedmdd_server.jobs.train import cross_validated, held_out, preprocessing, results, warm_start
from fedmdd_server.jobs.train.fitting import fit_model
from fedmdd_server.store.database import Store
from fedmdd_server.store.results import load_summary


def run_train_job(federation: Federation) -> dict[str, bytes]:
    """Train and evaluate a model, and return the "model" and "summary" results to store."""
    if federation.run.job.trains_after_folds:
        return cross_validated.run_cross_validated_training(federation)
    fitted, weights, temperature = fit_model(federation, preprocessing.select_trainable_signals(federation))
    held_out_results = held_out.evaluate_held_out(federation, fitted, weights, temperature)
    fitted = held_out.fit_ood_detector(federation, fitted).copy_with_arrays(held_out_results.class_logits)
    held_out_results = held_out.add_report_results(federation, fitted, weights, temperature, held_out_results)
    return results.build_training_results(federation, fitted, weights, temperature, held_out_results)


def _plan_run(store: Store, request: RunRequest) -> RunPlan:
    run_plan = warm_start.plan_training(store, request)
    if not request.settings.get("folds"):
        return run_plan
    return replace(run_plan, study=cross_validated.build_cross_validated_study(run_plan.study))


TRAIN = JobRunner(
    run_train_job,
    results.build_training_files,
    lambda run: load_summary(run).format_headline(),
    lambda run: render_training_findings(load_summary(run)),
    _plan_run,
)
