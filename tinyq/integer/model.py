"""IntegerModel: integer layers in a row, and the file that holds them."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tinyq.backend import Array, Shape, to_numpy
from tinyq.errors import BadTypeError, BadValueError, positive_number, whole_number
from tinyq.files import PathLike, read_archive, reading, require_format, write_archive
from tinyq.integer.c_writer import write_c
from tinyq.integer.grids import PIXELS, is_sign
from tinyq.integer.layer import PER_INPUT, PER_OUTPUT, Layer
from tinyq.integer.packing import pack, unpack
from tinyq.quantizers import Encoded
from tinyq.table import Table, Tabular

FORMAT, VERSION = "integer model", 1
BATCH = 128  # samples at a time, so that their patches stay in the cache
_GEOMETRY = (
    "input_shape",
    "input_range",
    "weight_range",
    "stride",
    "padding",
    "pool",
    "pool_stride",
)
_GRID = ("codes", "scale", "offset", "zero_point")


class IntegerModel(Tabular):
    """What `convert` and `load` return. `scores * output_scale` are the trained model's logits."""

    def __init__(
        self, layers: list[Layer], input_shape: Shape, input_grid: Encoded, output_scale: float
    ) -> None:
        self._layers, self._input_grid = layers, input_grid
        self.input_shape, self.output_scale = input_shape, output_scale

    def predict(self, integers: Array) -> Array:
        """Return each sample's label: the class with the highest score, the first on a tie."""
        return self.scores(integers).argmax(axis=1)

    def scores(self, integers: Array) -> Array:
        """Return (N, classes) int32 scores, for integers of shape (N, *input_shape)."""
        codes = self._checked(integers)
        scores = np.empty((len(codes), math.prod(self._layers[-1].output_shape)), dtype=np.int32)
        for start in range(0, len(codes), BATCH):
            *_, last = self._outputs(codes[start : start + BATCH])
            scores[start : start + BATCH] = last.reshape(len(last), -1)
        return scores

    def encode(self, inputs: Array) -> Array:
        """Turn the floats that the trained model takes into the integers that this one takes."""
        grid, x = self._input_grid, self._samples(to_numpy(inputs))
        if x.dtype.kind != "f" or np.isnan(x).any():
            raise BadValueError("encode takes the floats that the trained model takes, and no NaN.")
        # A leading quantizer clips, as it did in training. Without one, nothing did.
        if np.array_equal(grid.scale, PIXELS.scale) and ((x < 0) | (x > 1)).any():
            raise BadValueError(
                f"This model takes pixels from 0 to 1, not {x.min():g} to {x.max():g}. For other "
                "inputs, train it with a quantizer as its first layer."
            )
        if grid.scale.size > 1:
            x = x.reshape(len(x), *grid.scale.shape)
        steps = np.rint((x.astype(grid.scale.dtype) - grid.offset) / grid.scale)
        codes = x >= 0 if is_sign(grid) else (steps + grid.zero_point).clip(grid.qmin, grid.qmax)
        return codes.astype(np.int8 if grid.qmin < 0 else np.uint8).reshape(-1, *self.input_shape)

    @property
    def nbytes(self) -> int:
        """The size of the packed weights and the numbers that go with them."""
        return sum(a.nbytes for layer in self._layers for a in _stored(layer).values())

    def save(self, path: PathLike) -> None:
        """Write the model with its weights packed. If that fails, an older file stays whole."""
        grid = self._input_grid
        header: dict[str, Any] = {"format": FORMAT, "version": VERSION, "layers": []}
        header |= {"input_shape": self.input_shape, "output_scale": self.output_scale}
        arrays = {f"input.{name}": _collapsed(getattr(grid, name)) for name in _GRID}
        for index, layer in enumerate(self._layers):
            entry = {name: getattr(layer, name) for name in ("name", *_GEOMETRY)}
            entry["weight_shape"] = layer.weights.shape
            for name, array in _stored(layer).items():
                if array.ndim:
                    arrays[f"{index}.{name}"] = array
                else:  # an array of its own would take 250 bytes
                    entry[name] = array.item()
            header["layers"].append(entry)
        write_archive(path, header, arrays)

    def to_c(self, directory: PathLike, name: str = "tinyq") -> list[Path]:
        """Write name.c, name.h and an example main.c in C99, and return their paths."""
        return write_c(self._layers, self.output_scale, directory, name)

    def _outputs(self, codes: Array) -> Iterator[Array]:
        for layer in self._layers:
            codes = layer(codes)
            yield codes

    def _samples(self, values: Array) -> Array:
        size = math.prod(self.input_shape)
        if values.shape[1:] not in (self.input_shape, (size,), (1, *self.input_shape)):
            raise BadValueError(
                f"This model takes shape {('N', *self.input_shape)}, not {values.shape}. For one "
                "sample, write x[None]."
            )
        return values.reshape(len(values), size)

    def _checked(self, integers: Array) -> Array:
        codes, (low, high) = self._samples(to_numpy(integers)), self._layers[0].input_range
        if codes.dtype.kind not in "iu":
            raise BadTypeError(
                f"An integer model takes integers, not {codes.dtype}: raw pixels, or the codes "
                "that its .encode(inputs) gives."
            )
        if codes.size and not low <= codes.min() <= codes.max() <= high:
            raise BadValueError(
                f"This model takes integers from {low} to {high}, not {codes.min()} to "
                f"{codes.max()}. Its .encode(inputs) makes them from floats."
            )
        return codes.astype(np.int16)

    def _table(self) -> Table:
        rows = [
            (layer.name, layer.weights.size, layer.weight_bits, layer.accumulator_bits)
            for layer in self._layers
        ]
        header = ("layer", "weights", "bits", "accumulator bits")
        return Table(header, rows, f"{self.nbytes:,} B, in integers alone.")


def load(path: PathLike) -> IntegerModel:
    """Read what `IntegerModel.save` wrote."""
    with reading(path, "an integer model") as file:
        header, arrays = read_archive(file)
        require_format(header, FORMAT, VERSION)
        layers = [_layer(entry, f"{i}.", arrays) for i, entry in enumerate(header["layers"])]
        shape = tuple(whole_number("Each size", size) for size in header["input_shape"])
        size, (low, high) = math.prod(shape), layers[0].input_range
        grid = {name: arrays[f"input.{name}"] for name in _GRID}
        input_grid = Encoded(qmin=low, qmax=high, **grid)
        for layer in layers:
            least, most = layer.input_range
            if (
                size != math.prod(layer.input_shape)
                or not -128 <= least <= low <= high <= most < 256
            ):
                raise BadValueError(f"it is damaged: layer {layer.name} does not fit its input.")
            size, low, high = math.prod(layer.output_shape), layer.low.min(), layer.high.max()
        scale = positive_number("output_scale", header["output_scale"])
        return IntegerModel(layers, shape, input_grid, scale)


def _stored(layer: Layer) -> dict[str, Array]:
    """The layer's numbers, each array in the fewest bytes that hold it."""
    stored = {"weights": pack(layer.weights, layer.weight_range[0], layer.weight_bits)}
    for name, array in layer.arrays().items():
        stored[name] = _collapsed(array).astype(np.min_scalar_type(-int(abs(array).max()) - 1))
    return stored


def _collapsed(array: Array) -> Array:
    return np.array(array.flat[0]) if (array == array.flat[0]).all() else array


def _layer(entry: dict[str, Any], prefix: str, arrays: dict[str, Array]) -> Layer:
    fields: dict[str, Any] = {
        name: tuple(
            whole_number(name, n, -128 if "range" in name else name != "padding")
            for n in entry[name]
        )
        for name in _GEOMETRY
    }
    outputs, inputs, height, width = shape = entry["weight_shape"]
    low, high = fields["weight_range"]
    bits = whole_number("The weights' width", (high - low).bit_length(), 1, 8)
    weights = unpack(arrays[prefix + "weights"], low, bits, outputs * inputs * height * width)
    for name in PER_INPUT + PER_OUTPUT:
        values = np.asarray(entry[name] if name in entry else arrays[prefix + name])
        count = fields["input_shape"][0] if name in PER_INPUT else outputs
        fields[name] = np.broadcast_to(values.astype(np.int64, casting="safe"), (count,))
    return Layer(str(entry["name"]), weights=weights.reshape(shape), **fields)
