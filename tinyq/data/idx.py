"""IDX, the format of MNIST: two zero bytes, a type, a rank, big-endian sizes, then the values."""

import gzip
import math
import struct
from pathlib import Path
from typing import Any

import numpy as np

from tinyq.backend import Array
from tinyq.data.dataset import MOST_IMAGES, SIDE
from tinyq.errors import BadValueError
from tinyq.files import reading

_UNSIGNED_BYTES = b"\0\0\x08"
_CHUNK = 2**20


def read_idx(path: Path, content: str) -> Array:
    """Read a file of "images" or of "labels"."""
    file: Any
    with reading(path, f"IDX {content}") as file:
        for _ in range(2):  # names lie: browsers unpack a .gz, and servers pack one twice
            if file.peek(2)[:2] == b"\x1f\x8b":
                file = gzip.GzipFile(fileobj=file)
        shape = _read_shape(file, content)
        size, values = math.prod(shape), bytearray()
        # Memory grows with what is really there, not with what the header promises.
        while len(values) <= size and (chunk := file.read(_CHUNK)):
            values += chunk
        if len(values) != size:
            found = f"is truncated, with only {len(values):,}" if len(values) < size else "has more"
            raise BadValueError(f"its header promises {size:,} bytes of {content}, but it {found}.")
    return np.frombuffer(values, dtype=np.uint8).reshape(shape)


def _read_shape(file: Any, content: str) -> tuple[int, ...]:
    magic = file.read(4)
    if len(magic) < 4 or magic[:3] != _UNSIGNED_BYTES:
        raise BadValueError(f"it starts with {magic!r}, so it is no IDX file of unsigned bytes.")
    shape: tuple[int, ...] = struct.unpack(f">{magic[3]}I", file.read(4 * magic[3]))
    wanted = (SIDE, SIDE) if content == "images" else ()
    if not shape or shape[1:] != wanted:
        raise BadValueError(f"its shape is {shape}, and {content} have {('N', *wanted)}.")
    if shape[0] > MOST_IMAGES:
        raise BadValueError(
            f"it promises {shape[0]:,} {content}, and the limit is {MOST_IMAGES:,}."
        )
    return shape
