"""Optimizers and schedules."""

from tinyq.optim.adam import Adam
from tinyq.optim.schedules import CosineAnnealingLR
from tinyq.optim.sgd import SGD

__all__ = ["SGD", "Adam", "CosineAnnealingLR"]
