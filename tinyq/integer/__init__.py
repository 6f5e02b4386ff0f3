"""From fake quantization to real integers. Read layer.py first, then conversion.py."""

from tinyq.integer.agreement import compare
from tinyq.integer.conversion import convert
from tinyq.integer.model import IntegerModel, load
from tinyq.integer.onnx_writer import to_onnx

__all__ = ["IntegerModel", "compare", "convert", "load", "to_onnx"]
