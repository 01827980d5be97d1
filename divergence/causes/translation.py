"""`translation`: the nodes compute something other than the torch call, for some or all inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from divergence.causes.case import Case, Diagnosis
from divergence.causes.stand_ins import unaccounted
from divergence.causes.tracing import could_be_branch, could_be_frozen
from divergence.causes.wording import call_name, example, sentence
from divergence.causes.wrong_op import wrong_op
from divergence.graph.program import Given, Op
from divergence.numerics.compare import compare
from divergence.numerics.dtypes import Array, family, widen
from divergence.numerics.values import peak, shaped_like


def _distinct(indices: Array) -> Array:
    steps = (
        np.arange(indices.shape[0]).reshape(-1, *[1] * (indices.ndim - 1)) if indices.ndim else 0
    )
    return np.broadcast_to(steps, indices.shape)


# What is wrong with an input, the types that it applies to, and how to take it away.
_EDGES: tuple[tuple[str, tuple[str, ...], Callable[[Array], Any]], ...] = (
    ("masked positions", ("bool",), np.ones_like),
    ("masked positions", ("bool",), np.zeros_like),
    ("NaN or infinity", ("float",), lambda x: np.nan_to_num(widen(x), nan=0, posinf=1, neginf=-1)),
    ("zeros", ("float", "int"), lambda x: np.where(x == 0, 1, x)),
    ("tiny magnitudes", ("float",), lambda x: np.where(np.abs(x) < 1e-3, widen(x) * 1e4 + 0.1, x)),
    ("large magnitudes", ("float",), lambda x: widen(x) * (4 / max(peak(x), 4))),
    ("negative values", ("float", "int"), np.abs),
    ("repeated indices", ("int",), _distinct),
    ("values that lie exactly on a boundary", ("float",), lambda x: widen(x) * 1.003),
)


def explain(case: Case) -> Diagnosis | None:
    if case.same_graph or case.finding.op is None or case.finding.raised:
        return None
    name = call_name(case.finding.op)
    advice = (
        "Write that line with other ops, or try the other exporter or a newer opset."
        if case.stage == "export"
        else ""
    )
    if edge := next(_curing_edges(case), None):
        words = (
            f"{sentence(case.tested)} gets {name} wrong for {edge}: on the same inputs without "
            "them, both agree."
        )
    elif (
        _is_one_call(case)
        and not unaccounted(case)
        and (_same_line(case) or not could_be_frozen(case))
    ):
        words = (
            f"{sentence(case.tested)} computes something other than {name}; no attribute or weight "
            "explains it."
        )
    else:
        return None
    # A frozen branch would be "mended" for this input alone.
    node, remedy = (None if could_be_frozen(case) else wrong_op(case)) or (None, None)
    remedies = (remedy,) if remedy else ()
    return Diagnosis("translation", words + example(case), remedies, advice, node=node)


def _curing_edges(case: Case) -> Iterator[str]:
    """Yield each kind of input value without which the two regions agree."""
    divides = any(node.kind in ("Div", "Mod") for node in case.finding.nodes)
    for edge, families, remove in () if could_be_branch(case) else _EDGES:
        if divides and remove is _distinct:
            continue  # it makes a zero, and an integer division by that kills the process
        ours, theirs = {}, {}
        for name, target, value in _shared_inputs(case):
            if family(value.dtype) in families:
                changed = np.asarray(remove(value)).astype(value.dtype)
                if not _same_bytes(changed, value):
                    ours[target], theirs[name] = changed, case.search.pairs[name].convert(changed)
        if ours and _agree_on(case, ours, theirs, uniform="bool" in families):
            yield edge


def _shared_inputs(case: Case) -> Iterator[tuple[str, str, Array]]:
    """Yield each input's name on both sides, and the reference's value."""
    pairs, evidence = case.search.pairs, case.evidence
    for name, given in evidence.candidate_inputs.items():
        if name in pairs and name in case.candidate.dynamic:
            for target, value in evidence.reference_inputs.items():
                is_tensor = isinstance(value, np.ndarray)
                if is_tensor and (target == pairs[name].target or _same_bytes(value, given)):
                    yield name, target, value


def _same_bytes(value: Array, other: Any) -> bool:
    return value.size == np.size(other) and value.tobytes() == np.asarray(other).tobytes()


def _agree_on(case: Case, ours: Given, theirs: Given, *, uniform: bool) -> bool:
    """Unless `uniform`, a result that is the same everywhere does not count."""
    expected, actual = case.run_reference(given=ours), case.run_candidate(given=theirs)
    if not all(isinstance(each, np.ndarray) for each in (expected, actual)):
        return False
    if case.finding.difference.kind != "shape":
        expected = shaped_like(expected, actual)
    if expected.shape != actual.shape or not expected.size:
        return False
    varied = uniform or expected.size == 1 or bool((expected != expected.flat[0]).any())
    return varied and compare(expected, actual).error <= case.finding.allowed


def _is_one_call(case: Case) -> bool:
    program = case.reference

    def origin(op: Op) -> object:
        return op if program.is_graph else op.call or program.place(op).source or op

    return len(set(map(origin, program.working(case.finding.ops)))) <= 1


def _same_line(case: Case) -> bool:
    """Tell whether the exporter itself says that the nodes stand for this call."""
    seen = case.reference.place(case.finding.op).source
    written = case.candidate.place(case.finding.node).source
    return seen is not None and written is not None and seen.text == written.text
