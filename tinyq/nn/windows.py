"""Sliding windows, for convolution and pooling.

Images are (N, C, H, W) to every caller, but these ops keep them in memory with the batch last.
Then a window's pixel is a long run of N floats, and NumPy copies and adds such runs quickly.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

from tinyq.backend import Array, Shape, array_module
from tinyq.errors import BadValueError, whole_number

Size: TypeAlias = int | Sequence[int]
Pair: TypeAlias = tuple[int, int]


class Windows:
    """Where a kernel lands on images of one shape."""

    def __init__(self, shape: Shape, kernel: Pair, stride: Pair, padding: Pair = (0, 0)) -> None:
        if len(shape) != 4:
            raise BadValueError(
                f"Images must have shape (N, channels, height, width), not {shape}. "
                "For MNIST, put tq.nn.Unflatten((1, 28, 28)) first."
            )
        batch, channels, height, width = shape
        padded = (height + 2 * padding[0], width + 2 * padding[1])
        if kernel[0] > padded[0] or kernel[1] > padded[1]:
            raise BadValueError(f"A kernel of {kernel} does not fit in images of {padded}.")
        rows, columns = ((padded[i] - kernel[i]) // stride[i] + 1 for i in (0, 1))
        self.grid = (rows, columns, batch)
        self.padded_shape = (channels, *padded, batch)
        self.image = _region(padding, (height, width), (1, 1))
        # One tap for each pixel of the kernel: what that pixel sees, across all the windows.
        corners = [(i, j) for i in range(kernel[0]) for j in range(kernel[1])]
        self.taps = [_region(corner, (rows, columns), stride) for corner in corners]

    def gather(self, x: Array) -> list[Array]:
        """Return each tap's view of the images, as (C, rows, columns, N)."""
        xp, x = array_module(x), batch_last(x)
        if x.shape != self.padded_shape:
            padded = xp.zeros(self.padded_shape, dtype=x.dtype)
            padded[self.image] = x
            x = padded
        return [x[tap] for tap in self.taps]

    def scatter(self, shares: Sequence[Array]) -> Array:
        """The reverse of `gather`: add each tap's share to the pixels that it came from."""
        total = array_module(shares[0]).zeros(self.padded_shape, dtype=shares[0].dtype)
        for tap, share in zip(self.taps, shares, strict=True):
            total[tap] += share
        return batch_first(total[self.image])


def batch_last(x: Array) -> Array:
    """(N, C, H, W) -> (C, H, W, N). No copy is made if another of these ops laid it out."""
    return array_module(x).ascontiguousarray(x.transpose(1, 2, 3, 0))


def batch_first(x: Array) -> Array:
    return x.transpose(3, 0, 1, 2)


def pair(name: str, size: Size, low: int = 1) -> Pair:
    """Accept 3 for (3, 3)."""
    height, width = size if isinstance(size, list | tuple) and len(size) == 2 else (size, size)
    return whole_number(name, height, low), whole_number(name, width, low)


def _region(start: Pair, count: Pair, step: Pair) -> tuple[Any, ...]:
    spans = (slice(a, a + (n - 1) * s + 1, s) for a, n, s in zip(start, count, step, strict=True))
    return (slice(None), *spans)
