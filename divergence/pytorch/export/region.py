"""Exports a few recorded ops as a model of their own, to patch a graph that lacks them."""

import io
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

import numpy as np
import torch

from divergence.errors import RunError
from divergence.numerics.dtypes import Array
from divergence.pytorch.fork import can_fork, in_fork
from divergence.pytorch.tensors import to_torch
from divergence.pytorch.tracing.ops import EagerOp, Geometry, Slot, flat, mapped
from divergence.pytorch.tracing.rerun import write_through_view
from divergence.safety import ignoring_warnings

_NEWEST_OPSET = 20  # that the TorchScript exporter writes; the other takes seconds to import
_SECONDS = 120

Values = dict[str, torch.Tensor]


def export_ops(
    ops: Sequence[EagerOp],
    inputs: Mapping[str, Array],
    stored: Mapping[str, Array],
    outputs: Sequence[str],
    opset: int,
) -> bytes:
    """Return a serialised model whose inputs and outputs keep their names."""
    if not can_fork():  # the exporter keeps global state, and may crash
        raise RunError("there is no fork to export in")
    weights = {name: to_torch(value) for name, value in stored.items()}

    class Replay(torch.nn.Module):
        def forward(self, *given: torch.Tensor) -> list[torch.Tensor]:
            values = weights | dict(zip(inputs, given, strict=True))
            for _, group in groupby(ops, key=lambda op: op.call or op):
                _replay(list(group), values)
            return [values[name] for name in outputs]

    def exported(open_axes: dict[str, list[int]]) -> bytes:
        file: Any = io.BytesIO()
        torch.onnx.export(
            Replay().eval(),
            tuple(map(to_torch, inputs.values())),
            file,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes=open_axes,
            opset_version=min(opset, _NEWEST_OPSET),
            dynamo=False,
        )
        return bytes(file.getvalue())

    def for_any_size() -> bytes:
        with ignoring_warnings():
            with suppress(RuntimeError):  # a norm needs to know its channels
                return exported({name: list(range(value.ndim)) for name, value in inputs.items()})
            return exported({})

    return bytes(in_fork(for_any_size, _SECONDS))


def _replay(ops: list[EagerOp], values: Values) -> None:
    """Make one call again, as the user wrote it. One that writes in place is made op by op.

    The exporter knows the functions that users call, and not all of the ops inside them.
    """
    call = ops[0].call
    # A norm counts as writing to its statistics, which in eval mode it does not.
    writes = [op for op in ops if op.written and "batch_norm" not in op.op_type]
    is_pure = not writes and not any(op.func is write_through_view for op in ops)
    if call and call.name in ("view", "reshape") and (sizes := ops[-1].argument("size")):
        values[ops[-1].outputs[0]] = _reshaped(values[ops[0].inputs[0]], sizes)
        return
    if call and is_pure and all(slot.name in values for slot in flat(call.template, Slot)):
        func = _instance_norm if call.func is torch.nn.functional.instance_norm else call.func
        results = _run(func, call.template, values, frozenset())
        values.update(zip(call.results, results, strict=True))
        values.setdefault(ops[-1].outputs[0], results[0])  # which may be only a view of that
        return
    for op in ops:
        if op.func is write_through_view:
            layers, target = op.template[0]
            results = [_written(layers, target, values)]
        elif op.op_type == "copy_":
            old, new = (values[op.tensors()[key]] for key in ("self", "src"))
            results = [new.to(old.dtype).expand_as(old)]
        else:
            results = _run(op.func, op.template, values, op.written)
        values.update(zip(op.outputs, results, strict=True))


def _reshaped(x: torch.Tensor, sizes: Sequence[int]) -> torch.Tensor:
    """Reshape `x`, reading each unchanged axis's size at run time.

    An axis such as the batch then stays dynamic in the export.
    """
    kept = [at for at, size in enumerate(sizes[: x.dim()]) if size == int(x.size(at))]
    return x.reshape([x.size(at) if at in kept else size for at, size in enumerate(sizes)])


def _instance_norm(x: torch.Tensor, *, use_input_stats: bool, **given: Any) -> torch.Tensor:
    """Run an instance norm, as a batch norm if it uses stored statistics.

    ONNX's InstanceNormalization has no input for those statistics.
    """
    if use_input_stats:
        return torch.nn.functional.instance_norm(x, **given)
    return torch.nn.functional.batch_norm(x, **given)


def _run(func: Any, template: Any, values: Values, written: frozenset[str]) -> list[torch.Tensor]:
    def tensor(slot: Slot) -> torch.Tensor:
        return values[slot.name].clone() if slot.name in written else values[slot.name]

    on_cpu = mapped(template, torch.device, lambda _: torch.device("cpu"))
    args, kwargs = mapped(on_cpu, Slot, tensor)
    return flat(func(*args, **kwargs), torch.Tensor)


def _written(layers: list[Slot], target: Geometry, values: Values) -> torch.Tensor:
    """Replay writes through views: as slice assignments if possible, or else as a gather.

    Slices are preferred because they also suit inputs of other sizes.
    """
    base, *views = layers
    slices = [_as_slices(each.geometry, target) if each.geometry else None for each in views]
    if base.geometry != target or None in slices:
        return _gathered(layers, target, values)
    result = values[base.name].clone()
    for view, index in zip(views, slices, strict=True):
        result[index] = values[view.name]
    return result


def _as_slices(view: Geometry, base: Geometry) -> tuple[slice | int, ...] | None:
    """Return the index that takes a view from its base, if there is one."""
    places, wanted = _places(base), _places(view)
    corners = [np.argwhere(places == at) for at in wanted.ravel()[:: max(wanted.size - 1, 1)]]
    if not corners or any(len(each) != 1 for each in corners):
        return None
    index: list[slice | int] = []
    for first, last, size in zip(corners[0][0], corners[-1][0], base.shape, strict=True):
        index.append(slice(int(first) or None, None if last + 1 == size else int(last) + 1))
    for axis in reversed(range(len(index))):  # the axes that the view selects from
        part = places[tuple(index)]
        if part.ndim > wanted.ndim and corners[0][0][axis] == corners[-1][0][axis]:
            index[axis] = int(corners[0][0][axis])
    return tuple(index) if np.array_equal(places[tuple(index)], wanted) else None


def _gathered(layers: list[Slot], target: Geometry, values: Values) -> torch.Tensor:
    """Express writes through views as a gather: each element comes from its last writer."""
    geometries = [each.geometry for each in layers if each.geometry]
    memory = np.zeros(
        max(each.end // each.dtype.itemsize for each in [target, *geometries]), np.int64
    )
    start = 0
    for each in geometries:
        places = _places(each)
        memory[places] = start + np.arange(places.size).reshape(places.shape)
        start += places.size
    elements = torch.cat([values[each.name].reshape(-1) for each in layers])
    return elements[torch.from_numpy(np.asarray(memory[_places(target)]))]


def _places(geometry: Geometry) -> Array:
    """Return where each element of a tensor lies in its memory."""
    steps = np.reshape(geometry.stride, (-1, *[1] * len(geometry.shape)))
    return np.asarray(geometry.offset + (np.indices(geometry.shape) * steps).sum(0), np.int64)
