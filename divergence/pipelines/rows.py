"""Matches the rows of two batches. A library may sort a batch by length, and undo that later."""

from dataclasses import replace

import numpy as np

from divergence.comparison.pairing import hugging_face
from divergence.numerics.dtypes import Array, family, is_float
from divergence.numerics.fingerprint import positions
from divergence.numerics.picture import is_image
from divergence.pipelines.calls import Call
from divergence.pipelines.links import Links, is_auxiliary

Order = tuple[int, ...]  # the reference's row for each of the candidate's; empty if it is the same
_MOST_ROWS, _SHORTEST_ROW = 512, 4
_SAME_TOKENS, _SAME_VALUES = 0.5, 0.9  # the likeness from which two rows are of one item


def row_order(ours: Call, theirs: Call, links: Links, before: Order) -> Order:
    """Return the reference's row for each of the candidate's, or () if they are in order.

    If no input tells the rows apart, as in a later step of a loop, the order `before` is kept.
    """
    lead = _lead(ours, theirs, links)
    if lead is None:
        return (
            before if any(each.shape[:1] == (len(before),) for each in ours.inputs.values()) else ()
        )
    one, other = lead
    has_output_rows = any(each.shape[:1] == one.shape[:1] for each in ours.outputs.values())
    if len(one) != len(other) or not has_output_rows or np.array_equal(one, other):
        return ()
    scores, enough = _likeness(one, other)
    order = [-1] * len(other)
    for at in np.argsort(-(scores + 1e-6 * np.eye(len(one))), None, kind="stable"):
        row, source = divmod(int(at), len(one))
        if order[row] < 0 and source not in order:
            order[row] = source
    moved = [row for row, source in enumerate(order) if row != source]
    is_clear = all(scores[row, order[row]] > max(scores[row, row], enough) for row in moved)
    return tuple(order) if moved and is_clear else ()


def reordered(call: Call, order: Order) -> Call:
    if not order:
        return call
    return replace(call, inputs=call.inputs.with_rows(order), outputs=call.outputs.with_rows(order))


def has_rows_of(others: list[Call], ours: Call, theirs: Call, links: Links) -> bool:
    """Tell whether the candidate's batch has an item that the reference put in another batch."""
    lead = _lead(ours, theirs, links)
    if lead is None:
        return False
    here = _likeness(*lead)[0].max(1)
    for call in others:
        other = _lead(call, theirs, links) if call.inputs.keys() == ours.inputs.keys() else None
        if other and ((_likeness(*other)[0].max(1) > 0.999) & (here < 0.99)).any():
            return True
    return False


def _lead(ours: Call, theirs: Call, links: Links) -> tuple[Array, Array] | None:
    """Return both sides' values of the input that tells rows apart, if there is one."""
    if hugging_face.cached_length(ours.inputs) or hugging_face.cached_length(theirs.inputs):
        return None
    for name, source in links.items():
        one, other = ours.inputs[source], theirs.inputs[name]
        if is_auxiliary(name) or min(one.ndim, other.ndim) < 2 or family(one.dtype) == "text":
            continue
        if one.ndim == 3 and is_image(one):
            continue  # its first axis is no batch
        is_batch = all(
            0 < len(each) <= _MOST_ROWS and each[0].size >= _SHORTEST_ROW for each in (one, other)
        )
        if is_batch and max(len(one), len(other)) > 1:
            return one, other
    return None


def _likeness(ours: Array, theirs: Array) -> tuple[Array, float]:
    """Score each candidate row against each reference row.

    Also return the score above which two rows count as the same item.
    """
    if ours.ndim == theirs.ndim == 2 and not (is_float(ours) or is_float(theirs)):
        one, other = ([set(row) - {0} for row in each.tolist()] for each in (ours, theirs))
        scores = np.zeros((len(other), len(one)))
        for row, tokens in enumerate(other):
            for source, known in enumerate(one):
                shared = len(tokens & known)  # one side may have cut its rows short
                scores[row, source] = shared / max(min(len(tokens), len(known)), 1) - 1e-5 * len(
                    tokens ^ known
                )
        return scores, _SAME_TOKENS
    if ours.shape[1:] != theirs.shape[1:]:
        return np.zeros((len(theirs), len(ours))), _SAME_VALUES
    return _unit_rows(theirs) @ _unit_rows(ours).T, _SAME_VALUES


def _unit_rows(batch: Array) -> Array:
    rows = batch.reshape(len(batch), -1)
    rows = np.nan_to_num(rows[:, positions(rows.shape[1])].real.astype(np.float64))
    rows -= rows.mean(1, keepdims=True)
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-300))
