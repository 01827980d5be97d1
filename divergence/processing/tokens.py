"""Names how two sequences of token ids differ: special tokens, truncation and padding."""

from difflib import SequenceMatcher
from typing import NamedTuple

import numpy as np

from divergence.numerics.dtypes import Array
from divergence.processing.words import Named, Sides, numbers, sentence
from divergence.report.text import counted

_FEWEST = 3  # ids; fewer are likelier a size or a label
_MOST_ROWS = 32  # of a batch, that are looked at
_MOST_SPECIAL = 3  # tokens that a tokenizer adds at one end


class _Row(NamedTuple):
    """One sequence: its left padding, its tokens and its right padding."""

    left: list[int]
    tokens: list[int]
    right: list[int]

    @property
    def side(self) -> str:
        return "left" if self.left else "right" if self.right else ""

    @property
    def padding(self) -> list[int]:
        return self.left + self.right


def explain_tokens(
    ours: Array, theirs: Array, masks: tuple[Array | None, Array | None], sides: Sides
) -> Named | None:
    """Explain the first row whose tokens differ, or else its padding.

    `masks` say which of each side's ids are padding.
    """
    if ours.ndim not in (1, 2) or theirs.ndim != ours.ndim:
        return None
    ours, theirs = np.atleast_2d(ours), np.atleast_2d(theirs)
    if len(ours) != len(theirs):
        return _other_rows(ours, theirs, sides)
    differing = [at for at in range(len(ours)) if not np.array_equal(ours[at], theirs[at])]
    if not differing or max(ours.shape[1], theirs.shape[1]) < _FEWEST:
        return None
    rows = ((at, _explain_row(at, ours, theirs, masks, sides)) for at in differing[:_MOST_ROWS])
    at, found = min(rows, key=lambda row: row[1] is not None and row[1].kind == "padding")
    if found is None:
        return None
    where = f"in row {at}, " if len(ours) > 1 else ""
    return Named(found.kind, sentence(where + found.words))


def _explain_row(
    at: int, ours: Array, theirs: Array, masks: tuple[Array | None, Array | None], sides: Sides
) -> Named | None:
    our_mask, their_mask = (None if each is None else np.atleast_2d(each)[at] for each in masks)
    one, other = _taken_apart(ours[at], our_mask), _taken_apart(theirs[at], their_mask)
    moved = _moved_padding(ours[at].tolist(), theirs[at].tolist(), sides)
    return moved or _padding(one, other, sides) or _edits(one.tokens, other.tokens, sides)


def explain_mask(ours: Array, theirs: Array, sides: Sides) -> Named | None:
    if ours.shape != theirs.shape or not is_binary(ours) or not is_binary(theirs):
        return None
    hidden = int(np.count_nonzero(ours == 0)), int(np.count_nonzero(theirs == 0))
    if np.array_equal(ours == 0, theirs != 0):
        words = f"the mask of {sides.theirs} is inverted: it has 0 where {sides.ours} has 1"
    elif hidden[0] == hidden[1]:
        words = f"the mask of {sides.theirs} hides other positions, as if the padding had moved"
    else:
        words = (
            f"the mask of {sides.theirs} hides {hidden[1]} positions as padding, where "
            f"{sides.ours} would hide {hidden[0]}"
        )
    return Named("mask", sentence(words))


def is_binary(value: Array) -> bool:
    return bool(value.size and ((value == 0) | (value == 1)).all())


def _other_rows(ours: Array, theirs: Array, sides: Sides) -> Named | None:
    for few, many, names in ((ours, theirs, sides), (theirs, ours, sides.swapped())):
        times = len(many) // max(len(few), 1)
        if times > 1 and np.array_equal(np.repeat(few, times, 0), many):
            words = f"{names.theirs} feeds each row {times} times, as beam search does"
            return Named("beams", f"{sentence(words)} Check num_beams.")
    return None


def _moved_padding(ours: list[int], theirs: list[int], sides: Sides) -> Named | None:
    """Recognise left against right padding without a mask, even if it is only one token."""
    for right, left, names in ((ours, theirs, sides), (theirs, ours, sides.swapped())):
        for count in range(1, len(right) if len(left) == len(right) else 0):
            if right[-count] != right[-1]:
                break
            if left == right[-count:] + right[:-count]:
                words = f"{names.theirs} has its padding on the left, and {names.ours} on the right"
                return Named("padding side", words)
    return None


def _taken_apart(ids: Array, mask: Array | None) -> _Row:
    """Split a row into padding and tokens.

    Without a mask that hides anything, padding is a run of one id at either end.
    """
    row = ids.tolist()
    if mask is not None and mask.any() and not mask.all():
        kept = np.flatnonzero(mask)
        return _Row(row[: kept[0]], row[kept[0] : kept[-1] + 1], row[kept[-1] + 1 :])
    if len(set(row)) < 2:
        return _Row([], row, [])
    start = next(at for at, each in enumerate(row) if each != row[0])
    end = next(at for at in range(len(row), 0, -1) if row[at - 1] != row[-1])
    if len(row) - end > 1:
        return _Row([], row[:end], row[end:])
    return _Row(row[:start], row[start:], []) if start > 2 else _Row([], row, [])


def _padding(ours: _Row, theirs: _Row, sides: Sides) -> Named | None:
    if ours.tokens != theirs.tokens:
        return None
    if ours.side and theirs.side and ours.side != theirs.side:
        words = f"{sides.theirs} has its padding on the {theirs.side}, and {sides.ours} on the "
        return Named("padding side", words + ours.side)
    if len(ours.padding) == len(theirs.padding):
        words = f"{sides.theirs} pads with id {theirs.padding[0]}, and {sides.ours} with id "
        return Named("padding", words + str(ours.padding[0]))
    words = f"the tokens are the same, but {sides.theirs} has {_padded(theirs)}, and {sides.ours} "
    return Named("padding", words + _padded(ours))


def _padded(row: _Row) -> str:
    return (
        f"{counted(len(row.padding), 'padding token')} on the {row.side}"
        if row.side
        else "no padding"
    )


def _edits(ours: list[int], theirs: list[int], sides: Sides) -> Named | None:
    """Name the tokens that only one side has, if those are at the ends and the rest agree."""
    opcodes = SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes()
    edits = [each for each in opcodes if each[0] != "equal"]
    found = []
    for tag, start, end, their_start, their_end in edits:
        if tag == "delete":
            found.append(_lacks(ours, start, end, sides, is_missing=True))
        elif tag == "insert":
            found.append(_lacks(theirs, their_start, their_end, sides.swapped(), is_missing=False))
    named = [each for each in found if each]
    if len(named) < len(edits) or len(edits) == len(opcodes):
        return None
    return Named(named[0].kind, "; and ".join(each.words for each in named))


def _lacks(
    whole: list[int], start: int, end: int, sides: Sides, *, is_missing: bool
) -> Named | None:
    """Say that `sides.theirs` lacks a stretch of the other's sequence."""
    count, ids, after = end - start, numbers(whole[start:end]), len(whole) - end
    place = (
        "start" if whole[: start + 1] == [whole[0]] * (start + 1) else "end" if not after else ""
    )
    if place and count > 1 and len(set(whole[start:end])) == 1:
        side = "left" if place == "start" else "right"
        more = counted(count, "more padding token")
        return Named("padding", f"{sides.ours} has {more} (id {whole[start]}) on the {side}")
    if place and count <= (_MOST_SPECIAL if place == "start" else 1):
        usual = "BOS or CLS" if place == "start" else "EOS or SEP"
        if is_missing:
            words = f"{sides.theirs} is missing {ids} at the {place}"
        else:
            words = f"{sides.ours} has an added {ids} at the {place}"
        other = ", or with truncation by one" if place == "end" else ""
        return Named("special token", f"{words}, as with a special token such as {usual}{other}")
    if start > 1 and after > 1:
        return None
    words = (
        f"{sides.theirs} is truncated {'on the left ' if after > 1 else ''}to "
        f"{len(whole) - count} tokens, where {sides.ours} has {len(whole)}: check max_length and "
        "truncation"
    )
    return Named("truncation", words)
