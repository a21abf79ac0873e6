"""The turns of speech in a transcript or RTTM file beside a recording."""

import codecs
import csv
import difflib
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fedmdd_common import limits
from fedmdd_common.errors import FedmddError

_NAME_ENDINGS = ("_transcript", "_Transcript", "_TRANSCRIPT", ".transcript", "")
_UTF_16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_MAX_NAME_BYTES = 255
_SUFFIXES = (".rttm", ".vtt", ".srt", ".csv", ".tsv")
_PATIENT_NAMES = re.compile(r"(participant|patient|subject|client|interviewee|par|pat|pt)[\W_]*\d*")
_INTERVIEWER_NAMES = re.compile(
    r"(ellie|interviewer|clinician|doctor|therapist|investigator|examiner|rater|nurse|inv|int)[\W_]*\d*"
)
_OFTEN_MISTYPED_NAMES = ("participant", "patient", "interviewer", "interviewee")
_COLUMN_PATTERNS = (
    r"(start|begin|onset).*",
    r"(stop|end|offset|dur).*",
    r"(speaker|role|talker|spk).*|who|name",
)
_VTT_CUE = re.compile(r"([\d:.,]+) --> ([\d:.,]+).*\n\s*(?:<v[^ >]* ([^>\n]+)>|([^:\n]{1,60}):)")


class Turn(NamedTuple):
    """One speaker's turn, in seconds from the start of the recording."""

    start: float
    end: float
    speaker: str


def find_transcripts(audio_path: Path) -> list[Path]:
    """Return the transcript of `audio_path` in a list, or an empty list.

    It has the recording's name, perhaps followed by "_transcript". DAIC-WOZ's has that in place of "_AUDIO".
    """
    stems = dict.fromkeys([audio_path.stem, re.sub(r"(?i)_audio$", "", audio_path.stem)])
    names = (
        stem + ending + spelling
        for stem in stems
        for ending in _NAME_ENDINGS
        for suffix in _SUFFIXES
        for spelling in (suffix, suffix.upper())
        if len(os.fsencode(stem + ending + suffix)) <= _MAX_NAME_BYTES
    )
    return next(([path] for name in names if (path := audio_path.with_name(name)).is_file()), [])


def read_turns(path: Path) -> list[Turn]:
    """Return the turns in the transcript at `path`, which are none unless it names speakers and times.

    Raises FedmddError if a time cannot be read, or the file is too large.
    """
    if path.stat().st_size > limits.MAX_TABLE_BYTES:
        raise FedmddError(
            f"has a transcript {path.name} above the limit of {limits.MAX_TABLE_BYTES:,} bytes."
        )
    content = path.read_bytes()
    text = content.decode("utf-16" if content.startswith(_UTF_16_MARKS) else "utf-8-sig", errors="replace")
    lines = text.splitlines()
    try:
        if path.suffix.lower() == ".rttm":
            rows = [line.split() for line in lines if line.upper().startswith("SPEAKER")]
            turns = [Turn(start := _parse_time(row[3]), start + _parse_time(row[4]), row[7]) for row in rows]
        elif path.suffix.lower() in (".vtt", ".srt"):
            cues = _VTT_CUE.findall("\n".join(lines))
            turns = [
                Turn(_parse_time(start), _parse_time(end), tag or name) for start, end, tag, name in cues
            ]
        else:
            turns = list(_iterate_table_turns(lines))
    except (IndexError, ValueError, csv.Error) as error:
        cause = error if isinstance(error, ValueError) else "a row lacks its times or its speaker"
        raise FedmddError(f"has a transcript {path.name} in which {cause}. Correct or remove it.") from error
    return [turn._replace(speaker=turn.speaker.strip().casefold()) for turn in turns if turn.speaker.strip()]


def classify_speaker(name: str, patient_names: Sequence[str]) -> int:
    """Return 1 if the speaker `name` is the patient, -1 if an interviewer, and 0 if the name does not say."""
    name = (
        next(iter(difflib.get_close_matches(name, _OFTEN_MISTYPED_NAMES, cutoff=0.92)), name)
        if name not in map(str.casefold, patient_names)
        else "patient"
    )
    if _PATIENT_NAMES.fullmatch(name):
        return 1
    return -1 if _INTERVIEWER_NAMES.fullmatch(name) else 0


def _iterate_table_turns(lines: Sequence[str]) -> Iterator[Turn]:
    """Yield the turns below the first of `lines` that has columns for the start, the end and the speaker."""
    for line_index, delimiter in itertools.product(range(min(len(lines), 10)), "\t;,"):
        header = [cell.strip(' "').casefold() for cell in lines[line_index].split(delimiter)]
        indices = [
            next((index for index, name in enumerate(header) if re.fullmatch(pattern, name)), -1)
            for pattern in _COLUMN_PATTERNS
        ]
        if min(indices) < 0:
            continue
        # Each line is parsed alone, because spoken text may hold an unmatched quotation mark.
        for row in (next(csv.reader([line], delimiter=delimiter), []) for line in lines[line_index + 1 :]):
            if any(map(str.strip, row)):
                start, end, speaker = (row[index] for index in indices)
                end_offset = _parse_time(start) if header[indices[1]].startswith("dur") else 0
                yield Turn(_parse_time(start), end_offset + _parse_time(end), speaker)
        return


def _parse_time(text: str) -> float:
    """Return the seconds in `text`, such as "75.5", "75,5" or "00:01:15.5". Raises ValueError otherwise."""
    with suppress(ValueError, OverflowError):
        parts = text.replace(",", ".").split(":")[::-1]
        if 0 <= (seconds := sum(float(part) * 60**power for power, part in enumerate(parts))) < 1e9:
            return float(seconds)
    raise ValueError(f"{text!r:.30} is not a time")
