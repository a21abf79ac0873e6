"""Joining the patient's utterances from all recordings of a subject, and extracting their features."""

import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from blake3 import blake3

from fedmdd_common.arrays import Floats
from fedmdd_common.data_settings import SETTINGS_FILE, DataSettings, InterviewerSample
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals.biomarkers import FEATURE_TYPE
from fedmdd_common.signals.signal import CombinedRecordings, ExtractedRecording, Features
from fedmdd_common.signals.speech.biomarkers import PatientSpeech, extract_speech_biomarkers
from fedmdd_common.signals.speech.extraction import extract_voice_features
from fedmdd_common.signals.speech.settings import HOP_SECONDS, SpeechSettings
from fedmdd_common.signals.speech.speakers import identification
from fedmdd_common.signals.speech.speakers.detection import (
    Speakers,
    compute_speaker_voice,
    read_voice_blocks,
    resample_blocks,
)
from fedmdd_common.signals.speech.speakers.diarisation import (
    EMBEDDING_SIZE,
    assign_speakers,
    normalise_voices,
)
from fedmdd_common.signals.speech.speakers.meetings import group_meetings, has_same_speech
from fedmdd_common.signals.speech.utterances import compute_block_gains, join_utterances
from fedmdd_common.signals.speech.windows import MIN_SPEECH_SECONDS
from fedmdd_common.storage import cache
from fedmdd_common.subjects import Severity

MIN_ENROLLED_SECONDS = 2
_MIN_DIALOGUE_SECONDS = 8
_SIMILAR_VOICES_WARNING = (
    "has a patient whose voice is close to an interviewer's, so some turns may go to the wrong speaker. "
    "A transcript or RTTM file would settle that."
)
_MAX_TRACK_FRACTION = 0.9  # a recording with more of the speech of a mix is another copy of the mix
_ENROLMENT_REMEDY = f"list a few seconds of the interviewer under interviewers in {SETTINGS_FILE}"


@dataclass(frozen=True)
class _Source:
    """A recording with its speakers."""

    recording: ExtractedRecording
    speakers: Speakers

    @property
    def speech_block_count(self) -> int:
        """The number of its blocks that hold speech."""
        return int(np.isfinite(self.speakers.levels).sum())


@dataclass(frozen=True)
class _Selection:
    """A recording in which the patient is known."""

    source: _Source
    voices: Floats
    patient_indices: list[int]  # into `voices`
    is_track: bool = False  # if so, others speak in its silences


def plan_subjects(
    recordings_by_subject: Sequence[Sequence[ExtractedRecording]],
    settings: SpeechSettings,
    data_settings: DataSettings,
    extract_file: Callable[[Path], ExtractedRecording],
) -> tuple[list[Callable[[], CombinedRecordings]], DataSettings]:
    """Return the function that combines each subject's recordings, and settings with the recurring voices.

    Raises FedmddError if one of `data_settings.interviewers` is unusable.
    """
    meetings_by_subject = [_load_meetings(recordings, data_settings) for recordings in recordings_by_subject]
    samples = data_settings.interviewers if settings.uses_speaker_encoder else ()
    interviewers = np.reshape(
        [_load_enrolled_voice(sample, extract_file, settings) for sample in samples], (-1, EMBEDDING_SIZE)
    )
    for meeting in itertools.chain(*meetings_by_subject):
        for source in meeting:
            is_own = np.array([sample.file == str(source.recording.path) for sample in samples], bool)
            identification.apply_enrolled_roles(source.speakers, interviewers[is_own])
    unclear_dialogues = [
        (subject_index, dialogue)
        for subject_index, meetings in enumerate(meetings_by_subject)
        for meeting in meetings
        if (dialogue := _find_unclear_dialogue(meeting, interviewers))
    ]
    recurring_voices = [
        unclear_dialogues[dialogue_index][1][voice_index]
        for dialogue_index, voice_index in identification.find_recurring_voices(
            [(subject_index, _stack_voices(dialogue)) for subject_index, dialogue in unclear_dialogues]
        )
    ]
    if recurring_voices:
        interviewers = np.concatenate([interviewers, _stack_voices(recurring_voices)])
        found_samples = [
            InterviewerSample(file=str(source.recording.path), voice=index + 1)
            for source, index in recurring_voices
        ]
        data_settings = data_settings.model_copy(update={"interviewers": (*samples, *found_samples)})
    return [
        partial(_combine_subject, meetings, interviewers, settings) for meetings in meetings_by_subject
    ], data_settings


def _load_meetings(
    recordings: Sequence[ExtractedRecording], data_settings: DataSettings
) -> list[list[_Source]]:
    sources = [_Source(recording, Speakers.from_cache(recording.cache_key)) for recording in recordings]
    for source in sources:
        if str(source.recording.path) in data_settings.patient_only:
            source.speakers.roles[:] = 1
    return [
        [sources[index] for index in indices]
        for indices in group_meetings([source.speakers.levels for source in sources])
    ]


def _stack_voices(voices: Sequence[tuple[_Source, int]]) -> Floats:
    return np.array([source.speakers.voices[index] for source, index in voices])


def _load_enrolled_voice(
    sample: InterviewerSample, extract_file: Callable[[Path], ExtractedRecording], settings: SpeechSettings
) -> Floats:
    """Return the cached voice (256,) of `sample`. Raises FedmddError, naming the file, if it is unusable."""
    try:
        recording = extract_file(Path(sample.file))
        speakers = Speakers.from_cache(recording.cache_key)
        if sample.voice or (len(speakers.voices) > 1 and not (sample.start or sample.end)):
            if not sample.voice or sample.voice > len(speakers.voices):
                raise FedmddError(
                    f"holds {len(speakers.voices)} voices. Give the interviewer's start and end."
                )
            return np.asarray(speakers.voices[sample.voice - 1])
        seconds = np.arange(len(speakers.levels)) * HOP_SECONDS
        is_enrolled = (seconds >= sample.start) & (seconds < (sample.end or np.inf))
        if (
            np.count_nonzero(is_enrolled) * HOP_SECONDS < MIN_ENROLLED_SECONDS
            or np.isnan(speakers.levels[is_enrolled]).all()
        ):
            raise FedmddError(f"has less than {MIN_ENROLLED_SECONDS} s of speech between start and end.")
    except FedmddError as error:
        raise FedmddError(f"{sample.file}, under interviewers in {SETTINGS_FILE}, {error}") from error
    source_digest = cache.get_source_digest(recording.cache_key)
    key = cache.compute_cache_key(
        "voice", recording.cache_key, repr((sample.start, sample.end)), source=source_digest
    )
    if not (entry := cache.load_entry(key)):
        blocks = read_voice_blocks(recording.read(), settings)
        cache.store_entry(key, entry := {"voice": compute_speaker_voice(blocks, is_enrolled, settings)})
    return entry["voice"]


def _find_unclear_dialogue(meeting: Sequence[_Source], interviewers: Floats) -> list[tuple[_Source, int]]:
    """Return the voices of `meeting` as (recording, index), or none if its patient is clear."""
    if _select_in_meeting(meeting, interviewers):
        return []
    if mix := _find_mix(meeting):
        return [(mix, index) for index in range(len(mix.speakers.voices))]
    return [(source, 0) for source in meeting]


def _select_in_meeting(meeting: Sequence[_Source], interviewers: Floats) -> _Selection | None:
    """Return the recording of `meeting` that best isolates the patient, or None if the patient is unclear."""
    source = next((source for source in meeting if (source.speakers.roles > 0).any()), None) or _find_mix(
        meeting
    )
    if not source:
        speakers = replace(
            meeting[0].speakers, voices=_get_track_voices(meeting), roles=np.zeros(len(meeting), int)
        )
        indices = identification.select_patient_voices(speakers, interviewers)[1]
        return _select_whole_track(meeting[indices[0]]) if indices else None
    mix = _Selection(source, *identification.select_patient_voices(source.speakers, interviewers))
    if not mix.patient_indices:
        return None
    own_tracks = (
        track
        for track, voice in zip(meeting, _get_track_voices(meeting), strict=True)
        if len(mix.voices) > 1
        and track.speech_block_count < _MAX_TRACK_FRACTION * source.speech_block_count
        and (mix.voices @ voice).argmax() in mix.patient_indices
    )
    return next(map(_select_whole_track, own_tracks), mix)


def _find_mix(meeting: Sequence[_Source]) -> _Source | None:
    """Return the recording that holds the speech of all others in `meeting`, or None if they are tracks."""
    mix = max(meeting, key=lambda source: source.speech_block_count)
    is_mix = all(
        source is mix or has_same_speech(mix.speakers.levels, source.speakers.levels) for source in meeting
    )
    return mix if is_mix else None


def _get_track_voices(tracks: Sequence[_Source]) -> Floats:
    """Return one voice (n_tracks, 256) for each of `tracks`, as if it had a single speaker."""
    return normalise_voices(np.array([track.speakers.voices.sum(axis=0) for track in tracks]))


def _select_whole_track(track: _Source) -> _Selection:
    return _Selection(track, track.speakers.voices, list(range(len(track.speakers.voices))), is_track=True)


def _combine_subject(
    meetings: Sequence[Sequence[_Source]], interviewers: Floats, settings: SpeechSettings
) -> CombinedRecordings:
    """Return the features of the patient's speech in a subject's `meetings`, from the cache if possible."""
    selections, problems = [], list[tuple[Path, Severity, str]]()
    for meeting in meetings:
        if not (selection := _select_in_meeting(meeting, interviewers)):
            problems += [
                (source.recording.path, "error", _describe_unclear_patient(source.speakers))
                for source in meeting
            ]
            continue
        if identification.is_named_patient_an_interviewer(selection.source.speakers, interviewers):
            message = (
                "names an interviewer's voice as the patient's, by its transcript or by patient_channel."
            )
            problems += [(source.recording.path, "error", message) for source in meeting]
            continue
        selections.append(selection)
        message = (
            f"records the same meeting as {selection.source.recording.path.name}, which is used instead."
        )
        problems += [
            (source.recording.path, "note", message) for source in meeting if source is not selection.source
        ]
    unnamed = [selection for selection in selections if not selection.source.speakers.roles.any()]
    patient_voices = np.reshape(
        [selection.voices[selection.patient_indices[0]] for selection in unnamed], (-1, EMBEDDING_SIZE)
    )
    for index in identification.find_interviewer_recordings(patient_voices, interviewers):
        problems.append(
            (
                unnamed[index].source.recording.path,
                "warning",
                "holds only an interviewer's voice, and is not used.",
            )
        )
        selections = [selection for selection in selections if selection is not unnamed[index]]
    if not selections:
        return CombinedRecordings("", 0, (), problems)
    problems += [
        (selection.source.recording.path, "warning", _SIMILAR_VOICES_WARNING)
        for selection in selections
        if not (
            selection.is_track
            or selection.source.speakers.roles.any()
            or len(selection.source.speakers.block_speakers)
        )
        and selection.source.speech_block_count * HOP_SECONDS > _MIN_DIALOGUE_SECONDS
        and identification.resembles_interviewer(selection.voices, selection.patient_indices, interviewers)
    ]
    recordings = [selection.source.recording for selection in selections]
    choices = [
        (blake3(selection.voices.tobytes()).hexdigest(8), selection.patient_indices, selection.is_track)
        for selection in selections
    ]
    key = cache.compute_cache_key(
        "utterances",
        *(recording.cache_key for recording in recordings),
        json.dumps(choices),
        source=cache.get_source_digest(recordings[0].cache_key),
    )
    if not (entry := cache.load_entry(key)):
        try:
            features = _extract_features(selections, settings)
        except (FedmddError, RuntimeError) as error:  # the second is a model that cannot be loaded
            return CombinedRecordings(
                "", 0, (), [*problems, *((recording.path, "error", str(error)) for recording in recordings)]
            )
        entry = features.to_arrays() | {
            "recording_spectrum": cache.require_arrays(recordings[0].cache_key, "recording_spectrum")[0]
        }
        cache.store_entry(key, entry)
    return CombinedRecordings(
        key, float(entry["usable_seconds"]), [recording.path for recording in recordings], problems
    )


def _describe_unclear_patient(speakers: Speakers) -> str:
    voice_count = len(speakers.voices)
    if len(speakers.channel_indices):
        return (
            "has channels that hold different voices, and it is unclear which is the patient's. "
            f"Give that as patient_channel in {SETTINGS_FILE}, or {_ENROLMENT_REMEDY}."
        )
    if len(speakers.block_speakers):
        return (
            "has a transcript that does not say who the patient is. "
            f"Give their name in its speaker column under patient_names in {SETTINGS_FILE}, or "
            f"{_ENROLMENT_REMEDY}."
        )
    finding = {1: "is a track of a meeting of several", 2: "holds two"}.get(
        voice_count, f"holds {voice_count}"
    )
    return (
        f"{finding} voices, and it is unclear which is the patient's. Put a transcript or RTTM file with "
        f"its name beside it, or {_ENROLMENT_REMEDY}. If only the patient speaks in your recordings, set "
        "single_speaker = true."
    )


def _extract_features(selections: Sequence[_Selection], settings: SpeechSettings) -> Features:
    """Return the features of the patient's utterances in `selections`, up to `settings.max_seconds`."""
    recordings = (_locate_patient(selection, settings) for selection in selections)
    if settings.features == FEATURE_TYPE:
        return extract_speech_biomarkers(recordings, settings)
    parts, max_length = list[Floats](), round(settings.max_seconds * settings.sample_rate)
    for recording in recordings:
        gains = compute_block_gains(recording.blocks, settings.silence_db, recording.is_patient)
        parts.append(join_utterances(recording.blocks, gains))
        if sum(map(len, parts)) >= max_length:
            break
    if len(voice := np.concatenate(parts)[:max_length]) < MIN_SPEECH_SECONDS * settings.sample_rate:
        raise FedmddError(
            f"holds less than {MIN_SPEECH_SECONDS:g} s of the patient's speech. Check any transcript's times."
        )
    return extract_voice_features(voice, settings)


def _locate_patient(selection: _Selection, settings: SpeechSettings) -> PatientSpeech:
    """Read the recording of `selection` again, and return it with the blocks in which the patient speaks."""
    speakers, patient_indices = selection.source.speakers, selection.patient_indices
    channel_index = (
        int(speakers.channel_indices[patient_indices[0]]) if len(speakers.channel_indices) else None
    )
    blocks = read_voice_blocks(selection.source.recording.read(), settings, channel_index)
    block_speakers = speakers.block_speakers
    if len(block_speakers):
        is_patient = np.isin(block_speakers, patient_indices)
    else:
        block_speakers = np.full(len(blocks), -1)
        if len(selection.voices) > len(patient_indices):
            gains = compute_block_gains(blocks, settings.silence_db)
            block_speakers = assign_speakers(resample_blocks(blocks, settings), gains, selection.voices)
        is_patient = np.isin(block_speakers, [-1, *patient_indices])
    has_hidden_turns = selection.is_track or channel_index is not None
    return PatientSpeech(
        blocks, is_patient, None if has_hidden_turns else (block_speakers >= 0) & ~is_patient
    )
