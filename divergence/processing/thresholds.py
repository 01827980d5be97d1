"""Recognises a different threshold: in a mask, in scores set to zero, or in the rows kept.

A result only shows that its threshold lies between the best score dropped and the worst kept, so
that range is reported.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from divergence.numerics.dtypes import Array, as_wide, family
from divergence.processing.words import Named, Sides, sentence

THRESHOLD = "threshold"


def explain_threshold(
    ours: Array, theirs: Array, outputs: Mapping[str, Array], sides: Sides
) -> Named | None:
    """Explain two results of one shape that agree wherever neither is zero."""
    if ours.shape != theirs.shape or not ours.size:
        return None
    ours, theirs = as_wide(ours), as_wide(theirs)
    kept = ours != 0, theirs != 0
    both = kept[0] & kept[1]
    if np.array_equal(*kept) or not np.allclose(ours[both], theirs[both], 1e-4, 0):
        return None
    own = np.where(kept[0], ours, theirs).astype(np.float64)
    is_mask = np.unique(own).size <= 2
    for name, scores in _scores_like(ours, outputs) if is_mask else [("their values", own)]:
        limits = [_limits(scores[each], scores[~each]) for each in kept]
        if all(limits):
            return _in_words(name, limits, [int(each.sum()) for each in kept], sides)
    return None


def fewer_rows(
    name: str,
    ours: Mapping[str, Array],
    theirs: Mapping[str, Array],
    outputs: Mapping[str, Array],
    sides: Sides,
) -> Named | None:
    """Explain a result in which one side keeps only some of the other's rows.

    A threshold is looked for on a score in any part of the result.
    """
    if not (ours[name].ndim and theirs[name].ndim) or len(ours[name]) == len(theirs[name]):
        return None
    if len(ours[name]) < len(theirs[name]):
        ours, theirs, sides = theirs, ours, sides.swapped()
    count, fewer = len(ours[name]), len(theirs[name])
    parts = [each for each in ours if ours[each].shape[:1] == (count,) and each in theirs]
    parts = [each for each in parts if theirs[each].shape[:1] == (fewer,)]
    kept = _rows_kept([ours[each] for each in parts], [theirs[each] for each in parts])
    if kept is None:
        return None
    start = f"{sides.theirs} keeps {fewer} of the {count} entries that {sides.ours} has"
    if not fewer:
        return Named(THRESHOLD, sentence(f"{start}, as a higher threshold would"))
    for words, scores in _row_scores({each: ours[each] for each in parts}, outputs):
        if limits := _limits(scores[kept], scores[~kept]):
            words = f"{start}: those over a higher threshold on {words}, {limits}"
            is_top = kept[:fewer].all()
            return Named(THRESHOLD, sentence(words + ", or only the top ones" * bool(is_top)))
    if kept[:fewer].all() or kept[-fewer:].all():
        return None  # it is only cut short
    return Named(
        THRESHOLD, f"{sentence(start)} Compare their thresholds, such as that for overlap."
    )


def _scores_like(value: Array, outputs: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
    for name, output in outputs.items():
        if family(output.dtype) == "float" and output.size == value.size:
            scores = output.astype(np.float64).reshape(value.shape)
            yield _as_probabilities(name, scores)


def _as_probabilities(name: str, scores: Array) -> tuple[str, Array]:
    if scores.min() >= 0 and scores.max() <= 1:
        return f"output {name!r}", scores
    return f"the sigmoid of output {name!r}", 1 / (1 + np.exp(-scores))


def _row_scores(
    parts: Mapping[str, Array], outputs: Mapping[str, Array]
) -> Iterator[tuple[str, Array]]:
    """Yield what may be each row's score: a column from 0 to 1, or an output that it indexes."""
    for name, part in parts.items():
        columns = part.reshape(len(part), -1)
        if family(part.dtype) == "float" and columns.shape[1] <= 8:
            for at, column in enumerate(columns.astype(np.float64).T):
                if columns.shape[1] == 1:
                    yield repr(name) if name else "their values", column
                elif column.min() >= 0 and column.max() <= 1:
                    yield f"column {at}", column
        elif family(part.dtype) == "int" and part.ndim == 1 and part.min() >= 0:
            for output_name, output in outputs.items():
                is_row = family(output.dtype) == "float" and output.shape[-1:] == (output.size,)
                if is_row and part.max() < output.size:
                    words, scores = _as_probabilities(output_name, output.astype(np.float64))
                    yield words, scores.ravel()[part]


def _rows_kept(many: list[Array], few: list[Array]) -> Array | None:
    """Return a mask of the rows in `many` that are also in `few`; None if `few` has others."""
    same = np.ones((len(many[0]), len(few[0])), bool)
    if same.size > 1 << 22:
        return None
    for one, other in zip(many, few, strict=True) if same.size else ():
        if one.shape[1:] != other.shape[1:] or family(one.dtype) != family(other.dtype):
            return None
        a, b = one.reshape(len(one), 1, -1)[..., :8], other.reshape(1, len(other), -1)[..., :8]
        is_float = family(one.dtype) == "float"
        same &= (np.isclose(as_wide(a), as_wide(b), 1e-4, 1e-6) if is_float else a == b).all(-1)
    kept = np.asarray(same.any(1))
    return kept if same.any(0).all() and kept.sum() == len(few[0]) else None


def _limits(kept: Array, dropped: Array) -> str:
    """Say where a threshold that separates those scores lies; "" if none does."""
    if not kept.size:
        return f"above {dropped.max():.3g}"
    if not dropped.size:
        return f"below {kept.min():.3g}"
    if dropped.max() >= kept.min():
        return ""
    low, high = f"{dropped.max():.3g}", f"{kept.min():.3g}"
    return f"at {low}" if low == high else f"between {low} and {high}"


def _in_words(scores: str, limits: list[str], counts: list[int], sides: Sides) -> Named:
    words = (
        f"the threshold on {scores} differs: {sides.theirs} keeps {counts[1]} values with a "
        f"threshold {limits[1]}, and {sides.ours} {counts[0]} with one {limits[0]}"
    )
    return Named(THRESHOLD, sentence(words))
