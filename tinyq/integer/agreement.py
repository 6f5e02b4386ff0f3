"""compare: where the integer model's codes differ from the trained model's."""

from typing import NamedTuple

import numpy as np

from tinyq.backend import Array, to_numpy
from tinyq.errors import BadValueError
from tinyq.integer.conversion import Conversion
from tinyq.integer.model import BATCH
from tinyq.module import Module, evaluating
from tinyq.nn.layers import flat_layers
from tinyq.table import Table, Tabular


class Row(NamedTuple):
    name: str
    compared: int
    different: int
    largest: int  # difference, in codes


class Agreement(Tabular):
    """A row for the codes that enter each layer with weights, and a last one for the labels."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows

    def _table(self) -> Table:
        rows = [
            (r.name, f"{r.compared:,}", f"{r.different:,}", r.largest or "-") for r in self.rows
        ]
        return Table(("values", "compared", "different", "by at most"), rows)


def compare(model: Module, inputs: Array) -> Agreement:
    """Run the model and its conversion on the same float inputs, and count what differs.

    Each runs on its own values throughout, so an early difference can cause later ones.
    """
    inputs = to_numpy(inputs)
    if inputs.ndim < 2 or len(inputs) == 0:
        raise BadValueError(f"compare takes a batch of inputs, not shape {inputs.shape}.")
    conversion, named = Conversion(model, inputs.shape[1:]), flat_layers(model)
    gaps: dict[str, list[Array]] = {}
    for start in range(0, len(inputs), BATCH):
        floats = [inputs[start : start + BATCH]]
        with evaluating(model):
            for _, layer in named:
                floats.append(layer(floats[-1]).numpy())
        integers = [conversion.result.encode(floats[0])]
        integers += conversion.result._outputs(integers[0])
        for position, index, mapping in conversion.stops:
            values = floats[position]
            real = integers[index].reshape(values.shape) * mapping.gain + mapping.bias
            gap = np.rint(abs(real - values) / np.maximum(abs(mapping.gain), 1e-30))
            gaps.setdefault(f"codes into layer {named[position][0]}", []).append(
                gap.astype(np.uint8)
            )
        labels = integers[-1].reshape(floats[-1].shape).argmax(axis=1)
        gaps.setdefault("labels", []).append(labels != floats[-1].argmax(axis=1))
    rows = []
    for name, parts in gaps.items():
        gap = np.concatenate(parts)
        largest = 0 if name == "labels" else int(gap.max())
        rows.append(Row(name, gap.size, int(np.count_nonzero(gap)), largest))
    return Agreement(rows)
