"""Gives a runtime's results the shapes and types that the model has for them."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np

from divergence.backends.backend import Runner, run_model, try_loading
from divergence.backends.feeds import signature
from divergence.backends.ort.backend import PLAIN_CPU
from divergence.backends.storage import in_shape, in_type, narrowed_to, with_open_rows
from divergence.graph.model import Model, open_sized
from divergence.numerics.arithmetic import Precision
from divergence.numerics.dtypes import Array


def as_declared(model: Model, runner: Runner, on_narrow: Callable[[Precision], None]) -> Runner:
    """Wrap a runner so that its results get the shapes and types that the model declares.

    A runtime may return flat buffers, int32 for int64, or 16-bit floats for 32-bit ones.
    `on_narrow` is called in the last case, since those results are rounded.
    """
    on_cpu = cache(lambda: try_loading(model, PLAIN_CPU, part=True))

    def run(feeds: Mapping[str, Any]) -> list[Any]:
        results = dict(zip(model.outputs, runner(feeds), strict=True))
        ours = cache(lambda: run_model(model, on_cpu(), dict(feeds)))
        for name, value in results.items():
            if not isinstance(value, np.ndarray):
                continue
            dtype, axes = signature(model.types[name]) if name in model.types else (None, None)
            if not _is_as_declared(value, axes) and isinstance(like := ours()[name], np.ndarray):
                dtype, value = like.dtype, _shaped(model, name, value, like.shape)
            if precision := narrowed_to(value.dtype, dtype):
                on_narrow(precision)
            results[name] = value if dtype is None else in_type(value, dtype)
        return [results[name] for name in model.outputs]

    return run


def _is_as_declared(value: Array, axes: list[int | str] | None) -> bool:
    if axes is None or len(axes) != value.ndim:
        return False
    return all(isinstance(a, str) or a == size for a, size in zip(axes, value.shape, strict=True))


def _shaped(model: Model, name: str, value: Array, shape: tuple[int, ...]) -> Array:
    value = in_shape(value, shape)
    has_other_rows = value.ndim < len(shape) and name in open_sized(model)
    rows = with_open_rows(value, shape) if has_other_rows else None
    return value if rows is None else rows
