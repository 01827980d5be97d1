"""Phrases that several causes share."""

from __future__ import annotations

from typing import Any

import numpy as np

from divergence.causes.case import Case
from divergence.graph import kinds
from divergence.graph.program import Op, products


def call_name(op: Op) -> str:
    """Return the torch function that the user called, or else the op's own name."""
    name = (op.call and op.call.name) or op.kind
    return name.strip("_") if name.startswith("__") else name


def show(value: Any) -> str:
    """Format a number or a short list."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, bytes):
        return repr(value.decode(errors="replace"))
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(show, value[:6])) + (", ...]" if len(value) > 6 else "]")
    return f"{value:.7g}" if isinstance(value, float) else repr(value)


def example(case: Case) -> str:
    """Show one element: the inputs that line up with it, and both results."""
    seen, evidence = case.finding.difference, case.evidence
    if seen.kind not in ("values", "non-finite") or not isinstance(evidence.expected, np.ndarray):
        return ""
    shape, inputs = evidence.expected.shape, []
    # A kernel that is at fault is seldom elementwise, and a product never is.
    lines_up = not case.same_graph and not products(case.finding.ops)
    for name, value in evidence.reference_inputs.items() if lines_up else ():
        if name in case.reference.dynamic and np.shape(value) == shape:
            inputs.append(show(value[seen.index]))
    ours, theirs = show(evidence.expected[seen.index]), show(evidence.actual[seen.index])
    given = f" (input{'s' * (len(inputs) > 1)} {', '.join(inputs)})" if inputs else ""
    where = f"At {list(seen.index)}" if seen.index else "Here"
    return f" {where}{given}, {case.plain} gives {ours} and {case.tested} gives {theirs}."


def passed_on(case: Case) -> str:
    """Name the ops after an amplifier where the damage shows, and clear them."""
    names, value = [], case.finding.value
    while (readers := case.candidate.consumers.get(value)) and readers[0].kind in kinds.LAYOUT:
        names.append(readers[0].kind)
        value = readers[0].outputs[0]
    shown = list(dict.fromkeys(names))[:4]
    verb = "passes" if len(shown) == 1 else "pass"
    return f" The {', '.join(shown)} after it only {verb} the difference on." if shown else ""


def underneath(case: Case) -> str:
    """Describe an error that is within budget, yet large where a later op looks."""
    amplifier, seen, evidence = case.finding.amplifier, case.finding.difference, case.evidence
    assert amplifier is not None
    ours, theirs = show(evidence.expected[seen.index]), show(evidence.actual[seen.index])
    return (
        f"Its error is tiny beside its other values, but not beside the small ones: {case.tested} "
        f"gives {theirs} where {case.plain} gives {ours}. {amplifier.node.kind} "
        f"{amplifier.node.label!r} magnifies that."
    )


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]
