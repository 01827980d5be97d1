"""Finds the nodes whose inputs must have one type and do not, and the Casts that cure that."""

from contextlib import suppress
from typing import NamedTuple

import onnx
from onnx import defs, helper

from divergence.graph.arrays import dtype_of
from divergence.graph.dataflow import Node
from divergence.graph.model import Model
from divergence.program.program import constant_values


class Mismatch(NamedTuple):
    """A node whose inputs must have one type and do not.

    `odd` are the inputs, with their types, that need a Cast to that of the input `kept`.
    """

    node: Node
    kept: str
    to: int
    odd: dict[str, int]

    @property
    def value(self) -> str:
        return self.node.outputs[0]

    @property
    def inputs(self) -> str:
        name, element_type = next(iter(self.odd.items()))
        return f"{self.kept!r} is {dtype_of(self.to)} and {name!r} is {dtype_of(element_type)}"

    @property
    def cure(self) -> str:
        return f"a Cast of {' and '.join(map(repr, self.odd))} to {dtype_of(self.to)}"

    def __str__(self) -> str:
        return (
            f"{self.node.op_type} {self.node.label!r} takes inputs of one type, but {self.inputs}. "
            f"It needs {self.cure}"
        )


def mismatches(model: Model) -> list[Mismatch]:
    """Return the mismatches in node order. Each is found as if earlier ones had their Casts.

    Where a Cast could go on either input, the model's outputs keep the types that it declares.
    """
    declared = {v.name: v.type.tensor_type.elem_type for v in model.skeleton.graph.output}
    tried = []
    for preferred in [None, *dict.fromkeys(declared.values())]:
        found, types = _cast_in_turn(model, preferred)
        if not found or all(types.get(name) in (None, 0, each) for name, each in declared.items()):
            return found
        tried.append(found)
    return tried[0]


def _cast_in_turn(model: Model, preferred: int | None) -> tuple[list[Mismatch], dict[str, int]]:
    """Return the mismatches, and each value's type once they all have their Casts."""
    types = {value.name: value.type.tensor_type.elem_type for value in model.inputs}
    types.update((name, tensor.data_type) for name, tensor in model.initializers.items())
    constants, found = constant_values(model.nodes, model.initializers), []
    for node in model.nodes:
        given = {name: types.get(name, 0) for name in node.inputs}
        for names in _alike_inputs(model, node):
            known = {name: given[name] for name in names if given[name]}
            if len(set(known.values())) > 1:
                wanted = _stored_type(model, node) or preferred
                kept = min(known, key=lambda name: (known[name] != wanted, name in constants))
                odd = {name: each for name, each in known.items() if each != known[kept]}
                found.append(Mismatch(node, kept, known[kept], odd))
                given.update(dict.fromkeys(odd, known[kept]))
        types.update(_result_types(model, node, given))
    return found, types


def _schema(model: Model, node: Node) -> defs.OpSchema | None:
    domain = node.proto.domain
    with suppress(defs.SchemaError):  # a vendor's op, or a function
        return defs.get_schema(node.op_type, model.opset(domain), domain)
    return None


def _alike_inputs(model: Model, node: Node) -> list[list[str]]:
    """Group a node's inputs by the type variable that its schema gives them."""
    schema, groups = _schema(model, node), dict[str, list[str]]()
    if schema is None or not schema.inputs:
        return []
    for at, name in enumerate(node.proto.input):
        formal = schema.inputs[min(at, len(schema.inputs) - 1)]  # the last may repeat
        if name and formal.is_homogeneous:
            groups.setdefault(formal.type_str, []).append(name)
    return list(groups.values())


def _stored_type(model: Model, node: Node) -> int | None:
    """Return the type that the file stores for a node's result."""
    graph = model.skeleton.graph
    stored = (
        v.type.tensor_type.elem_type
        for v in [*graph.value_info, *graph.output]
        if v.name in node.outputs
    )
    return next(stored, None)


def _result_types(model: Model, node: Node, given: dict[str, int]) -> dict[str, int]:
    """Infer a node's output types from its inputs'. Where onnx cannot, take the stored ones."""
    schema, found = _schema(model, node), model.types
    results = {name: found[name].type for name in node.outputs if name in found}
    if schema is not None and all(given.values()):
        inputs = {name: helper.make_tensor_type_proto(each, None) for name, each in given.items()}
        with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            imports = list(model.skeleton.opset_import)
            results |= onnx.shape_inference.infer_node_outputs(
                schema, node.proto, inputs, opset_imports=imports
            )
    return {name: each.tensor_type.elem_type for name, each in results.items()}
