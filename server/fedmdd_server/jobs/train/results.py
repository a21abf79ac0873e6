"""The results of a training run: its model, its summary, and the files that are exported."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np

from fedmdd_common import __version__
from fedmdd_common.arrays import Floats
from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.evaluation.summary import FeatureFamily, Summary
from fedmdd_common.models.card import INTENDED_USE, MODEL_LIMITATIONS, Card, PrivacyStatement
from fedmdd_common.models.ensemble import get_head_weights, has_separately_trained_heads
from fedmdd_common.models.file import StoredModel
from fedmdd_common.privacy.mechanism import compute_cost, compute_epsilon
from fedmdd_common.reports.training import render_training_report
from fedmdd_common.tasks import get_task
from fedmdd_server.aggregation.federation import Federation
from fedmdd_server.jobs.model_evaluation import build_run_provenance
from fedmdd_server.jobs.train.held_out import HeldOutResults
from fedmdd_server.jobs.train.warm_start import build_lineage, load_base_model
from fedmdd_server.store.events import RetrainingAdvised, RoundDone, SelectionStep, SubjectsCounted
from fedmdd_server.store.results import load_result, load_summary
from fedmdd_server.store.runs import RunRecord


def build_training_results(
    federation: Federation,
    fitted: FittedStudy,
    weights: Floats,
    temperature: float,
    held_out_results: HeldOutResults,
) -> dict[str, bytes]:
    """Build the model card and the summary, and return the serialised "model" and "summary" by name."""
    run, study = federation.run, fitted.study
    counts_by_split, run_provenance = (
        run.list_events(SubjectsCounted)[0].subjects,
        build_run_provenance(federation, held_out_results.cohort),
    )
    base_model = load_base_model(run)
    if study.has_noise:
        subject = "Counts and test scores" if study.has_epsilon else "Metrics and the cohort's means"
        run.add_note(f"{subject} carry the noise of differential privacy, which widens the intervals.")
    card = Card(
        run=run.id,
        release=__version__,
        intended_use=INTENDED_USE,
        synthetic=run.get_status().synthetic or bool(base_model and base_model.card.synthetic),
        lineage=build_lineage(base_model),
        explanation=held_out_results.explanation,
        held_out=held_out_results.log_odds_moments,
        model=_describe_model(run, fitted),
        classes=study.classes,
        signals=fitted.signals,
        sites=len(run.list_participants()),
        subjects={split: sum(class_counts) for split, class_counts in counts_by_split.items()},
        test=held_out_results.test_metrics,
        parts=held_out_results.ablations,
        parts_in_validation=not held_out_results.test_metrics,
        cross_validation_folds=run.job.folds,
        estimates=get_task(study).estimated_target,
        test_locked=bool(study.split.test) and not run.job.test,
        test_openings=run_provenance.test_openings,
        inputs={signal: names for signal in fitted.signals if (names := study.get_inventory_items(signal))},
        privacy=PrivacyStatement.from_study(study, _compute_model_epsilon(run, base_model)),
        notes=tuple(run.list_notes()),
        limits=MODEL_LIMITATIONS,
    )
    summary = Summary(
        **dict(card),
        study=study,
        site_names=run.list_participants(),
        subjects_by_class=counts_by_split,
        weights=len(weights),
        temperature=temperature,
        selection=run.list_events(SelectionStep),
        families=_count_selected_features_by_family(fitted),
        rounds=run.list_events(RoundDone),
        cohort=held_out_results.cohort,
        provenance=run_provenance,
        evaluation=held_out_results.evaluation,
    )
    model = StoredModel(fitted, weights, temperature, card)
    return {"model": model.to_bytes(), "summary": summary.model_dump_json().encode()}


def build_training_files(run: RunRecord) -> dict[str, bytes]:
    """Return the export files of a finished training `run` by file name.

    They are summary.json, model.fedmdd, card.txt and report.html. If the run is flagged for retraining, that
    warning becomes the first note in each.
    """
    summary, model_content = load_summary(run), load_result(run, "model")
    if run.get_status().retrain:
        notes_update = {"notes": (RetrainingAdvised().describe(run.id, None), *summary.notes)}
        model = StoredModel.from_bytes(model_content, f"The model of run {run.id}")
        summary = summary.model_copy(update=notes_update)
        model_content = replace(model, card=model.card.model_copy(update=notes_update)).to_bytes()
    return {
        "summary.json": json.dumps(summary.to_json(), indent=1).encode(),
        "model.fedmdd": model_content,
        "card.txt": summary.text().encode(),
        "report.html": render_training_report(summary).encode(),
    }


def _compute_model_epsilon(run: RunRecord, base_model: StoredModel | None) -> float | None:
    """Return the ε of `run` composed with that of any `base_model`, or None if either had no noise."""
    if not base_model:
        return run.compute_epsilon_spent()
    base_privacy = base_model.card.privacy
    if not (run.study.has_noise and base_privacy.epsilon and base_privacy.delta):
        return None
    cost = run.get_status().privacy_cost + compute_cost(base_privacy.epsilon, base_privacy.delta)
    return compute_epsilon(cost, run.study.privacy.delta)


def _describe_model(run: RunRecord, fitted: FittedStudy) -> str:
    """Return the card's one-line description of the encoder, study, training length and selected features."""
    selected_counts = [len(array) for name, array in fitted.arrays.items() if name.endswith(".selected")]
    selection_clause = f", on {sum(selected_counts)} selected features" if selected_counts else ""
    ensemble_clause = ""
    if has_separately_trained_heads(fitted):
        encoder_weight, linear_weight = get_head_weights(fitted)
        ensemble_clause = (
            f", with encoders of weight {encoder_weight:.2f} "
            f"beside linear paths of weight {linear_weight:.2g}"
        )
    study = fitted.study
    training_clause = "one private release" if study.uses_one_release else f"{run.get_status().round} rounds"
    return (
        f"{study.model.encoder} of the study {study.name}, "
        f"{training_clause}{selection_clause}{ensemble_clause}"
    )


def _count_selected_features_by_family(fitted: FittedStudy) -> list[FeatureFamily]:
    """Return the total and selected feature counts of each feature family, for inputs with a selection."""
    rows = []
    for input_name in fitted.input_names:
        if (selected_indices := fitted.arrays.get(f"{input_name}.selected")) is not None:
            families = np.array(
                [name.partition(":")[0] for name in fitted.study.get_feature_names(input_name)]
            )
            selected_counts = Counter(families[selected_indices].tolist())
            for family, feature_count in Counter(families.tolist()).items():
                rows.append(
                    FeatureFamily(
                        signal=input_name, family=family, features=feature_count, kept=selected_counts[family]
                    )
                )
    return rows
