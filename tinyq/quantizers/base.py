"""Quantizer: the base class of every method, built in or your own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np

from tinyq.autodiff.parameter import HostBuffer, State
from tinyq.autodiff.tensor import Tensor, TensorLike
from tinyq.backend import Array, to_numpy
from tinyq.errors import BadValueError, StateError
from tinyq.module import Module, evaluating
from tinyq.quantizers.encoded import Encoded

SMALLEST_SCALE = 1e-8  # data can be constant or all zero, so every divisor has a floor


class Quantizer(Module):
    """Serves as an activation layer, or as a layer's weight quantizer.

    A subclass writes `forward`. If it has state to start from data, it also writes `fit`. If its
    grid is evenly spaced, writing `to_codes` lets summary and export see that grid.

    >>> class Eighths(tq.quantizers.Quantizer):
    ...     def forward(self, x):
    ...         return tq.quantizers.round_ste(x * 8) / 8
    >>> Eighths().encode(np.array([0.1, 0.3, 0.15])).codes
    array([0, 1, 0], dtype=int32)
    """

    calibrated: HostBuffer
    batched: HostBuffer  # whether axis 0 counts samples, as it does for activations
    latent_bounds: tuple[float, float] | None = None  # a layer keeps its weights within these
    learns_from_clipping: ClassVar[tuple[str, ...]] = ()  # no gradient while nothing clips

    def __new__(cls, *settings: Any, **named_settings: Any) -> Self:
        self = super().__new__(cls)  # here, so that a subclass need not call __init__
        self.calibrated = HostBuffer(cls._is_stateless())
        self.batched = HostBuffer(True)
        return self

    def __call__(self, *inputs: Any, **options: Any) -> Tensor:
        if not self.calibrated:
            if self.training and inputs:
                self.calibrate(inputs[0])
                self.calibrated.assign(True)
            self._require_calibrated()
        return super().__call__(*inputs, **options)

    def calibrate(self, x: TensorLike, batched: bool = True) -> None:
        """Start the state from data: a batch of activations, or weights with `batched=False`."""
        if not self._is_stateless():
            values = self._as_input(x).numpy()
            if values.size == 0 or not np.isfinite(values).all():
                problem = "is empty" if values.size == 0 else "holds a NaN or an infinity"
                raise BadValueError(f"{type(self).__name__} cannot calibrate: the data {problem}.")
            self.fit(values, batched)
        self.batched.assign(batched)
        self.calibrated.assign(True)

    def fit(self, x: Array, batched: bool) -> None:
        """Fill the state from a NumPy array, with `parameter.assign(values, reshape=True)`."""

    def encode(self, x: TensorLike) -> Encoded:
        """Return codes and a grid whose `.dequantize()` is the evaluation-mode output."""
        self._require_calibrated()
        values = self._as_input(x)._data
        if np.isnan(to_numpy(values)).any():
            raise BadValueError("No code stands for NaN. tq.diagnose finds the op that made it.")
        return self.to_codes(values)

    def to_codes(self, x: Array) -> Encoded:
        """Encode a plain array. By default, the outputs that occur make up a codebook."""
        with evaluating(self):
            centers, codes = np.unique(self(Tensor._wrap(x)).numpy(), return_inverse=True)
        return Encoded(codes.reshape(x.shape), 0, len(centers) - 1, centers=centers)

    @classmethod
    def _is_stateless(cls) -> bool:
        return cls.fit is Quantizer.fit and cls.calibrate is Quantizer.calibrate

    def _require_calibrated(self) -> None:
        if not self.calibrated:
            raise StateError(
                f"This {type(self).__name__} has not seen data yet, so it has no grid. Run one "
                "batch in training mode, model.train()(inputs), or call quantizer.calibrate(x)."
            )

    def _may_reshape(self, tensor: State, state: Mapping[str, Array], name: str) -> bool:
        """State is 0-d until calibration, so loading may cross that line in either direction."""
        if not self.calibrated:
            return tensor.ndim == 0 and tensor is not self.calibrated and tensor is not self.batched
        was_calibrated = state[name[: name.rfind(".") + 1] + "calibrated"]
        return np.ndim(state[name]) == 0 and not np.any(was_calibrated)
