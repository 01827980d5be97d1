"""Explains why two programs chose different tokens or classes from scores that agree."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from divergence.numerics.dtypes import Array, as_wide, family, is_float
from divergence.processing.words import Named, number

TIE, CHOICE = "tie", "choice"
_LIKELY, _MANY = 50, 500  # a penalised choice is among the best few of many scores


@dataclass(frozen=True)
class _Scores:
    """The row that a choice was made from, as each side had it."""

    name: str
    ours: Array
    theirs: Array
    earlier_tops: Array  # the best at each earlier position, if the output has those

    def rank(self, token: int) -> int:
        return int(np.count_nonzero(self.ours > self.ours[token])) + 1


def explain_choice(
    ours: Array,
    theirs: Array,
    scores: Mapping[str, tuple[Array, Array]],
    step: str,
    *,
    are_tokens: bool = False,
) -> Named | None:
    """Explain ids that differ only in the last position.

    `scores` holds both sides' outputs of the call that came before, which `step` names. Unless the
    ids are known to be tokens, one must be a likely choice from those.
    """
    are_ids = family(ours.dtype) == family(theirs.dtype) == "int"
    if not are_ids or ours.shape != theirs.shape or ours.ndim > 2 or not ours.size:
        return None
    for name, outputs in scores.items():
        if found := _from_output(ours, theirs, name, outputs, step, are_tokens):
            return found
    return None


def _from_output(
    ours: Array, theirs: Array, name: str, outputs: tuple[Array, Array], step: str, are_tokens: bool
) -> Named | None:
    if not all(is_float(each) and 1 <= each.ndim <= 3 and each.size for each in outputs):
        return None
    rows = len(outputs[0]) if outputs[0].ndim > 1 else 1
    if ours.size % rows or outputs[0].shape[-1] != outputs[1].shape[-1]:
        return None
    ours, theirs = ours.reshape(rows, -1), theirs.reshape(rows, -1)
    differs = ours != theirs
    if differs[:, :-1].any() or not differs.any() or outputs[1].size % rows:
        return None
    row = int(differs[:, -1].argmax())
    tokens = int(ours[row, -1]), int(theirs[row, -1])
    one, other = (as_wide(each).reshape(rows, -1, each.shape[-1])[row] for each in outputs)
    if not all(0 <= token < one.shape[-1] for token in tokens):
        return None
    scores = _Scores(name, one[-1], other[-1], other[:-1].argmax(-1))
    ranks = [scores.rank(token) for token in tokens]
    is_likely = min(ranks) == 1 or (max(ranks) <= _LIKELY and scores.ours.size >= _MANY)
    if not (is_likely or (are_tokens and name.endswith("logits"))):
        return None
    noun = "token" if outputs[0].ndim == 3 or ours.shape[1] > 1 else "index"
    where = f"{step}, row {row}" if rows > 1 else step
    return _in_words(scores, tokens, noun, where)


def _in_words(scores: _Scores, tokens: tuple[int, int], noun: str, step: str) -> Named:
    first, second = tokens
    margin = abs(float(scores.ours[first]) - float(scores.ours[second]))
    start = (
        f"At {step} the scores in {scores.name!r} agree, and the reference chose {noun} {first} "
        f"and the candidate {second}. The margin between those two is {number(margin)}"
    )
    gap = float(np.abs(scores.ours - scores.theirs)[[first, second]].sum())
    if margin <= gap:
        why = f"the sides' scores differ by {gap:.2g} there" if margin else "either may win"
        return Named(TIE, f"{start}: a tie, since {why}. Neither side is wrong.")
    ranks = scores.rank(first), scores.rank(second)
    lower = f"the candidate's choice is not the top one, but number {ranks[1]}"
    if ranks[1] == 1:
        lower = f"the reference's choice is not the top one, but number {ranks[0]}"
    elif ranks[0] > 1:
        lower += f", and the reference's is number {ranks[0]}"
    advice = (
        "Compare the generation settings, such as suppressed tokens, a repetition penalty, a "
        "minimum length and sampling."
        if noun == "token"
        else "Compare how each picks from the scores."
    )
    if len(scores.earlier_tops) and scores.earlier_tops[0] == second and scores.rank(second) > 1:
        advice = f"It is the top one at the first position: check that the last is read. {advice}"
    return Named(CHOICE, f"{start}, so it is no near miss: {lower}. {advice}")
