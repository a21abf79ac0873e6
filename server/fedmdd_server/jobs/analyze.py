"""The `analyze` job: the adjusted effect of the diagnosis, a score or an outcome on each marker."""

import itertools
from dataclasses import dataclass
from functools import partial

import numpy as np

from fedmdd_common.analysis import effects
from fedmdd_common.analysis.design import MARKER_STEPS, Design
from fedmdd_common.analysis.markers import build_marker_study, list_markers
from fedmdd_common.analysis.regression import Fit, fit_marker, pool_regressor_products
from fedmdd_common.analysis.results import FORMAT, Analysis, Effect, Estimate
from fedmdd_common.arrays import Array, Floats
from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.datasets.description.sums import get_covariate_ranges
from fedmdd_common.errors import FedmddError
from fedmdd_common.evaluation.summary import RunListEntry
from fedmdd_common.jobs.analyze import HETEROGENEITY, MARKER_PRODUCTS, MARKER_SCALING
from fedmdd_common.jobs.stages.vector import FieldValues
from fedmdd_common.reports.analysis import build_analysis_files, format_analysis_headline, render_analysis
from fedmdd_server.aggregation.federation import Federation, Total
from fedmdd_server.jobs import model_evaluation
from fedmdd_server.jobs.job import JobRunner, RunPlan, RunRequest
from fedmdd_server.jobs.train.standardisation import refine_estimates
from fedmdd_server.store.database import Store
from fedmdd_server.store.plans import get_plan
from fedmdd_server.store.results import load_record
from fedmdd_server.store.runs import RunRecord

_MIN_SUBJECTS_PER_PARAMETER = 3


@dataclass(frozen=True)
class _MarkerResult:
    """One marker's main regression, and the estimates from it and from the one with the interaction."""

    subject_count: int
    fit: Fit
    estimate: Estimate
    interaction: Estimate | None


def plan_analysis(store: Store, request: RunRequest) -> RunPlan:
    """Return the plan of an `analyze` run. Raises FedmddError if the study's `[analysis]` is not allowed."""
    study = build_marker_study(request.get_study())
    Design(study.model_copy(update={"covariates": study.covariates or get_plan(store).covariates})).validate()
    return RunPlan(study)


def run_analyze_job(federation: Federation) -> dict[str, bytes]:
    """Fit each marker's regression, and return the results to store."""
    run, study, signals = federation.run, federation.study, federation.roster.signals
    if not (markers := list_markers(study, signals)):
        raise FedmddError(
            f"No signal with markers is held by the {study.privacy.min_sites} sites that a sum needs."
        )
    cohort, description_total = model_evaluation.aggregate_cohort_description(federation, signals)
    model_evaluation.add_confound_notes(federation, cohort)
    fitted = model_evaluation.attach_subject_counts(
        FittedStudy(study=study, signals=signals), description_total
    )
    is_used = _select_covariates(federation, description_total)
    means, factors = _estimate_scaling(federation, fitted, is_used, len(markers))
    total = federation.aggregate_cached(MARKER_PRODUCTS, fitted, array=np.r_[means, factors])
    results = _fit_markers(fitted, total, factors[0] / factors[-len(markers) :], factors[0], is_used)
    coefficients = np.zeros((len(markers), len(Design(study).widths)))
    for index, result in results.items():
        coefficients[index] = np.append(-result.fit.coefficients, 1) / result.fit.residual_std
    heterogeneity = federation.aggregate_cached(
        HETEROGENEITY, fitted, array=np.r_[means, factors, coefficients.ravel()]
    )
    site_counts = np.broadcast_to(heterogeneity["sites"], len(markers))
    covariates = list(itertools.compress(Design(study).covariates, is_used))
    interactions = iter(
        effects.add_q_values([result.interaction for result in results.values() if result.interaction])
    )
    marker_effects = [
        Effect(
            **dict(result.estimate),
            marker=markers[index][1].name,
            unit=markers[index][1].unit,
            subjects=result.subject_count,
            i_squared=effects.compute_i_squared(heterogeneity["excess"][index], site_counts[index]),
            confounds=effects.list_marker_confounds(cohort, markers[index][0], covariates),
            interaction=result.interaction and next(interactions),
        )
        for index, result in results.items()
    ]
    model_evaluation.add_noise_note(federation)
    analysis = Analysis(
        run=run.id,
        study=study.name,
        synthetic=run.get_status().synthetic,
        subjects=cohort.flow.taking_part,
        predictor=f"higher in {study.classes[-1]}"
        if Design(study).has_binary_predictor
        else f"higher with a higher {study.target_scale.title}",
        covariates=covariates,
        interaction=study.analysis.interaction if study.analysis.interaction in covariates else None,
        effects=effects.add_q_values(marker_effects),
        missing_markers=[marker.name for index, (_, marker) in enumerate(markers) if index not in results],
        notes=run.list_notes(),
        cohort=cohort,
        provenance=model_evaluation.build_run_provenance(federation, cohort),
    )
    brief = RunListEntry(cohort_size=analysis.subjects, scores=None)
    return {"analysis": analysis.model_dump_json().encode(), "brief": brief.model_dump_json().encode()}


def _select_covariates(federation: Federation, description_total: FieldValues) -> Array:
    """Return whether each covariate is known for most subjects, and note each that is not."""
    study, subject_count = federation.study, description_total["by_class"].sum()
    known_counts = dict(
        zip(get_covariate_ranges(study), description_total["details"][0].sum(axis=1), strict=True)
    )
    is_used = {name: known_counts[name] > subject_count / 2 for name in Design(study).covariates}
    if unused_names := [name for name in is_used if not is_used[name]]:
        federation.run.add_note(
            f"The effects are not adjusted for {' or '.join(unused_names)}, which most subjects lack."
        )
    return np.array(list(is_used.values()), bool)


def _estimate_scaling(
    federation: Federation, fitted: FittedStudy, is_used: Array, marker_count: int
) -> tuple[Floats, Floats]:
    """Return the means and factors of `Design.scale_variables`. A yes or no becomes 1 or -1."""
    is_binary = np.r_[Design(fitted.study).is_binary, np.zeros(marker_count, bool)]
    scaling = refine_estimates(
        partial(federation.aggregate_cached, MARKER_SCALING, fitted),
        MARKER_STEPS,
        np.full(len(is_binary), max(fitted.subjects, 1)),
        set(),
    )
    return np.where(is_binary, 0.5, scaling.mean), np.where(is_binary, 2, 1 / scaling.scale) * np.r_[
        1, is_used, np.ones(marker_count)
    ]


def _fit_markers(
    fitted: FittedStudy, total: Total, raw_factors: Floats, class_step: float, is_used: Array
) -> dict[int, _MarkerResult]:
    """Return the result, by index, of each marker that has enough subjects in `total`.

    `raw_factors` (n_markers,) convert a coefficient to the marker's unit. `class_step` is the difference
    between the classes in the scaled predictor.
    """
    design, degrees = Design(fitted.study), total["degrees"]
    units = design.compute_noise_stds(len(degrees), fitted.subjects)
    products: Floats = np.zeros((len(degrees), *units.shape))
    products[:, *np.triu_indices(len(units))] = total["products"]
    products = (products + np.triu(products, 1).mT) * units
    products, noise_stds = pool_regressor_products(products, units * total.noise_stds["products"], degrees)
    has_interaction, results = bool(fitted.study.analysis.interaction), {}
    is_main_term = np.array([True, *is_used, *[False] * has_interaction])
    for index, site_count in enumerate(np.broadcast_to(total["sites"], len(degrees))):
        fit_columns = partial(fit_marker, products[index], noise_stds[index], degrees[index])
        subject_count = min(round(degrees[index] + site_count), round(fitted.subjects))
        if subject_count < _MIN_SUBJECTS_PER_PARAMETER * (is_main_term.sum() + has_interaction + 1) or not (
            fit := fit_columns(is_main_term, 0)
        ):
            continue
        # A score's effect is that of one standard deviation of it, within sites.
        step = (
            class_step
            if design.has_binary_predictor
            else float(np.sqrt(products[index, 0, 0] / degrees[index]))
        )
        raw_factor, last_index, interaction = (
            raw_factors[index],
            len(is_main_term) - 1,
            None,
        )
        if has_interaction and (full_fit := fit_columns(np.append(is_main_term[:-1], True), last_index)):
            # The moderator is -1 or 1, so the two groups' effects differ by twice the coefficient.
            interaction = effects.build_estimate(
                full_fit, last_index, step=2 * step, raw_factor=2 * raw_factor
            )
        results[index] = _MarkerResult(
            subject_count, fit, effects.build_estimate(fit, 0, step=step, raw_factor=raw_factor), interaction
        )
    return results


def load_analysis(run: RunRecord) -> Analysis:
    """Return the stored analysis of `run`. Raises FedmddError if it is missing or has a newer format."""
    return load_record(run, "analysis", Analysis, FORMAT)


ANALYZE = JobRunner(
    run_analyze_job,
    lambda run: build_analysis_files(load_analysis(run)),
    lambda run: format_analysis_headline(load_analysis(run)),
    lambda run: render_analysis(load_analysis(run)),
    plan_analysis,
)
