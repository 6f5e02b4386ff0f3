"""One run of the loop, with what surrounds it: progress, history, NaN and Ctrl-C."""

import math
import time
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from tinyq import nn, optim
from tinyq.autodiff.context import no_grad
from tinyq.autodiff.trace import first_non_finite, trace
from tinyq.backend import Array, array_module, backend_of, to_numpy
from tinyq.errors import StateError
from tinyq.training.batches import Batches
from tinyq.training.loop import accuracy, train_epoch
from tinyq.training.oscillation import CodeTracker, all_weight_codes
from tinyq.training.result import Epoch, Result


class Split(NamedTuple):
    images: Array
    labels: Array


class Run:
    def __init__(
        self, model: nn.Module, batches: Batches, held_out: Split, test: Split, progress: bool
    ) -> None:
        self.model, self.batches, self.progress = model, batches, progress
        self.held_out, self.test = held_out, test
        self.history: list[Epoch] = []

    def train(self, optimizer: optim.Adam, epochs: int, track_codes: bool, recipe: str) -> Result:
        self.optimizer = optimizer
        self.schedule = optim.CosineAnnealingLR(self.optimizer, epochs * len(self.batches))
        self.tracker = CodeTracker(all_weight_codes(self.model)) if track_codes else None
        interrupted = False
        try:
            for number in range(1, epochs + 1):
                self.history.append(self._epoch(number, f"epoch {number}/{epochs}"))
                if self.progress:
                    print(self.history[-1], flush=True)
        except KeyboardInterrupt:
            interrupted = True
        self.model.eval().zero_grad()
        final = accuracy(self.model, *self.test) if interrupted else self.history[-1].accuracy
        return Result(self.model, final, self.history, interrupted, recipe)

    def _epoch(self, number: int, title: str) -> Epoch:
        started, losses, changed = time.perf_counter(), [], 0
        with tqdm(self.batches, title, leave=False, unit="step", disable=not self.progress) as bar:
            for inputs, loss in train_epoch(self.model, bar, self.optimizer, self.schedule):
                losses.append(loss.data)
                # Reading a loss waits for a GPU, so there they are all read once an epoch.
                if backend_of(inputs) == "numpy" and not math.isfinite(loss.item()):
                    break
                if self.tracker:
                    changed += self.tracker.update(all_weight_codes(self.model))
        values = to_numpy(array_module(inputs).stack(losses))
        if not np.isfinite(values).all():
            raise self._diverged(number, values, inputs)
        has_validation = len(self.held_out.labels) > 0
        named = self.model.named_parameters()
        return Epoch(
            epoch=number,
            loss=float(values.mean()),
            accuracy=accuracy(self.model, *self.test),
            validation_accuracy=accuracy(self.model, *self.held_out) if has_validation else None,
            scales={name: float(p.numpy().mean()) for name, p in named if p.positive},
            changed=changed / len(losses) if self.tracker else None,
            oscillating=self.tracker.oscillating() if self.tracker else None,
            seconds=time.perf_counter() - started,
        )

    def _diverged(self, epoch: int, losses: Array, inputs: Array) -> StateError:
        index = int(np.isfinite(losses).argmin())
        with no_grad():
            _, calls = trace(lambda: self.model(inputs))
        return StateError(
            f"The loss became {'NaN' if np.isnan(losses[index]) else 'infinite'} at step "
            f"{(epoch - 1) * len(self.batches) + index + 1}, in epoch {epoch}. The first op whose "
            f"output is not finite is {first_non_finite(calls) or 'cross_entropy'}. Lower lr, or "
            "guard that op's divisions, logarithms and roots."
        )
