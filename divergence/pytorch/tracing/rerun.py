"""Runs a recorded op or call again, on other values."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, cast

import torch

from divergence.errors import DivergenceError, RunError, first_line
from divergence.numerics.fingerprint import Fingerprint
from divergence.numerics.handle import is_tensor, on_host
from divergence.program.program import Call, Fetch
from divergence.pytorch.backup import once_each
from divergence.pytorch.fork import can_fork, in_fork
from divergence.pytorch.handles import as_tensor, held
from divergence.pytorch.tensors import as_compared, out_of_memory
from divergence.pytorch.tracing.ops import (
    Argument,
    EagerOp,
    Geometry,
    Slot,
    flat,
    mapped,
    own_generators,
)
from divergence.pytorch.tracing.validation import is_public, is_safe
from divergence.random_state import same_random_state
from divergence.safety import ignoring_warnings

_FORK_SECONDS = 120


def run_op(
    op: EagerOp, values: Mapping[str, Any], recorded: Mapping[str, Fingerprint]
) -> list[Any]:
    """Run an op with the random state that it had, or raise RunError."""
    if not is_safe(op, values, recorded):
        copies = {name: on_host(value) for name, value in values.items()}  # a fork has no device
        return _isolated(op.op_type, partial(_apply, op, copies))
    if op.random_state is None:
        return _invoke(partial(_apply, op, values))
    with same_random_state():
        op.random_state.restore()
        return _invoke(partial(_apply, op, values))


def _isolated(name: str, run: Callable[..., Any]) -> list[Any]:
    """Run what may crash in a fork, and so on the CPU. With no fork, only a public op is tried."""
    if not can_fork():
        if not is_public(name):
            raise RunError(f"{name} cannot safely be run with other arguments")
        with same_random_state():
            return _invoke(partial(run, device="cpu"))

    def attempt() -> list[Any] | DivergenceError:
        try:
            return _invoke(partial(run, device="cpu"))
        except DivergenceError as error:
            return error

    if isinstance(results := in_fork(attempt, _FORK_SECONDS), DivergenceError):
        raise results
    return cast("list[Any]", results)


def without_each_option(call: Call, fetch: Fetch) -> Iterator[tuple[Argument, dict[str, Any]]]:
    """Repeat a call with each optional argument left at its default; yield the results."""
    values = {slot.name: fetch(slot.name) for slot in flat(call.template, Slot)}

    def run(template: Any, device: str) -> Any:
        args, kwargs = mapped(
            own_generators(template), Slot, lambda slot: _tensor(slot, values, device, copy=True)
        )
        return call.func(*args, **kwargs)

    for argument, rest in _omissions(call.func, *call.template):
        try:
            with ignoring_warnings():
                results = _isolated(call.name, partial(run, rest))
        except RunError:
            continue  # the call cannot do without it
        yield argument, dict(zip(call.results, results, strict=False))


def write_through_view(layers: list[tuple[torch.Tensor, Geometry]], target: Geometry) -> Any:
    """Write each tensor into fresh memory with its geometry, in turn; return the `target` view."""
    size = max(target.end, *(geometry.end for _, geometry in layers))
    memory = torch.zeros(-(-size // 16) * 16, dtype=torch.uint8, device=layers[0][0].device)
    for tensor, geometry in layers:
        once = once_each(geometry.stride)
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
            return [held(as_compared(tensor)) for tensor in flat(run(), torch.Tensor)]
    except torch.OutOfMemoryError as error:
        raise out_of_memory(error) from error
    except Exception as error:
        raise RunError(first_line(error)) from error


def _tensor(slot: Slot, values: Mapping[str, Any], device: str | None, *, copy: bool) -> Any:
    value = values[slot.name]
    if not is_tensor(value):
        return value
    tensor = as_tensor(value).to(device or slot.device, copy=copy)
    if slot.scaling:
        return torch.quantize_per_tensor(tensor, *slot.scaling)
    is_pairs = slot.geometry and slot.geometry.dtype.is_complex and not tensor.is_complex()
    return torch.view_as_complex(tensor.contiguous()) if is_pairs else tensor


def _apply(op: EagerOp, values: Mapping[str, Any], device: str | None = None) -> Any:
    def tensor(slot: Slot) -> Any:
        made = _tensor(slot, values, device, copy=slot.name in op.written)
        return (made, slot.geometry) if op.func is write_through_view else made

    template = own_generators(op.template) if op.random_state else op.template
    args, kwargs = mapped(template, Slot, tensor)
    # A value that comes from the other side need not lie in memory as the recorded one did.
    if op.op_type in ("view", "_unsafe_view") and not isinstance(args[1], torch.dtype):
        return args[0].reshape(args[1])
    if op.op_type.startswith("as_strided"):
        geometry = op.template[0][0].geometry
        args = (write_through_view([(args[0], geometry)], geometry), *args[1:])
    if op.op_type == "view_as_complex":
        args = (args[0].contiguous(),)
    return op.func(*args, **kwargs)
