"""Makes another sample like the user's, to check that a fix works on more than one input."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from divergence.comparison.sample_run import SampleRun
from divergence.comparison.variants import Variant
from divergence.graph.model import Axis, dynamic_axes
from divergence.numerics.dtypes import Array, as_wide, family, is_float, is_whole

_FEW = 4  # values; a smaller input is likelier a setting, such as a size or a scale, than data
_AXES = 3  # that are tried one at a time, if they cannot all change together


def second_samples(run: SampleRun, *, resize: bool) -> Iterator[tuple[Any, Any]]:
    """Yield each side's inputs for samples with other values, the most different first.

    A model may refuse any of them. With `resize`, they also have other sizes along dynamic axes.
    """
    at = 1 if run.candidate.is_graph else 0
    variant = (run.reference, run.candidate)[at]
    # A mask over the outputs was made for these sizes and these tokens.
    free = not run.acceptance.masks
    if not resize:
        for move_integers in dict.fromkeys((free, False)):
            values = _other_values(variant.inputs, move_integers)
            if any(values[name] is not value for name, value in variant.inputs.items()):
                yield _sample(run, at, values)
    elif variant.model and free:
        for sizes in _resizings(variant.inputs, dynamic_axes(variant.model)):
            yield _sample(run, at, resized(_other_values(variant.inputs, free), sizes))


def _resizings(inputs: Mapping[str, Any], groups: list[list[Axis]]) -> Iterator[dict[Axis, int]]:
    """Yield new sizes for all the groups of dynamic axes together, and then for a few alone."""
    each_group, together = [], {}
    for axes in groups:
        if all(getattr(inputs.get(name), "size", 0) for name, _ in axes):
            sizes = {(name, at): _next_size(inputs[name].shape[at]) for name, at in axes}
            each_group.append(sizes)
            together.update(sizes)
    if each_group:
        yield together
    if len(each_group) > 1:
        yield from each_group[:_AXES]


def other_sizes(now: int) -> list[int]:
    """Return other sizes for an axis, on either side of likely thresholds and remainders."""
    sizes = [now - 1, now // 2, now + 1, 2 * now, now - 2, now - 3, now // 4, 1] if now else []
    return [size for size in dict.fromkeys(sizes) if 0 < size != now]


def _next_size(now: int) -> int:
    return next(size for size in other_sizes(now) if size > 1)  # one is often a case of its own


def resized(inputs: Mapping[str, Any], sizes: Mapping[Axis, int]) -> dict[str, Any]:
    """Cut or repeat the sample's own data, so that ids and masks stay valid."""
    inputs = dict(inputs)
    for (name, at), size in sizes.items():
        inputs[name] = inputs[name].take(range(size), at, mode="wrap")
    return inputs


def _other_values(inputs: Mapping[str, Any], move_integers: bool) -> dict[str, Any]:
    arrays = {name: v for name, v in inputs.items() if isinstance(v, np.ndarray) and v.size}
    numbers = {name: v for name, v in arrays.items() if family(v.dtype) in ("float", "int")}
    # Masks have two values, and must keep to the data that they mask.
    data = {name: v for name, v in numbers.items() if v.size > _FEW and _has_three_values(v)}
    changed = {name: _moved(v) for name, v in data.items() if is_float(v) or move_integers}
    if not data:  # such as all zeros, or a few numbers
        rng = np.random.default_rng(0)
        floats = {name: v for name, v in numbers.items() if is_float(v)}
        changed = {
            n: np.asarray(v + rng.uniform(0.1, 0.3, v.shape)).astype(v.dtype)
            for n, v in floats.items()
        }
    return {**inputs, **changed}


def _has_three_values(value: Array) -> bool:
    wide = as_wide(value)
    return bool(((wide != wide.min()) & (wide != wide.max())).any())


def _moved(value: Array) -> Array:
    """Rotate the values and shrink each a little, which keeps their signs and their range."""
    axis = int(np.argmax(value.shape))
    value = np.roll(value, value.shape[axis] // 3 or 1, axis)
    dtype = value.dtype
    if family(dtype) != "float" or is_whole(value).all():
        return value
    factors = np.random.default_rng(0).uniform(0.7, 1.0, value.shape)
    return np.asarray(value * np.asarray(factors, np.float32)).astype(dtype)


def _sample(run: SampleRun, at: int, values: dict[str, Any]) -> tuple[Any, Any]:
    """Give one side's new inputs to both."""
    linked = {link[1 - at]: values[link[at]] for link in run.links if link[at] in values}
    first, second = (linked, values) if at else (values, linked)
    return _given(run.reference, first), _given(run.candidate, second)


def _given(variant: Variant, values: Mapping[str, Any]) -> Any:
    old = variant.inputs
    new = {
        n: v
        for n, v in values.items()
        if isinstance(v, np.ndarray) and isinstance(old.get(n), np.ndarray)
    }
    if variant.is_graph:
        return {
            **old,
            **{name: value.astype(old[name].dtype, copy=False) for name, value in new.items()},
        }
    return variant.given.with_leaves(new)
