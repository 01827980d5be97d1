"""Pairs the outputs of two sides."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from divergence.comparison.pairing import hugging_face
from divergence.comparison.pairing.binding import plain_name
from divergence.comparison.pairing.by_value import nearest_pairs, rearranged
from divergence.comparison.variants import Variant
from divergence.dialect import either, option
from divergence.errors import DivergenceError
from divergence.numerics.compare import Failure, compare, is_close
from divergence.numerics.dtypes import family
from divergence.numerics.structure import is_comparable
from divergence.numerics.tolerances import UNRELATED_RMS
from divergence.report.text import listed

Selection = str | Iterable[str] | Mapping[str, str] | None
Pairs = list[tuple[str, str]]
_Outputs = Mapping[str, Any]


class OutputPairing:
    """Pairs outputs by name or convention, then by position; where the counts differ, by value.

    Once it is settled, later samples with the same outputs are paired in the same way.
    """

    def __init__(self, outputs: Any) -> None:
        self._selection = read_selection(outputs)
        self._settled: dict[object, Pairs] = {}

    def pair(self, reference: Variant, candidate: Variant, notes: list[str]) -> list[str]:
        """Set the `names` that each side is compared on; say which outputs only one side has."""
        first, second = _meaningful(reference), _meaningful(candidate)
        pairs = self._settled.get(_key(first, second)) or self._pairs(first, second, notes)
        reference.names, candidate.names = zip(*pairs, strict=True)
        for variant in (reference, candidate):
            _refuse_unknown_types(variant)
        if self._selection is not None:
            return []
        caveats = []
        for label, variant in (("reference", reference), ("candidate", candidate)):
            if alone := _unpaired(variant):
                caveats.append(f"only the {label} has output {listed(alone, 4)}")
                notes.append(f"O{caveats[-1][1:]}; not compared. {_how_to_pair()}")
        return caveats

    def settle(self, reference: Variant, candidate: Variant) -> None:
        """Keep this sample's pairing of outputs, for later samples with the same output names."""
        pairs = list(zip(reference.names, candidate.names, strict=True))
        self._settled.setdefault(_key(_meaningful(reference), _meaningful(candidate)), pairs)

    def _pairs(self, first: _Outputs, second: _Outputs, notes: list[str]) -> Pairs:
        return select(self._selection, lambda: _pair_all(first, second, notes), first, second)


def select(
    selection: Selection, pair_all: Callable[[], Pairs], first: _Outputs, second: _Outputs
) -> Pairs:
    """Return the pairs that `outputs=` gives, or chooses from those that `pair_all` finds."""
    if isinstance(selection, Mapping):
        pairs = [(_find(a, first), _find(b, second)) for a, b in selection.items()]
    else:
        pairs = pair_all()
        if selection is not None:
            pairs = [select_pair(name, pairs, option("outputs")) for name in selection]
    if not pairs:
        raise DivergenceError(
            f"No outputs were paired between {_names(first)} and {_names(second)}. "
            + _how_to_pair()
        )
    return list(dict.fromkeys(pairs))


def _how_to_pair() -> str:
    how = either("outputs={reference_name: candidate_name}", "--outputs REFERENCE=CANDIDATE")
    return f"To pair outputs by hand, pass {how}."


def _key(first: _Outputs, second: _Outputs) -> object:
    return tuple(first), tuple(second)


def _meaningful(variant: Variant) -> _Outputs:
    idle = hugging_face.placeholders(variant.inputs, variant.by_name) if variant.is_graph else ()
    return {name: value for name, value in variant.by_name.items() if name not in idle}


def _refuse_unknown_types(variant: Variant) -> None:
    for name, value in zip(_names(variant.names), variant.outputs, strict=True):
        if not isinstance(value, Failure) and not is_comparable(value):
            raise DivergenceError(
                f"Output {name!r} is or holds a {type(value).__name__}, which cannot be compared. "
                "Return tensors, numbers or strings, or choose the other outputs with "
                f"{option('outputs')}."
            )


def _unpaired(variant: Variant) -> list[str]:
    """Name the outputs that were not compared, except inputs that a module returns unchanged."""
    paired, alone = set(variant.names), []
    for name, value in _meaningful(variant).items():
        if name not in paired and (variant.is_graph or not _is_among(value, variant.inputs)):
            alone.append(repr(name))
    return alone


def _is_among(value: Any, inputs: _Outputs) -> bool:
    if not (isinstance(value, np.ndarray) and family(value.dtype) != "text"):
        return False
    for given in inputs.values():
        is_alike = isinstance(given, np.ndarray) and given.shape == value.shape
        may_be = is_alike and (not value.size or given.flat[0] == value.flat[0])
        if may_be and family(given.dtype) == family(value.dtype) and np.array_equal(value, given):
            return True
    return False


def _names(outputs: Iterable[str]) -> list[str]:
    return [name or "0" for name in outputs]  # a lone tensor has an empty path


def _find(name: Any, outputs: Mapping[str, Any]) -> str:
    for known, shown in zip(outputs, _names(outputs), strict=True):
        if str(name) in (known, shown):
            return known
    raise DivergenceError(
        f"{option('outputs')} names {name!r}, but that side has only {_names(outputs)}."
    )


def select_pair(name: Any, pairs: Pairs, given_to: str) -> tuple[str, str]:
    for side in (0, 1):
        for pair in pairs:
            if str(name) in (pair[side], pair[side] or "0"):
                return pair
    known = sorted({name for pair in pairs for name in _names(pair)})
    raise DivergenceError(
        f"{given_to} names {name!r}, which is not an output of both sides. Choose from {known}."
    )


def _pair_all(first: _Outputs, second: _Outputs, notes: list[str]) -> Pairs:
    paired = _by_name(first, second)
    taken = set(paired.values())
    left = {name: value for name, value in first.items() if name not in paired}
    right = {name: value for name, value in second.items() if name not in taken}
    if len(left) == len(right):
        paired |= _by_position(left, right, notes)
    else:  # exporters may leave out Python numbers
        goes_by_names = bool(paired)
        paired |= nearest_pairs(left, right)
        # Left-over outputs are paired in order, since a different shape may be the fault. But
        # if the sides share some names, a different name and shape mean a different output.
        if not goes_by_names:
            taken = set(paired.values())
            rest = [name for name in right if name not in taken]
            paired |= dict(zip([name for name in left if name not in paired], rest, strict=False))
    return [(name, paired[name]) for name in first if name in paired]


def _by_name(first: _Outputs, second: _Outputs) -> dict[str, str]:
    """Pair equal names, then names that differ only in spelling, then cache slots."""
    # Numbers are positions on one side and arbitrary on the other, so they are no names.
    names = [name for name in second if name and not name.isdigit()]
    found = {name: name for name in names if name in first}
    free = {plain_name(name): name for name in names if name not in found}
    cached = hugging_face.same_slots(first, second)
    for name in first:
        partner = free.get(plain_name(name)) or cached.get(name)
        if partner and name not in found and plain_name(partner) in free:
            found[name] = free.pop(plain_name(partner))
    return found


def _by_position(left: _Outputs, right: _Outputs, notes: list[str]) -> dict[str, str]:
    """Pair two equally long sets of outputs in order.

    A cache or a dict has no fixed order, so for those another order is used if it fits better.
    """
    in_order = dict(zip(left, right, strict=True))
    if len(left) < 2 or not all(map(_can_compare, [*left.values(), *right.values()])):
        return in_order

    def distance(pairs: dict[str, str]) -> float:
        gaps = (compare(left[a], right[b]).relative_rms for a, b in pairs.items())
        return sum(min(gap, UNRELATED_RMS) for gap in gaps)

    regrouped = hugging_face.keys_first(list(left)), hugging_face.keys_first(list(right))
    keys_first = dict(zip(*regrouped, strict=True))
    if keys_first != in_order:  # a cache object has no one order
        in_order = min(in_order, keys_first, key=distance)
    is_dict = not any(name[:1].isdigit() for name in left)
    if not is_dict or all(is_close(left[a], right[b]) for a, b in in_order.items()):
        return in_order
    if other := rearranged(left, right):
        notes.append(f"The outputs have other names and another order; paired by value: {other}.")
    return other or in_order


def _can_compare(value: Any) -> bool:
    return not isinstance(value, Failure) and is_comparable(value)


def read_selection(outputs: Any) -> Selection:
    """Return `outputs=` as a list or a mapping, which can be read again for each sample."""
    if outputs is None or isinstance(outputs, Mapping):
        return outputs
    if isinstance(outputs, str) or not isinstance(outputs, Iterable):
        return [str(outputs)]
    return list(outputs)
