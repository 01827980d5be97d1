"""Searches again inside any If, Loop, Scan or function that holds a finding."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from divergence.bisector.search import Search
from divergence.graph.dataflow import Node
from divergence.graph.evaluator import survey
from divergence.graph.program import Op, Program
from divergence.runtime.program import OnnxProgram
from divergence.runtime.unroll import has_body, unroll


def look_inside(search: Search, walk: Callable[[Program, Program], Search]) -> Search:
    """Return the search of the unrolled graph, unless the outer node itself is at fault."""
    reference, candidate = search.reference, search.candidate
    if not isinstance(candidate, OnnxProgram):
        return search
    chosen = _with_bodies(candidate, (node for each in search.findings for node in each.nodes))
    if not chosen:
        return search
    if isinstance(reference, OnnxProgram) and reference.model is candidate.model:
        nodes = unroll(reference, chosen)
        inner = walk(reference.with_nodes(nodes), candidate.with_nodes(nodes))
    else:
        if isinstance(reference, OnnxProgram):
            ops = (op for each in search.findings for op in each.ops)
            reference = _opened(reference, _with_bodies(reference, ops))
        inner = walk(reference, _opened(candidate, chosen))
    if not any(finding.matters for finding in inner.findings):
        _inherit_effects(inner, search)
    return inner if inner.findings else search


def _with_bodies(program: OnnxProgram, ops: Iterable[Op]) -> set[Op]:
    return {op for op in ops if isinstance(op, Node) and has_body(program, op)}


def _opened(program: OnnxProgram, chosen: set[Op]) -> OnnxProgram:
    opened = program.with_nodes(unroll(program, chosen))
    survey(opened, opened.prints)
    return opened


def _inherit_effects(inner: Search, outer: Search) -> None:
    """A fault is measured with its later iterations correct, and those may repair it."""
    around = {n.path: f for f in outer.findings for n in f.nodes}
    for finding in inner.findings:
        if whole := around.get(finding.node.path[:1]):
            finding.matters, finding.effect = whole.matters, whole.effect
