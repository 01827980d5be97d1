"""Pairs the outputs of two sides."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from divergence.bisector.readings import plain_name
from divergence.errors import DivergenceError
from divergence.numerics.compare import Failure, compare, is_close
from divergence.report.text import listed

Selection = str | Iterable[str] | Mapping[str, str] | None
Pairs = list[tuple[str, str]]


def pair_outputs(
    first: Mapping[str, Any], second: Mapping[str, Any], selection: Selection, notes: list[str]
) -> Pairs:
    """Pair by name, then by position; where the counts differ, by value."""
    if isinstance(selection, Mapping):
        pairs = [(_find(a, first), _find(b, second)) for a, b in selection.items()]
    else:
        pairs = _pair_all(first, second, notes)
        if selection is None:
            _note_unpaired(first, second, pairs, notes)
        else:
            names = [selection] if isinstance(selection, str) else list(selection)
            pairs = [_select(name, pairs) for name in names]
    if not pairs:
        raise DivergenceError(
            f"No outputs were paired between {_names(first)} and {_names(second)}. "
            "Pair them with outputs={reference_name: candidate_name}."
        )
    return list(dict.fromkeys(pairs))


def _names(outputs: Iterable[str]) -> list[str]:
    return [name or "0" for name in outputs]  # a lone tensor has an empty path


def _find(name: Any, outputs: Mapping[str, Any]) -> str:
    for known, shown in zip(outputs, _names(outputs), strict=True):
        if str(name) in (known, shown):
            return known
    raise DivergenceError(f"outputs= names {name!r}, but that side has only {_names(outputs)}.")


def _select(name: Any, pairs: Pairs) -> tuple[str, str]:
    for side in (0, 1):
        for pair in pairs:
            if str(name) in (pair[side], pair[side] or "0"):
                return pair
    known = sorted({name for pair in pairs for name in _names(pair)})
    raise DivergenceError(
        f"outputs= names {name!r}, which both sides do not have. Choose from {known}."
    )


def _pair_all(first: Mapping[str, Any], second: Mapping[str, Any], notes: list[str]) -> Pairs:
    # Numbers are positions on one side and arbitrary on the other, so they are no names.
    theirs = {plain_name(name): name for name in second if name and not name.isdigit()}
    named = {a: b for a in first if (b := a if a in theirs.values() else theirs.get(plain_name(a)))}
    left = {name: value for name, value in first.items() if name not in named}
    right = {name: value for name, value in second.items() if name not in named.values()}
    if len(left) != len(right):  # exporters may leave out Python numbers
        named |= _by_value(left, right)
    else:
        in_order = dict(zip(left, right, strict=True))
        # A dict's order is no promise, unlike a tuple's.
        is_dict = not any(name[:1].isdigit() for name in left)
        agree = len(left) < 2 or all(is_close(left[a], right[b]) for a, b in in_order.items())
        other = rearranged(left, right) if is_dict and not agree else None
        if other:
            notes.append(
                f"The outputs have other names and another order; paired by value: {other}."
            )
        named |= other or in_order
    return [(name, named[name]) for name in first if name in named]


def rearranged(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, str] | None:
    """Return a pairing under which all the values agree, if there is one."""
    found = _by_value(first, second) if len(first) > 1 else {}
    whole = len(found) == len(first) > 1
    agrees = whole and all(is_close(first[a], second[b]) for a, b in found.items())
    return found if agrees else None


def _by_value(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, str]:
    if any(isinstance(value, Failure) for value in (*first.values(), *second.values())):
        return dict(zip(first, second, strict=False))
    scored = [(compare(first[a], second[b]), a, b) for a in first for b in second]
    found: dict[str, str] = {}
    for difference, a, b in sorted(scored, key=lambda item: item[0].spread):
        is_free = a not in found and b not in found.values()
        if is_free and difference.kind in ("values", "non-finite"):
            found[a] = b
    return found


def _note_unpaired(
    first: Iterable[str], second: Iterable[str], pairs: Pairs, notes: list[str]
) -> None:
    for side, (label, names) in enumerate((("reference", first), ("candidate", second))):
        if alone := [name for name in names if all(name != pair[side] for pair in pairs)]:
            shown = listed(list(map(repr, alone)), 4)
            notes.append(
                f"Only the {label} has output {shown}; not compared. outputs= pairs by hand."
            )
