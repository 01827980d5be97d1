"""Equivalents of Einsum, MatMul and fused attention."""

import string
from functools import partial, reduce

import numpy as np

from divergence.numerics.dtypes import largest
from divergence.rewriter.equivalents.site import Form, Site, form
from divergence.rewriter.writer import Writer

_BIAS, _PADDING, _SCORE_BIAS, _PAST = 3, 4, 5, 6  # among MultiHeadAttention's inputs
_PADDING_SCORE = -10000.0  # its default mask_filter_value


def _with_one_batch(site: Site, writer: Writer, own_ranks: list[int]) -> list[str]:
    """Expand the inputs' leading axes to one shape. `own_ranks` count the axes after those."""
    batches = []
    for name, own in zip(site.inputs, own_ranks, strict=True):
        lengths = writer.lengths(name, range(site.values[name].ndim - own))
        batches.append(writer.filled(lengths, 0, np.float32))
    batch = writer.add("Shape", reduce(partial(writer.add, "Add"), batches))
    return [
        writer.add("Expand", name, writer.add("Concat", batch, writer.constant([1] * own), axis=0))
        for name, own in zip(site.inputs, own_ranks, strict=True)
    ]


@form("expand its batch axes to one shape first", ["MatMul"])
def matmul_with_one_batch(site: Site, writer: Writer) -> list[str] | None:
    left, right = (site.values[name] for name in site.inputs)
    if min(left.ndim, right.ndim) < 2 or left.shape[:-2] == right.shape[:-2]:
        return None
    return writer.copy(site.node.proto, _with_one_batch(site, writer, [2, 2]))


@form("expand its batch axes to one shape, and name them", ["Einsum"])
def einsum_with_one_batch(site: Site, writer: Writer) -> list[str] | None:
    equation = site.attribute("equation").replace(" ", "")
    terms = equation.partition("->")[0].split(",")
    if "->" not in equation or not all(term.startswith("...") for term in terms):
        return None
    own_ranks = [len(term) - len("...") for term in terms]
    ranks = [site.values[name].ndim for name in site.inputs]
    batch_rank = max(np.subtract(ranks, own_ranks))
    letters = [each for each in string.ascii_letters if each not in equation][:batch_rank]
    inputs = _with_one_batch(site, writer, own_ranks)
    return writer.copy(site.node.proto, inputs, equation=equation.replace("...", "".join(letters)))


def _attention(*, aligns_ends: bool) -> Form:
    """Return a form that writes MultiHeadAttention as two MatMuls and a Softmax.

    With more keys than queries, a causal mask lines up either their starts or their ends.
    """

    def write(site: Site, writer: Writer) -> list[str] | None:
        parts, padding = site.inputs[:3], site.values.get(site.input(_PADDING))
        is_plain = len(parts) == 3 and all(name and site.values[name].ndim == 3 for name in parts)
        is_causal, dtype = site.attribute("unidirectional"), site.data.dtype
        if not is_plain or any(site.inputs[_PAST:]) or (aligns_ends and not is_causal):
            return None
        if padding is not None and padding.ndim != 2:
            return None
        query, key, value = _heads(site, writer)
        head_size = site.data.shape[-1] // site.attribute("num_heads")
        scale = writer.constant(site.attribute("scale") or head_size**-0.5, dtype)
        scaled = writer.add("Mul", query, scale)
        scores = writer.add("MatMul", scaled, writer.swapped(key, 4, 2))
        if site.input(_SCORE_BIAS):
            scores = writer.add("Add", scores, site.input(_SCORE_BIAS))
        if padding is not None:
            scores = writer.add("Add", scores, _padding_scores(site, writer))
        if is_causal:
            lowest = writer.constant(-largest(dtype), dtype)
            scores = writer.add("Where", _is_later(writer, scores, aligns_ends), lowest, scores)
        mixed = writer.add("MatMul", writer.add("Softmax", scores, axis=3), value)
        return [writer.add("Reshape", writer.swapped(mixed, 4, 1, 2), writer.constant([0, 0, -1]))]

    return Form("write it as two MatMuls and a Softmax", ["MultiHeadAttention"], write)


def _heads(site: Site, writer: Writer) -> list[str]:
    """Return the query, key and value, each as [batch, head, position, channel]."""
    found, start = [], 0
    for x in site.inputs[:3]:
        end = start + site.values[x].shape[-1]
        if site.input(_BIAS):
            x = writer.add("Add", x, writer.slice(site.input(_BIAS), [start], [end], [0]))
        split = writer.add("Reshape", x, writer.constant([0, 0, site.attribute("num_heads"), -1]))
        found.append(writer.swapped(split, 4, 1, 2))
        start = end
    return found


def _padding_scores(site: Site, writer: Writer) -> str:
    dtype = site.data.dtype
    kept = writer.along("Unsqueeze", writer.cast(site.input(_PADDING), dtype), [1, 2])
    zero = writer.constant(0, dtype)
    low = writer.constant(site.attribute("mask_filter_value", _PADDING_SCORE), dtype)
    return writer.add("Where", writer.add("Greater", kept, zero), zero, low)


def _is_later(writer: Writer, scores: str, aligns_ends: bool) -> str:
    """Return, for each query, which keys come after it."""
    positions = []
    for axis in (2, 3):
        ones = writer.filled(writer.lengths(scores, [axis]), 1, np.float32)
        counted = writer.add("CumSum", ones, writer.constant(0), reverse=int(aligns_ends))
        positions.append(counted)
    queries = writer.along("Unsqueeze", positions[0], [1])
    return writer.add("Less" if aligns_ends else "Greater", positions[1], queries)


FORMS = (
    matmul_with_one_batch,
    einsum_with_one_batch,
    _attention(aligns_ends=False),
    _attention(aligns_ends=True),
)
