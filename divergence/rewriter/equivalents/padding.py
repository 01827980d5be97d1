"""Equivalents that make padding explicit, or apply it in a step of its own."""

import math
from functools import partial, reduce
from typing import Any

import numpy as np

from divergence.numerics.dtypes import Array, is_float
from divergence.rewriter.equivalents.site import Site, form
from divergence.rewriter.writer import END, Writer

_MOST_SLICES = 49


def _window_pads(site: Site) -> list[int] | None:
    """Return the pads of a Conv or a pool; None if they depend on a size that may change."""
    rank, mode = site.data.ndim - 2, site.attribute("auto_pad", "NOTSET")
    if not mode.startswith("SAME"):
        return list(site.attribute("pads", [0] * 2 * rank))
    strides, dilations = (site.attribute(name, [1] * rank) for name in ("strides", "dilations"))
    kernel = site.attribute("kernel_shape") or site.values[site.input(1)].shape[2:]
    totals = []
    for at, size in enumerate(site.data.shape[2:]):
        if strides[at] > 1 and at + 2 not in site.fixed_axes:
            return None
        reach = (math.ceil(size / strides[at]) - 1) * strides[at]
        totals.append(max(reach + (kernel[at] - 1) * dilations[at] + 1 - size, 0))
    fewer, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return fewer + more if mode == "SAME_UPPER" else more + fewer


@form("give its pads, in place of auto_pad", ("Conv", "MaxPool", "AveragePool", "LpPool"))
def explicit_pads(site: Site, writer: Writer) -> list[str] | None:
    if site.attribute("auto_pad", "NOTSET") == "NOTSET" or (pads := _window_pads(site)) is None:
        return None
    return writer.copy(site.node.proto, site.inputs, auto_pad=None, pads=pads)


@form("pad its input in a node of its own", ("Conv", "MaxPool", "AveragePool"))
def padded_first(site: Site, writer: Writer) -> list[str] | None:
    pads, op_type = _window_pads(site), site.node.op_type
    # With ceil_mode, a window may start in the input but not in the padding.
    if not pads or not any(pads) or site.attribute("ceil_mode") or not is_float(site.data):
        return None
    rank, dtype = len(pads) // 2, site.data.dtype
    widths = writer.constant([0, 0, *pads[:rank], 0, 0, *pads[rank:]])
    fill = writer.constant(-np.inf if op_type == "MaxPool" else 0, dtype)

    def over_padded(x: str) -> str:
        inputs = [writer.add("Pad", x, widths, fill), *site.inputs[1:]]
        return writer.copy(site.node.proto, inputs, auto_pad=None, pads=None)[0]

    result = over_padded(site.x)
    if op_type == "AveragePool" and not site.attribute("count_include_pad"):
        inside = over_padded(writer.filled(writer.add("Shape", site.x), 1, dtype))
        result = writer.add("Div", result, inside)
    return [result]


@form("compute the pooling with Slices and elementwise ops", ("MaxPool", "AveragePool"))
def from_slices(site: Site, writer: Writer) -> list[str] | None:
    pads, kernel = _window_pads(site), np.array(site.attribute("kernel_shape"))
    if pads is None or kernel.prod() > _MOST_SLICES or not is_float(site.data):
        return None
    rank, dtype, is_max = len(kernel), site.data.dtype, site.node.op_type == "MaxPool"
    axes = range(2, 2 + rank)
    strides, dilations = (np.array(site.attribute(n, [1] * rank)) for n in ("strides", "dilations"))
    span, beyond = (kernel - 1) * dilations, np.zeros(rank, int)
    if site.attribute("ceil_mode"):  # the last window may then reach past the padding
        if not set(axes) <= set(site.fixed_axes):
            return None
        reach = (np.array(site.result.shape[2:]) - 1) * strides + span + 1
        beyond = reach - site.data.shape[2:] - pads[:rank] - pads[rank:]

    def padded(x: str, before: Any, after: Any, fill: float) -> str:
        if not np.any([before, after]):
            return x
        widths = writer.constant([0, 0, *before, 0, 0, *after])
        return writer.add("Pad", x, widths, writer.constant(fill, dtype))

    def pooled(x: str, pad_fill: float, fill: float) -> str:
        x = padded(padded(x, pads[:rank], pads[rank:], pad_fill), [0] * rank, beyond, fill)
        parts = []
        for position in np.ndindex(*kernel):
            starts = dilations * position
            ends = [end or END for end in starts - span]
            parts.append(
                writer.add("Slice", x, *map(writer.constant, (starts, ends, axes, strides)))
            )
        return reduce(partial(writer.add, "Max" if is_max else "Add"), parts)

    if is_max:
        return [pooled(site.x, -np.inf, -np.inf)]
    ones = writer.filled(writer.add("Shape", site.x), 1, dtype)
    count = pooled(ones, site.attribute("count_include_pad", 0), 0)
    return [writer.add("Div", pooled(site.x, 0, 0), count)]


@form("compute it without padding, and crop the result", ["ConvTranspose"])
def cropped_after(site: Site, writer: Writer) -> list[str] | None:
    rank, mode = site.data.ndim - 2, site.attribute("auto_pad", "NOTSET")
    axes, pads = range(2, 2 + rank), site.attribute("pads", [0] * 2 * rank)
    is_sized = bool(site.attribute("output_shape"))
    if is_sized and not set(axes) <= set(site.fixed_axes):
        return None
    if is_sized or mode.startswith("SAME"):
        totals = _whole_sizes(site) - site.result.shape[2:]
        starts = totals // 2 if mode == "SAME_UPPER" else totals - totals // 2
        pads = [*starts, *(totals - starts)]
    if min(pads) < 0 or not any(pads):
        return None
    unset = dict.fromkeys(("auto_pad", "pads", "output_shape"))
    (whole,) = writer.copy(site.node.proto, site.inputs, **unset)
    return [writer.slice(whole, pads[:rank], [-pad or END for pad in pads[rank:]], axes)]


def _whole_sizes(site: Site) -> Array:
    """Return the spatial sizes of a ConvTranspose's result, before its pads are taken off."""
    sizes, kernel = np.array(site.data.shape[2:]), np.array(site.values[site.input(1)].shape[2:])
    reach = (sizes - 1) * site.attribute("strides", 1) + site.attribute("output_padding", 0)
    return np.asarray(reach + (kernel - 1) * site.attribute("dilations", 1) + 1)


@form("crop with a Slice, and then pad", ["Pad"])
def cropped_first(site: Site, writer: Writer) -> list[str] | None:
    pads = site.constant(1)
    if pads is None or pads.min() >= 0 or site.input(3):
        return None
    starts, ends = np.maximum(-pads, 0).reshape(2, -1).tolist()
    cropped = writer.slice(site.x, starts, [-end or END for end in ends], range(len(starts)))
    widths = writer.constant(np.maximum(pads, 0))
    return writer.copy(site.node.proto, [cropped, widths, *site.inputs[2:]])


@form("gather the padded elements", ["Pad"])
def gathered(site: Site, writer: Writer) -> list[str] | None:
    pads, mode = site.constant(1), site.attribute("mode", "constant")
    if pads is None or not pads.any() or mode == "constant" or site.input(3):
        return None
    x = site.x
    for axis, (before, after) in enumerate(pads.reshape(2, -1).T):
        if not before and not after:
            continue
        if axis not in site.fixed_axes:
            return None
        kept = np.arange(max(-before, 0), site.data.shape[axis] + min(after, 0))
        indices = np.pad(kept, (max(before, 0), max(after, 0)), mode)
        x = writer.add("Gather", x, writer.constant(indices), axis=axis)
    return [x]


FORMS = (explicit_pads, padded_first, from_slices, cropped_after, cropped_first, gathered)
