"""The steps of a cross-validation that the `evaluate` and `train` jobs share."""

from collections.abc import Sequence

import numpy as np

from fedmdd_common.arrays import Floats
from fedmdd_common.config.cross_validation import NO_DEMOGRAPHICS_NOTE, CrossValidationDesign, plan_models
from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.datasets.description.records import CohortDescription
from fedmdd_common.datasets.description.sums import get_covariate_ranges
from fedmdd_common.evaluation import demographic_baseline
from fedmdd_common.evaluation.results import Evaluation
from fedmdd_common.jobs.stages.evaluation import BASELINE_MOMENTS, BASELINE_STEP
from fedmdd_common.jobs.stages.vector import FieldValues
from fedmdd_common.protocol.messages import Request
from fedmdd_server.aggregation.federation import Federation
from fedmdd_server.aggregation.folds import FoldFederation
from fedmdd_server.jobs import model_evaluation


def create_fold_study(fold: FoldFederation) -> FittedStudy:
    """Return the study of `fold` with the roster's trainable signals, before anything is fitted."""
    return FittedStudy(study=fold.study, signals=fold.roster.trainable_signals)


def fit_demographic_baseline(fold: FoldFederation, description_total: FieldValues) -> Request:
    """Fit the age-and-sex baseline of `fold`, and return the request that evaluates it.

    With noise, it standardises age and sex by the whole cohort's `description_total`.
    """
    fitted = create_fold_study(fold)
    total = dict(fold.aggregate_cached(BASELINE_MOMENTS, fitted))
    if fold.study.has_noise:
        total["by_class"] = np.maximum(total["by_class"], 1)
        indices = [
            [*get_covariate_ranges(fold.study)].index(name)
            for name in demographic_baseline.list_covariates(fold.study)
        ]
        moments = description_total["details"][:, indices].sum(axis=2)
        total["moments"] = moments * total["by_class"].sum() / max(description_total["by_class"].sum(), 1)
    fitted_with_counts = model_evaluation.attach_subject_counts(fitted, total)

    def aggregate_derivatives(step: int, parameters: Floats) -> tuple[FieldValues, float]:
        derivatives = fold.aggregate_cached(BASELINE_STEP, fitted_with_counts, round=step, array=parameters)
        return derivatives, derivatives.noise_stds["hessian"]

    weights = demographic_baseline.fit_parameters(fold.study, total, aggregate_derivatives)
    return model_evaluation.build_evaluation_request(fold, fitted_with_counts, weights, fit=fold.fit)


def evaluate_fold_models(
    federation: Federation, fitted: FittedStudy, model_requests: Sequence[Request], cohort: CohortDescription
) -> Evaluation:
    """Evaluate the folds' `model_requests` out of fold. `fitted` has the counts of `cohort`."""
    run, job = federation.run, federation.run.job
    has_demographics = (
        not cohort.table_one[-1]
        .details.keys()
        .isdisjoint(demographic_baseline.list_covariates(federation.study))
    )
    if job.baselines and not has_demographics:
        run.add_note(NO_DEMOGRAPHICS_NOTE)
    model_names = [
        variant.name if has_demographics or kind != "control" else None
        for kind, variant in plan_models(federation.study, baselines=job.baselines).items()
    ]
    design = CrossValidationDesign("site", len(federation.roster.sites), job.folds, job.repeats)
    return model_evaluation.evaluate_models(
        federation, fitted, model_requests, model_names, cohort, design=design
    )
