"""Checksums of stored arrays. Neither safetensors nor most file systems detect a flipped bit."""

from blake3 import blake3

from fedmdd_common.arrays import Array


def compute_checksum(array: Array) -> str:
    """Return a 128-bit BLAKE3 hex digest of the dtype, shape and contents of `array`."""
    digest = blake3(f"{array.dtype.str} {array.shape}".encode())
    return digest.update(array.tobytes()).hexdigest(16)
