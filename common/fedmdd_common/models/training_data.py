"""A site's training set, and its division into the minibatches of one epoch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.config.learning import TrainingSettings
from fedmdd_common.models.architecture import Architecture
from fedmdd_common.models.batches import Batch, NetworkInputs, SubjectInputs, sample_epoch


class TrainingBatch(NamedTuple):
    """The network's inputs for one gradient, with what the loss needs for each row."""

    inputs: NetworkInputs
    targets: Floats  # (n_rows,)
    logit_adjustments: Floats  # (n_rows, n_outputs)
    loss_weights: Floats  # (n_rows,)


@dataclass(frozen=True)
class TrainingSet:
    """Training subjects, with an entry for each in every array."""

    inputs: Sequence[SubjectInputs]
    targets: Array  # (n_subjects,): class indices or scaled scores
    loss_weights: Floats | None = None  # (n_subjects,); 1 by default
    logit_adjustments: Floats | None = None  # (n_subjects, n_outputs), added to the logits in the loss

    def iterate_minibatches(
        self, architecture: Architecture, settings: TrainingSettings, rng: np.random.Generator
    ) -> Iterator[TrainingBatch]:
        """Yield the shuffled minibatches of one epoch."""
        for batch in _sample_rows(self.inputs, architecture, settings, rng).split(settings.batch_size):
            yield self._attach_targets(batch, batch.subject_indices, architecture, settings, rng)

    def iterate_subject_batches(
        self, architecture: Architecture, settings: TrainingSettings, rng: np.random.Generator
    ) -> Iterator[TrainingBatch]:
        """Yield one batch for each subject in order, of `settings.windows_per_subject` of their windows.

        All have the same shapes, so that they can be stacked.
        """
        for index, inputs in enumerate(self.inputs):
            batch = _sample_rows([inputs], architecture, settings, rng)
            yield self._attach_targets(
                batch, batch.subject_indices + index, architecture, settings, rng, keep_absent=True
            )

    def _attach_targets(
        self,
        batch: Batch,
        subject_indices: Array,
        architecture: Architecture,
        settings: TrainingSettings,
        rng: np.random.Generator,
        *,
        keep_absent: bool = False,
    ) -> TrainingBatch:
        """Return `batch` with its targets, loss weights, logit adjustments and input noise.

        If the two heads train separately, each gets a copy of every row.
        """
        is_separate = architecture.should_train_heads_separately(settings)
        head_weights = [(1.0, 0.0), (0.0, 1.0)] if is_separate else [(1.0, 1.0)]
        inputs, rows = (
            batch.to_network_inputs(head_weights, keep_absent=keep_absent),
            np.tile(subject_indices, len(head_weights)),
        )
        if settings.noise:  # one offset for all frames of a window imitates another subject or amplifier
            for offsets in inputs.offsets:
                offsets += settings.noise * rng.standard_normal(offsets.shape, np.float32)
        loss_weights = np.ones(len(rows)) if self.loss_weights is None else self.loss_weights[rows]
        adjustments = np.zeros((len(rows), architecture.output_count), np.float32)
        if self.logit_adjustments is not None:
            adjustments += self.logit_adjustments[rows]
        return TrainingBatch(
            inputs,
            self.targets[rows].astype(np.float32),
            adjustments,
            (loss_weights / len(subject_indices)).astype(np.float32),
        )


def _sample_rows(
    subjects: Sequence[SubjectInputs],
    architecture: Architecture,
    settings: TrainingSettings,
    rng: np.random.Generator,
) -> Batch:
    return sample_epoch(
        subjects,
        architecture.shapes,
        windows_per_subject=settings.windows_per_subject,
        signal_dropout=settings.signal_dropout,
        signal_indices=architecture.signal_indices,
        rng=rng,
    )
