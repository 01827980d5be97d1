"""Builds a model that runs some nodes of another on given values."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from onnx import helper

from divergence.graph.arrays import element_type_of
from divergence.graph.dataflow import called_functions
from divergence.graph.model import Model
from divergence.program.program import Feeds


def type_of(value: Any, *, shaped: bool = True) -> onnx.TypeProto | None:
    """Return a value's ONNX type, or None for an empty sequence or optional, which hides it."""
    if isinstance(value, np.ndarray):
        dtype = np.dtype(object) if value.dtype.kind in "US" else value.dtype
        shape = value.shape if shaped else None
        return helper.make_tensor_type_proto(element_type_of(dtype), shape)
    if isinstance(value, list) and value and (item := type_of(value[0], shaped=False)):
        return helper.make_sequence_type_proto(item)
    return None


def declare(model: Model, name: str, value: Any, *, shaped: bool = True) -> onnx.ValueInfoProto:
    """Declare an input for a value. Use the model's type where the value does not show one."""
    found = type_of(value, shaped=shaped)
    if found is None or (model.has_optionals and _is_optional(model, name)):
        return model.types.get(name, onnx.ValueInfoProto(name=name))
    return helper.make_value_info(name, found)


def _is_optional(model: Model, name: str) -> bool:
    return name in model.types and model.types[name].type.HasField("optional_type")


def extract(
    model: Model,
    nodes: Iterable[onnx.NodeProto],
    inputs: Feeds,
    outputs: Iterable[str],
    stored: Iterable[str] = (),
    *,
    shaped: bool = True,
) -> Model:
    """Return a model of only these nodes.

    `inputs` are fed, `stored` stay initializers, and the runtime infers the outputs' types.
    """
    source = model.skeleton
    # Before IR version 4, every initializer had to be an input too.
    skeleton = onnx.ModelProto(ir_version=max(source.ir_version, 4))
    skeleton.opset_import.extend(source.opset_import)
    graph = skeleton.graph
    graph.name = "part"
    graph.node.extend(nodes)
    skeleton.functions.extend(called_functions(source, graph.node))
    graph.input.extend(declare(model, name, value, shaped=shaped) for name, value in inputs.items())
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    for name in stored:
        if name in model.sparse:
            graph.sparse_initializer.append(model.sparse[name])
        else:
            graph.initializer.append(model.initializers[name])
    return Model(skeleton, model.weights)
