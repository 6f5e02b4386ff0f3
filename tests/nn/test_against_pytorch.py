import numpy as np
import pytest

import tinyq as tq
from tests.helpers import assert_close, leaf, normal
from tinyq import nn

torch = pytest.importorskip("torch")

LAYERS = [
    ("Linear(5, 3)", (4, 5)),
    ("Linear(5, 3, bias=False)", (2, 4, 5)),
    ("Conv2d(2, 3, 3)", (4, 2, 6, 7)),
    ("Conv2d(2, 3, 3, 2, 1)", (4, 2, 6, 7)),
    ("Conv2d(2, 3, (1, 2), (3, 1), (0, 2), bias=False)", (1, 2, 6, 7)),
    ("MaxPool2d(2)", (4, 2, 6, 7)),
    ("MaxPool2d(3, 2)", (4, 2, 7, 7)),
    ("BatchNorm1d(5)", (6, 5)),
    ("BatchNorm1d(5, 0.1, 0.3)", (6, 5, 2)),
    ("BatchNorm2d(2)", (4, 2, 3, 5)),
]


@pytest.mark.parametrize(("layer", "shape"), LAYERS)
def test_outputs_gradients_and_statistics_in_both_modes(layer, shape):
    ours, theirs = eval(layer, vars(nn).copy()), eval(layer, vars(torch.nn).copy())
    for seed, (name, parameter) in enumerate(ours.named_parameters()):
        parameter.assign(normal(*parameter.shape, seed=seed))
        getattr(theirs, name).data = torch.tensor(parameter.numpy())
    values = np.float32(normal(*shape).round())  # whole numbers, so that maxima tie
    for is_training in (True, False):
        x, their_x = leaf(values), torch.tensor(values, requires_grad=True)
        y, their_y = ours.train(is_training)(x), theirs.train(is_training)(their_x)
        upstream = np.float32(normal(*y.shape, seed=9))
        y.backward(upstream)
        their_y.backward(torch.tensor(upstream))
        assert_close(y, their_y.detach(), 1e-4)
        assert_close(x.grad, their_x.grad, 1e-4)
        for name, parameter in ours.named_parameters():
            assert_close(parameter.grad, getattr(theirs, name).grad, 1e-4)
        for name, array in ours.state_dict().items():
            assert_close(array, theirs.state_dict()[name], 1e-5)


def test_quant_conv2d_is_conv2d_of_the_dequantized_weights():
    layer, x = nn.QuantConv2d(2, 3, 3, 2, 1, bits=3), np.float32(normal(2, 2, 5, 5))
    weight = layer.weight_codes() * layer.weight_quantizer.scale.numpy()
    assert_close(layer(x), torch.conv2d(torch.tensor(x), torch.tensor(weight).float(), None, 2, 1))


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_the_losses(smoothing):
    x, labels, losses = normal(6, 4), np.arange(6) % 4, torch.nn.functional
    expected = losses.cross_entropy(
        torch.tensor(x), torch.tensor(labels), label_smoothing=smoothing
    )
    assert_close(nn.cross_entropy(x, labels, smoothing), expected, 1e-12)
    assert_close(nn.mse_loss(x, x**2), losses.mse_loss(torch.tensor(x), torch.tensor(x**2)), 1e-12)


@pytest.mark.parametrize(
    "optimizer",
    [
        "SGD(groups, 0.1)",
        "SGD(groups, 0.1, momentum=0.9, weight_decay=0.1)",
        "Adam(groups)",
        "Adam(groups, 0.1, weight_decay=0.3, decoupled_weight_decay=True)",
        "Adam(groups, 0.1, weight_decay=0.1, betas=(0.8, 0.9), eps=0.01)",
    ],
)
def test_optimizers_groups_and_the_cosine_schedule(optimizer):
    def trained(optim, schedules, make):
        a, b = make(normal(3)), make(normal(3, seed=1))
        groups = [{"params": [a]}, {"params": [b], "lr": 0.02}]
        stepper = eval(optimizer, {**vars(optim), "groups": groups})
        schedule = schedules.CosineAnnealingLR(stepper, 70, 0.0001)
        for _ in range(70):
            stepper.zero_grad()
            ((a * b - 1) ** 2).sum().backward()
            stepper.step()
            schedule.step()
        return a.detach(), b.detach()

    theirs = trained(
        torch.optim, torch.optim.lr_scheduler, lambda x: torch.tensor(x).requires_grad_()
    )
    for actual, expected in zip(trained(tq.optim, tq.optim, tq.Parameter), theirs, strict=True):
        assert_close(actual, expected, 1e-9)
