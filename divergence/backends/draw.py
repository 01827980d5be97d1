"""Draws seeded inputs that are valid for a graph: token ids in range, masks of ones."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from divergence.backends.feeds import listing, signature
from divergence.dialect import either
from divergence.errors import DivergenceError
from divergence.graph.model import Model
from divergence.numerics.dtypes import family
from divergence.program.op_types import LAYOUT

MAX_ELEMENTS = 2**30
CACHE = re.compile("past|cache", re.IGNORECASE)
_TOKENS = re.compile("input_ids|inputs_embeds|tokens", re.IGNORECASE)
OF_ENCODER = re.compile("encoder|cross", re.IGNORECASE)


def draw(model: Model, shapes: Mapping[str, Sequence[int]], seed: int = 0) -> dict[str, Any]:
    """Return a random value for each of the model's inputs, by name.

    `shapes` gives an input's whole shape, or the size of a named axis.
    """
    declared = {value.name: signature(value)[1] or [] for value in model.inputs}
    sizes: dict[int | str, int] = {}
    for name, shape in shapes.items():
        if name in declared:
            sizes.update(zip(declared[name], shape, strict=False))
        elif len(shape) == 1 and any(name in axes for axes in declared.values()):
            sizes[name] = shape[0]
        else:
            raise DivergenceError(f"No input or axis is named {name!r}. It takes {listing(model)}.")
    sizes.pop("?", None)
    if seed < 0:
        raise DivergenceError(f"The seed {seed} is negative. Use 0 or more.")
    rng, past = np.random.default_rng(seed), _fit_to_cache(declared, sizes)
    drawn = {v.name: _draw_one(model, v, shapes.get(v.name), sizes, rng) for v in model.inputs}
    for name, value in drawn.items():  # a decoder's new tokens come after those in its cache
        if past and "position" in name.lower() and family(value.dtype) == "int":
            drawn[name] = value + value.dtype.type(past)
    return drawn


def _fit_to_cache(declared: dict[str, list[int | str]], sizes: dict[int | str, int]) -> int:
    """Make a decoder's mask span its cache and its new tokens; return the cache's length."""
    own = {name: axes for name, axes in declared.items() if axes and not OF_ENCODER.search(name)}
    cache = next((axes for name, axes in own.items() if CACHE.search(name) and len(axes) > 2), None)
    tokens = next(
        (axes for name, axes in own.items() if _TOKENS.search(name) and len(axes) > 1), None
    )
    if cache is None or tokens is None:
        return 0
    at = next(
        (at for at in range(len(cache) - 1, 0, -1) if isinstance(cache[at], str)), len(cache) - 2
    )
    masks = [axes for name, axes in own.items() if "mask" in name.lower()]
    if any(re.search(r"\+ *1$", str(axes[-1])) for axes in masks):  # such as "past + 1"
        sizes.setdefault(tokens[1], 1)
    if any(axes[-1] == tokens[1] != "?" for axes in masks) and cache[at] != tokens[1]:
        sizes.setdefault(cache[at], 0)  # only with an empty cache can the mask be that short
    past, new = _extent(cache, at, sizes), _extent(tokens, 1, sizes)
    for axes in masks:
        sizes.setdefault(axes[-1], past + new)
    return past


def _draw_one(
    model: Model,
    value: onnx.ValueInfoProto,
    shape: Sequence[int] | None,
    sizes: dict[int | str, int],
    rng: np.random.Generator,
) -> Any:
    if value.type.HasField("optional_type"):
        return None
    dtype, axes = signature(value)
    advice = either("Pass inputs.", "Give --inputs, or --shape.")
    if dtype is None or (axes is None and shape is None):
        raise DivergenceError(f"Input {value.name!r} has no tensor shape to draw. {advice}")
    if shape is None:
        assert axes is not None
        shape = [_extent(axes, at, sizes) for at in range(len(axes))]
    if math.prod(shape) > MAX_ELEMENTS:
        raise DivergenceError(f"Input {value.name!r} would have over 2**30 elements. {advice}")
    name = value.name.lower()
    if family(dtype) == "text":
        return np.asarray(rng.integers(0, 10, shape)).astype(str).astype(object)
    if "mask" in name or name.startswith("use_cache"):
        return np.ones(shape, dtype)
    if family(dtype) == "float":
        return np.asarray(rng.standard_normal(shape)).astype(dtype)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]), shape).astype(dtype)
    limit = _table_size(model, value.name) or (256 if dtype == np.uint8 else 2)
    return np.asarray(rng.integers(0, 2 if family(dtype) == "bool" else limit, shape)).astype(dtype)


def _extent(axes: list[int | str], at: int, sizes: dict[int | str, int]) -> int:
    """Return the size to draw for axis `at`. A size chosen for a named axis is noted in `sizes`."""
    axis = axes[at]
    if isinstance(axis, int):
        return axis
    if len(axes) == 4 and "channel" in axis:
        return sizes.get(axis, 3)
    is_pixels = len(axes) == 4 and at > 1 and not re.search("seq|past|length", axis)
    usual = 1 if at == 0 and len(axes) > 1 else 64 if is_pixels else 16
    if axis not in sizes and len(terms := axis.split("+")) > 1:  # such as "past + new"
        return sum(
            int(t) if t.isdigit() else sizes.setdefault(t, 16) for t in map(str.strip, terms)
        )
    return usual if axis == "?" else sizes.setdefault(axis, usual)


def _table_size(model: Model, name: str) -> int:
    """Return the length of the smallest table that an input indexes, or 0."""
    carriers, lengths = {name}, []
    for node in model.nodes:
        inputs = node.proto.input
        if node.op_type == "Gather" and inputs[1] in carriers and inputs[0] in model.initializers:
            axis = next((a.i for a in node.proto.attribute if a.name == "axis"), 0)
            lengths.append(model.initializers[inputs[0]].dims[axis])
        elif node.op_type in LAYOUT and inputs[0] in carriers:
            carriers.update(node.outputs)
    return min(lengths, default=0)
