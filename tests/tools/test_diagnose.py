import numpy as np
import pytest

import tinyq as tq
from tests.helpers import assert_same_state, digits, fresh_model, host, refused, train
from tinyq import nn
from tinyq.seeding import generator
from tinyq.training import models
from tinyq.training.recipes import RECIPES


def diagnosed(model, lr=1e-3):
    (x, labels), optimizer = digits(), tq.optim.Adam(model.parameters(), lr)
    return tq.diagnose(model.train(), lambda: nn.cross_entropy(model(x), labels), optimizer)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_healthy_model_gets_no_false_alarm_fresh_or_trained(recipe):
    for model in (fresh_model(recipe, hidden=(32, 16)), train(recipe, epochs=1).model):
        report = diagnosed(model)
        assert report.ok, report


def test_nor_does_the_cnn_or_a_small_rate():
    assert diagnosed(fresh_model(bits=4, hidden=(), build=models.cnn)).ok
    assert diagnosed(fresh_model(bits=8), lr=1e-4).ok


class Patient(nn.Module):
    """One parameter for each verdict."""

    def __init__(self):
        for name in ("healthy", "frozen", "forgotten", "cut", "dead", "rooted"):
            setattr(self, name, tq.Parameter([1.0, 2.0]))
        self.frozen.requires_grad = False
        self.huge, self.stepped = tq.Parameter(1e8), tq.Parameter(0.1)
        self.wide = tq.quantizers.LSQPlus(8)
        self.wide.calibrate([-10.0, 10.0])

    def loss(self):
        parts = self.wide(self.healthy) * self.frozen * self.forgotten * self.cut.detach()
        parts = parts + (-self.dead).relu() + (self.rooted - self.rooted.detach()).sqrt()
        return parts.sum() + 1e-8 * self.huge + 0.01 * tq.quantizers.round_ste(self.stepped)


@pytest.mark.parametrize(
    ("name", "ok", "message"),
    [
        ("healthy", True, "learning"),
        ("wide.offset", True, "rightly zero while nothing clips"),
        ("frozen", False, "frozen"),
        ("forgotten", False, "not in the optimizer"),
        ("cut", False, "no path to the loss"),
        ("dead", False, "all zero: it died in Relu"),
        ("rooted", False, "not finite, first in Sqrt"),
        ("huge", False, "lost to float32 rounding"),
        ("stepped", False, "output of RoundSTE stays the same"),
    ],
)
def test_each_verdict(name, ok, message):
    model = Patient()
    optimizer = tq.optim.SGD([p for p in model.parameters() if p is not model.forgotten], 0.01)
    report = tq.diagnose(model, model.loss, optimizer)
    assert report[name].ok == ok
    assert message in report[name].message
    assert report[name].message in str(report)


def test_all_state_is_put_back():
    model, (x, labels) = nn.Sequential(nn.Dropout(), fresh_model("binary")), digits()
    optimizer = tq.optim.Adam(model.parameters())
    nn.cross_entropy(model(x), labels).backward()
    optimizer.step()

    def everything():
        grads = {f"{p.name}.grad": host(p.grad).copy() for p in model.parameters()}
        drawn = {"random": np.array(str(generator().bit_generator.state))}
        return model.state_dict() | optimizer.state_dict() | grads | drawn

    before = everything()
    tq.diagnose(model, lambda: nn.cross_entropy(model(x), labels), optimizer)
    assert_same_state(everything(), before)


@pytest.mark.parametrize(
    ("start", "lr", "ok"),
    [(0.5, 1e-4, False), (0.55, 1e-4, False), ([0.5, 0.5], 1e-4, False), (0.45, 1e-3, True)],
)
def test_a_stair_is_judged_by_its_width_in_steps(start, lr, ok):
    p = tq.Parameter(start)

    def loss():
        return ((tq.quantizers.floor_ste(9 * p) - 9) ** 2).sum()

    assert tq.diagnose(nn.Module(), loss, tq.optim.Adam([p], lr)).ok == ok


def test_a_cached_value_a_loose_tensor_and_a_runaway_loss():
    model, x = nn.Linear(2, 1, bias=False), np.ones((1, 2))
    cached, loose = model(x), tq.Tensor(1.0, requires_grad=True)
    for loss, lr, message in [
        (cached.sum, 0.1, "computed once"),
        (lambda: (model(x) * loose).sum(), 0.1, "nor in model.parameters()"),
        (lambda: (model(x) ** 2).sum(), 5, "diverging"),
    ]:
        report = tq.diagnose(model, loss, tq.optim.SGD(model.parameters(), lr))
        assert (report.ok, message in str(report)) == (False, True)
    with refused("lambda: "):
        tq.diagnose(model, nn.cross_entropy, tq.optim.SGD(model.parameters(), 0.1))
