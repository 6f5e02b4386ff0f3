"""gradcheck: compare backward with central differences, for one op or for a whole model.

Rounding has a true derivative of zero, so an estimator is compared with its `surrogate`.
"""

from collections.abc import Callable
from functools import partial
from inspect import isfunction
from typing import Any, NamedTuple

import numpy as np

from tinyq.autodiff.context import context
from tinyq.autodiff.differences import Differences, has_surrogate, repeatably
from tinyq.autodiff.function import Function
from tinyq.autodiff.tensor import Tensor
from tinyq.autodiff.trace import Call
from tinyq.backend import Array, backend_of, to_backend, to_numpy
from tinyq.errors import (
    BadTypeError,
    BadValueError,
    GradcheckError,
    StateError,
    positive_number,
    whole_number,
)
from tinyq.table import Table, Tabular

_NEEDS_SURROGATE = (
    " Forward is flat here and backward is not, as in a straight-through estimator. If that is "
    "intended, give the Function a surrogate(self, ...) method: the smooth function whose true "
    "derivative backward is. For plain STE it is `return x`."
)


class _Mismatch(GradcheckError):
    """The numbers disagree, and the op at fault is yet to be found."""


class InputCheck(NamedTuple):
    name: str
    checked: int
    skipped: int  # points on a kink
    max_error: float


class GradcheckReport(Tabular):
    """What was checked. `.max_error` is relative to each input's largest gradient."""

    def __init__(self, inputs: list[InputCheck]) -> None:
        self._inputs = inputs
        self.max_error = max(check.max_error for check in inputs)
        self.checked = sum(check.checked for check in inputs)
        self.skipped = sum(check.skipped for check in inputs)

    def _table(self) -> Table:
        rows = [(*check[:3], f"{check.max_error:.1e}") for check in self._inputs]
        return Table(("input", "checked", "on a kink", "worst error"), rows, "gradcheck passed")


def gradcheck(
    fn: Callable[..., Tensor], *inputs: Any, tolerance: float = 1e-6, samples: int = 32
) -> GradcheckReport:
    """Check the gradient of `fn(*inputs)` for each input that requires one, in float64.

    A plain float array counts as such an input. Up to `samples` elements of each are tried.
    No state changes. For a model, write `gradcheck(lambda *_: loss_fn(), *model.parameters())`.

    >>> tq.gradcheck(lambda x: x.tanh(), np.array([0.5, -1.0])).max_error < 1e-6
    True
    """
    positive_number("tolerance", tolerance)
    whole_number("samples", samples)
    if not context.recording:
        raise StateError("gradcheck needs the tape: call it outside tq.no_grad().")
    arguments = [_as_leaf(value) for value in inputs]
    names = _input_names(fn, arguments)
    leaves = {x: names[i] for i, x in enumerate(arguments) if getattr(x, "requires_grad", False)}
    if not leaves:
        raise BadValueError(
            "gradcheck needs an input that is a float array or requires a gradient."
        )
    with repeatably():
        # This first call also lets a fresh model calibrate, for the length of the check.
        if not isinstance(output := fn(*arguments), Tensor):
            raise BadTypeError(f"fn must return a Tensor, not {type(output).__name__}.")
        for leaf in leaves:
            leaf._swap(leaf._data.astype(np.float64))
        differences = Differences(lambda: fn(*arguments), tolerance)
        try:
            return GradcheckReport(_check(differences, leaves, samples))
        except _Mismatch as error:
            raise _blame(error, differences.calls, tolerance) from None


def _check(differences: Differences, leaves: dict[Tensor, str], samples: int) -> list[InputCheck]:
    output = differences.output
    gradients = output.tape()._gradients(to_backend(differences.upstream, backend_of(output._data)))
    for leaf, name in leaves.items():
        if leaf not in gradients:
            raise GradcheckError(
                f"Input {name!r} has no path to the output: fn does not use it, or uses only "
                "its .data, .numpy() or .detach()."
            )
    return [
        _check_input(differences, leaf, name, to_numpy(gradients[leaf]), samples)
        for leaf, name in leaves.items()
    ]


def _check_input(
    differences: Differences, leaf: Tensor, name: str, analytic: Array, samples: int
) -> InputCheck:
    chosen = np.random.default_rng(0).permutation(analytic.size)[:samples]
    if analytic.size > samples:  # a sparse gradient's few entries, or a NaN, must not be missed
        chosen = np.union1d(chosen[1:], np.abs(analytic).argmax())
    indices = [tuple(map(int, np.unravel_index(flat, analytic.shape))) for flat in chosen]
    slopes = {index: differences.slope(leaf, index) for index in indices}
    smooth = {index: slope for index, slope in slopes.items() if not slope.on_kink}
    if not smooth:
        raise GradcheckError(
            f"Input {name!r} has nothing left to check: all {len(slopes)} points sit on a kink. "
            "Check at other values, or give the op a surrogate that keeps forward's branch."
        )
    size = max(max(abs(slope.value), abs(analytic[index])) for index, slope in smooth.items())
    with np.errstate(invalid="ignore"):
        errors = {
            index: abs(analytic[index] - slope.value)
            / max(size, slope.noise / differences.tolerance, 1e-300)
            for index, slope in smooth.items()
        }
    worst = max(errors, key=lambda index: np.nan_to_num(errors[index], nan=np.inf))
    if not errors[worst] <= differences.tolerance:
        is_flat = all(slope.value == 0 for slope in smooth.values())
        is_declared = all(has_surrogate(type(call.op)) for call in differences.calls)
        raise _Mismatch(
            f"the gradient of {name!r} is wrong at element {list(worst)}: backward gives "
            f"{analytic[worst]:.6g}, finite differences give {smooth[worst].value:.6g}."
            + (_NEEDS_SURROGATE if is_flat and not is_declared else "")
        )
    return InputCheck(name, len(smooth), len(slopes) - len(smooth), float(errors[worst]))


def _blame(error: GradcheckError, calls: list[Call], tolerance: float) -> GradcheckError:
    """Check each op call alone, on the values that it was given, to name the faulty one."""
    for call in calls:
        tensors = {name: Tensor._wrap(array) for name, array in call.named_inputs().items()}
        leaves = {tensors[name]: name for name in call.op._input_shapes}
        for leaf in leaves:
            leaf.requires_grad = True
        try:
            _check(Differences(partial(call.op, *tensors.values()), tolerance), leaves, samples=32)
        except _Mismatch as own:
            return GradcheckError(f"In {call.name}, {own}")
        except GradcheckError:
            continue  # all on kinks: no evidence against this op
    return GradcheckError(
        f"In fn, {error} Each op passes alone, so look for values that go around the tape through "
        ".data or .numpy(); pass statistics through .detach()."
    )


def _as_leaf(value: Any) -> Any:
    if isinstance(value, Tensor):
        return Tensor(value._data, requires_grad=True) if value._record else value
    is_float_array = (
        hasattr(value, "__len__") and getattr(value, "dtype", np.dtype(int)).kind == "f"
    )
    return Tensor(value, requires_grad=True) if is_float_array else value


def _input_names(fn: Callable[..., Tensor], arguments: list[Any]) -> list[str]:
    declared = fn._signature.names if isinstance(fn, Function) else []
    if isfunction(fn):
        declared = list(fn.__code__.co_varnames[: fn.__code__.co_argcount])
    declared = declared + [f"input {i}" for i in range(len(declared), len(arguments))]
    return [getattr(value, "name", "") or declared[i] for i, value in enumerate(arguments)]
