"""A patch that puts the reference file's own nodes in place of the candidate's."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import helper

from divergence.causes.case import Case
from divergence.graph.dataflow import Node, subgraphs
from divergence.graph.patch import Edit, Patch, renamed
from divergence.graph.program import NodePath, Op, boundary
from divergence.numerics.values import peak
from divergence.runtime.program import OnnxProgram

_MOST_OPS = 48


def graft(case: Case, largest: float) -> tuple[Patch, list[str]] | None:
    """Graft the region, and what follows it until the values are below `largest` again."""
    reference, graph, search = case.reference, case.graph, case.search
    if not isinstance(reference, OnnxProgram) or graph is None:
        return None
    twins = {
        pair.target: name
        for name, pair in reversed(search.pairs.items())
        if pair.target in reference.prints and pair.shape == reference.prints[pair.target].shape
    }
    ops, ends = _extent(case, twins, largest)
    nodes = [reference.ops[op.index] for op in ops]
    makers = [graph.producer.get(twins.get(end, "")) for end in ends]
    flat = all(
        isinstance(n, Node) and len(n.path) == 1 and not any(subgraphs(n.proto))
        for n in [*nodes, *makers]
    )
    if not flat or len(ops) > _MOST_OPS:
        return None
    prefix = f"{case.finding.value}/float32/"
    added, weights = [], {}
    for name in boundary(ops):
        if name in twins:
            added.append(_cast(twins[name], prefix + name, reference.prints[name].dtype))
        else:
            weights[prefix + name] = reference.source(name)
    added += [_prefixed(node.proto, prefix) for node in nodes]
    edits: dict[NodePath, Edit] = {}
    for end, maker in zip(ends, makers, strict=True):
        assert isinstance(maker, Node)
        back = _cast(prefix + end, twins[end], search.pairs[twins[end]].dtype)
        edits[maker.path] = _take_over(twins[end], prefix, [*added, back])
        added = []
    return Patch(edits, weights), [node.label for node in reference.working(nodes)]


def _extent(case: Case, twins: dict[str, str], largest: float) -> tuple[list[Op], list[str]]:
    reference = case.reference
    pending = [case.finding.target]
    ends: list[str] = []
    passed: set[str] = set()
    while pending and len(passed) <= _MOST_OPS:
        name = pending.pop(0)
        if name in passed or name in ends:
            continue
        readers = reference.consumers.get(name, [])
        may_end = name in twins
        if may_end and readers and largest < np.inf:
            may_end = peak(case.search.values.get(name)) <= largest
        if may_end:
            ends.append(name)
        else:
            passed.add(name)
            pending += [op.outputs[0] for op in readers]
    outside = twins.keys() - passed - set(ends)
    return reference.ancestors(ends + pending, outside.__contains__), ends


def _cast(source: str, result: str, dtype: Any) -> onnx.NodeProto:
    return helper.make_node(
        "Cast", [source], [result], f"{result}/Cast", to=helper.np_dtype_to_tensor_dtype(dtype)
    )


def _prefixed(source: onnx.NodeProto, prefix: str) -> onnx.NodeProto:
    node = renamed(
        source, {name: prefix + name for name in [*source.input, *source.output] if name}
    )
    node.name = prefix + (source.name or source.output[0])
    return node


def _take_over(value: str, prefix: str, nodes: list[onnx.NodeProto]) -> Edit:
    def edit(old: onnx.NodeProto) -> list[onnx.NodeProto]:
        old.output[:] = [f"{prefix}unused/{name}" if name == value else name for name in old.output]
        return [old, *nodes]

    return edit
