"""convert: walk a trained model, and fold what lies between two grids into one integer layer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tinyq import nn
from tinyq.backend import Array, Shape
from tinyq.errors import BadValueError
from tinyq.integer import grids
from tinyq.integer.fixed_point import Mapping, Products, signs
from tinyq.integer.grids import PIXELS
from tinyq.integer.layer import Layer
from tinyq.integer.model import IntegerModel
from tinyq.module import Module, evaluating
from tinyq.quantizers import Encoded, Quantizer


def convert(model: Module, input_shape: Sequence[int] = (28, 28)) -> IntegerModel:
    """Return a model that goes from integers to a label with integer arithmetic alone.

    A leading quantizer's codes are its input. With none, it takes uint8 pixels, which the trained
    model saw divided by 255.

    >>> layer = tq.nn.QuantLinear(2, 1, bias=False, bits=8)
    >>> layer.weight.assign([[127.0, 127.0]])
    >>> layer.weight_quantizer.scale.assign([[1.0]])
    >>> integer = tq.integer.convert(layer, input_shape=(2,))
    >>> (integer.scores([[255, 255]]) * integer.output_scale * 255).round()
    array([[64770.]])
    """
    return Conversion(model, input_shape).result


class Stop(NamedTuple):
    """A place where the two models can be compared: before these layers of each."""

    float_layer: int
    integer_layer: int
    mapping: Mapping


class Conversion:
    """`mapping` gives the trained model's values at the point reached.

    Its source is the output of `products` while a layer waits for its grid, and else the codes.
    """

    def __init__(self, model: Module, input_shape: Sequence[int]) -> None:
        shape = input_shape = grids.sample_shape(input_shape)
        self.layers: list[Layer] = []
        self.stops: list[Stop] = []
        self.products: Products | None = None
        self.input_grid: Encoded | None = None
        self.grid, self.mapping = PIXELS, Mapping.of_grid(PIXELS, shape)
        if not (named := grids.layers_of(model)):
            raise BadValueError("Cannot convert the model: it has no layers.")
        for self.position, (self.name, layer) in enumerate(named):
            with grids.naming(self.name, layer):
                shape = output_shape(layer, shape)
                self._take(layer, shape)
        with grids.naming(self.name, layer):
            if len(shape) != 1:
                raise BadValueError(f"the model must end in one score for each class, not {shape}.")
            products = self.products or self._copy()
            self._finish(products.score_grid(self.mapping))
        self.result = IntegerModel(
            self.layers, input_shape, self.input_grid or PIXELS, float(self.grid.scale)
        )

    def _take(self, layer: Any, shape: Shape) -> None:
        if isinstance(layer, grids.RESHAPES):
            self.mapping = self.mapping.reshaped(shape)
            return
        if isinstance(layer, Quantizer):
            self._quantize(grids.activation_grid(layer, shape))
        elif isinstance(layer, grids.WEIGHTED):
            self._multiply(layer, shape)
        elif isinstance(layer, grids.NORMS):
            self._normalize(layer)
        elif isinstance(layer, nn.MaxPool2d):
            self._pool(layer, shape)
        else:
            self._rectify()
        self.input_grid = self.input_grid or PIXELS

    def _quantize(self, grid: Encoded) -> None:
        if self.input_grid is None:
            self.input_grid = self.grid = grid
            self.mapping = Mapping.of_grid(grid, self.mapping.gain.shape)
        else:
            self._finish(grid)

    def _multiply(self, layer: nn.QuantLinear | nn.QuantConv2d, shape: Shape) -> None:
        if self.products:
            raise BadValueError(
                f"its input is a float activation. Put a quantizer after layer "
                f"{self.products.layer.name}, such as tq.quantizers.LSQPlus(8, signed=False)."
            )
        self.stops.append(Stop(self.position, len(self.layers), self.mapping))
        weights, geometry = grids.weight_grid(layer), {}
        if isinstance(layer, nn.QuantConv2d):
            geometry = {"stride": layer.stride, "padding": layer.padding}
        else:
            grids.require_flat(shape)
            weights = replace(weights, codes=weights.codes[:, :, None, None])
        self._start(weights, self.mapping, **geometry)
        bias = np.zeros(shape[0]) if layer.bias is None else layer.bias.numpy()
        self.mapping = Mapping.affine(1, bias, shape[:1]).spread(shape)

    def _normalize(self, layer: nn.BatchNorm1d | nn.BatchNorm2d) -> None:
        shape = (-1, *[1] * (self.mapping.gain.ndim - 1))
        state = {k: v.astype(np.float64).reshape(shape) for k, v in layer.state_dict().items()}
        gain = state["weight"] / np.sqrt(state["running_var"] + layer.eps)
        self.mapping = self.mapping.scaled(gain, state["bias"] - gain * state["running_mean"])

    def _rectify(self) -> None:
        if self.products:
            self.mapping = self.mapping.rectified()
            return
        # After a quantizer, a ReLU is a clip of the codes, provided that 0 is one of the levels.
        gain, bias, codes = self.mapping.gain, self.mapping.bias, (self.grid.qmin, self.grid.qmax)
        if all((gain * code + bias >= 0).all() for code in codes):
            return
        zero = -bias / np.where(gain > 0, gain, np.nan)
        if not (abs(zero - np.rint(zero)) < 1e-6).all():
            raise BadValueError("it leaves its input's grid uneven. Put it before the quantizer.")
        last = self._last_layer(can_pool=False)
        low = grids.per_channel(np.rint(zero).astype(np.int64), len(last.low), "zero")
        self.layers[-1] = replace(
            last, low=np.maximum(last.low, low), high=np.maximum(last.high, low)
        )

    def _pool(self, layer: nn.MaxPool2d, shape: Shape) -> None:
        """Rounding keeps the order of values, so codes can be pooled in their place."""
        target = self.products.layer if self.products else self._last_layer(can_pool=True)
        if not self._can_pool(target):
            raise BadValueError("its input is a float activation. Put a quantizer before it.")
        mapping = self.mapping.by_channel(shape[0])
        pooled = replace(
            target, pool=layer.kernel_size, pool_stride=layer.stride, pool_sign=signs(mapping.gain)
        )
        if self.products:
            self.products.layer = pooled
        else:
            self.layers[-1] = pooled
        self.mapping = mapping.spread(shape)

    def _can_pool(self, layer: Layer) -> bool:
        has_none = layer.pool == layer.pool_stride == (1, 1)
        return has_none and layer.output_shape == self.mapping.gain.shape

    def _last_layer(self, can_pool: bool) -> Layer:
        """The layer that made the codes. If none can serve, one that only copies them is added."""
        if not self.layers or (can_pool and not self._can_pool(self.layers[-1])):
            mapping, self.mapping = self.mapping, Mapping.affine(1, 0, self.mapping.gain.shape)
            self._finish(Encoded(np.zeros(1), self.grid.qmin, self.grid.qmax))
            self.mapping = mapping
        return self.layers[-1]

    def _copy(self) -> Products:
        """Start a layer that passes each code on, for a rescale with no weights before it."""
        shape = self.mapping.gain.shape
        channels = _as_image(shape)[0]
        identity = Encoded(np.eye(channels)[:, :, None, None], 0, 1)
        return self._start(identity, Mapping.affine(1, 0, shape))

    def _start(self, weights: Encoded, inputs: Mapping, **geometry: Any) -> Products:
        shape, codes = _as_image(inputs.gain.shape), (self.grid.qmin, self.grid.qmax)
        self.products = Products(self.name, weights, inputs, shape, codes, **geometry)
        return self.products

    def _finish(self, grid: Encoded) -> None:
        self.layers.append((self.products or self._copy()).finished(self.mapping, grid))
        self.products, self.grid = None, grid
        self.mapping = Mapping.of_grid(grid, self.mapping.gain.shape)


def output_shape(layer: Module, shape: Shape) -> Shape:
    with evaluating(layer):
        zeros: Array = np.zeros((1, *shape), dtype=np.float32)
        try:
            return layer(zeros).shape[1:]
        except BadValueError as error:
            raise BadValueError(f"{error} Is input_shape right?") from None


def _as_image(shape: Shape) -> Shape:
    return shape if len(shape) == 3 else (shape[0], int(np.prod(shape[1:])), 1)
