"""Training one model in an evaluation, and predicting its held-out subjects.

A single site may have too little training data, and the evaluation's notes count each such case. With one
class it predicts that class, with probabilities by Laplace's rule. With no subjects it predicts equal
probabilities. If the validation split would remove a class, it trains on all subjects without calibration.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from fedmdd_common.arrays import Floats
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.prepare import prepare_cohort
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.errors import FedmddError, TooFewClassesError
from fedmdd_common.inference.abstention import should_abstain
from fedmdd_common.inference.adaptation import adapt_stored_model
from fedmdd_common.inference.prediction import build_subject_inputs, compute_model_logits
from fedmdd_common.inference.screening import screen_subjects
from fedmdd_common.models.file import StoredModel
from fedmdd_common.subjects import Cohort, Subject
from fedmdd_common.tasks import get_task
from fedmdd_common.tasks.task import get_labels


@dataclass(frozen=True)
class TrainingSpec:
    """One training run: its study, each site's training subjects, and the subjects to predict."""

    study: Study
    shards: tuple[tuple[Subject, ...], ...]
    held_out: tuple[Subject, ...]


@dataclass(frozen=True)
class FoldPredictions:
    """One model's predictions for the held-out subjects of one fold."""

    probabilities: Floats  # (n_held_out, n_classes), or a regression model's outputs
    caveats: tuple[str, ...] = ()  # the fallbacks that were used, as sentence fragments
    adapted: "FoldPredictions | None" = None  # from the model adapted to the held-out subjects
    abstention_count: int = 0  # the subjects whom `predict` would give no label


def train_and_predict(cohort: Cohort, spec: TrainingSpec, *, adapt: bool = False) -> FoldPredictions:
    """Train a model on `spec.shards`, and return its predictions for `spec.held_out`.

    With `adapt`, the result also has the predictions after adapting the model to the held-out subjects
    with only their prevalence. If no model can be trained, all subjects get the same prediction, with a
    caveat.
    """
    study = _configure_study_for_evaluation(spec.study)
    training_by_id = _prepare_subjects_by_id(
        cohort, [subject for shard in spec.shards for subject in shard], study
    )
    shards = [
        prepared_shard
        for shard in spec.shards
        if (
            prepared_shard := [
                training_by_id[subject.id] for subject in shard if subject.id in training_by_id
            ]
        )
    ]
    training_subjects = list(training_by_id.values())
    class_count = len({subject.label for subject in training_subjects})
    model, caveats = _train_model(cohort, shards, study) if class_count > 1 else (None, [])
    if model is None:
        causes = {0: "nobody was left to train on", 1: "the training subjects were all of one class"}
        cause = causes.get(class_count, "no site had training subjects of two classes")
        constant_prediction = get_task(study).predict_without_model(training_subjects)
        caveat = f"{cause}, so everyone got the same prediction"
        return FoldPredictions(np.tile(constant_prediction, (len(spec.held_out), 1)), (caveat,))
    if missing_signals := [signal for signal in study.signals if signal not in model.fitted.signals]:
        caveats.append(
            f"the training subjects had no {' or '.join(missing_signals)}, so the model did without"
        )
    held_out_by_id = _prepare_subjects_by_id(cohort, spec.held_out, study)
    held_out = [held_out_by_id.get(subject.id) for subject in spec.held_out]
    predictions = predict_held_out_subjects(model, held_out)
    adapted_predictions = _predict_after_adaptation(model, held_out, predictions) if adapt else None
    return replace(predictions, caveats=(*caveats, *predictions.caveats), adapted=adapted_predictions)


def _train_model(
    cohort: Cohort, shards: Sequence[Sequence[PreparedSubject]], study: Study
) -> tuple[StoredModel | None, list[str]]:
    """Train a model in this process with a site for each of `shards`, and return it and any caveats.

    If the training split has too few classes, retry without a validation split, with a caveat that the model
    is not calibrated. If that fails too, return (None, []).
    """
    # Imported here, because a process that only dispatches jobs does not need the client and the server.
    from fedmdd.simulation.in_process import train_in_process

    with suppress(TooFewClassesError):
        return train_in_process(cohort, shards, study), []
    with suppress(TooFewClassesError):  # the validation split may have taken all subjects of one class
        model = train_in_process(
            cohort, shards, study.copy_with_changes(split={"validation": 0}, federation={"patience": 0})
        )
        return model, ["there were too few subjects for a validation split, so the model was not calibrated"]
    return None, []


def _predict_after_adaptation(
    model: StoredModel, subjects: Sequence[PreparedSubject | None], unadapted: FoldPredictions
) -> FoldPredictions:
    """Adapt `model` to `subjects` by their prevalence and predict them, or fall back to `unadapted`."""
    usable_subjects = screen_subjects([subject for subject in subjects if subject], model.fitted, [])
    class_counts = np.bincount(get_labels(usable_subjects), minlength=len(model.card.classes))
    unlabelled_subjects = [replace(subject, label=None) for subject in usable_subjects]
    try:
        adapted = adapt_stored_model(
            model, unlabelled_subjects, class_counts / max(class_counts.sum(), 1), []
        )
    except FedmddError:
        return replace(unadapted, caveats=("there were too few subjects to adapt the model",))
    return predict_held_out_subjects(adapted, subjects)


def predict_held_out_subjects(
    model: StoredModel, subjects: Sequence[PreparedSubject | None]
) -> FoldPredictions:
    """Return the predictions of `model`, with one row for each of `subjects`.

    An entry that is None or has none of the model's signals gets equal probabilities (for regression, the
    mean output), so that all models are evaluated on the same subjects.
    """
    fitted = model.fitted
    inputs = {
        index: build_subject_inputs(subject, fitted)
        for index, subject in enumerate(subjects)
        if subject and any(signal in subject.windows for signal in fitted.signals)
    }
    task = get_task(fitted.study)
    # An offset fitted in training is the mean output, so it is the default. An adaptation's offset is not.
    default_logits = (
        model.get_offset(fitted.signals) if task.sum_output_offsets([]).size else np.zeros(task.output_count)
    )
    logits = np.tile(default_logits, (len(subjects), 1)).astype(float)
    logits[list(inputs)] = compute_model_logits(model, list(inputs.values()))
    caveat = "some held-out subjects had none of the model's signals, and got equal probabilities"
    labelled_count = sum(
        not should_abstain(subject, inputs[index], logits[index], fitted, model.card.operating_point)
        for index, subject in enumerate(subjects)
        if subject and index in inputs
    )
    caveats = (caveat,) if len(inputs) < len(subjects) else ()
    return FoldPredictions(
        task.to_predictions(logits), caveats, abstention_count=len(subjects) - labelled_count
    )


def summarise_caveats(variant_name: str, runs: Sequence[FoldPredictions]) -> list[str]:
    """Return a report note for each distinct caveat in `runs`, with the number of runs that have it.

    A caveat describes a fallback in one training run, such as no calibration. Each note starts with
    `variant_name`, the model's label in the report.
    """
    counts = Counter(caveat for run in runs for caveat in run.caveats)
    return [f"{variant_name}: in {count} of {len(runs)} runs, {caveat}." for caveat, count in counts.items()]


def _configure_study_for_evaluation(study: Study) -> Study:
    """Return `study` without a test split and, unless it has noise, without secure aggregation.

    The held-out subjects are the test set. Masks cancel in a sum, so without noise to share they would
    only cost time.
    """
    use_secure_aggregation = study.has_noise and study.privacy.secure_aggregation
    return study.copy_with_changes(split={"test": 0}, privacy={"secure_aggregation": use_secure_aggregation})


def _prepare_subjects_by_id(
    cohort: Cohort, subjects: Sequence[Subject], study: Study
) -> dict[str, PreparedSubject]:
    """Extract the features of `subjects`, and return the usable ones by id."""
    prepared_cohort = prepare_cohort(replace(cohort, subjects=tuple(subjects)), study)
    return {prepared.subject.id: prepared for prepared in prepared_cohort.subjects}
