"""`tie`: a ranking op picks among equal or nearly equal values, and either pick is right."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from divergence.causes.case import Case, Diagnosis
from divergence.causes.wording import passed_on, show
from divergence.graph import kinds
from divergence.numerics.compare import compare
from divergence.numerics.dtypes import Array, family, widen
from divergence.numerics.rounding import budget
from divergence.numerics.values import scale_of

_ADVICE = (
    "Break the tie in the model, for example by adding a small multiple of the index to the "
    "scores, or compare the results as a set."
)


def explain(case: Case) -> Diagnosis | None:
    expected = case.evidence.expected
    node = next((n for n in reversed(case.finding.nodes) if n.kind in kinds.RANKING), None)
    if node is None or case.finding.difference.kind not in ("values", "shape"):
        return None
    if not isinstance(expected, np.ndarray) or family(expected.dtype) != "int":
        return None
    for ours, theirs, ordered, scores in _picked(case, node.kind, node.inputs):
        exact = np.array_equal(ours, theirs, equal_nan=True)
        if exact or (case.finding.amplifies and compare(ours, theirs).error <= 30 * budget(scores)):
            return Diagnosis(
                "tie", _words(case, ours, theirs, ordered, scores), advice=_ADVICE, node=node
            )
    return None


def _picked(
    case: Case, kind: str, inputs: tuple[str, ...]
) -> Iterator[tuple[Array, Array, bool, Array]]:
    """Yield the scores behind each side's indices, for every way to read those indices."""
    expected, actual = case.evidence.expected, case.evidence.actual
    if expected.shape != actual.shape:
        return
    suppresses = kind in ("NonMaxSuppression", "nms")
    name = inputs[1 if suppresses else 0]
    scores = case.reference_value(name) if case.same_graph else case.candidate_value(name)
    wide = widen(scores)
    same_set = sorted(expected.ravel().tolist()) == sorted(actual.ravel().tolist())
    if suppresses and expected.ndim == 2 and scores.ndim == 3:
        yield wide[tuple(expected.T)], wide[tuple(actual.T)], same_set, scores
    elif suppresses or scores.ndim == 1 or not expected.ndim:
        if max(expected.max(), actual.max()) < scores.size:
            yield wide.ravel()[expected], wide.ravel()[actual], same_set, scores
    else:
        for axis, ours, theirs in _along_axes(scores.shape, expected, actual):
            same_set = np.array_equal(np.sort(ours, axis), np.sort(theirs, axis))
            picked = partial(np.take_along_axis, wide, axis=axis)
            yield picked(ours), picked(theirs), same_set, scores


def _along_axes(shape: tuple[int, ...], *indices: Array) -> Iterator[tuple[int, Array, Array]]:
    """Yield each axis that both sides' indices could run along, with that axis put back."""
    for axis in reversed(range(len(shape))):
        ours, theirs = (
            each if each.ndim == len(shape) else np.expand_dims(each, min(axis, each.ndim))
            for each in indices
        )
        fits = ours.shape[:axis] == shape[:axis] and ours.shape[axis + 1 :] == shape[axis + 1 :]
        if fits and max(ours.max(), theirs.max()) < shape[axis]:
            yield axis, ours, theirs


def _words(case: Case, ours: Array, theirs: Array, same_set: bool, scores: Array) -> str:
    differs = (case.evidence.expected != case.evidence.actual).reshape(ours.size, -1).any(axis=1)
    example = show(ours.ravel()[differs.argmax()])
    margin = float(np.nan_to_num(np.abs(ours - theirs)).max())
    if margin:
        tied = (
            f"are at most {margin:.1e} apart (near {example}; typical size "
            f"{scale_of(scores):.2g}), which is rounding"
        )
    else:
        tied = f"are exactly equal (such as {example})"
    result = "the same set in another order" if same_set else "another set with the same scores"
    return (
        f"The scores that the sides rank differently {tied}. The result is "
        f"{result}.{passed_on(case)}"
    )
