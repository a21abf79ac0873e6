"""Adapting a trained model to a new hospital, from a sample of its subjects.

Different equipment shifts all subjects' logits equally. Adaptation subtracts that shift and leaves the
weights unchanged. A higher prevalence also raises the mean logit, and that part of the shift must be kept.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.datasets.table_values import ID_FINGERPRINT_PREFIX
from fedmdd_common.errors import FedmddError
from fedmdd_common.inference.out_of_distribution import (
    compute_input_means,
    compute_limits,
    compute_log_distances,
    get_ood_input_name,
)
from fedmdd_common.inference.prediction import (
    build_subject_inputs,
    compute_model_logits,
    select_signal_inputs,
)
from fedmdd_common.models.batches import SubjectInputs
from fedmdd_common.models.card import Card
from fedmdd_common.models.file import LABELLED_FINGERPRINTS, StoredModel, format_array_name

STALE_SCORES_NOTICE = " The scores above are from before that."
MIN_ADAPTATION_SUBJECTS = 10
_MIN_SUBJECTS_PER_CLASS = 3
_ADAPTED_ARRAY_SUFFIXES = (".offset", ".centre", ".adapted_limit", LABELLED_FINGERPRINTS)


def adapt_stored_model(
    model: StoredModel,
    subjects: Sequence[PreparedSubject],
    class_fractions: Floats | None,
    warnings: list[str],
) -> StoredModel:
    """Return `model` with logit offsets and out-of-distribution limits fitted to `subjects`.

    `subjects` come from `screen_subjects`, and may lack labels. `class_fractions` (n_classes,) is their
    expected class distribution, if known. Any earlier adaptation is replaced. Appends to `warnings` what was
    not used, and why.

    Raises FedmddError if no signal has `MIN_ADAPTATION_SUBJECTS` subjects, or if `class_fractions` are needed
    and are None, or are unequal for a model that stores no mean logits by class.
    """
    base_arrays = {
        name: array
        for name, array in model.fitted.arrays.items()
        if not name.endswith(_ADAPTED_ARRAY_SUFFIXES)
    }
    model = replace(model, fitted=model.fitted.model_copy(update={"arrays": base_arrays}))
    fitted, arrays, fingerprints = model.fitted, {}, set[str]()
    subject_counts = {
        signal: sum(signal in subject.windows for subject in subjects) for signal in fitted.signals
    }
    if max(subject_counts.values()) < MIN_ADAPTATION_SUBJECTS:
        counts_text = " and ".join(f"{count} with {signal}" for signal, count in subject_counts.items())
        raise FedmddError(
            f"Adapting needs {MIN_ADAPTATION_SUBJECTS} usable subjects "
            f"with a signal, and found {counts_text}."
        )
    all_inputs = [build_subject_inputs(subject, fitted) for subject in subjects]
    labels = np.array([-1 if subject.label is None else subject.label for subject in subjects])
    for signals in fitted.list_signal_subsets():
        indices = [index for index, subject in enumerate(subjects) if set(signals) <= subject.windows.keys()]
        subset_warnings: list[str] = []
        if len(indices) >= MIN_ADAPTATION_SUBJECTS and not (
            class_fractions is not None or _should_use_labels(labels[indices], len(model.card.classes), None)
        ):
            subset_warnings.append("Not adapted, since too few of these subjects have a label.")
        elif len(indices) >= MIN_ADAPTATION_SUBJECTS:
            inputs = [select_signal_inputs(all_inputs[index], signals, fitted) for index in indices]
            offset = _compute_logit_offset(
                model, signals, inputs, labels[indices], class_fractions, subset_warnings
            )
            arrays[format_array_name("offset", signals)] = offset.astype(np.float32)
            arrays |= _fit_ood_arrays(fitted, signals[0], inputs) if len(signals) == 1 else {}
            if _should_use_labels(labels[indices], len(model.card.classes), class_fractions):
                fingerprints.update(
                    *(subjects[index].fingerprints for index in indices if labels[index] >= 0)
                )
        elif indices:
            subset_warnings.append(
                f"Not adapted, since that needs {MIN_ADAPTATION_SUBJECTS} subjects and found {len(indices)}."
            )
        warnings += [
            f"With {' and '.join(signals)}: {text}" if len(subject_counts) > 1 else text
            for text in subset_warnings
        ]
    if not arrays:
        raise FedmddError(
            "Adapting needs labels or a prevalence, since without either a shift from the equipment "
            f"cannot be told from a shift in the classes. Label {_MIN_SUBJECTS_PER_CLASS} or more subjects "
            "of each class, or give the expected fraction of patients as --prevalence."
        )
    if fingerprints:
        digests = sorted(fingerprint.removeprefix(ID_FINGERPRINT_PREFIX) for fingerprint in fingerprints)
        arrays[LABELLED_FINGERPRINTS] = np.array(
            [list(bytes.fromhex(digest)) for digest in digests], np.uint8
        )
    return replace(model, fitted=fitted.copy_with_arrays(arrays))


def describe_adaptation(card: Card) -> str:
    """Return the card's adaptation text without `STALE_SCORES_NOTICE`, or "" for an unadapted model."""
    return (card.adapted or "").removesuffix(STALE_SCORES_NOTICE)


def _has_enough_labels(labels: Array, class_count: int) -> bool:
    """Return whether each class has enough `labels` to estimate its mean logits. -1 means unlabelled."""
    return bool(np.bincount(labels[labels >= 0], minlength=class_count).min() >= _MIN_SUBJECTS_PER_CLASS)


def _should_use_labels(labels: Array, class_count: int, class_fractions: Floats | None) -> bool:
    """Return whether adaptation to a new hospital uses `labels` to compute the logit offset.

    It does if each class has `_MIN_SUBJECTS_PER_CLASS` labels, or if every subject has a label and the
    expected `class_fractions` are None. A label of -1 means unlabelled.
    """
    return _has_enough_labels(labels, class_count) or (class_fractions is None and bool((labels >= 0).all()))


def _compute_logit_offset(
    model: StoredModel,
    signals: tuple[str, ...],
    subjects: Sequence[SubjectInputs],
    labels: Array,
    class_fractions: Floats | None,
    warnings: list[str],
) -> Floats:
    """Return the logit offset (n_classes,) that cancels a new hospital's shift, from its `subjects`.

    It applies to subjects who have exactly `signals`. `labels` (n_subjects,) is -1 where unknown. With enough
    labels, the offset centres the class means. Otherwise it uses the expected `class_fractions`, or the
    labels' proportions.

    Appends to `warnings` if labels or `class_fractions` go unused, or if the model ranks the classes in
    reverse. Raises FedmddError if the fractions are unequal and the model stores no mean logits by class.
    """
    logits, class_count = compute_model_logits(model, subjects), len(model.card.classes)
    logits -= logits.mean(axis=1, keepdims=True)
    if _has_enough_labels(labels, class_count):  # move the midpoint of the class means to zero
        class_means = np.array([logits[labels == label].mean(axis=0) for label in range(class_count)])
        if class_fractions is not None:
            warnings.append("The prevalence was not used, since enough subjects of each class have a label.")
        if np.trace(class_means - class_means.mean(axis=0)) < 0:
            warnings.append(
                "The model ranks the labelled subjects in reverse order, which no offset can fix. "
                "Check whether the labels are swapped. If they are right, do not use the model here."
            )
        return -class_means.mean(axis=0)  # type: ignore[no-any-return]
    label_counts = np.bincount(labels[labels >= 0], minlength=class_count)
    uses_labels = _should_use_labels(labels, class_count, class_fractions)
    if label_counts.any():
        counts_text = ", ".join(
            f"{count} {name}" for count, name in zip(label_counts, model.card.classes, strict=True)
        )
        label_usage = "gave only the class proportions" if uses_labels else "were not used"
        warnings.append(
            f"The labels ({counts_text}) {label_usage}. "
            f"Label {_MIN_SUBJECTS_PER_CLASS} or more subjects of each class."
        )
    if uses_labels:
        class_fractions = label_counts / len(labels)
    assert class_fractions is not None
    class_logits = model.fitted.arrays.get(format_array_name("class_logits", signals))
    if class_logits is None and not np.allclose(class_fractions, 1 / class_count):
        raise FedmddError(
            "The model stores no mean logits by class, so it cannot adjust for unequal class proportions. "
            f"Label {_MIN_SUBJECTS_PER_CLASS} or more subjects of each class."
        )
    expected_mean = (
        0 if class_logits is None else class_fractions @ (class_logits - class_logits.mean(axis=0))
    )
    return expected_mean - logits.mean(axis=0)  # type: ignore[no-any-return]


def _fit_ood_arrays(fitted: FittedStudy, signal: str, subjects: Sequence[SubjectInputs]) -> dict[str, Array]:
    """Return the hospital's feature centre and out-of-distribution limit for `signal`, by array name.

    The limit is never below the model's original one. The result is empty if the model has no limit.
    """
    input_name = get_ood_input_name(fitted, signal)
    if f"{input_name}.limit" not in fitted.arrays:
        return {}
    subject_means = [compute_input_means(inputs, fitted) for inputs in subjects]
    centre_arrays = {
        f"{name}.centre": np.mean([means[name] for means in subject_means], axis=0).astype(np.float32)
        for name in fitted.study.get_input_names(signal)
    }
    distances = np.array(
        [
            compute_log_distances(means, fitted.copy_with_arrays(centre_arrays), signal)
            for means in subject_means
        ]
    )
    limit = np.maximum(
        compute_limits(distances.mean(axis=0), distances.std(axis=0, ddof=1), len(subjects)),
        fitted.arrays[f"{input_name}.limit"],
    )
    return centre_arrays | {f"{input_name}.adapted_limit": limit}
