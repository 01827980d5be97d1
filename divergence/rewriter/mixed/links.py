"""Which values of a narrow model hold each value of the float model, and in what form."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from onnx import TensorProto, helper

from divergence.graph.dataflow import Node, make_node
from divergence.graph.model import Model
from divergence.program.op_types import HALF_TYPES, QDQ, computes_in_integers
from divergence.program.program import Dataflow, constant_values

_QUANTISED_SUFFIX = "quantized"  # after an underscore, except on the results of a Split
_NAMED_ALIKE = 0.5  # of the float nodes' results, for names to be trusted


class Graph(Dataflow[Node]):
    """A model's dataflow. `constants` are the values that are made from weights alone."""

    def __init__(self, model: Model) -> None:
        super().__init__(model.nodes)
        self.model = model
        self.constants = constant_values(model.nodes, [*model.initializers, *model.sparse])

    def element_type(self, name: str) -> int:
        found = self.model.types.get(name)
        return found.type.tensor_type.elem_type if found else TensorProto.UNDEFINED


@dataclass(frozen=True)
class Link:
    """How the narrow model holds one value of the float model.

    A node of the narrow model computes `root`. Casts or quantisation steps make the value's other
    forms from that.
    """

    root: str
    floats: tuple[str, ...] = ()  # the other forms that have the float model's type
    half: int = 0  # the root's type, if that is a 16-bit float and the float model's is not
    scaling: Node | None = None  # if the root is integers, a new node that dequantises them

    @property
    def rounded(self) -> str | None:
        """The form that was narrowed and widened again, as by the QDQ format or a pair of casts."""
        return next(iter(self.floats), None) if not (self.half or self.scaling) else None


def pairs_by_name(wide: Graph, narrow: Graph) -> dict[str, str] | None:
    """Pair the narrow values with the float ones, or return None if the names were not kept."""
    computed = wide.producer.keys() - wide.constants
    names = ((name, re.sub(f"_?{_QUANTISED_SUFFIX}$", "", name)) for name in narrow.producer)
    pairs = {name: plain for name, plain in names if plain in computed}
    # Two files that were renamed apart, as t1, t2, ..., have names in common by chance.
    alike = {plain for name, plain in pairs.items() if _is_alike(wide, plain, narrow, name)}
    return pairs if len(alike) >= _NAMED_ALIKE * len(computed) else None


def _is_alike(wide: Graph, plain: str, narrow: Graph, name: str) -> bool:
    ours, theirs = wide.producer[plain].op_type, narrow.producer[name].op_type
    return ours == theirs or ours in ("MatMul", "Gemm", "Conv", "Relu", "Clip") or name != plain


def find_links(wide: Graph, narrow: Graph, pairs: Mapping[str, str]) -> dict[str, Link]:
    """Return the links by float value. `pairs` gives the float value for some narrow ones."""
    steps = [node for node in narrow.model.nodes if _only_converts(node, wide, narrow)]
    roots: dict[str, str] = {}
    forms: dict[str, list[Node]] = defaultdict(list)
    for node in steps:
        roots[node.outputs[0]] = root = roots.get(node.inputs[0], node.inputs[0])
        forms[root].append(node)
    position = {name: node.index for name, node in wide.producer.items()}
    # Where an activation was merged into its layer, one tensor stands for the result of both.
    in_order = sorted(pairs.items(), key=lambda pair: position.get(pair[1], -1))
    values = {roots.get(name, name): plain for name, plain in in_order}
    links: dict[str, Link] = {}
    for root, plain in values.items():
        is_constant = root in narrow.constants or plain in wide.constants
        if not is_constant and (link := _link(wide, plain, narrow, root, forms[root])):
            links.setdefault(plain, link)
    return links


def _only_converts(node: Node, wide: Graph, narrow: Graph) -> bool:
    if not node.inputs or node.inputs[0] in narrow.constants:
        return False
    if node.op_type in QDQ:
        own = wide.producer.get(node.outputs[0])
        is_new = own is None or own.op_type != node.op_type
        return is_new and narrow.constants.issuperset(node.inputs[1:])
    if node.op_type != "Cast" or not narrow.model.has_16bit_floats:
        return False
    own = wide.producer.get(node.outputs[0])
    types = {narrow.element_type(node.inputs[0]), _cast_type(node)}
    is_new = own is None or own.op_type != "Cast" or own.name != node.name
    return is_new and TensorProto.FLOAT in types and not types.isdisjoint(HALF_TYPES)


def _cast_type(node: Node) -> int:
    return next((each.i for each in node.proto.attribute if each.name == "to"), 0)


def _link(wide: Graph, plain: str, narrow: Graph, root: str, steps: Iterable[Node]) -> Link | None:
    """Return the link for the float value `plain`, or None if the root's form cannot be told."""
    floats = tuple(
        node.outputs[0]
        for node in steps
        if node.op_type == "DequantizeLinear"
        or (node.op_type == "Cast" and _cast_type(node) == TensorProto.FLOAT)
    )
    if scaling := _scaling(narrow, root):
        return Link(root, floats, scaling=scaling)
    if root.endswith(_QUANTISED_SUFFIX) and not plain.endswith(_QUANTISED_SUFFIX):
        return None
    if narrow.model.has_16bit_floats:
        ours, theirs = wide.element_type(plain), narrow.element_type(root)
        if theirs in HALF_TYPES and ours != theirs:
            return Link(root, floats, half=theirs)
        if not theirs and ours in (TensorProto.UNDEFINED, TensorProto.FLOAT):
            return None
    return Link(root, floats)


def _scaling(narrow: Graph, root: str) -> Node | None:
    """Return a new DequantizeLinear for `root`, or None if nothing reads it as integers.

    A reader of quantised integers takes their scale and zero point as its next two inputs.
    """
    name, seen = root, set[str]()
    while name not in seen:
        seen.add(name)
        for node in narrow.consumers[name]:
            if node.op_type == "DequantizeLinear" or computes_in_integers(node.op_type):
                at = list(node.proto.input).index(name)
                given = node.proto.input[at + 1 : at + 3]
                if given and narrow.constants.issuperset(given):
                    return _dequantising(node, root, given)
        # Ops that only move integers leave their scale as it is.
        moved = (n for node in narrow.consumers[name] for n in node.outputs)
        name = next((n for n in moved if n.endswith(_QUANTISED_SUFFIX)), name)
        if not root.endswith(_QUANTISED_SUFFIX):
            break
    return None


def _dequantising(reader: Node, root: str, scaling: Iterable[str]) -> Node:
    proto = helper.make_node("DequantizeLinear", [root, *scaling], [f"{root}/dequantised"])
    if reader.op_type == "DequantizeLinear":
        proto.domain = reader.proto.domain
        proto.attribute.extend(reader.proto.attribute)
    return make_node(0, proto, ())
