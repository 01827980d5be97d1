"""Says how two inputs differ where the picture that they were made from is not at hand.

One is located in the other. That shows a stretch, a crop, a shift and a letterbox. Of the filter
it shows only which side kept more fine detail.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from divergence.numerics.dtypes import Array
from divergence.processing.pictures.locate import (
    SMALLEST,
    WHOLE,
    Box,
    Level,
    content_of,
    correlation,
    locate,
)
from divergence.processing.words import Named, Sides, one_or_each

_SAME_PICTURE = 0.9  # correlation
_MOST_ZOOM = 2.5  # a smaller part of a picture is smooth enough to fit by chance
_BLOCK = 4  # pixels; over this many, one filter's mean is much like another's


@dataclass(frozen=True)
class _Aligned:
    """The part that both inputs show. `box` is the place of the inner one within the outer."""

    ours: Array
    theirs: Array
    box: Box
    theirs_is_inner: bool


def differences(ours: Array, theirs: Array, sides: Sides) -> list[Named]:
    """Return what differs; nothing unless both show the same picture."""
    is_usable = min(*ours.shape[1:], *theirs.shape[1:]) > SMALLEST and len(ours) == len(theirs)
    if not (is_usable and np.isfinite(ours).all() and np.isfinite(theirs).all()):
        return []
    contents = [planes[(slice(None), *content_of(planes))] for planes in (ours, theirs)]
    aligned = _align(*contents)
    if aligned is None:
        return []
    found = list(_bars(ours, theirs, sides)) or list(_geometry(aligned, ours, theirs, sides))
    one, other = aligned.ours, aligned.theirs
    if _mismatch(one[::-1], other) < _mismatch(one, other) / 2:
        words = f"{sides.theirs} has the channels in the reverse order, as BGR for RGB"
        found.append(Named("channels", words))
        one = one[::-1]
    is_in_place = aligned.box == WHOLE and ours.shape == theirs.shape
    if is_in_place and not any(each.kind == "framing" for each in found):
        found += _detail(one, other, sides)
    return [*found, *_scaling(one, other, sides)] if found else []


def _align(ours: Array, theirs: Array) -> _Aligned | None:
    green = len(ours) // 2 if len(ours) < 4 else 1
    tried = [
        (locate(ours[green], theirs[green]), True),
        (locate(theirs[green], ours[green]), False),
    ]
    (box, likeness), theirs_is_inner = max(tried, key=lambda each: each[0].correlation)
    if ours.shape == theirs.shape:
        in_place = Level(ours[green], theirs[green], 160).correlation(WHOLE)
        # Moving by part of a pixel blurs, and so helps a little wherever one side is sharper.
        pixels = np.abs(np.subtract(box, WHOLE)).max() * max(ours.shape)
        left = 0.0 if pixels < 0.25 else 0.15 if pixels < 0.75 else 0.7
        if 1 - likeness >= (1 - in_place) * left:
            is_same = correlation(_blocks(ours[green][None]), _blocks(theirs[green][None]))
            return _Aligned(ours, theirs, WHOLE, True) if is_same > _SAME_PICTURE else None
    is_plausible = all(1 / _MOST_ZOOM < each < _MOST_ZOOM for each in (box.width, box.height))
    if likeness < _SAME_PICTURE or not is_plausible:
        return None
    outer, inner = (ours, theirs) if theirs_is_inner else (theirs, ours)
    views, parts = [], []
    for outer_plane, inner_plane in zip(outer, inner, strict=True):
        level = Level(outer_plane, inner_plane, max(inner.shape))
        view, inside = level.view(box)
        part = np.ix_(inside.any(1), inside.any(0))
        views.append(view[part])
        parts.append(level.target[part])
    one, other = (views, parts) if theirs_is_inner else (parts, views)
    return _Aligned(np.stack(one), np.stack(other), box, theirs_is_inner)


def _bars(ours: Array, theirs: Array, sides: Sides) -> Iterator[Named]:
    bars = []
    for planes in (ours, theirs):
        rows, columns = content_of(planes)
        bars.append(
            (rows.start, planes.shape[1] - rows.stop, columns.start, planes.shape[2] - columns.stop)
        )
    if np.abs(np.subtract(bars[0], bars[1])).max() < 2 or (any(bars[0]) and any(bars[1])):
        return  # the picture may have bars of its own
    names, widths = (sides, bars[1]) if any(bars[1]) else (sides.swapped(), bars[0])
    places = zip(widths, ("above", "below", "on the left", "on the right"), strict=True)
    listing = " and ".join(f"{width} pixels {place}" for width, place in places if width)
    if max(widths) > 2:
        words = f"{names.theirs} letterboxes the picture, with bars of {listing}"
        yield Named("framing", f"{words}, where {names.ours} has none")


def _geometry(aligned: _Aligned, ours: Array, theirs: Array, sides: Sides) -> Iterator[Named]:
    box = aligned.box
    if not aligned.theirs_is_inner:
        left, top = -box.left / box.width, -box.top / box.height
        box = Box(left, top, left + 1 / box.width, top + 1 / box.height)
    (our_rows, our_columns), (rows, columns) = content_of(ours), content_of(theirs)
    # How many of our pixels one of theirs covers, and where their corner lies among ours.
    across = box.width * (our_columns.stop - our_columns.start) / (columns.stop - columns.start)
    down = box.height * (our_rows.stop - our_rows.start) / (rows.stop - rows.start)
    x = (
        our_columns.start
        + box.left * (our_columns.stop - our_columns.start)
        - columns.start * across
    )
    y = our_rows.start + box.top * (our_rows.stop - our_rows.start) - rows.start * down
    shown = across * theirs.shape[2] / ours.shape[2], down * theirs.shape[1] / ours.shape[1]
    extent = f"{shown[0]:.0%} of the width and {shown[1]:.0%} of the height that {sides.ours} shows"
    if abs(np.log(across / down)) > 0.03:
        words = f"one side stretches the picture: {sides.theirs} shows {extent}"
    elif np.abs(np.log(shown)).max() > 0.015:
        words = f"the crop differs: {sides.theirs} shows {extent}"
    elif max(abs(x), abs(y)) > 0.25:
        moved = f"{round(x, 1) + 0.0:g} across and {round(y, 1) + 0.0:g} down"
        words = f"the picture of {sides.theirs} is shifted, by {moved}, in pixels"
    elif ours.shape != theirs.shape:
        words = f"{sides.theirs} resizes the same view to another size"
    else:
        return
    yield Named("framing", words)


def _detail(ours: Array, theirs: Array, sides: Sides) -> Iterator[Named]:
    """Recognise a difference that lies in the finest detail, which is where filters differ."""
    coarse = _blocks(ours), _blocks(theirs)
    if _mismatch(*coarse) > _mismatch(ours, theirs) / 3 or _mismatch(ours, theirs) < 1e-7:
        return
    ratio = (_roughness(theirs) / coarse[1].std()) / (_roughness(ours) / coarse[0].std())
    names = sides if ratio > 1 else sides.swapped()
    ratio = max(ratio, 1 / ratio)
    if ratio > 1.03:
        words = (
            f"the framing is the same, and {names.theirs} has {ratio:.2f} times the fine detail of "
            f"{names.ours}: it was resized without antialiasing, or with a sharper filter such as "
            "bicubic or nearest"
        )
    else:
        words = "only fine detail differs, as with another filter or another decoder"
    yield Named("filter", words)


def _scaling(ours: Array, theirs: Array, sides: Sides) -> Iterator[Named]:
    one, other = (_blocks(each).reshape(len(each), -1) for each in (ours, theirs))
    scale = other.std(1) / np.maximum(one.std(1), 1e-30)
    offset = other.mean(1) - scale * one.mean(1)
    if (
        np.abs(scale - 1).max() > 0.1
        or (np.abs(other.mean(1) - one.mean(1)) > 0.1 * one.std(1)).any()
    ):
        scales, offsets = (
            one_or_each(float(f"{it:.2g}") for it in each) for each in (scale, offset)
        )
        words = f"{sides.theirs} has a scale of about {scales} and an offset of about {offsets}"
        yield Named("scale", words)


def _blocks(planes: Array) -> Array:
    """Return the means of small squares."""
    size = min(_BLOCK, *planes.shape[1:])
    rows, columns = planes.shape[1] // size, planes.shape[2] // size
    cut = planes[:, : rows * size, : columns * size].astype(np.float64)
    return np.asarray(cut.reshape(len(planes), rows, size, columns, size).mean((2, 4)))


def _roughness(planes: Array) -> float:
    return float(np.hypot(np.diff(planes, 2, 1).std(), np.diff(planes, 2, 2).std()))


def _mismatch(ours: Array, theirs: Array) -> float:
    return sum(1 - correlation(*each) for each in zip(ours, theirs, strict=True))
