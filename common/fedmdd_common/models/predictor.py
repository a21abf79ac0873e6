"""Running the network on subjects, to compute their logits and input gradients."""

from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from fedmdd_common.arrays import Floats
from fedmdd_common.models.batches import Batch, HeadWeights, NetworkInputs, SubjectInputs, stack_all_windows
from fedmdd_common.models.network import Tensor
from fedmdd_common.models.shared_network import SharedNetwork, trace_function
from fedmdd_common.runtime.cancellation import CURRENT_CANCELLATION_TOKEN

_SUBJECTS_PER_BATCH = 8


class Predictor:
    """Inference with a shared network. Each call passes the flat weights to use."""

    def __init__(self, shared: SharedNetwork) -> None:
        self._shared, self._architecture = shared, shared.network.architecture
        self._run_network = trace_function(shared.network, *shared.input_signature)
        self._run_gradient = trace_function(
            self._differentiate_output, shared.input_signature, tf.TensorSpec((), tf.int32)
        )

    def compute_logits(
        self, weights: Floats, subjects: Sequence[SubjectInputs], head_weights: Sequence[HeadWeights]
    ) -> Floats:
        """Return the mean logits over each subject's windows: (len(head_weights), n_subjects, n_outputs)."""
        shape = len(head_weights), -1, self._architecture.output_count
        means = np.zeros((len(subjects), len(head_weights), self._architecture.output_count))
        with self._shared.use_weights(weights):
            for indices, batch in self._iterate_batches(subjects):
                logits = self._run_network(*batch.to_network_inputs(head_weights)).reshape(shape)
                means[indices] = batch.average_by_subject(logits.swapaxes(0, 1))
        return means.swapaxes(0, 1)

    def compute_input_gradients(
        self, weights: Floats, subjects: Sequence[SubjectInputs], head_weights: HeadWeights
    ) -> list[Floats]:
        """Return the derivative of each subject's logits by each feature's window mean.

        There is one array (n_subjects, n_outputs, n_features) for each model input.
        """
        output_count = self._architecture.output_count
        means: list[Floats] = [
            np.zeros((len(subjects), output_count, feature_count))
            for _, feature_count in self._architecture.shapes
        ]
        with self._shared.use_weights(weights):
            for indices, batch in self._iterate_batches(subjects):
                inputs = batch.to_network_inputs([head_weights])
                for output in range(output_count):
                    for index, by_window in enumerate(self._run_gradient(inputs, output)):
                        by_row = np.pad(by_window, ((1, 0), (0, 0)))[inputs.row_indices[:, index]]
                        means[index][indices, output] = batch.average_by_subject(by_row)
        return means

    def _differentiate_output(self, inputs: NetworkInputs, output_index: Tensor) -> Tensor:
        """Return the gradient of logit `output_index` with respect to each window's feature means.

        There is one tensor (n_windows, n_features) for each model input. It is taken with respect to
        `inputs.offsets`, which are added to every frame of a window.
        """
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(inputs.offsets)
            logits = self._shared.network(*inputs)[:, output_index]
        return tape.gradient(logits, inputs.offsets, unconnected_gradients="zero")

    def _iterate_batches(self, subjects: Sequence[SubjectInputs]) -> Iterator[tuple[slice, Batch]]:
        for start in range(0, len(subjects), _SUBJECTS_PER_BATCH):
            CURRENT_CANCELLATION_TOKEN.get().raise_if_cancelled()
            indices = slice(start, start + _SUBJECTS_PER_BATCH)
            yield indices, stack_all_windows(subjects[indices], self._architecture.shapes)
