"""Which voice is the patient's: the one that is not an interviewer's."""

from collections.abc import Sequence

import numpy as np

from fedmdd_common.arrays import Floats
from fedmdd_common.signals.speech.speakers.detection import Speakers

# Two voices of one speaker have a similarity of about 0.9, and one pair of speakers in 100 reaches 0.86.
_MATCH_SIMILARITY, _CERTAIN_SIMILARITY = 0.86, 0.95
# Of a recording's distinct voices, one is surely another person's, so the better match can be weaker.
_BEST_MATCH_SIMILARITY, _MIN_MARGIN = 0.78, 0.05
_SPLIT_VOICE_SIMILARITY = 0.72  # a voice less similar to both the patient and the interviewer is a third's
_CLOSE_SIMILARITY = 0.83
_MIN_RECURRENCE_RATIO = 3


def compute_interviewer_similarities(voices: Floats, interviewers: Floats) -> Floats:
    """Return the similarity (n_voices,) of each of `voices` to the nearest of `interviewers`, or else 0."""
    return np.asarray((voices @ interviewers.T).max(axis=1, initial=0))


def apply_enrolled_roles(speakers: Speakers, enrolled: Floats) -> None:
    """Name the patient in `speakers.roles` if all other voices were `enrolled` from this recording."""
    if len(enrolled) and not speakers.roles.any():
        remaining = np.setdiff1d(range(len(speakers.voices)), (enrolled @ speakers.voices.T).argmax(axis=1))
        if len(remaining) == 1:
            speakers.roles[:] = np.where(np.arange(len(speakers.voices)) == remaining[0], 1, -1)


def select_patient_voices(speakers: Speakers, interviewers: Floats) -> tuple[Floats, list[int]]:
    """Return the voices of a recording's `speakers`, and the indices of the patient's, or none if unclear.

    A single voice counts as the patient's here. It is split into its candidates if one is an interviewer's.
    """
    voices, roles = speakers.voices, speakers.roles
    if (roles > 0).any():
        return voices, np.flatnonzero(roles > 0).tolist()
    if len(voices) == 1 and len(speakers.candidates):
        similarities = compute_interviewer_similarities(speakers.candidates, interviewers)
        if similarities.max() >= max(_MATCH_SIMILARITY, similarities.min() + 2 * _MIN_MARGIN):
            return speakers.candidates[[similarities.argmin(), similarities.argmax()]], [0]
    if len(unnamed := np.flatnonzero(roles == 0)) < 2:
        return voices, unnamed.tolist()
    similarities = compute_interviewer_similarities(voices[unnamed], interviewers)
    if similarities.max() < max(_BEST_MATCH_SIMILARITY, similarities.min() + _MIN_MARGIN):
        return voices, []
    # Diarisation may split a speaker, so each further voice goes to the nearer of the two.
    patient, interviewer = unnamed[[similarities.argmin(), similarities.argmax()]]
    to_patient = voices[unnamed] @ voices[patient]
    to_interviewer = np.maximum(voices[unnamed] @ voices[interviewer], similarities)
    if np.maximum(to_patient, to_interviewer).min() < _SPLIT_VOICE_SIMILARITY:
        return voices, []
    return voices, unnamed[to_patient > to_interviewer].tolist()


def is_named_patient_an_interviewer(speakers: Speakers, interviewers: Floats) -> bool:
    """Return whether the speaker that a transcript or a setting names as the patient is an interviewer."""
    similarities = compute_interviewer_similarities(speakers.voices, interviewers)
    others = similarities[speakers.roles <= 0]
    return len(others) > 0 and similarities[speakers.roles > 0].min(
        initial=2 * (speakers.roles > 0).any()
    ) >= max(_MATCH_SIMILARITY, others.max() + 2 * _MIN_MARGIN)


def resembles_interviewer(voices: Floats, patient_indices: Sequence[int], interviewers: Floats) -> bool:
    """Return whether the patient among `voices` is so like another speaker that diarisation may mix them."""
    patient = voices[patient_indices[0]]
    return bool(
        (interviewers @ patient >= _MATCH_SIMILARITY).any()
        or (np.delete(voices, patient_indices, axis=0) @ patient >= _CLOSE_SIMILARITY).any()
    )


def find_interviewer_recordings(voices: Floats, interviewers: Floats) -> list[int]:
    """Return the indices of those of a subject's `voices`, one for each recording, that are an interviewer's.

    A patient may resemble an interviewer by chance, so another of the voices must match clearly less.
    """
    similarities = compute_interviewer_similarities(voices, interviewers)
    threshold = max(_MATCH_SIMILARITY, similarities.min(initial=1) + 2 * _MIN_MARGIN)
    return list(np.flatnonzero(similarities >= min(threshold, _CERTAIN_SIMILARITY)))


def find_recurring_voices(dialogues: Sequence[tuple[int, Floats]]) -> list[tuple[int, int]]:
    """Return one (index into `dialogues`, index of the voice) for each voice that recurs across subjects.

    A dialogue is a subject's index and the voices (n_voices, 256) that speak with each other. A voice recurs
    if other subjects' dialogues have it far more often than they have its partners.
    """
    if not dialogues:
        return []
    keys = [
        (index, voice_index)
        for index, (_, voices) in enumerate(dialogues)
        for voice_index in range(len(voices))
    ]
    voices, subjects = (
        np.concatenate([voices for _, voices in dialogues]),
        np.array([dialogues[index][0] for index, _ in keys]),
    )
    matches = [np.flatnonzero(voices @ voice >= _MATCH_SIMILARITY) for voice in voices]
    counts = np.array(
        [len(set(subjects[indices]) - {subject}) for indices, subject in zip(matches, subjects, strict=True)]
    )
    partner_counts = np.concatenate(
        [
            np.full(len(part), part.min())
            for part in np.split(counts, np.cumsum([len(voices) for _, voices in dialogues])[:-1])
        ]
    )
    min_count = 2 if len(set(subjects)) > 3 else 1
    is_recurring, recurring = counts >= np.maximum(min_count, _MIN_RECURRENCE_RATIO * partner_counts), []
    while is_recurring.any():
        best = int(np.where(is_recurring, counts, -1).argmax())
        recurring.append(keys[best])
        is_recurring[[best, *matches[best]]] = False
    return recurring
