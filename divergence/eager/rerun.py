"""Runs a recorded op or call again, on other values."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from divergence.eager.ops import Argument, EagerOp, Geometry, Slot, flat, mapped
from divergence.eager.state import same_random_state
from divergence.eager.tensors import to_numpy, to_torch
from divergence.errors import RunError, first_line
from divergence.graph.program import Call


def run_op(op: EagerOp, values: Mapping[str, Any]) -> list[Any]:
    """Run an op with the random state that it had, or raise RunError."""
    if op.random_state is None:
        return _invoke(lambda: _apply(op, values))
    with same_random_state():
        torch.set_rng_state(op.random_state)
        return _invoke(lambda: _apply(op, values))


def without_each_option(
    call: Call, fetch: Callable[[str], Any]
) -> Iterator[tuple[Argument, dict[str, Any]]]:
    """Repeat a call with each optional argument left at its default; yield the results."""
    values = {slot.name: fetch(slot.name) for slot in flat(call.template, Slot)}

    def run(template: Any) -> Any:
        args, kwargs = mapped(template, Slot, lambda slot: _tensor(slot, values, copy=True))
        return call.func(*args, **kwargs)

    for argument, rest in _omissions(call.func, *call.template):
        try:
            with same_random_state(), warnings.catch_warnings(action="ignore"):
                results = _invoke(partial(run, rest))
        except RunError:
            continue  # the call cannot do without it
        yield argument, dict(zip(call.results, results, strict=False))


def write_through_view(layers: list[tuple[torch.Tensor, Geometry]], target: Geometry) -> Any:
    """Lay tensors into fresh memory in turn, and read it as `target` does."""
    size = max(target.end, *(geometry.end for _, geometry in layers))
    memory = torch.zeros(-(-size // 16) * 16, dtype=torch.uint8, device=layers[0][0].device)
    for tensor, geometry in layers:
        # An expanded tensor overlaps itself, and may only be written where it does not.
        once = tuple(slice(None) if step else slice(1) for step in geometry.stride)
        geometry.view(memory)[once].copy_(tensor[once])
    return target.view(memory)


def _omissions(func: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[tuple[Argument, Any]]:
    empty = inspect.Parameter.empty
    try:
        specs = list(inspect.signature(func).parameters.values())
    except (TypeError, ValueError):
        specs = []  # a builtin: only its keywords can be named
    defaults = {spec.name: spec.default for spec in specs}
    for name, value in kwargs.items():
        if value is not defaults.get(name, empty):
            rest = {key: other for key, other in kwargs.items() if key != name}
            yield Argument(name, value, defaults.get(name, empty)), (args, rest)
    for at, (spec, value) in enumerate(zip(specs, args, strict=False)):
        if spec.default is not empty and value is not spec.default:
            changed = (*args[:at], spec.default, *args[at + 1 :])
            yield Argument(spec.name, value, spec.default), (changed, kwargs)


def _invoke(run: Callable[[], Any]) -> list[Any]:
    try:
        with torch.no_grad():
            return [to_numpy(tensor) for tensor in flat(run(), torch.Tensor)]
    except Exception as error:
        raise RunError(first_line(error)) from error


def _tensor(slot: Slot, values: Mapping[str, Any], *, copy: bool) -> Any:
    value = values[slot.name]
    if not isinstance(value, np.ndarray):
        return value
    return to_torch(value).to(slot.device, copy=copy)


def _apply(op: EagerOp, values: Mapping[str, Any]) -> Any:
    def tensor(slot: Slot) -> Any:
        made = _tensor(slot, values, copy=slot.name in op.written)
        return (made, slot.geometry) if op.func is write_through_view else made

    args, kwargs = mapped(op.template, Slot, tensor)
    # A value that comes from the other side need not lie in memory as the recorded one did.
    if op.kind in ("view", "_unsafe_view") and not isinstance(args[1], torch.dtype):
        return args[0].reshape(args[1])
    if op.kind.startswith("as_strided"):
        geometry = op.template[0][0].geometry
        args = (write_through_view([(args[0], geometry)], geometry), *args[1:])
    if op.kind == "view_as_complex":
        args = (args[0].contiguous(),)
    return op.func(*args, **kwargs)
