"""Pieces of evidence that several causes give."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import helper

from divergence.causes.case import Case, torch_ops_of
from divergence.causes.messages import Evidence, op_name, show
from divergence.graph.dataflow import Node
from divergence.numerics.compare import Difference, compare
from divergence.numerics.dtypes import Array, as_wide, epsilon, is_float
from divergence.numerics.handle import on_host
from divergence.numerics.tolerances import DRIFT_ULPS
from divergence.program.op_types import LAYOUT
from divergence.program.program import Op, Program, in_order, products
from divergence.report.text import listed
from divergence.search.finding import Kind


def example(case: Case) -> Evidence | None:
    """Show the worst element: the inputs that line up with it, and both results."""
    seen, tensors = case.local.difference, case.tensors
    if seen.kind not in ("values", "non-finite") or not isinstance(tensors.expected, np.ndarray):
        return None
    if case.local.kind is Kind.VARIES:  # both results are then one side's
        return None
    # A kernel that is at fault is seldom elementwise, and a product never is.
    lines_up = not case.same_graph and not products(case.region.ops)
    inputs = []
    for name, value in tensors.baseline_inputs.items() if lines_up else ():
        if name in case.baseline.input_dependent and np.shape(value) == tensors.expected.shape:
            inputs.append(show(value[seen.index]))
    noun = "input" if len(inputs) == 1 else "inputs"
    return Evidence(
        " {where}{given}, {baseline} gives {expected:show} and {subject} gives {actual:show}.",
        where=f"At {list(seen.index)}" if seen.index else "Here",
        given=f" ({noun} {', '.join(inputs)})" if inputs else None,
        **worst_element(case),
    )


def worst_element(case: Case) -> dict[str, Any]:
    index = case.local.difference.index
    return {"expected": case.tensors.expected[index], "actual": case.tensors.actual[index]}


def passed_on(case: Case) -> Evidence | None:
    """Name the ops after an amplifier where the damage shows, which are not at fault."""
    names, value = [], case.region.value
    while (readers := case.subject.consumers.get(value)) and readers[0].op_type in LAYOUT:
        names.append(readers[0].op_type)
        value = readers[0].outputs[0]
    ops = [name for name in dict.fromkeys(names) if name != "Identity"][:4]
    words = " The {ops:join} after it only {verb} the difference on."
    return Evidence(words, ops=ops, verb="passes" if len(ops) == 1 else "pass") if ops else None


def magnified_later(case: Case) -> Evidence:
    """Describe an error that is within tolerance, yet large where a later op looks."""
    assert case.finding.amplifier is not None
    element, dtype = worst_element(case), case.tensors.expected.dtype
    template = "Its error is tiny beside its other values, but not beside the small ones"
    ulps = case.local.difference.error / epsilon(dtype)
    if ulps > DRIFT_ULPS:
        template = "It drifts by {ulps:.0f} ulps of its values' size, which is more than rounding"
    template += (
        ": {subject} gives {actual:show} where {baseline} gives {expected:show}. {by.op_type} "
        "{by.label!r} magnifies that."
    )
    return Evidence(template, by=case.finding.amplifier.region.node, ulps=ulps, **element)


def fusion_advice(case: Case) -> str:
    """Suggest doing without a vendor's fused node, if the suspect is one that a tool put in."""
    node = case.region.node
    is_fusion = isinstance(node, Node) and node.proto.domain == "com.microsoft"
    if is_fusion and not (case.same_graph or case.is_quantised):
        return f"Turn off the fusion that makes {node.op_type}."
    return ""


def ops_with_arguments(program: Program, ops: list[Op]) -> str:
    """List a region's ops, each with its attributes or the arguments that were given."""
    writes = [op for op in program.working(ops) if op.op_type == "write_through_view"]
    shown = in_order({*program.computing(ops), *writes}) or program.working(ops) or ops
    return listed([_with_arguments(program, op) for op in shown], 6) or "nothing"


def _with_arguments(program: Program, op: Op) -> str:
    if isinstance(op, Node):
        plain = (a for a in op.proto.attribute if not (a.HasField("t") or a.HasField("g")))
        given = {each.name: helper.get_attribute_value(each) for each in plain}
    elif op_name(op) != op.op_type:  # its arguments are the tracer's own too
        return op_name(op)
    else:
        given = {}
        for each in torch_ops_of(program, [op])[0].arguments():
            if each.value not in (each.default, sys.maxsize):  # the end of an open slice
                given[each.name] = each.value
    arguments_text = ", ".join(f"{name}={show(value)}" for name, value in given.items())
    return f"{op.op_type}({arguments_text})" if given else op.op_type


def moved_inputs(case: Case) -> Evidence | None:
    """Say by how much the inputs differ, and what that does; nothing if none is a float."""
    moved = max(_float_inputs(case), key=lambda item: item[0].error, default=None)
    if moved is None:
        return None
    seen, clean, value = moved
    margin = _margin(case, clean, value) if seen.kind == "values" else None
    template = " by at most {gap:.1e}, and that changes its result{margin}"
    return Evidence(template, gap=seen.worst, margin=margin)


def _float_inputs(case: Case) -> Iterator[tuple[Difference, Array, Array]]:
    pairs, tensors = case.search.pairs, case.tensors
    for name, value in tensors.subject_inputs.items():
        if name in pairs and is_float(value):
            if (target := pairs[name].target) in tensors.baseline_inputs:
                clean = pairs[name].convert(tensors.baseline_inputs[target])
            elif name in case.subject.input_dependent:  # the baseline's ops read a reshape of it
                clean = on_host(case.search.clean(name))
            else:
                clean = value
            yield compare(clean, value), clean, value


def _margin(case: Case, clean: Array, value: Array) -> Evidence | None:
    """Show the input behind the worst element, if the op works element by element."""
    index, tensors = case.local.difference.index, case.tensors
    if value.shape != np.shape(tensors.actual) or len(index) != value.ndim:
        return None
    a, b = float(as_wide(clean)[index]), float(as_wide(value)[index])
    template = ": {a:.9g} gives {expected:show}, and {b:.9g} gives {actual:show} (margin {gap:.1e})"
    return Evidence(template, a=a, b=b, gap=abs(a - b), **worst_element(case))
