"""`fedmdd.score`: evaluating a saved model on unseen local subjects, against a single-site model."""

import itertools
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fedmdd.arguments import FoldCount, PathLike, WorkerCount, validate_arguments
from fedmdd.default_directories import DEFAULT_NODE_HOME, NODE_HOME_VARIABLE
from fedmdd.evaluation.fold_training import (
    TrainingSpec,
    predict_held_out_subjects,
    summarise_caveats,
    train_and_predict,
)
from fedmdd.evaluation.folds import split_folds
from fedmdd.evaluation.output import check_output_directory, write_evaluation
from fedmdd.evaluation.results import build_evaluation, get_subject_sites
from fedmdd.evaluation.split_records import RecordedSubject, find_split_records, read_recorded_subjects
from fedmdd.evaluation.variants import ModelVariant
from fedmdd.evaluation.worker_pool import run_in_parallel
from fedmdd.simulation.homes import POLICY_NOTICE
from fedmdd.subjects import prepare_usable_cohort, read_local_cohort
from fedmdd_client.governance.ledger import Ledger
from fedmdd_client.governance.seen_subjects import add_prefix_hashes, is_seen, read_fingerprints
from fedmdd_client.governance.withdrawal import exclude_withdrawn_subjects
from fedmdd_common.arrays import Array, Floats
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.confounds import find_confounds
from fedmdd_common.datasets.description.local import describe_directory
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.errors import FedmddError
from fedmdd_common.evaluation.results import Evaluation
from fedmdd_common.inference.adaptation import describe_adaptation
from fedmdd_common.models.file import StoredModel, read_model
from fedmdd_common.runtime.progress import ProgressCallback, ignore_progress
from fedmdd_common.statistics.metrics import get_positive_index
from fedmdd_common.statistics.predictions import Predictions
from fedmdd_common.subjects import Cohort
from fedmdd_common.tasks import get_task


@validate_arguments
def score(
    model: PathLike,
    data: PathLike,
    *,
    out: PathLike | None = None,
    alone: bool = True,
    folds: FoldCount = 5,
    home: PathLike | None = None,
    workers: WorkerCount | None = None,
    progress: ProgressCallback = ignore_progress,
) -> Evaluation:
    """Evaluate the model file `model` on the subjects in the directory `data` that were not used to fit it.

    With `alone`, it is compared with a model trained on `data` only, cross-validated in `folds` folds. `home`
    is the node directory, whose records list the subjects of the model's run. With `out`, the report, the CSV
    tables and the JSON are written to that directory.
    """
    stored_model, cohort = read_model(Path(model)), read_local_cohort(Path(data), home)
    check_output_directory(out, data=data)
    node_directory = Path(home or os.environ.get(NODE_HOME_VARIABLE) or DEFAULT_NODE_HOME)
    if (node_directory / "ledger.db").exists():
        with closing(Ledger(node_directory)) as ledger:
            cohort = exclude_withdrawn_subjects(cohort, ledger)
    paths_by_run = (
        find_split_records(Path(model), run_id, node_directory)
        for run_id in stored_model.card.training_run_ids
    )
    record_paths = list(dict.fromkeys(itertools.chain(*paths_by_run)))
    evaluation = score_cohort(
        stored_model,
        cohort,
        record_paths,
        compare_single_site=alone,
        fold_count=folds,
        worker_count=workers,
        progress=progress,
    )
    write_evaluation(evaluation, out)
    return evaluation


def score_cohort(
    model: StoredModel,
    cohort: Cohort,
    record_paths: Sequence[Path],
    *,
    compare_single_site: bool,
    fold_count: int,
    worker_count: int | None,
    progress: ProgressCallback,
) -> Evaluation:
    """Evaluate `model` on the subjects of `cohort` whose labels were used neither to fit nor to adapt it.

    `record_paths` are the split records that identify its training subjects. With `compare_single_site`, a
    model of `cohort` only is cross-validated on the same subjects. Raise `FedmddError` if none is unseen.
    """
    study = model.fitted.study.copy_with_changes(signals=model.fitted.signals)
    recorded_subjects = read_recorded_subjects(record_paths)
    prepared_cohort = prepare_usable_cohort(cohort, study, progress, preload_tensorflow=True)
    subjects = add_prefix_hashes(prepared_cohort.subjects, cohort)
    cohort = replace(cohort, settings=prepared_cohort.settings)
    training_fingerprints = read_fingerprints(record_paths)
    adaptation_fingerprints = model.labelled_fingerprints
    seen_fingerprints = training_fingerprints | adaptation_fingerprints
    unseen_subjects = [prepared for prepared in subjects if not is_seen(prepared, seen_fingerprints)]
    seen_subjects = [prepared for prepared in subjects if is_seen(prepared, seen_fingerprints)]
    trained_on_count = sum(is_seen(prepared, training_fingerprints) for prepared in seen_subjects)
    if not unseen_subjects:
        verb_phrase = "was trained on" if trained_on_count == len(subjects) else "has seen the labels of"
        raise FedmddError(
            f"The model {verb_phrase} all {len(subjects)} usable subjects in {cohort.directory}, "
            "so metrics on them would be invalid. Give a directory with other subjects."
        )
    notes = [
        *_describe_record_coverage(model, record_paths, recorded_subjects, trained_on_count),
        *map(str, find_confounds(unseen_subjects, study)),
    ]
    if colliding_ids := sorted(
        {recorded.id for recorded in recorded_subjects}
        & {prepared.subject.id for prepared in unseen_subjects}
    ):
        notes.append(
            f"{len(colliding_ids)} evaluated subjects have the id of a training subject, but other "
            "recordings. If they are the same subjects, the metrics are inflated. "
            'The JSON lists them as "namesakes".'
        )
    if model.card.synthetic:
        notes.append("The model was trained on synthetic data: it says nothing about real patients.")
    labels = np.array([prepared.label for prepared in unseen_subjects])
    if len(set(labels)) < 2:
        notes.append(
            f"All evaluated subjects are {study.classes[labels[0]]}, "
            "so metrics that need two classes are omitted."
        )
    if model.card.adapted:
        notes.append(f"These metrics are of the model as adapted {describe_adaptation(model.card)}")
    if adaptation_fingerprints:
        notes.append(
            f"Left out {len(seen_subjects) - trained_on_count} subjects whose labels it was adapted with. "
            "They are identified by their recordings: if other recordings of them are here, "
            "the metrics are inflated."
        )
    sites = get_subject_sites([prepared.subject for prepared in unseen_subjects])
    saved_variant = ModelVariant("saved model", "federated" if model.card.sites > 1 else "pooled", study)
    saved_predictions = predict_held_out_subjects(model, unseen_subjects)
    probabilities, pairs = {saved_variant: saved_predictions.probabilities}, []
    if threshold_point := model.card.operating_point:
        shifted_probabilities = (
            np.exp(-threshold_point.threshold * (np.arange(2) == get_positive_index(study.classes)))
            * probabilities[saved_variant]
        )
        probabilities[replace(saved_variant, model="saved model at its threshold")] = (
            shifted_probabilities / shifted_probabilities.sum(axis=1, keepdims=True)
        )
        notes.append(
            "In the row at its threshold, read only the classification metrics. "
            "For calibration, read the first row."
        )
    held_out_by_fold = _select_held_out_indices(unseen_subjects, fold_count, study)
    if compare_single_site:
        local_variant = ModelVariant(study.model.encoder, "alone", study.copy_without_noise())
        probabilities[local_variant], caveats = _cross_validate_single_site(
            cohort,
            local_variant,
            unseen_subjects,
            seen_subjects,
            held_out_by_fold,
            worker_count,
            progress,
        )
        pairs.append((saved_variant, local_variant))
        notes += caveats
    ground_truth = get_task(study).get_ground_truth(unseen_subjects, subjects)
    evaluation = build_evaluation(
        unseen_subjects,
        study,
        {
            variant: Predictions(
                np.arange(len(unseen_subjects)),
                ground_truth[None],
                variant_probabilities[None],
                sites=sites,
                abstention_rate=saved_predictions.abstention_count / len(unseen_subjects)
                if variant == saved_variant
                else None,
            )
            for variant, variant_probabilities in probabilities.items()
        },
        pairs,
        describe_directory(prepared_cohort, study, unseen_subjects),
        synthetic=cohort.synthetic or model.card.synthetic,
        run=model.card.run,
        left_out=len(seen_subjects),
        namesakes=colliding_ids,
        records=list(map(str, record_paths)),
        policy=POLICY_NOTICE if compare_single_site else None,
        notes=notes,
    )
    cross_validated = evaluation.results[-1:] if compare_single_site else []
    return evaluation.widen_intervals(max(len(held_out_by_fold), 2), cross_validated)


def _describe_record_coverage(
    model: StoredModel,
    record_paths: Sequence[Path],
    recorded_subjects: set[RecordedSubject],
    excluded_count: int,
) -> list[str]:
    """Return report notes on the exclusion of the subjects that `model` was trained on.

    Without split records (`record_paths`), the one note warns that none could be excluded. Otherwise a note
    gives `excluded_count`, and a second is added if `recorded_subjects` are fewer than the model's training
    and validation subjects, unless its run had differential privacy.
    """
    if not record_paths:
        return [
            f"No record was found of the training subjects of run {model.card.run}, so none were left "
            "out. If any of these subjects took part, the metrics are inflated: "
            "give the node's directory as --home."
        ]
    total_count = model.card.subjects["training"] + model.card.subjects["validation"]
    notes = [f"Left out {excluded_count} subjects that the model was trained on."]
    # A private run's counts are noisy, so they cannot show that records are missing.
    if len(recorded_subjects) < total_count and not model.fitted.study.has_epsilon:
        notes.append(
            f"The records here name {len(recorded_subjects)} of the {total_count} subjects "
            "that it was trained on at all sites."
        )
    return notes


def _select_held_out_indices(
    subjects: Sequence[PreparedSubject], max_fold_count: int, study: Study
) -> list[Array]:
    """Return the held-out indices into `subjects` for each fold.

    A site may have very few test subjects, of any classes. The fold count is therefore limited to the size
    of the largest (site, class) stratum. If that is 1, the result is leave-one-out.
    """
    max_stratum_size = max(Counter((prepared.subject.site, prepared.label) for prepared in subjects).values())
    if max_stratum_size > 1:
        return split_folds(subjects, min(max_fold_count, max_stratum_size), study.seed)
    return list(np.arange(len(subjects))[:, None])


def _cross_validate_single_site(
    cohort: Cohort,
    variant: ModelVariant,
    unseen_subjects: Sequence[PreparedSubject],
    seen_subjects: Sequence[PreparedSubject],
    held_out_by_fold: Sequence[Array],
    worker_count: int | None,
    progress: ProgressCallback,
) -> tuple[Floats, list[str]]:
    """Predict each fold of `unseen_subjects` with a model trained on all of the site's other subjects.

    Return the probabilities (n_unseen, n_outputs), in the order of `unseen_subjects`, and notes on caveats.
    """
    assert variant.study
    jobs = []
    for held_out in held_out_by_fold:
        training_subjects = [
            *seen_subjects,
            *(prepared for index, prepared in enumerate(unseen_subjects) if index not in held_out),
        ]
        shard = tuple(prepared.subject for prepared in training_subjects)
        jobs.append(
            partial(
                train_and_predict,
                cohort,
                TrainingSpec(
                    variant.study, (shard,), tuple(unseen_subjects[index].subject for index in held_out)
                ),
            )
        )
    fold_predictions = run_in_parallel(
        "Training at this site alone", jobs, worker_count=worker_count, progress=progress
    )
    probabilities = np.concatenate([predictions.probabilities for predictions in fold_predictions])[
        np.argsort(np.concatenate(held_out_by_fold))
    ]
    return probabilities, summarise_caveats(variant.name, fold_predictions)
