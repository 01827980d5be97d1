"""Names what two sides did differently after their last model call."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import permutations

import numpy as np

from divergence.numerics.dtypes import Array, family
from divergence.numerics.tolerances import FLOAT32_TOLERANCE, tolerance_of
from divergence.processing.occurrence import is_picked_from
from divergence.processing.scaling import exact_scaling
from divergence.processing.thresholds import explain_threshold, fewer_rows
from divergence.processing.words import Named, Sides, number, numbers, sentence

ACTIVATION, ORDER, SCALE, CUT = "activation", "order", "scale", "cut short"
POOLING = "pooling"
_LARGEST = 1 << 22  # elements of an output from which results are derived in every usual way
_Step = tuple[str, Callable[[Array], Array]]


@dataclass(frozen=True)
class Results:
    """Both sides' results, by the same names, and the `outputs` that both made them from.

    `masks` went into the calls that gave those, and `tolerance` is that of the outputs' type.
    """

    ours: Mapping[str, Array]
    theirs: Mapping[str, Array]
    outputs: Mapping[str, Array] = field(default_factory=dict)
    sides: Sides = field(default_factory=Sides)
    masks: Sequence[Array] = ()
    tolerance: float = 0.0


def explain_result(name: str, results: Results) -> Named | None:
    return next(filter(None, _explanations(name, results)), None)


def _explanations(name: str, results: Results) -> Iterator[Named | None]:
    ours, theirs, sides = results.ours[name], results.theirs[name], results.sides
    kinds = {family(ours.dtype), family(theirs.dtype)}
    if "text" in kinds:
        yield _texts(ours, theirs, sides) if kinds == {"text"} else None
        return
    if "c" in ours.dtype.kind + theirs.dtype.kind:
        return
    tolerance = max(tolerance_of(ours, theirs), results.tolerance, FLOAT32_TOLERANCE)
    same = partial(_are_same, tolerance=tolerance)
    yield _another_part(name, results, same)
    yield _other_form(ours, theirs, same, sides)
    if same(ours, theirs):  # only small values differ, so `same` would confirm any step
        yield explain_threshold(ours, theirs, results.outputs, sides)
        yield _scaled(ours, theirs, tolerance, sides)
        return
    for one, other, names in ((ours, theirs, sides), (theirs, ours, sides.swapped())):
        yield _one_more_step(one, other, same, names)
    yield _box_format(ours, theirs, same, sides)
    yield _order(ours, theirs, same, sides)
    yield _last_row_throughout(ours, theirs, same, sides)
    yield explain_threshold(ours, theirs, results.outputs, sides)
    yield fewer_rows(name, results.ours, results.theirs, results.outputs, sides)
    yield _other_steps(ours, theirs, results) if kinds == {"float"} else None
    yield _scaled(ours, theirs, tolerance, sides)
    yield _rounded(ours, theirs, same, sides)
    yield _cut_short(ours, theirs, same, sides)


_Same = Callable[[Array, Array], bool]


def _are_same(one: Array, other: Array, tolerance: float) -> bool:
    if one.shape != other.shape:
        return False
    a, b = one.astype(np.float64), other.astype(np.float64)
    if family(one.dtype) != "float" and family(other.dtype) != "float":
        return np.array_equal(a, b)
    scale = np.sqrt(np.mean(np.square(a[np.isfinite(a)]))) if np.isfinite(a).any() else 0.0
    return np.allclose(b, a, tolerance, tolerance * scale, equal_nan=True)


def _another_part(name: str, results: Results, same: _Same) -> Named | None:
    """Recognise numbers under the wrong names, as with a list of labels in another order."""
    theirs, sides = results.theirs[name], results.sides
    for other, value in (
        results.ours.items() if family(theirs.dtype) == "float" and theirs.any() else ()
    ):
        is_moved = other != name and family(value.dtype) == "float" and same(value, theirs)
        if is_moved and not same(value, results.theirs[other]):
            words = f"{sides.theirs} gives for {name!r} what {sides.ours} gives for {other!r}"
            return Named(ORDER, sentence(f"the parts are in another order: {words}"))
    return None


def _other_form(ours: Array, theirs: Array, same: _Same, sides: Sides) -> Named | None:
    is_other = ours.shape != theirs.shape or family(ours.dtype) != family(theirs.dtype)
    if not (is_other and ours.size == theirs.size and same(ours.ravel(), theirs.ravel())):
        return None
    words = (
        f"the numbers are the same, but {sides.theirs} gives them as {theirs.dtype}"
        f"{list(theirs.shape)}, and {sides.ours} as {ours.dtype}{list(ours.shape)}"
    )
    return Named("form", sentence(words))


def _log_softmax(x: Array, axis: int | None) -> Array:
    shifted = x - x.max(axis, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis, keepdims=True)))


def _softmax(x: Array, axis: int | None) -> Array:
    return np.asarray(np.exp(_log_softmax(x, axis)))


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _unit_length(x: Array) -> Array:
    return np.asarray(x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-30))


def _steps(value: Array) -> Iterator[_Step]:
    """Yield the usual functions of scores, the likeliest first."""
    yield "a sigmoid", _sigmoid
    rank = value.ndim if value.size > 1 else 0  # one number, normalised, is 1 whatever it was
    for axis in reversed(range(rank)):
        over = "" if axis == value.ndim - 1 else f" over axis {axis}"
        yield f"a softmax{over}", partial(_softmax, axis=axis)
        yield f"a log-softmax{over}", partial(_log_softmax, axis=axis)
    if rank > 1:
        yield "a softmax over all axes at once", partial(_softmax, axis=None)
    if rank:
        yield "an L2 normalisation", _unit_length
    yield "an exponential", np.exp
    yield "a tanh", np.tanh


def _one_more_step(plain: Array, other: Array, same: _Same, sides: Sides) -> Named | None:
    if family(plain.dtype) != "float" or plain.size != other.size or not plain.size:
        return None
    wide = plain.astype(np.float64)
    for words, step in _steps(wide):
        if same(other, step(wide).reshape(other.shape)):
            return Named(
                ACTIVATION, sentence(f"{sides.theirs} applies {words} that {sides.ours} does not")
            )
    return None


def _other_steps(ours: Array, theirs: Array, results: Results) -> Named | None:
    """Recognise a different activation or pooling of one model output on each side.

    A side may return only some of the resulting numbers.
    """
    sides = results.sides
    for name, output in results.outputs.items():
        if family(output.dtype) != "float" or not 0 < output.size <= _LARGEST:
            continue
        wide = output.astype(np.float64)
        has_vectors = output.ndim == 3 and min(ours.size, theirs.size) >= output.shape[-1]
        pooled = dict(_pooled(wide, results.masks)) if has_vectors else {}
        made = pooled | dict(_activated(wide))
        one, other = (_first_holding(made, each) for each in (ours, theirs))
        if one and other and one != other:
            words = f"of output {name!r}, {sides.theirs} takes {other}, and {sides.ours} {one}"
            return Named(POOLING if pooled.keys() & {one, other} else ACTIVATION, sentence(words))
    return None


def _pooled(output: Array, masks: Sequence[Array]) -> Iterator[tuple[str, Array]]:
    if output.shape[1] > 1:  # a vector for each token
        pooled = {
            "the first token's vector": output[:, 0],
            "the last token's vector": output[:, -1],
            "the mean of all tokens' vectors, padding included": output.mean(1),
            "the maximum of all tokens' vectors": output.max(1),
        }
        for mask in masks:
            if mask.shape == output.shape[:2] and not mask.all():
                weights = mask[..., None] / np.maximum(mask.sum(1), 1)[:, None, None]
                pooled["the mean of the vectors that the mask keeps"] = (output * weights).sum(1)
        for words, vector in pooled.items():
            yield words, vector
            yield f"{words}, normalised", _unit_length(vector)


def _activated(output: Array) -> Iterator[tuple[str, Array]]:
    yield "the plain values", output
    for words, step in _steps(output):
        yield words, step(output)
    if output.ndim:
        yield "a softmax twice", _softmax(_softmax(output, -1), -1)


def _first_holding(made: Mapping[str, Array], value: Array) -> str:
    """Name the first array that a value's numbers were picked from."""
    return next((words for words, array in made.items() if is_picked_from(value, array)), "")


def _box_format(ours: Array, theirs: Array, same: _Same, sides: Sides) -> Named | None:
    if ours.shape != theirs.shape or ours.shape[-1:] != (4,) or np.unique(ours).size < 4:
        return None
    for corners, other, names in ((ours, theirs, sides), (theirs, ours, sides.swapped())):
        start, end = np.split(corners.astype(np.float64), 2, -1)
        for words, origin in (("a corner", start), ("a centre", (start + end) / 2)):
            if same(other, np.concatenate([origin, end - start], -1)):
                formats = f"{names.theirs} gives boxes as {words} and a size, and {names.ours} as"
                return Named("boxes", sentence(f"{formats} two corners"))
    return None


def _order(ours: Array, theirs: Array, same: _Same, sides: Sides) -> Named | None:
    if ours.size != theirs.size or not same(np.sort(ours, None), np.sort(theirs, None)):
        return None
    if np.unique(ours).size < min(3, ours.size):
        return None  # two masks may have as many ones by chance
    words = f"{sides.theirs} has the same values in another order"
    return Named(ORDER, sentence(words + next(_reorderings(ours, theirs, same), "")))


def _reorderings(ours: Array, theirs: Array, same: _Same) -> Iterator[str]:
    for axes in permutations(range(ours.ndim)) if ours.ndim <= 4 else ():
        if same(ours.transpose(axes), theirs):
            yield f": its axes are transposed, as {list(axes)}"
    for axis in range(ours.ndim if ours.shape == theirs.shape else 0):
        along = f" along axis {axis}" if ours.ndim > 1 else ""
        if same(np.flip(ours, axis), theirs):
            yield f": reversed{along}"
        one, other = (
            np.moveaxis(each, axis, 0).reshape(each.shape[axis], -1) for each in (ours, theirs)
        )
        sources = np.empty(len(one), int)
        sources[np.lexsort(other.T[:8])] = np.lexsort(one.T[:8])
        if same(one[sources], other):
            yield f": positions {numbers(sources)}{along}"


def _last_row_throughout(ours: Array, theirs: Array, same: _Same, sides: Sides) -> Named | None:
    if ours.shape != theirs.shape or ours.ndim < 2 or family(ours.dtype) != "float":
        return None
    for each, repeated, names in ((ours, theirs, sides), (theirs, ours, sides.swapped())):
        last = each[-1:]
        if np.unique(last).size > 1 and same(np.broadcast_to(last, each.shape), repeated):
            words = (
                f"every row of {names.theirs} is the last row of {names.ours}, as when one buffer "
                "is reused and not copied"
            )
            return Named("reused buffer", sentence(words))
    return None


def _scaled(ours: Array, theirs: Array, tolerance: float, sides: Sides) -> Named | None:
    if found := exact_scaling(ours, theirs, tolerance):
        scaling, axis = found
        along = "" if axis is None else f", one for each position along axis {axis}"
        words = f"{sides.theirs} has the values of {sides.ours} with {scaling}{along}"
        return Named(SCALE, sentence(words))
    if ours.shape == theirs.shape and family(ours.dtype) == "float" and ours.any():
        for factor in (100, 255, 1 / 100, 1 / 255):  # these need no fit, so one number is enough
            if np.allclose(ours.astype(np.float64) * factor, theirs.astype(np.float64), 1e-5, 0):
                words = f"{sides.theirs} has the values of {sides.ours} with a scale of "
                return Named(SCALE, sentence(words + number(factor)))
    return None


def _rounded(ours: Array, theirs: Array, same: _Same, sides: Sides) -> Named | None:
    for exact, other, names in ((ours, theirs, sides), (theirs, ours, sides.swapped())):
        if family(exact.dtype) != "float" or exact.shape != other.shape or not other.any():
            continue
        wide = other.astype(np.float64)
        for places in range(6):
            is_round = np.allclose(wide, np.round(wide, places), 1e-6, 0)
            if is_round and same(other, np.round(exact.astype(np.float64), places)):
                return Named(
                    "rounding", sentence(f"{names.theirs} rounds to {places} decimal places")
                )
        if same(other, np.clip(exact, other.min(), other.max())) and np.unique(other).size > 2:
            limits = f"{number(other.min())} to {number(other.max())}"
            return Named("clipping", sentence(f"{names.theirs} clips the values, to {limits}"))
    return None


def _cut_short(ours: Array, theirs: Array, same: _Same, sides: Sides) -> Named | None:
    for whole, part, names in ((ours, theirs, sides), (theirs, ours, sides.swapped())):
        if whole.ndim != part.ndim or part.size >= whole.size:
            continue
        ends = {
            "first": tuple(slice(size) for size in part.shape),
            "last": tuple(slice(-size, None) for size in part.shape),
        }
        for end, kept in ends.items():
            if same(whole[kept], part):
                words = f"{names.theirs} has only the {end} {part.size} of the {whole.size} values"
                return Named(CUT, sentence(f"{words} that {names.ours} has"))
    return None


def _texts(ours: Array, theirs: Array, sides: Sides) -> Named | None:
    one, other = ([str(each) for each in value.flat] for value in (ours, theirs))
    if sorted(one) == sorted(other):
        return Named(ORDER, sentence(f"{sides.theirs} has the same texts in another order"))
    if len(one) != len(other):
        return None
    first, second = next((a, b) for a, b in zip(one, other, strict=True) if a != b)
    if first.casefold().split() == second.casefold().split():
        return Named("text", "The texts differ only in case or in spaces.")
    for whole, part, names in ((first, second, sides), (second, first, sides.swapped())):
        if part in whole:
            before, _, after = whole.partition(part) if part else ("", "", whole)
            ends = [
                f"{text[:60]!r} at its {end}"
                for text, end in ((before, "start"), (after, "end"))
                if text
            ]
            return Named(CUT, sentence(f"the text of {names.theirs} lacks {' and '.join(ends)}"))
    return None
