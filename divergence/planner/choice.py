"""Chooses few layers to keep in float: rank them, take enough, and then drop what is not needed.

A layer is ranked by the harm that it does when it alone is narrow. Ranking by the gain from keeping
it alone in float would miss an overflow, or a tensor that two layers quantise: those go away only
once several layers are kept.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from statistics import fmean, stdev

from divergence import budgets
from divergence.planner.trials import Trials
from divergence.progress import tracker
from divergence.rewriter.mixed.layers import Layer
from divergence.search.group_testing import Harm, measure_in_groups

ENOUGH_SAMPLES = 6  # for their spread to say something of other samples
_STANDARD_ERRORS = 2.0  # by which their mean must stay under the target, so that others meet it
_NEARLY = 0.05
_NEGLIGIBLE = 0.03  # of the harm that the target allows; a group under this is not split further


class Choice:
    """The search for the layers to keep.

    `best` is always the smallest set found so far that meets the target, the most needed first.
    """

    def __init__(self, trials: Trials, samples: Sequence[int], target: float) -> None:
        self._trials, self.target, self._layers = trials, target, trials.mixer.layers
        self.samples = samples
        self.best = self.ranked = list(self._layers.choices)

    def aim_at(self, least: float) -> None:
        """Settle for nearly the best score, where the target is out of reach."""
        self.target = least + _NEARLY * abs(least)

    def rank(self) -> None:
        """Order the layers by the harm that each does when it alone is narrow.

        Only a few samples are used. They include the worst, since it alone may clip or overflow.
        """
        trials, everything = self._trials, set(self._layers.choices)
        before = dict(zip(self.samples, trials.scores((), self.samples), strict=True))
        by_score = sorted(before, key=before.__getitem__, reverse=True)
        few = by_score[:: math.ceil(len(by_score) / budgets.RANKING_SAMPLES)]
        least, most = trials.harm(everything, few), trials.harm((), few)
        allowed = _NEGLIGIBLE * self.target / (fmean(before.values()) or math.inf)

        def is_negligible(harm: Harm) -> bool:
            if not math.isfinite(most.rms):
                return harm.score - least.score <= _NEGLIGIBLE * self.target
            ends = zip(harm, least, most, strict=True)
            return all(own - low <= allowed * (high - low) for own, low, high in ends)

        def alone(group: Sequence[Layer]) -> Harm:
            return trials.harm(everything.difference(group), few)

        tracker().begin("Measuring each layer", len(everything))
        harms: dict[Layer, Harm] = {}
        settled, reserve = 0, tracker().seconds_left * 2 / 3  # of the user's limit, for the rest

        def has_time(measured: int) -> bool:
            return tracker().seconds_left >= reserve

        for group, harm in measure_in_groups(self.ranked, alone, has_time, is_negligible):
            harms.update(dict.fromkeys(group, Harm(*(each / len(group) for each in harm))))
            if len(group) == 1 or is_negligible(harm):
                settled += len(group)
            tracker().reach(settled)
        self.best = self.ranked = sorted(harms, key=harms.__getitem__, reverse=True)

    def choose(self) -> None:
        """Bisect for the fewest top-ranked layers that meet the target, then drop the unneeded."""
        tracker().begin("Choosing layers")
        self.best = self.ranked
        bisect_left(range(len(self.ranked)), True, key=lambda count: self._try(self.leading(count)))
        self._drop_the_unneeded()

    def leading(self, count: int, beside: Sequence[Layer] = ()) -> list[Layer]:
        """Return the most harmful layers, each with the neighbours that keeping it needs."""
        found = dict.fromkeys(beside)
        for layer in self.ranked[:count]:
            found[layer] = None
            found.update(dict.fromkeys(self._layers.guards(layer, found)))
        return list(found)

    def _drop_the_unneeded(self) -> None:
        """Drop layers from `best`, least harmful first, doubling the number while that works."""
        tracker().begin("Dropping the layers that are not needed", total := len(self.best))
        end, size = total, 1
        while end:
            tracker().reach(total - end)
            start = max(end - size, 0)
            if self._try(self.best[:start] + self.best[end:]):
                end, size = start, 2 * size
            elif end - start > 1:
                size = 1
            else:
                end = start

    def _try(self, kept: list[Layer]) -> bool:
        """Tell whether keeping these layers meets the target, and update `best` if no larger."""
        scores = self._trials.scores(kept, self.samples)
        mean = fmean(scores)
        if len(scores) >= ENOUGH_SAMPLES and mean <= self.target:
            mean += _STANDARD_ERRORS * stdev(scores) / math.sqrt(len(scores))
        if mean <= self.target and len(kept) <= len(self.best):
            self.best = kept
        return mean <= self.target
