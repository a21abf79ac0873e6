"""Steps that several jobs share: cohort description, evaluation on held-out subjects, and provenance."""

from collections.abc import Mapping, Sequence

from fedmdd_common.arrays import Floats
from fedmdd_common.config.cross_validation import FoldFit
from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.datasets.description import noisy
from fedmdd_common.datasets.description.records import (
    MIN_CELL_COUNT,
    CohortDescription,
    build_cohort_description,
)
from fedmdd_common.evaluation.results import Evaluation, Provenance
from fedmdd_common.jobs.stages import evaluation as stages
from fedmdd_common.jobs.stages.held_out import TEST
from fedmdd_common.jobs.stages.vector import FieldValues
from fedmdd_common.models.card import PrivacyStatement
from fedmdd_common.protocol.messages import Request
from fedmdd_common.protocol.roster import compute_roster_fingerprint
from fedmdd_common.reports.cohort_tables import format_untested_confounds
from fedmdd_server.aggregation.federation import Federation
from fedmdd_server.store.runs import count_test_set_evaluations


def aggregate_cohort_description(
    federation: Federation, signals: Sequence[str]
) -> tuple[CohortDescription, FieldValues]:
    """Aggregate the cohort statistics of the subjects who have any of `signals` over the sites.

    Returns the cohort description, and the summed vector fields that it was built from.
    """
    study = federation.study
    fitted = FittedStudy(study=study, signals=tuple(signals))
    total = federation.aggregate_cached(stages.DESCRIBE, fitted)
    sums: FieldValues = total
    if study.has_noise:
        deviations = federation.aggregate_cached(
            stages.DEVIATIONS, fitted, array=noisy.estimate_means(total, study)
        )
        sums = noisy.reconstruct_sums(total, deviations["squares"], total.noise_stds, study, signals)
    noise_std = total.noise_stds.get("associations", 0)
    return build_cohort_description(
        sums, study, signals, min_cell_count=MIN_CELL_COUNT, association_noise_std=noise_std
    ), sums


def attach_subject_counts(fitted: FittedStudy, description_total: Mapping[str, Floats]) -> FittedStudy:
    """Return a copy of `fitted` with the subject count and the class counts from `description_total`."""
    class_counts = description_total["by_class"]
    return fitted.model_copy(
        update={"subjects": float(class_counts.sum()), "class_counts": tuple(class_counts.tolist())}
    )


def build_evaluation_request(
    federation: Federation,
    fitted: FittedStudy,
    weights: Floats,
    temperature: float = 1,
    fit: FoldFit | None = None,
) -> Request:
    """Return the request that describes one model to `evaluate_models`.

    The model consists of `fitted`, the flat `weights` and `temperature`. `fit` identifies its
    cross-validation fold, if it has one.
    """
    return Request(
        run=federation.run.id,
        stage=stages.EVALUATE_MODELS.name,
        fitted=fitted,
        array=weights,
        temperature=temperature,
        fit=fit,
    )


def evaluate_models(
    federation: Federation,
    fitted: FittedStudy,
    model_requests: Sequence[Request],
    model_names: Sequence[str | None],
    cohort: CohortDescription,
    *,
    follows_test: bool = False,
    **evaluation_fields: object,
) -> Evaluation:
    """Evaluate the models of `model_requests` on the sites' held-out subjects, in one aggregation.

    `model_names` has a display name for each kind of model, or None to omit that kind from the results.
    `cohort` and `evaluation_fields` become fields of the returned `Evaluation`. With `follows_test`, the run
    has tested the same model, and that total is reused, so that the two results do not differ by the noise.
    """
    fitted = fitted.model_copy(update={"arrays": {}})
    total = federation.aggregate_cached(stages.EVALUATE_MODELS, fitted, models=model_requests)
    accumulator = stages.create_metric_accumulator(
        model_requests[0].model_copy(update={"fitted": fitted, "models": model_requests})
    )
    if follows_test:
        test_total = federation.aggregate_cached(TEST, fitted)
        total |= {f"evaluation {name}": values[None] for name, values in test_total.items()}
    results, differences = accumulator.compute_results(total, model_names, total.noise_stds)
    if "abstentions" in total and results[0].subjects:
        abstention_count = min(max(round(float(total["abstentions"])), 0), results[0].subjects)
        results[0] = results[0].model_copy(update={"abstention_rate": abstention_count / results[0].subjects})
    return build_run_evaluation(
        federation,
        cohort,
        subjects=results[0].subjects,
        results=results,
        differences=differences,
        **evaluation_fields,
    )


def build_run_evaluation(
    federation: Federation, cohort: CohortDescription | None, **fields: object
) -> Evaluation:
    """Build an `Evaluation` from `fields`, `cohort`, and the run's study, notes and provenance.

    `fields` are fields of `Evaluation`, such as `results`, and override the defaults. Nothing is sent to the
    sites.
    """
    run = federation.run
    # A model's card states its own ε, and a permutation test has yet to spend its part.
    if not (run.job.traits.trains_model or run.job.permutations):
        add_noise_note(federation)
    defaults = {
        "synthetic": run.get_status().synthetic,
        "policy": None,
        "notes": run.list_notes(),
        "differences": [],
    }
    return Evaluation.from_study(
        federation.study,
        **defaults | fields,
        cohort=cohort,
        provenance=build_run_provenance(federation, cohort),
    )


def build_run_provenance(federation: Federation, cohort: CohortDescription | None) -> Provenance:
    """Return the run's provenance: study hash, `cohort` fingerprint, roster and test-set evaluation count."""
    run, run_config = federation.run, federation.roster.proposal
    return Provenance(
        study_hash=run.study.compute_digest(),
        cohort_fingerprint=cohort.fingerprint if cohort else None,
        run=run.id,
        job=run.job.describe(),
        sites=federation.roster.sites,
        roster=compute_roster_fingerprint(run_config.sites),
        test_openings=count_test_set_evaluations(run.store),
    )


def add_noise_note(federation: Federation) -> None:
    """Add a note to the run on the noise in its results, with the ε that it has spent."""
    run, study = federation.run, federation.study
    if (epsilon := run.compute_epsilon_spent()) is None:
        run.add_note(f"The run had no privacy noise, because {study.get_noise_obstacle()}.")
        return
    subject = (
        "Counts, means and metrics" if study.has_epsilon else "Means and metrics, but not the class counts,"
    )
    budget = PrivacyStatement.from_study(study, epsilon).format_budget()
    run.add_note(f"{subject} carry the noise of differential privacy. The run spent {budget}.")


def add_confound_notes(federation: Federation, cohort: CohortDescription) -> None:
    """Add a note to the run for each within-site confound of `cohort`, and one on those not tested."""
    for confound in cohort.confounds:
        if confound.where == "within sites":
            federation.run.add_note(
                f"Confound of {confound.name}: {confound.finding} The scores may reflect that instead."
            )
    if cohort.untested:
        federation.run.add_note(format_untested_confounds(cohort))
