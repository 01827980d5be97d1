"""The usual mistakes in preparing an input."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations, product
from typing import Any, NamedTuple

import numpy as np

from divergence.numerics.dtypes import Array, family
from divergence.numerics.picture import is_image

_STATISTICS = {
    "ImageNet's mean and deviation": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "a mean and deviation of 0.5": ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
}


_CHANNELS = (1, 3, 4)


class Slip(NamedTuple):
    words: str
    apply: Callable[[Array], Any]


def slipped(value: Array) -> Iterator[tuple[tuple[str, ...], Array]]:
    """Yield an input with each usual mistake applied, then two and three of different kinds.

    Each array comes with the descriptions of its mistakes.
    """
    kinds = (
        list(filter(None, _slips(value)))
        if family(value.dtype) in ("float", "int") and value.ndim > 1
        else []
    )
    for count in (1, 2, 3):
        for slips in (each for chosen in combinations(kinds, count) for each in product(*chosen)):
            made = value
            for slip in slips:
                made = np.asarray(slip.apply(made))
            yield tuple(slip.words for slip in slips), np.ascontiguousarray(made, value.dtype)


def _slips(value: Array) -> list[list[Slip]]:
    """Return the mistakes grouped by kind, in the order in which a pipeline would make them."""
    is_float = family(value.dtype) == "float"
    scales = [
        Slip("it is 255 times too large, as with pixels from 0 to 255", lambda x: x * 255),
        Slip("it was divided by 255 once too often", lambda x: x / 255),
    ]
    scales = scales if is_float else []
    if value.ndim not in (3, 4) or not (is_float or value.dtype == np.uint8):
        return [scales]
    channels = -1 if value.shape[-1] in _CHANNELS and value.shape[-3] not in _CHANNELS else -3
    is_colour, rows = value.shape[channels] == 3, -3 if channels == -1 else -2
    order = [Slip("its channels are reversed, as BGR for RGB", lambda x: np.flip(x, channels))]
    flips = [
        Slip("it is flipped upside down", lambda x: np.flip(x, rows)),
        Slip("it is flipped left to right", lambda x: np.flip(x, rows + 1)),
    ]
    if not is_image(value):  # a sequence has no left and right
        flips = [
            Slip(f"it is reversed along axis {axis}", partial(np.flip, axis=axis))
            for axis in (value.ndim + rows, value.ndim + rows + 1)
        ]
    laid, wanted = ("CHW", "HWC") if channels == -1 else ("HWC", "CHW")
    layouts = [
        Slip(
            f"its memory is laid out as {laid}, where the model reads {wanted}",
            lambda x: np.moveaxis(x, channels, -4 - channels).reshape(x.shape),
        ),
        Slip(
            "its rows and columns are swapped",
            lambda x: x.swapaxes(rows, rows + 1).reshape(x.shape),
        ),
    ]
    norms = list(_normalisations(channels)) if is_float and is_colour else []
    return [norms, scales, order if is_colour else [], flips, layouts]


def _normalisations(channels: int) -> Iterator[Slip]:
    for name, statistics in _STATISTICS.items():
        mean, deviation = (np.reshape(each, [3, *[1] * (-1 - channels)]) for each in statistics)
        yield from _with_and_without(name, mean, deviation)


def _with_and_without(name: str, mean: Array, deviation: Array) -> Iterator[Slip]:
    def plain(x: Array) -> Any:
        return x * deviation + mean

    def normalised(x: Array) -> Any:
        return (x - mean) / deviation

    yield Slip(f"it lacks the normalisation by {name}", plain)
    yield Slip(f"it was normalised by {name} once too often", normalised)
    # The reference's input is normalised, so these mistakes are applied before that step.
    yield Slip(
        f"it was not divided by 255 before it was normalised by {name}",
        lambda x: normalised(plain(x) * 255),
    )
    if np.ptp(mean):
        flip = partial(np.flip, axis=-mean.ndim)
        yield Slip(
            f"it was BGR for RGB before it was normalised by {name}",
            lambda x: normalised(flip(plain(x))),
        )
