"""From a layer's real numbers to the integers that stand for them. layer.py has the formula."""

from dataclasses import dataclass, replace

import numpy as np

from tinyq.backend import Array, Shape
from tinyq.integer.grids import is_sign, per_channel
from tinyq.integer.layer import TIES_UP, Layer
from tinyq.nn.windows import Pair
from tinyq.quantizers import Encoded

INPUT_FRACTION_BITS = 16  # at most, where inputs must be brought to one scale
LARGEST_SCORE = 2**30


@dataclass(frozen=True)
class Mapping:
    """real = clip(gain * source + bias, low, high), for each element of a sample.

    BatchNorm and ReLU compute nothing in the integer model. They only change this.
    """

    gain: Array
    bias: Array
    low: Array
    high: Array

    @classmethod
    def affine(cls, gain: Array, bias: Array, shape: Shape) -> "Mapping":
        parts = (gain, bias, -np.inf, np.inf)
        return cls(*(np.broadcast_to(np.asarray(part, np.float64), shape) for part in parts))

    @classmethod
    def of_grid(cls, grid: Encoded, shape: Shape) -> "Mapping":
        scale = grid.scale.astype(np.float64)
        return cls.affine(scale, grid.offset - grid.zero_point * scale, shape)

    def scaled(self, gain: Array, bias: Array) -> "Mapping":
        with np.errstate(invalid="ignore"):  # a gain of 0 meets an open end
            ends = [np.where(gain == 0, 0, end * gain) + bias for end in (self.low, self.high)]
        return Mapping(
            self.gain * gain, self.bias * gain + bias, np.minimum(*ends), np.maximum(*ends)
        )

    def rectified(self) -> "Mapping":
        return replace(self, low=np.maximum(self.low, 0), high=np.maximum(self.high, 0))

    def reshaped(self, shape: Shape) -> "Mapping":
        return Mapping(*(part.reshape(shape) for part in vars(self).values()))

    def by_channel(self, channels: int) -> "Mapping":
        return Mapping(*(per_channel(p, channels, "scale or gain") for p in vars(self).values()))

    def spread(self, shape: Shape) -> "Mapping":
        """The reverse of `by_channel`."""
        parts = (part.reshape(-1, *[1] * (len(shape) - 1)) for part in vars(self).values())
        return Mapping(*(np.broadcast_to(part, shape) for part in parts))


class Products:
    """A layer whose sums of products are known, and whose output grid is still to come.

    Its real output is unit * (sum(weight * x) + weight_offset * sum(x) + folded).
    """

    def __init__(
        self,
        name: str,
        weights: Encoded,
        inputs: Mapping,
        input_shape: Shape,
        input_range: Pair,
        stride: Pair = (1, 1),
        padding: Pair = (0, 0),
    ) -> None:
        inputs, codes = inputs.by_channel(input_shape[0]), weights.codes.astype(np.int64)
        # An input's offset folds into the bias, except at a padded border, where it is absent.
        input_unit, gain, offset = _common_unit(inputs.gain, inputs.bias * any(padding))
        grid = Mapping.of_grid(weights, (len(codes),))
        self.unit, self.weight_offset = grid.gain * input_unit, grid.bias / grid.gain
        real_codes = codes + self.weight_offset[:, None, None, None]
        self.folded = real_codes.sum(axis=(2, 3)) @ (inputs.bias / input_unit - offset)
        zeros = np.zeros(len(codes), dtype=np.int64)
        self.layer = Layer(
            name, input_shape, input_range, codes, (weights.qmin, weights.qmax), stride, padding,
            pool=(1, 1), pool_stride=(1, 1), input_gain=gain, input_offset=offset,
            multiplier=zeros, sum_multiplier=zeros, bias=zeros, shift=zeros, tie_parity=zeros,
            low=zeros, high=zeros, pool_sign=zeros + 1,
        )  # fmt: skip
        products, sums = self.layer.largest_sums
        self.reach = products.astype(float) + abs(self.weight_offset) * sums + abs(self.folded)

    def score_grid(self, output: Mapping) -> Encoded:
        """One scale for every class, so that their scores compare, as fine as int32 allows."""
        output = output.by_channel(len(self.unit))
        largest = (abs(output.gain * self.unit) * self.reach + abs(output.bias)).max()
        scale = 2.0 ** np.ceil(np.log2(max(largest, 1e-30) / LARGEST_SCORE))
        return Encoded(np.zeros(1), -LARGEST_SCORE, LARGEST_SCORE, np.float64(scale))

    def finished(self, output: Mapping, grid: Encoded) -> Layer:
        """Return the layer that puts `output` onto `grid`."""
        shape, channels = output.gain.shape, len(self.unit)
        target = Mapping.of_grid(grid, shape)
        in_codes = output.scaled(1 / target.gain, -target.bias / target.gain).by_channel(channels)
        zero_point = per_channel(np.broadcast_to(grid.zero_point, shape), channels, "zero point")

        # The largest shift that keeps both multipliers in 32 bits and the total in 62.
        factor = in_codes.gain * self.unit
        largest_factor = np.maximum(abs(factor) * np.maximum(abs(self.weight_offset), 1), 1e-30)
        largest_total = abs(factor) * self.reach + abs(in_codes.bias) + 1
        room = np.minimum(30 - np.log2(largest_factor), 60 - np.log2(largest_total))
        shift = np.floor(room).clip(-1, None)  # Layer refuses a negative one

        # The other two follow the rounded multiplier, a multiple of 4, so that a sum of +1s and
        # -1s that is exactly 0 stays so.
        multiplier = 4 * np.rint(factor * 2**shift / 4)
        bias = _integers(multiplier * self.folded) + _integers((in_codes.bias + 0.5) * 2**shift)

        def code_of(end: Array) -> Array:
            rounded = (
                np.floor(end + 0.5) if is_sign(grid) else np.rint(end - zero_point) + zero_point
            )
            return _integers(rounded.clip(grid.qmin, grid.qmax))

        return replace(
            self.layer,
            multiplier=_integers(multiplier),
            sum_multiplier=_integers(multiplier * self.weight_offset),
            bias=bias,
            shift=_integers(shift),
            tie_parity=_integers(np.where(is_sign(grid), TIES_UP, (zero_point + 1) % 2)),
            low=code_of(in_codes.low),  # after a ReLU this is the code of 0, which may not be qmin
            high=code_of(in_codes.high),
            pool_sign=self.layer.pool_sign * signs(in_codes.gain),
        )


def signs(values: Array) -> Array:
    return np.where(values < 0, -1, 1)


def _common_unit(gain: Array, offset: Array) -> tuple[float, Array, Array]:
    """The coarsest unit of which every gain and offset is a whole multiple, or a very fine one."""
    for bits in range(INPUT_FRACTION_BITS + 1):
        unit = float(abs(gain).max() or 1) / 2**bits
        multiples = np.stack([gain, offset]) / unit
        if abs(multiples - np.rint(multiples)).max() < 1e-9:
            break
    return unit, _integers(multiples[0]), _integers(multiples[1])


def _integers(values: Array) -> Array:
    return np.rint(values).clip(-(2**62), 2**62).astype(np.int64)  # Layer refuses what is clipped
