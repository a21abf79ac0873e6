"""A flat vector of named fields. A site packs its values, and the server unpacks the total."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.privacy.calibration import Calibration
from fedmdd_common.privacy.mechanism import GaussianMechanism
from fedmdd_common.protocol.fixed_point import FixedPointEncoding

FieldValues = Mapping[str, Array]


@dataclass(frozen=True)
class VectorField:
    """The shape, noise calibration and bound of one named array in a stage's flat vector."""

    shape: tuple[int, ...] = ()
    calibration: Calibration | None = None  # without one, only a study without noise can use the field
    # A public bound on the total. If the last field of a vector has one, it is encoded in 32-bit words.
    bound: float | None = None
    is_non_negative: bool = False  # if so, a negative value makes a vector without noise invalid

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)


def create_fields(
    shapes: Mapping[str, tuple[int, ...]], calibrations: Mapping[str, Calibration]
) -> dict[str, VectorField]:
    """Return a field for each of `shapes`, by name, with its entry in `calibrations` if it has one."""
    return {name: VectorField(shape, calibrations.get(name)) for name, shape in shapes.items()}


@dataclass(frozen=True)
class VectorLayout:
    """The ordered fields of a flat vector, with the predicate that validates their values."""

    fields: Mapping[str, VectorField]
    is_valid: Callable[[FieldValues], object] | None = (
        None  # None for a noised vector, which is not validated
    )
    dtype: DTypeLike = np.float64

    @cached_property
    def size(self) -> int:
        """The length of the flat vector."""
        return sum(field.size for field in self.fields.values())

    def create_encoding(self, site_count: int) -> FixedPointEncoding:
        """Return the fixed-point encoding for a sum of `site_count` such vectors."""
        *_, last_field = self.fields.values()
        if last_field.bound is None:
            return FixedPointEncoding(self.size, site_count)
        return FixedPointEncoding(
            self.size, site_count, last_field.size, 2.0 ** (math.ceil(math.log2(last_field.bound)) - 30)
        )

    def sum_contributions(
        self, contributions: Iterable[Mapping[str, ArrayLike]], mechanism: GaussianMechanism
    ) -> dict[str, Array]:
        """Return the sum of `contributions` by field name, after `mechanism` has clipped each.

        A contribution may omit fields. Raises ValueError if it has an unknown field or a wrong shape.
        """
        sums: dict[str, Array] = {name: np.zeros(field.shape) for name, field in self.fields.items()}
        for contribution in contributions:
            for name, value in contribution.items():
                expected_shape = self.fields[name].shape if name in self.fields else None
                if (values := np.asarray(value)).shape != expected_shape:
                    raise ValueError(
                        f"the field {name!r} has the shape {values.shape}; expected {expected_shape}"
                    )
                sums[name] += mechanism.clip_contribution(name, values)
        return sums

    def pack(self, values: FieldValues) -> Floats:
        """Return `values`, which has an array for each field, as one flat vector (size,)."""
        return np.concatenate([np.ravel(values[name]) for name in self.fields], dtype=self.dtype)

    def unpack(self, vector: Floats) -> dict[str, Array]:
        """Return the arrays in the flat `vector` by field name. This is the inverse of `pack`."""
        values, start = {}, 0
        for name, field in self.fields.items():
            values[name] = vector[start : start + field.size].reshape(field.shape)
            start += field.size
        return values

    def validate_vector(self, vector: Floats) -> Floats:
        """Return `vector`, a site's vector or a total. Raises ValueError if its values are invalid."""
        if not self.is_valid:
            return vector
        values = self.unpack(vector)
        signs = ((values[name] >= 0).all() for name, field in self.fields.items() if field.is_non_negative)
        if not (all(signs) and self.is_valid(values)):
            raise ValueError("its values are impossible")
        return vector
