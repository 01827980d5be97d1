"""A patch that makes a ranking op put the first of equal scores first, on any provider."""

import onnx
from onnx import TensorProto, helper

from divergence.graph.dataflow import Node
from divergence.rewriter.patch import NodeEdit

PATCHABLE = ("TopK", "ArgMax", "ArgMin")
FIRST_OPSET = 12  # for CumSum, GatherElements, and Clip in float64

# Scores are ranked in float64, less this share of their size for each place along the axis. Up to
# 2**26 places, that stays under the gap between two float32 values.
_STEP = 2.0**-51
_TINY, _HUGE = 1e-60, 1e39  # below and above every float32 that is finite and not zero


def stable_ranking(node: Node) -> NodeEdit:
    """Return the edit that replaces a TopK, ArgMax or ArgMin."""
    fields = node.attributes
    axis = fields.get("axis", -1 if node.op_type == "TopK" else 0)
    takes_largest = node.op_type != "ArgMin" and fields.get("largest", 1)
    lowers_later = bool(takes_largest) != bool(fields.get("select_last_index", 0))

    def edit(old: onnx.NodeProto) -> list[onnx.NodeProto]:
        scores, graph = old.input[0], _Nodes(f"{old.output[0] or old.output[-1]}/stable/")
        wide = graph.add("Cast", scores, to=TensorProto.DOUBLE)
        wide = graph.add("Clip", wide, graph.constant(-_HUGE), graph.constant(_HUGE))
        step = helper.make_tensor("", TensorProto.DOUBLE, [1], [_STEP])
        steps = graph.add("ConstantOfShape", graph.add("Shape", scores), value=step)
        places = graph.add("CumSum", steps, graph.constant(axis, TensorProto.INT64))
        # Not an Add: the optimiser takes so small a term for zero, and deletes it.
        size = graph.add("Max", graph.add("Abs", wide), graph.constant(_TINY))
        shift = graph.add("Mul", size, places)
        old.input[0] = graph.add("Sub" if lowers_later else "Add", wide, shift)
        graph.nodes.append(old)
        if node.op_type == "TopK":
            values, old.output[0] = old.output[0], graph.prefix + "keys"
            graph.add("GatherElements", scores, old.output[1], axis=axis)
            graph.nodes[-1].output[0] = values
        return graph.nodes

    return edit


class _Nodes:
    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.nodes: list[onnx.NodeProto] = []

    def add(self, op_type: str, *inputs: str, **attributes: object) -> str:
        name = f"{self.prefix}{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))  # type: ignore[arg-type]
        return name

    def constant(self, value: float, element_type: int = TensorProto.DOUBLE) -> str:
        return self.add("Constant", value=helper.make_tensor("", element_type, [], [value]))
