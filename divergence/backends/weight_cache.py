"""Keeps the weights that a search reads again and again, as ranking many layers does."""

from collections import Counter

from divergence import budgets
from divergence.graph.model import Model
from divergence.numerics.dtypes import Array

_USUAL_READS = 2  # of a weight, in a search that finds one fault


class WeightCache:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._reads: Counter[str] = Counter()
        self._kept: dict[str, Array] = {}
        self._room = budgets.KEPT_WEIGHT_BYTES

    def read(self, name: str) -> Array:
        if name in self._kept:
            return self._kept[name]
        value = self._model.array(name)
        self._reads[name] += 1
        if self._reads[name] > _USUAL_READS and value.nbytes <= self._room:
            self._kept[name] = value
            self._room -= value.nbytes
        return value

    def clear(self) -> None:
        self._kept.clear()
        self._room = budgets.KEPT_WEIGHT_BYTES
