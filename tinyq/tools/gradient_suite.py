"""A finite-difference case for every Function in the package. `tinyq gradcheck` runs them."""

from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tinyq.autodiff.differences import has_surrogate
from tinyq.autodiff.function import Function
from tinyq.autodiff.gradcheck import gradcheck
from tinyq.autodiff.ops import arithmetic, elementwise, reductions, shapes
from tinyq.backend import Array, Shape, get_backend, to_backend
from tinyq.errors import GradcheckError
from tinyq.nn.batch_norm import BatchNormFunction
from tinyq.nn.conv import Conv2dFunction
from tinyq.nn.linear import LinearFunction
from tinyq.nn.losses import CrossEntropyFunction, MSEFunction
from tinyq.nn.pool import MaxPool2dFunction
from tinyq.quantizers import binary, bitnet, dorefa, dsq, pact, soft, ste, stochastic, ternary
from tinyq.quantizers.lsq import LSQFunction
from tinyq.quantizers.lsq_plus import LSQPlusFunction
from tinyq.quantizers.zero_point import FakeQuantizeFunction

Case: TypeAlias = tuple[Any, ...]  # an op, then its inputs


class Draw:
    """Random shapes, broadcasts and values. One seed is one point at which to check every op."""

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.shape = self.sizes(self.between(1, 3))
        self.axis = self.between(-len(self.shape), len(self.shape) - 1)

    def between(self, low: int, high: int) -> int:
        return int(self.rng.integers(low, high + 1))

    def sizes(self, count: int, low: int = 1, high: int = 4) -> Any:
        return tuple(self.between(low, high) for _ in range(count))

    def x(self, shape: Shape | None = None) -> Array:
        return self.rng.normal(0, 1.5, self.shape if shape is None else shape)

    def positive(self, shape: Shape | None = None) -> Array:
        return self.rng.uniform(0.3, 1.2, self.shape if shape is None else shape)

    def broadcast(self) -> Shape:
        """A shape that stretches to `.shape`."""
        shape = tuple(size if self.between(0, 1) else 1 for size in self.shape)
        return shape[self.between(0, len(shape)) :]

    def pair(self) -> list[Array]:
        return [self.x(self.broadcast()), self.x(self.broadcast())]

    def reduction(self) -> tuple[Any, bool]:
        return (None, self.axis, (self.axis,))[self.between(0, 2)], bool(self.between(0, 1))

    def codes(self) -> tuple[int, int]:
        return ((-2, 1), (0, 3), (-1, 1), (-8, 7))[self.between(0, 3)]


def cases(seed: int) -> list[Case]:
    d = Draw(seed)
    rows, inner, columns = d.sizes(3)
    images, kernel, stride = (
        (*d.sizes(2, 1, 3), *d.sizes(2, 3, 6)),
        d.sizes(2, 1, 3),
        d.sizes(2, 1, 2),
    )
    upload = partial(to_backend, backend=get_backend())
    unary = [
        elementwise.Identity(), elementwise.Exp(), elementwise.Tanh(), elementwise.Sigmoid(),
        elementwise.Relu(), elementwise.Abs(), elementwise.Clip(-1, 0.5),
        reductions.Sum(*d.reduction()), reductions.Mean(*d.reduction()),
        reductions.Max(*d.reduction()), reductions.Softmax(d.axis),
        shapes.Reshape(d.shape[::-1]), shapes.Index(d.rng.integers(0, d.shape[0], 5)),
        shapes.Transpose(tuple(d.rng.permutation(len(d.shape)).tolist())),
        ste.RoundSTE(), ste.FloorSTE(), ste.ScaleGradient(0.3), binary.SignSTE(),
        ternary.TernaryFunction(), bitnet.BitNetFunction(), dorefa.DoReFaFunction(3),
        stochastic.StochasticRoundFunction(upload(d.rng.random(d.shape))),
    ]  # fmt: skip
    return [
        (arithmetic.Add(), *d.pair()),
        (arithmetic.Sub(), *d.pair()),
        (arithmetic.Mul(), *d.pair()),
        (arithmetic.Div(), d.x(d.broadcast()), d.positive(d.broadcast())),
        (arithmetic.Pow(), d.positive(d.broadcast()), d.x(d.broadcast())),
        (arithmetic.MatMul(), d.x((*d.shape[1:], inner)), d.x((inner, columns)[: d.between(1, 2)])),
        (elementwise.Log(), d.positive()),
        (elementwise.Sqrt(), d.positive()),
        (shapes.Where(d.x() > 0), *d.pair()),
        (shapes.Concatenate(d.axis), d.x(), d.x(), d.x()),
        *((op, d.x()) for op in unary),
        (ste.StraightThrough(), d.x(), d.x()),
        (LSQFunction(*d.codes()), d.x(), d.positive(d.broadcast())),
        (LSQPlusFunction(*d.codes()), d.x(), d.positive(d.broadcast()), d.x(d.broadcast())),
        (FakeQuantizeFunction(*d.codes()), d.x(), d.positive(d.broadcast()), d.x(d.broadcast())),
        (soft.SoftQuantizeFunction(bool(seed % 2)), d.x(), d.x((inner + 1,)), d.positive(())),
        (pact.PACTFunction(3), d.x(), d.positive(d.broadcast())),
        (dsq.DSQFunction(*d.codes(), alpha=0.2), d.x(), d.positive(d.broadcast())),
        (LinearFunction(), d.x((*d.shape[1:], inner)), d.x((columns, inner)), d.x((columns,))),
        (
            Conv2dFunction(stride, d.sizes(2, 0, 2)),
            d.x(images), d.x((columns, images[1], *kernel)), d.x((columns,)),
        ),
        (MaxPool2dFunction(kernel, stride), d.x(images)),
        (BatchNormFunction(1e-5, lambda *_: None), d.x(images), d.x(images[1:2]), d.x(images[1:2])),
        (CrossEntropyFunction(upload(d.rng.integers(0, 3, rows)), 0.1), d.x((rows, 3))),
        (MSEFunction(), d.x(), d.x()),
    ]  # fmt: skip


class Outcome(NamedTuple):
    name: str
    inputs: str
    differenced: str
    worst_error: float
    failure: str


def check_all(seeds: int = 5) -> list[Outcome]:
    """Check each Function at several random points."""
    outcomes = []
    for tries in zip(*map(cases, range(seeds)), strict=True):
        op: Function = tries[0][0]
        try:
            error, failure = max(gradcheck(*case).max_error for case in tries), ""
        except GradcheckError as mismatch:
            error, failure = float("nan"), str(mismatch)
        differenced = "surrogate" if has_surrogate(type(op)) else "forward"
        outcomes.append(
            Outcome(type(op).__name__, op._signature.listed(), differenced, error, failure)
        )
    return outcomes
