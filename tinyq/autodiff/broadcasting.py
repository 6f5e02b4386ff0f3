"""Undoing broadcasting: an input that was used many times gets the sum of those gradients."""

import math

from tinyq.backend import Array, Shape, array_module
from tinyq.errors import BadValueError


def sum_to_shape(grad: Array, shape: Shape) -> Array:
    """Sum `grad` over the axes along which an input of `shape` was broadcast.

    >>> tq.sum_to_shape(np.ones((2, 3)), (3,))
    array([2., 2., 2.])
    """
    if grad.shape == tuple(shape):
        return grad
    return grad.sum(axis=_broadcast_axes(grad.shape, shape)).reshape(shape)


def sum_product(a: Array, b: Array, shape: Shape) -> Array:
    """`sum_to_shape(a * b, shape)` as dot products, which never write a * b to memory."""
    axes = _broadcast_axes(a.shape, shape)
    kept = [axis for axis in range(a.ndim) if axis not in axes]
    if a.flags.c_contiguous and b.flags.c_contiguous and kept == list(range(len(kept))):
        rows = math.prod(shape)  # each sum runs over one stretch of memory, which BLAS does best
        return (a.reshape(rows, 1, -1) @ b.reshape(rows, -1, 1)).reshape(shape)
    every = list(range(a.ndim))
    return array_module(a).einsum(a, every, b, every, kept).reshape(shape)


def _broadcast_axes(full: Shape, shape: Shape) -> Shape:
    padded = (1,) * (len(full) - len(shape)) + tuple(shape)
    if len(padded) > len(full) or any(n not in (1, m) for n, m in zip(padded, full, strict=True)):
        raise BadValueError(f"Shape {tuple(shape)} does not broadcast to the gradient's {full}.")
    return tuple(axis for axis, size in enumerate(padded) if size == 1)
