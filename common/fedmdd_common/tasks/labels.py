"""Mapping the labels in a subject table to the study's classes, by name and never by position."""

import bisect
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from fedmdd_common.config.study import DEPRESSION_CLASSES, Study
from fedmdd_common.data_settings import SETTINGS_FILE
from fedmdd_common.errors import FedmddError
from fedmdd_common.formatting import format_name_list
from fedmdd_common.questionnaires import QUESTIONNAIRES
from fedmdd_common.signals import SIGNALS
from fedmdd_common.subjects import Cohort, Problem, Subject

_SPELLINGS_BY_CLASS = {
    "HC": "hc, h, healthy, healthy control, healthy controls, control, controls, ctrl, ctl, normal control, "
    "nc, not depressed, non depressed, nondepressed, no depression, non mdd, "
    "0, false, no, unchecked, 健康, 对照, 健康对照, 对照组",
    "MDD": "mdd, depressed, depression, depressive, dep, major depression, major depressive disorder, "
    "mdd patient, 1, true, yes, checked, 抑郁, 抑郁症, 抑郁组",
}
_CLASS_BY_SPELLING = {
    spelling: name for name, spellings in _SPELLINGS_BY_CLASS.items() for spelling in spellings.split(", ")
}
# These labels map to HC or MDD only if those are the study's classes.
_CLASS_BY_AMBIGUOUS_LABEL = {"normal": "HC", "patient": "MDD", "patients": "MDD", "case": "MDD"}

_FILLER_PATTERN = (
    r"\b(group|(participant|subject|volunteer|individual|patient|adult)s?( diagnosed)?( with)?)\b"
)
# F32 and F33, except the codes of remission.
_DEPRESSIVE_EPISODE_CODE = re.compile(r"f ?3[23](\.?[0-389]\d?)?")
_MAX_CLASS_COUNT = 20
_MAX_STRAY_CODE_COUNT = 2


@lru_cache(4096)
def normalise_label(label: str) -> str:
    """Return "HC" or "MDD" if `label` is a known spelling or ICD-10 code of either, or else `label`."""
    if _DEPRESSIVE_EPISODE_CODE.fullmatch(folded := _fold_label(label)):
        return "MDD"
    return _CLASS_BY_SPELLING.get(folded) or _CLASS_BY_SPELLING.get(
        " ".join(re.sub(_FILLER_PATTERN, " ", folded).split()), label
    )


def parse_depression_class(text: str) -> str | None:
    """Return "HC" or "MDD" if `text`, a label or a description like "Healthy (n = 9)", names it, or None."""
    name = normalise_label(re.sub(r"\(.*\)", "", text))
    return name if name in DEPRESSION_CLASSES else None


def describe_missing_labels(cohort: Cohort, study: Study) -> str | None:
    """Return an error message if `cohort` has subjects but none has the study's target, or else None."""
    if not cohort.subjects or any(_get_target_label(subject, study) for subject in cohort.subjects):
        return None
    header_note = (
        f" These headers are not understood: {format_name_list(cohort.other_headers, 24)}."
        if cohort.other_headers
        else ""
    )
    return (
        f"The table has no {_describe_target(study)} for anyone.{header_note} "
        f"Fill in the column {study.list_target_names()[-1]}, or name it under [columns] in {SETTINGS_FILE}."
        + "".join(
            f" It has {scale.title} scores, which are called {name}."
            for name, scale in QUESTIONNAIRES.items()
            if name in cohort.columns and name not in study.list_target_names() and study.target != "label"
        )
        + (
            f" The visits must be named as in the study, or under [visits] in {SETTINGS_FILE}."
            if study.outcome
            else ""
        )
    )


def unify_label_spellings(labels: Iterable[str], mapping: Mapping[str, str]) -> dict[str, str]:
    """Return a dictionary from each distinct label in `labels` to its canonical spelling.

    `labels` has one entry per subject. `mapping`, the site's `[labels]` table, is applied first. Known
    spellings become "HC" or "MDD", and other labels that differ only in case or separators get one spelling.
    The codes 0 and 1 stay as they are if more than a few subjects have other codes.
    """
    folded_mapping = {_fold_label(label): name for label, name in mapping.items()}
    counts = Counter(labels)
    distinct_labels = sorted(counts)
    code_counts = {
        label: count for label, count in counts.items() if label.isdigit() and label not in folded_mapping
    }
    other_code_count = sum(count for label, count in code_counts.items() if label not in ("0", "1"))
    # If there is also a code 2, then 1 need not mean MDD. A few stray codes leave 0 and 1 as HC and MDD.
    has_only_stray_codes = (
        "0" in code_counts
        and other_code_count <= max(_MAX_STRAY_CODE_COUNT, counts.total() // 50)
        and other_code_count < code_counts["0"]
    )
    has_multiclass_codes = bool(other_code_count) and not has_only_stray_codes
    first_spellings: dict[str, str] = {}
    spellings = {}
    for label in distinct_labels:
        name = folded_mapping.get(_fold_label(label), label)
        is_literal = name.isdigit() and (has_multiclass_codes or label in folded_mapping)
        spellings[label] = (
            name if is_literal else first_spellings.setdefault(_fold_label(name), normalise_label(name))
        )
    return spellings


def infer_classes_and_signals(study: Study, cohort: Cohort) -> Study:
    """Return `study` with empty `classes` and `signals` inferred from `cohort`.

    Raises FedmddError if `cohort` has none of the requested signals, no labels, or fewer than two of the
    classes.
    """
    available_signals = list_available_signals(study, cohort)
    if not set(available_signals) & set(study.requested_signals):
        requested_names = " or ".join(study.requested_signals)
        if SIGNALS[study.requested_signals[0]].extract_from_table:
            raise FedmddError(
                f"{cohort.directory} has no numeric column that the study's [{requested_names}] names."
            )
        raise FedmddError(
            f"{cohort.directory} has no {requested_names} recordings.{format_first_error(cohort.problems)}"
        )
    if cause := describe_missing_labels(cohort, study):
        raise FedmddError(f"{cohort.directory}: {cause}")
    classes = study.classes or infer_classes(study, cohort)
    if len(classes) == 1:
        raise FedmddError(_describe_single_class(cohort, classes[0]))
    study = study.copy_with_changes(signals=study.signals or available_signals, classes=classes)
    problems = list(cohort.problems)
    present_classes = set(assign_classes(cohort.subjects, study, problems).values())
    if not present_classes:
        raise FedmddError(
            f"No subject in {cohort.directory} has one of the study's classes.{format_first_error(problems)}"
        )
    if len(present_classes) == 1:
        raise FedmddError(_describe_single_class(cohort, study.classes[present_classes.pop()]))
    return study


def list_available_signals(study: Study, cohort: Cohort) -> tuple[str, ...]:
    """Return the names of the signals in `study` for which any subject of `cohort` has data.

    A subject has data if the subject table lists a recording or values. No recording is opened.
    """
    return tuple(
        signal
        for signal in study.configured_signals
        if any(is_signal_listed(subject, signal, study) for subject in cohort.subjects)
    )


def is_signal_listed(subject: Subject, signal: str, study: Study) -> bool:
    """Return whether the subject table lists a recording of `signal`, or values of it, for `subject`."""
    if extract_from_table := SIGNALS[signal].extract_from_table:
        return extract_from_table(subject, study.get_signal_settings(signal)) is not None
    return bool(subject.recordings.get(signal))


def infer_classes(study: Study, cohort: Cohort) -> tuple[str, ...]:
    """Return the class names: the labels in `cohort`, or a questionnaire target's severity classes.

    Only subjects with a listed signal count. If every label means HC or MDD, both are returned, even if one
    is absent. Other labels are sorted, with "HC" first. Raises FedmddError if there are more than 20.
    """
    if study.target != "label":
        return study.get_default_classes()
    # A row of totals or a legend has no recordings, and must not become a class.
    recorded_subjects = [
        subject
        for subject in cohort.subjects
        if any(is_signal_listed(subject, signal, study) for signal in study.configured_signals)
    ]
    labels = {
        label
        for subject in recorded_subjects
        if (label := subject.label or _derive_label_from_score(subject))
    }
    if all(
        _CLASS_BY_AMBIGUOUS_LABEL.get(_fold_label(label), label) in DEPRESSION_CLASSES for label in labels
    ):
        return DEPRESSION_CLASSES
    if len(labels) > _MAX_CLASS_COUNT:
        raise FedmddError(
            f"{cohort.directory} has {len(labels)} different labels, "
            f"over the limit of {_MAX_CLASS_COUNT} classes. "
            "A questionnaire's score belongs in a column with its name, such as phq9."
        )
    return tuple(sorted(labels, key=lambda label: (label != "HC", label.casefold())))


def assign_classes(subjects: Sequence[Subject], study: Study, problems: list[Problem]) -> dict[str, int]:
    """Return the index in `study.classes` of each of `subjects` that has a class, by subject id.

    Appends to `problems` an error for each other subject, and a notice if any label was derived from a
    questionnaire score.
    """
    index_by_name = {normalise_label(name): class_index for class_index, name in enumerate(study.classes)}
    if set(index_by_name) == set(DEPRESSION_CLASSES):
        index_by_name |= {
            ambiguous_label: index_by_name[name]
            for ambiguous_label, name in _CLASS_BY_AMBIGUOUS_LABEL.items()
        }
    index_by_name = {_fold_label(name): class_index for name, class_index in index_by_name.items()}
    index_by_name |= {
        _fold_label(name): class_index for class_index, name in enumerate(study.classes) if not name.isdigit()
    }
    index_by_code = {name: class_index for class_index, name in enumerate(study.classes) if name.isdigit()}
    index_by_subject, derived_counts = {}, Counter[str]()
    for subject in subjects:
        label = _get_target_label(subject, study)
        class_index = (
            None if label is None else index_by_code.get(label, index_by_name.get(_fold_label(label)))
        )
        if class_index is not None:
            index_by_subject[subject.id] = class_index
            if study.target == "label" and subject.label is None:
                derived_counts[_list_label_questionnaires(subject)[0]] += 1
        elif label is None:
            if study.outcome and subject.label and get_diagnosis(subject) == "hc":
                problems.append(Problem(None, subject.id, "note", "is a control, and so has no outcome."))
            else:
                problems.append(Problem(None, subject.id, "error", f"has no {_describe_target(study)}."))
        else:
            message = (
                f"has the label {label!r}, which is not among the classes ({', '.join(study.classes)}). "
                f"Correct it, or give its class under [labels] in {SETTINGS_FILE}."
            )
            problems.append(Problem(None, subject.id, "error", message))
    if derived_count := derived_counts.total():
        rule = "MDD from " + " or else ".join(
            f"{scale.title} {scale.depression_cutoff}"
            for name, scale in QUESTIONNAIRES.items()
            if name in derived_counts
        )
        problems.append(
            Problem(
                None,
                None,
                "warning" if derived_count < len(index_by_subject) else "note",
                f"A score stands in for {derived_count} missing label(s): {rule}.",
            )
        )
    return index_by_subject


def get_diagnosis(subject: Subject) -> str:
    """Return the case-folded, normalised label of `subject`, such as "mdd", for any study.

    A missing label is derived from the PHQ-9 or BDI score. Without either, return "".
    """
    label = _fold_label(normalise_label(subject.label or _derive_label_from_score(subject) or ""))
    return _fold_label(_CLASS_BY_AMBIGUOUS_LABEL.get(label, label))


def format_first_error(problems: Sequence[Problem]) -> str:
    """Return a sentence about the first error in `problems`, to append to a message, or "" if none."""
    return next((f" First problem: {problem}" for problem in problems if problem.severity == "error"), "")


def _get_target_label(subject: Subject, study: Study) -> str | None:
    """Return the class name of `subject` for `study.target`, or None if the value is missing.

    For the target "label" it is the subject's label, or else one derived from the PHQ-9 or BDI score. For a
    questionnaire it is the severity class of the subject's score.
    """
    if study.target == "label":
        return subject.label or _derive_label_from_score(subject)
    if (score := subject.get_target(study.target)) is None or not (
        scale := study.target_scale
    ).low <= score <= scale.high:
        return None
    return [*scale.bands][bisect.bisect([*scale.bands.values()][1:], score)]


def _derive_label_from_score(subject: Subject) -> str | None:
    """Return "MDD" or "HC" from the first PHQ or BDI score of `subject`, or None without one."""
    for name in _list_label_questionnaires(subject):
        return "MDD" if subject.scores[name] >= QUESTIONNAIRES[name].depression_cutoff else "HC"
    return None


def _list_label_questionnaires(subject: Subject) -> list[str]:
    return [name for name, scale in QUESTIONNAIRES.items() if scale.gives_label and name in subject.scores]


def _describe_target(study: Study) -> str:
    """Return what a subject needs in order to have the target of `study`."""
    if outcome := study.outcome:
        return f"{outcome.scale} score at both {outcome.baseline_visit} and {outcome.follow_up_visit}"
    return "label" if study.target == "label" else f"{study.target} score"


def _fold_label(label: str) -> str:
    """Return `label` for comparison: NFKC, case-folded, with single spaces and no trailing full stop."""
    text = unicodedata.normalize("NFKC", label).casefold().strip().rstrip(".")
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", text)


def _describe_single_class(cohort: Cohort, label: str) -> str:
    return f"{cohort.directory} has a single class, {label}. A classifier needs subjects of at least two."
