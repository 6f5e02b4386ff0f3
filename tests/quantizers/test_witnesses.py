"""The hand-written gradients against three witnesses that share no code with them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tinyq as tq
from tests.helpers import assert_close, host, leaf
from tinyq import quantizers as q
from tinyq.quantizers.dorefa import DoReFaFunction
from tinyq.quantizers.dsq import DSQFunction
from tinyq.quantizers.pact import PACTFunction

# Each formula is written once, with the rounding left to whoever runs it.


def lsq(round_, x, scale):
    return round_((x / scale).clip(-4, 3)) * scale


def lsq_plus(round_, x, scale, offset):
    return round_(((x - offset) / scale).clip(0, 7)) * scale + offset


def fake_quantize(round_, x, scale, zero_point):
    z = round_(zero_point)
    return (round_((x / scale + z).clip(-0.5 + 1e-9, 7.5 - 1e-9)) - z) * scale


def soft(_, x, centers, sigma):
    exp = np.exp if isinstance(x, np.ndarray) else type(x).exp
    weights = exp(-sigma * (x[..., None] - centers) ** 2)
    return (weights * centers).sum(-1) / weights.sum(-1)


HAND_WRITTEN = {
    lsq: lambda *inputs: q.lsq(*inputs, -4, 3),
    lsq_plus: lambda *inputs: q.lsq_plus(*inputs, 0, 7),
    fake_quantize: lambda *inputs: q.fake_quantize(*inputs, 0, 7),
    soft: lambda *inputs: q.soft_quantize(*inputs, hard=False),
}
each_formula = pytest.mark.parametrize("formula", HAND_WRITTEN)
each_point = given(seed=st.integers(0, 2**32))


def draw(formula, seed):
    """Return an upstream gradient and the inputs, per channel for odd seeds."""
    rng, shape = np.random.default_rng(seed), (3, 1) if seed % 2 else (1,)
    upstream, x, scale = (
        rng.normal(size=(3, 20)),
        rng.normal(size=(3, 20)),
        rng.uniform(0.1, 0.5, shape),
    )
    return upstream, {
        lsq: [x, scale],
        lsq_plus: [x, scale, rng.normal(size=shape)],
        fake_quantize: [x, scale, rng.uniform(0, 7, shape)],
        soft: [x, rng.normal(size=4), rng.uniform(0.5, 3, 1)],
    }[formula]


def in_tinyq(function, upstream, inputs):
    leaves = [leaf(array) for array in inputs]
    output = function(*leaves)
    output.backward(upstream)
    return [host(output), *(host(tensor.grad) for tensor in leaves)]


def in_torch(function, upstream, inputs):
    torch = pytest.importorskip("torch")
    leaves = [torch.tensor(array, requires_grad=True) for array in inputs]
    output = function(*leaves)
    output.backward(torch.tensor(upstream))
    return [output.detach().numpy(), *(tensor.grad.numpy() for tensor in leaves)]


def torch_round_ste(v):
    return v + (v.round() - v).detach()


def assert_agree(ours, theirs, tolerance=1e-9):
    for actual, expected in zip(ours, theirs, strict=True):
        assert_close(actual, expected, tolerance)


@each_formula
@each_point
def test_the_same_quantizer_composed_from_elementary_ops(formula, seed):
    point = draw(formula, seed)
    composed = in_tinyq(lambda *inputs: formula(q.round_ste, *inputs), *point)
    assert_agree(in_tinyq(HAND_WRITTEN[formula], *point), composed)


@each_formula
@each_point
def test_differences_of_the_plain_formula_with_its_rounding_errors_frozen(formula, seed):
    """Unlike a surrogate, this does not trust the mask that forward saved."""
    (upstream, inputs), errors = draw(formula, seed), []
    output, *gradients = in_tinyq(HAND_WRITTEN[formula], upstream, inputs)
    formula(lambda v: errors.append(np.rint(v) - v) or np.rint(v), *inputs)
    assert_close(output, formula(np.rint, *inputs), 1e-12)

    def moved(index, step):
        frozen, shifted = (
            iter(errors),
            [*inputs[:index], inputs[index] + step, *inputs[index + 1 :]],
        )
        return (formula(lambda v: v + next(frozen), *shifted) * upstream).sum()

    for index, gradient in enumerate(gradients):
        direction = np.random.default_rng(index).normal(size=gradient.shape)
        slope = (moved(index, 1e-8 * direction) - moved(index, -1e-8 * direction)) / 2e-8
        assert_close((gradient * direction).sum(), slope, 1e-5)


@each_formula
@each_point
def test_pytorchs_autograd(formula, seed):
    point = draw(formula, seed)
    theirs = in_torch(lambda *inputs: formula(torch_round_ste, *inputs), *point)
    assert_agree(in_tinyq(HAND_WRITTEN[formula], *point), theirs)


@each_point
def test_pytorchs_learnable_fake_quantize_ops(seed):
    torch = pytest.importorskip("torch")
    upstream, inputs = draw(fake_quantize, seed)
    point = np.float32(upstream), [np.float32(array) for array in (*inputs[:2], inputs[2].round())]

    def built_in(x, scale, zero_point):
        if scale.ndim == 1:
            return torch._fake_quantize_learnable_per_tensor_affine(x, scale, zero_point, 0, 7)
        grid = scale.flatten(), zero_point.flatten()
        return torch._fake_quantize_learnable_per_channel_affine(x, *grid, 0, 0, 7)

    assert_agree(in_tinyq(HAND_WRITTEN[fake_quantize], *point), in_torch(built_in, *point), 1e-4)


@each_point
def test_the_hard_soft_quantizer_is_the_nearest_center_with_the_soft_gradients(seed):
    upstream, inputs = draw(soft, seed)
    x, centers, _ = inputs
    _, *gradients = in_tinyq(lambda *inputs: soft(None, *inputs), upstream, inputs)
    nearest = centers[np.abs(x[..., None] - centers).argmin(axis=-1)]
    assert_agree(in_tinyq(q.soft_quantize, upstream, inputs), [nearest, *gradients])


def composed_dsq(x, scale):
    u = (x / scale).clip(-4, 3)
    middle = np.floor(u.numpy()) + 0.5
    g = middle + (np.log(2 / 0.2 - 1) * (u - middle)).tanh() / (2 * (1 - 0.2))
    return q.straight_through(value=np.rint(u.numpy()), gradient=g) * scale


def composed_pact(x, alpha):
    clipped = tq.where(x >= alpha, alpha, x.relu())
    rounded = np.rint(clipped.numpy() * 7 / alpha.numpy()) * alpha.numpy() / 7
    return q.straight_through(value=rounded, gradient=clipped)


def composed_dorefa(x):
    u = x.tanh() / (2 * np.abs(np.tanh(x.numpy())).max()) + 0.5
    return 2 * q.round_ste(7 * u) / 7 - 1


@each_point
def test_dsq_pact_and_dorefa_composed_from_elementary_ops(seed):
    upstream, inputs = draw(lsq, seed)
    for ours, composed, count in [
        (DSQFunction(-4, 3, 0.2), composed_dsq, 2),
        (PACTFunction(7), composed_pact, 2),
        (DoReFaFunction(7), composed_dorefa, 1),
    ]:
        point = upstream, inputs[:count]
        assert_agree(in_tinyq(ours, *point), in_tinyq(composed, *point))
