"""The specification of a network's layers. Equal architectures share one traced graph."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedmdd_common.arrays import Array
from fedmdd_common.config.encoders import Encoder, get_encoder
from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.config.learning import ModelSettings, TrainingSettings
from fedmdd_common.config.study import get_signal_name, is_summary_input
from fedmdd_common.models.layout import WeightLayout
from fedmdd_common.signals import SIGNALS
from fedmdd_common.tasks import get_task
from fedmdd_common.tasks.classification import ClassificationTask


@dataclass(frozen=True)
class Architecture:
    """Everything that determines a network's layers and loss. It is hashable, to serve as a cache key."""

    settings: ModelSettings
    shapes: tuple[tuple[int, int], ...]  # (n_frames, n_features) of each model input
    output_count: int
    private: bool  # whether the study sets `privacy.epsilon`
    encoder_overrides: tuple[str | None, ...] = ()  # per model input; None means `settings.encoder`
    compute_loss: Callable[[Any, Any], Any] = ClassificationTask.compute_loss
    signal_indices: tuple[int, ...] = ()  # each input's signal; empty if each is a separate signal
    encoder_only_inputs: tuple[int, ...] = ()  # the indices of the inputs whose signal omits its linear head

    @classmethod
    def from_fitted(cls, fitted: FittedStudy) -> "Architecture":
        """Return the architecture of the network that `fitted` trains."""
        study, task = fitted.study, get_task(fitted.study)
        shapes = tuple(
            (study.get_frame_count(name), fitted.get_selected_feature_count(name))
            for name in fitted.input_names
        )
        overrides = tuple(
            "linear" if is_summary_input(name) else SIGNALS[name].encoder for name in fitted.input_names
        )
        indices = tuple(fitted.signals.index(get_signal_name(name)) for name in fitted.input_names)
        encoder_only_inputs = tuple(
            index
            for index, name in enumerate(fitted.input_names)
            if name in SIGNALS and not SIGNALS[name].has_linear_head(study.get_signal_settings(name))
        )
        return cls(
            study.model,
            shapes,
            task.output_count,
            study.has_epsilon,
            overrides,
            task.compute_loss,
            indices,
            encoder_only_inputs,
        )

    @property
    def encoders(self) -> list[Encoder]:
        """The encoder of each model input."""
        return [
            get_encoder(name or self.settings.encoder)
            for name in self.encoder_overrides or [None] * len(self.shapes)
        ]

    @property
    def linear_head_flags(self) -> list[bool]:
        """Whether each model input has a linear head."""
        return [
            not encoder.build or (self.settings.linear_path and index not in self.encoder_only_inputs)
            for index, encoder in enumerate(self.encoders)
        ]

    @property
    def has_both_heads(self) -> bool:
        """Whether the network has both an encoder head and a linear head."""
        return any(encoder.build for encoder in self.encoders) and any(self.linear_head_flags)

    def get_linear_mask(self, layout: WeightLayout) -> Array:
        """Return which weights (n_weights,) of `layout` belong to the linear heads and the first bias."""
        bias_size, *kernel_sizes = self.list_linear_sizes()
        mask = np.arange(layout.size) < bias_size
        for end, size in zip(np.cumsum(layout.sizes[0])[1:], kernel_sizes, strict=True):
            mask[end - size : end] = True  # a linear kernel ends its branch's trainable weights
        return mask

    def list_linear_sizes(self) -> list[int]:
        """Return the size of the classifier's first bias, then of each input's linear kernel or else 0."""
        has_layers = [bool(encoder.build) for encoder in self.encoders]
        widths = [*(self.settings.dense if any(has_layers) else ()), self.output_count]
        kernel_sizes = [
            feature_count * min(frame_count, 2) * self.output_count * has_head
            for (frame_count, feature_count), has_head in zip(
                self.shapes, self.linear_head_flags, strict=True
            )
        ]
        return [widths[0], *kernel_sizes]

    def should_train_heads_separately(self, settings: TrainingSettings) -> bool:
        """Return whether the encoder heads and the linear heads each minimise a loss of their own."""
        return settings.encoder_learning_rate > 0 and self.has_both_heads
