"""`weights`: a stored tensor differs from the reference's, and with that one the region agrees."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import chain, islice, product

import numpy as np
from onnx import numpy_helper

from divergence.causes.case import Case, Diagnosis, Remedy
from divergence.causes.stand_ins import StandIn, fitting, stand_ins
from divergence.graph.patch import Edit, Patch, with_attributes
from divergence.graph.program import NodePath
from divergence.numerics.compare import compare
from divergence.numerics.dtypes import Array, widen
from divergence.numerics.rounding import budget

_TRIALS = 32


def explain(case: Case) -> Diagnosis | None:
    if case.same_graph or case.finding.missing:  # a weight could only make up for the lost op
        return None
    options = stand_ins(case)
    choices = {name: fitting(case, value, options) for name, value in case.constants.items()}
    for given in chain(islice(_substitutions(case, choices), _TRIALS), _in_order(case, options)):
        if case.agrees(
            case.run_candidate(given={name: option.value for name, option in given.items()})
        ):
            return _diagnosis(case, given)
    return None


def _substitutions(case: Case, choices: dict[str, list[StandIn]]) -> Iterator[dict[str, StandIn]]:
    """Yield single changes, those to a constant with no equal first, and then joint ones."""
    differing = {
        name: [each for each in options if _differs(each, case.constants[name])]
        for name, options in choices.items()
    }
    wrong = [
        name for name in choices if choices[name] and len(differing[name]) == len(choices[name])
    ]
    yield from ({name: option} for name in wrong for option in differing[name][:3])
    if len(wrong) > 1:
        joint = product(*(differing[name][:4] for name in wrong))
        yield from (dict(zip(wrong, each, strict=True)) for each in islice(joint, 16))
    yield from (
        {name: option} for name in choices if name not in wrong for option in differing[name]
    )


def _in_order(case: Case, options: list[StandIn]) -> Iterator[dict[str, StandIn]]:
    """Pair weights by their order of use, for when none is like its counterpart any more."""
    parameters = [each for each in options if each.label and not each.maker]
    for folded in (True, False):
        free, given = [each for each in parameters if each.folded == folded], {}
        for name, stored in case.constants.items():
            forms = (
                (at, form) for at, each in enumerate(free) for form in fitting(case, stored, [each])
            )
            at, form = next(forms, (0, None))
            if form:
                del free[at]
                given.update({name: form} if _differs(form, stored) else {})
        if given:
            yield given


def _differs(option: StandIn, stored: Array) -> bool:
    return compare(option.value, stored).error > budget(option.value) / 30


def _diagnosis(case: Case, given: dict[str, StandIn]) -> Diagnosis:
    name, option = next(iter(given.items()))
    shown = case.candidate.weight_name(name) or name
    how = _how(case.constants[name], option)
    readers = case.candidate.descendants([name], set(case.finding.nodes))
    node = next(filter(case.candidate.is_dynamic, readers), None)
    if not option.label:
        place = case.reference.place(option.maker) if option.maker else None
        return Diagnosis(
            "frozen-value",
            f"The constant {shown!r} was worked out at export, and {case.plain} now computes "
            f"another: {how}. With that one it agrees.",
            advice="Build it from tensor ops and the input's own sizes, and export again.",
            place=place,
            node=node,
        )
    more = f" It has {len(given)} such weights." if len(given) > 1 else ""
    words = f"{shown!r} differs from {case.plain}'s {option.label}: {how}.{more}"
    if patch := _patch(case, given):
        remedy = Remedy(f"use {case.plain}'s values for {', '.join(map(repr, given))}", patch)
        return Diagnosis("weights", words, (remedy,), node=node)
    return Diagnosis("weights", words, advice="Load the same weights into both.", node=node)


def _how(stored: Array, option: StandIn) -> str:
    right = option.value
    if stored.shape != right.shape:
        return f"its shape is {list(stored.shape)}, not {list(right.shape)}"
    if stored.ndim == 2 and compare(right.T, stored).error <= budget(stored):
        return "it is transposed"
    ours, theirs = widen(stored).ravel(), widen(right).ravel()
    dot = partial(np.einsum, "i,i->", dtype=np.float64)
    factor = dot(ours, theirs) / dot(theirs, theirs)
    if stored.size > 1 and compare(theirs * ours.dtype.type(factor), ours).error <= budget(stored):
        return f"it is scaled by {factor:.5g}"
    seen = compare(right, stored)
    is_stale = option.label and seen.count > stored.size // 2 > 0
    stale = ", as in another checkpoint" if is_stale else ""
    return seen.describe() + stale


def _patch(case: Case, given: dict[str, StandIn]) -> Patch | None:
    if case.graph is None:
        return None
    edits: dict[NodePath, Edit] = {}
    weights = {}
    for name, option in given.items():
        node = case.graph.producer.get(name)
        if node is None:
            weights[name] = np.array(option.value, order="C")
        elif case.graph.model.skeleton.graph.node[int(node.path[0])].op_type == "Constant":
            edits[node.path] = with_attributes({"value": numpy_helper.from_array(option.value)})
        else:
            return None
    return Patch(edits, weights)
