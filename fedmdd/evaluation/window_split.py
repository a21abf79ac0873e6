"""Cross-validation by window, as papers often use. It LEAKS: a subject's windows are in both splits.

It exists for comparison with the subject-level result. It has its own training loop and returns only
metrics, so no study can request it and it produces no model.
"""

import numpy as np
from sklearn.metrics import accuracy_score, balanced_accuracy_score
from sklearn.model_selection import KFold

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.config.fitted import FittedStudy, compute_window_moments
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.prepare import prepare_cohort
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.errors import FedmddError
from fedmdd_common.models.architecture import Architecture
from fedmdd_common.models.batches import SubjectInputs, stack_all_windows
from fedmdd_common.models.ensemble import get_head_weights
from fedmdd_common.models.factory import get_predictor, get_trainer, initialize_weights
from fedmdd_common.models.training_data import TrainingSet
from fedmdd_common.subjects import Cohort

# By signal, then by subject index: the fold number of each window, with shape (n_windows,).
_WindowFolds = dict[str, list[Array]]


def compute_window_split_metrics(cohort: Cohort, study: Study, fold_count: int) -> dict[str, float]:
    """Cross-validate pooled training over windows, and return two metrics by name.

    "window_accuracy" is over the held-out windows. "balanced_accuracy" is over subjects, each classified
    by the mean of their windows' logits.
    """
    subjects = prepare_cohort(cohort, study).subjects
    labels = np.array([subject.label for subject in subjects])
    window_folds = {
        signal: _assign_windows_to_folds(subjects, signal, fold_count, study.seed) for signal in study.signals
    }
    subject_indices, logits = map(
        np.concatenate,
        zip(
            *(
                _train_and_predict_fold(subjects, labels, study, window_folds, fold)
                for fold in range(fold_count)
            ),
            strict=True,
        ),
    )
    subject_logits = np.zeros((len(subjects), len(study.classes)))
    np.add.at(subject_logits, subject_indices, logits)
    return {
        "window_accuracy": float(accuracy_score(labels[subject_indices], logits.argmax(axis=1))),
        "balanced_accuracy": float(balanced_accuracy_score(labels, subject_logits.argmax(axis=1))),
    }


def _assign_windows_to_folds(
    subjects: list[PreparedSubject], signal: str, fold_count: int, seed: int
) -> list[Array]:
    """Return each subject's fold numbers (n_windows,) for `signal`, shuffling windows across subjects."""
    window_counts = [len(subject.windows.get(signal, ())) for subject in subjects]
    fold_numbers = np.empty(sum(window_counts), int)
    if len(fold_numbers) < fold_count:
        raise FedmddError(f"There are only {len(fold_numbers)} windows of {signal}. Use fewer --folds.")
    for fold, (_, held_out) in enumerate(
        KFold(fold_count, shuffle=True, random_state=seed).split(fold_numbers)
    ):
        fold_numbers[held_out] = fold
    return np.split(fold_numbers, np.cumsum(window_counts)[:-1])


def _train_and_predict_fold(
    subjects: list[PreparedSubject], labels: Array, study: Study, window_folds: _WindowFolds, fold: int
) -> tuple[Array, Floats]:
    """Train on the windows outside `fold`, and predict each window in it.

    Return the subject indices (n_rows,) and the logits (n_rows, n_classes).
    """
    fitted = FittedStudy(
        study=study,
        signals=study.signals,
        class_counts=np.bincount(labels, minlength=len(study.classes)).tolist(),
    )
    for signal in study.signals:
        subjects_with_folds = zip(subjects, window_folds[signal], strict=True)
        training_windows = np.concatenate(
            [
                subject.windows[signal][fold_numbers != fold]
                for subject, fold_numbers in subjects_with_folds
                if len(fold_numbers)
            ]
        )
        fitted = fitted.copy_with_statistics(signal, compute_window_moments(training_windows))
    training_inputs, held_out_inputs = (
        _select_fold_inputs(subjects, fitted, window_folds, fold, held_out=is_held_out)
        for is_held_out in (False, True)
    )
    architecture, rng = Architecture.from_fitted(fitted), np.random.default_rng([study.seed, fold])
    weights, training_labels = initialize_weights(architecture, study.seed), labels[list(training_inputs)]
    training_set = TrainingSet(
        list(training_inputs.values()), training_labels, fitted.compute_class_weights()[training_labels]
    )
    for _ in range(study.federation.rounds):
        weights, _loss = get_trainer(architecture, study.training).train(
            weights, training_set, weight_decay=fitted.compute_weight_decays(), proximal_mu=0, rng=rng
        )
    batch = stack_all_windows(list(held_out_inputs.values()), architecture.shapes)
    single_windows = [  # each row is predicted as if it were a subject
        [
            windows[row, None] if is_present else None
            for windows, is_present in zip(batch.windows, present, strict=True)
        ]
        for row, present in enumerate(batch.present)
    ]
    logits = get_predictor(architecture).compute_logits(weights, single_windows, [get_head_weights(fitted)])
    return np.array(list(held_out_inputs))[batch.subject_indices], logits[0]


def _select_fold_inputs(
    subjects: list[PreparedSubject],
    fitted: FittedStudy,
    window_folds: _WindowFolds,
    fold: int,
    *,
    held_out: bool,
) -> dict[int, SubjectInputs]:
    """Return standardised windows by subject index: those in `fold` if `held_out`, or else all the others.

    A subject with no such windows is omitted.
    """
    inputs_by_index: dict[int, SubjectInputs] = {}
    for index, subject in enumerate(subjects):
        window_masks = {
            signal: (window_folds[signal][index] == fold) == held_out for signal in fitted.signals
        }
        if any(mask.any() for mask in window_masks.values()):
            inputs_by_index[index] = [
                fitted.standardise_windows(signal, subject.windows[signal][mask]) if mask.any() else None
                for signal, mask in window_masks.items()
            ]
    return inputs_by_index
