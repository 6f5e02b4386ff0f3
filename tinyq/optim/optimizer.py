"""Optimizer: parameter groups, state, and the checks that every update rule shares."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, TypeAlias

import numpy as np

from tinyq.autodiff.parameter import Parameter
from tinyq.backend import Array, array_module, backend_of, to_backend, to_numpy
from tinyq.errors import BadTypeError, BadValueError, StateError, real_number

Group: TypeAlias = dict[str, Any]
Params: TypeAlias = Iterable[Parameter] | Iterable[Group]

POSITIVE_LIMITS = (1e-8, 1e8)
LARGEST_FACTOR = 2.0  # by which one step may grow or shrink a positive parameter


class Optimizer:
    """A subclass names its `moments` and writes `_updated`."""

    moments: ClassVar[tuple[str, ...]]  # the arrays kept for each parameter

    def __init__(self, params: Params, allow_unused: bool, **defaults: Any) -> None:
        if not isinstance(params, Iterable) or isinstance(params, Parameter):
            raise BadTypeError("An optimizer takes a list: model.parameters(), or [parameter].")
        given: list[Any] = list(params)
        groups = given if given and isinstance(given[0], dict) else [{"params": given}]
        self.param_groups = [self._checked_group(group, defaults) for group in groups]
        self.allow_unused = allow_unused
        self._state: dict[Parameter, dict[str, Any]] = {}
        held = [parameter for parameter, _ in self._members()]
        if not held or len(set(held)) < len(held):
            raise BadValueError("An optimizer needs at least one Parameter, and each only once.")

    def zero_grad(self) -> None:
        for parameter, _ in self._members():
            parameter.grad = None

    def step(self) -> None:
        """Update every parameter that is not frozen. If one has no gradient, change nothing."""
        active = [(p, group) for p, group in self._members() if p.requires_grad]
        unused = [p.name or f"a Parameter of shape {p.shape}" for p, _ in active if p._grad is None]
        if unused and not self.allow_unused:
            raise StateError(
                f"No gradient reached {', '.join(unused)}, so it cannot learn. Call "
                "loss.backward() before step(), and compute with the Parameter itself, not its "
                ".data, .numpy(), .item() or .detach(). If this is intended, build the optimizer "
                "with allow_unused=True."
            )
        for parameter, group in active:
            if (grad := parameter._grad) is None:
                continue
            decay = group["weight_decay"] if parameter.decay else 0
            if decay and not group.get("decoupled_weight_decay"):
                grad = grad + decay * parameter.data
            new = self._updated(parameter, grad, group, self._next_state(parameter))
            if decay and group.get("decoupled_weight_decay"):
                new -= float(group["lr"] * decay) * parameter.data
            parameter._swap(_constrained(parameter, new))

    def _updated(self, parameter: Parameter, grad: Array, group: Group, state: Group) -> Array:
        """Return the parameter's next values, as a fresh array."""
        raise NotImplementedError

    def _next_state(self, parameter: Parameter) -> dict[str, Any]:
        """Made at the first step, since calibration may reshape a parameter before it."""
        values, state = parameter._data, self._state.get(parameter)
        if state is None or state[self.moments[0]].shape != values.shape:
            zeros = {name: array_module(values).zeros_like(values) for name in self.moments}
            state = self._state[parameter] = {"step": 0, **zeros}
        state["step"] += 1
        for name in self.moments:
            if type(state[name]) is not type(values):  # loaded, or the model has moved
                state[name] = to_backend(state[name], backend_of(values))
            if state["step"] % 64 == 0:
                # Where a pixel is nearly always 0, a moment decays into slow subnormal floats.
                state[name] *= abs(state[name]) > 1e-25
        return state

    def _members(self) -> Iterator[tuple[Parameter, Group]]:
        return ((p, group) for group in self.param_groups for p in group["params"])

    def _checked_group(self, group: Group, defaults: Group) -> Group:
        if "params" not in group or group.keys() - {"params", *defaults}:
            raise BadValueError(f"A group has 'params' and any of {[*defaults]}, not {[*group]}.")
        params = group["params"]
        group = {
            **defaults,
            **group,
            "params": [params] if isinstance(params, Parameter) else [*params],
        }
        for parameter in group["params"]:
            if not isinstance(parameter, Parameter):
                kind = type(parameter).__name__
                raise BadTypeError(f"An optimizer trains tq.Parameter objects, not a {kind}.")
        for name in defaults:
            if name != "betas":
                group[name] = real_number(name, group[name], 0, 1 if name == "momentum" else np.inf)
            elif np.shape(group[name]) != (2,) or not all(0 <= beta < 1 for beta in group[name]):
                raise BadValueError(f"betas must be two numbers in [0, 1), not {group[name]}.")
            else:
                group[name] = tuple(map(float, group[name]))
        return group

    # Saving

    def state_dict(self) -> dict[str, Array]:
        """Return NumPy copies of the settings and moments, flat, as np.savez takes them."""
        saved = {}
        for index, group in enumerate(self.param_groups):
            saved[f"group.{index}.size"] = np.array(len(group["params"]))
            saved |= {f"group.{index}.{k}": np.array(v) for k, v in group.items() if k != "params"}
        for index, (parameter, _) in enumerate(self._members()):
            state = self._state.get(parameter, {})
            saved |= {f"state.{index}.{k}": to_numpy(v).copy() for k, v in state.items()}
        return saved

    def load_state_dict(self, saved: Mapping[str, Array]) -> None:
        """Continue from `state_dict()`. Load the model first. On a mismatch nothing changes."""
        unread, groups, states = dict(saved), [], {}

        def take(key: str, shape: tuple[int, ...]) -> Array:
            if key not in unread or np.shape(unread[key]) != shape:
                raise BadValueError(
                    f"The state is for another optimizer: no {key} of shape {shape}."
                )
            return np.array(unread.pop(key))

        for index, group in enumerate(self.param_groups):
            if take(f"group.{index}.size", ()) != len(group["params"]):
                raise BadValueError(f"The state's group {index} has another number of parameters.")
            names = [name for name in group if name != "params"]
            settings = {k: take(f"group.{index}.{k}", np.shape(group[k])).tolist() for k in names}
            groups.append(self._checked_group({"params": group["params"]}, settings))
        for index, (p, _) in enumerate(self._members()):
            if f"state.{index}.step" in unread:
                states[p] = {
                    k: take(f"state.{index}.{k}", p.shape).astype(p.dtype) for k in self.moments
                }
                states[p]["step"] = int(take(f"state.{index}.step", ()))
        if unread:
            raise BadValueError(f"The state is for another optimizer: it also has {[*unread]}.")
        for group, loaded in zip(self.param_groups, groups, strict=True):
            group.update(loaded)
        self._state = states


def _constrained(parameter: Parameter, new: Array) -> Array:
    if parameter.positive:
        xp, old = array_module(parameter._data), parameter._data
        new = xp.minimum(xp.maximum(new, old / LARGEST_FACTOR), old * LARGEST_FACTOR)
        new = new.clip(*POSITIVE_LIMITS)
    return new if parameter.bounds is None else new.clip(*parameter.bounds)
