"""Fixed-point encoding of real vectors, whose sum is exact and order-independent, with or without masks.

A wide value takes 64 bits with a resolution of 6e-8, and saturates at 2.7e11 divided by the number of sites.
A weight delta without noise is narrow: it takes 32 bits with a resolution of under 5e-7 of a weight, and
saturates at 256 divided by the number of sites. A site whose values saturate, or are not finite, fails the
run.
"""

from dataclasses import dataclass

import numpy as np

from fedmdd_common.arrays import Array, Floats

_WIDE_DTYPE, _NARROW_DTYPE = np.dtype("<i8"), np.dtype("<i4")
WIDE_STEP = 2.0**-24
# The 64-bit words, then the 32-bit ones. Each array ends in a checksum that stays valid under addition.
Words = tuple[Array, Array]


@dataclass(frozen=True)
class FixedPointEncoding:
    """The encoding of vectors of `size` values for a sum over `site_count` sites.

    The last `narrow_size` values take 32 bits with resolution `narrow_step`. The others take 64 bits with
    resolution `WIDE_STEP`.
    """

    size: int
    site_count: int
    narrow_size: int = 0
    narrow_step: float = 1.0

    def create_zero_words(self) -> Words:
        """Return the zeroed int64 and int32 arrays of this encoding, the initial value of a sum.

        The int64 array holds its values, the number of sites with a fault, and a checksum. The int32 array
        holds its values and a checksum.
        """
        return np.zeros(self.size - self.narrow_size + 2, _WIDE_DTYPE), np.zeros(
            self.narrow_size + 1, _NARROW_DTYPE
        )

    def encode(self, vector: Floats, *, has_fault: bool = False, report_fault: bool = True) -> Words:
        """Return `vector` (size,) in fixed point, as an int64 and an int32 array, each with a checksum.

        Non-finite values become 0, and out-of-range values saturate. Either case, or `has_fault`, sets the
        int64 array's fault counter to 1 if `report_fault` is true. Nothing is raised, because a rejection
        would reveal something about this site's subjects to the coordinator.
        """
        wide, narrow = words = self.create_zero_words()
        wide_size = self.size - self.narrow_size
        has_fault |= _quantise_values(vector[:wide_size], WIDE_STEP, 2**62 // self.site_count, wide)
        has_fault |= _quantise_values(vector[wide_size:], self.narrow_step, 2**30 // self.site_count, narrow)
        wide[-2] = has_fault and report_fault
        for part in words:
            part[-1] = 1
            part[-1] = part.sum(dtype=part.dtype)
        return words

    def decode(self, words: Words, *, vector_count: int) -> tuple[Floats, int]:
        """Return the real-valued sum (size,) in the fixed-point `words`, and the faulty vector count.

        `words` is the sum of `vector_count` results of `encode`, which flags a fault such as a non-finite or
        out-of-range value. Raises `ValueError` if a checksum fails: a vector is corrupt or missing, or a mask
        did not cancel.
        """
        for part in words:
            if (int(part[:-1].sum(dtype=part.dtype)) + vector_count - int(part[-1])) % 256**part.itemsize:
                raise ValueError(
                    f"the checksum of the {8 * part.itemsize}-bit words does not match a sum of "
                    f"{vector_count} vector(s)"
                )
        wide, narrow = words
        return np.concatenate([wide[:-2] * WIDE_STEP, narrow[:-1] * self.narrow_step]), int(wide[-2])

    def parse_words(self, body: bytes) -> Words:
        """Return the read-only int64 and int32 arrays that `serialise_words` wrote as `body`.

        Raises `ValueError` if the length of `body` does not match this encoding.
        """
        wide_byte_count = _WIDE_DTYPE.itemsize * (self.size - self.narrow_size + 2)
        expected_length = wide_byte_count + _NARROW_DTYPE.itemsize * (self.narrow_size + 1)
        if len(body) != expected_length:
            raise ValueError(f"the encoded vector has {len(body)} bytes; expected {expected_length}")
        return np.frombuffer(body, _WIDE_DTYPE, wide_byte_count // _WIDE_DTYPE.itemsize), np.frombuffer(
            body, _NARROW_DTYPE, offset=wide_byte_count
        )


def serialise_words(words: Words) -> bytes:
    """Return the int64 and then the int32 array of the fixed-point `words` as little-endian bytes."""
    return b"".join(part.data for part in words)


def add_words(total: Words, words: Words) -> None:
    """Add `words` to `total` in place, with wraparound on overflow."""
    for total_part, part in zip(total, words, strict=True):
        total_part += part


def _quantise_values(values: Floats, step: float, limit: int, words: Array) -> bool:
    """Write `values / step`, rounded to integers, to the start of the array `words`.

    The integers are clipped to ±`limit`, and non-finite values become 0. Return whether any value was clipped
    or non-finite.
    """
    with np.errstate(over="ignore"):
        steps = values * (1 / step)  # exact, since a step is a power of two
    if is_out_of_range := not -limit <= steps.min(initial=0) <= steps.max(initial=0) <= limit:
        steps = np.clip(np.where(np.isfinite(values), steps, 0), -limit, limit)
    words[: len(steps)] = np.rint(steps, out=steps)
    return is_out_of_range
