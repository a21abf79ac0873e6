"""Selection of the resting-state EEG that a study requests, by annotations and file names."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from fedmdd_common.arrays import Array
from fedmdd_common.signals.eeg.settings import EegSettings
from fedmdd_common.signals.recording import Diagnostics

_EYES_REGEX = "(eyes?|augen|yeux|ojos|olhos|occhi|ogen) ?"
_EYE_STATE_PATTERNS = {
    "closed": rf"{_EYES_REGEX}(clos|shut|zu|geschl|ferm|cerr|fech|chius|dicht)|clos(e|e[sd]|ing) (\w+ )?eyes|"
    r"^closed$|rest ?closed|闭眼|閉眼",
    "open": rf"{_EYES_REGEX}(open|auf|offen|geoff|ouv|abie|aber|aper)|open(s|ed|ing)? (\w+ )?eyes|"
    r"^open(ed)?$|rest ?open|睁眼|開眼",
}
_EYE_STATE_ABBREVIATIONS = {
    "closed": r"\b(rest|rs)?ec\b|^(yf|eyec|e c)$",
    "open": r"\b(rest|rs)?eo\b|^(yo|eyeo|e o)$",
}
# kind: (pattern, default duration in seconds if no annotation ends it). The first matching pattern applies.
_NON_REST_KINDS = {
    "hyperventilation": (r"h[yi]perv|hyperpn|\bhvt?\b|\bhpn\b|(over|deep )breath|过度换气|過呼吸", 180),
    "photic stimulation": (r"photic|[fp]h?oto ?e?stim|strobe|\b(ips|sli)\b|^ps \d|flash|闪光|光刺激", 30),
    "calibration": (r"[ck]alibr|\b(bio ?)?cal\b|impedan|imp check", 10),
    "a pause": (r"\bpause|\bbreak\b|disconnect", 10),
    "sleep": (r"\ba?sleep|schlaf|^stage (n ?)?[1-4]$|^(stage )?(n ?[1-3]|rem)$|drows", np.inf),
    "a seizure": (r"seizure|\bictal|^sz\b", 60),
    "bad": (r"\bbad|art[ie]fa[ck]t|\breject|movement|muscle|cough|talking|chew|\bpop\b", 1),
}
_NEGATION_PATTERN = re.compile(r"\b(no|not|never|without|keine?|nicht|h o|history|detection|deprived?)\b")
_AWAKE_PATTERN = re.compile(r"\ba?wake|\bwoke|\bwach\b|\balert\b|stage w\b")
_END_PATTERN = re.compile(r"\b(end|ended|ende|stop|stopped|off|fin|done|resumed?)\b|结束")
_GAP_PATTERN = re.compile(r"^(bad |edge )?(boundary|edge)|^new segment|^bad acq skip")
_TASK_PATTERN = re.compile(r"\b(task|oddball|erp|p ?300|stroop|n ?back)\b")
_ROUTINE_PATTERN = re.compile(r"^$|^(rec(ording)? )?(start|stop|end)s?\b|^rest(ing)?( state)?$|montage")
_MAX_IGNORED_MARKERS = 50
_EYE_STATE_DIRECTORY = re.compile(r"(rest(ing)? )?(e[oc]|eyes? ?(open|closed))")
_MAX_NAMED_DIRECTORIES = 2
# A shorter annotation is a point event: some recorders give every annotation one sample or one second.
_MIN_DURATION_SECONDS = 1.001
_INITIAL_STATE_SECONDS = 2  # an annotation up to this onset applies from the start of the recording
_MAX_PROCEDURE_SECONDS = 900  # the maximum interval between a procedure's start and end annotations


@dataclass(frozen=True)
class Annotation:
    """A text annotation of a time interval or point event in a recording."""

    onset: float  # seconds from the first sample
    duration: float  # seconds
    text: str


def find_gap_onsets(annotations: Sequence[Annotation]) -> list[float]:
    """Return the onsets, in seconds, of the `annotations` that indicate a discontinuity in the samples."""
    return [
        annotation.onset for annotation in annotations if _GAP_PATTERN.match(_normalize_text(annotation.text))
    ]


def is_understood(text: str) -> bool:
    """Return whether the annotation `text` names an eye state, a non-rest state, waking or a gap."""
    words = _normalize_text(text)
    return bool(
        _match_eye_state(words)
        or _classify_non_rest(text)
        or _AWAKE_PATTERN.search(words)
        or _GAP_PATTERN.match(words)
    )


def apply_marker_settings(
    annotations: Sequence[Annotation], meanings: Mapping[str, str], diagnostics: Diagnostics
) -> list[Annotation]:
    """Return `annotations` with the site's `meanings`, and list the unknown ones in `diagnostics`."""

    def get_key(text: str) -> str:
        return "".join(text.rpartition("/")[2].casefold().split())  # "Stimulus/S  1" is S1

    meanings_by_key = {get_key(text): meaning for text, meaning in meanings.items()}
    diagnostics.ignored_markers += [
        " ".join(text.split())[:40]
        for text in dict.fromkeys(annotation.text for annotation in annotations)
        if get_key(text) not in meanings_by_key
        and not is_understood(text)
        and not _ROUTINE_PATTERN.search(_normalize_text(text))
    ][:_MAX_IGNORED_MARKERS]
    return [
        replace(annotation, text=meanings_by_key.get(get_key(annotation.text), annotation.text))
        for annotation in annotations
    ]


def compute_rest_mask(
    annotations: Sequence[Annotation],
    sample_count: int,
    rate: float,
    settings: EegSettings,
    diagnostics: Diagnostics,
) -> Array:
    """Return a bool mask (sample_count,) of the samples that are rest in the eye state `settings.eyes`.

    `rate` is in Hz. Bad and non-rest intervals are excluded only if `settings.annotations` is set. Each
    excluded kind adds a warning or note to `diagnostics`.
    """
    rest_mask = np.ones(sample_count, bool)
    annotations = sorted(annotations, key=lambda annotation: annotation.onset)
    excluded_intervals = [
        *(_find_non_rest_intervals(annotations) if settings.annotations else ()),
        *_find_other_eye_state_intervals(annotations, settings.eyes),
    ]
    excluded_kinds: dict[str, None] = {}
    for kind, start, stop in excluded_intervals:
        start_index, stop_index = np.clip(np.rint(np.array([start, stop]) * rate), 0, sample_count).astype(
            int
        )
        if rest_mask[start_index:stop_index].any():
            rest_mask[start_index:stop_index], excluded_kinds[kind] = False, None
    for kind in excluded_kinds:
        if kind == "bad":
            diagnostics.warnings.append("has segments that are annotated as bad, which are excluded.")
        else:
            diagnostics.notes.append(f"Segments annotated as {kind} are excluded.")
    return rest_mask


def parse_eye_state(text: str) -> str | None:
    """Return "open" or "closed" if `text` spells out exactly one eye state, else None.

    Abbreviations such as "EO" do not count.
    """
    return _match_eye_state(_normalize_text(text), allow_abbreviations=False)


def find_excluded_recordings(paths: Sequence[Path], settings: EegSettings) -> dict[Path, str]:
    """Return {path: reason} for those of a subject's `paths` that are excluded by their file name.

    A name may indicate a task or another non-rest condition. That excludes it only if `settings.annotations`
    is set, it is not a BIDS name, and not all of `paths` are tasks. A name that indicates the opposite of
    `settings.eyes` is excluded too.
    """
    names = {path: _get_descriptive_name(path, paths) for path in paths}
    exclusions = {}
    # BIDS names have a separate task rule. If all of a subject's recordings are tasks, the site intends them.
    task_paths = [
        path
        for path, name in names.items()
        if not name.startswith("sub ") and (_TASK_PATTERN.search(name) or _classify_non_rest(name))
    ]
    if settings.annotations and len(task_paths) < len(paths):
        exclusions = dict.fromkeys(task_paths, "is not rest by its name, so it is not used.")
    if settings.eyes != "either":
        other_state = _get_opposite_eye_state(settings.eyes)
        has_requested_state = settings.eyes in map(_match_eye_state, names.values())
        reason = (
            f"has eyes {other_state} by its name, so it is not used. "
            f'The study has eeg.eyes = "{settings.eyes}".'
        )
        # A leading EO or EC may be a subject's initials, unless another file name has the requested state.
        exclusions |= {
            path: reason
            for path, name in names.items()
            if _match_eye_state(
                name, allow_abbreviations=has_requested_state or not re.match(r"e[oc]\b", name)
            )
            == other_state
        }
    return exclusions


def _get_descriptive_name(path: Path, paths: Sequence[Path]) -> str:
    """Return the normalised name of the recording `path`, which is one of a subject's `paths`.

    It is followed by those of its directories that the other recordings do not share, and by a parent
    directory whose name is an eye state.
    """
    file = path.parent if path.name == "info.xml" else path

    directories = [
        parent.name
        for parent in file.parents[:_MAX_NAMED_DIRECTORIES]
        if not all(str(other).startswith(str(parent)) for other in paths)
        or _EYE_STATE_DIRECTORY.fullmatch(_normalize_text(parent.name))
    ]
    return _normalize_text(" ".join([file.stem, *directories]))


def _find_non_rest_intervals(annotations: Sequence[Annotation]) -> Iterator[tuple[str, float, float]]:
    """Yield (kind, start, stop) in seconds for each annotation of an artefact or a non-rest state.

    `annotations` must be sorted by onset, and intervals are yielded in reverse order. The kind is a key of
    `_NON_REST_KINDS`, such as "sleep". A point event lasts until its end annotation, if that is within 900 s.
    Otherwise it lasts for its kind's default duration or until the next eye-state annotation, whichever is
    sooner.
    """
    next_end_by_kind: dict[str | None, float] = {}  # the key None is the next eye state
    for annotation in reversed(annotations):
        normalized_text = _normalize_text(annotation.text)
        kind = _classify_non_rest(annotation.text)
        stop = annotation.onset + annotation.duration
        if _AWAKE_PATTERN.search(normalized_text) and kind in (None, "sleep"):
            next_end_by_kind["sleep"] = annotation.onset
        elif kind is None:
            if _match_eye_state(normalized_text):
                next_end_by_kind[None] = annotation.onset
        elif annotation.duration >= _MIN_DURATION_SECONDS:
            yield kind, annotation.onset, stop
        elif _END_PATTERN.search(normalized_text) and kind != "bad":
            next_end_by_kind[kind] = annotation.onset
        elif not _GAP_PATTERN.match(normalized_text):
            end, default_end = next_end_by_kind.get(kind, np.inf), annotation.onset + _NON_REST_KINDS[kind][1]
            has_explicit_end = end - annotation.onset <= _MAX_PROCEDURE_SECONDS
            yield (
                kind,
                annotation.onset,
                max(
                    stop,
                    end if has_explicit_end else min(default_end, end, next_end_by_kind.get(None, np.inf)),
                ),
            )


def _find_other_eye_state_intervals(
    annotations: Sequence[Annotation], requested_state: str
) -> Iterator[tuple[str, float, float]]:
    """Yield (kind, start, stop) in seconds for the intervals whose eye state is not `requested_state`.

    A state lasts for its annotation's duration, or else until the next state. If only one state is annotated,
    the remaining time has the opposite state.
    """
    state_annotations = [
        (annotation, state)
        for annotation in annotations
        if (state := _match_eye_state(_normalize_text(annotation.text)))
    ]
    if requested_state == "either" or not state_annotations:
        return
    other_state = _get_opposite_eye_state(requested_state)
    first_annotation, first_state = state_annotations[0]
    kind = f"eyes {other_state}"
    has_only_other_state = all(state == other_state for _, state in state_annotations)
    if first_annotation.onset > _INITIAL_STATE_SECONDS and (
        first_state == requested_state
        or not (has_only_other_state or first_annotation.duration < _MIN_DURATION_SECONDS)
    ):
        yield kind, 0, first_annotation.onset
    for (annotation, state), next_onset in zip(
        state_annotations,
        [*(annotation.onset for annotation, _ in state_annotations[1:]), np.inf],
        strict=True,
    ):
        stop = (
            annotation.onset + annotation.duration
            if annotation.duration >= _MIN_DURATION_SECONDS
            else next_onset
        )
        if _END_PATTERN.search(_normalize_text(annotation.text)):
            state = _get_opposite_eye_state(state)
        if state == other_state:
            yield (
                kind,
                (annotation.onset if annotation.onset > _INITIAL_STATE_SECONDS else 0),
                max(stop, annotation.onset + annotation.duration),
            )
        if not has_only_other_state:
            yield kind, stop, next_onset


@lru_cache(4096)
def _classify_non_rest(text: str) -> str | None:
    """Return the non-rest kind that an annotation's `text` describes, such as "sleep", or None.

    The kind is the first match in `_NON_REST_KINDS`. Text with a negation, such as "no seizure", gives None
    unless it starts with "bad".
    """
    if _NEGATION_PATTERN.search(_normalize_text(text)) and not text.lower().startswith("bad"):
        return None
    return next(
        (kind for kind, (pattern, _) in _NON_REST_KINDS.items() if re.search(pattern, _normalize_text(text))),
        None,
    )


@lru_cache(4096)
def _match_eye_state(normalized_text: str, *, allow_abbreviations: bool = True) -> str | None:
    """Return "open" or "closed" if `normalized_text` matches exactly one of them, else None."""
    matching_states = [
        state
        for state, pattern in _EYE_STATE_PATTERNS.items()
        if re.search(pattern, normalized_text)
        or (allow_abbreviations and re.search(_EYE_STATE_ABBREVIATIONS[state], normalized_text))
    ]
    return matching_states[0] if len(matching_states) == 1 else None


def _get_opposite_eye_state(state: str) -> str:
    return "open" if state == "closed" else "closed"


@lru_cache(4096)
def _normalize_text(text: str) -> str:
    """Return `text` as lower-case, unaccented words separated by spaces: "restEO" becomes "rest eo"."""
    unaccented = "".join(
        character for character in unicodedata.normalize("NFKD", text) if not unicodedata.combining(character)
    )
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=\d)(?=[A-Za-z])|(?<=[A-Z]{2})(?=\d)", " ", unaccented)
    return re.sub(r"[\W_]+", " ", spaced).strip().lower()
