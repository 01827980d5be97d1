"""`translation`: a node is the right op, and reads the wrong values or has them swapped."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, islice, product
from typing import Any

import onnx

from divergence.causes.case import Case, Diagnosis, Remedy
from divergence.causes.luck import agrees_at_large
from divergence.causes.tracing import could_be_frozen
from divergence.causes.wording import show
from divergence.graph.dataflow import Node
from divergence.graph.patch import Edit, Patch, edited
from divergence.numerics.dtypes import is_float

_TRIALS = 32
_ORDERED = ("Concat", "Sub", "Div", "Pow", "Where", "MatMul", "Greater", "Less")


def explain(case: Case) -> Diagnosis | None:
    # A frozen branch that picks another tensor would be "mended" for this input alone.
    if case.same_graph or case.graph is None or could_be_frozen(case):
        return None
    others = _unread(case)
    for node, inputs in islice(_rewirings(case, list(others)), _TRIALS):
        edit = _reading(inputs)
        rewired = replace(edited(node, edit), inputs=tuple(dict.fromkeys(filter(None, inputs))))
        if agrees_at_large(case, {node: rewired}, others):
            now, right = show(list(node.proto.input)), show(inputs)
            remedy = Remedy(f"make {node.label!r} read {right}", Patch({node.path: edit}))
            words = f"It reads {now}. With {right} it gives {case.plain}'s result."
            return Diagnosis("translation", words, (remedy,), node=node)
    return None


def _unread(case: Case) -> dict[str, Any]:
    """Return the candidate's values for the inputs that only the reference's region reads."""
    search, evidence = case.search, case.evidence
    read = {search.pairs[name].target for name in evidence.candidate_inputs if name in search.pairs}
    wanted = case.reference.dynamic.intersection(evidence.reference_inputs) - read
    return {
        name: search.clean(name) for name, pair in search.pairs.items() if pair.target in wanted
    }


def _rewirings(case: Case, others: list[str]) -> Iterator[tuple[Node, list[str]]]:
    for node in reversed(case.nodes):
        inputs = list(node.proto.input)
        # Only floats, since an integer that lands in a divisor or an index can kill the process.
        floats = [
            at for at, name in enumerate(inputs) if name and is_float(case.candidate_value(name))
        ]
        for at, other in product(floats, others):
            if inputs[at] in case.candidate.dynamic:
                yield node, [*inputs[:at], other, *inputs[at + 1 :]]
        for a, b in combinations(floats, 2) if node.kind in _ORDERED else ():
            swapped = {a: inputs[b], b: inputs[a]}
            yield node, [swapped.get(at, name) for at, name in enumerate(inputs)]


def _reading(inputs: list[str]) -> Edit:
    def edit(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        node.input[:] = inputs
        return [node]

    return edit
