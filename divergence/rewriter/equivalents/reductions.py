"""Equivalents of the ops that reduce along axes, and of the norms."""

import numpy as np

from divergence.numerics.dtypes import is_float, largest
from divergence.rewriter.equivalents.site import Site, form
from divergence.rewriter.writer import Writer

_KINDS = ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare")
REDUCTIONS = tuple(f"Reduce{kind}" for kind in _KINDS)
_EXTREMES = ("ReduceMax", "ReduceMin")
SOFTMAX_ALONG_ONE_AXIS = 13  # before that opset, it ran over all axes from that one on
_EPSILON = 1e-5  # the default of both norms


def reduced_axes(site: Site) -> list[int] | None:
    """Return the axes that a reduction runs along, or None if they change with the input."""
    axes = site.attribute("axes", [])
    if site.input(1):
        if (given := site.constant(1)) is None:
            return None
        axes = given.tolist()
    if axes or site.attribute("noop_with_empty_axes"):
        return sorted(axis % site.data.ndim for axis in axes)
    return list(range(site.data.ndim))


def _alike(site: Site, writer: Writer, op_type: str, x: str, axes: list[int]) -> str:
    """Add another reduction, whose result has the shape of the node's."""
    return writer.along(op_type, x, axes, keepdims=site.attribute("keepdims", 1))


@form("reduce over a new axis of length 1, in place of over none", REDUCTIONS)
def over_a_new_axis(site: Site, writer: Writer) -> list[str] | None:
    if reduced_axes(site) != []:
        return None
    column = writer.along("Unsqueeze", site.x, [site.data.ndim])
    return [writer.along(site.node.op_type, column, [site.data.ndim], keepdims=0)]


@form("reduce one axis at a time", ("ReduceSum", "ReduceMean", "ReduceProd", *_EXTREMES))
def axis_by_axis(site: Site, writer: Writer) -> list[str] | None:
    axes = reduced_axes(site) or []
    rounds_each_mean = site.node.op_type == "ReduceMean" and not is_float(site.data)
    if len(axes) < 2 or rounds_each_mean:
        return None
    x = site.x
    for axis in reversed(axes):
        x = _alike(site, writer, site.node.op_type, x, [axis])
    return [x]


@form("write it as a sum, divided by the count", ["ReduceMean"])
def sum_over_count(site: Site, writer: Writer) -> list[str] | None:
    """Write ReduceMean as a sum divided by the count. The mean of no values is then 0."""
    if not (axes := reduced_axes(site)):
        return None
    count = writer.add("ReduceProd", writer.lengths(site.x, axes), keepdims=0)
    count = writer.cast(writer.add("Max", count, writer.constant(1)), site.data.dtype)
    return [writer.add("Div", _alike(site, writer, "ReduceSum", site.x, axes), count)]


@form("subtract the largest value before the exponential", ["ReduceLogSumExp"])
def shifted_by_the_largest(site: Site, writer: Writer) -> list[str] | None:
    if not (axes := reduced_axes(site)) or not is_float(site.data):
        return None
    dtype = site.data.dtype
    ends = (writer.constant(sign * largest(dtype), dtype) for sign in (-1, 1))
    top = writer.add("Clip", writer.along("ReduceMax", site.x, axes), *ends)  # -inf - -inf is NaN
    powers = writer.add("Exp", writer.add("Sub", site.x, top))
    total = writer.add("Add", writer.add("Log", writer.along("ReduceSum", powers, axes)), top)
    return [total if site.attribute("keepdims", 1) else writer.along("Squeeze", total, axes)]


@form("write out its exponentials and their sum", ("Softmax", "LogSoftmax"))
def softmax_written_out(site: Site, writer: Writer) -> list[str]:
    axes = [site.attribute("axis", -1)]
    if site.opset < SOFTMAX_ALONG_ONE_AXIS:
        axes = list(range(site.attribute("axis", 1) % site.data.ndim, site.data.ndim))
    shifted = writer.add("Sub", site.x, writer.along("ReduceMax", site.x, axes))
    powers = writer.add("Exp", shifted)
    total = writer.along("ReduceSum", powers, axes)
    if site.node.op_type == "Softmax":
        return [writer.add("Div", powers, total)]
    return [writer.add("Sub", shifted, writer.add("Log", total))]


@form("give infinity itself where every value is infinite", _EXTREMES)
def all_infinite(site: Site, writer: Writer) -> list[str] | None:
    if not (axes := reduced_axes(site)) or not is_float(site.data):
        return None
    dtype = site.data.dtype
    start = writer.constant(-np.inf if site.node.op_type == "ReduceMax" else np.inf, dtype)
    is_other = writer.cast(writer.add("Not", writer.add("Equal", site.x, start)), dtype)
    others = _alike(site, writer, "ReduceMax", is_other, axes)
    has_others = writer.add("Greater", others, writer.constant(0, dtype))
    return [writer.add("Where", has_others, writer.copy(site.node.proto, site.inputs)[0], start)]


@form("find the extreme value first, and then its position", ("ArgMax", "ArgMin"))
def position_of_the_extreme(site: Site, writer: Writer) -> list[str]:
    is_max = site.node.op_type == "ArgMax"
    axes = [site.attribute("axis", 0)]
    extreme = writer.along("ReduceMax" if is_max else "ReduceMin", site.x, axes)
    is_beaten = writer.add("Less" if is_max else "Greater", site.x, extreme)
    marks = writer.cast(writer.add("Not", is_beaten) if is_max else is_beaten, np.float32)
    return writer.copy(site.node.proto, [marks])


def _normalised_axes(site: Site) -> list[int]:
    rank = site.data.ndim
    is_layer_norm = site.node.op_type == "LayerNormalization"
    return list(range(site.attribute("axis", -1) % rank if is_layer_norm else 2, rank))


@form("subtract the mean before it", ("LayerNormalization", "InstanceNormalization"))
def centred_first(site: Site, writer: Writer) -> list[str]:
    mean = writer.along("ReduceMean", site.x, _normalised_axes(site))
    centred = writer.add("Sub", site.x, mean)
    return writer.copy(site.node.proto, [centred, *site.inputs[1:]])[:1]


@form("write out its mean and variance, in float32", ["InstanceNormalization"])
def written_out(site: Site, writer: Writer) -> list[str] | None:
    if site.data.dtype == np.float64:
        return None
    axes, x = _normalised_axes(site), writer.cast(site.x, np.float32)
    centred = writer.add("Sub", x, writer.along("ReduceMean", x, axes))
    variance = writer.along("ReduceMean", writer.add("Mul", centred, centred), axes)
    epsilon = writer.constant(site.attribute("epsilon", _EPSILON), np.float32)
    unit = writer.add("Div", centred, writer.add("Sqrt", writer.add("Add", variance, epsilon)))
    spread = range(1, site.data.ndim - 1)
    scale, bias = (writer.along("Unsqueeze", name, spread) for name in site.inputs[1:])
    scaled = writer.add("Mul", writer.cast(unit, site.data.dtype), scale)
    return [writer.add("Add", scaled, bias)]


FORMS = (
    over_a_new_axis,
    shifted_by_the_largest,
    softmax_written_out,
    all_infinite,
    position_of_the_extreme,
    centred_first,
    written_out,
    sum_over_count,
    axis_by_axis,
)
