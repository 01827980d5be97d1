"""Gives the models of a program names that hold from one run to the next."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from divergence import budgets
from divergence.backends.ort.providers import NVIDIA
from divergence.pipelines.calls import Model
from divergence.watching.call import LiveCall
from divergence.watching.store import NoRoomError


@dataclass(eq=False)
class Habits:
    """What a program's earlier runs have shown of how it uses its models."""

    wrappers: WeakSet[Any] = field(default_factory=WeakSet)  # modules that a session runs inside
    opened: set[Model] = field(default_factory=set)  # modules whose inner calls count instead
    bypassed: set[type] = field(default_factory=set)  # classes whose `forward` it calls directly
    numbers: WeakKeyDictionary[Any, int] = field(default_factory=WeakKeyDictionary)

    def hidden_calls(self) -> int:
        """Count the wrappers and direct `forward` calls that hide calls until they are known."""
        return len(self.bypassed) + sum(map(_has_weights, list(self.wrappers)))


class ModelsSeen:
    """Numbers the models of one run.

    A model from an earlier run keeps its number. A new one takes the lowest that is free.
    """

    def __init__(self, habits: Habits) -> None:
        self._numbers = habits.numbers
        self._models: dict[int, Model] = {}
        self._taken: set[tuple[str, int]] = set()
        self._lowest_free: Counter[str] = Counter()
        self._with_weights = 0
        self._undo: list[Callable[[], object]] = []

    def model_of(self, live: LiveCall) -> Model:
        if id(live.model) not in self._models:
            self._models[id(live.model)] = self._new(live.model, live.is_session)
        return self._models[id(live.model)]

    def put_back(self) -> None:
        """Undo what the run did to the statistics of modules in training mode."""
        while self._undo:
            self._undo[-1]()
            self._undo.pop()

    def _new(self, target: Any, is_session: bool) -> Model:
        if is_session:
            name, has_weights = _session_name(target), True
            may_use_tf32 = not set(NVIDIA).isdisjoint(target.get_providers())
        else:
            from divergence.pytorch import calls

            name, has_weights = calls.label_of(target), calls.has_weights(target)
            may_use_tf32 = calls.is_on_cuda(target)
            calls.keep_statistics(target, self._undo)
        self._with_weights += has_weights
        if self._with_weights > budgets.KEPT_MODELS:
            raise NoRoomError
        return Model(
            name, self._number(name, target), is_session, has_weights, may_use_tf32, target
        )

    def _number(self, name: str, target: Any) -> int:
        number = self._numbers.get(target)
        if number is None or (name, number) in self._taken:
            while (name, self._lowest_free[name]) in self._taken:
                self._lowest_free[name] += 1
            number = self._numbers[target] = self._lowest_free[name]
        self._taken.add((name, number))
        return number


def _session_name(session: Any) -> str:
    path = getattr(session, "_model_path", None)
    is_lasting = path and not Path(path).name.startswith("tmp")  # temporary names vary by run
    return Path(str(path)).name if is_lasting else "session"


def _has_weights(module: Any) -> bool:
    from divergence.pytorch.calls import has_weights

    return has_weights(module)
