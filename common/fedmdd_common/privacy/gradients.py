"""DP-FedAvg with the subject as the unit (McMahan et al., 2018): its clipping, noise and server step.

In each round, every subject's update is one gradient step on their own loss. The gradient of the linear heads
and that of the encoders are clipped separately, since their sizes differ and each has its own learning rate.
"""

import math
from dataclasses import dataclass

import numpy as np

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.config.learning import TrainingSettings
from fedmdd_common.privacy.calibration import MIN_FEATURE_SUBJECTS, Calibration, calibrate_features

MAX_LOSS = 2.0  # a subject's loss is capped at this in a learning curve
_NOISE_RATIO = 0.7
# A gradient of the linear heads is clipped to that of a typical subject with this error in probability.
_CLIPPED_ERROR = 0.2
# The linear heads' curvature grows with their inputs' total variance, so their rate is this divided by it.
_LINEAR_RATE, _MAX_LINEAR_RATE = 8.0, 0.6
# Few small steps act as a prior, which must weaken as the cohort grows. So that rate grows by up to this.
_MAX_LINEAR_RATE_GROWTH = 3.0
_ENCODER_RATE = 1.0
# The encoders' rate is lowered until the noise of all rounds moves a weight by no more than this.
_MAX_ENCODER_DRIFT = 0.4
_MAX_ENCODER_VALUE_COUNT = 1000
_MOMENTUM = 0.7


@dataclass(frozen=True)
class GradientSizes:
    """The sizes of a model's inputs, from which its clipping norms and noise follow."""

    linear_value_count: int  # the features that the linear heads see, and 1 for the bias
    linear_variance: float  # the sum of those inputs' variances, as the heads scale them
    encoder_value_count: int  # the values of a subject that the encoders' gradient can reveal

    @classmethod
    def from_fitted(
        cls, fitted: FittedStudy, has_encoder: list[bool], has_linear_head: list[bool]
    ) -> "GradientSizes":
        """Return the sizes for `fitted`. The lists say which heads each of its model inputs has."""
        settings, linear_counts, encoder_count = fitted.study.model, [], 0
        sees_changes = settings.linear_path and settings.encoder_input == "changes"
        for input_name, is_encoded, is_linear in zip(
            fitted.input_names, has_encoder, has_linear_head, strict=True
        ):
            feature_count = fitted.get_feature_count(input_name)
            if is_linear:
                linear_counts.append(feature_count)
            if is_encoded:  # an encoder that sees the window means could reveal them through fewer values
                encoder_count += feature_count * (
                    fitted.study.get_frame_count(input_name) if sees_changes else 1
                )
        variance = sum(count * settings.compute_linear_scale(count) ** 2 for count in linear_counts)
        return cls(1 + sum(linear_counts), 1 + variance, min(encoder_count, _MAX_ENCODER_VALUE_COUNT))

    def calibrate(self, fitted: FittedStudy) -> dict[str, Calibration]:
        """Return the clipping and noise of one round's fields "loss", "encoder" and "linear".

        The noise of all rounds together is a fraction of the sampling error of one gradient.
        """
        counts = np.maximum(fitted.class_counts, 1)
        subject_count = float(counts @ compute_class_weights(counts, fitted.study.training))
        ratio = _NOISE_RATIO * math.sqrt(fitted.study.federation.rounds)
        linear_norm = _CLIPPED_ERROR * math.sqrt(2 * self.linear_variance)
        return {
            "loss": calibrate_features(MAX_LOSS / 2, 250, subject_count, ratio),
            "encoder": calibrate_features(1, self.encoder_value_count, subject_count, ratio),
            "linear": calibrate_features(linear_norm, self.linear_value_count, subject_count, ratio),
        }

    def compute_learning_rates(self, fitted: FittedStudy, encoder_noise_std: float) -> Floats:
        """Return the server's rates (2,) for the encoders and the linear heads.

        `encoder_noise_std` is that of each value of the mean gradient. The study's learning rates scale the
        result by their ratio to their defaults.
        """
        training, defaults = fitted.study.training, TrainingSettings()
        drift = encoder_noise_std * math.sqrt(fitted.study.federation.rounds) / (1 - _MOMENTUM)
        encoder_rate = _ENCODER_RATE / max(1, _ENCODER_RATE * drift / _MAX_ENCODER_DRIFT)
        growth = math.sqrt(max(sum(fitted.class_counts) / MIN_FEATURE_SUBJECTS, 1))
        linear_rate = min(
            _LINEAR_RATE * min(growth, _MAX_LINEAR_RATE_GROWTH) / self.linear_variance, _MAX_LINEAR_RATE
        )
        linear_factor = training.learning_rate / defaults.learning_rate
        encoder_factor = training.encoder_learning_rate / defaults.encoder_learning_rate or linear_factor
        rates = [encoder_rate * encoder_factor, linear_rate * linear_factor]
        return np.array(rates if training.local_epochs else [0.0, 0.0])


def compute_class_weights(class_counts: Array, settings: TrainingSettings) -> Floats:
    """Return the factor (n_classes,), at most 1, of the clipped gradients of each class's subjects.

    With `settings.balance_classes`, no class outweighs the second largest. The factor follows the clipping,
    which would undo a weight or a logit adjustment in the loss.
    """
    reference_count = np.sort(class_counts)[-2] if settings.balance_classes else np.inf
    weights: Floats = np.minimum(reference_count / np.maximum(class_counts, 1e-9), 1)
    return weights


def apply_gradient(
    weights: Floats, gradient: Floats, velocity: Array | float, rates: Floats, weight_decays: Floats
) -> tuple[Floats, Floats]:
    """Return the trainable `weights` and the `velocity` after one step with momentum on the mean `gradient`.

    `rates` and `weight_decays` have an entry for each weight. The decay is implicit, so any value is stable.
    """
    new_velocity = (_MOMENTUM * velocity + gradient).astype(np.float32)
    new_weights = (weights - rates * new_velocity) / (1 + rates * weight_decays / (1 - _MOMENTUM))
    return new_weights.astype(np.float32), new_velocity
