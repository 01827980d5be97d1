"""`kernel`: a recorded result is not what its node gives on the recorded inputs."""

import numpy as np

from divergence.causes.case import Case
from divergence.causes.cause import ONE_GRAPH, Diagnosis, Need, cause
from divergence.causes.clauses import example, magnified_later
from divergence.causes.messages import Evidence
from divergence.causes.second_runtime import third_opinion
from divergence.dialect import option_with, remote_side
from divergence.numerics.compare import agree
from divergence.numerics.dtypes import is_float
from divergence.numerics.values import decimals
from divergence.program.op_types import LAYOUT
from divergence.rewriter.promote import how_to_promote
from divergence.search.finding import Kind
from divergence.search.locations import unrecorded_inputs

_A_RECORDING = Need(lambda case: case.graph_backend.recorded, "this side can be run")


_STEPS = 10  # of the last decimal; the node's recorded inputs are rounded too


@cause(ONE_GRAPH, _A_RECORDING, cheap=True)
def few_decimals(case: Case) -> Diagnosis | None:
    """`precision`: the values were written as text or rounded, and differ by no more than that."""
    count = decimals(case.tensors.actual) if case.local.difference.kind == "values" else None
    if count is None or decimals(case.tensors.expected) is not None:
        return None
    recorded = case.graph_backend.recorded
    assert recorded is not None
    given = case.tensors.subject_inputs
    # A result may be round by nature, as that of a Range is, so an input must be round too.
    if not any(decimals(recorded.read(name, given[name])) for name in given if name in recorded):
        return None
    if case.local.difference.worst > _STEPS * 10.0**-count:
        return None
    template = (
        "The recording has only {count} decimal places, an input here is rounded too, and it is "
        "off by at most {steps} units of the last. That may be their rounding alone."
    )
    words = Evidence(template, count=count, steps=_STEPS)
    advice = f"Save the values in full, or pass {option_with('precision', 'float16')}."
    return Diagnosis("precision", words, advice=advice)


@cause(ONE_GRAPH, _A_RECORDING, cheap=True)
def recorded(case: Case) -> Diagnosis | None:
    graph = case.search.graphs[1]
    assert graph.backend.recorded is not None
    if case.local.kind is Kind.ILL_CONDITIONED:
        return None
    if unrecorded := unrecorded_inputs(case.search, case.region):
        template = "That run may have been fed another {name!r}, so this shows nothing of the node."
        return Diagnosis(
            "unknown", Evidence(template, name=unrecorded[0]), advice="Record the inputs too."
        )
    if _is_reordered(case):
        words = Evidence(
            "The recorded result has the right numbers in another order. It may only have been "
            "saved in another layout, such as NHWC; then the nodes after it seem wrong too."
        )
        return Diagnosis("unknown", words, advice="Save each value in the graph's own layout.")
    if len(nodes := graph.working(case.nodes)) > 1:
        template = (
            "No value between these {count} nodes was recorded, so the fault is in any of them."
        )
        return Diagnosis(
            "unknown", Evidence(template, count=len(nodes)), advice=how_to_promote(nodes)
        )
    template = (
        "Replayed on the recorded inputs, it gives another result than was recorded.{more}{opinion}"
    )
    has_weights = any(map(is_float, case.constants.values()))
    if has_weights and not graph.backend.recorded.is_of_this_model:
        template += " That is its kernel's fault only if that run had the same weights."
    more = Evidence(" {it}", it=magnified_later(case)) if case.finding.amplifier else example(case)
    advice = f"To try remedies, run that side through {remote_side()}."
    return Diagnosis(
        "kernel", Evidence(template, more=more, opinion=third_opinion(case)), advice=advice
    )


def _is_reordered(case: Case) -> bool:
    expected, actual = case.tensors.expected, case.tensors.actual
    moves = all(node.op_type in LAYOUT for node in case.subject.working(case.nodes))
    return (
        not moves and np.ndim(actual) > 2 and agree(np.sort(expected, None), np.sort(actual, None))
    )
