"""Batches of images as a model takes them. The pixels stay uint8 until their batch is drawn."""

from collections.abc import Iterator

import numpy as np

from tinyq.backend import Array, array_module, backend_of, to_backend
from tinyq.seeding import generator


class Batches:
    """Each pass over this yields (inputs, labels) in a new order.

    With `augment`, each image also moves by up to one pixel in each direction.
    """

    def __init__(self, images: Array, labels: Array, size: int, augment: bool) -> None:
        self.images, self.labels, self.augment = images, labels, augment
        starts = range(0, len(images), size)
        if len(starts) > 1 and size > 1 and len(images) % size == 1:
            starts = starts[:-1]  # BatchNorm cannot take one image, so it joins the batch before
        self.spans = list(map(slice, starts, [*starts[1:], None]))

    def __len__(self) -> int:
        return len(self.spans)

    def __iter__(self) -> Iterator[tuple[Array, Array]]:
        count, backend = len(self.images), backend_of(self.images)
        order = to_backend(generator().permutation(count), backend)
        moves = to_backend(generator().integers(0, 3, (2, count)), backend)
        for span in self.spans:
            images = self.images[order[span]]
            if self.augment:
                images = shifted(images, *moves[:, span])
            yield as_inputs(images), self.labels[order[span]]


def as_inputs(images: Array) -> Array:
    return images.astype(np.float32) / 255


def shifted(images: Array, top: Array, left: Array) -> Array:
    """Pad each image by one pixel, and cut it out again with its corner at (top, left)."""
    xp, (count, height, width) = array_module(images), images.shape
    padded = xp.zeros((count, height + 2, width + 2), dtype=images.dtype)
    padded[:, 1:-1, 1:-1] = images
    strides = (*padded.strides, *padded.strides[1:])
    cuts = xp.lib.stride_tricks.as_strided(padded, (count, 3, 3, height, width), strides)
    return cuts[xp.arange(count), top, left]
