"""Shows that something depends on the input, by running the module on other inputs.

Without that, a constant which differs from the module's is only wrong, and not frozen.
"""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Callable, Iterator
from copy import copy
from functools import partial
from itertools import islice, tee
from typing import TYPE_CHECKING, Any

import numpy as np

from divergence import budgets
from divergence.causes.case import Case, once_per_search
from divergence.causes.messages import Evidence
from divergence.comparison.second_input import resized
from divergence.comparison.variants import ModuleVariant
from divergence.graph.model import Axis, axis_name, dynamic_axes
from divergence.numerics.dtypes import Array, family
from divergence.program.program import Op, Program, boundary, in_order
from divergence.random_state import same_random_state
from divergence.safety import attempt

if TYPE_CHECKING:
    from divergence.pytorch.signature import Arguments

RANDOM_NUMBERS = "the random numbers of numpy or Python"
_SEED = 20_240_229  # any that the user is unlikely to have just set


def decider(case: Case, look_at: Callable[[Program], object]) -> str | None:
    """Name the part of the input that changes what `look_at` sees in a run, if one is found."""
    seen = look_at(case.baseline)
    return next((what for what, run in copy(_other_runs(case)) if look_at(run) != seen), None)


def is_fixed(case: Case, look_at: Callable[[Program], object]) -> bool:
    """Tell whether `look_at` sees the same in all other runs, with each dynamic axis resized."""
    resizings = {_size_of(case, axes) for axes in _open_axes(case)}
    return not decider(case, look_at) and resizings <= dict(copy(_other_runs(case))).keys()


def changes_with(decider: str) -> Evidence:
    template = "It changes with {what}, and the graph keeps the one that it had at export."
    return Evidence(template, what=decider)


def same_ops(case: Case, program: Program, op: Op) -> list[Op]:
    """Return the ops of another run that come from the same line as one of this run."""
    place = case.baseline.place(op)
    return [
        each for each in program.ops if each.op_type == op.op_type and program.place(each) == place
    ]


def same_op(case: Case, program: Program, op: Op) -> Op | None:
    """Return the op of another run that has the same position among the ops of its line."""
    turn = same_ops(case, case.baseline, op).index(op)
    return next(islice(same_ops(case, program, op), turn, None), None)


def holds_this_path(case: Case, other: Program, ops: list[Op]) -> bool:
    """Tell whether the graph follows this run's path through `ops`, not that of the `other` run.

    It does if it reads an input that only this run needs, or computes correctly somewhere the lines
    that only this run executes.
    """
    program, pairs = case.baseline, case.search.pairs
    lines = {program.place(op) for op in program.computing(ops)} - set(map(other.place, other.live))
    readers = set(case.subject.live)
    for each in case.search.findings:  # an unrelated fault may read that input for its own reasons
        if each is not case.finding and lines.isdisjoint(map(program.place, each.region.ops)):
            readers.difference_update(each.region.nodes)
    read = [name for name in boundary(in_order(readers)) if name in case.subject.feeds]
    fed = {pairs[name].target for name in read if name in pairs}
    needed = [set(boundary(each.live)) & each.feeds.keys() for each in (program, other)]
    if fed & (needed[0] - needed[1]):
        return True
    faulty = {op for each in case.search.findings for op in each.region.ops}
    right = [op for op in program.computing(program.live) if program.place(op) in lines]
    # The graph also gets an op right that both branches have, each on a line of its own.
    shared = set(map(program.place, program.live))
    instead = Counter(op.op_type for op in other.live if other.place(op) not in shared)
    return bool(Counter(op.op_type for op in right if op not in faulty) - instead)


def affordable_runs(case: Case) -> int:
    elements = sum(found.size for found in case.baseline.fingerprints.values())
    bounds = budgets.FEWEST_OTHER_INPUTS, budgets.OTHER_INPUTS
    return budgets.affordable(budgets.OTHER_INPUT_ELEMENTS, elements, *bounds)


def _size_of(case: Case, axes: list[Axis]) -> str:
    return f"the size of {axis_name(case.result.stage.graphs[1].model, axes)}"


@once_per_search
def _other_runs(case: Case) -> Iterator[tuple[str, Program]]:
    """Return a lazy iterator over runs of the module on other inputs. Iterate over a `copy`.

    Each copy starts from the first run, and no run is made before it is needed.
    """
    variant = case.result.stage.baseline
    assert not variant.is_graph
    calls = list(islice(_other_calls(case, variant), affordable_runs(case)))
    return tee(_traced(variant, case.baseline, calls), 1)[0]


def _traced(
    variant: ModuleVariant, original: Program, calls: list[tuple[str, Arguments]]
) -> Iterator[tuple[str, Program]]:
    from divergence.pytorch.tracing.trace import trace

    with same_random_state():
        np.random.seed(_SEED)
        random.seed(_SEED)
        redrawn = trace(variant.module, variant.given, variant.names)
    yield RANDOM_NUMBERS, redrawn
    for what, call in calls:
        # The module may refuse any of them.
        if program := attempt(
            partial(trace, variant.module, call, variant.names, original=original)
        ):
            yield what, program


def _other_calls(case: Case, variant: ModuleVariant) -> Iterator[tuple[str, Arguments]]:
    subject, given = case.result.stage.graphs[1], variant.given
    arrays = {n: v for n, v in variant.inputs.items() if isinstance(v, np.ndarray) and v.size}
    for shapes in case.result.run.agreeing_shapes[:1]:  # a threshold may lie between the two
        for axes in _open_axes(case):
            (name, at), now = axes[0], subject.given[axes[0][0]].shape
            then = shapes.get(name, now)
            if len(then) == len(now) and 0 < then[at] < now[at]:
                yield _with_size(case, given, axes, then[at])
    for turn in (0, 1):
        for axes in _open_axes(case):
            if size := subject.given[axes[0][0]].shape[axes[0][1]]:
                yield _with_size(case, given, axes, size + 1 if turn else 2 * size)
        for name, value in given.by_parameter().items():
            if turn == 0 and isinstance(value, bool | int | float):
                other = not value if isinstance(value, bool) else value + 1
                yield f"the argument {name!r}", given.with_parameter(name, other)
        for name, value in sorted(arrays.items(), key=lambda item: item[1].size):
            if family(value.dtype) != "text":
                yield f"the values of {name!r}", given.with_leaves({name: _changed(value, turn)})


def _with_size(case: Case, call: Arguments, axes: list[Axis], size: int) -> tuple[str, Arguments]:
    feeds = resized(case.result.stage.graphs[1].given, dict.fromkeys(axes, size))
    changed = {case.search.pairs[name].target: feeds[name] for name, _ in axes}
    return _size_of(case, axes), call.with_leaves(changed)


def _open_axes(case: Case) -> list[list[Axis]]:
    """Return the groups of dynamic axes that must have one size, of the inputs that are paired."""
    groups = dynamic_axes(case.result.stage.graphs[1].model)
    return [axes for axes in groups if all(name in case.search.pairs for name, _ in axes)]


def _changed(value: Array, turn: int) -> Array:
    """Return other values for an input.

    Integers stay within their own range, so that they remain valid as indices and lengths.
    """
    other: Any
    if family(value.dtype) == "float":
        other = -value if turn else value * 0.3
    elif turn and value.dtype != bool:
        other = value - (value > 0)
    else:
        other = np.where(value == value.max(), value.min(), value.max())
    return np.asarray(other).astype(value.dtype)
