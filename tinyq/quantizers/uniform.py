"""UniformQuantizer: what every evenly spaced grid shares. Which elements share a scale, how the
grid starts from data, and how it encodes."""

import math
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from tinyq.autodiff.parameter import Parameter, State
from tinyq.autodiff.tensor import Tensor
from tinyq.backend import Array, array_module, to_numpy
from tinyq.errors import BadValueError, whole_number
from tinyq.quantizers.base import SMALLEST_SCALE, Quantizer
from tinyq.quantizers.encoded import Encoded

RANGE_METHODS = ("minmax", "percentile", "mse")


class UniformQuantizer(Quantizer):
    """A grid of 2^bits codes, `scale` apart. A subclass writes `quantize`.

    signed:      codes run from -2^(bits-1) to 2^(bits-1) - 1; otherwise from 0 to 2^bits - 1.
    axis:        one scale for each index along this axis; None is one for the whole tensor.
    narrow:      leave out the lowest signed code, so that the grid is symmetric.
    group_size:  one scale for each run of this many weights of an output channel.
    """

    scale: State

    def __init__(
        self,
        bits: int,
        *,
        signed: bool = True,
        axis: int | None = None,
        narrow: bool = False,
        group_size: int | None = None,
    ) -> None:
        self.bits, self.signed, self.narrow = whole_number("bits", bits, 1, 16), signed, narrow
        self.axis = axis if axis is None else whole_number("axis", axis, -math.inf)
        self.group_size = (
            group_size if group_size is None else whole_number("group_size", group_size)
        )
        if signed and bits == 1:
            raise BadValueError(
                "A signed grid of 1 bit is {-scale, 0}, which is useless. For -1 and +1, write "
                'tq.quantizers.Binary(), or quantizer="binary".'
            )
        if narrow and not signed:
            raise BadValueError("narrow=True makes a signed grid symmetric: it needs signed=True.")
        if group_size and axis not in (None, 0):
            raise BadValueError("Groups lie within output channels: leave out axis, or give 0.")
        self._build()

    @property
    def qmax(self) -> int:
        return (1 << (self.bits - bool(self.signed))) - 1

    @property
    def qmin(self) -> int:
        return -self.qmax - (not self.narrow) if self.signed else 0

    def forward(self, x: Tensor) -> Tensor:
        if self.group_size:
            return self.quantize(self._grouped(x)).reshape(x.shape)
        return self.quantize(x)

    def quantize(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _build(self) -> None:
        self.scale = Parameter(1.0, positive=True, decay=False)

    def _grid(self) -> dict[str, Array]:
        """The scale, and the offset or zero point if there is one, as Encoded takes them."""
        return {"scale": self.scale.data}

    def _gradient_factor(self, x: Tensor) -> float:
        """1 / sqrt(N * qmax): a scale sums N gradients, and would outrun the weights without it."""
        elements = math.prod(x.shape[1:] if self.batched else x.shape)  # in one sample
        return 1 / math.sqrt(max(elements / math.prod(self.scale.shape), 1) * self.qmax)

    # Which elements share a scale

    def _grouped(self, x: Any) -> Any:
        if not self.group_size:
            return x
        rows = x.shape[0] if x.ndim > 1 else 1
        width = math.prod(x.shape[x.ndim > 1 :])
        if width % self.group_size:
            sizes = [size for size in range(1, width + 1) if width % size == 0]
            raise BadValueError(
                f"group_size={self.group_size} does not divide a row of {width}. These do: {sizes}."
            )
        return x.reshape(rows, width // self.group_size, self.group_size)

    def _per_scale(self, statistic: Callable[..., Array], x: Array, batched: bool) -> Array:
        """Reduce each set of elements that shares a scale to one number."""
        if self.group_size:
            return statistic(x, axis=(0, 2) if batched else 2, keepdims=True)
        if self.axis is None:
            return statistic(x)
        if not -x.ndim <= self.axis < x.ndim:
            raise BadValueError(f"axis={self.axis} is out of range for data of shape {x.shape}.")
        if batched and self.axis % x.ndim == 0:
            raise BadValueError(
                "Axis 0 of activations counts samples. For a scale per feature write axis=1; for "
                "weights, call quantizer.calibrate(weight, batched=False) first."
            )
        others = tuple(axis for axis in range(x.ndim) if axis != self.axis % x.ndim)
        return statistic(x, axis=others, keepdims=True)

    def _range(self, x: Array, batched: bool) -> tuple[Array, Array]:
        xp = array_module(x)
        return self._per_scale(xp.min, x, batched), self._per_scale(xp.max, x, batched)

    # Starting from data

    def fit(self, x: Array, batched: bool) -> None:
        if batched and self.signed and len(self._grid()) == 1 and x.min() >= 0 and x.any():
            warnings.warn(
                f"This signed {type(self).__name__} has no offset and its input is never negative, "
                "so half of its codes are wasted. After a ReLU, pass signed=False.",
                stacklevel=3,
            )
        self._start(self._grouped(x), batched)

    def _start(self, x: Array, batched: bool) -> None:
        self._cover_by("mse", x, batched)

    def _cover_by(self, method: str, x: Array, batched: bool) -> None:
        """Spread the grid over the range that one of RANGE_METHODS picks."""
        low, high = self._range(x, batched)
        if method == "percentile":
            low, high = (
                self._per_scale(partial(np.percentile, q=q), x, batched) for q in (0.1, 99.9)
            )
        elif method == "mse":
            anchor, shares, errors = np.clip(0, low, high), np.linspace(1, 0.1, 19), []
            for share in shares:
                self._cover(anchor + share * (low - anchor), anchor + share * (high - anchor))
                error = np.square(self._round_to_codes(x).dequantize() - x, dtype=np.float64)
                errors.append(self._per_scale(np.sum, error, batched))
            share = shares[np.argmin(errors, axis=0)]
            low, high = anchor + share * (low - anchor), anchor + share * (high - anchor)
        self._cover(low, high)

    def _cover(self, low: Array, high: Array) -> None:
        self.scale.assign(self._covering_scale(low, high), reshape=True)

    def _covering_scale(self, low: Array, high: Array) -> Array:
        above, below = high / self.qmax, low / self.qmin if self.signed else 0
        return usable_scale(array_module(high).maximum(above, below))

    # Encoding and loading

    def to_codes(self, x: Array) -> Encoded:
        encoded = self._round_to_codes(self._grouped(to_numpy(x)))
        if not self.group_size:
            return encoded
        grid = {
            name: np.broadcast_to(getattr(encoded, name), encoded.codes.shape).reshape(x.shape)
            for name in self._grid()
        }
        codes = encoded.codes.reshape(x.shape)
        return Encoded(codes, self.qmin, self.qmax, **grid, group_size=self.group_size)

    def _round_to_codes(self, x: Array) -> Encoded:
        grid = {name: to_numpy(part) for name, part in self._grid().items()}
        grid = {name: part.astype(np.result_type(x, part)) for name, part in grid.items()}
        codes = np.rint((x - grid.get("offset", 0)) / grid["scale"]) + grid.get("zero_point", 0)
        return Encoded(codes.clip(self.qmin, self.qmax), self.qmin, self.qmax, **grid)

    def _may_reshape(self, tensor: State, state: Mapping[str, Array], name: str) -> bool:
        is_per_tensor = self.axis is None and not self.group_size
        return not is_per_tensor and super()._may_reshape(tensor, state, name)


def usable_scale(scale: Array) -> Array:
    """Floor a scale. Data with no range gets a modest power of two, from which it can learn."""
    xp = array_module(scale)
    return xp.where(scale <= 0, 2.0**-7, xp.maximum(scale, SMALLEST_SCALE))
