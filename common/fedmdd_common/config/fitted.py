"""A study with the counts and preprocessing statistics that a run fits to its training subjects."""

import functools
import itertools
from typing import Annotated, Literal

import numpy as np
from pydantic import ConfigDict, Field

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.config.study import Study, get_signal_name
from fedmdd_common.settings import Section
from fedmdd_common.signals import SIGNALS, SignalName

Split = Literal["training", "validation", "test"]
SPLITS: tuple[Split, ...] = ("training", "validation", "test")

# Standardised values are clipped to this, so that one outlier cannot dominate a window.
_MAX_Z_SCORE = 6.0
# Above the rounding error of a fixed-point sum, so that scaling a constant feature does not amplify noise.
MIN_VARIANCE = 1e-6
_Count = Annotated[float, Field(ge=-1e7, le=1e7)]  # noise can make a count negative


def compute_window_moments(windows: Floats) -> Floats:
    """Return the moments (3, n_features) of one subject's `windows` (n_windows, n_frames, n_features).

    The rows are the mean of the window means, the mean of their squares, and the mean variance within a
    window.
    """
    window_means = windows.mean(axis=1, dtype=np.float64)
    return np.stack([window_means, window_means**2, windows.var(axis=1, dtype=np.float64)]).mean(axis=1)  # type: ignore[no-any-return]


def compress_values(values: Floats, unit: Floats) -> Floats:
    """Return table `values` (..., n_columns) on a scale that is logarithmic above about `unit` (n_columns,).

    A run with noise applies it to every column, since it cannot tell reliably which columns are skewed.
    """
    return np.arcsinh(2 * values / unit)


@functools.lru_cache(maxsize=16)
def _get_input_names(study: Study, signals: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(input_name for signal in signals for input_name in study.get_input_names(signal))


@functools.lru_cache(maxsize=16)
def _get_feature_count(study: Study, input_name: str) -> int:
    return len(study.get_feature_names(input_name))


class FittedStudy(Section):
    """A study with everything that a run has fitted, except the network's weights.

    `arrays` holds "NAME.mean", "NAME.scale" and "NAME.frame_std" for each model input, and any other fitted
    arrays.
    """

    model_config = ConfigDict(arbitrary_types_allowed=True)

    study: Study
    signals: tuple[SignalName, ...] = ()
    subjects: _Count = 0  # the number of subjects in all splits
    class_counts: tuple[_Count, ...] = ()  # training subjects in each class
    signal_counts: tuple[_Count, ...] = ()  # training subjects with each of `signals`
    arrays: dict[str, Array] = Field(default_factory=dict, exclude=True)

    @property
    def input_names(self) -> tuple[str, ...]:
        """The names of the model inputs, each of which has a branch in the network."""
        return _get_input_names(self.study, self.signals)

    def get_selected_feature_count(self, input_name: str) -> int:
        """Return the number of features of the model input `input_name` after feature selection."""
        return len(self.arrays.get(f"{input_name}.selected", self.arrays[f"{input_name}.mean"]))

    def get_signal_count(self, signal: str) -> float:
        """Return the number of training subjects who have `signal`."""
        return self.signal_counts[self.signals.index(signal)]

    def copy_with_arrays(self, arrays: dict[str, Array]) -> "FittedStudy":
        """Return a copy with `arrays` added, replacing existing arrays of the same names."""
        return self.model_copy(update={"arrays": self.arrays | arrays})

    def copy_with_statistics(self, input_name: str, moments: Floats) -> "FittedStudy":
        """Return a copy with the standardisation statistics of the model input `input_name`.

        `moments` (3, n_features) is the mean of `compute_window_moments` over subjects.
        """
        mean, mean_square, within_variance = moments
        scale, frame_std = np.sqrt(np.maximum([mean_square - mean**2, within_variance], MIN_VARIANCE))
        statistics = {"mean": mean, "scale": scale, "frame_std": frame_std}
        return self.copy_with_arrays(
            {f"{input_name}.{name}": array.astype(np.float32) for name, array in statistics.items()}
        )

    def copy_with_unit_scale(self) -> "FittedStudy":
        """Return a copy in which every feature has a mean of 0 and a scale of 1."""
        fitted = self
        for input_name in self.input_names:
            fitted = fitted.copy_with_statistics(
                input_name, np.outer([0, 1, 1], np.ones(self.get_feature_count(input_name)))
            )
        return fitted

    def get_feature_count(self, input_name: str) -> int:
        """Return the number of features of the model input `input_name` before feature selection."""
        return _get_feature_count(self.study, input_name)

    def standardise_windows(self, input_name: str, windows: Floats) -> Floats:
        """Return `windows` (n_windows, n_frames, n_features) standardised, with only the selected features.

        The statistics are those of the model input `input_name`. A window's mean and its frames' deviations
        from that mean are scaled separately. With a single scale, the component with the lower variance would
        be negligible, such as the frames of a steady vowel or the mean of a noisy band.
        """
        selected = self.arrays.get(f"{input_name}.selected", slice(None))
        mean, scale, frame_std = (
            self.arrays[f"{input_name}.{name}"][selected] for name in ("mean", "scale", "frame_std")
        )
        values = windows[..., selected]
        if (log_mask := self.arrays.get(f"{input_name}.logged")) is not None:
            values = np.where(log_mask[selected], np.log(np.maximum(values, 1e-30)), values)
        if (unit := self.arrays.get(f"{input_name}.asinh_unit")) is not None:
            values = compress_values(values, unit[selected])
        if SIGNALS[get_signal_name(input_name)].extract_from_table:
            # A missing value is imputed with the training subjects' mean.
            values = np.where(np.isnan(values), mean, values)
        window_means = values.mean(axis=1, keepdims=True)
        components = (window_means - mean) / scale, (values - window_means) / frame_std
        scaled: Floats = np.add(
            *(np.clip(component, -_MAX_Z_SCORE, _MAX_Z_SCORE) for component in components), dtype=np.float32
        )
        return scaled

    def get_submodule_subject_counts(self) -> Floats:
        """Return how many training subjects train each submodule of the network, (1 + n_inputs,).

        The first count is of all of them, for the shared classifier. The others are of those who have each
        model input, for its branch.
        """
        count_by_signal = dict(zip(self.signals, self.signal_counts, strict=True))
        return np.array(
            [
                sum(self.class_counts),
                *(count_by_signal[get_signal_name(input_name)] for input_name in self.input_names),
            ]
        )

    def list_signal_subsets(self) -> list[tuple[str, ...]]:
        """Return every non-empty subset of `signals`, the smallest first."""
        sizes = range(1, len(self.signals) + 1)
        return [subset for size in sizes for subset in itertools.combinations(self.signals, size)]

    def compute_weight_decays(self) -> Floats:
        """Return the L2 coefficients (2,) of the encoders and of the other weights.

        Each is the study's setting divided by the number of training subjects, so the prior weakens with more
        data.
        """
        training = self.study.training
        decays = np.array([training.encoder_weight_decay, training.weight_decay])
        return np.asarray(decays / max(sum(self.class_counts), 1), np.float32)

    def compute_class_weights(self) -> Floats:
        """Return the loss weights (n_classes,) that balance the classes over the whole federation.

        They are all 1 unless `training.balance_classes` is set.
        """
        counts = np.maximum(self.class_counts, 1)
        weights = counts.mean() / counts if self.study.training.balance_classes else np.ones(len(counts))
        return np.asarray(weights, np.float32)
