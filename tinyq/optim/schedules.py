"""Learning-rate schedules."""

import math

from tinyq.errors import real_number, whole_number
from tinyq.optim.optimizer import Optimizer


class CosineAnnealingLR:
    """Lower each group's rate along half a cosine, over `T_max` calls of `step`, then hold it.

    A rate that ends near zero lets weights that flip between two codes settle on one.

    >>> optimizer = tq.optim.SGD([tq.Parameter(1.0)], lr=0.2)
    >>> tq.optim.CosineAnnealingLR(optimizer, T_max=2).step()
    >>> optimizer.param_groups[0]["lr"]
    0.1
    """

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        self._groups, self._steps = optimizer.param_groups, 0
        self._T_max, self._eta_min = whole_number("T_max", T_max), real_number("eta_min", eta_min)
        self._first_rates = [group["lr"] for group in self._groups]

    def step(self) -> None:
        self._steps = min(self._steps + 1, self._T_max)
        share = (1 + math.cos(math.pi * self._steps / self._T_max)) / 2
        for group, first in zip(self._groups, self._first_rates, strict=True):
            group["lr"] = self._eta_min + (first - self._eta_min) * share
