"""Forms that give one defined result where ONNX's spec leaves a node's result open."""

import numpy as np

from divergence.numerics.dtypes import largest
from divergence.rewriter.equivalents.site import Site, form
from divergence.rewriter.writer import Writer


@form("set sorted=1", ["TopK"])
def sorted_top_k(site: Site, writer: Writer) -> list[str]:
    return writer.copy(site.node.proto, site.inputs, sorted=1)


@form("clip the values to the type's range before the Cast", ["Cast", "CastLike"])
def saturating_cast(site: Site, writer: Writer) -> list[str]:
    """Clip floats to the integer type's range before the Cast. NaN becomes 0."""
    dtype, ends = site.data.dtype, np.iinfo(site.result.dtype)
    low = dtype.type(max(ends.min, -largest(dtype)))
    high = dtype.type(min(ends.max, largest(dtype)))
    if int(high) > ends.max:  # it was rounded up
        high = np.nextafter(high, low)
    lowest, highest, zero = (writer.constant(each, dtype) for each in (low, high, 0))
    below = writer.add("Where", writer.add("Less", site.x, lowest), lowest, zero)
    x = writer.add("Where", writer.add("GreaterOrEqual", site.x, lowest), site.x, below)
    x = writer.add("Where", writer.add("Greater", x, highest), highest, x)
    return writer.copy(site.node.proto, [x, *site.inputs[1:]])


@form("keep only the last update for each position", ["ScatterND", "ScatterElements"])
def last_update_wins(site: Site, writer: Writer) -> list[str]:
    """Rewrite a scatter so that the last update to each position wins.

    The data is reshaped to a list of rows. Overwritten updates all go to a spare row at its end.
    """
    data, indices, updates = site.inputs
    is_by_element = site.node.op_type == "ScatterElements"
    depth = site.data.ndim if is_by_element else site.values[indices].shape[-1]
    zero, one, flat = writer.constant(0), writer.constant(1), writer.constant([-1])
    addressed = writer.lengths(data, range(depth))
    count = writer.add("ReduceProd", addressed, keepdims=0)
    numbers = writer.add("Reshape", writer.add("Range", zero, count, one), addressed)
    if is_by_element:
        targets = writer.add("GatherElements", numbers, indices, axis=site.attribute("axis", 0))
    else:
        targets = writer.add("GatherND", numbers, indices)
    targets = writer.add("Reshape", targets, flat)
    order, targets = _last_of_each(writer, targets, count)

    row_lengths = writer.lengths(data, range(depth, site.data.ndim))
    row_shape = writer.add("Concat", flat, row_lengths, axis=0)
    rows, new_rows = (writer.add("Reshape", each, row_shape) for each in (data, updates))
    with_spare = writer.add("Concat", rows, writer.slice(rows, [0], [1], [0]), axis=0)
    column = writer.along("Unsqueeze", targets, [1])
    written = writer.add("ScatterND", with_spare, column, writer.add("Gather", new_rows, order))
    return [writer.add("Reshape", writer.slice(written, [0], [-1], [0]), writer.add("Shape", data))]


def _last_of_each(writer: Writer, targets: str, spare: str) -> tuple[str, str]:
    """Sort updates by target, the latest first. Return that order, and where each then goes."""
    total = writer.add("Size", targets)
    positions = writer.add("Range", writer.constant(0), total, writer.constant(1))
    keys = writer.add("Add", writer.add("Mul", targets, total), positions)  # no two are equal
    writer.add("TopK", keys, writer.add("Shape", targets))
    order = f"{writer.nodes[-1].name}_order"
    writer.nodes[-1].output.append(order)
    targets = writer.add("Gather", targets, order)
    shifted = writer.add("Concat", writer.constant([-1]), targets, axis=0)
    is_repeat = writer.add("Equal", targets, writer.slice(shifted, [0], [-1], [0]))
    return order, writer.add("Where", is_repeat, spare, targets)
