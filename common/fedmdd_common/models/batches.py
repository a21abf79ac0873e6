"""Arranging subjects' windows as rows for the network. Signals are paired only within a subject."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fedmdd_common.arrays import Array, Floats

# A subject's standardised windows (n_windows, n_frames, n_features) for each model input, or None if absent.
SubjectInputs = Sequence[Floats | None]
HeadWeights = tuple[float, float]  # the factors of the encoder heads and of the linear heads
Shapes = Sequence[tuple[int, int]]  # (n_frames, n_features) of each model input


class NetworkInputs(NamedTuple):
    """The arguments of `MultimodalNetwork.call`. Several rows may refer to one window."""

    windows: list[Floats]  # for each model input, (n_windows, n_frames, n_features)
    # For each model input, (n_windows, n_features), added to every frame: the training noise, or else zeros.
    offsets: list[Floats]
    row_indices: Array  # (n_rows, n_inputs): the row's window, counted from 1, or 0 if it lacks the input
    head_weights: Floats  # (n_rows, 2)


@dataclass(frozen=True)
class Batch:
    """Rows of paired windows, each of which belongs to one subject."""

    windows: list[Floats]  # for each model input, (n_rows, n_frames, n_features)
    present: Array  # (n_rows, n_inputs): whether the row has the input
    subject_indices: Array  # (n_rows,)

    def average_by_subject(self, values: Floats) -> Floats:
        """Return each subject's mean of `values` (n_rows, ...). A subject's rows must be contiguous."""
        _, starts, counts = np.unique(self.subject_indices, return_index=True, return_counts=True)
        means: Floats = (np.add.reduceat(values, starts, dtype=float).T / counts).T
        return means

    def split(self, batch_size: int) -> Iterator["Batch"]:
        """Yield consecutive minibatches of about equal size and at most `batch_size` rows."""
        row_count = len(self.subject_indices)
        batch_count = -(-row_count // batch_size)
        edges = np.arange(batch_count + 1) * row_count // batch_count

        for start, end in pairwise(edges.tolist()):
            rows = slice(start, end)
            yield Batch(
                [windows[rows] for windows in self.windows], self.present[rows], self.subject_indices[rows]
            )

    def to_network_inputs(
        self, head_weights: Sequence[HeadWeights], *, keep_absent: bool = False
    ) -> NetworkInputs:
        """Return this batch as network arguments, with its rows repeated per `head_weights` pair.

        Each element of `head_weights` is a pair of ensemble weights (encoder, linear). The additive input
        offsets are zero. Absent windows are dropped, since they would cost time and distort batch statistics.
        Not every layer accepts an empty batch, so an input that no row has keeps one window, to which no row
        refers. With `keep_absent`, no window is dropped, so that the shapes do not depend on the data.
        """
        is_kept = self.present | keep_absent
        windows = [
            rows if kept.all() else rows[kept] if kept.any() else rows[:1]
            for rows, kept in zip(self.windows, is_kept.T, strict=True)
        ]
        row_indices = self.present * is_kept.cumsum(axis=0, dtype=np.int32)
        return NetworkInputs(
            windows,
            [np.zeros_like(rows[:, 0]) for rows in windows],
            np.tile(row_indices, (len(head_weights), 1)),
            np.repeat(np.array(head_weights, np.float32), len(row_indices), axis=0),
        )


def stack_all_windows(subjects: Sequence[SubjectInputs], shapes: Shapes) -> Batch:
    """Return every window of `subjects`. An input with fewer windows is repeated to pair with the others."""
    counts = [max(len(windows) for windows in inputs if windows is not None) for inputs in subjects]
    batch = _allocate_batch(subjects, np.repeat(np.arange(len(subjects)), counts), shapes)
    for inputs, count, end in zip(subjects, counts, np.cumsum(counts), strict=True):
        for rows, windows in zip(batch.windows, inputs, strict=True):
            if windows is not None:
                rows[end - count : end] = windows[np.arange(count) % len(windows)]
    return batch


def sample_epoch(
    subjects: Sequence[SubjectInputs],
    shapes: Shapes,
    *,
    windows_per_subject: int,
    signal_dropout: float,
    signal_indices: Sequence[int] = (),
    rng: np.random.Generator,
) -> Batch:
    """Return one epoch as a shuffled batch with `windows_per_subject` random windows per subject.

    The count does not depend on a recording's length. `shapes` has each model input's (n_frames, n_features).
    With probability `signal_dropout`, a row with several signals loses one, which teaches the model to serve
    subjects who lack it. `signal_indices` has each input's signal, unless each input is a signal of its own.
    """
    row_indices = rng.permutation(len(subjects) * windows_per_subject).reshape(-1, windows_per_subject)
    batch = _allocate_batch(subjects, np.argsort(row_indices, axis=None) // windows_per_subject, shapes)
    for inputs, subject_rows in zip(subjects, row_indices, strict=True):
        for rows, windows in zip(batch.windows, inputs, strict=True):
            if windows is not None:
                sampled = rng.permutation(max(len(windows), windows_per_subject))[:windows_per_subject]
                rows[subject_rows] = windows[sampled % len(windows)]

    signals = np.array(signal_indices or range(len(shapes)))
    has_signal = batch.present[:, np.unique(signals, return_index=True)[1]]
    drop_mask = (has_signal.sum(axis=1) > 1) & (rng.random(len(has_signal)) < signal_dropout)
    dropped_signals = np.full(len(has_signal), -1)
    dropped_signals[drop_mask] = rng.integers(has_signal.shape[1], size=drop_mask.sum())
    return Batch(batch.windows, batch.present & (signals != dropped_signals[:, None]), batch.subject_indices)


def _allocate_batch(subjects: Sequence[SubjectInputs], subject_indices: Array, shapes: Shapes) -> Batch:
    """Return a batch of zero windows, with a row for each of `subject_indices` into `subjects`."""
    has_input = np.array([[windows is not None for windows in inputs] for inputs in subjects])
    zeros: list[Floats] = [np.zeros((len(subject_indices), *shape), np.float32) for shape in shapes]
    return Batch(zeros, has_input[subject_indices], subject_indices)
