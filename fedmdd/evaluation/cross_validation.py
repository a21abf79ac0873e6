"""Cross-validating several model variants on the same folds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fedmdd.evaluation.fold_training import (
    FoldPredictions,
    TrainingSpec,
    summarise_caveats,
    train_and_predict,
)
from fedmdd.evaluation.folds import Fold, make_folds, shuffle_labels
from fedmdd.evaluation.results import get_subject_sites
from fedmdd.evaluation.variants import ModelVariant
from fedmdd.evaluation.worker_pool import run_in_parallel
from fedmdd_common.config.cross_validation import CrossValidationDesign, compute_repeat_seed
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.evaluation import demographic_baseline
from fedmdd_common.evaluation.results import Mode
from fedmdd_common.runtime.progress import ProgressCallback
from fedmdd_common.statistics.predictions import Predictions
from fedmdd_common.subjects import Cohort, Subject
from fedmdd_common.tasks import get_task

_Shards = tuple[tuple[Subject, ...], ...]


@dataclass(frozen=True)
class _Repeat:
    """The folds and training runs that fill one row of a variant's predictions.

    In the mode "alone", each repeat of the design has one of these for each site.
    """

    subjects: Sequence[PreparedSubject]  # with this repeat's labels, which may be shuffled
    folds: list[Fold]
    training_specs: list[TrainingSpec]  # one for each fold; none for the demographic baseline


def cross_validate(
    cohort: Cohort,
    subjects: Sequence[PreparedSubject],
    study: Study,
    variants: Sequence[ModelVariant],
    design: CrossValidationDesign,
    *,
    worker_count: int | None,
    progress: ProgressCallback,
) -> tuple[dict[ModelVariant, Predictions], list[str]]:
    """Cross-validate each of `variants`, and return their held-out predictions and a list of notes.

    A variant is a model configuration with a training mode, and its predictions cover the subjects who have
    at least one signal of its study. The notes count the training runs that used a fallback, such as no
    calibration.
    """
    repeats = {variant: _plan_repeats(subjects, study.seed, variant, design) for variant in variants}
    # An adapted variant reuses the training runs of its base variant.
    specs = {
        variant: [spec for repeat in repeats[variant] for spec in repeat.training_specs]
        for variant in variants
        if not variant.adapted
    }
    base_variants = {
        variant: next(
            base for base in specs if replace(base, model=variant.model, adapted=variant.adapted) == variant
        )
        for variant in variants
    }
    variants_to_adapt = {base_variants[variant] for variant in variants if variant.adapted}
    jobs = [
        partial(train_and_predict, cohort, spec, adapt=variant in variants_to_adapt)
        for variant in specs
        for spec in specs[variant]
    ]
    job_results = iter(run_in_parallel("Training runs", jobs, worker_count=worker_count, progress=progress))
    results = {variant: [next(job_results) for _ in specs[variant]] for variant in specs}
    sites = get_subject_sites([prepared.subject for prepared in subjects])
    task, predictions, notes = get_task(study), {}, []
    for variant in variants:
        probabilities = np.full((len(repeats[variant]), len(subjects), task.output_count), np.nan)
        fold_predictions = []
        variant_results = (
            (result.adapted or result) if variant.adapted else result
            for result in results[base_variants[variant] if variant.adapted else variant]
        )
        for row, repeat in zip(probabilities, repeats[variant], strict=True):
            for fold in repeat.folds:
                fold_predictions.append(
                    next(variant_results)
                    if variant.study
                    else _predict_demographic_baseline(repeat.subjects, fold, study)
                )
                row[list(fold.held_out)] = fold_predictions[-1].probabilities
        labels = np.array(
            [task.get_ground_truth(repeat.subjects, repeat.subjects) for repeat in repeats[variant]]
        )
        evaluated_indices = np.concatenate([fold.held_out for fold in repeats[variant][0].folds])
        abstention_rate = sum(fold.abstention_count for fold in fold_predictions) / sum(
            len(fold.probabilities) for fold in fold_predictions
        )
        predictions[variant] = replace(
            Predictions(np.arange(len(subjects)), labels, probabilities, sites=sites).select_subjects(
                evaluated_indices
            ),
            abstention_rate=abstention_rate if variant.study else None,
        )
        notes += summarise_caveats(variant.name, fold_predictions)
    return predictions, notes


def _plan_repeats(
    subjects: Sequence[PreparedSubject], base_seed: int, variant: ModelVariant, design: CrossValidationDesign
) -> list[_Repeat]:
    """Return the folds and training specifications of the model `variant`, for each repeat.

    Each of the `design.repeats` repeats has a seed derived from `base_seed`. In the mode "alone" there is an
    entry for each repeat and site. The demographic baseline has folds but no specifications.
    """
    repeats = []
    for repeat_index in range(design.repeats):
        seed = compute_repeat_seed(base_seed, repeat_index)
        repeat_subjects = shuffle_labels(subjects, seed) if variant.shuffled else subjects
        folds = make_folds(repeat_subjects, replace(design, scheme=variant.scheme or design.scheme), seed)
        if variant.study is None:
            repeats.append(_Repeat(repeat_subjects, folds, []))
            continue
        folds = [_filter_held_out_by_signals(fold, repeat_subjects, variant.study) for fold in folds]
        # A site alone shares nothing, and noise would bias the comparison in favour of the federation.
        study = (
            variant.study.copy_without_noise() if variant.mode == "alone" else variant.study
        ).copy_with_changes(seed=seed)
        for shards_by_fold in zip(
            *(_group_shards_into_runs(variant.mode, fold.shards) for fold in folds), strict=True
        ):
            specs = [
                TrainingSpec(study, shards, tuple(repeat_subjects[index].subject for index in fold.held_out))
                for shards, fold in zip(shards_by_fold, folds, strict=True)
            ]
            repeats.append(_Repeat(repeat_subjects, folds, specs))
    return repeats


def _filter_held_out_by_signals(fold: Fold, subjects: Sequence[PreparedSubject], study: Study) -> Fold:
    """Return `fold` without the held-out subjects who have none of the signals of `study`."""
    held_out = [
        index for index in fold.held_out if any(signal in subjects[index].windows for signal in study.signals)
    ]
    return replace(fold, held_out=tuple(held_out))


def _group_shards_into_runs(mode: Mode, shards: _Shards) -> list[_Shards]:
    """Group one fold's `shards`, each a site's training subjects, into the training runs of `mode`.

    Return the shards of each run: "alone" has a run for each shard, "federated" one run of all shards, and
    "pooled" one run of their union as a single shard.
    """
    if mode == "alone":
        return [(shard,) for shard in shards]
    return [shards if mode == "federated" else (tuple(subject for shard in shards for subject in shard),)]


def _predict_demographic_baseline(
    subjects: Sequence[PreparedSubject], fold: Fold, study: Study
) -> FoldPredictions:
    """Fit the age and sex model on the training subjects of `fold`, and predict its held-out subjects."""
    held_out_indices = set(fold.held_out)
    weights = demographic_baseline.fit_parameters_locally(
        [subject for index, subject in enumerate(subjects) if index not in held_out_indices], study
    )
    outputs = demographic_baseline.compute_outputs(
        [subjects[index] for index in fold.held_out], study, weights
    )
    return FoldPredictions(get_task(study).to_predictions(outputs))
