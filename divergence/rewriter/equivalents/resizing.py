"""Equivalents of Resize."""

import numpy as np
import onnx
from onnx import helper

from divergence.graph.model import Model
from divergence.numerics.dtypes import Array, is_float
from divergence.rewriter.equivalents.site import Site, form
from divergence.rewriter.writer import Writer

_SCALES, _SIZES = 2, 3  # positions among its inputs
_LONGEST = 4096  # an axis is measured with a square matrix of its length


def _target(site: Site) -> int | None:
    """Return which input gives the result's size, if each axis is resized by itself."""
    crops = site.attribute("coordinate_transformation_mode") == "tf_crop_and_resize"
    couples_axes = site.attribute("keep_aspect_ratio_policy", "stretch") != "stretch"
    if crops or couples_axes or site.attribute("axes") or len(site.inputs) <= _SCALES:
        return None
    return _SIZES if site.input(_SIZES) else _SCALES


def _resized_axes(site: Site, target: int) -> list[int]:
    unchanged = site.data.shape if target == _SIZES else 1
    return np.flatnonzero(site.values[site.input(target)] != unchanged).tolist()


@form("resize the last axes, between Transposes", ["Resize"])
def last_axes(site: Site, writer: Writer) -> list[str] | None:
    if (target := _target(site)) is None:
        return None
    resized, axes = _resized_axes(site, target), list(range(site.data.ndim))
    order = [axis for axis in axes if axis not in resized] + resized
    if order == axes:
        return None
    inputs = site.inputs
    inputs[0] = writer.add("Transpose", site.x, perm=order)
    if (given := site.constant(target)) is not None:
        inputs[target] = writer.constant(given[order], given.dtype)
    else:
        inputs[target] = writer.add("Gather", inputs[target], writer.constant(order))
    (result,) = writer.copy(site.node.proto, inputs)
    return [writer.add("Transpose", result, perm=np.argsort(order).tolist())]


@form("gather each axis's neighbours, and add them up with their weights", ["Resize"])
def weighted_neighbours(site: Site, writer: Writer) -> list[str] | None:
    target = _target(site)
    if target is None or site.constant(target) is None:
        return None
    axes = _resized_axes(site, target)
    if target == _SIZES and len(site.fixed_axes) < site.data.ndim:
        return None  # at another size, it would resize further axes
    if not axes or any(a not in site.fixed_axes or site.data.shape[a] > _LONGEST for a in axes):
        return None
    is_nearest, dtype = site.attribute("mode", "nearest") == "nearest", site.data.dtype
    x = site.x if is_nearest or is_float(site.data) else writer.cast(site.x, np.float32)
    for axis in axes:
        weights = _weights(site, target, axis)
        taps = np.argsort(-np.abs(weights), axis=1)[:, : np.count_nonzero(weights, axis=1).max()]
        if is_nearest:
            x = writer.add("Gather", x, writer.constant(taps[:, 0]), axis=axis)
            continue
        shares = np.take_along_axis(weights, taps, 1)
        taps = np.where(shares == 0, taps[:, :1], taps)  # a NaN must not reach further than it did
        shares = shares.reshape(*taps.shape, *[1] * (site.data.ndim - 1 - axis))
        neighbours = writer.add("Gather", x, writer.constant(taps), axis=axis)
        factors = writer.constant(shares, dtype if is_float(site.data) else np.float32)
        terms = writer.add("Mul", neighbours, factors)
        x = writer.along("ReduceSum", terms, [axis + 1], keepdims=0)
    return [x if is_nearest or is_float(site.data) else writer.cast(x, dtype)]


def _weights(site: Site, target: int, axis: int) -> Array:
    """Measure each input position's share in each result, by resizing an identity matrix."""
    length, given = site.data.shape[axis], site.values[site.input(target)]
    other = length if target == _SIZES else 1
    writer, inputs = Writer("", site.opset), ["identity", "", "", ""][: len(site.inputs)]
    for at in (1, _SCALES):  # before opset 13, neither could be left out
        inputs[at] = site.input(at) and writer.constant([], np.float32)
    inputs[target] = writer.constant([1, 1, given[axis], other], given.dtype)
    (name,) = writer.copy(site.node.proto, inputs)
    identity = np.eye(length, dtype=np.float32)[None, None]
    declared = helper.make_tensor_value_info("identity", onnx.TensorProto.FLOAT, identity.shape)
    graph = helper.make_graph(writer.nodes, "probe", [declared], [onnx.ValueInfoProto(name=name)])
    opsets = [helper.make_opsetid("", site.opset)]
    model = Model(helper.make_model(graph, opset_imports=opsets, ir_version=8), {})
    return np.asarray(site.run(model, {"identity": identity})[0][0, 0])


FORMS = (last_axes, weighted_neighbours)
