"""tinyq's one random generator. It lives on the host, so a seed means the same on any backend."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np

from tinyq.backend import Array, backend_of, to_backend
from tinyq.errors import whole_number


@cache  # made at first use, because importing numpy.random is slow
def generator() -> np.random.Generator:
    return np.random.default_rng()


def manual_seed(seed: int) -> None:
    """Seed initial weights, dropout, shuffling and stochastic rounding."""
    generator().bit_generator.state = np.random.PCG64(whole_number("seed", seed, 0)).state


def uniform_like(array: Array) -> Array:
    """Return float32 noise in [0, 1), with the shape and backend of `array`."""
    return to_backend(generator().random(array.shape, dtype=np.float32), backend_of(array))


@contextmanager
def rewinding() -> Iterator[None]:
    """Put the generator back afterwards, as if nothing had been drawn."""
    state = generator().bit_generator.state
    try:
        yield
    finally:
        generator().bit_generator.state = state
