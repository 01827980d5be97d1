"""The nodes of an ONNX graph in dataflow order."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import onnx

from divergence.errors import DivergenceError
from divergence.program.op_types import RANDOM
from divergence.program.program import NodePath, Op, node_label


@dataclass(eq=False)
class Node(Op):
    """An ONNX node. Its `inputs` include the outer values that its subgraphs read."""

    proto: onnx.NodeProto

    @property
    def name(self) -> str:
        return self.proto.name

    @property
    def label(self) -> str:
        return node_label(self.name, self.path)

    @property
    def attributes(self) -> dict[str, Any]:
        """The attributes that the file sets, without the op's defaults."""
        return {each.name: onnx.helper.get_attribute_value(each) for each in self.proto.attribute}


def is_seeded(op: Op) -> bool:
    """Tell whether a node draws the same numbers in the first run of every session."""
    return isinstance(op, Node) and any(each.name == "seed" for each in op.proto.attribute)


def subgraphs(node: onnx.NodeProto) -> Iterator[tuple[str, onnx.GraphProto]]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.name, attribute.g
        yield from ((attribute.name, graph) for graph in attribute.graphs)


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yield some nodes, and those in their subgraphs."""
    for node in nodes:
        yield node
        for _, body in subgraphs(node):
            yield from all_nodes(body.node)


def called_functions(
    model: onnx.ModelProto, nodes: Iterable[onnx.NodeProto]
) -> list[onnx.FunctionProto]:
    """Return the model's functions that some nodes call, directly or through one another."""
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    calls, called = list(all_nodes(nodes)) if functions else [], set()
    for call in calls:
        key = call.domain, call.op_type, call.overload
        if key in functions and key not in called:
            called.add(key)
            calls += all_nodes(functions[key].node)
    return [function for key, function in functions.items() if key in called]


def defined_names(graph: onnx.GraphProto) -> set[str]:
    """Return the values that a graph has before any node runs."""
    names = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    return names | {tensor.values.name for tensor in graph.sparse_initializer}


def reads(node: onnx.NodeProto) -> tuple[str, ...]:
    """Return each value that a node needs, once."""
    names = [name for name in node.input if name]
    for _, graph in subgraphs(node):
        local = defined_names(graph).union(*(inner.output for inner in graph.node))
        used = [name for inner in graph.node for name in reads(inner)]
        names += [name for name in [*used, *(v.name for v in graph.output)] if name not in local]
    return tuple(dict.fromkeys(names))


def make_node(index: int, proto: onnx.NodeProto, path: NodePath) -> Node:
    outputs = tuple(name for name in proto.output if name)
    is_random = proto.op_type in RANDOM
    return Node(index, proto.op_type, reads(proto), outputs, proto, path=path, is_random=is_random)


def sorted_nodes(graph: onnx.GraphProto, *, nested: bool = False) -> list[Node]:
    """Sort topologically, with ties broken by position in the file."""
    nodes = [make_node(at, proto, (at,)) for at, proto in enumerate(graph.node)]
    producer = {name: node for node in nodes for name in node.outputs}
    if not nested:
        _check_sources(graph, nodes, producer)
    edges = [
        (producer[n].index, node.index) for node in nodes for n in node.inputs if n in producer
    ]
    if all(before < after for before, after in edges):
        return nodes
    import networkx as nx  # costs 0.1 s, and exporters write sorted files

    flow = nx.DiGraph(edges)
    flow.add_nodes_from(range(len(nodes)))
    if not nx.is_directed_acyclic_graph(flow):
        cycle = " -> ".join(nodes[edge[0]].label for edge in nx.find_cycle(flow)[:8])
        raise DivergenceError(f"The graph has a cycle: {cycle}. Export the model again.")
    nodes = [nodes[at] for at in nx.lexicographical_topological_sort(flow)]
    for index, node in enumerate(nodes):
        node.index = index
    return nodes


def _check_sources(graph: onnx.GraphProto, nodes: list[Node], producer: dict[str, Node]) -> None:
    known = defined_names(graph)
    for node in nodes:
        for name in node.outputs:
            if producer[name] is not node or name in known:
                raise DivergenceError(f"The graph defines {name!r} twice. Export the model again.")
    used = [name for node in nodes for name in node.inputs] + [v.name for v in graph.output]
    for name in used:
        if name not in producer and name not in known:
            raise DivergenceError(
                f"The graph uses {name!r}, which nothing produces. Export the model again."
            )
