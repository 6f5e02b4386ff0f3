"""Finding a model's quantizers, in built-in layers and in a user's own."""

from tinyq.autodiff.parameter import Parameter
from tinyq.module import Module
from tinyq.quantizers import Quantizer


def quantized_weights(model: Module) -> dict[str, tuple[Parameter, Quantizer]]:
    """Each module's `.weight`, by dotted name, that has a quantizer for weights beside it."""
    found = {}
    for name, module in model.named_modules():
        weight = vars(module).get("weight")
        beside = [
            member
            for attribute, member in vars(module).items()
            if isinstance(member, Quantizer) and member.calibrated
            if attribute == "weight_quantizer" or not member.batched
        ]
        if isinstance(weight, Parameter) and len(beside) == 1:
            found[f"{name}.weight".lstrip(".")] = weight, beside[0]
    return found


def activation_quantizers(model: Module) -> dict[str, Quantizer]:
    """All the other quantizers."""
    paired = [quantizer for _, quantizer in quantized_weights(model).values()]
    return {n: m for n, m in model.named_modules() if isinstance(m, Quantizer) and m not in paired}
