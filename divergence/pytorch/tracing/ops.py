"""What is recorded of a torch op: its function and its arguments, with no tensor's data."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from divergence.program.program import Op, Place
from divergence.pytorch.private import schema_of
from divergence.random_state import RandomStates


@dataclass(frozen=True, slots=True)
class Geometry:
    """How a tensor lies in its memory."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    conjugate: bool  # only so that a conjugate view does not equal its base

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Geometry:
        offset = int(tensor.storage_offset())
        return cls(tuple(tensor.shape), tensor.stride(), offset, tensor.dtype, tensor.is_conj())

    @property
    def end(self) -> int:
        last = sum(max(n - 1, 0) * step for n, step in zip(self.shape, self.stride, strict=True))
        return (self.offset + last + 1) * self.dtype.itemsize

    def view(self, memory: torch.Tensor) -> torch.Tensor:
        return memory.view(self.dtype).as_strided(self.shape, self.stride, self.offset)


@dataclass(frozen=True, slots=True)
class Slot:
    """Stands for a tensor in recorded arguments."""

    name: str
    device: torch.device
    geometry: Geometry | None
    scaling: tuple[float, int, torch.dtype] | None = (
        None  # scale, zero point and type, if quantised
    )


@dataclass(eq=False)
class EagerOp(Op):
    func: Any
    template: Any  # (args, kwargs), with a Slot for each tensor
    written: frozenset[str]
    place: Place
    random_state: RandomStates | None = None
    is_altered: bool = False  # an argument other than a float differs from the recorded one

    def arguments(self) -> list[Argument]:
        """Return the arguments that are not tensors, defaults included."""
        args, kwargs = self.template
        found = []
        for at, spec in enumerate(self._specs):
            default = spec.default_value if spec.has_default_value() else inspect.Parameter.empty
            value = args[at] if at < len(args) else kwargs.get(spec.name, default)
            if not flat(value, Slot):
                found.append(Argument(spec.name, value, default, "int" in str(spec.type)))
        return found

    def argument(self, name: str) -> Any:
        """Return a non-tensor argument by name, or None if the op has no such argument."""
        return next((each.value for each in self.arguments() if each.name == name), None)

    def tensors(self) -> dict[str, str]:
        """Map each tensor argument's name to the name of its value in the program."""
        args, kwargs = self.template
        given = {spec.name: value for spec, value in zip(self._specs, args, strict=False)} | kwargs
        return {name: slot.name for name, slot in given.items() if isinstance(slot, Slot)}

    @property
    def has_statistics(self) -> bool:
        """Tell whether this is a norm that was given running statistics."""
        return "batch_norm" in self.op_type and "running_mean" in self.tensors()

    def with_argument(self, name: str, value: Any) -> EagerOp:
        args, kwargs = self.template
        at = [spec.name for spec in self._specs].index(name)
        altered = self.is_altered or {type(value), type(self.argument(name))} != {float}
        if at < len(args):
            args = (*args[:at], value, *args[at + 1 :])
        else:
            kwargs = {**kwargs, name: value}
        return replace(self, template=(args, kwargs), is_altered=altered)

    def was_given(self, number: float) -> bool:
        """Tell whether a number came from the user's code, and not from inside a torch function."""
        return self.call is None or number in flat(self.call.template, numbers.Number)

    def can_set(self, argument: Argument) -> bool:
        """Tell whether the user can set an argument; their call may hide a default."""
        if self.call is None or argument.value != argument.default:
            return True
        is_python = inspect.isfunction(self.call.func)
        return not is_python or argument.name in inspect.signature(self.call.func).parameters

    @property
    def _specs(self) -> list[Any]:
        return list(schema.arguments) if (schema := schema_of(self.func)) else []


class Argument(NamedTuple):
    name: str
    value: Any
    default: Any  # inspect.Parameter.empty if there is none
    # An integer that sets a layout, such as a stride or a group count. Kernels divide by these
    # unchecked, so a made-up value can kill the process.
    structural: bool = False


def mapped(value: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    """Copy nested lists, tuples and dicts, with `convert` applied to each instance of `kind`."""
    if isinstance(value, kind):
        return convert(value)
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        items = [mapped(item, kind, convert) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: mapped(item, kind, convert) for key, item in value.items()}
    return value


def own_generators(template: Any) -> Any:
    """Copy the random generators among some arguments, so that a run does not move them on."""
    return mapped(template, torch.Generator, torch.Generator.clone_state)


def flat(value: Any, kind: type) -> list[Any]:
    """Return each instance of `kind` in nested lists, tuples and dicts."""
    found: list[Any] = []
    mapped(value, kind, found.append)
    return found
