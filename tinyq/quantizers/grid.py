"""What the stateless quantizer functions share: rounding to a grid, and checking one."""

import math
from functools import lru_cache

import numpy as np

from tinyq.autodiff.tensor import Tensor, TensorLike, as_tensors
from tinyq.backend import Array, Shape, array_module, backend_of
from tinyq.errors import BadValueError, whole_number


def clip_and_round(v: Array, qmin: int, qmax: int) -> tuple[Array, Array, Array]:
    """Return clip(v), where v was inside the grid, and the codes. `v` is used up."""
    xp = array_module(v)
    clipped = v.clip(qmin, qmax)
    inside = clipped == v
    return clipped, inside, xp.rint(clipped, out=xp.asarray(v))  # v's memory is still in the cache


def code_range(qmin: int, qmax: int) -> tuple[int, int]:
    qmin = whole_number("qmin", qmin, low=-math.inf)
    return qmin, whole_number("qmax", qmax, low=qmin + 1)


def with_grid(x: TensorLike, **grid: TensorLike) -> list[Tensor]:
    """Return x and its grid as tensors, once they are seen to fit. The first is a step size."""
    tensors = as_tensors((x, *grid.values()))
    for position, name in enumerate(grid, 1):
        _require_fit(name, tensors[position]._data.shape, tensors[0]._data.shape)
    require_above_zero(next(iter(grid)), tensors[1])
    return tensors


def require_above_zero(name: str, tensor: Tensor) -> None:
    # On a GPU this would wait for the device. A NaN flows on, to be reported with its source.
    if backend_of(tensor._data) == "numpy" and np.count_nonzero(tensor._data <= 0):
        raise BadValueError(
            f"{name} must be above zero, not {np.nanmin(tensor._data):g}. To keep a learned one "
            "there, write tq.Parameter(value, positive=True)."
        )


@lru_cache(1024)  # every step asks the same
def _require_fit(name: str, shape: Shape, full: Shape) -> None:
    if math.prod(shape) == 1 and len(shape) <= len(full):
        return
    if len(shape) == len(full) and all(n in (1, m) for n, m in zip(shape, full, strict=True)):
        return
    axes = [axis for axis, size in enumerate(full) if size == math.prod(shape)]
    offers = [str(tuple(n if i == axis else 1 for i, n in enumerate(full))) for axis in axes]
    raise BadValueError(
        f"{name} has shape {shape}, and x has {full}. It must be one number, or have as many "
        "dimensions as x, so that its axis is never a guess."
        + (f" Reshape it to {' or '.join(offers)}." if offers else "")
    )
