"""Puts nodes of one model into another, in place of the nodes that make some of its values."""

from collections.abc import Mapping
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import defs, helper, version_converter

from divergence.graph.arrays import array_of, element_type_of
from divergence.graph.dataflow import all_nodes, defined_names, subgraphs
from divergence.graph.model import Model
from divergence.rewriter.patch import Patch, renamed

_STANDARD = ("", "ai.onnx")


class Conversion(NamedTuple):
    """Where a value that crosses from one model to the other comes from, and its form there."""

    source: str
    dtype: np.dtype[Any] | None = None  # if it needs a cast
    keeps_old_shape: bool = False  # it is reshaped as the value that it replaces


def graft(
    host: Model, part: Model, inputs: Mapping[str, Conversion], results: Mapping[str, Conversion]
) -> Patch:
    """Return the patch with which a `part` of another model computes some of the host's values.

    Args:
        host: The model to patch.
        part: The nodes to put in, with their weights.
        inputs: The host's value for each input of the part.
        results: The part's output for each value of the host that it replaces.
    """
    prefix = f"{next(iter(results))}/reference/"
    proto = _in_opset_of(host, part)
    functions = _own_functions(proto, prefix)
    names = {name: prefix + name for name in _names_in(proto.graph) if name}
    old_names = {name: f"{name}/replaced" for name in results}
    nodes = []
    for name, conversion in inputs.items():
        if conversion.dtype is None:
            names[name] = conversion.source
        else:
            nodes += _converted(conversion, names[name], "")
    nodes += [renamed(node, names) for node in proto.graph.node]
    for name, conversion in results.items():
        nodes += _converted(
            conversion._replace(source=names[conversion.source]), name, old_names[name]
        )
    for at, node in enumerate(nodes):
        node.name = f"{prefix}{node.name or at}"

    makers = [node for node in host.nodes if not results.keys().isdisjoint(node.outputs)]
    edits = {maker.path: partial(_replaced, old_names, []) for maker in makers}
    edits[makers[0].path] = partial(_replaced, old_names, nodes)
    weights = {names[each.name]: array_of(each) for each in proto.graph.initializer}
    opsets = {each.domain: each.version for each in proto.opset_import}
    return Patch(edits, weights, functions=functions, opsets=opsets)


def _converted(conversion: Conversion, name: str, old_name: str) -> list[onnx.NodeProto]:
    """Return the nodes that give a value its new name and form."""
    source, nodes = conversion.source, []
    if conversion.keeps_old_shape:
        nodes.append(helper.make_node("Shape", [old_name], [f"{name}/shape"]))
        nodes.append(helper.make_node("Reshape", [source, f"{name}/shape"], [f"{name}/reshaped"]))
        source = f"{name}/reshaped"
    if conversion.dtype is None:
        return [*nodes, helper.make_node("Identity", [source], [name])]
    to = element_type_of(conversion.dtype)
    return [*nodes, helper.make_node("Cast", [source], [name], to=to)]


def _replaced(
    unused: Mapping[str, str], added: list[onnx.NodeProto], old: onnx.NodeProto
) -> list[onnx.NodeProto]:
    """Rename the old node's replaced outputs, and put the `added` nodes after it.

    The old node stays for its other outputs. If nothing reads it, `apply` drops it.
    """
    old.output[:] = [unused.get(name, name) for name in old.output]
    return [old, *deepcopy(added)]


def _in_opset_of(host: Model, part: Model) -> onnx.ModelProto:
    """Return a part as a ModelProto, converted if its ops mean another thing in the host."""
    proto = part.proto()
    op_types = {node.op_type for node in all_nodes(proto.graph.node) if node.domain in _STANDARD}
    if all(_version(each, part.opset()) == _version(each, host.opset()) for each in op_types):
        return proto
    return version_converter.convert_version(proto, host.opset())


def _version(op_type: str, opset: int) -> int | None:
    try:
        return defs.get_schema(op_type, opset).since_version
    except defs.SchemaError:
        return None


def _names_in(graph: onnx.GraphProto) -> set[str]:
    names = defined_names(graph)
    for node in graph.node:
        names.update(node.output)
        for _, body in subgraphs(node):
            names |= _names_in(body)
    return names


def _own_functions(proto: onnx.ModelProto, prefix: str) -> list[onnx.FunctionProto]:
    """Return a part's functions, renamed in place with their calls: the host's own may differ."""
    known = {(each.domain, each.name) for each in proto.functions}
    suffix = "_" + "".join(each if each.isalnum() else "_" for each in prefix)
    calls = list(all_nodes(proto.graph.node))
    for function in proto.functions:
        function.name += suffix
        calls += all_nodes(function.node)
    for call in calls:
        if (call.domain, call.op_type) in known:
            call.op_type += suffix
    return list(proto.functions)
