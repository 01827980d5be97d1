"""`translation`: one node should be another op, or should not be there."""

from collections.abc import Iterator, Sequence
from functools import cache, partial

import onnx
from onnx import defs

from divergence.causes.case import Case
from divergence.causes.cause import (
    A_GRAPH,
    A_RESULT,
    TWO_PROGRAMS,
    Diagnosis,
    Need,
    Proposals,
    Remedy,
    proposes,
)
from divergence.causes.clauses import example
from divergence.causes.messages import Evidence, call_name
from divergence.causes.model.op_families import FAMILIES
from divergence.causes.runner import Edit
from divergence.causes.special_values import only_for
from divergence.causes.trace_guards import NOT_FROZEN
from divergence.graph.dataflow import Node
from divergence.program.op_types import MATMUL_LIKE, kind_of
from divergence.rewriter.patch import NodeEdit, Patch, edited, passing_on

_OWN_ATTRIBUTES = ("Elu", "LeakyRelu", "HardSigmoid", "Gelu", "QuickGelu")
_APPROXIMATIONS = ("FastGelu", "QuickGelu")
_AN_OP = Need(lambda case: case.region.op, "the baseline has no op here")


@proposes(TWO_PROGRAMS, A_GRAPH, A_RESULT, _AN_OP, NOT_FROZEN, topic="other ops")
def wrong_op(case: Case) -> Proposals:
    """Try changing a node to an op that only the baseline has, removing it, or a related op."""
    yield from _as_baselines_op(case)
    yield from _taken_out(case)
    for node in reversed(case.nodes):
        for family in FAMILIES:
            if node.op_type in family:
                yield from (_swap(case, node, kind) for kind in family if kind != node.op_type)


@proposes(TWO_PROGRAMS, A_GRAPH, A_RESULT, cheap=True)
def approximation(case: Case) -> Proposals:
    """`rewrite`: try the exact GELU in place of a faster form that an optimiser chose."""
    for node in case.nodes:
        if node.op_type in _APPROXIMATIONS:
            exact = "BiasGelu" if len(node.inputs) > 1 else "Gelu"
            yield Edit(partial(_approximated, node, exact), {node: edited(node, _as(exact))})


def _approximated(node: Node, exact: str) -> Diagnosis:
    template = (
        "{op} is an approximation of GELU, which an optimiser chose for speed, and "
        "{baseline} computes the exact one. With that it agrees."
    )
    gist = f"use the exact {exact} (or optimise again without enable_gelu_approximation)"
    remedy = Remedy(gist, Patch({node.path: _as(exact)}))
    return Diagnosis("rewrite", Evidence(template, op=node.op_type), (remedy,), node=node)


def _as_baselines_op(case: Case) -> Iterator[Edit[Diagnosis]]:
    """Turn each node that only the subject has into each op that only the baseline has."""
    nodes = [node for node in case.nodes if case.subject.computing([node])]
    ops = case.baseline.computing(case.region.ops)
    ours, theirs = ({kind_of(op.op_type) for op in side} for side in (nodes, ops))
    for op in reversed(ops):
        if kind_of(op.op_type) in ours or op.op_type in MATMUL_LIKE:
            continue
        for node in reversed(nodes):
            if kind_of(node.op_type) in theirs or node.proto.domain:
                continue
            if isinstance(op, Node) and not op.proto.domain:
                yield _swap(case, node, op.op_type, op.proto.attribute)
            elif kind := _standard_ops().get(kind_of(op.op_type)):
                yield _swap(case, node, kind)


@cache
def _standard_ops() -> dict[str, str]:
    """Return ONNX's own ops by the name that each has in common with a torch op."""
    names = {each.name for each in defs.get_all_schemas() if not each.domain}
    return {kind_of(name): name for name in sorted(names, reverse=True)}


def _taken_out(case: Case) -> Iterator[Edit[Diagnosis]]:
    for node in case.nodes:
        if len(node.outputs) != 1 or not case.subject.computing([node]):
            continue
        for name in node.inputs:
            if name in case.subject.input_dependent and _is_like(case, name, node.outputs[0]):
                edit = passing_on(name)
                remedy = Remedy(
                    f"take {node.label!r} out", Patch({node.path: edit}), gist="take it out"
                )
                wording = partial(_diagnosis, case, node, remedy, f"without this {node.op_type}")
                yield Edit(wording, {node: edited(node, edit)})


def _is_like(case: Case, one: str, other: str) -> bool:
    """Tell whether one value could take the place of another."""
    a, b = map(case.subject.fingerprints.get, (one, other))
    return bool(a and b and (a.shape, a.dtype) == (b.shape, b.dtype))


def _swap(
    case: Case, node: Node, kind: str, attributes: Sequence[onnx.AttributeProto] | None = None
) -> Edit[Diagnosis]:
    edit, change = _as(kind, attributes), f"from {node.op_type} to {kind}"
    patch = Patch({node.path: edit})
    remedy = Remedy(f"change {node.label!r} {change}", patch, gist=f"change it {change}")
    wording = partial(_diagnosis, case, node, remedy, f"with {kind} for this {node.op_type}")
    return Edit(wording, {node: edited(node, edit)})


def _diagnosis(case: Case, node: Node, remedy: Remedy, how: str) -> Diagnosis:
    assert case.region.op is not None
    template = "{Subject} computes something other than {call}, and agrees {how}.{only}{example}"
    call = call_name(case.region.op)
    words = Evidence(template, call=call, how=how, only=only_for(case), example=example(case))
    return Diagnosis("translation", words, (remedy,), node=node)


def _as(kind: str, attributes: Sequence[onnx.AttributeProto] | None = None) -> NodeEdit:
    """Return the edit that makes a node another op, with these attributes or else its own."""

    def edit(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        if attributes is not None or node.op_type in _OWN_ATTRIBUTES:
            del node.attribute[:]
        node.attribute.extend(attributes or ())
        node.op_type = kind
        return [node]

    return edit
