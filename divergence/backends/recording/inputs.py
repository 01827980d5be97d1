"""Gives a recording's own inputs their shapes and types, from what the graph declares."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx

from divergence.backends.feeds import signature
from divergence.backends.ort.backend import PLAIN_CPU
from divergence.backends.program import OnnxProgram
from divergence.backends.recording.values import (
    ALIKE,
    OTHER_TYPES,
    ByteOrderError,
    Recorded,
    shows_byte_order,
)
from divergence.backends.storage import in_type
from divergence.errors import DivergenceError
from divergence.graph.model import Model
from divergence.numerics.compare import compare
from divergence.numerics.dtypes import Array, family, is_float
from divergence.numerics.tolerances import FLOAT32_TOLERANCE, MOST_OF
from divergence.program.evaluator import Evaluator
from divergence.report.text import listed
from divergence.safety import attempt


def recorded_inputs(recorded: Recorded, model: Model) -> dict[str, Any]:
    if missing := [repr(each.name) for each in model.inputs if each.name not in recorded]:
        raise DivergenceError(
            f"The recording lacks the input {listed(missing, 4)}. Pass the inputs that it was "
            "made with, or record them too."
        )
    return {each.name: _input(recorded, each) for each in model.inputs}


def with_raw_type(recorded: Recorded, model: Model) -> Recorded:
    """Work out which float type the raw files hold, if the recording has all the inputs.

    Where an axis is dynamic, bytes of another type also fit, as another number of rows. So each
    type is tried, and judged by how near the model then comes to the first recorded value. A file
    that was cut in half fits another type too. So a type is accepted only if that first value is
    near, or is itself a raw file of that type's size.
    """
    if not recorded.raw or not all(each.name in recorded for each in model.inputs):
        return recorded
    best, least = recorded, _first_value(recorded, model).error
    for dtype in (None, *OTHER_TYPES["float"]):
        if least <= FLOAT32_TOLERANCE:
            break
        other = replace(recorded, raw_floats=dtype)
        error, has_that_type = _first_value(other, model)
        if error < MOST_OF * least and (error <= ALIKE or has_that_type):
            best, least = other, error
    if least > ALIKE:
        _refuse_big_endian_inputs(recorded, model)
    return best


def _refuse_big_endian_inputs(recorded: Recorded, model: Model) -> None:
    """Raise if the raw inputs give the first recorded value once their bytes are reversed."""
    swapped = replace(recorded, swaps_inputs=True)
    inputs = attempt(lambda: recorded_inputs(swapped, model)) or {}
    telling = [name for name in inputs if name in recorded.raw and shows_byte_order(inputs[name])]
    # A correct size or loop count becomes huge when byte-swapped, and must not be run.
    may_be_right = telling and not any(_is_smaller_reversed(inputs[name]) for name in telling)
    if may_be_right and _first_value(swapped, model).error <= ALIKE:
        raise ByteOrderError.about(recorded.place_of(telling[0]))


def _is_smaller_reversed(value: Array) -> bool:
    other = value.byteswap()
    return shows_byte_order(other) and bool(np.abs(other).max() < np.abs(value).max())


class _Fit(NamedTuple):
    error: float = math.inf
    has_raw_type: bool = False  # it is raw too, with as many bytes as `raw_floats` makes it


def _first_value(recorded: Recorded, model: Model) -> _Fit:
    """Run the model on the recorded inputs, and compare it at the first recorded node result."""
    try:
        program = OnnxProgram(model, PLAIN_CPU, recorded_inputs(recorded, model), model.outputs)
        made = (name for op in program.working(program.ops) for name in op.outputs)
        if (name := next(filter(recorded.__contains__, made), None)) is None:
            return _Fit()
        ours = Evaluator(program, keep=0).get(name)
        error = compare(ours, recorded.read(name, ours)).relative_rms
    except ByteOrderError:
        raise
    except DivergenceError:
        return _Fit()
    if name not in recorded.raw or not is_float(ours):
        return _Fit(error)
    dtype = ours.dtype if recorded.raw_floats is None else recorded.raw_floats
    return _Fit(error, recorded.read(name).size == ours.size * dtype.itemsize)


def _input(recorded: Recorded, declared: onnx.ValueInfoProto) -> Array:
    name, (dtype, axes) = declared.name, signature(declared)
    value = stored = recorded.read(name)
    if dtype is None or recorded.is_of_this_model:
        return value
    try:
        if name in recorded.raw:
            other = recorded.raw_floats if family(dtype) == "float" else None
            value = value.view(dtype if other is None else other)
            value = value.byteswap() if recorded.swaps_inputs else value
        if axes is not None and (name in recorded.raw or value.ndim != len(axes)):
            value = _with_axes(value, axes)
    except ValueError:
        has = f"{stored.size} bytes" if name in recorded.raw else f"shape {list(stored.shape)}"
        raise DivergenceError(
            f"The recorded input {recorded.place_of(name)} should be {dtype}{axes}, which cannot "
            f"be made of its {has}. Check that it is whole, or give your own inputs too."
        ) from None
    return in_type(value, dtype)


def _with_axes(value: Array, axes: list[int | str]) -> Array:
    """Reshape a value to the declared axes, or add the batch axis if that is all it lacks.

    Raise ValueError if its size does not fit, or if the reshape has several dynamic axes.
    """
    sizes = zip(value.shape, axes[1:], strict=False)
    fits_rest = all(isinstance(axis, str) or size == axis for size, axis in sizes)
    if value.ndim + 1 == len(axes) > 2 and fits_rest:
        return value[None]
    return value.reshape([each if isinstance(each, int) else -1 for each in axes])
