"""`precision`: a node of a float64 model computes in float32."""

from functools import partial

import numpy as np
import onnx

from divergence.causes.case import Case, once_per_search
from divergence.causes.cause import Diagnosis, Need, Remedy, cause
from divergence.causes.messages import Evidence
from divergence.program.program import NodePath, Op
from divergence.rewriter.casts import casting
from divergence.rewriter.patch import NodeEdit, Patch, with_attributes
from divergence.search.finding import Kind
from divergence.search.float32_nodes import float32_ops, has_type

_TO_FLOAT64 = with_attributes({"to": onnx.TensorProto.DOUBLE})


@cause(Need(lambda case: case.local.kind is Kind.NARROWS, "it has the same type"), cheap=True)
def float32_node(case: Case) -> Diagnosis:
    """Report a float32 node. The search has already checked the types and the error's size."""
    template = (
        "Its result is in float32, where {baseline} keeps to float64. The two agree as far as "
        "float32 goes."
    )
    advice = (
        "Compute it in float64. If the runtime has no such kernel, write it with other ops, or "
        "accept this much with rtol and atol."
    )
    remedy = _in_float64(case) if case.graph else None
    return Diagnosis("precision", Evidence(template), (remedy,) if remedy else (), advice)


@once_per_search
def _in_float64(case: Case) -> Remedy | None:
    """Return the one patch that widens every run of float32 nodes which has a finding."""
    graph = case.search.graphs[1]
    found = [each for each in case.result.impacts if each.local.kind is Kind.NARROWS]
    nodes = _with_neighbours(case, [op for e in found for op in float32_ops(graph, e.region.nodes)])
    if any(len(node.path) > 1 for node in nodes):
        return None
    edits: dict[NodePath, NodeEdit] = {}
    for node in nodes:
        from_outside = [name for name in node.inputs if graph.producer.get(name) not in nodes]
        narrow = [name for name in from_outside if _is_float32(case, name)]
        if node.op_type == "Cast":
            edits[node.path] = _TO_FLOAT64
        elif narrow:
            edits[node.path] = partial(casting, dict.fromkeys(narrow, onnx.TensorProto.DOUBLE))
    words = "compute in float64 wherever the other side does"
    return Remedy(words, Patch(edits, infers_types=True), is_general=True)


def _with_neighbours(case: Case, ops: list[Op]) -> set[Op]:
    """Add all the ops that these share float32 values with, up to the casts at either end."""
    subject, found, pending = case.subject, set[Op](), list(ops)
    while pending:
        if (op := pending.pop()) in found:
            continue
        found.add(op)
        makers = filter(None, map(subject.producer.get, op.inputs))
        for each in [*makers, *subject.consumers[op.outputs[0]]]:
            if subject.depends_on_input(each) and has_type(subject, each.outputs[0], np.float32):
                pending.append(each)
    return found


def _is_float32(case: Case, name: str) -> bool:
    subject = case.subject
    if name in subject.producer:
        return has_type(subject, name, np.float32)
    return getattr(subject.source(name), "dtype", None) == np.float32
