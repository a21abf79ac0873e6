"""A cohort as one study sees it: each subject with the recordings of one visit, and their target."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from fedmdd_common.config.study import Study
from fedmdd_common.config.targets import OutcomeSettings
from fedmdd_common.data_settings import SETTINGS_FILE, DataSettings
from fedmdd_common.formatting import format_name_list
from fedmdd_common.questionnaires import QUESTIONNAIRES
from fedmdd_common.subjects import TARGET_COLUMN, Cohort, Problem, Subject, Visit
from fedmdd_common.tasks.labels import get_diagnosis
from fedmdd_common.visit_names import find_visit_in_path, normalise_visit

# A column with such a header restates an outcome, so no model of one may see it.
_OUTCOME_HEADER = re.compile(r"respon(se|der|ded)|remi(ssion|tter|tted)|change|outcome")


def select_visits(cohort: Cohort, study: Study) -> Cohort:
    """Return `cohort` with only what `study` may use of each subject. A second call changes nothing.

    A target that is an outcome or a covariate moves to the value `TARGET_COLUMN`. The subjects of the result
    have no `visits`.
    """
    problems = list(cohort.problems)
    if outcome := study.outcome:
        problems += _check_visit_names(cohort, outcome)
        subjects = [
            _select_baseline(subject, outcome, cohort.settings, problems) for subject in cohort.subjects
        ]
    else:
        subjects = _select_recorded_visits(cohort, study, problems)
        if study.target not in ("label", *QUESTIONNAIRES):
            subjects = [_move_to_target(subject, study.target) for subject in subjects]
    return replace(cohort, subjects=tuple(subjects), problems=tuple(problems))


def _select_recorded_visits(cohort: Cohort, study: Study, problems: list[Problem]) -> list[Subject]:
    """Return the subjects with each signal's first visit, or with all visits if `study` pools them."""
    subjects, used_counts = [], Counter[str]()
    for subject in cohort.subjects:
        first_recordings = dict(subject.recordings)
        for signal, paths in subject.recordings.items():
            names = [name for name, visit in subject.visits.items() if name and signal in visit.recordings]
            later_paths = {path for name in names[1:] for path in subject.visits[name].recordings[signal]}
            if later_paths := later_paths and later_paths - {*subject.visits[names[0]].recordings[signal]}:
                first_recordings[signal] = tuple(path for path in paths if path not in later_paths)
                first_name = names[0]
        if first_recordings != subject.recordings:
            used_counts[first_name] += 1
            if study.visits == "all" and len(_list_recorded_diagnoses(subject)) > 1:
                message = "has different diagnoses at the visits that the study pools, and is left out."
                problems.append(Problem(None, subject.id, "error", message))
                continue
        if subject.visits:
            subject = replace(
                subject,
                visits={},
                recordings=subject.recordings if study.visits == "all" else first_recordings,
            )
        subjects.append(subject)
    if used_counts:
        consequence = (
            "The study pools them."
            if study.visits == "all"
            else f"Only the first ({format_name_list([*used_counts])}) is used. A study pools them with "
            'visits = "all", or predicts a later score with [outcome].'
        )
        problems.append(
            Problem(
                None,
                None,
                "warning",
                f"{used_counts.total()} subjects were recorded at several visits. {consequence}",
            )
        )
    return subjects


def _list_recorded_diagnoses(subject: Subject) -> set[str]:
    """Return the diagnoses that the visits of `subject` with a recording have by their label or scores."""
    return {
        get_diagnosis(replace(subject, label=visit.label or subject.label, scores=visit.scores))
        for visit in subject.visits.values()
        if visit.recordings
    } - {""}


def _move_to_target(subject: Subject, column: str) -> Subject:
    return replace(
        subject,
        values={TARGET_COLUMN if name == column else name: value for name, value in subject.values.items()},
    )


def _check_visit_names(cohort: Cohort, outcome: OutcomeSettings) -> list[Problem]:
    """Return an error for each visit of `outcome` that is not among the named visits of `cohort`."""
    names = list(dict.fromkeys(name for subject in cohort.subjects for name in subject.visits if name))
    return [
        Problem(
            None,
            None,
            "warning",
            f"No row or recording has the visit {name!r}. The visits are {format_name_list(names, 12)}. "
            f"Give the study's name for each under [visits] in {SETTINGS_FILE}.",
        )
        for name in (outcome.baseline_visit, outcome.follow_up_visit)
        if len(names) > 1 and normalise_visit(name) not in names
    ]


def _select_baseline(
    subject: Subject, outcome: OutcomeSettings, settings: DataSettings, problems: list[Problem]
) -> Subject:
    """Return `subject` with what was known at the baseline visit, and with their outcome if they have one."""
    if TARGET_COLUMN in subject.values:
        return subject
    baseline_name, follow_up_name = map(normalise_visit, (outcome.baseline_visit, outcome.follow_up_visit))
    visits = subject.visits or {"": Visit(subject.recordings, None, subject.scores, subject.values)}
    undated, baseline, follow_up = (visits.get(name, Visit()) for name in ("", baseline_name, follow_up_name))
    names = list(visits)  # in chronological order, after ""
    known_visits = (
        [visits[name] for name in names[: names.index(baseline_name) + 1] if name != follow_up_name]
        if baseline_name in visits
        else [undated]
    )
    scores = {name: score for visit in known_visits for name, score in visit.scores.items()}
    values = {name: value for visit in known_visits for name, value in visit.values.items()}
    # A wide table has a column for each visit, such as hamd_week8.
    by_visit = {
        visit: value
        for name, value in values.items()
        if (visit := _parse_wide_header(name, outcome.scale, settings))
    }
    baseline_score = by_visit.get(baseline_name, (scores | values).get(outcome.scale, math.nan))
    follow_up_score = by_visit.get(
        follow_up_name, {**follow_up.scores, **follow_up.values}.get(outcome.scale, math.nan)
    )
    values = {
        name: value for name, value in values.items() if not _may_follow_baseline(name, outcome, settings)
    }
    questionnaire = QUESTIONNAIRES.get(outcome.scale)
    if is_baseline_valid := _is_valid_score(baseline_score, outcome):
        (scores if questionnaire else values)[outcome.scale] = baseline_score
    is_control = bool(subject.label) and get_diagnosis(subject) == "hc"
    if (
        is_baseline_valid
        and _is_valid_score(follow_up_score, outcome)
        and not is_control
        and (target := outcome.compute_value(baseline_score, follow_up_score)) is not None
    ):
        values[TARGET_COLUMN] = target
    recordings: Mapping[str, tuple[Path, ...]] = {**undated.recordings, **baseline.recordings}
    if any(set(paths) & {*follow_up.recordings.get(signal, ())} for signal, paths in recordings.items()):
        message = "has a recording listed at both visits, which is used as the baseline's."
        problems.append(Problem(None, subject.id, "warning", message))
    return replace(
        subject,
        recordings=dict(recordings),
        scores=scores,
        values=values,
        visits={},
        recording_date=baseline.recording_date or subject.recording_date,
    )


def _is_valid_score(score: float, outcome: OutcomeSettings) -> bool:
    questionnaire = QUESTIONNAIRES.get(outcome.scale)
    return 0 <= score <= questionnaire.high if questionnaire else math.isfinite(score)


def _parse_wide_header(header: str, scale: str, settings: DataSettings) -> str:
    """Return the visit in `header` if that is `scale` at one visit, such as hamd_week8, or else ""."""
    aliases = QUESTIONNAIRES[scale].aliases if scale in QUESTIONNAIRES else (re.sub(r"[\W_]", "", scale),)
    name = "|".join(r"[\W_]*".join(map(re.escape, alias)) for alias in sorted(aliases, key=len, reverse=True))
    column = rf"(?:{name})(?:[\W_]*(?:total|score|sum))*"
    match = re.fullmatch(rf"{column}(.*)", header) or re.fullmatch(rf"(.*?){column}", header)
    return settings.resolve_visit(match[1].strip("_ .-")) if match else ""


def _may_follow_baseline(header: str, outcome: OutcomeSettings, settings: DataSettings) -> bool:
    """Return whether the column `header` may hold something from after the baseline visit of `outcome`."""
    baseline_name, follow_up_name = map(normalise_visit, (outcome.baseline_visit, outcome.follow_up_visit))
    words = re.findall(r"[^\W_]+", header)
    visit = _parse_wide_header(header, outcome.scale, settings) or settings.resolve_visit(
        find_visit_in_path(header)
    )
    names_follow_up = not follow_up_name.isdigit() and follow_up_name in map(settings.resolve_visit, words)
    return (
        visit not in ("", baseline_name)
        or names_follow_up
        or bool(words and _OUTCOME_HEADER.fullmatch(words[-1]))
    )
