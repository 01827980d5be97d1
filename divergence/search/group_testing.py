"""Finds the few layers that do most of the harm, without a run for each of them."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from divergence import budgets

_T = TypeVar("_T")

_PARTS = 3  # into which a group is split
_A_ROUND = 6  # groups split per round, in graph order, so that they share the run up to them


class Harm(NamedTuple):
    """What an error does to the outputs. The rms breaks the ties of a coarse metric."""

    score: float
    rms: float


def measure_in_groups(
    layers: Sequence[_T],
    measure: Callable[[Sequence[_T]], Harm],
    may_go_on: Callable[[int], bool],
    is_negligible: Callable[[Harm], bool] = lambda harm: not any(harm),
    *,
    may_stay_whole: Callable[[Sequence[_T]], bool] = lambda group: False,
) -> Iterator[tuple[Sequence[_T], Harm]]:
    """Yield groups of neighbours with their harm, and then the parts of the worst ones.

    It ends once each layer is alone or in a group of negligible harm, or `may_go_on` says no to
    the number of measurements so far. A group that `may_stay_whole` is split only if it could hold
    one of the few worst layers.
    """
    measured = 0
    pending = _split(range(len(layers)), budgets.FIRST_GROUPS)
    whole: dict[range, Harm] = {}
    singles: list[Harm] = []
    while pending:
        for span in pending:
            group = layers[span.start : span.stop]
            yield group, (harm := measure(group))
            if len(span) == 1:
                singles.append(harm)
            elif not is_negligible(harm):
                whole[span] = harm
        measured += len(pending)
        if not may_go_on(measured):
            return
        if len(singles) >= budgets.LEADING_LAYERS:
            bar = sorted(singles)[-budgets.LEADING_LAYERS]
            for span, harm in list(whole.items()):
                if harm <= bar and may_stay_whole(layers[span.start : span.stop]):
                    del whole[span]
        worst = sorted(whole, key=whole.__getitem__, reverse=True)[:_A_ROUND]
        pending = []
        for span in sorted(worst, key=lambda each: each.start):
            del whole[span]
            pending += _split(span, _PARTS if len(span) > 2 * _PARTS else len(span))


def _split(span: range, parts: int) -> list[range]:
    size = max(math.ceil(len(span) / parts), 1)
    return [span[start : start + size] for start in range(0, len(span), size)]
