"""Recognising recordings of one meeting, such as its mix, its video and each speaker's track."""

import itertools
from collections.abc import Sequence

import numpy as np
from scipy import signal
from scipy.sparse.csgraph import connected_components

from fedmdd_common.arrays import Floats
from fedmdd_common.signals.speech.settings import HOP_SECONDS

# Two readings of one short sentence are alike too, so shorter recordings are never a meeting.
_MIN_SECONDS, _MIN_SHARED_SECONDS = 8, 3
_MAX_LENGTH_DIFFERENCE = 0.1
_MIN_CORRELATION = 0.6  # of the changes in level from one block to the next
_MAX_TRACK_OVERLAP, _MAX_TRACK_LENGTH_DIFFERENCE_SECONDS = 0.25, 0.5


def group_meetings(levels: Sequence[Floats]) -> list[list[int]]:
    """Return the indices of the recordings of each meeting, given each recording's `Speakers.levels`."""
    is_linked = np.zeros((len(levels), len(levels)), bool)
    for first, second in itertools.combinations(range(len(levels)), 2):
        is_linked[first, second] = _is_same_meeting(levels[first], levels[second])
    meeting_count, labels = connected_components(is_linked, directed=False)
    return [np.flatnonzero(labels == label).tolist() for label in range(meeting_count)]


def has_same_speech(first: Floats, second: Floats) -> bool:
    """Return whether two recordings with the levels `first` and `second` hold the same speech at some lag."""
    changes = [np.diff(levels) for levels in (first, second)]
    first_changes, second_changes = (np.clip(np.nan_to_num(values), -6, 6) for values in changes)
    lag = (
        int(signal.correlate(first_changes, second_changes, method="fft").argmax()) - len(second_changes) + 1
    )
    first_part, second_part = changes[0][max(lag, 0) :], changes[1][max(-lag, 0) :]
    pairs = np.array([part[: min(len(first_part), len(second_part))] for part in (first_part, second_part)])
    pairs = np.clip(pairs[:, np.isfinite(pairs).all(axis=0)], -6, 6)
    if pairs.shape[1] * HOP_SECONDS < _MIN_SHARED_SECONDS or not pairs.std(axis=1).all():
        return False
    return bool(np.corrcoef(pairs)[0, 1] >= _MIN_CORRELATION)


def _is_same_meeting(first: Floats, second: Floats) -> bool:
    """Return whether two recordings hold the same speech, or are equally long tracks that take turns."""
    shorter, longer = sorted((len(first), len(second)))
    if shorter * HOP_SECONDS < _MIN_SECONDS or longer - shorter > _MAX_LENGTH_DIFFERENCE * longer:
        return False
    is_speech = np.isfinite([first[:shorter], second[:shorter]])
    is_complementary = (
        is_speech.all(axis=0).sum() < _MAX_TRACK_OVERLAP * is_speech.mean(axis=1).prod() * shorter
    )
    is_equally_long = (longer - shorter) * HOP_SECONDS < _MAX_TRACK_LENGTH_DIFFERENCE_SECONDS
    return bool(is_complementary and is_equally_long) or has_same_speech(first, second)
