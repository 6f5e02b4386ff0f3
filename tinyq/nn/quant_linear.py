"""QuantLinear: a linear layer that computes with quantized weights and learns float ones.

    latent weight --+
                    +--> quantizer --> quantized weight --+
    scale ----------+                                     +--> linear --> y
                                       x -----------------+

Backward runs from right to left. With LSQ, where v = weight / scale:

    1. linear gives       dquantized = grad^T @ x
    2. the quantizer      dweight    = dquantized where v was inside the grid, else 0
       splits that into   dscale     = sum(dquantized * (round(v) - v)) over the inside,
                                       plus sum(dquantized * code) over the clipped

The optimizer moves the latent weight by far less than one step of the grid. Such moves add up
until the code changes. The quantized weight is never stored: it is a result on the tape, made
anew by every call, and that is how the gradient finds its way to both.
"""

from typing import Any

from tinyq.autodiff.parameter import Parameter
from tinyq.autodiff.tensor import Tensor
from tinyq.backend import Array
from tinyq.errors import BadTypeError, BadValueError
from tinyq.module import Module
from tinyq.nn.linear import Linear, linear
from tinyq.quantizers import LSQ, Quantizer


class QuantizedWeights(Module):
    """What every layer with a weight quantizer shares."""

    weight: Parameter  # latent: the floats that the optimizer moves
    weight_quantizer: Quantizer

    def quantized_weight(self) -> Tensor:
        """Return the weights that the layer computes with, on the tape."""
        return self.weight_quantizer(self.weight)

    def weight_codes(self) -> Array:
        """Return the integers that those weights stand for, as a NumPy array."""
        return self.weight_quantizer.encode(self.weight).codes

    def _attach(self, bits: int | None, quantizer: Quantizer | None) -> None:
        if quantizer is None:
            quantizer = LSQ(4 if bits is None else bits, axis=0)
        elif bits is not None:
            raise BadValueError("Give bits or weight_quantizer, not both: a quantizer has its own.")
        self.weight_quantizer = quantizer

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight_quantizer":  # from the constructor, or swapped in later
            if not isinstance(value, Quantizer):
                raise BadTypeError(f"{name} must be a Quantizer, as LSQ(4) is, not {value}.")
            value.calibrate(self.weight, batched=False)
            value.calibrated.assign(True)
            self.weight.bounds = value.latent_bounds
        super().__setattr__(name, value)


class QuantLinear(QuantizedWeights, Linear):
    """`bits=b` means `weight_quantizer=LSQ(b, axis=0)`. With neither, it is 4 bits.

    >>> layer = tq.nn.QuantLinear(2, 1, bits=4)
    >>> layer.weight.assign([[0.26, -0.74]])
    >>> layer.weight_quantizer.scale.assign([[0.25]])
    >>> layer.weight_codes()
    array([[ 1, -3]], dtype=int32)
    >>> layer(np.array([[1.0, 1.0]]))
    Tensor([[-0.5]], requires_grad=True)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        bits: int | None = None,
        weight_quantizer: Quantizer | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias)
        self._attach(bits, weight_quantizer)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.quantized_weight(), self.bias)
