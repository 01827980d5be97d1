"""Takes two programs' results apart into arrays, and compares those."""

import dataclasses
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from numbers import Number
from pathlib import PurePath
from typing import Any

import numpy as np

from divergence.backends.feeds import as_array
from divergence.comparison.agreement import Acceptance, Agreement
from divergence.comparison.pairing.masks import masks_by_position
from divergence.comparison.pairing.output_pairing import Selection, select
from divergence.dialect import option
from divergence.errors import DivergenceError
from divergence.numerics.compare import Failure
from divergence.numerics.dtypes import Array, as_text, family, is_float
from divergence.report.text import listed

WHOLE = "result"  # the name of a result that has no parts
_DEEPEST = 64
Parts = dict[str, Any]  # values are arrays, None, or the type of what cannot be compared


@dataclass(frozen=True)
class Outcome:
    """Two results, compared. `names` are the reference's for the parts, as far as it has them."""

    names: list[str]
    ours: list[Any]
    theirs: list[Any]
    agreement: Agreement
    caveats: tuple[str, ...]
    vacuous: tuple[str, ...]  # caveats about empty or all-NaN parts, which another sample may lift

    @property
    def differing(self) -> list[str]:
        return [
            n for n, agrees in zip(self.names, self.agreement.accepted, strict=True) if not agrees
        ]

    @property
    def has_floats(self) -> bool:
        return any(is_float(each) and each.size for each in self.ours)

    def arrays(self) -> tuple[dict[str, Array], dict[str, Array]]:
        """Return each side's parts by name. One that a side lacks counts as having no rows."""
        first, second = {}, {}
        for name, one, other in zip(self.names, self.ours, self.theirs, strict=True):
            known = one if isinstance(one, np.ndarray) else other
            if isinstance(known, np.ndarray):
                nothing = np.empty((0, *known.shape[1:]), known.dtype)
                first[name] = one if isinstance(one, np.ndarray) else nothing
                second[name] = other if isinstance(other, np.ndarray) else nothing
        return first, second


@dataclass(frozen=True)
class Judge:
    """Compares results, with the user's tolerance, selection of outputs and masks."""

    acceptance: Acceptance
    selection: Selection
    masks: Mapping[str, Array]

    @property
    def strict(self) -> "Judge":
        """The same judge without the user's tolerance or metric, so only rounding is accepted."""
        return replace(self, acceptance=replace(self.acceptance.default, metric="rms"))

    def compare(self, ours: Parts, theirs: Parts | Failure) -> Outcome:
        if isinstance(theirs, Failure):
            theirs = dict.fromkeys(ours, theirs)
        ours, theirs = _stacked_like(ours, theirs), _stacked_like(theirs, ours)
        caveats: list[str] = []
        noted = caveats if self.selection is None else []
        pairs = select(self.selection, lambda: _paired(ours, theirs, noted), ours, theirs)
        values = [ours.get(a) for a, _ in pairs], [theirs.get(b) for _, b in pairs]
        names = [b if a[0].isdigit() and not b[0].isdigit() else a for a, b in pairs]
        _refuse_unknown_types(names, *values)
        acceptance = replace(
            self.acceptance,
            masks=masks_by_position(self.masks, pairs, *values),
            names=(names, [b for _, b in pairs]),
        )
        vacuous = []
        for at, (name, value) in enumerate(zip(names, values[0], strict=True)):
            if value is not None and (reason := acceptance.shows_nothing(at, value)):
                vacuous.append(f"output {name!r} {reason}")
        return Outcome(names, *values, Agreement(*values, acceptance), (*caveats,), (*vacuous,))


def parts_of(result: Any) -> Parts:
    """Return a copy of a result's parts by dotted path. A list of records gives its columns."""
    return {path or WHOLE: part for path, part in _parts(result, ())}


def _parts(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if len(path) > _DEEPEST:
        raise DivergenceError(f"The result nests over {_DEEPEST} deep. Return a flatter one.")
    children = _children(value)
    if not children:
        yield ".".join(path), np.zeros(0) if children is not None else _leaf(value)
    elif isinstance(value, list | tuple) and (block := _block(value)) is not None:
        yield ".".join(path), block
    else:
        is_list = isinstance(value, list | tuple)
        for key, child in ((is_list and _columns(value)) or children).items():
            yield from _parts(child, (*path, str(key)))


def _children(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    is_data = hasattr(value, "__dict__") and not (callable(value) or _is_leaf(value))
    public = {k: v for k, v in vars(value).items() if k[:1] != "_"} if is_data else {}
    return public or None


def _is_leaf(value: Any) -> bool:
    plain = isinstance(value, Number | str | bytes | np.generic | Enum | PurePath | set | frozenset)
    return plain or any(hasattr(value, each) for each in ("__array__", "__array_interface__"))


def _leaf(value: Any) -> Any:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return np.array(as_array(WHOLE, value, []))
    if isinstance(value, set | frozenset):
        value = sorted(map(str, value))
    elif isinstance(value, Enum | PurePath | bytes):
        value = str(value)
    elif hasattr(value, "_ortvalue"):
        value = value.numpy()
    elif not _is_leaf(value):
        return None if value is None else type(value)
    array = np.array(value)
    return as_text(array) if family(array.dtype) == "text" else array


def _block(items: Any) -> Array | None:
    """Return a list of numbers or of strings, or equally long lists of them, as one array."""
    if hasattr(items, "_fields"):
        return None
    if all(isinstance(each, str) for each in items):
        return np.array(items, object)
    if all(isinstance(each, int | float | np.number | np.bool_) for each in items):
        is_mixed = len({isinstance(each, float | np.floating) for each in items}) > 1
        return None if is_mixed and isinstance(items, tuple) else np.array(items)
    are_lists = all(isinstance(each, list | tuple) and each for each in items)
    rows = [_block(each) if are_lists else _scalar(each) for each in items]
    return _stack(rows)


def _scalar(value: Any) -> Any:
    return _leaf(value) if getattr(value, "shape", None) == () else None


def _stack(rows: list[Any]) -> Array | None:
    if not all(isinstance(each, np.ndarray) for each in rows):
        return None
    return np.stack(rows) if len({(each.shape, family(each.dtype)) for each in rows}) == 1 else None


def _columns(items: Any) -> dict[Any, Any] | None:
    """Return a list of like records, such as a label with its score, as a list for each field."""
    if not items or hasattr(items, "_fields"):
        return None
    records = []
    for each in items:
        is_list = isinstance(each, list | tuple) and (_block(each) is not None or _columns(each))
        if is_list or not (record := _children(each)):
            return None
        records.append(record)
    if any(each.keys() != records[0].keys() for each in records):
        return None
    columns = {key: [each[key] for each in records] for key in records[0]}
    for key, column in columns.items():
        if all(map(_is_leaf, column)) and (block := _stack(list(map(_leaf, column)))) is not None:
            columns[key] = block  # type: ignore[assignment]
    return columns


def _stacked_like(parts: Parts, other: Parts) -> Parts:
    """Join a list of rows, if the other side gives one array of that shape."""
    if len(other) == 1 < len(parts) and all(name.isdigit() for name in parts):
        ((name, whole),) = other.items()
        block = _stack(list(parts.values()))
        if block is not None and block.shape == getattr(whole, "shape", None):
            return {name: block}
    return parts


def _paired(ours: Parts, theirs: Parts, caveats: list[str]) -> list[tuple[str, str]]:
    """Pair parts by name, and the rest by order.

    A named part that one side lacks is left out with a caveat. An item of a list is a difference,
    and so is a key of a mapping from labels to scores.
    """
    if _are_scores(ours) and _are_scores(theirs):
        return [(name, name) for name in ours | theirs]
    pairs = [(name, name) for name in ours if name in theirs]
    left = [name for name in ours if name not in theirs]
    right = [name for name in theirs if name not in ours]
    if len(left) == len(right):
        renamed = [
            f"{a!r} with {b!r}"
            for a, b in zip(left, right, strict=True)
            if _is_key(a) and _is_key(b)
        ]
        if renamed:
            caveats.append(f"parts were paired by their order ({listed(renamed, 3)})")
        return [*pairs, *zip(left, right, strict=True)]
    is_empty = [getattr(next(iter(each.values())), "size", 1) == 0 for each in (ours, theirs)]
    if not pairs and not any(is_empty):
        return []
    has_common = bool(pairs)
    for side, parts, names in (("reference", ours, left), ("candidate", theirs, right)):
        names = [name for name in names if getattr(parts[name], "size", 1)]
        named = [name for name in names if has_common and _is_key(name)]
        pairs += [(name, name) for name in names if name not in named]
        if named:
            caveats.append(f"only the {side} has output {listed(list(map(repr, named)), 4)}")
    return pairs or [(WHOLE, WHOLE)]


def _is_key(name: str) -> bool:
    return name != WHOLE and not any(map(str.isdigit, name.split(".")))


def _are_scores(parts: Parts) -> bool:
    return all(_is_key(name) and is_float(each) and not each.ndim for name, each in parts.items())


def _refuse_unknown_types(names: list[str], ours: list[Any], theirs: list[Any]) -> None:
    for name, *values in zip(names, ours, theirs, strict=True):
        for value in values:
            if isinstance(value, type):
                raise DivergenceError(
                    f"The result's part {name!r} is a {value.__name__}, which cannot be compared. "
                    "Return arrays, numbers or strings, or choose the other parts with "
                    f"{option('outputs')}."
                )
