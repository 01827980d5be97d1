"""The same op in another layout or rank, or with less to do."""

from typing import Any

from divergence.rewriter.equivalents.reductions import SOFTMAX_ALONG_ONE_AXIS
from divergence.rewriter.equivalents.site import Site, form
from divergence.rewriter.writer import Writer

# The ops that work along one axis and keep the rank, with that axis's default.
_ALONG_AN_AXIS = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax", "TopK", "LpNormalization"), -1),
    **dict.fromkeys(("ArgMax", "ArgMin", "GatherElements", "ScatterElements", "CumSum"), 0),
}
WINDOWED = ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool")
# What each attribute of a window is on a new axis of length 1.
_ON_A_NEW_AXIS = {"kernel_shape": 1, "strides": 1, "dilations": 1, "output_padding": 0}


@form("leave out the results that nothing reads")
def without_unread_results(site: Site, writer: Writer) -> list[str] | None:
    if not site.unread or site.node.outputs[0] in site.unread:
        return None
    results = writer.copy(site.node.proto, site.inputs)
    while site.node.proto.output[len(results) - 1] in (*site.unread, ""):
        results.pop()
    writer.nodes[-1].output[:] = results
    return results


@form("run it along the last axis, between Transposes", _ALONG_AN_AXIS)
def along_the_last_axis(site: Site, writer: Writer) -> list[str] | None:
    op_type, rank = site.node.op_type, site.data.ndim
    axis = site.attribute("axis", _ALONG_AN_AXIS[op_type])
    if op_type == "CumSum":
        axis = None if (given := site.constant(1)) is None else given.item()
    is_over_many_axes = op_type.endswith("max") and site.opset < SOFTMAX_ALONG_ONE_AXIS
    if axis in (None, -1, rank - 1) or is_over_many_axes:
        return None
    moved = site.inputs if op_type.endswith("Elements") else [site.x]
    inputs = [writer.swapped(name, rank, axis) for name in moved] + site.inputs[len(moved) :]
    changes: dict[str, Any] = {"axis": -1}
    if op_type == "CumSum":
        inputs[1], changes = writer.constant(-1), {}
    elif op_type.startswith("Arg"):
        changes["keepdims"] = 1
    results = writer.copy(site.node.proto, inputs, **changes)
    results = [writer.swapped(name, rank, axis) for name in results]
    if not site.attribute("keepdims", 1):
        return [writer.along("Squeeze", results[0], [axis])]
    return results


@form("run it in two dimensions, with a height of 1", WINDOWED)
def in_two_dimensions(site: Site, writer: Writer) -> list[str] | None:
    if site.data.ndim != 3:
        return None
    given = site.node.attributes
    changes = {name: [new, *given[name]] for name, new in _ON_A_NEW_AXIS.items() if name in given}
    if "pads" in given:
        changes["pads"] = [0, given["pads"][0], 0, given["pads"][1]]
    if "output_shape" in given:
        changes["output_shape"] = [1, given["output_shape"][-1]]
    inputs = [writer.along("Unsqueeze", name, [2]) for name in site.inputs[:2]] + site.inputs[2:]
    return [writer.along("Squeeze", writer.copy(site.node.proto, inputs, **changes)[0], [2])]


FORMS = (without_unread_results, along_the_last_axis, in_two_dimensions)
