"""`translation`: a node is the right op, and reads the wrong values or has them swapped."""

from collections.abc import Iterator
from functools import partial
from itertools import combinations, product
from typing import Any

from divergence.causes.case import Case
from divergence.causes.cause import (
    A_GRAPH,
    A_RESULT,
    TWO_PROGRAMS,
    Diagnosis,
    Proposals,
    Remedy,
    proposes,
)
from divergence.causes.gaps import before_region
from divergence.causes.messages import Evidence, call_name, show
from divergence.causes.runner import Edit
from divergence.causes.trace_guards import NOT_FROZEN
from divergence.graph.dataflow import Node
from divergence.graph.products import is_foreign
from divergence.numerics.dtypes import family
from divergence.numerics.handle import on_host
from divergence.rewriter.patch import Patch, edited, reading, renaming
from divergence.search.finding import Pair

_ORDERED = ("Concat", "Sub", "Div", "Pow", "Where", "MatMul", "Greater", "Less")


@proposes(TWO_PROGRAMS, A_GRAPH, A_RESULT, cheap=True)
def swapped_results(case: Case) -> Proposals:
    """Try each of a node's other outputs in place of the wrong one."""
    name = case.region.value
    for node in case.nodes:
        if name in node.outputs:
            others = [each for each in node.outputs if each != name]
            yield from (Edit(partial(_mixed_up, node, name, it), stops_at=it) for it in others)


def _mixed_up(node: Node, name: str, other: str) -> Diagnosis:
    template = "Its results are mixed up: {name!r} should be what it gives as {other!r}."
    patch = Patch({node.path: renaming({name: other, other: name})})
    remedy = Remedy(f"swap {name!r} and {other!r}", patch, gist="swap those results")
    return Diagnosis(
        "translation", Evidence(template, name=name, other=other), (remedy,), node=node
    )


@proposes(TWO_PROGRAMS, A_GRAPH, NOT_FROZEN, topic="other inputs")
def wrong_inputs(case: Case) -> Proposals:
    """Try reordering a node's inputs, or giving it one that only the baseline's region reads."""
    others = _unread(case)
    for node in reversed(case.nodes):
        for inputs in _rewirings(case, node, list(others)):
            wording = partial(_rewired, node, inputs)
            yield Edit(wording, {node: edited(node, reading(inputs))}, others)


def _rewired(node: Node, inputs: list[str]) -> Diagnosis:
    remedy = Remedy(f"make {node.label!r} read {show(inputs)}", Patch({node.path: reading(inputs)}))
    template = "It reads {now:show}. With {right:show} it gives {baseline}'s result."
    words = Evidence(template, now=list(node.proto.input), right=inputs)
    return Diagnosis("translation", words, (remedy,), node=node)


def _unread(case: Case) -> dict[str, Any]:
    """Return the subject's values for the inputs that only the baseline's region reads."""
    search, tensors = case.search, case.tensors
    read = {search.pairs[name].target for name in tensors.subject_inputs if name in search.pairs}
    wanted = case.baseline.input_dependent.intersection(tensors.baseline_inputs) - read
    return {
        name: on_host(search.clean(name))
        for name, pair in search.pairs.items()
        if pair.target in wanted
    }


def _rewirings(case: Case, node: Node, others: list[str]) -> Iterator[list[str]]:
    inputs = list(node.proto.input)
    for (at, now), other in product(enumerate(inputs), others):
        if now in case.subject.input_dependent and _family(case, now) == _family(case, other):
            yield [*inputs[:at], other, *inputs[at + 1 :]]
    is_on_data = node.op_type in _ORDERED and case.subject.depends_on_input(node)
    for a, b in combinations(range(len(inputs)) if is_on_data else (), 2):
        if _family(case, inputs[a]) == _family(case, inputs[b]):
            swapped = {a: inputs[b], b: inputs[a]}
            yield [swapped.get(at, name) for at, name in enumerate(inputs)]
    # Merging two Concats can put the inner one's inputs at the end.
    for start, end in combinations(range(len(inputs)) if node.op_type == "Concat" else (), 2):
        yield [*inputs[:start], *inputs[end:], *inputs[start:end]]


def _family(case: Case, name: str) -> str:
    found = case.subject.fingerprints.get(name, case.constants.get(name))
    return "" if found is None else family(found.dtype)


@proposes(TWO_PROGRAMS, A_GRAPH, NOT_FROZEN)
def lost_input(case: Case) -> Proposals:
    """Try giving a fused node an optional input, such as a mask, that an earlier one has."""
    graph = case.search.graphs[1]
    for node in filter(is_foreign, case.nodes):
        offered: dict[tuple[int, str], None] = {}
        for other in graph.ops[: node.index]:
            if other.op_type == node.op_type:
                offered.update(dict.fromkeys(enumerate(other.proto.input)))
        for at, name in offered:
            if name in graph.input_dependent and not any(node.proto.input[at : at + 1]):
                inputs = list(node.proto.input)
                inputs += [""] * (at + 1 - len(inputs))
                inputs[at] = name
                given = {name: on_host(case.search.all_clean(name))}
                wording = partial(_left_out, node, inputs, at)
                yield Edit(wording, {node: edited(node, reading(inputs))}, given, is_guess=False)


def _left_out(node: Node, inputs: list[str], at: int) -> Diagnosis:
    template = "Its input {at} is left out. With {name!r}, as other {op} nodes have, it agrees."
    patch = Patch({node.path: reading(inputs)})
    remedy = Remedy(f"give {node.label!r} that input", patch, gist="give it that input")
    words = Evidence(template, at=at, name=inputs[at], op=node.op_type)
    return Diagnosis("translation", words, (remedy,), node=node)


@proposes(TWO_PROGRAMS, A_GRAPH, NOT_FROZEN)
def uncomputed_input(case: Case) -> Proposals:
    """Try replacing a node's input by an inner baseline value that the subject never computes."""
    right = f"{case.region.value}/right"
    read = [(node, at) for node in case.nodes for at in _right_inputs(case, node)]
    for target in _inner_floats(case):
        for node, at in read:
            inputs = list(node.proto.input)
            ours = case.subject.fingerprints.get(inputs[at])
            if ours is None or ours.group != case.baseline.fingerprints[target].group:
                continue
            inputs[at] = right
            given = {right: Pair.like(target, ours).convert(case.baseline_value(target))}
            wording = partial(_uncomputed, case, node, at, target)
            yield Edit(wording, {node: edited(node, reading(inputs))}, given, is_guess=False)


def _inner_floats(case: Case) -> Iterator[str]:
    """Yield the float values inside the baseline's region, the latest first."""
    baseline = case.baseline
    for op in reversed(baseline.working(case.region.ops)):
        for name in op.outputs:
            found = baseline.fingerprints.get(name)
            is_inner = baseline.origin(name) != baseline.origin(case.region.target)
            if is_inner and found and family(found.dtype) == "float":
                yield name


def _right_inputs(case: Case, node: Node) -> Iterator[int]:
    """Yield the positions of a node's inputs that have a pair, or serve nodes not at fault."""
    program, faulty = case.subject, case.search.faulty_nodes
    for at, name in enumerate(node.proto.input):
        if name in program.input_dependent:
            readers = filter(program.depends_on_input, program.consumers[name])
            if name in case.search.pairs or not faulty.issuperset(readers):
                yield at


def _uncomputed(case: Case, node: Node, at: int, target: str) -> Diagnosis:
    maker = case.baseline.producer[target]
    source = case.baseline.place(maker).source
    template = (
        "It reads {now!r} where {baseline} uses the result of {call}{line}, which no node "
        "computes. With that it agrees."
    )
    line = f" at {source}" if source else None
    words = Evidence(template, now=node.proto.input[at], call=call_name(maker), line=line)
    return Diagnosis("translation", words, node=node, beside=before_region(case))
