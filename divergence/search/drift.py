"""Follows the accumulated error down the graph, and blames each jump in it.

A free run is one in which each op reads the subject's own earlier results. A value's drift is its
error in that run, against the baseline's value. Judging each op on identical inputs erases whatever
is under the tolerance, so only this walk sees an op that turns such an error into another answer.
The free run may be an export, a device, fused kernels, TF32 or a recording.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from divergence.numerics.compare import compare
from divergence.numerics.handle import on_host
from divergence.numerics.tolerances import CLEAR_DRIFT, JUMP, NOISE_MARGIN, tolerance_of
from divergence.program.evaluator import Evaluator
from divergence.program.op_types import WHOLE_NUMBERS
from divergence.program.program import Op, boundary
from divergence.progress import tracker
from divergence.search.amplification import blame
from divergence.search.choices import chooses
from divergence.search.finding import Finding, Region, Tensors
from divergence.search.state import Search


class Drift:
    """The drift of each paired value that has been seen so far, by the subject's name for it."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._errors: dict[str, float] = {}

    def of(self, names: Iterable[str]) -> float:
        """Return the largest drift among some values."""
        return max((self._errors.get(name, 0.0) for name in names), default=0.0)

    def note(self, name: str, clean: Any, value: Any) -> float:
        """Measure one value of the free run against the baseline's own."""
        self._errors[name] = compare(clean, value).error
        return self._errors[name]

    def set(self, names: Iterable[str], error: float) -> None:
        """Record a drift that is known already; 0 for values that were corrected."""
        self._errors.update(dict.fromkeys(names, error))

    def jump(
        self,
        region: Region,
        inputs: Mapping[str, Any],
        clean: Any,
        value: Any,
        own_error: float = 0.0,
    ) -> Finding | None:
        """Return a finding if a region's result is much further off than its `inputs` were.

        Call `note` on the result and the inputs first. `own_error` is what the region may add
        itself.
        """
        search = self._search
        before = max(self.of(inputs), own_error)
        if not before or not is_jump(search, region, value, self.of([region.value]), before):
            return None
        needed = [name for name in boundary(region.ops) if name in search.matched]
        ours = {name: on_host(each) for name, each in inputs.items()}
        tensors = Tensors(search.values.many(needed), ours, on_host(clean), on_host(value))
        return blame(search, region, tensors)

    def follow(
        self,
        free: Evaluator,
        ops: Iterable[Op],
        own_error: Mapping[Op, float] | None = None,
        counts: Callable[[Finding], bool] | None = None,
    ) -> list[Finding]:
        """Check these ops' results in a free run, in order; return each jump that `counts`.

        A result that jumps is replaced by the baseline's, and the rounding around it is kept. So a
        harmless reordering does not hide a later choice that matters.
        """
        search, found = self._search, []
        for op in ops:
            tracker().reach(op.index)
            for name in op.outputs:
                if name not in search.pairs or name in free.pins:
                    continue
                region = search.region(name, search.pairs[name].target)
                finding = self._visit(free, region, (own_error or {}).get(op, 0.0))
                if finding and (counts is None or counts(finding)):
                    found.append(finding)
                    free.pin(name, partial(search.clean, name))
                    self.set([name], 0.0)
        return found

    def _visit(self, free: Evaluator, region: Region, own_error: float) -> Finding | None:
        search, name = self._search, region.value
        inputs = free.handles(each for each in boundary(region.nodes) if each in search.pairs)
        for each in inputs.keys() - self._errors.keys():
            self.note(each, search.clean(each), inputs[each])
        clean, value = search.clean(name), free.handle(name)
        self.note(name, clean, value)
        return self.jump(region, inputs, clean, value, own_error)

    def gain(self, region: Region, least: float) -> float:
        """Return the ratio of a region's drift to its inputs', which counts as at least `least`."""
        before = max(min(self.of(boundary(region.ops)), 1.0), least)
        return min(self.of([region.target]), 1.0) / before


def makes_choice(search: Search, region: Region, value: object) -> bool:
    """Tell whether a region chooses, or gives anything but floats."""
    return not tolerance_of(value) or any(chooses(search.subject, op) for op in region.nodes)


def is_jump(search: Search, region: Region, value: object, error: float, before: float) -> bool:
    """Tell whether a result's error is far beyond that of the region's inputs."""
    tolerance = tolerance_of(value)
    if region.nodes and region.nodes[-1].op_type in WHOLE_NUMBERS:
        return error > tolerance  # the least step is another answer, however large the number
    if makes_choice(search, region, value):  # a wrong integer has an error of 1
        return error > max(tolerance, min(NOISE_MARGIN * before, 0.5))
    return error > max(CLEAR_DRIFT * tolerance, JUMP * before)
