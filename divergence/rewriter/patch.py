"""Small edits to a model, applied to a copy."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper

from divergence.graph.arrays import tensor_of
from divergence.graph.dataflow import Node, reads, sorted_nodes, subgraphs
from divergence.graph.model import Model
from divergence.graph.stored_types import with_inferred_types
from divergence.graph.weights import InMemory
from divergence.graph.wire import SMALL
from divergence.numerics.dtypes import Array
from divergence.program.program import NodePath

NodeEdit = Callable[[onnx.NodeProto], list[onnx.NodeProto]]


@dataclass(frozen=True)
class Patch:
    """A set of changes to a model, for `apply`.

    `edits` turn the node at a path into its replacements; `weights` are set or added.
    """

    edits: Mapping[NodePath, NodeEdit] = field(default_factory=dict)
    weights: Mapping[str, Array] = field(default_factory=dict)
    infers_types: bool = False  # stored shapes and types give way to those that the nodes give
    whole: Callable[[], Model] | None = None  # builds the changed model, where edits cannot say it
    functions: Sequence[onnx.FunctionProto] = ()  # that its new nodes call
    opsets: Mapping[str, int] = field(default_factory=dict)  # for domains that the model may lack


def with_attributes(changes: Mapping[str, Any]) -> NodeEdit:
    """Set some attributes. One that is changed to None is left out."""

    def edit(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        kept = [attribute for attribute in node.attribute if attribute.name not in changes]
        kept += [helper.make_attribute(key, new) for key, new in changes.items() if new is not None]
        del node.attribute[:]
        node.attribute.extend(kept)
        return [node]

    return edit


def reading(inputs: Sequence[str]) -> NodeEdit:
    def edit(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        node.input[:] = inputs
        return [node]

    return edit


def passing_on(value: str) -> NodeEdit:
    """Replace a node by one that hands on a value unchanged."""
    return lambda node: [helper.make_node("Identity", [value], node.output[:1], node.name)]


def rename(node: onnx.NodeProto, names: Mapping[str, str]) -> None:
    """Rename values in a node and in its subgraphs, in place."""
    node.input[:] = [names.get(name, name) for name in node.input]
    node.output[:] = [names.get(name, name) for name in node.output]
    for _, graph in subgraphs(node):
        for inner in graph.node:
            rename(inner, names)
        named: list[Any] = [*graph.input, *graph.output, *graph.initializer]
        for value in named:
            value.name = names.get(value.name, value.name)


def renamed(node: onnx.NodeProto, names: Mapping[str, str]) -> onnx.NodeProto:
    node = deepcopy(node)
    rename(node, names)
    return node


def renaming(names: Mapping[str, str]) -> NodeEdit:
    return lambda node: [renamed(node, names)]


def edited(node: Node, edit: NodeEdit) -> Node:
    """Return a node as an edit leaves it, to try in its place."""
    proto = edit(deepcopy(node.proto))[0]
    outputs = tuple(filter(None, proto.output))
    return replace(node, op_type=proto.op_type, inputs=reads(proto), outputs=outputs, proto=proto)


def apply(model: Model, patches: Sequence[Patch]) -> Model:
    if whole := next((patch.whole for patch in patches if patch.whole), None):
        assert len(patches) == 1 or all(patch.whole for patch in patches)
        return whole()
    skeleton = deepcopy(model.skeleton)
    weights = dict(model.weights)
    edits: dict[NodePath, NodeEdit] = {}
    for patch in patches:
        edits.update((_in_the_file(skeleton, path), edit) for path, edit in patch.edits.items())
        skeleton.functions.extend(patch.functions)
        domains = {"", "ai.onnx", *(each.domain for each in skeleton.opset_import)}
        for domain in patch.opsets.keys() - domains:
            skeleton.opset_import.add(domain=domain, version=patch.opsets[domain])
        for name, array in patch.weights.items():
            _set_weight(skeleton.graph, weights, name, array)
    # From the back, so that a longer replacement moves no path that is still to come.
    for path in sorted(edits, key=lambda p: [(isinstance(x, str), x) for x in p], reverse=True):
        nodes, at = _siblings(skeleton, path), int(path[-1])
        replacements = edits[path](deepcopy(nodes[at]))
        del nodes[at]
        for offset, node in enumerate(replacements):
            nodes.insert(at + offset, node)
    if edits:
        _drop_orphans(model, skeleton.graph)
    patched = Model(skeleton, weights)
    return with_inferred_types(patched) if any(p.infers_types for p in patches) else patched


def _set_weight(graph: onnx.GraphProto, weights: dict[str, Any], name: str, array: Array) -> None:
    tensor = tensor_of(np.asarray(array), name)
    weights.pop(name, None)
    if len(data := tensor.raw_data) > SMALL:
        weights[name] = InMemory(memoryview(data), len(data))
        tensor.ClearField("raw_data")
    old = next((each for each in graph.initializer if each.name == name), None)
    (graph.initializer.add() if old is None else old).CopyFrom(tensor)


def _in_the_file(model: onnx.ModelProto, path: NodePath) -> NodePath:
    """Start a path at the function that holds its node, which all calls of it have in common."""
    names = {function.name for function in model.functions}
    return path[max((at for at, step in enumerate(path) if step in names), default=0) :]


def _siblings(model: onnx.ModelProto, path: NodePath) -> Any:
    """Return the list of nodes that holds the node at `path`."""
    nodes = model.graph.node
    if isinstance(path[0], str):
        nodes, path = next(f.node for f in model.functions if f.name == path[0]), path[1:]
    for at, key in zip(path[:-1:2], path[1::2], strict=True):
        nodes = dict(subgraphs(nodes[int(at)]))[str(key)].node
    return nodes


def _drop_orphans(before: Model, graph: onnx.GraphProto) -> None:
    """Remove what only the replaced nodes needed, and leave the nodes in dataflow order."""
    was_read = {name for node in before.nodes for name in node.inputs}
    old = was_read.union(*(node.outputs for node in before.nodes))
    needed = {value.name for value in [*graph.output, *graph.input]}
    kept = []
    for node in reversed(sorted_nodes(graph)):
        if any(name in needed or (name in old and name not in was_read) for name in node.outputs):
            kept.append(node.proto)
            needed.update(reads(node.proto))
    ordered = onnx.GraphProto(node=kept[::-1])
    del graph.node[:]
    graph.node.extend(ordered.node)
    for tensor in [t for t in graph.initializer if t.name in was_read and t.name not in needed]:
        graph.initializer.remove(tensor)
