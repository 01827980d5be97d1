"""A pairing of two sides' inputs, and one sample as each side takes it."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, NamedTuple

from divergence.backends import feeds
from divergence.graph.model import Model
from divergence.report.text import listed

_SHOWN = 12  # pairs


class Known(Enum):
    """How it is known that two inputs belong together."""

    NAME = "name"
    CONVENTION = "convention"  # an exporter's rule for its names
    ORDER = "order"
    VALUE = "value"  # runs of both sides showed it


class Partner(NamedTuple):
    """The other side's input, or the path of a module's argument, that an input stands for."""

    source: str
    known: Known


Pairing = Mapping[str, Partner]  # by the input of the side that is fed from the other


class Rival(NamedTuple):
    """Another pairing that the inputs' shapes and types allow."""

    pairing: Pairing
    is_allowed: bool  # it contradicts no name or order that the user gave
    is_as_likely: bool = False  # only values can tell it from the pairing in use


def describe(pairing: Pairing) -> str:
    """List the pairs with how each is known, the least certain first."""
    by_doubt = sorted(pairing.items(), key=lambda item: item[1].known is not Known.ORDER)
    pairs = [f"{name!r} = {it.source!r} (by {it.known.value})" for name, it in by_doubt]
    return listed(pairs, _SHOWN)


def plain_name(name: str) -> str:
    """Normalise a name to match how exporters write it: lower case, and `a.0` as `a_0`."""
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


@dataclass(frozen=True)
class Binding:
    """One sample, as a graph's feeds or a module's arguments for each side.

    The side at position `fed` takes its values from the other, by the `pairing`.
    """

    given: tuple[Any, Any]
    pairing: Pairing
    fed: int = 1
    model: Model | None = None  # that side's, if it is a graph
    doubt: str = ""  # why the sides may not have the same inputs

    @property
    def links(self) -> tuple[tuple[str, str], ...]:
        """Each paired input of the reference, with the candidate's."""
        links = [(partner.source, name) for name, partner in self.pairing.items()]
        return tuple(links if self.fed else [(b, a) for a, b in links])

    def copied(self) -> Binding:
        first, second = map(_copied, self.given)
        return replace(self, given=(first, second))

    def under(self, pairing: Pairing) -> Binding:
        """Return the same sample under another pairing, or raise DivergenceError if none fits."""
        assert self.model is not None
        source = self.given[1 - self.fed]
        values = source if isinstance(source, dict) else source.leaves()
        paired = {name: values.get(partner.source) for name, partner in pairing.items()}
        changed = feeds.by_name(self.model, self.given[self.fed] | paired, [])
        given = (source, changed) if self.fed else (changed, source)
        return replace(self, given=given, pairing=pairing)


def _copied(given: Any) -> Any:
    return copy.deepcopy(given) if isinstance(given, dict) else given.copied()
