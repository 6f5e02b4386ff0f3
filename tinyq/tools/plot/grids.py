"""Pictures of quantizers: the staircase with its gradients, and weights over their grid."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from tinyq.autodiff.context import recording
from tinyq.autodiff.function import Gradients
from tinyq.autodiff.tape import Record
from tinyq.autodiff.tensor import Tensor
from tinyq.backend import Array, to_numpy, using_backend
from tinyq.errors import BadTypeError, BadValueError
from tinyq.module import Module, require_module
from tinyq.quantizers import Quantizer
from tinyq.quantizers.uniform import UniformQuantizer
from tinyq.seeding import manual_seed, rewinding
from tinyq.tools.inventory import quantized_weights
from tinyq.tools.plot.style import BLUE, GREY, ORANGE, Figure, panels

POINTS = 600


def quantizer(quantizer: Quantizer | Callable[[Tensor], Tensor], x: Array = None) -> Figure:
    """Draw the output, and its gradient for the input and for each parameter, by running it.

    It takes a Quantizer, which is left as it is, or a function such as round_ste. One with a scale
    for each channel shows its first. Gradients are drawn as they are before `scale_gradient`.
    """
    if not callable(quantizer) or isinstance(quantizer, type):
        raise BadTypeError(f"plot.quantizer takes a quantizer, such as LSQ(3), not {quantizer!r}.")
    with using_backend("numpy"), recording(), rewinding():
        manual_seed(0)
        x = None if x is None else np.sort(Tensor(x).numpy().ravel())
        run = _held_still(quantizer, x) if isinstance(quantizer, Quantizer) else quantizer
        x = _span(run) if x is None else x
        leaf = Tensor(x, requires_grad=True, dtype=np.float32)
        trained = run(leaf)
        named = run.named_parameters() if isinstance(run, Module) else []
        slopes = _slopes(trained, {"x": leaf, **{n: p for n, p in named if p.requires_grad}})
        evaluated = run.eval()(leaf) if isinstance(run, Module) else trained
    figure, (stairs, *others) = panels(1 + len(slopes), columns=4, size=(2.9, 2.7))
    stairs.plot(x, x, ":", color=GREY)
    stairs.plot(x, evaluated.numpy(), color=BLUE, label="evaluation")
    if not np.allclose(trained.numpy(), evaluated.numpy()):
        stairs.plot(
            x, trained.numpy(), ".", color=ORANGE, markersize=2.5, label="training", zorder=1
        )
        stairs.legend(fontsize=8, markerscale=3)
    stairs.set(
        xlabel="x", ylabel="y", title=getattr(quantizer, "__name__", type(quantizer).__name__)
    )
    for axes, (name, slope) in zip(others, slopes.items(), strict=True):
        axes.plot(x, slope)
        axes.update_datalim([(x[0], 0)])
        axes.autoscale_view()
        axes.set(xlabel="x", ylabel=f"dy/d{name}", title=f"gradient for {name}")
    return figure


def weights(model: Module) -> Figure:
    """Draw each quantized layer's latent weights as a histogram, over the levels of its grid."""
    require_module("plot.weights", model)
    if not (layers := quantized_weights(model)):
        raise BadValueError("This model has no quantized layer, so there is no grid to draw.")
    figure, all_axes = panels(len(layers), size=(3.4, 2.8) if len(layers) > 1 else (6, 3))
    for axes, (name, (weight, grid)) in zip(all_axes, layers.items(), strict=True):
        values, encoded = weight.numpy(), grid.encode(weight)
        levels, unit = np.arange(encoded.qmin, encoded.qmax + 1), "latent weight"
        if encoded.scale.size > 1:  # each channel has its own grid, and codes are what they share
            values = (values - encoded.offset) / encoded.scale + encoded.zero_point
            unit = "latent weight, in codes"
        else:
            levels = encoded.dequantize(levels).ravel()
        low, high = np.percentile(values, [0.1, 99.9])
        shown = (min(low, levels.min()), max(high, levels.max()))
        axes.hist(values.ravel(), bins=120, range=shown, color=BLUE, label="weights")
        axes.vlines(
            levels, 0, axes.get_ylim()[1], ORANGE, lw=min(1, 32 / len(levels)), label="levels"
        )
        axes.grid(False)
        axes.set(xlabel=unit, ylabel="count", title=name)
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def _held_still(original: Quantizer, x: Array) -> Quantizer:
    """A calibrated copy with one grid, in training mode, whose state no call can change."""
    twin = copy.deepcopy(original).to("numpy").train()
    if isinstance(twin, UniformQuantizer):
        twin.axis = twin.group_size = None
        for tensor in twin._state().values():
            tensor.assign(tensor.numpy().flat[0], reshape=True)
    if not twin.calibrated:
        sample = np.linspace(-1 if getattr(twin, "signed", True) else 0, 1, POINTS)
        twin.calibrate(sample if x is None else x, batched=False)
    for tensor in twin._state().values():
        vars(tensor)["assign"] = lambda *_, **__: None
    return twin


def _span(run: Any) -> Array:
    """Inputs that reach a little beyond both ends of the grid, if it has fixed ends."""
    low, high = -2.0, 2.0
    if isinstance(run, Quantizer):
        near, far = (run.encode(np.array([-reach, reach])).dequantize() for reach in (1e4, 1e5))
        if np.array_equal(near, far) and near[0] < near[1]:
            low, high = near + np.array([-0.35, 0.35]) * (near[1] - near[0])
    return np.linspace(low, high, POINTS, dtype=np.float32)


def _slopes(y: Tensor, leaves: dict[str, Tensor]) -> dict[str, Array]:
    """dy/dleaf at each point. A parameter's gradient sums over points, so each has a pass."""
    tape = y.tape()
    rows: dict[str, list[Array]] = {name: [] for name in leaves}
    unscaled: dict[Any, Array] = {}

    def visit(record: Record, grad: Array, _: Gradients) -> None:
        if record.name == "ScaleGradient" and record.inputs["x"] is not leaves["x"]:
            unscaled[record.inputs["x"]] = grad

    for point, upstream in enumerate(np.eye(len(y), dtype=y.dtype)):
        gradients = tape._gradients(upstream, visit) | unscaled
        for name, leaf in leaves.items():
            slope = to_numpy(gradients.get(leaf, np.zeros(leaf.shape))).ravel()
            rows[name].append(slope[point] if name == "x" else slope)
    return {name: np.array(slopes) for name, slopes in rows.items()}
