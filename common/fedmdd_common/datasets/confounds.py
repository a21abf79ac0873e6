"""The warnings of a local check about attributes that predict the label. They stay at the site."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from fedmdd_common.arrays import Array
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.attributes import PERIOD_KIND, Attribute, list_attributes
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.signals import SIGNALS
from fedmdd_common.subjects import Problem

# The significance level for a rule with at least this balanced accuracy. The levels are strict because each
# rule is the best of many candidates.
_SIGNIFICANCE_BY_MIN_ACCURACY = {1.0: 0.05, 0.75: 0.002, 0.7: 0.0001}
# A one-attribute classifier: its boolean predictions (n_subjects,), and its condition as text.
_Rule = tuple[Array, str]


def find_confounds(subjects: Sequence[PreparedSubject], study: Study) -> list[Problem]:
    """Return a warning for each attribute, such as age, that predicts the labels of `subjects`.

    There is also one for each signal whose recordings differ in their reference electrode, unless the study's
    preprocessing makes the reference irrelevant.
    """
    attributes = [
        *list_attributes(study, study.signals),
        Attribute("site", "site", lambda prepared: prepared.subject.site),
    ]
    messages = [
        message for attribute in attributes if (message := _describe_confound(attribute, subjects, study))
    ]
    for name in study.configured_signals:
        signal = SIGNALS[name]
        references = sorted({subject.setup.get(name, {}).get("reference", "") for subject in subjects} - {""})
        if len(references) > 1 and "reference" not in signal.get_invariant_setup_keys(
            study.get_signal_settings(name)
        ):
            messages.append(
                f"{signal.title} references differ ({', '.join(references)}), which changes the spectra."
            )
    return [Problem(None, None, "warning", message) for message in messages]


def _describe_confound(attribute: Attribute, subjects: Sequence[PreparedSubject], study: Study) -> str | None:
    """Return the message about a rule that predicts the labels from `attribute`, if it is significant."""
    known_subjects = [subject for subject in subjects if attribute.get_value(subject) is not None]
    column = np.array([attribute.get_value(subject) for subject in known_subjects])
    labels = np.array([subject.label for subject in known_subjects])
    if len(set(labels)) < 2:
        return None
    fit_rule = _fit_categorical_rule if column.dtype.kind == "U" else _fit_threshold_rule
    candidates = []
    for label in sorted(set(labels), reverse=True):
        in_class = labels == label
        if (rule := fit_rule(column, in_class)) and (
            accuracy := _compute_significant_accuracy(rule[0], in_class)
        ):
            candidates.append((accuracy, study.classes[label], in_class, rule))
    if not candidates:
        return None
    _, class_name, in_class, (predicted, description) = max(
        candidates, key=lambda candidate: round(candidate[0], 9)
    )
    description = "the later one" if attribute.kind == PERIOD_KIND else description  # a card may quote it
    return (
        f"Confound: the label can be predicted from the {attribute.name}. It is {description} for "
        f"{(predicted & in_class).sum()} of {in_class.sum()} {class_name} subjects and "
        f"{(predicted & ~in_class).sum()} of the {(~in_class).sum()} others. A model may learn that instead."
    )


def _fit_categorical_rule(column: Array, in_class: Array) -> _Rule | None:
    """Return a rule that predicts the mask `in_class` from the categories in `column`, or None.

    Both are (n_subjects,). The rule selects each category that is more frequent within the class than outside
    it, and that two or more of the class have. It is a pair: its boolean predictions, and up to five of the
    categories as text.
    """
    class_counts, other_counts = Counter(column[in_class]), Counter(column[~in_class])
    # A value that only one subject has would predict that subject's label, and would not generalise.
    overrepresented = sorted(
        value
        for value, count in class_counts.items()
        if count > 1 and count / class_counts.total() > other_counts[value] / other_counts.total()
    )
    return (np.isin(column, overrepresented), " or ".join(overrepresented[:5])) if overrepresented else None


def _fit_threshold_rule(column: Array, in_class: Array) -> _Rule | None:
    """Return the rule `column >= threshold` with the best balanced accuracy for the mask `in_class`.

    Both are (n_subjects,). The rule is a pair: its boolean predictions, and its condition as text. Return
    None unless the class's median is above that of the other subjects.
    """
    class_values, other_values = np.sort(column[in_class]), np.sort(column[~in_class])
    if np.median(class_values) <= np.median(other_values):
        return None
    youden_indices = np.searchsorted(other_values, class_values) / len(other_values) - np.searchsorted(
        class_values, class_values
    ) / len(class_values)
    threshold = class_values[youden_indices.argmax()]
    return column >= threshold, f"{threshold:.4g} or more"


def _compute_significant_accuracy(predicted: Array, in_class: Array) -> float | None:
    """Return the balanced accuracy of `predicted` if it is high and significant (Fisher's test), or None."""
    accuracy = float(predicted[in_class].mean() + 1 - predicted[~in_class].mean()) / 2
    levels = (
        level for min_accuracy, level in _SIGNIFICANCE_BY_MIN_ACCURACY.items() if accuracy >= min_accuracy
    )
    if not (significance_level := next(levels, None)):
        return None
    # The margin allows for rounding error: three subjects against three give exactly 0.05.
    return (
        accuracy if compute_fisher_p_value(predicted, in_class) <= significance_level * (1 + 1e-9) else None
    )


def compute_fisher_p_value(predicted: Array, in_class: Array) -> float:
    """Return the one-sided p-value of Fisher's exact test on two boolean masks (n_subjects,).

    It is the probability that a random subset of the size of `predicted` overlaps `in_class` at least as
    much. Importing `scipy.stats` for this would cost each site about half a second.
    """
    predicted_count, class_count, observed_overlap = (
        int(mask.sum()) for mask in (predicted, in_class, predicted & in_class)
    )
    other_count = len(in_class) - class_count
    log_subset_count = _compute_log_binomial(len(in_class), predicted_count)
    return sum(
        math.exp(
            _compute_log_binomial(class_count, overlap)
            + _compute_log_binomial(other_count, predicted_count - overlap)
            - log_subset_count
        )
        for overlap in range(observed_overlap, min(predicted_count, class_count) + 1)
    )


def _compute_log_binomial(n: int, k: int) -> float:
    """Return the natural logarithm of the binomial coefficient "`n` choose `k`"."""
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
