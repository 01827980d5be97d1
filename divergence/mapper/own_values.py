"""Lets the subject continue from its own results, where the baseline's are on a device.

Replacing each match by the baseline's value would copy them all to the host. So the subject keeps
its own for as long as they match, and this tracks the rounding that they accumulate. Nothing is
blamed on them: where values stop matching, the walk goes back, and runs on the baseline's.
"""

from collections.abc import Iterable
from typing import Any

from divergence.mapper.matcher import Match, Matcher
from divergence.numerics.compare import compare
from divergence.numerics.handle import Handle
from divergence.numerics.values import shaped_like
from divergence.program.evaluator import Evaluator
from divergence.program.program import Op, boundary
from divergence.search.finding import LocalError, Pair, Region, Tensors
from divergence.search.local_error import is_ill_conditioned
from divergence.search.state import Search


class OwnValues:
    """Tracks which matched values the subject has kept, and their drift.

    `values` are the subject's; a paired one that it does not hold is fetched from the baseline. If
    the subject `rounds` to fewer bits, it keeps no drifted value: that rounding is what is being
    measured, which needs identical inputs.
    """

    def __init__(
        self, search: Search, matcher: Matcher, values: Evaluator, *, rounds: bool
    ) -> None:
        self._search, self._root, self._values, self._rounds = search, matcher.root, values, rounds
        self._drift: dict[str, float] = {}  # of each own match, and of what comes from one

    def drifted(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self._drift]

    def drift_of(self, name: str) -> float:
        return self._drift.get(name, 0.0)

    def note_result(self, op: Op, name: str) -> None:
        """Hand the drift of an op's inputs on to a result that it has just given."""
        self._drift.pop(name, None)
        inputs = self.drifted(op.inputs)
        if inputs and name in self._search.subject.input_dependent:
            self._drift[name] = max(map(self.drift_of, inputs))

    def to_go_on_with(self, name: str, value: Any, match: Match) -> Any:
        """Return the value to continue from after a match: the subject's own, or the baseline's.

        A weight that equals the baseline's is kept too, which saves a copy.
        """
        self._drift.pop(name, None)
        error, is_dynamic = match.difference.error, name in self._search.subject.input_dependent
        is_apart = isinstance(match.expected, Handle) and not isinstance(value, Handle)
        if not error and value.dtype == match.expected.dtype and (is_apart or not is_dynamic):
            return value
        if is_apart and is_dynamic and not self._rounds:
            self._drift[name] = error
            return value
        return Pair.like(match.target, value).convert(match.expected)

    def forget_matches(self) -> None:
        """Drop the subject's own matched values, so that later reads fetch the baseline's."""
        for name in [each for each in self._drift if each in self._search.pairs]:
            del self._drift[name]
            self._values.forget(name)

    def agrees_by_parts(self, name: str, value: Any, match: Match) -> bool:
        """Tell whether rounding explains the parts' error in a value that came from own values.

        The baseline's ops are run on the inputs that the subject had, and stay on their device.
        """
        search = self._search
        region = search.region(name, match.target)
        inputs = self._baseline_inputs(region)
        expected = search.baseline.result_as_handle(region.ops, inputs, match.target)
        tensors = Tensors(inputs, {}, shaped_like(expected, value), value)
        seen = compare(tensors.expected, value, match.tolerance, by_parts=True)
        local = LocalError(seen, match.tolerance)
        if seen.error <= match.tolerance:
            return True
        return local.by_parts and is_ill_conditioned(search, region, tensors, local)

    def _baseline_inputs(self, region: Region) -> dict[str, Any]:
        """Return the computed inputs of a region's ops: the subject's own, where it had those."""
        search, baseline = self._search, self._search.baseline
        own = [each for each in self.drifted(boundary(region.nodes)) if each in search.pairs]
        ours = {self._root(search.pairs[each].target): each for each in own}
        inputs = {}
        for each in boundary(region.ops):
            if self._root(each) in ours and each in baseline.fingerprints:
                form = Pair.like(each, baseline.fingerprints[each])
                inputs[each] = form.convert(self._values.handle(ours[self._root(each)]))
            elif each in baseline.producer or each in baseline.feeds:
                inputs[each] = search.values.handle(each)
        return inputs
