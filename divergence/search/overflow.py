"""Finds the 16-bit results that overflow, where the CPU hides it.

The CPU runs chains of 16-bit ops in float32. Node by node it overflows just as a device does, so
no comparison of single nodes can see this.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from divergence import budgets
from divergence.numerics.compare import Failure, compare, is_close
from divergence.numerics.dtypes import as_wide, is_float, largest
from divergence.numerics.tolerances import (
    accumulated_rounding,
    is_narrow,
    tolerance_of,
    type_tolerance,
)
from divergence.numerics.values import arrays, peak
from divergence.program.evaluator import Evaluator
from divergence.program.program import Op, Program, in_order, results_of
from divergence.search.finding import Finding, Impact, Kind, LocalError, Region, Tensors
from divergence.search.stage_result import StageResult
from divergence.search.state import Search


@dataclass(eq=False)
class Overflow:
    """One overflow. `run` has the node where it starts, and later ones until the values fit."""

    region: Region
    tensors: Tensors  # `expected` is in float32, and `actual` has overflowed
    run: list[Op]
    types: dict[str, np.dtype[Any]] = field(default_factory=dict)  # of the run's values
    does_harm: bool = False  # a Softmax, for one, gives the same after -inf as after -70000
    never_fits: bool = False  # its values are still too large at an output, or after many nodes


def overflows(program: Program) -> list[Overflow]:
    """Return each overflow that does harm, as it would be with the earlier ones cured."""
    walk = _Walk(program)
    for node in program.live:
        walk.step(node)
    return [each for each in walk.found if each.does_harm]


def add_overflows(result: StageResult, search: Search, own: Callable[[Finding], Any]) -> None:
    """Add a finding for each hidden overflow that the subject has too.

    `own` gives the subject's result for a finding. The findings of later nodes that read a
    non-finite value are dropped: those nodes only treat the infinity in their own way.
    """
    if result.is_within_rounding or not result.stage.subject.has_16bit_floats:
        return
    found, effect = [], result.agreement.relative_rms
    for each in overflows(search.baseline):
        seen = compare(each.tensors.expected, each.tensors.actual)
        local = LocalError(seen, tolerance_of(each.tensors.actual), Kind.OVERFLOWS)
        finding = Finding(each.region, local, each.tensors)
        is_the_subjects = compare(each.tensors.expected, own(finding)).kind == "non-finite"
        if is_the_subjects and _is_hidden(result, search, each.region.value):
            found.append(finding)
    later = set(search.baseline.descendants(each.region.value for each in found))
    search.findings = [
        each
        for each in search.findings
        if each.region.node not in later or _has_finite_inputs(search.tensors(each))
    ]
    for finding in found:
        search.add(finding, Impact(effect / math.sqrt(len(found)), estimated=len(found) > 1))


def _is_hidden(result: StageResult, search: Search, name: str) -> bool:
    """Tell whether the baseline, run whole, gives other outputs after a value than node by node."""
    program = search.baseline
    later = set(results_of(program.descendants([name])))
    whole = dict(zip(program.outputs, result.stage.baseline.outputs, strict=True))
    stepwise = search.values.many(each for each in program.outputs if each in later)
    errors = (compare(whole[n], value, by_parts=True).error for n, value in stepwise.items())
    return max(errors, default=0.0) > accumulated_rounding(type_tolerance(np.dtype(np.float16)))


def _has_finite_inputs(tensors: Tensors) -> bool:
    floats = filter(is_float, arrays(list(tensors.subject_inputs.values())))
    return all(np.isfinite(value).all() for value in floats)


class _Walk:
    """Runs a program node by node, and keeps each value that overflows in float32."""

    def __init__(self, program: Program) -> None:
        self.found: list[Overflow] = []
        self._program, self._values = program, Evaluator(program, keep=0)
        self._too_large: dict[str, tuple[Any, Overflow]] = {}

    def step(self, node: Op) -> None:
        program = self._program
        inputs = self._values.many(node.inputs)
        narrow = self._values.step(node, list(inputs.values()))
        carried = {name: self._too_large[name] for name in inputs if name in self._too_large}
        spoilt = [name for name in narrow if self._may_have_overflowed(name, narrow[name])]
        if not (carried or spoilt):
            return
        given = {n: as_wide(value) if is_float(value) else value for n, value in inputs.items()}
        given |= {name: value for name, (value, _) in carried.items()}
        wide = dict(zip(node.outputs, program.run(node, list(given.values())), strict=True))
        started = [n for n in spoilt if compare(wide[n], narrow[n]).kind == "non-finite"]
        if carried:
            overflow = self._joined([each for _, each in carried.values()], node)
        elif started:
            data = {n: value for n, value in inputs.items() if n in program.input_dependent}
            tensors = Tensors(data, data, wide[started[0]], narrow[started[0]])
            overflow = Overflow(Region.in_one_graph([node], started[0], node), tensors, [node])
            self.found.append(overflow)
        else:
            return
        values = inputs | narrow
        overflow.types |= {n: v.dtype for n, v in values.items() if isinstance(v, np.ndarray)}
        for name in node.outputs:
            self._hand_on(name, wide[name], narrow[name], overflow)

    def _may_have_overflowed(self, name: str, value: Any) -> bool:
        is_data = name in self._program.input_dependent and is_float(value)
        return is_data and is_narrow(value.dtype) and not np.isfinite(value).all()

    def _joined(self, meeting: list[Overflow], node: Op) -> Overflow:
        """Add a node to a run. Runs that meet in it become the earliest of them."""
        first, *others = sorted(set(meeting), key=lambda each: each.region.node.index)
        for other in others:
            first.run += other.run
            first.types |= other.types
            first.does_harm |= other.does_harm
            first.never_fits |= other.never_fits
            self.found.remove(other)
        for name, (value, overflow) in self._too_large.items():
            self._too_large[name] = value, first if overflow in others else overflow
        first.run = in_order([*first.run, node])
        return first

    def _hand_on(self, name: str, wide: Any, narrow: Any, overflow: Overflow) -> None:
        """Pass a result on: in float32 while it is too large, or else in its own type again."""
        if isinstance(wide, Failure) or not isinstance(narrow, np.ndarray):
            overflow.does_harm = True
        elif is_float(narrow) and peak(wide) > largest(narrow.dtype):
            overflow.never_fits |= name in self._program.outputs
            if len(overflow.run) < budgets.WIDENED_NODES:
                self._too_large[name] = wide, overflow
            else:
                overflow.does_harm = overflow.never_fits = True
        else:
            fitted = wide.astype(narrow.dtype)
            overflow.does_harm |= not is_close(fitted, narrow)
            self._values.put(name, fitted)
