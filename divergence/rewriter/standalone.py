"""Makes a cut-out part into a model that others can open: typed, tidy and self-contained."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import onnx
from onnx import TensorProto, helper

from divergence.graph.model import Model
from divergence.numerics.dtypes import Array, family
from divergence.rewriter.extract import type_of
from divergence.rewriter.patch import rename


def standalone(
    part: Model, feeds: Mapping[str, Array], expected: Array, *, tidy: bool
) -> onnx.ModelProto:
    proto = part.proto()
    proto.producer_name = "divergence"
    graph = proto.graph
    result = type_of(expected)
    assert result is not None
    for axis in result.tensor_type.shape.dim:
        axis.Clear()  # the fault may be in the shape
    inferred = part.types.get(graph.output[0].name)
    if inferred is not None and inferred.type.tensor_type.elem_type:
        result.tensor_type.elem_type = inferred.type.tensor_type.elem_type
    graph.output[0].type.CopyFrom(result)
    _widen_ends(graph, {**feeds, graph.output[0].name: expected})
    _store_constants(graph)
    _remove_notes(proto)
    if tidy and not proto.functions:
        import onnx_graphsurgeon as gs

        with suppress(Exception):
            cleaned = gs.import_onnx(proto).cleanup().toposort()
            proto = gs.export_onnx(cleaned, ir_version=proto.ir_version)
    return proto


def _remove_notes(message: Any) -> None:
    """Clear every doc string and all metadata, which hold the user's paths and source code."""
    for field in message.DESCRIPTOR.fields:
        if field.name in ("doc_string", "metadata_props"):
            message.ClearField(field.name)
        elif field.message_type:
            inner = getattr(message, field.name)
            if hasattr(inner, "extend"):
                for each in inner:
                    _remove_notes(each)
            elif message.HasField(field.name):
                _remove_notes(inner)


def _store_constants(graph: onnx.GraphProto) -> None:
    """Turn Constant nodes into initializers, so that only the nodes that matter are left."""
    for node in [node for node in graph.node if node.op_type == "Constant"]:
        if node.attribute[0].name == "value" and node.output[0] != graph.output[0].name:
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
            graph.node.remove(node)


def _widen_ends(graph: onnx.GraphProto, values: Mapping[str, Array]) -> None:
    """Cast bfloat16, float8 and int4 graph inputs and outputs to types that numpy can store."""
    for value in [*graph.input, *graph.output]:
        name, tensor = value.name, value.type.tensor_type
        if tensor.elem_type < TensorProto.BFLOAT16:
            continue
        inner, narrow = f"{name}/narrow", tensor.elem_type
        is_input = value in graph.input
        tensor.elem_type = (
            TensorProto.FLOAT if family(values[name].dtype) == "float" else TensorProto.INT32
        )
        for node in graph.node:
            rename(node, {name: inner})
        if is_input:
            graph.node.insert(0, helper.make_node("Cast", [name], [inner], to=narrow))
        else:
            graph.node.append(helper.make_node("Cast", [inner], [name], to=tensor.elem_type))
