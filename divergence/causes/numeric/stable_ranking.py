"""A patch that makes a ranking op put the first of equal scores first, on any provider."""

import numpy as np
import onnx

from divergence.graph.dataflow import Node
from divergence.rewriter.patch import NodeEdit
from divergence.rewriter.writer import Writer

PATCHABLE = ("TopK", "ArgMax", "ArgMin")
FIRST_OPSET = 12  # for CumSum, GatherElements, and Clip in float64

# Scores are ranked in float64, each shifted by this share of its size for each position along the
# axis. Up to 2**26 positions, the shift stays under the gap between two float32 values.
_STEP = 2.0**-51
_TINY, _HUGE = 1e-60, 1e39  # below and above every float32 that is finite and not zero


def stable_ranking(node: Node) -> NodeEdit:
    """Return the edit that replaces a TopK, ArgMax or ArgMin."""
    fields = node.attributes
    axis = fields.get("axis", -1 if node.op_type == "TopK" else 0)
    takes_largest = node.op_type != "ArgMin" and fields.get("largest", 1)
    lowers_later = bool(takes_largest) != bool(fields.get("select_last_index", 0))

    def edit(old: onnx.NodeProto) -> list[onnx.NodeProto]:
        scores = old.input[0]
        graph = Writer(f"{old.output[0] or old.output[-1]}/stable/", FIRST_OPSET)
        ends = (graph.constant(end, np.float64) for end in (-_HUGE, _HUGE))
        wide = graph.add("Clip", graph.cast(scores, np.float64), *ends)
        steps = graph.filled(graph.add("Shape", scores), _STEP, np.float64)
        places = graph.add("CumSum", steps, graph.constant(axis))
        # Not an Add: the optimiser takes so small a term for zero, and deletes it.
        size = graph.add("Max", graph.add("Abs", wide), graph.constant(_TINY, np.float64))
        shift = graph.add("Mul", size, places)
        old.input[0] = graph.add("Sub" if lowers_later else "Add", wide, shift)
        graph.nodes.append(old)
        if node.op_type == "TopK":
            values, old.output[0] = old.output[0], graph.prefix + "keys"
            graph.add("GatherElements", scores, old.output[1], axis=axis)
            graph.nodes[-1].output[0] = values
        return graph.nodes

    return edit
