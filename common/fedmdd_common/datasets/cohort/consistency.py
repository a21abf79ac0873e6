"""Consistency checks of a subject table: contradicted labels, and one subject under several ids."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from fedmdd_common.datasets.cohort.cells import is_blank, strip_zero_decimals
from fedmdd_common.datasets.cohort.columns import (
    AMBIGUOUS_LABEL_HEADERS,
    COLUMNS_SETTING_HINT,
    LABEL_HEADERS,
    can_hold_column,
    normalise_header,
)
from fedmdd_common.datasets.cohort.sheet import Row
from fedmdd_common.formatting import format_name_list
from fedmdd_common.questionnaires import QUESTIONNAIRES
from fedmdd_common.subjects import Subject
from fedmdd_common.tasks.labels import parse_depression_class

_SESSION_ID = re.compile(
    r"(.{1,80}?)(?:(?:[-_ "
    r".]|(?<=\d))(?:v|visit|s|ses|session|t|run|w|wk|week|day|pre|post|baseline|bl|fu|follow.?up|e[co])[-_ "
    r"]?\d{0,4}){1,4}",
    re.IGNORECASE,
)
_SESSION_CAUSE = "they differ only in a suffix that names sessions of one person"
# In "site2_s1" or "MDD_S1" the suffix numbers subjects, and a group has more of them than a person sessions.
_GROUP_WORDS = re.compile(r"control|patient|healthy|depress|site|cent(er|re)|group|study", re.IGNORECASE)
_MIN_PSEUDONYM_LENGTH, _MAX_SESSION_COUNT = 6, 12


def find_inconsistencies(
    subjects: Sequence[Subject], rows_by_subject: Mapping[str, Sequence[Row]], label_header: str | None
) -> Iterator[str]:
    """Yield a warning for each sign of duplicate subjects, or of labels that other columns contradict.

    `label_header` is the header of the column that gave the labels, or None if there is none.
    """
    yield from _find_duplicate_subjects(rows_by_subject)
    if not label_header:
        unused_headers = dict.fromkeys(
            name
            for subject_rows in rows_by_subject.values()
            for row in subject_rows
            for name in row.alternative_cells
            if can_hold_column("label", name)
        )
        if unused_headers and any(
            QUESTIONNAIRES[name].gives_label for subject in subjects for name in subject.scores
        ):
            yield (
                f"Scores give the labels, and {format_name_list([*unused_headers])} is not read. "
                f"To confirm or change that, name the label {COLUMNS_SETTING_HINT}."
            )
        return
    classes = {
        subject.id: name for subject in subjects if (name := parse_depression_class(subject.label or ""))
    }
    remedy = f"If another column holds the diagnosis, name it as label {COLUMNS_SETTING_HINT}."
    for questionnaire, scale in QUESTIONNAIRES.items():
        mild_cutoff, depression_cutoff = scale.bands["mild"], scale.depression_cutoff
        scores = {
            subject.id: score
            for subject in subjects
            if subject.id in classes and (score := subject.scores.get(questionnaire)) is not None
        }
        if contradicted_ids := [
            subject_id
            for subject_id, score in scores.items()
            if (score >= depression_cutoff if classes[subject_id] == "HC" else score < mild_cutoff)
        ]:
            yield (
                f"The label, from the column {label_header}, contradicts {questionnaire} for "
                f"{len(contradicted_ids)} of {len(scores)} subjects ({format_name_list(contradicted_ids)}): "
                f"HC from {depression_cutoff}, or MDD below {mild_cutoff}. {remedy}"
            )
    conflict_counts = Counter(
        other_header
        for subject_id, class_name in classes.items()
        for other_header in {
            other_header
            for row in rows_by_subject[subject_id]
            for other_header, text in row.alternative_cells.items()
            if normalise_header(other_header) in LABEL_HEADERS
            and parse_depression_class(strip_zero_decimals(text)) not in (None, class_name)
        }
    )
    for other_header, count in conflict_counts.items():
        if not (
            normalise_header(label_header) == "label"
            and normalise_header(other_header) in AMBIGUOUS_LABEL_HEADERS
        ):
            yield (
                f"The label is from the column {label_header}. The column {other_header} contradicts it for "
                f"{count} of {len(classes)} subjects, and is not used. To confirm or change that, "
                f"name the label {COLUMNS_SETTING_HINT}."
            )


def _find_duplicate_subjects(rows_by_subject: Mapping[str, Sequence[Row]]) -> Iterator[str]:
    """Yield a warning for each cause to suspect that several ids belong to one subject.

    Such a subject could be in the training set under one id and in the test set under another.
    """
    id_groups: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for subject_id, subject_rows in rows_by_subject.items():
        if (match := _SESSION_ID.fullmatch(subject_id)) and (
            (match[1][-1].isdigit() or len(match[1]) >= _MIN_PSEUDONYM_LENGTH)
            and not (
                _GROUP_WORDS.search(match[1])
                and re.match(r"\W?_?s\d", subject_id[match.end(1) :], re.IGNORECASE)
            )
        ):
            id_groups[_SESSION_CAUSE, match[1]][subject_id] = None
        for header, text in (cell for row in subject_rows for cell in row.alternative_cells.items()):
            if not is_blank(text) and can_hold_column("subject", header):
                id_groups[f"they share their {header}", text][subject_id] = None
    for cause, ids in {
        cause: ids
        for (cause, _), ids in id_groups.items()
        if 1 < len(ids) <= (_MAX_SESSION_COUNT if cause == _SESSION_CAUSE else len(ids))
    }.items():
        yield (
            f"Ids such as {format_name_list([*ids])} count as different subjects, though {cause}. "
            f"Give each subject one id, or name the subject {COLUMNS_SETTING_HINT}."
        )
