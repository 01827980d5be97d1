"""Converts each sample into both sides' inputs, with one pairing of inputs for all samples.

An input keeps the partner that it first got. Where inputs are paired only by order, the binder also
lists the rival pairings, which `proof.py` must rule out before any node is blamed.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from divergence.backends import feeds
from divergence.comparison.pairing.binding import Binding, Known, Pairing, Partner, Rival
from divergence.comparison.pairing.orders import crossings
from divergence.dialect import either
from divergence.errors import DivergenceError
from divergence.graph.model import Model
from divergence.numerics.compare import agree
from divergence.report.text import counted, listed

if TYPE_CHECKING:
    from divergence.pytorch.module import Module


class Binder(ABC):
    def __init__(self) -> None:
        self.pairing: Pairing = {}
        self.rivals: list[Rival] = []

    @abstractmethod
    def bind(self, sample: Any, notes: list[str]) -> Binding:
        """Return a sample as each side takes it, and note all that was converted or left out."""


class TwoModules(Binder):
    """Binds a sample for two modules, which get the same arguments."""

    def __init__(self, first: Module, second: Module) -> None:
        super().__init__()
        self._modules = first, second

    def bind(self, sample: Any, notes: list[str]) -> Binding:
        first, second = (module.bind(sample, notes) for module in self._modules)
        pairing = {}
        for ours, theirs in zip(first.leaves(), second.leaves(), strict=False):
            pairing[theirs] = Partner(ours, Known.NAME if ours == theirs else Known.ORDER)
        return Binding((first, second), pairing)


class TwoGraphs(Binder):
    """Inputs pair by name. The rest pair by value if the user gave both, and else by order."""

    def __init__(self, first: Model, second: Model) -> None:
        super().__init__()
        self._first, self._second = first, second
        ours, theirs = ([value.name for value in each.inputs] for each in (first, second))
        self._only_ours = [name for name in ours if name not in theirs]
        self._only_theirs = [name for name in theirs if name not in ours]
        self._is_paired = False

    def bind(self, sample: Any, notes: list[str]) -> Binding:
        given = dict(sample if isinstance(sample, Mapping) else named(self._first, sample))
        if not self._is_paired:
            self.pairing = self._pair_renamed(given)
        for name, partner in self.pairing.items():
            if name in given:
                given.setdefault(partner.source, given[name])
            elif partner.source in given:
                given[name] = given[partner.source]
        ours = feeds.by_name(self._first, _without(given, self._only_theirs), notes)
        theirs = feeds.by_name(self._second, _without(given, self._only_ours), notes)
        pairing = {name: Partner(name, Known.NAME) for name in ours if name in theirs}
        for name, partner in self.pairing.items():
            if _are_equal(given.get(name), given.get(partner.source)):
                pairing[name] = partner
        if not self._is_paired:
            self.rivals = [Rival(each, is_allowed=False) for each in crossings(pairing, ours)]
            self._is_paired = True
        doubt = self._unpaired(pairing, notes)
        return Binding((ours, theirs), pairing, 1, self._second, doubt)

    def _pair_renamed(self, given: Mapping[str, Any]) -> Pairing:
        pairing, free = {}, list(self._only_ours)
        for name in filter(given.__contains__, self._only_theirs):
            equal = [
                each for each in free if each in given and _are_equal(given[each], given[name])
            ]
            if equal:
                pairing[name] = Partner(equal[0], Known.VALUE)
                free.remove(equal[0])
        rest = [name for name in self._only_theirs if name not in pairing]
        if len(rest) == len(free):
            for name, source in zip(rest, free, strict=True):
                pairing[name] = Partner(source, Known.ORDER)
        return pairing

    def _unpaired(self, pairing: Pairing, notes: list[str]) -> str:
        """Note the inputs without a partner. If each side has some, return that as a doubt."""
        sources = {partner.source for partner in pairing.values()}
        ours = listed([repr(name) for name in self._only_ours if name not in sources], 4)
        theirs = listed([repr(name) for name in self._only_theirs if name not in pairing], 4)
        for side, names in (("reference", ours), ("candidate", theirs)):
            if names:
                notes.append(f"Only the {side} takes the input {names}.")
        if ours and theirs:
            return f"The reference's {ours} and the candidate's {theirs} were given other values."
        return ""


def named(model: Model, sample: Any) -> dict[str, Any]:
    """Name positional inputs. For a lone input, a list may be the value itself."""
    values = list(sample) if isinstance(sample, tuple | list) else [sample]
    if len(model.inputs) == 1 and isinstance(sample, list):
        is_tensor = model.inputs[0].type.HasField("tensor_type")
        holds_tensors = any(hasattr(each, "shape") for each in sample)
        if not (is_tensor and holds_tensors):
            values = [sample]
    if len(values) != len(model.inputs):
        raise DivergenceError(
            f"Got {counted(len(values), 'input')}, but the graph takes {len(model.inputs)}. "
            f"{either('Pass a tuple or a mapping of', 'Give --inputs')}: {feeds.listing(model)}."
        )
    return {each.name: value for each, value in zip(model.inputs, values, strict=True)}


def _without(given: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if name not in names}


def _are_equal(one: Any, other: Any) -> bool:
    """Tell whether two of the user's values hold the same numbers, whatever their precision."""
    if one is other:
        return True
    try:
        return agree(feeds.as_array("", one, []), feeds.as_array("", other, []))
    except DivergenceError:
        return False
