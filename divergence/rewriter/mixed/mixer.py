"""Joins the kept layers of a float model with the rest of its narrow version."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy

import onnx
from onnx import TensorProto, helper

from divergence.graph.dataflow import Node, make_node
from divergence.graph.model import Model
from divergence.graph.weights import copy_without
from divergence.rewriter.mixed.layers import Layer, Layers
from divergence.rewriter.mixed.links import Link
from divergence.rewriter.patch import renamed

_FLOAT = "float/"  # a prefix for the float model's values; the narrow model has the same names


class Mixer:
    """Holds every node that any mixture may need, so that making one copies next to nothing.

    A mixture is a set of redirections, from the value that a node reads to the one that it gets.
    """

    def __init__(self, layers: Layers) -> None:
        self.layers, wide, narrow = layers, layers.wide.model, layers.narrow.model
        self._makers: dict[str, Node] = dict(layers.narrow.producer)
        self._redirected: dict[tuple[Node, tuple[str | None, ...]], Node] = {}
        self._places: dict[str, int] = {}
        for node in wide.nodes:
            self._add(renamed(node.proto, {n: _FLOAT + n for n in (*node.inputs, *node.outputs)}))
            if not layers.wide.constants.issuperset(node.outputs):
                self._places.update((_FLOAT + name, node.index) for name in node.outputs)
        for name, link in layers.links.items():
            self._add_conversions(name, link)
        self.stored, self.outputs = _all_stored(wide, narrow), narrow.outputs

    def place(self, node: Node) -> float:
        """Return where in the float model a node belongs; infinity if only with its readers."""
        if node.op_type == "QuantizeLinear":
            return self._places.get(node.inputs[0], math.inf)
        return self._places.get(node.outputs[0], math.inf)

    def nodes(self, kept: Collection[Layer]) -> list[Node]:
        """Return a mixture's nodes in order. Equal nodes of two mixtures are one object."""
        changes = dict(self._redirections(kept))
        found: dict[Node, None] = {}
        pending = [(self._giving(name, changes), False) for name in reversed(self.outputs)]
        while pending:
            node, is_ready = pending.pop()
            if node is None or node in found:
                continue
            if is_ready:
                found[node] = None
            else:
                pending.append((node, True))
                pending += [(self._maker(name, changes), False) for name in reversed(node.inputs)]
        return list(found)

    def model(self, kept: Collection[Layer]) -> Model:
        source, nodes = self.stored.skeleton, self.nodes(kept)
        skeleton = copy_without(source, "graph")
        graph = skeleton.graph
        graph.CopyFrom(
            copy_without(source.graph, "initializer", "sparse_initializer", "value_info")
        )
        graph.output.extend(self.layers.narrow.model.skeleton.graph.output)
        graph.node.extend(node.proto for node in nodes)
        _name_apart(graph.node)
        used = {name for node in nodes for name in node.inputs}.union(self.outputs)
        graph.initializer.extend(t for t in source.graph.initializer if t.name in used)
        graph.sparse_initializer.extend(t for n, t in self.stored.sparse.items() if n in used)
        graph.value_info.extend(each for each in source.graph.value_info if each.name in used)
        return Model(skeleton, self.stored.weights)

    def _add(self, proto: onnx.NodeProto) -> None:
        node = make_node(0, proto, ())
        self._makers.update(dict.fromkeys(node.outputs, node))

    def _add_conversions(self, name: str, link: Link) -> None:
        """Add the nodes between a float value and its root, in both directions."""
        maker = self.layers.wide.producer.get(name)
        self._places[link.root] = self._places[_narrowed(name)] = maker.index if maker else 0
        if link.scaling:
            back = link.scaling.proto
            into = deepcopy(back)
            into.op_type, into.input[0], into.output[0] = "QuantizeLinear", _FLOAT + name, ""
        elif link.half:
            back = helper.make_node(
                "Cast", [link.root], [f"{link.root}/float"], to=TensorProto.FLOAT
            )
            into = helper.make_node("Cast", [_FLOAT + name], [""], to=link.half)
        else:
            return
        into.output[0] = _narrowed(name)
        for proto in (back, into):
            proto.name = f"{proto.output[0]}/{proto.op_type}"
            self._add(proto)

    def _redirections(self, kept: Collection[Layer]) -> Iterator[tuple[str, str]]:
        floats, rounded = self.layers.outcome(kept)
        for name, link in self.layers.links.items():
            is_kept = self.layers.maker.get(name) in floats
            exact = _FLOAT + name if is_kept else _widened(link)
            if is_kept:
                yield link.root, _narrowed(name) if link.scaling or link.half else exact
            if name in rounded and link.rounded:
                yield _FLOAT + name, link.rounded
                continue
            if not is_kept:
                yield _FLOAT + name, exact
            if is_kept or link.rounded:
                yield from ((each, exact) for each in link.floats)

    def _maker(self, name: str, changes: Mapping[str, str]) -> Node | None:
        if (node := self._makers.get(name)) is None or changes.keys().isdisjoint(node.inputs):
            return node
        key = node, tuple(map(changes.get, node.inputs))
        if key not in self._redirected:
            names = {each: changes[each] for each in node.inputs if each in changes}
            self._redirected[key] = make_node(0, renamed(node.proto, names), ())
        return self._redirected[key]

    def _giving(self, output: str, changes: Mapping[str, str]) -> Node | None:
        """Return the node for a graph output. A redirected one keeps its name by an Identity."""
        if output not in changes:
            return self._maker(output, changes)
        key = self._makers[output], (changes[output], output, None, None)
        if key not in self._redirected:
            proto = helper.make_node("Identity", [changes[output]], [output], f"{output}/Identity")
            self._redirected[key] = make_node(0, proto, ())
        return self._redirected[key]


def _narrowed(name: str) -> str:
    return f"{_FLOAT}{name}/narrowed"


def _widened(link: Link) -> str:
    """Return the value that has a root's contents in the float model's type."""
    if link.scaling:
        return link.scaling.outputs[0]
    return f"{link.root}/float" if link.half else link.root


def _all_stored(wide: Model, narrow: Model) -> Model:
    """Return the narrow model without its nodes and outputs, and with both models' weights."""
    skeleton = copy_without(narrow.skeleton, "graph")
    graph = skeleton.graph
    graph.CopyFrom(copy_without(narrow.skeleton.graph, "node", "input", "output"))
    graph.input.extend(narrow.inputs)
    skeleton.ir_version = max(wide.skeleton.ir_version, narrow.skeleton.ir_version, 4)
    domains = {each.domain for each in skeleton.opset_import}
    skeleton.opset_import.extend(o for o in wide.skeleton.opset_import if o.domain not in domains)
    defined = {(each.domain, each.name) for each in skeleton.functions}
    skeleton.functions.extend(
        f for f in wide.skeleton.functions if (f.domain, f.name) not in defined
    )
    for name, tensor in wide.initializers.items():
        graph.initializer.append(tensor)
        graph.initializer[-1].name = _FLOAT + name
    for name, sparse in wide.sparse.items():
        graph.sparse_initializer.append(sparse)
        graph.sparse_initializer[-1].values.name = _FLOAT + name
    return Model(skeleton, narrow.weights | {_FLOAT + n: w for n, w in wide.weights.items()})


def _name_apart(nodes: Sequence[onnx.NodeProto]) -> None:
    """Make node names unique in place: both models may use one name, as for a Constant."""
    seen = set()
    for node in nodes:
        while node.name and node.name in seen:
            node.name += "_float"
        seen.add(node.name)


def names_of(kept: Iterable[Layer]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for layer in kept for name in layer.names))
