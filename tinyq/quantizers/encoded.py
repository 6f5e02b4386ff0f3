"""Encoded: a tensor as integer codes, with the grid that turns them back into floats."""

from dataclasses import dataclass

import numpy as np

from tinyq.backend import Array, to_numpy


@dataclass(eq=False)
class Encoded:
    """Codes from qmin to qmax, as NumPy arrays. Code k stands for one of:

        (k - zero_point) * scale + offset      on an evenly spaced grid
        centers[k]                             in a codebook

    >>> tq.quantizers.Encoded(np.array([1, -3]), -8, 7, scale=0.25).dequantize()
    array([ 0.25, -0.75], dtype=float32)
    """

    codes: Array
    qmin: int
    qmax: int
    scale: Array = 1.0
    offset: Array = 0.0
    zero_point: Array = 0.0
    centers: Array | None = None
    group_size: int = 1  # how often each stored scale is repeated in `.scale`

    def __post_init__(self) -> None:
        grid = self.scale if self.centers is None else self.centers
        dtype = getattr(grid, "dtype", np.float32)
        self.codes = to_numpy(self.codes).astype(np.int32)
        for name in ("scale", "offset", "zero_point", "centers"):
            if getattr(self, name) is not None:
                setattr(self, name, to_numpy(getattr(self, name)).astype(dtype))

    def dequantize(self, codes: Array = None) -> Array:
        """Return the floats that the codes stand for: its own, or those given."""
        codes = self.codes if codes is None else np.asarray(codes)
        if self.centers is not None:
            return self.centers[codes]
        return (codes.astype(self.scale.dtype) - self.zero_point) * self.scale + self.offset

    @property
    def bits(self) -> int:
        return max((self.qmax - self.qmin).bit_length(), 1)

    @property
    def nbytes(self) -> int:
        """The size of the codes packed at their true width, plus the grid as float32."""
        grid = (
            [self.scale, self.offset, self.zero_point] if self.centers is None else [self.centers]
        )
        floats = sum(part.size // self.group_size for part in grid if part.any())
        return int(-(-self.codes.size * self.bits // 8) + 4 * floats)
