"""The schema of a request's arrays: their names, shapes, dtypes and ranges.

It is checked before any subject is read, because a malformed array could fail for some subjects and not for
others.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedmdd_common.arrays import Array
from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.errors import RequestRejectedError
from fedmdd_common.models.file import format_array_name
from fedmdd_common.tasks import get_task

_REQUIRED_STATISTICS = ("mean", "scale", "frame_std")
_MAX_MAGNITUDE = 1e30
_MAX_UNREAD_SIZE = 1 << 22


@dataclass(frozen=True)
class ArraySchema:
    """What one array must satisfy. Every array must also be finite."""

    shape: tuple[int, ...] | None  # None for any shape of at most two axes
    kinds: str = "f"  # the allowed values of `dtype.kind`
    is_in_range: Callable[[Array], object] = lambda array: True
    range_text: str = "in the stage's range"

    def check_array(self, name: str, array: Array) -> None:
        """Raise `RequestRejectedError`, naming the array `name`, unless `array` satisfies the schema."""
        is_bounded = array.ndim <= 2 and array.size <= _MAX_UNREAD_SIZE
        if not (is_bounded if self.shape is None else array.shape == self.shape):
            raise RequestRejectedError(f"{name} has shape {array.shape!s:.60}; expected {self.shape!s:.60}.")
        if array.dtype.kind not in self.kinds or array.dtype == np.float16:
            raise RequestRejectedError(
                f"{name} has dtype {array.dtype}; expected one of the kinds {self.kinds!r}."
            )
        if not ((np.abs(array.astype(np.float32)) <= _MAX_MAGNITUDE).all() and self.is_in_range(array)):
            raise RequestRejectedError(
                f"{name} has an invalid value; expected finite values {self.range_text}."
            )


def check_fitted_study(fitted: FittedStudy, *, needs_counts: bool, needs_model: bool) -> None:
    """Raise `RequestRejectedError` if `fitted` has an unknown or invalid array, or lacks what a
    stage needs.
    """
    schemas = _get_array_schemas(fitted)
    for name, array in fitted.arrays.items():
        if name not in schemas:
            raise RequestRejectedError(
                f"fitted.arrays has {name!r:.80}; expected only arrays of the study's model."
            )
        schemas[name].check_array(f"fitted.arrays[{name!r}]", array)
    required_names = [
        f"{name}.{statistic}" for name in fitted.input_names for statistic in _REQUIRED_STATISTICS
    ]
    if needs_model and (missing_names := [name for name in required_names if name not in fitted.arrays]):
        raise RequestRejectedError(f"fitted.arrays lacks {missing_names[0]!r}, which the model needs.")
    if (needs_counts or needs_model) and len(fitted.class_counts) != len(fitted.study.classes):
        raise RequestRejectedError(
            f"fitted.class_counts has {len(fitted.class_counts)} values; "
            f"expected {len(fitted.study.classes)}, one for each class of the study."
        )
    if len(fitted.signal_counts) not in (0, len(fitted.signals)):
        raise RequestRejectedError(
            f"fitted.signal_counts has {len(fitted.signal_counts)} values; expected {len(fitted.signals)}."
        )


def _get_array_schemas(fitted: FittedStudy) -> dict[str, ArraySchema]:
    """Return the schema of every array that `fitted` may have, by name."""
    study, output_count = fitted.study, get_task(fitted.study).output_count
    schemas = dict.fromkeys(("encoder_weight", "linear_weight"), ArraySchema((1,)))
    for signals in fitted.list_signal_subsets():
        schemas[format_array_name("offset", signals)] = ArraySchema((output_count,))
        schemas[format_array_name("class_logits", signals)] = ArraySchema((len(study.classes), output_count))
    for signal in fitted.signals:
        schemas[f"{signal}.reference"] = ArraySchema((2 * study.get_reference_size(signal),))
    for input_name in fitted.input_names:
        schemas |= {
            f"{input_name}.{suffix}": schema
            for suffix, schema in _get_input_schemas(fitted.get_feature_count(input_name)).items()
        }
    return schemas


def _get_input_schemas(feature_count: int) -> dict[str, ArraySchema]:
    """Return the schemas of the arrays of a model input with `feature_count` features, by name suffix."""

    def is_selection(indices: Array) -> bool:
        is_sorted = indices.ndim == 1 and len(indices) > 0 and (np.diff(indices) > 0).all()
        return bool(is_sorted and indices[0] >= 0 and indices[-1] < feature_count)

    positive = ArraySchema((feature_count,), "f", lambda array: (array > 0).all(), "above 0")
    return {
        "mean": ArraySchema((feature_count,)),
        "logged": ArraySchema((feature_count,)),
        "selected": ArraySchema(None, "i", is_selection, f"ascending from 0 to {feature_count - 1}"),
        **dict.fromkeys(("scale", "frame_std", "unit", "asinh_unit"), positive),
        # A stored model has these for out-of-distribution detection. `limits` checks their shapes.
        **dict.fromkeys(("limit", "adapted_limit", "centre", "components"), ArraySchema(None)),
    }
