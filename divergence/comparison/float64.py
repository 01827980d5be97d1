"""Tells when float64 outputs are held to float64's own rounding."""

from onnx import TensorProto

from divergence.comparison.variants import Variant


def may_lose_float64(reference: Variant, candidate: Variant) -> bool:
    """Tell whether a search could find an op that computes in float32 on only one side.

    Where none could, such outputs are accepted as far as float32 goes, and no sample is searched
    for it: exporters store a float64 model's scalars as float32.
    """
    sides = reference, candidate
    if not (reference.is_graph or candidate.is_graph):
        return True
    can_search = reference.model is not candidate.model and all(e.exposes_values for e in sides)
    return can_search and any(map(float32_entries, sides))


def float32_entries(variant: Variant) -> int:
    """Count the casts and inputs that bring float32 values into a graph with a float64 output."""
    if (model := variant.model) is None:
        return 0
    results = (value.type.tensor_type.elem_type for value in model.skeleton.graph.output)
    if TensorProto.DOUBLE not in results:
        return 0
    types = [value.type.tensor_type.elem_type for value in model.inputs]
    types += [node.attributes["to"] for node in model.nodes if node.op_type == "Cast"]
    return types.count(TensorProto.FLOAT)
