"""Equivalents of the ops that work element by element, and of Range."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from divergence.numerics.dtypes import is_float
from divergence.rewriter.equivalents.reductions import REDUCTIONS, reduced_axes
from divergence.rewriter.equivalents.site import Form, Site, form
from divergence.rewriter.writer import Writer

_ACTIVATIONS = """Relu LeakyRelu PRelu Clip Sign Elu Selu Celu HardSigmoid HardSwish Sigmoid Tanh
Erf Softplus Gelu Max Min"""
_BROADCASTING = "Add Sub Mul Div Pow Mod Max Min Sum Mean Where PRelu And Or Xor Equal Less Greater"
_IsNan = Callable[[Writer, str], str]
_SATURATED = 40  # past this, Tanh and Erf are 1 even in float64


@form("write it as comparisons, which hand NaN on", ("Relu", "Clip"))
def as_comparisons(site: Site, writer: Writer) -> list[str] | None:
    if site.node.attributes:  # an old Clip
        return None
    low, high = site.input(1), site.input(2)
    if site.node.op_type == "Relu":
        low = writer.constant(0, site.data.dtype)
    x = site.x
    for bound, comparison in ((low, "Less"), (high, "Greater")):
        if bound:
            x = writer.add("Where", writer.add(comparison, x, bound), bound, x)
    return [x] if low or high else None


def _by_is_nan(writer: Writer, x: str) -> str:
    return writer.add("IsNaN", x)


def _by_comparison(writer: Writer, x: str) -> str:
    """Test for NaN with `x != x`, for a provider that has no IsNaN."""
    return writer.add("Not", writer.add("Equal", x, x))


def _handing_on_nan(is_nan: _IsNan) -> Form:
    def write(site: Site, writer: Writer) -> list[str] | None:
        if not _has_nan(site):
            return None
        (result,) = writer.copy(site.node.proto, site.inputs)
        if site.node.op_type not in REDUCTIONS:
            for x in site.inputs if site.node.op_type in ("Max", "Min") else [site.x]:
                result = writer.add("Where", is_nan(writer, x), x, result)
            return [result]
        if not (axes := reduced_axes(site)):
            return None
        zero, keeps = writer.constant(0, site.data.dtype), site.attribute("keepdims", 1)
        holes = writer.add("Where", is_nan(writer, site.x), site.x, zero)
        return [writer.add("Add", result, writer.along("ReduceSum", holes, axes, keepdims=keeps))]

    op_types = (*_ACTIVATIONS.split(), "ReduceMax", "ReduceMin")
    return Form("hand NaN on around it, with a Where", op_types, write)


def _ranking_nan_as(rank: float, is_nan: _IsNan) -> Form:
    """Return a form that replaces NaN with `rank` before an op that ranks values.

    The spec does not say where NaN ranks, so this can make a provider agree with the baseline.
    """

    def write(site: Site, writer: Writer) -> list[str] | None:
        if not _has_nan(site):
            return None
        end = writer.constant(rank, site.data.dtype)
        keys = writer.add("Where", is_nan(writer, site.x), end, site.x)
        results = writer.copy(site.node.proto, [keys, *site.inputs[1:]])
        if site.node.op_type == "TopK":
            axis = site.attribute("axis", -1)
            results[0] = writer.add("GatherElements", site.x, results[1], axis=axis)
        return results

    op_types = ("TopK", "ArgMax", "ArgMin", "ReduceMax", "ReduceMin", "MaxPool", "GlobalMaxPool")
    return Form(f"rank NaN as {rank}, with a Where before it", op_types, write)


def _has_nan(site: Site) -> bool:
    return any(
        is_float(site.values[n]) and np.isnan(site.values[n]).any() for n in site.node.inputs
    )


@form("clip its input to where the result no longer changes", ("Tanh", "Erf"))
def clipped_first(site: Site, writer: Writer) -> list[str]:
    ends = (writer.constant(end, site.data.dtype) for end in (-_SATURATED, _SATURATED))
    return writer.copy(site.node.proto, [writer.add("Clip", site.x, *ends)])


@form("write it so that no exponential overflows", ["Softplus"])
def stable_softplus(site: Site, writer: Writer) -> list[str]:
    (rest,) = writer.copy(site.node.proto, [writer.add("Neg", writer.add("Abs", site.x))])
    return [writer.add("Add", writer.add("Relu", site.x), rest)]


@form("write the power as a product", ["Pow"])
def as_a_product(site: Site, writer: Writer) -> list[str] | None:
    power = site.constant(1)
    if power is None or power.size != 1 or power.ndim > site.data.ndim:
        return None
    if power.item() not in range(2, 9):
        return None
    return [reduce(lambda a, b: writer.add("Mul", a, b), [site.x] * int(power.item()))]


@form("take its inputs two at a time", ("Max", "Min", "Sum"))
def pairwise(site: Site, writer: Writer) -> list[str] | None:
    if len(site.inputs) < 3:
        return None
    return [reduce(lambda a, b: writer.add(site.node.op_type, a, b), site.inputs)]


@form("expand its inputs to one shape first", _BROADCASTING.split())
def broadcast_first(site: Site, writer: Writer) -> list[str] | None:
    if len({site.values[name].shape for name in site.inputs}) < 2:
        return None
    whole = reduce(lambda a, b: writer.add("Expand", a, writer.add("Shape", b)), site.inputs)
    shape = writer.add("Shape", whole)
    return writer.copy(site.node.proto, [writer.add("Expand", x, shape) for x in site.inputs])


@form("multiply by ones of that shape", ["Expand"])
def times_ones(site: Site, writer: Writer) -> list[str]:
    return [writer.add("Mul", site.x, writer.filled(site.input(1), 1, site.data.dtype))]


def _ones_for(site: Site, writer: Writer) -> tuple[str, str]:
    """Return a one for each value of a Range, and each value's position."""
    (values,) = writer.copy(site.node.proto, site.inputs)
    ones = writer.filled(writer.add("Shape", values), 1, site.data.dtype)
    return ones, writer.add("CumSum", ones, writer.constant(0), exclusive=1)


@form("write it as a running sum of its step", ["Range"])
def running_sum(site: Site, writer: Writer) -> list[str]:
    ones, positions = _ones_for(site, writer)
    is_first = writer.add("Less", positions, ones)
    steps = writer.add("Where", is_first, site.x, site.input(2))
    return [writer.add("CumSum", steps, writer.constant(0))]


@form("write it as start + position * step", ["Range"])
def multiples(site: Site, writer: Writer) -> list[str]:
    _, positions = _ones_for(site, writer)
    return [writer.add("Add", site.x, writer.add("Mul", positions, site.input(2)))]


_NAN_TESTS = (_by_is_nan, _by_comparison)
FORMS = (
    as_comparisons,
    *map(_handing_on_nan, _NAN_TESTS),
    *(_ranking_nan_as(rank, is_nan) for is_nan in _NAN_TESTS for rank in (np.inf, -np.inf)),
    clipped_first,
    stable_softplus,
    as_a_product,
    pairwise,
    broadcast_first,
    times_ones,
    running_sum,
    multiples,
)
