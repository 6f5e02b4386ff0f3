"""What each thread has switched on: recording, an observer of op calls, an undo journal."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

from tinyq.backend import Array

# Called with an op and its input arrays in place of `op._run(arrays)`; returns the output.
Observer: TypeAlias = Callable[[Any, list[Array]], Array]


class _Context(threading.local):
    recording = True
    observer: Observer | None = None
    journal: dict[Any, Array] | None = None  # tensor -> its array before the first assignment


context = _Context()


def no_grad() -> AbstractContextManager[None]:
    """Record nothing on this thread: `with tq.no_grad(): logits = model(x)`."""
    return _setting("recording", False)


def recording() -> AbstractContextManager[None]:
    return _setting("recording", True)


def observing(observer: Observer) -> AbstractContextManager[None]:
    return _setting("observer", observer)


@contextmanager
def undoing_assignments() -> Iterator[None]:
    """Give every tensor its array back afterwards. Arrays never change, so nothing is copied."""
    journal: dict[Any, Array] = {}
    try:
        with _setting("journal", journal):
            yield
    finally:
        for tensor, array in journal.items():
            tensor._data = array


@contextmanager
def _setting(name: str, value: object) -> Iterator[None]:
    previous = getattr(context, name)
    setattr(context, name, value)
    try:
        yield
    finally:
        setattr(context, name, previous)
