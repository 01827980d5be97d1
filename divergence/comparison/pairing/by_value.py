"""Pairs outputs by their values. Fingerprints propose a few partners, and values decide."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from divergence import budgets
from divergence.numerics.compare import Failure, compare, is_close
from divergence.numerics.dtypes import family
from divergence.numerics.fingerprint import Fingerprint
from divergence.numerics.structure import is_comparable
from divergence.numerics.tolerances import RESOLVED

_FEW_VALUES = 2
_Outputs = Mapping[str, Any]


def nearest_pairs(first: _Outputs, second: _Outputs) -> dict[str, str]:
    """Pair the outputs that are alike in shape and type, the nearest ones first."""
    if any(isinstance(value, Failure) for value in (*first.values(), *second.values())):
        return dict(zip(first, second, strict=False))
    left, right = ({n: v for n, v in each.items() if is_comparable(v)} for each in (first, second))
    found: dict[str, str] = {}
    while True:
        scored = []
        for name, partners in _likely_partners(left, right):
            for partner in partners[: budgets.OUTPUT_PARTNERS]:
                seen = compare(left[name], right[partner])
                if seen.kind in ("values", "non-finite"):
                    scored.append((seen.relative_rms, name, partner))
        if not scored:
            return found
        for _, name, partner in sorted(scored, key=lambda each: each[0]):
            if name in left and partner in right:
                found[name] = partner
                del left[name], right[partner]


def rearranged(first: _Outputs, second: _Outputs) -> dict[str, str] | None:
    """Return a pairing under which all the values agree, if there is one."""
    values = (*first.values(), *second.values())
    if len(first) < 2 or any(isinstance(value, Failure) for value in values):
        return None
    found, free = {}, set(second)
    for name, partners in _likely_partners(first, second):
        # The first value that has no partner ends it, so a real fault costs one pass.
        close = (each for each in partners if each in free and is_close(first[name], second[each]))
        if (partner := next(close, None)) is None:
            return None
        found[name] = partner
        free.remove(partner)
    return found


def better_order(first: _Outputs, second: _Outputs) -> dict[str, str] | None:
    """Return another pairing than that in order, if some output is far nearer to its partner in it.

    Unlike `rearranged`, this also holds where a fault keeps some or all of them from agreeing.
    """
    if len(first) < 2:
        return None
    in_order, found = dict(zip(first, second, strict=True)), nearest_pairs(first, second)

    def distance(name: str, partner: str) -> float:
        return min(compare(first[name], second[partner]).relative_rms, 1.0)

    for name, partner in found.items() if len(found) == len(first) else ():
        is_moved = partner != in_order[name] and _is_varied(first[name])
        if is_moved and RESOLVED * distance(name, partner) < distance(name, in_order[name]):
            return {name: found[name] for name in first}
    return None


def _is_varied(value: Any) -> bool:
    """Tell whether a value is too varied to match another by chance, as a flag could."""
    found = Fingerprint.of(value)
    return found is not None and np.unique(found.sample).size > _FEW_VALUES


def _likely_partners(first: _Outputs, second: _Outputs) -> Iterator[tuple[str, list[str]]]:
    """Yield each output with the other side's outputs of the same shape and type.

    If there are many, the likeliest come first.
    """
    names: dict[object, list[str]] = defaultdict(list)
    for name, value in second.items():
        names[_form(value)].append(name)
    keys = {form: np.stack([_key(second[name]) for name in each]) for form, each in names.items()}
    seen: dict[object, int] = defaultdict(int)
    for name, value in first.items():
        form = _form(value)
        partners, position = names[form], seen[form]
        seen[form] += 1
        if len(partners) > budgets.OUTPUT_PARTNERS:
            distances = np.square(keys[form] - _key(value)).sum(axis=1)
            # Equal outputs must not all propose the same few.
            order = np.lexsort((np.abs(np.arange(len(partners)) - position), distances))
            partners = np.take(partners, order).tolist()
        yield name, partners


def _form(value: Any) -> object:
    """Return what two outputs must share to be compared."""
    if isinstance(value, np.ndarray):
        return value.shape, family(value.dtype)
    return type(value), len(value) if isinstance(value, list | dict) else 0


def _key(value: Any) -> Any:
    found = Fingerprint.of(value)
    return found.sample if found else np.zeros(1)
