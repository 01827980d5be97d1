"""The ways to pair inputs by their order, where names do not tell."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, permutations
from typing import Any

import onnx

from divergence import budgets
from divergence.backends import feeds
from divergence.comparison.pairing.binding import Known, Pairing, Partner

_Inputs = Sequence[onnx.ValueInfoProto]


def in_order(wanted: _Inputs, paths: Sequence[str], values: Mapping[str, Any]) -> Iterator[Pairing]:
    """Yield the ways to fill inputs from `paths` in turn, skipping some: exporters drop a few."""
    chosen: list[int] = []
    start, spare = 0, len(paths) - len(wanted)
    # Backtracking: each input takes the first value that fits after the previous input's.
    for _ in range(2 * budgets.READINGS * (len(wanted) + 1)):
        count = len(chosen)
        if count == len(wanted):
            pairs = zip(wanted, chosen, strict=True)
            yield {each.name: Partner(paths[at], Known.ORDER) for each, at in pairs}
        else:
            places = range(start, count + spare + 1)
            at = next((at for at in places if feeds.fits(wanted[count], values[paths[at]])), None)
            if at is not None:
                chosen.append(at)
                start = at + 1
                continue
        if not chosen:
            return
        start = chosen.pop() + 1


def crossings(pairing: Pairing, values: Mapping[str, Any]) -> list[Pairing]:
    """Return the pairings that permute inputs of one shape and type that are paired by order."""
    alike: dict[object, list[str]] = {}
    for name, partner in pairing.items():
        value: Any = values.get(partner.source)
        if partner.known is Known.ORDER and hasattr(value, "shape"):
            alike.setdefault((tuple(value.shape), str(value.dtype)), []).append(name)
    found: list[Pairing] = []
    for names in alike.values():
        for order in islice(_other_orders(names), budgets.CROSSINGS):
            moved = {name: pairing[other] for name, other in zip(names, order, strict=True)}
            found.append({**pairing, **moved})
    return found[: budgets.CROSSINGS]


def _other_orders(names: list[str]) -> Iterator[Sequence[str]]:
    """Yield other orders of the names, the likeliest first.

    With many inputs, that is two lists, such as keys and values, interleaved or concatenated.
    """
    if len(names) > 3 and len(names) % 2 == 0:
        half = len(names) // 2
        yield names[::2] + names[1::2]
        yield [names[at // 2 + at % 2 * half] for at in range(len(names))]
    yield from islice(permutations(names), 1, None)
