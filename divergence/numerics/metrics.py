"""The measures that people accept a quantised model by. Each is 0 for equal values.

A sequence or a map is measured as if all its elements were in one tensor.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from divergence.dialect import either, option, option_with
from divergence.errors import DivergenceError
from divergence.numerics.dtypes import Array, as_real_pairs, as_wide, family
from divergence.numerics.structure import TensorPair, UnlikeError, tensor_pairs

MetricName = Literal["rms", "cosine", "kl", "top1"]
_Outputs = Mapping[str, Any]
Metric = (
    MetricName | Callable[[_Outputs, _Outputs], float] | Callable[[_Outputs, _Outputs, Any], float]
)

_SUMS_TO_ONE = 0.02  # probabilities in 16 bits add up no better
_TINY = 1e-12  # stands for a probability that was rounded to zero
_BY_CLASS = ("kl", "top1")


def measure(name: MetricName, expected: Any, actual: Any, mask: Array | None = None) -> float:
    """Measure one output. It is infinite for another shape, or a NaN that only one side has."""
    try:
        pairs = tensor_pairs(expected, actual, mask)
    except UnlikeError:
        return math.inf
    pairs = [pair for pair in pairs if pair.expected.size and _keeps_any(pair)]
    if not pairs:
        return 0.0
    measured = _share_of_wrong_labels if _are_labels(name, pairs[0]) else MEASURES[name]
    with np.errstate(all="ignore"):
        found = measured(pairs)
    return math.inf if math.isnan(found) else max(found, 0.0)


def signal_to_noise(expected: Any, actual: Any, mask: Array | None = None) -> float:
    """Return the ratio in decibels."""
    rms = measure("rms", expected, actual, mask)
    return -20 * math.log10(rms) if rms else math.inf


def gain_and_rest(expected: Array, actual: Array) -> tuple[float, float]:
    """Fit `actual = (1 + gain) * expected`; return the gain and the residual's relative rms."""
    left, right = (np.ravel(as_wide(each).real).astype(np.float64) for each in (expected, actual))
    if not 0 < (size := float(left @ left)) < math.inf:
        return 0.0, math.inf
    gap = right - left
    gain = float(gap @ left) / size
    return gain, math.sqrt(float(np.sum(np.square(gap - gain * left))) / size)


def _keeps_any(pair: TensorPair) -> bool:
    return pair.mask is None or bool(pair.mask.any())


def _are_labels(name: MetricName, pair: TensorPair) -> bool:
    """Tell whether values are labels, which can only be right or wrong.

    Text and booleans always are. For "kl" and "top1", integers are the chosen classes too, unless
    they have under 32 bits and more than one axis: those are quantised scores.
    """
    dtype = pair.expected.dtype
    if family(dtype) != "int":
        return family(dtype) != "float"
    has_classes = dtype.itemsize < 4 and pair.expected.ndim > 1
    return name in _BY_CLASS and not has_classes


def _share_of_wrong_labels(pairs: Sequence[TensorPair]) -> float:
    wrong = total = 0
    for pair in pairs:
        expected, actual = pair.counted()
        wrong += int(np.count_nonzero(expected != actual))
        total += expected.size
    return wrong / total


def _numbers(pair: TensorPair) -> tuple[Array, Array]:
    """Return the flat values that count, less the infinities and NaN that both sides have."""
    a, b = (as_wide(as_real_pairs(each)) for each in pair.counted())
    if np.isfinite(a).all():
        return a.reshape(-1), b.reshape(-1)
    is_shared = (a == b) | (np.isnan(a) & np.isnan(b))
    counted = np.isfinite(a) | ~is_shared
    return a[counted], b[counted]


def _dot(a: Array, b: Array) -> float:
    return float(np.einsum("i,i->", a, b, dtype=np.float64))


def _rms(pairs: Sequence[TensorPair]) -> float:
    noise = signal = 0.0
    for a, b in map(_numbers, pairs):
        gap = a - b
        noise += _dot(gap, gap)
        signal += _dot(a, a)
    if not signal:
        return math.inf if noise else 0.0
    return math.sqrt(noise / signal)


def _cosine(pairs: Sequence[TensorPair]) -> float:
    left = right = product = 0.0
    for a, b in map(_numbers, pairs):
        left += _dot(a, a)
        right += _dot(b, b)
        product += _dot(a, b)
    lengths = math.sqrt(left * right)
    if not lengths:
        return float(bool(left or right))
    return 1 - product / lengths


def _rows(pair: TensorPair, metric: str) -> tuple[Array, Array, Array | None]:
    """Return both sides' rows of class scores, and the classes that count if not all do."""
    shape = pair.expected.shape
    while len(shape) > 2 and shape[-1] == 1:  # as a convolutional head leaves them
        shape = shape[:-1]
    if not shape or shape[-1] < 2:
        other = either("pass a function as metric", "use another metric")
        raise DivergenceError(
            f"{option_with('metric', metric)} needs class scores along the last axis, and an "
            f"output has shape {list(shape)}. Choose the scores with {option('outputs')}, or "
            f"{other}."
        )
    if pair.mask is None or pair.mask.ndim < len(shape):
        a, b = (as_wide(each).reshape(-1, shape[-1]) for each in pair.counted())
        return a, b, None
    a, b = (as_wide(each).reshape(-1, shape[-1]) for each in (pair.expected, pair.actual))
    classes = pair.mask.reshape(a.shape)
    has_any = classes.any(-1)
    return a[has_any], b[has_any], classes[has_any]


def _rows_to_score(pair: TensorPair, metric: str) -> tuple[Array, Array, Array | None]:
    """Return the rows less those with a NaN or an overflow that are the same on both sides."""
    a, b, classes = _rows(pair, metric)
    is_broken = ~(a.max(-1) < np.inf)
    if not is_broken.any():
        return a, b, classes
    is_same = ((a == b) | (np.isnan(a) & np.isnan(b))).all(-1)
    kept = ~(is_broken & is_same)
    return a[kept], b[kept], None if classes is None else classes[kept]


def _among(scores: Array, classes: Array | None) -> Array:
    return scores if classes is None else np.where(classes, scores, -np.inf)


def _kl(pairs: Sequence[TensorPair]) -> float:
    total, rows = 0.0, 0
    for pair in pairs:
        a, b, classes = _rows_to_score(pair, "kl")
        are_probabilities = (a >= 0).all() and np.allclose(a.sum(-1), 1, atol=_SUMS_TO_ONE)
        if are_probabilities:
            a, b = np.log(a), np.log(np.maximum(b, _TINY))
        p, q = _log_softmax(_among(a, classes)), _log_softmax(_among(b, classes))
        terms = np.where(np.isneginf(p), 0, np.exp(p) * (p - q))
        total += float(terms.sum(dtype=np.float64))
        rows += len(p)
    return total / max(rows, 1)


def _log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    total = np.exp(shifted).sum(-1, keepdims=True, dtype=np.float64)
    return np.asarray(shifted - np.log(total).astype(shifted.dtype))


def _top1(pairs: Sequence[TensorPair]) -> float:
    wrong = rows = 0
    for pair in pairs:
        a, b, classes = _rows_to_score(pair, "top1")
        a, b = _among(a, classes), _among(b, classes)
        is_lost = np.isnan(b).any(-1) != np.isnan(a).any(-1)
        wrong += int(np.count_nonzero((a.argmax(-1) != b.argmax(-1)) | is_lost))
        rows += len(a)
    return wrong / max(rows, 1)


MEASURES: dict[MetricName, Callable[[Sequence[TensorPair]], float]] = {
    "rms": _rms,
    "cosine": _cosine,
    "kl": _kl,
    "top1": _top1,
}
