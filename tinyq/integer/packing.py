"""Codes at their true width: each takes `bits` bits, lowest bit first, with no gaps."""

import numpy as np

from tinyq.backend import Array
from tinyq.errors import BadValueError


def pack(codes: Array, qmin: int, bits: int) -> Array:
    """Return the bytes that hold each code's distance from qmin.

    >>> pack(np.array([1, -3]), -8, 4)  # 9 and 5
    array([89], dtype=uint8)
    """
    distances = (codes.reshape(-1, 1) - qmin).astype(np.uint8)
    return np.packbits(np.unpackbits(distances, 1, bits, "little"), bitorder="little")


def unpack(packed: Array, qmin: int, bits: int, count: int) -> Array:
    if packed.dtype != np.uint8 or packed.shape != (-(-count * bits // 8),):
        raise BadValueError(f"it is damaged: {packed.size} bytes for {count} codes of {bits} bits.")
    each = np.unpackbits(packed, count=count * bits, bitorder="little").reshape(count, bits)
    return np.packbits(each, axis=1, bitorder="little").ravel().astype(np.int64) + qmin
