"""Matching of a subject table's headers to the standard columns, by spelling or by the site's settings."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from fedmdd_common.data_settings import SETTINGS_FILE
from fedmdd_common.datasets.cohort.exclusions import EXCLUSION_HEADER, POSSIBLE_EXCLUSION_HEADER
from fedmdd_common.datasets.cohort.items import find_item_columns
from fedmdd_common.errors import FedmddError
from fedmdd_common.questionnaires import QUESTIONNAIRES
from fedmdd_common.signals import SIGNALS

COLUMNS_SETTING_HINT = f"under [columns] in {SETTINGS_FILE}"
# These headers may also mean a trial arm or a visit type.
AMBIGUOUS_LABEL_HEADERS = ("group", "class", "type")


def _list_total_headers(*names: str) -> tuple[str, ...]:
    """Return the possible headers of a questionnaire's total score, in order of precedence.

    `names` are the questionnaire's aliases. Each gets suffixes such as "total", and the bare names come last.
    """
    return (*(name + suffix for suffix in ("total", "totalscore", "sum", "score") for name in names), *names)


# The normalised headers of each standard column. If a table has several, the earliest here is used.
_HEADERS = {
    "subject": (
        "subject",
        "subjectid",
        "participantid",
        "participant",
        "patientid",
        "studyid",
        "subjectcode",
        "participantcode",
        "subjectnumber",
        "studynumber",
        "subjid",
        "id",
        "recordid",
        "mrn",
    ),
    "label": (
        "label",
        "diagnosis",
        "clinicaldiagnosis",
        "primarydiagnosis",
        "diagnose",
        "dx",
        "phq8binary",
        *AMBIGUOUS_LABEL_HEADERS,
    ),
    "site": ("site",),
    "visit": ("visit", "redcapeventname", "eventname", "sessionid", "session", "timepoint"),
    "excluded": (),  # see EXCLUSION_HEADER: every column that matches it counts
    "recording_date": ("recordingdate", "dateofrecording", "eegdate", "acquisitiondate", "visitdate"),
    "age": ("age",),
    "sex": ("sex", "gender"),
    **{name: _list_total_headers(*scale.aliases) for name, scale in QUESTIONNAIRES.items()},
}
_HEADERS["phq9"] += ("phqtotal", "phqscore")
# A questionnaire's version in parentheses, which is part of its name.
_VERSION_IN_PARENTHESES = re.compile(r"^(bdi|ham.?d|hdrs|hrsd)\W*\((ii|2|fs|fast.?screen|pc|24)(.?items?)?\)")


LABEL_HEADERS = _HEADERS["label"]
STANDARD_COLUMNS = tuple(_HEADERS)


@dataclass(frozen=True)
class ColumnIndices:
    """The column indices of a header row, by how each column is used."""

    standard_columns: dict[str, int]  # by standard column name
    other_columns: dict[str, int]  # by lower-case header
    alternative_columns: list[int]  # unused columns that may also hold the subject id or the label
    item_columns: list[int]  # items that are named like their questionnaire, if it has no total
    exclusions: list[int]  # every withdrawal or exclusion column
    unread_exclusions: list[int]  # other columns whose header may mean the same
    items: dict[str, list[int]] = field(default_factory=dict)  # by questionnaire


def identify_columns(
    header: Sequence[str],
    configured_headers: Mapping[str, str],
    *,
    instrument: str = "",
    allow_subject_only: bool = False,
) -> ColumnIndices | None:
    """Return the columns of the row `header`, or None if it is not a header row.

    A header row has a subject column and, unless `allow_subject_only`, another standard column.
    `configured_headers` is the site's [columns] table, where "" disables a column. `instrument` names the
    questionnaire of a supplementary table, whose total may be headed "total", "sum" or "score". Raises
    `FedmddError` if `configured_headers` has an unknown key or two columns match equally well.
    """
    raw_headers = [cell.strip().casefold() for cell in header]
    normalised_headers = list(map(normalise_header, header))
    if instrument:
        normalised_headers = [
            normalise_header(instrument) + name if name in ("total", "sum", "score") else name
            for name in normalised_headers
        ]
    recording_headers = {
        signal.column: (signal.column, *signal.column_aliases)
        for signal in SIGNALS.values()
        if signal.suffixes
    }
    if unknown_columns := [
        column for column in configured_headers if column not in _HEADERS | recording_headers
    ]:
        raise FedmddError(
            f"{unknown_columns[0]} {COLUMNS_SETTING_HINT} is not one of "
            f"{', '.join(_HEADERS | recording_headers)}."
        )
    configured_indices = {
        key: _find_header_indices(name, raw_headers, normalised_headers)
        for key, name in configured_headers.items()
    }
    skipped_indices = _find_questionnaire_items(raw_headers, normalised_headers) | {
        index for indices in configured_indices.values() for index in indices
    }
    skipped_indices |= {
        index
        for index, name in enumerate(normalised_headers)
        if instrument and name in AMBIGUOUS_LABEL_HEADERS
    }
    matches = {}
    for column, spellings in (_HEADERS | recording_headers).items():
        candidates = (
            [
                index
                for index, name in enumerate(normalised_headers)
                if name == spelling and index not in skipped_indices
            ]
            for spelling in spellings
        )
        default_indices = next(filter(None, candidates), [])
        if indices := configured_indices.get(column, default_indices):
            matches[column] = indices
    exclusions = _find_exclusion_columns(normalised_headers, configured_headers, configured_indices)
    if exclusions and "excluded" not in configured_headers:
        matches["excluded"] = exclusions[:1]
    if "subject" not in matches:
        return None
    items = find_item_columns(normalised_headers, matches)
    items = {name: indices for name, indices in items.items() if configured_headers.get(name) != ""}
    if not (allow_subject_only or exclusions or items or len(matches) > 1):
        return None
    for column, indices in matches.items():
        if len(indices) > 1:
            raise FedmddError(
                f"has two columns named {normalised_headers[indices[0]]}. Keep one, "
                f"or name the one for {column} {COLUMNS_SETTING_HINT}. "
                "A subject may have several rows."
            )
    standard_indices = {column: indices[0] for column, indices in matches.items()}
    used_indices = {*standard_indices.values(), *exclusions}
    other_indices = [index for index in range(len(header)) if index not in used_indices]
    header_counts = Counter(raw_headers)
    # Neither a second id or label column nor a column with a duplicate header may become a model input.
    reserved_headers = {spelling for spellings in _HEADERS.values() for spelling in spellings}
    reserved_headers.update(filter(EXCLUSION_HEADER.fullmatch, normalised_headers))
    missing_total_headers = {
        spelling
        for name in QUESTIONNAIRES
        if name not in standard_indices | configured_indices
        for spelling in _HEADERS[name]
    }
    return ColumnIndices(
        standard_indices,
        {
            raw_headers[index]: index
            for index in other_indices
            if raw_headers[index]
            and header_counts[raw_headers[index]] == 1
            and normalised_headers[index] not in reserved_headers
        },
        [
            index
            for index in other_indices
            if not instrument
            and any(
                key not in configured_headers and can_hold_column(key, header[index])
                for key in ("subject", "label")
            )
        ],
        []
        if items or standard_indices.keys() & QUESTIONNAIRES
        else [index for index in other_indices if normalised_headers[index] in missing_total_headers],
        exclusions,
        [index for index in other_indices if POSSIBLE_EXCLUSION_HEADER.search(raw_headers[index])],
        items,
    )


def _find_exclusion_columns(
    normalised_headers: Sequence[str],
    configured_headers: Mapping[str, str],
    configured_indices: Mapping[str, list[int]],
) -> list[int]:
    """Return the indices of the column configured as `excluded` and of those with an exclusion header.

    Configuring one column does not disable the others. Only `excluded = ""` does.
    """
    if configured_headers.get("excluded") == "":
        return []
    reserved_indices = {index for indices in configured_indices.values() for index in indices}
    return configured_indices.get("excluded", []) + [
        index
        for index, header in enumerate(normalised_headers)
        if index not in reserved_indices and EXCLUSION_HEADER.fullmatch(header)
    ]


@lru_cache(maxsize=2**15)
def can_hold_column(column: str, header: str) -> bool:
    """Return whether a column with `header` may hold the standard `column`, "subject" or "label"."""
    is_diagnosis = re.search(r"diagn|scid|(?<![a-z])(dx|mdd)(?![a-z])", header, re.IGNORECASE)
    return normalise_header(header) in _HEADERS[column] or bool(column == "label" and is_diagnosis)


def is_standard_header(header: str) -> bool:
    """Return whether `header` alone names a standard column."""
    return any(normalise_header(header) in spellings for spellings in _HEADERS.values())


@lru_cache(maxsize=2**14)  # each header of a wide table is compared with each standard column
def normalise_header(header: str) -> str:
    """Return `header` in lower case and NFKC form, without parenthesised text, spaces or punctuation."""
    text = _VERSION_IN_PARENTHESES.sub(r"\1\2", unicodedata.normalize("NFKC", header).casefold())
    return re.sub(r"\(.*?\)|[\W_]", "", text)


def _find_header_indices(
    configured_header: str, raw_headers: Sequence[str], normalised_headers: Sequence[str]
) -> list[int]:
    """Return the indices of the columns that `configured_header` names.

    It is compared with the case-folded `raw_headers`, and if none matches, with `normalised_headers`.
    """
    exact_indices = [
        index for index, header in enumerate(raw_headers) if header == configured_header.strip().casefold()
    ]
    return (
        exact_indices
        or [
            index
            for index, header in enumerate(normalised_headers)
            if header == normalise_header(configured_header)
        ]
        if configured_header
        else []
    )


def _find_questionnaire_items(raw_headers: Sequence[str], normalised_headers: Sequence[str]) -> set[int]:
    """Return the indices of the headers that name one questionnaire item and not a total.

    Beside phq1 and phq2, phq9 is the ninth item, and so is "PHQ-9 (item 9)".
    """
    stems = [match[1] if (match := re.fullmatch(r"([a-z]+)\d+", name)) else "" for name in normalised_headers]
    stem_counts = Counter(stem for stem, _ in set(zip(stems, normalised_headers, strict=True)) if stem)
    return {
        index
        for index, (text, stem) in enumerate(zip(raw_headers, stems, strict=True))
        if stem_counts[stem] >= 3 or re.search(r"\((item|question|q) ?\d", text)
    }
