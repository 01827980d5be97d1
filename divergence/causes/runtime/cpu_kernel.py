"""`kernel`: the graph is right, and the runtime that it was compared on computes a node wrongly."""

from typing import Any

from onnx import defs

from divergence.backends.ort.schemas import attributes_of
from divergence.causes.case import Case
from divergence.causes.cause import AN_EXPORT, Diagnosis, Need, cause
from divergence.causes.clauses import example, magnified_later
from divergence.causes.messages import Evidence
from divergence.causes.runner import CouldNotRunError
from divergence.causes.second_runtime import is_affordable, reference_program, reference_result
from divergence.causes.trace_guards import cannot_be_frozen
from divergence.dialect import reproducer
from divergence.graph.dataflow import Node
from divergence.graph.model import Model
from divergence.graph.products import is_foreign
from divergence.numerics.compare import Failure
from divergence.numerics.tolerances import is_narrow
from divergence.numerics.values import arrays
from divergence.program.op_types import LAYOUT, SATURATING


def _has_second_runtime(case: Case) -> bool:
    values = list(arrays([case.tensors.expected, *case.tensors.subject_inputs.values()]))
    is_plain = not any(is_foreign(node) or case.subject.draws(node) for node in case.nodes)
    # With fewer bits, another runtime only rounds otherwise.
    is_exact = not case.is_quantised and not any(is_narrow(each.dtype) for each in values)
    return is_plain and is_exact and case.is_leading and is_affordable(case)


_MAGNIFIED = Need(lambda case: case.finding.amplifier, "nothing magnifies it")
_COMPARABLE = Need(_has_second_runtime, "onnx.reference cannot judge these nodes")
# onnx.reference lets much pass that a runtime rightly refuses, such as sizes that do not add up.
_NO_FROZEN_SIZE = Need(
    lambda case: not isinstance(case.tensors.actual, Failure) or cannot_be_frozen(case),
    "it may have raised on a size that tracing froze",
)


@cause(AN_EXPORT, _MAGNIFIED, _COMPARABLE)
def inexact_kernel(case: Case) -> Diagnosis | None:
    return _on_the_reference(case, magnified_later(case))


@cause(AN_EXPORT, _COMPARABLE, _NO_FROZEN_SIZE, topic="the runtime's kernel")
def cpu_kernel(case: Case) -> Diagnosis | None:
    return _on_the_reference(case, None)


def _on_the_reference(case: Case, detail: Evidence | None) -> Diagnosis | None:
    """Find a node that makes the region agree when onnx.reference runs it."""
    graph = case.search.graphs[1]
    judge = reference_program(case)
    if isinstance(reference_result(case), Failure):
        raise CouldNotRunError
    if not case.agrees(reference_result(case)):
        return None
    # In any runtime, Sigmoid and the like are accurate only to ulps of 1: that is no kernel fault.
    working = (n for n in case.nodes if graph.working([n]) and n.op_type not in SATURATING)
    for node in sorted(working, key=lambda each: each.op_type in LAYOUT):
        results = judge.run(node, [case.subject_value(name) for name in node.inputs])
        if case.agrees(case.run_subject(given=dict(zip(node.outputs, results, strict=True)))):
            if newer := _redefined_in(graph.model, node):
                return _older_meaning(case, node, newer)
            template = (
                "The graph is right: with this {op} run by onnx.reference it agrees, so the "
                "runtime's kernel is at fault.{detail}"
            )
            more = Evidence(" {detail}", detail=detail) if detail else example(case)
            advice = f"Report it with {reproducer()}, and try other arguments or another release."
            return Diagnosis(
                "kernel", Evidence(template, op=node.op_type, detail=more), advice=advice, node=node
            )
    return None


def _redefined_in(model: Model, node: Node) -> int | None:
    """Return the later opset in which an op got the attributes that it has now, if there is one.

    onnx.reference runs most ops as they are defined now, whatever opset the file declares.
    """

    def attributes(opset: int) -> dict[str, Any]:
        declared = attributes_of(node.op_type, node.proto.domain, opset)
        return {each.name: each.default for each in declared}

    opsets = range(model.opset(), defs.onnx_opset_version() + 1)
    first = next(each for each in opsets if attributes(each) == attributes(opsets[-1]))
    return first if first != opsets[0] else None


def _older_meaning(case: Case, node: Node, newer: int) -> Diagnosis:
    template = (
        "{op} was redefined in opset {newer}, and the graph has opset {opset}. Run by "
        "onnx.reference, which follows the later definition, it agrees."
    )
    words = Evidence(
        template, op=node.op_type, newer=newer, opset=case.search.graphs[1].model.opset()
    )
    return Diagnosis(
        "translation", words, advice=f"Export with opset_version={newer} or later.", node=node
    )
