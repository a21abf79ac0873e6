"""Training on every subject, with the metrics and the calibration of a cross-validation.

The model of all subjects has no held-out subjects of its own. So its ensemble weights, temperature,
threshold and out-of-distribution limits come from the folds' held-out subjects. A fold is calibrated on the
held-out subjects of the other folds, so that no subject's label selects the model that predicts them.
"""

from dataclasses import replace
from functools import partial

from fedmdd_common.config.cross_validation import FoldFit
from fedmdd_common.config.study import Study
from fedmdd_common.errors import FedmddError
from fedmdd_common.evaluation.results import Result
from fedmdd_common.jobs.stages import held_out as stages
from fedmdd_common.jobs.stages.evaluation import LOG_ODDS_MOMENTS
from fedmdd_common.jobs.stages.stage import Stage
from fedmdd_common.jobs.stages.vector import FieldValues
from fedmdd_common.protocol.messages import Request
from fedmdd_common.statistics.records import CohortMetrics, HeldOutMetrics
from fedmdd_common.tasks import get_task
from fedmdd_server.aggregation.federation import Federation, Total
from fedmdd_server.aggregation.folds import FoldFederation, run_folds_concurrently
from fedmdd_server.jobs import cross_validation, model_evaluation
from fedmdd_server.jobs.train import held_out, preprocessing, results
from fedmdd_server.jobs.train.fitting import fit_weights

_Models = dict[FoldFit, Request]  # each model, as the request that evaluates it


def build_cross_validated_study(study: Study) -> Study:
    """Return `study` without held-out splits. Raises FedmddError if it needs what those cannot give."""
    if study.has_epsilon:
        raise FedmddError(
            "A study with privacy.epsilon has no budget for calibration, so it cannot be trained with "
            "--cross-validate. Use `fedmdd run evaluate`, and then `fedmdd run start`."
        )
    if study.federation.patience:
        raise FedmddError(
            "--cross-validate trains on every subject, so there are none for early stopping. "
            "Set federation.patience = 0."
        )
    return study.copy_with_changes(split={"validation": 0, "test": 0})


def run_cross_validated_training(federation: Federation) -> dict[str, bytes]:
    """Train the folds and the model of all subjects, and return the "model" and "summary" results."""
    fitted = preprocessing.select_trainable_signals(federation)
    cohort, description_total = model_evaluation.aggregate_cohort_description(federation, fitted.signals)
    model_evaluation.add_confound_notes(federation, cohort)
    federation.run.record_test_set_evaluation()
    fits = list(federation.roster.proposal.fold_studies)
    models = run_folds_concurrently(federation, fits, partial(_train_fold, description_total))
    models = _calibrate_models(federation, models)
    own_models = {fit: model for fit, model in models.items() if fit.kind == "own"}
    ablation_totals = _aggregate_folds(federation, stages.ABLATION, own_models)
    models |= _fit_ood_limits(federation, models)
    final_model = models.pop(fits[-1])
    evaluation = cross_validation.evaluate_fold_models(
        federation,
        model_evaluation.attach_subject_counts(fitted, description_total),
        list(models.values()),
        cohort,
    )
    fitted, weights, temperature = final_model.fitted, final_model.required_array, final_model.temperature
    held_out_results = held_out.build_ablation_results(
        fitted,
        _sum_first_repeat(ablation_totals),
        _get_card_metrics(evaluation.results[0]),
        federation.run.job.folds,
    )
    if get_task(fitted.study).positive_class:
        total = _sum_first_repeat(_aggregate_folds(federation, LOG_ODDS_MOMENTS, own_models))
        held_out_results = replace(held_out_results, log_odds_moments=held_out.build_log_odds_moments(total))
    # This comes last, because a site accepts only the model whose weights it evaluated last.
    (explanation,) = run_folds_concurrently(
        federation, fits[-1:], lambda fold: held_out.aggregate_explanation(fold, fitted, weights, temperature)
    ).values()
    return results.build_training_results(
        federation,
        fitted.copy_with_arrays(held_out_results.class_logits),
        weights,
        temperature,
        replace(held_out_results, cohort=cohort, evaluation=evaluation, explanation=explanation),
    )


def _train_fold(description_total: FieldValues, fold: FoldFederation) -> Request:
    if fold.fit.kind == "control":
        return cross_validation.fit_demographic_baseline(fold, description_total)
    fitted, weights = fit_weights(fold, cross_validation.create_fold_study(fold))
    return model_evaluation.build_evaluation_request(fold, fitted, weights, fit=fold.fit)


def _calibrate_models(federation: Federation, models: _Models) -> _Models:
    """Return `models` with the ensemble weights and temperatures that out-of-fold predictions support."""
    fold_models = {fit: model for fit, model in models.items() if fit.kind in ("own", "linear")}
    totals, calibrated = _aggregate_folds(federation, stages.CALIBRATE, fold_models), dict(models)
    for fit, model in models.items():
        if fit.kind != "control":
            fitted, temperature = held_out.apply_calibration(model.fitted, _sum_other_folds(totals, fit))
            calibrated[fit] = model.model_copy(update={"fitted": fitted, "temperature": temperature})
    return calibrated


def _fit_ood_limits(federation: Federation, models: _Models) -> _Models:
    """Return those of `models` that are the study's own, with limits from out-of-fold distances."""
    totals = _aggregate_folds(
        federation, stages.DISTANCES, {fit: model for fit, model in models.items() if fit.kind == "own"}
    )
    return {
        fit: model.model_copy(
            update={
                "fitted": held_out.apply_ood_limits(
                    model.fitted, _sum_other_folds(totals, fit), is_held_out=True
                )
            }
        )
        for fit, model in models.items()
        if fit.kind in ("own", "final")
    }


def _aggregate_folds(federation: Federation, stage: Stage, models: _Models) -> dict[FoldFit, Total]:
    """Return the total of `stage` for each of `models`, on the subjects whom its fold holds out."""

    def aggregate_fold(fold: FoldFederation) -> Total:
        model = models[fold.fit]
        array = model.array if stage.takes_weights else None
        return fold.aggregate_cached(stage, model.fitted, array=array, temperature=model.temperature)

    return run_folds_concurrently(federation, list(models), aggregate_fold)


def _sum_other_folds(totals: dict[FoldFit, Total], fit: FoldFit) -> Total:
    """Return the sum of the `totals` whose held-out subjects are the training subjects of `fit`."""
    kind = "own" if fit.kind == "final" else fit.kind
    return Total.from_totals(
        [
            total
            for other, total in totals.items()
            if (other.kind, other.repeat) == (kind, fit.repeat) and other != fit
        ]
    )


def _sum_first_repeat(totals: dict[FoldFit, Total]) -> Total:
    return Total.from_totals([total for fit, total in totals.items() if not fit.repeat])


def _get_card_metrics(result: Result) -> HeldOutMetrics:
    """Return the metrics of the cross-validation's `result` in the form that a card holds."""
    return HeldOutMetrics(
        **{name: getattr(result, name) for name in CohortMetrics.model_fields},
        confusion=[list(map(round, row)) for row in result.confusion],
        roc=[],
    )
