"""`attribute`: another legal value of an attribute makes the node agree."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np
from onnx import helper

from divergence import budgets
from divergence.backends.ort.schemas import Attribute, attributes_of
from divergence.causes.case import Case, torch_ops_of
from divergence.causes.cause import (
    NOTHING_MISSING,
    TWO_PROGRAMS,
    Diagnosis,
    Need,
    Proposals,
    Remedy,
    proposes,
)
from divergence.causes.messages import Evidence, call_name, show
from divergence.causes.model.attribute_values import TYPES, is_legal, other_values
from divergence.causes.model.op_families import is_other_op
from divergence.causes.runner import Edit
from divergence.graph.dataflow import Node
from divergence.numerics.compare import agree
from divergence.numerics.dtypes import is_float
from divergence.program.op_types import (
    CONTROL_FLOW,
    LAYOUT,
    MATMUL_LIKE,
    computes_in_integers,
    kind_of,
    quantises,
)
from divergence.program.program import Op, in_order
from divergence.rewriter.patch import Patch, edited, with_attributes

if TYPE_CHECKING:
    from divergence.pytorch.tracing.ops import Argument, EagerOp

_FUSED = ("Attention", "RotaryEmbedding")  # the standard ops that are like a vendor's


# An Elu agrees with a Relu once its alpha is zero, but is still the wrong op.
_SAME_OP = Need(lambda case: not is_other_op(case), "it is another op")


@proposes(TWO_PROGRAMS, NOTHING_MISSING, _SAME_OP, topic="attributes", most=budgets.ATTRIBUTE_EDITS)
def attribute(case: Case) -> Proposals:
    for nodes, changes in _trials(case):
        edit = with_attributes(changes)
        changed: dict[Op, Op] = {node: edited(node, edit) for node in nodes}
        yield Edit(partial(changed_attributes, case, nodes, changes), changed)


def _trials(case: Case) -> Iterator[tuple[list[Node], dict[str, Any]]]:
    """Yield changes to each node alone, and to all of one type together, as in a GRU's layers.

    Single attributes go first, then all that differ from the baseline's, and then any two.
    """
    nodes = sorted(case.nodes, key=lambda node: node is not case.region.node)
    nodes = [n for n in nodes if computes_in_integers(n.op_type) or not quantises(n.op_type)]
    options = {node: dict(_options(case, node)) for node in nodes}
    by_type: dict[str, list[Node]] = {}
    for node in options:
        by_type.setdefault(node.op_type, []).append(node)
    groups = [[node] for node in options]
    groups += [each for kind, each in by_type.items() if len(each) > 1 and kind not in LAYOUT]
    for group in groups:
        yield from ((group, each) for each in _changes(options[group[0]], 1))
    for node in options:
        if changes := _as_given(case, node):
            yield [node], changes
    for group in groups:
        yield from ((group, each) for each in _changes(options[group[0]], 2))


def _as_given(case: Case, node: Node) -> dict[str, Any]:
    """Return the attributes that the baseline's op of the same kind sets differently."""
    alike = [op for op in case.region.ops if kind_of(op.op_type) == kind_of(node.op_type)]
    if not alike:
        return {}
    now = _current(case, node)
    given = _current(case, alike[0]) if isinstance(alike[0], Node) else {}
    for op in torch_ops_of(case.baseline, alike[:1]):
        for name, value, *_ in op.arguments():
            if isinstance(value, bool):
                given[name] = int(value)
            elif name == "padding" and len(value) * 2 == len(now.get("pads", ())):
                given["pads"] = [*value, *value]
    settable = {each.name for each in declared_attributes(case, node)}.difference(TYPES)
    return {
        name: value for name, value in given.items() if name in settable and value != now.get(name)
    }


def changed_attributes(case: Case, nodes: list[Node], changes: dict[str, Any]) -> Diagnosis:
    """Say what some nodes' attributes are and should be, and offer the patch."""
    now, words = _current(case, nodes[0]), None
    for name, value in changes.items():
        template = "{before}; " if words else ""
        held = now[name] if name in now else _worked_out_default(case, nodes[0], name)
        if name in nodes[0].attributes:
            template += "{name} is {now:show}"
        else:
            template += "{name} is not set" + ("" if held is None else ", and so is {now:show}")
        template += ", where {baseline}'s result needs {value:show}"
        words = Evidence(template, before=words, name=name, now=held, value=value)
    todo = "set " + " and ".join(f"{name} to {show(value)}" for name, value in changes.items())
    if len(nodes) > 1:
        todo += f" in all {len(nodes)} {nodes[0].op_type} nodes of the group"
    remedy = Remedy(todo, Patch({node.path: with_attributes(changes) for node in nodes}))
    return Diagnosis(
        "attribute", Evidence("{changes}.", changes=words), (remedy,), node=in_order(nodes)[0]
    )


def _worked_out_default(case: Case, node: Node, name: str) -> float | None:
    """Return the default that a kernel derives from a size, as attention does for its scale."""
    sizes = [each for each in implied_values(case) if isinstance(each, int) and each > 0]
    for value in (size**-0.5 for size in sizes if name == "scale"):
        result = case.run_subject({node: edited(node, with_attributes({name: value}))})
        if agree(case.tensors.actual, result):
            return float(value)
    return None


def _changes(options: dict[str, list[Any]], count: int) -> Iterator[dict[str, Any]]:
    """Yield changes to this many attributes. They take turns, so that none uses up the budget."""
    singles = []
    for turn in range(max(map(len, options.values()), default=0)):
        singles += [(name, values[turn]) for name, values in options.items() if turn < len(values)]
    if count > 1:  # only modes and flags are combined
        singles = [(name, value) for name, value in singles if isinstance(value, bytes | int)]
    for chosen in map(dict, combinations(singles, count)):
        if len(chosen) == count:
            yield chosen


def declared_attributes(case: Case, node: Node) -> list[Attribute]:
    domain = node.proto.domain
    return attributes_of(node.op_type, domain, case.search.graphs[1].model.opset(domain))


def _current(case: Case, node: Node) -> dict[str, Any]:
    defaults = {a.name: a.default for a in declared_attributes(case, node) if a.default is not None}
    return defaults | node.attributes


def _options(case: Case, node: Node) -> Iterator[tuple[str, list[Any]]]:
    """Yield each of a node's attributes, with the other values to try for it."""
    declared, now = declared_attributes(case, node), _current(case, node)
    if not declared or node.op_type in {"Constant", *CONTROL_FLOW}:
        return
    likely = baseline_arguments(case)
    if node.proto.domain or node.op_type in _FUSED:
        likely = likely + implied_values(case)
    same_ops = [op for op in case.region.ops if isinstance(op, Node) and op.op_type == node.op_type]
    counterparts = [_current(case, op) for op in same_ops]
    rank = np.ndim(case.subject_value(node.inputs[0])) if node.inputs else 0
    for attribute in declared:
        name = attribute.name
        if name in TYPES:
            continue
        # Between two files, the other's value of this very attribute comes first.
        theirs = [
            each[name] for each in counterparts if name in each and each[name] != now.get(name)
        ]
        yield name, theirs[:1] + other_values(attribute, now.get(name), likely, rank)


def implied_values(case: Case) -> list[Any]:
    """Return likely attribute values for a fused op, from the baseline's shapes and scalars.

    The baseline has no attributes to copy: these numbers appear only in those two forms.
    """
    names = [name for op in case.region.ops for name in op.inputs]
    found = list(filter(None, map(case.baseline.fingerprints.get, names)))
    scalars = [each for each in baseline_arguments(case) if type(each) is float]
    for name in names:
        known = case.baseline.fingerprints.get(name)
        if name not in case.baseline.input_dependent and (known is None or known.size == 1):
            value = case.baseline_value(name)
            scalars += [value.item()] if is_float(value) and value.size == 1 else []
    sizes = [size for each in found if len(each.shape) == 4 for size in each.shape[1:]]
    return list(dict.fromkeys([*sizes, *scalars, *(1 / each for each in scalars if each)]))


@proposes(NOTHING_MISSING, most=budgets.ATTRIBUTE_EDITS)
def argument(case: Case) -> Proposals:
    """Between two modules, try other values for each argument of the subject's torch ops."""
    likely = baseline_arguments(case)
    for op in torch_ops_of(case.subject, case.region.nodes):
        if op.op_type in MATMUL_LIKE:
            continue
        for now in filter(op.can_set, op.arguments()):
            for value in _alternatives(now.value, likely):
                if not now.structural or is_legal(now.name, value):
                    changed = op.with_argument(now.name, value)
                    yield Edit(partial(_other_argument, op, now, value), {op: changed})


def _other_argument(op: EagerOp, now: Argument, value: Any) -> Diagnosis:
    template = "{call} runs with {now.name}={now.value:show}; with {value:show} both sides agree."
    words = Evidence(template, call=call_name(op), now=now, value=value)
    return Diagnosis("attribute", words, advice="Change that argument.", place=op.place, node=op)


def _alternatives(value: Any, likely: list[Any]) -> list[Any]:
    if isinstance(value, bool):
        return [not value]
    others: list[Any] = []
    if value is None or isinstance(value, int):
        others = [0, 1]
    elif isinstance(value, str):
        others = ["none", "tanh"]
    if isinstance(value, int | float | str | list):
        others += [hint for hint in likely if type(hint) is type(value)]
    return [other for other in others if other != value]


def baseline_arguments(case: Case) -> list[Any]:
    """Return the baseline's argument and attribute values, which are the likeliest to be right."""
    attributes = [a for op in case.region.ops if isinstance(op, Node) for a in op.proto.attribute]
    return [
        *(argument.value for op in case.torch_ops for argument in op.arguments()),
        *(helper.get_attribute_value(a) for a in attributes if not a.HasField("t")),
    ]
