"""`frozen-value`: the module's code depends on a shape, and the graph holds one outcome."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice, zip_longest
from numbers import Number
from typing import Any

import numpy as np

from divergence import budgets
from divergence.causes.case import Case, once_per_search
from divergence.causes.cause import AN_EXPORT, Diagnosis, Need, cause
from divergence.causes.messages import Evidence, call_name
from divergence.causes.tracing.dependence import affordable_runs, holds_this_path
from divergence.comparison.agreement import Acceptance, Agreement
from divergence.comparison.sample_run import Shapes
from divergence.comparison.second_input import other_sizes, resized
from divergence.graph.model import Axis, axis_name, dynamic_axes
from divergence.graph.products import is_foreign
from divergence.program.op_types import SHAPE_ONLY
from divergence.program.program import Call, Op, Place, Program, boundary, results_of
from divergence.safety import attempt

_Run = tuple[str, Program]  # the sizes in words, and the module's run on them
_Sizes = list[tuple[list[Axis], int]]  # groups of axes, each with its new size


_SIZES_VARY = Need(lambda case: case.may_hold_sizes, "no size that the module reads can vary")
_TRACED = Need(lambda case: not any(map(is_foreign, case.nodes)), "a fusion made these nodes")


@cause(AN_EXPORT, _SIZES_VARY, _TRACED)
def shape_dependent(case: Case) -> Diagnosis | None:
    return next(filter(None, (_against(case, run) for run in agreeing_runs(case))), None)


def _against(case: Case, run: _Run) -> Diagnosis | None:
    (sizes, other), op = run, case.region.op
    if _takes_other_path(case, other) and not holds_this_path(case, other, case.region.ops):
        template = (
            "A size decides what PyTorch runs here, or how often, and the graph holds one path. "
            "With {sizes}, PyTorch takes that path, and the outputs agree."
        )
        advice = (
            "Write it without a Python branch or loop on the size (or script it), and export again."
        )
    elif flag := _other_flag(case, other):
        template = (
            f"A size decides {flag} in this call of {{call}}, and the graph holds its other value. "
            "With {sizes}, PyTorch passes that one, and the outputs agree."
        )
        advice = "Export one graph for each value of it, or write its effect out with tensor ops."
    elif op and _passes_other_numbers(case, other) and not _reads_a_shape(case):
        template = (
            "PyTorch works out an argument of {call} from a size, where the graph holds a "
            "constant. With {sizes}, the outputs agree."
        )
        advice = "Do not turn sizes into Python ints (no int() or len()), and export again."
    else:
        return None
    return Diagnosis(
        "frozen-value", Evidence(template, sizes=sizes, call=op and call_name(op)), advice=advice
    )


def _calls(program: Program, ops: Iterable[Op]) -> dict[Call, tuple[str, Place]]:
    """Return the user's torch calls behind some ops, each with its name and place.

    torch picks its own ops by size too, so only the user's calls show the user's branches.
    """
    return {op.call: (op.call.name, program.place(op)) for op in program.working(ops) if op.call}


def _takes_other_path(case: Case, other: Program) -> bool:
    program = case.baseline
    now, then = (Counter(_calls(each, each.live).values()) for each in (program, other))
    if case.region.extra or case.region.op is None:
        return bool(then - now)
    missing, ops = case.region.missing, case.region.ops
    if missing:  # with the ops that only they need, such as a loop's further turns
        ops = program.ancestors(results_of(missing), case.search.matched.__contains__)
    return any(now[call] != then[call] for call in _calls(program, ops).values()) or any(
        place.module == program.place(case.region.op).module for _, place in then - now
    )


def _passes_other_numbers(case: Case, other: Program) -> bool:
    from divergence.pytorch.tracing.ops import flat

    then = [(key, flat(call.template, Number)) for call, key in _calls(other, other.live).items()]
    # The reshapes around an op are always given other sizes, which says nothing of the op.
    ops = case.baseline.computing(case.region.ops) or case.region.ops
    now = _calls(case.baseline, ops).items()
    lines = [key for key, _ in then]
    return any(key in lines and (key, flat(c.template, Number)) not in then for c, key in now)


def _other_flag(case: Case, other: Program) -> str:
    """Name a boolean argument that the other run flips. A graph cannot vary one at run time."""
    for call, key in _calls(case.baseline, case.region.ops).items():
        same_line = [_flags(each) for each, its in _calls(other, other.live).items() if its == key]
        for name, value in _flags(call).items():
            if same_line and all(flags.get(name) is (not value) for flags in same_line):
                return name
    return ""


def _flags(call: Call) -> dict[str, bool]:
    args, kwargs = call.template
    named = {f"argument {at}": value for at, value in enumerate(args, 1)} | kwargs
    return {name: value for name, value in named.items() if isinstance(value, bool)}


def _reads_a_shape(case: Case) -> bool:
    """Tell whether the nodes could follow a size; if they do so wrongly, nothing is frozen."""
    program = case.subject
    static = [name for name in boundary(case.region.nodes) if name not in program.input_dependent]
    return any(op.op_type in SHAPE_ONLY for op in program.ancestors(static))


@once_per_search
def agreeing_runs(case: Case) -> list[_Run]:
    """Look for other sizes of the sample at which the module and its export agree.

    A file does not record the shape of the example that it was traced on. Another of the user's
    samples may show it; otherwise it must be guessed. One may also agree by luck, on the same path.
    """
    subject = case.result.stage.graphs[1]
    groups = dynamic_axes(subject.model)
    known = (_sizes_of(each, groups, subject.given) for each in case.result.run.agreeing_shapes)
    tried = [_try(case, sizes) for sizes in islice(filter(None, known), budgets.AGREEING_RUNS)]
    guesses = islice(_guessed_sizes(groups, subject.given), affordable_runs(case) - bool(tried))
    guessed = filter(None, (_try(case, sizes) for sizes in guesses))
    return list(filter(None, tried)) or list(islice(guessed, 1))


def _try(case: Case, sizes: _Sizes) -> _Run | None:
    from divergence.pytorch.tracing.trace import trace

    baseline, subject = case.result.stage.baseline, case.result.stage.graphs[1]
    pairs, by_axis = case.search.pairs, {axis: size for axes, size in sizes for axis in axes}
    if baseline.is_graph or not all(name in pairs for name, _ in by_axis):
        return None
    feeds = resized(subject.given, by_axis)
    call = baseline.given.with_leaves({pairs[name].target: feeds[name] for name, _ in by_axis})
    # The module goes first: where Python refuses to divide by a zero size, the runtime would die.
    other = attempt(lambda: trace(baseline.module, call, baseline.names, original=case.baseline))
    if other is None:
        return None
    outputs = list(other.returned.values()), subject.varied(given=feeds).outputs
    if not Agreement(*outputs, Acceptance()).resolves(case.result.agreement):
        return None
    named = [f"{axis_name(subject.model, axes)} at size {size}" for axes, size in sizes]
    return " and ".join(named), other


def _sizes_of(shapes: Shapes, groups: list[list[Axis]], feeds: dict[str, Any]) -> _Sizes:
    """Return the sizes in which another sample differs from this one."""
    sizes = []
    for axes in groups:
        name, at = axes[0]
        now, then = np.shape(feeds[name]), shapes.get(name, ())
        if len(now) == len(then) and 0 < now[at] != then[at]:
            sizes.append((axes, then[at]))
    return sizes


def _guessed_sizes(groups: list[list[Axis]], feeds: dict[str, Any]) -> Iterator[_Sizes]:
    """Yield another size for one group of axes at a time. The groups take turns."""
    options = []
    for axes in groups:
        name, at = axes[0]
        options.append([[(axes, size)] for size in other_sizes(np.shape(feeds[name])[at])])
    return filter(None, chain.from_iterable(zip_longest(*options)))
