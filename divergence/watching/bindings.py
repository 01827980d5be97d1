"""Reads and writes the buffers of an IO binding.

The runtime does not give a binding's inputs back, so they are noted as they are bound. A buffer on
any device is read by binding it as an output of a spare binding, which can copy its outputs.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import wraps
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from onnx import helper

from divergence.numerics.dtypes import Array
from divergence.watching.patches import Replacement

_BINDS_INPUT = ("bind_cpu_input", "bind_input", "bind_ortvalue_input")
_BINDS_OUTPUT = ("bind_output", "bind_ortvalue_output")


@dataclass
class _Noted:
    """What has been bound while something watched."""

    inputs: dict[str, dict[str, Any]] = field(default_factory=dict)  # each call's other arguments
    outputs: dict[str, None] = field(default_factory=dict)


_noted: WeakKeyDictionary[Any, _Noted] = WeakKeyDictionary()


def read_inputs(session: Any, binding: Any) -> dict[str, Array]:
    """Return the inputs that can be read. A bare pointer that was bound earlier cannot."""
    given: dict[str, dict[str, Any]] = {}
    for name, array in getattr(binding, "_numpy_obj_references", {}).items():
        given[name] = {"arr_on_cpu": array}
    for name, value in getattr(binding, "_bound_inputs", {}).items():
        if value is not None:
            given[name] = {"ortvalue": value}
    given |= _noted.get(binding, _Noted()).inputs

    found = {}
    for name, arguments in given.items():
        with suppress(Exception):  # a sequence, or a type that numpy lacks: it counts as unread
            found[name] = _read_bound(session, arguments)
    return found


def output_buffers(session: Any, binding: Any) -> dict[str, Any]:
    """Return each output's native OrtValue. The runtime lists them in the order of binding."""
    buffers = binding._iobinding.get_outputs()
    orders = (
        list(getattr(binding, "_bound_outputs", ())),
        list(_noted.get(binding, _Noted()).outputs),
        [each.name for each in session.get_outputs()],
    )
    names = next((each for each in orders if len(each) == len(buffers)), [])
    return {name: buffers[at] for at, name in enumerate(names)}


def read_values(session: Any, buffers: Mapping[str, Any]) -> dict[str, Array]:
    """Return the arrays of those native OrtValues that are tensors."""
    return {name: _read(session, each) for name, each in buffers.items() if each.is_tensor()}


def write(session: Any, buffer: Any, value: Array) -> None:
    """Write a value into a native OrtValue. If their shapes differ, align them at their ends."""
    content = np.array(_read(session, buffer), order="C")
    if content.ndim == value.ndim and content.size and value.size:
        ends = tuple(
            slice(-min(sizes), None) for sizes in zip(content.shape, value.shape, strict=True)
        )
        content[ends] = value[ends]
        buffer.update_inplace(content)


def _read_bound(session: Any, arguments: dict[str, Any]) -> Array:
    if "arr_on_cpu" in arguments:
        return np.asarray(arguments["arr_on_cpu"])
    if "ortvalue" in arguments:
        return _read(session, arguments["ortvalue"]._ortvalue)
    if not all(arguments["shape"]):  # an empty tensor may have no address
        return np.empty(arguments["shape"], _numpy_type(arguments["element_type"]))
    spare = session.io_binding()
    spare.bind_output(_any_output(session), **arguments)
    return np.asarray(spare.copy_outputs_to_cpu()[0])


def _read(session: Any, buffer: Any) -> Array:
    if buffer.device_name().lower() == "cpu":
        return np.asarray(buffer.numpy())
    spare = session.io_binding()._iobinding
    spare.bind_ortvalue_output(_any_output(session), buffer)
    return np.asarray(spare.copy_outputs_to_cpu()[0])


def _any_output(session: Any) -> str:
    numeric = [each for each in session.get_outputs() if each.type.startswith("tensor")]
    return str(next(each.name for each in numeric if "string" not in each.type))


def _numpy_type(element_type: Any) -> Any:
    if isinstance(element_type, int):
        return helper.tensor_dtype_to_np_dtype(element_type)
    return element_type


def _noting(method: Callable[..., Any]) -> Callable[..., Any]:
    parameters = list(inspect.signature(method).parameters)[1:]

    @wraps(method)
    def watched(binding: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(binding, *args, **kwargs)
        noted = _noted.setdefault(binding, _Noted())
        arguments = dict(zip(parameters, args, strict=False)) | kwargs
        if method.__name__ in _BINDS_INPUT:
            noted.inputs[arguments.pop("name")] = arguments
        elif method.__name__ in _BINDS_OUTPUT:
            noted.outputs[arguments["name"]] = None
        elif method.__name__ == "clear_binding_inputs":
            noted.inputs.clear()
        else:
            noted.outputs.clear()
        return result

    return watched


def replacements() -> Iterator[Replacement]:
    _noted.clear()  # a pointer may have been bound anew, and freed, while nothing watched
    binding = import_module("onnxruntime").IOBinding
    for name in (*_BINDS_INPUT, *_BINDS_OUTPUT, "clear_binding_inputs", "clear_binding_outputs"):
        yield binding, name, _noting(getattr(binding, name))
