"""`attribute`: another legal value of an attribute makes the node agree."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations, islice
from typing import Any

import numpy as np
from onnx import defs, helper

from divergence.causes.case import Case, Diagnosis, Remedy
from divergence.causes.legal_values import hints, other_values
from divergence.causes.wording import show
from divergence.graph import kinds
from divergence.graph.dataflow import Node
from divergence.graph.patch import Patch, edited, with_attributes
from divergence.numerics.values import size_of

_WORK = 1 << 31  # bytes that all trials together may touch


def explain(case: Case) -> Diagnosis | None:
    if case.same_graph or case.finding.missing:  # an attribute could only make up for the lost op
        return None
    size = size_of([case.evidence.expected, *case.evidence.candidate_inputs.values()])
    nodes = sorted(case.nodes, key=lambda node: node is not case.finding.node)
    options = [
        (node, dict(_options(case, node))) for node in nodes if not kinds.quantises(node.kind)
    ]
    trials = (
        (node, dict(changes))
        for count in (1, 2)
        for node, each in options
        for changes in _changes(each, count)
    )
    for node, changes in islice(trials, min(max(_WORK // (size + 1), 16), 200)):
        if case.agrees(case.run_candidate({node: edited(node, with_attributes(changes))})):
            now = _current(case, node)
            said = "; ".join(
                f"{name} is {show(now.get(name, 'unset'))}, and {case.plain} computes {show(value)}"
                for name, value in changes.items()
            )
            todo = " and ".join(f"{name} to {show(value)}" for name, value in changes.items())
            remedy = Remedy(f"set {todo}", Patch({node.path: with_attributes(changes)}))
            return Diagnosis("attribute", f"{said}.", (remedy,), node=node)
    return None


def _changes(options: dict[str, list[Any]], count: int) -> Iterator[list[tuple[str, Any]]]:
    """Attributes take turns, so that none uses up the trials. Pairs are of modes only."""
    singles = sorted(
        ((at, name, v) for name, values in options.items() for at, v in enumerate(values)),
        key=lambda s: s[0],
    )
    usable = [(name, v) for _, name, v in singles if count == 1 or isinstance(v, bytes | int)]
    return (
        list(each)
        for each in combinations(usable, count)
        if len({name for name, _ in each}) == count
    )


def _schema(case: Case, node: Node) -> defs.OpSchema | None:
    assert case.graph is not None
    domain = node.proto.domain
    try:
        return defs.get_schema(node.kind, case.graph.model.opset(domain), domain)
    except defs.SchemaError:
        return None


def _current(case: Case, node: Node) -> dict[str, Any]:
    schema = _schema(case, node)
    declared = schema.attributes.values() if schema else ()
    defaults = [each.default_value for each in declared if each.default_value.type]
    return {a.name: helper.get_attribute_value(a) for a in [*defaults, *node.proto.attribute]}


def _options(case: Case, node: Node) -> Iterator[tuple[str, list[Any]]]:
    schema, now = _schema(case, node), _current(case, node)
    if schema is None or not schema.attributes or node.kind in {"Constant", *kinds.CONTROL_FLOW}:
        return
    likely = hints(case)
    rank = np.ndim(case.candidate_value(node.inputs[0])) if node.inputs else 0
    for name, attribute in schema.attributes.items():
        yield name, other_values(attribute, now.get(name), likely, rank)
