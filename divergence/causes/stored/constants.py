"""One number in the graph is wrong: a narrow type lost it, or it was worked out wrongly."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from divergence import budgets
from divergence.causes.case import Case, Side
from divergence.causes.cause import (
    A_GRAPH,
    A_RESULT,
    NOTHING_MISSING,
    TWO_PROGRAMS,
    Diagnosis,
    Proposals,
    Remedy,
    proposes,
)
from divergence.causes.messages import Evidence, call_name, show
from divergence.causes.runner import Edit
from divergence.causes.special_values import only_for
from divergence.causes.stored.patch import first_reader, weight_patch
from divergence.causes.trace_guards import NOT_FROZEN
from divergence.numerics.dtypes import Array, as_wide, is_float, largest
from divergence.numerics.tolerances import is_narrow
from divergence.numerics.values import shaped_like
from divergence.program.program import Op
from divergence.report.data import CauseName

_NUDGE = 1e-2  # for the first step
# A converter to float16 puts its own least value in place of a smaller one.
_CLAMPS_BELOW = 2e-7


@proposes(TWO_PROGRAMS, A_GRAPH)
def lost_constant(case: Case) -> Proposals:
    """Try in PyTorch the value that a narrow type clamped or flushed one of its numbers to."""
    narrow = {name: value for name, value in _scalars(case).items() if is_narrow(value.dtype)}
    for op in case.torch_ops:
        for argument in op.arguments():
            for name, held in narrow.items():
                if type(argument.value) is float and _is_what_is_left(held, argument.value):
                    changed = op.with_argument(argument.name, float(held.item()))
                    wording = partial(_not_held, case, op, argument, name)
                    yield Edit(wording, {op: changed}, side=Side.BASELINE)


def _not_held(case: Case, op: Op, given: object, name: str) -> Diagnosis:
    template = (
        "{call} has {given.name}={given.value:show}, which {dtype} cannot hold: the "
        "graph's {name!r} is {held:show}. With that, PyTorch gives the graph's result."
    )
    held, dtype = float(case.constants[name].item()), case.constants[name].dtype
    words = Evidence(template, call=call_name(op), given=given, dtype=dtype, name=name, held=held)
    advice = f"Keep these nodes in float32, or use a value that {dtype} holds."
    return Diagnosis("precision", words, advice=advice, node=first_reader(case, name))


def _is_what_is_left(held: Array, number: float) -> bool:
    """Tell whether `held` could be what `number` became by overflowing or underflowing its type."""
    if abs(number) > largest(held.dtype):
        return bool(held.item() * number > 0)
    return 0 < abs(number) < _CLAMPS_BELOW > abs(held.item())


_NEEDS = TWO_PROGRAMS, A_GRAPH, A_RESULT, NOTHING_MISSING, NOT_FROZEN


@proposes(*_NEEDS, topic="constants")
def wrong_constant(case: Case) -> Proposals:
    """Try each of the baseline's numbers, and the region's other scalars, in place of a scalar."""
    scalars = _scalars(case)
    # A factor is often stored twice, as on the queries and on the keys.
    for number in dict.fromkeys([*_numbers(case), *(each.item() for each in scalars.values())]):
        for name, now in scalars.items():
            if number != now.item():
                yield _set_to(case, name, number)


@proposes(*_NEEDS)
def wrong_position(case: Case) -> Proposals:
    """Try the baseline's value for an index, a bound or a shape."""
    for name, value in chain(_positions(case), _shapes(case)):
        if not np.array_equal(case.constants[name], np.full_like(case.constants[name], value)):
            yield _set_to(case, name, value)


@proposes(*_NEEDS)
def fitted_constant(case: Case) -> Proposals:
    """Try each scalar at the value that brings the region nearest the baseline's result."""
    for name, now in _scalars(case).items():
        yield from (_set_to(case, name, number) for number in _fitted(case, name, now))


def _set_to(case: Case, name: str, number: Any) -> Edit[Diagnosis]:
    value = np.full_like(case.constants[name], number)
    is_theirs = np.ndim(number) == 0 and number in _numbers(case)
    return Edit(partial(_diagnosis, case, name, value, is_theirs=is_theirs), values={name: value})


def _diagnosis(case: Case, name: str, value: Array, *, is_theirs: bool) -> Diagnosis:
    now, right = case.constants[name].squeeze().tolist(), value.squeeze().tolist()
    template = "The constant {name!r} is {now:show}"
    template += (
        ", and {baseline} uses {right:show}." if is_theirs else ". With {right:show} it agrees."
    )
    patch, gist = weight_patch(case, {name: value}, private=True), f"to {show(right)}"
    remedies = (Remedy(f"set {name!r} {gist}", patch, gist=f"set it {gist}"),) if patch else ()
    words = Evidence(template + "{only}", name=name, now=now, right=right, only=only_for(case))
    is_lone = len(case.subject.computing(case.nodes)) == 1  # else the exporter made the constant
    tag: CauseName = "weights" if is_theirs and is_lone else "translation"
    return Diagnosis(tag, words, remedies, node=first_reader(case, name))


def _scalars(case: Case) -> dict[str, Array]:
    scalars = [(n, v) for n, v in case.constants.items() if is_float(v) and v.size == 1]
    return dict(scalars[-budgets.LAST_SCALARS :])


def _positions(case: Case) -> Iterator[tuple[str, Any]]:
    """Yield each index or bound that only one node reads, with each of the baseline's integers."""
    given = (each.value for op in case.torch_ops for each in op.arguments())
    numbers = dict.fromkeys(each for each in given if type(each) is int)
    for node in case.nodes:
        if node.op_type not in ("Gather", "Slice"):
            continue
        for name in filter(case.constants.__contains__, node.proto.input[1:3]):
            readers = set(case.subject.consumers[name]).intersection(case.nodes)
            if case.constants[name].size == 1 and readers == {node}:
                yield from ((name, number) for number in numbers)


def _shapes(case: Case) -> Iterator[tuple[str, Any]]:
    """Yield each stored Reshape target, with each shape of that rank in the baseline's region."""
    made = [name for op in case.region.ops for name in op.outputs]
    shapes = dict.fromkeys(each.shape for each in map(case.baseline.fingerprints.get, made) if each)
    for node in case.nodes:
        if node.op_type == "Reshape" and node.proto.input[1] in case.constants:
            name = node.proto.input[1]
            yield from ((name, each) for each in shapes if len(each) == case.constants[name].size)


def _numbers(case: Case) -> list[float]:
    """Return the numbers that the user's code gave to the baseline's ops."""
    given = (each for op in case.torch_ops for each in op.arguments() if not each.structural)
    return [a.value for a in given if type(a.value) in (int, float) and a.value != a.default]


def _fitted(case: Case, name: str, start: Array) -> Iterator[float]:
    """Yield the value of one constant that brings the region nearest to the baseline's result."""
    expected = case.tensors.expected

    def residual(number: float) -> Array | None:
        result = shaped_like(case.run_subject(given={name: np.full_like(start, number)}), expected)
        if not is_float(result) or result.shape != np.shape(expected):
            return None
        gap = (as_wide(result) - as_wide(expected)).astype(np.float64).ravel()
        return gap if np.isfinite(gap).all() else None

    before = float(start.item())
    now = before * (1 + _NUDGE) + _NUDGE**3
    old, best = residual(before), (np.inf, before)
    for _ in range(budgets.SECANT_STEPS):
        if old is None or (new := residual(now)) is None or not (change := new - old).any():
            break
        size = float(new @ new)
        if size > best[0] * 4:
            break
        best = min(best, (size, now))
        before, now, old = now, now - (now - before) * float(change @ new / (change @ change)), new
    if best[0] < np.inf:
        yield from dict.fromkeys([float(f"{best[1]:.3g}"), best[1]])
