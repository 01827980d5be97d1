"""Checks the user's values against a graph's inputs, and corrects mistakes that lose nothing."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper

from divergence.errors import DivergenceError
from divergence.graph.arrays import dtype_of
from divergence.graph.model import Model
from divergence.numerics.dtypes import Array, as_real_pairs, as_text, family


def signature(value: onnx.ValueInfoProto) -> tuple[np.dtype[Any] | None, list[int | str] | None]:
    """Return a tensor input's type and axes. An axis that is not fixed is a name."""
    tensor = value.type.tensor_type
    if not tensor.elem_type:
        return None, None
    dtype = dtype_of(tensor.elem_type)
    if not tensor.HasField("shape"):
        return dtype, None
    return dtype, [_extent(axis) for axis in tensor.shape.dim]


def _extent(axis: onnx.TensorShapeProto.Dimension) -> int | str:
    is_fixed = axis.HasField("dim_value") and axis.dim_value >= 0
    return axis.dim_value if is_fixed else axis.dim_param or "?"


def listing(model: Model) -> str:
    return ", ".join(f"{value.name!r} {_declared(value)}" for value in model.inputs) or "nothing"


def fits(value: onnx.ValueInfoProto, given: Any) -> bool:
    dtype, axes = signature(value)
    has_its_type = dtype is not None and str(getattr(given, "dtype", "")) == f"torch.{dtype}"
    if has_its_type and axes is not None:  # which spares a copy from its device
        return _shape_fits(tuple(given.shape), axes)
    try:
        conform(value, given, [])
    except DivergenceError:
        return False
    return True


def by_name(model: Model, given: Mapping[str, Any], notes: list[str]) -> dict[str, Any]:
    """Return checked feeds. An initializer that is also an input may be overridden."""
    declared = {value.name: value for value in model.skeleton.graph.input}
    required = [value.name for value in model.inputs if not value.type.HasField("optional_type")]
    missing = [name for name in required if name not in given]
    extra = [name for name in given if name not in declared]
    if missing or extra:
        problems = [f"Input {name!r} is missing." for name in missing[:5]]
        problems += [f"The graph has no input {name!r}." for name in extra[:5]]
        raise DivergenceError(f"{' '.join(problems)} Pass exactly: {listing(model)}.")
    feeds: dict[str, Any] = {value.name: None for value in model.inputs}
    for name, value in given.items():
        try:
            feeds[name] = conform(declared[name], value, notes)
        except DivergenceError:
            _refuse_swapped(name, given, declared)
            raise
    return feeds


def _refuse_swapped(
    name: str, given: Mapping[str, Any], declared: Mapping[str, onnx.ValueInfoProto]
) -> None:
    """Raise if an input that does not fit and another one would each fit the other's place."""
    for other, value in given.items():
        if fits(declared[other], value):
            continue
        if fits(declared[name], value) and fits(declared[other], given[name]):
            raise DivergenceError(
                f"Inputs {name!r} and {other!r} seem to be swapped: the graph takes "
                f"{_declared(declared[name])} and {_declared(declared[other])}, and each got what "
                "fits the other. Check their order."
            ) from None


def conform(value: onnx.ValueInfoProto, given: Any, notes: list[str]) -> Any:
    """Convert `given` to the form that a graph input declares, or raise with what is wrong."""
    kind = value.type.WhichOneof("value")
    if kind == "optional_type":
        inner = helper.make_value_info(value.name, value.type.optional_type.elem_type)
        return None if given is None else conform(inner, given, notes)
    if kind == "sequence_type":
        if not isinstance(given, list | tuple):
            raise DivergenceError(f"Input {value.name!r} is a sequence. Pass a list of arrays.")
        inner = helper.make_value_info(value.name, value.type.sequence_type.elem_type)
        return [conform(inner, item, notes) for item in given]
    dtype, axes = signature(value)
    if dtype is None:
        return given
    array = as_array(value.name, given, notes)
    array = array if dtype.kind == "c" else as_real_pairs(array)
    typed = isinstance(given, np.ndarray) or hasattr(given, "detach")
    if axes is not None and not _shape_fits(array.shape, axes):
        raise DivergenceError(
            f"Input {value.name!r} has shape {list(array.shape)}, but the graph takes "
            f"{_declared(value)}. {_shape_advice(array.shape, axes)}"
        )
    if not array.flags.c_contiguous:
        notes.append(f"Input {value.name!r} is not contiguous; a contiguous copy was fed.")
    if family(array.dtype) == family(dtype) == "text":
        return _decoded(value.name, array)
    if array.dtype != dtype:
        converted = _convert(value.name, array, dtype, typed)
        if typed:
            notes.append(f"Input {value.name!r} was converted from {array.dtype} to {dtype}.")
        array = converted
    return np.asarray(array, order="C")


def _declared(value: onnx.ValueInfoProto) -> str:
    dtype, axes = signature(value)
    if dtype is None:
        return f"({value.type.WhichOneof('value')})"
    return f"{dtype}[{', '.join(map(str, axes))}]" if axes is not None else str(dtype)


def as_array(name: str, given: Any, notes: list[str]) -> Array:
    if hasattr(given, "detach"):
        if given.requires_grad:
            notes.append(f"Input {name!r} requires grad; a detached copy was used.")
        if given.is_meta:
            raise DivergenceError(f"Input {name!r} is on the meta device, which has no values.")
        given = given.detach().cpu().to_dense().resolve_conj()
        dtype = str(given.dtype).removeprefix("torch.")
        narrow = dtype.startswith(("bfloat", "float8"))
        return np.asarray(given.float().numpy().astype(dtype) if narrow else given.numpy())
    try:
        array = np.asarray(given)
    except ValueError:
        array = np.asarray(None)
    if array.dtype == object and not all(isinstance(item, str | bytes) for item in array.flat):
        raise DivergenceError(f"Input {name!r} is {type(given).__name__}. Pass an array or tensor.")
    return array


def _decoded(name: str, array: Array) -> Array:
    try:
        return as_text(array)
    except UnicodeDecodeError as error:
        raise DivergenceError(
            f"Input {name!r} has bytes that are not UTF-8. Decode them."
        ) from error


def _convert(name: str, array: Array, dtype: np.dtype[Any], typed: bool) -> Array:
    have, want = family(array.dtype), family(dtype)
    # A Python number has no type of its own, so 2 may stand for 2.0.
    is_number = not typed and (have, want) == ("int", "float")
    if is_number or (have == want and array.dtype.kind != "c"):
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
        if want == "float":
            kept = np.array_equal(np.isfinite(converted), np.isfinite(array))
        else:
            kept = np.array_equal(converted, array)
        if kept:
            return converted
        raise DivergenceError(f"Input {name!r} has values that do not fit in {dtype}. Rescale it.")
    raise DivergenceError(
        f"Input {name!r} is {array.dtype}, but the graph takes {dtype}. Convert it, or check the "
        "order of the inputs."
    )


def _shape_fits(shape: tuple[int, ...], axes: list[int | str]) -> bool:
    return len(shape) == len(axes) and all(
        isinstance(axis, str) or axis == extent for axis, extent in zip(axes, shape, strict=True)
    )


def _shape_advice(shape: tuple[int, ...], axes: list[int | str]) -> str:
    if _shape_fits(shape, axes[1:]):
        return "The batch axis seems to be missing: add it with x[None]."
    if len(shape) >= 3:
        if _shape_fits((*shape[:-3], shape[-1], *shape[-3:-1]), axes[-len(shape) :]):
            batch = " and add the batch axis" if len(shape) < len(axes) else ""
            return f"It looks channels last: move the channels before height and width{batch}."
        if _shape_fits((*shape[:-3], *shape[-2:], shape[-3]), axes):
            return "The graph looks channels last: move the channels to the end."
    return "Pass that shape, or export the model with dynamic axes."
