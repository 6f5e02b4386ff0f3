"""A trained model as an ONNX graph of QuantizeLinear and DequantizeLinear nodes.

onnxruntime fuses such nodes into integer kernels, and some of those change results. So all codes
are stored unsigned (int8 products saturate on AVX2), and a bias is an Add of its own (inside a
Gemm or a Conv, it would be rounded to the accumulator's unit).
"""

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinyq import nn
from tinyq.backend import Array, Shape
from tinyq.errors import BadValueError, MissingPackageError
from tinyq.files import PathLike, writing
from tinyq.integer import grids
from tinyq.integer.conversion import output_shape
from tinyq.integer.packing import pack
from tinyq.module import Module
from tinyq.quantizers import Encoded, Quantizer

OPSET, IR_VERSION = 21, 10  # the first with 4-bit integers


def to_onnx(model: Module, path: PathLike, input_shape: Sequence[int] = (28, 28)) -> None:
    """Write a graph from "input", the floats that the model takes, to "logits"."""
    try:
        onnx = importlib.import_module("onnx")
    except ImportError:
        raise MissingPackageError(
            'This needs the onnx package. In your clone of tinyq, run pip install -e ".[onnx]"'
        ) from None
    graph, x = _Graph(onnx), "input"
    shape = input_shape = grids.sample_shape(input_shape)
    for graph.layer, layer in grids.layers_of(model):
        with grids.naming(graph.layer, layer):
            shape = output_shape(layer, shape)
            x = graph.add_layer(layer, x, shape)
    make = onnx.helper
    graph.nodes.append(make.make_node("Identity", [x], ["logits"]))
    ends = [
        [make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["N", *sizes])]
        for name, sizes in (("input", input_shape), ("logits", shape))
    ]
    proto = make.make_model(
        make.make_graph(graph.nodes, "tinyq", *ends, graph.constants),
        opset_imports=[make.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="tinyq",
    )
    with writing(path) as file:
        file.write(proto.SerializeToString())


class _Graph:
    def __init__(self, onnx: Any) -> None:
        self.onnx, self.layer = onnx, ""
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def add_layer(self, layer: Any, x: str, shape: Shape) -> str:
        if isinstance(layer, grids.RESHAPES):
            return self.node("Reshape", x, np.array([0, *shape]))  # 0 keeps the batch size
        if isinstance(layer, Quantizer):
            return self.quantize(x, grids.activation_grid(layer, shape))
        if isinstance(layer, grids.WEIGHTED):
            return self.multiply(layer, x, shape)
        if isinstance(layer, grids.NORMS):
            state = (layer.weight, layer.bias, layer.running_mean, layer.running_var)
            return self.node(
                "BatchNormalization", x, *(t.numpy() for t in state), epsilon=layer.eps
            )
        if isinstance(layer, nn.MaxPool2d):
            return self.node("MaxPool", x, kernel_shape=layer.kernel_size, strides=layer.stride)
        return self.node("Relu", x)

    def multiply(self, layer: nn.QuantLinear | nn.QuantConv2d, x: str, shape: Shape) -> str:
        grid = grids.weight_grid(layer)
        bits = 4 if grid.bits <= 4 else 8
        codes = self.packed(grid.codes, grid.qmin, bits)
        zero_point = self.packed(grid.zero_point.astype(int), grid.qmin, bits)
        weight = self.node("DequantizeLinear", codes, grid.scale, zero_point, axis=0)
        weight = self.add(weight, grid.offset.reshape(-1, *[1] * (grid.codes.ndim - 1)))
        if isinstance(layer, nn.QuantConv2d):
            y = self.node("Conv", x, weight, strides=layer.stride, pads=layer.padding * 2)
        else:
            grids.require_flat(shape)
            y = self.node("Gemm", x, weight, transB=1)
        if layer.bias is None:
            return y
        return self.add(y, layer.bias.numpy().reshape(-1, *[1] * (len(shape) - 1)))

    def quantize(self, x: str, grid: Encoded) -> str:
        if grids.is_sign(grid):  # Sign would map 0 to 0, and QuantizeLinear would round it down
            high, low = (grid.dequantize(code).flat[0] for code in (grid.qmax, grid.qmin))
            return self.node("Where", self.node("GreaterOrEqual", x, np.float32(0)), high, low)
        parts = [grid.scale, (grid.zero_point - grid.qmin).astype(np.uint8), grid.offset]
        varying = [
            axis
            for axis in range(grid.scale.ndim)
            if any(np.diff(part, axis=axis).any() for part in parts)
        ]
        if len(varying) > 1:
            raise BadValueError("its scale varies along several axes, and ONNX takes one.")
        line = tuple(slice(None if axis in varying else 1) for axis in range(grid.scale.ndim))
        scale, zero_point, offset = (part[line] for part in parts)
        scale, zero_point, axis = scale.squeeze(), zero_point.squeeze(), 1 + sum(varying)
        # A float offset is no zero point: it is taken off before, and put back after.
        codes = self.node("QuantizeLinear", self.add(x, -offset), scale, zero_point, axis=axis)
        if grid.qmax - grid.qmin < 255:
            codes = self.node("Clip", codes, np.uint8(0), np.uint8(grid.qmax - grid.qmin))
        return self.add(self.node("DequantizeLinear", codes, scale, zero_point, axis=axis), offset)

    def add(self, x: str, values: Array) -> str:
        return self.node("Add", x, values) if values.any() else x

    def node(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node, and return its output's name. An input that is no name is a constant."""
        names = [given if isinstance(given, str) else self.constant(given) for given in inputs]
        output = f"{self.layer}/{op}_{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(op, names, [output], output, **attributes))
        return output

    def constant(self, values: Array) -> str:
        values = np.array(values, dtype=np.float32 if values.dtype.kind == "f" else None)
        return self.keep(self.onnx.numpy_helper.from_array(values))

    def packed(self, codes: Array, qmin: int, bits: int) -> str:
        kind = getattr(self.onnx.TensorProto, f"UINT{bits}")
        raw = pack(codes, qmin, bits).tobytes()
        return self.keep(self.onnx.TensorProto(data_type=kind, dims=codes.shape, raw_data=raw))

    def keep(self, tensor: Any) -> str:
        tensor.name = f"{self.layer}/constant_{len(self.constants)}"
        self.constants.append(tensor)
        return str(tensor.name)
