"""Works out the steps that turn a picture into a model's input, by repeating them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from divergence.numerics.dtypes import Array
from divergence.processing.pictures.filters import Filter, Size, filters
from divergence.processing.pictures.locate import (
    SMALLEST,
    Box,
    Level,
    content_of,
    correlation,
    locate,
)
from divergence.processing.scaling import Scaling, fit

# Errors are rms, in 255ths of the picture's range. Rounding to bytes twice leaves about 0.4.
REPRODUCED, _ROUNDED, _IDENTICAL, _HOPELESS = 0.6, 0.35, 0.05, 60.0
_UPRIGHT, _RECOGNISED = 0.97, 0.8  # correlations
_LAYOUTS = 3  # of those near the located box, that are tried with every filter
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
TURNS: dict[str, Callable[[Array], Array]] = {
    "": lambda planes: planes,
    "flips it left to right": lambda planes: planes[..., ::-1],
    "flips it upside down": lambda planes: planes[..., ::-1, :],
    "rotates it by 90 degrees clockwise": lambda planes: np.rot90(planes, -1, (-2, -1)),
    "rotates it by 90 degrees anticlockwise": lambda planes: np.rot90(planes, 1, (-2, -1)),
    "rotates it by 180 degrees": lambda planes: planes[..., ::-1, ::-1],
    "swaps its rows and columns": lambda planes: planes.swapaxes(-2, -1),
}


@dataclass(frozen=True, order=True)
class Layout:
    """Cut `first` out of the picture, resize that to `size`, and cut the input out at `corner`.

    Either cut may reach past the edges, which pads.
    """

    first: tuple[int, int, int, int]  # left, top, width and height
    size: Size
    corner: tuple[int, int]

    def box(self, source: Size, target: Size) -> Box:
        """Return the part of the picture that the input shows."""
        starts, ends = [], []
        for axis in (0, 1):
            step = self.first[2 + axis] / self.size[axis]
            starts.append((self.first[axis] + self.corner[axis] * step) / source[axis])
            ends.append(starts[-1] + target[axis] * step / source[axis])
        return Box(*starts, *ends)

    def applied(self, plane: Array, resampling: Filter, target: Size) -> Array:
        resized = resampling.resize(_cut(plane, *self.first), self.size)
        return _cut(resized, *self.corner, *target)


@dataclass(frozen=True)
class Recipe:
    """The steps that one side took. `errors` has each filter's error with this layout."""

    source: Size  # after the turn
    target: Size
    turn: str
    layout: Layout
    errors: dict[Filter, float]
    is_reversed: bool  # the channels
    scaling: Scaling  # of the picture's values
    fill: Array | None  # of the padding, in the picture's values
    error: float
    white: float  # the top of the picture's range

    @property
    def filter(self) -> Filter:
        return _best(self.errors)

    @property
    def box(self) -> Box:
        return self.layout.box(self.source, self.target)


def likeness(source: Array, target: Array) -> float:
    """Score from 0 to 1 how well an input shows some part of a picture."""
    rows, columns = content_of(target)
    return locate(_grey(source, target), _grey(target, target)[rows, columns], roughly=True)[1]


def work_out(source: Array, target: Array) -> Recipe | None:
    """Return the recipe that comes closest, or None if the input does not show this picture."""
    if min(*source.shape[1:], *target.shape[1:]) < SMALLEST or not np.isfinite(target).all():
        return None
    turn = _turn(source, target)
    if turn is None:
        return None
    source = TURNS[turn](source)
    attempt = _Attempt(source, target)
    tried: dict[Layout, dict[Filter, float]] = {}
    for layout in attempt.layouts():
        # A layout that is far behind with the first filter is behind with all.
        lead = min((each[filters()[0]] for each in tried.values()), default=np.inf)
        tried[layout] = tried.get(layout) or attempt.errors(
            layout, give_up_at=min(2 * lead + 1, _HOPELESS)
        )
        if min(tried[layout].values()) <= _ROUNDED:
            break
    layout = min(tried, key=lambda each: min(tried[each].values()))
    return replace(attempt.recipe(layout, tried[layout]), turn=turn)


def error_with(recipe: Recipe, resampling: Filter, source: Array, target: Array) -> float:
    """Return a recipe's error if it is followed with another filter."""
    return _Attempt(TURNS[recipe.turn](source), target).error(recipe.layout, resampling)


class _Attempt:
    """Tries layouts and filters that may turn one picture into one input.

    The search uses one channel: green, which is the same in BGR and RGB.
    """

    def __init__(self, source: Array, target: Array) -> None:
        self._source, self._target = source, target[:3]
        self._plane, self._wanted = _grey(source, target), _grey(target, target)
        self._sizes: tuple[Size, Size] = _size_of(source), _size_of(target)
        self._level = 1.0 if source.dtype == np.uint8 else float(np.ptp(source)) / 255

    def layouts(self) -> Iterator[Layout]:
        """Yield the likeliest whole-pixel layouts for the part of the picture in the input."""
        rows, columns = content_of(self._target)
        content = self._wanted[rows, columns]
        inner = locate(self._plane, content).box
        width, height = self._sizes[1]
        across, down = inner.width / content.shape[1], inner.height / content.shape[0]
        left, top = inner.left - columns.start * across, inner.top - rows.start * down
        box = Box(left, top, left + width * across, top + height * down)
        level = Level(self._plane, content, 160)

        def quality(layout: Layout, lead: Array) -> float:
            whole = Box(*(layout.box(*self._sizes) - lead))
            x, y = whole.width / width, whole.height / height
            edges = columns.start * x, rows.start * y, columns.stop * x, rows.stop * y
            return level.correlation(Box(*np.add(edges, whole[:2] * 2)))

        # Sampling at each pixel's corner, as one nearest filter does, seems to move the box.
        half_pixel = np.array([across, down] * 2) / 2
        for lead in (0 * half_pixel, half_pixel, half_pixel - 0.5 / np.array(self._sizes[0] * 2)):
            resized_first, cut_first = _layouts_near(Box(*(box + lead)), *self._sizes)
            scores = {each: quality(each, lead) for each in (*resized_first, *sorted(cut_first))}
            found = sorted(resized_first, key=lambda each: -scores[each])[:_LAYOUTS]
            found += sorted(sorted(cut_first), key=lambda each: -scores[each])[:2]
            yield from sorted(found, key=lambda each: -round(scores[each], 5))

    def errors(self, layout: Layout, give_up_at: float) -> dict[Filter, float]:
        found = {}
        for each in filters():
            found[each] = self.error(layout, each)
            if found[each] <= _IDENTICAL or found[filters()[0]] > give_up_at:
                break
        return found

    def error(self, layout: Layout, resampling: Filter) -> float:
        inside = self._inside(layout)
        made = self._made(self._plane[None], layout, resampling)[:, inside]
        return self._fitted(made, self._wanted[None, inside])[1]

    def recipe(self, layout: Layout, errors: dict[Filter, float]) -> Recipe:
        inside, is_grey = self._inside(layout), len(self._target) == 1
        planes = self._plane[None] if is_grey else self._source[:3]
        made = self._made(planes, layout, _best(errors))[:, inside]
        wanted = self._target[:, inside]
        made = np.broadcast_to(made, wanted.shape)
        is_reversed = _agreement(made[::-1], wanted) > _agreement(made, wanted) + 1e-6
        scaling, error = self._fitted(made[::-1] if is_reversed else made, wanted)
        outside = self._target[:, ~self._inside(layout, margin=0)]
        fill = (np.median(outside, 1) - scaling.offset) / scaling.scale if outside.size else None
        (source, target), white = self._sizes, 255 * self._level
        return Recipe(source, target, "", layout, errors, is_reversed, scaling, fill, error, white)

    def _made(self, planes: Array, layout: Layout, resampling: Filter) -> Array:
        return np.stack([layout.applied(each, resampling, self._sizes[1]) for each in planes])

    def _fitted(self, made: Array, wanted: Array) -> tuple[Scaling, float]:
        """Fit the values as they are and as bytes, since a program may round after it resizes."""
        forms = [made]
        if self._source.dtype == np.uint8 and made.dtype != np.uint8:
            forms.append(np.clip(np.rint(made), 0, 255))
        found = []
        for form in forms:
            scaling = fit(form, wanted)
            levels = scaling.residual / np.maximum(np.abs(scaling.scale) * self._level, 1e-300)
            found.append((scaling, float(levels.max())))
        return min(found, key=lambda each: each[1])

    def _inside(self, layout: Layout, margin: int = 3) -> Array:
        """Tell which pixels show the picture. Next to padding, a filter may have mixed that in."""
        box, lines = layout.box(*self._sizes), []
        for axis, count in enumerate(self._sizes[1]):
            step = (box[2 + axis] - box[axis]) / count
            centres = box[axis] + (np.arange(count) + 0.5) * step
            is_padded = centres[0] < 0 or centres[-1] > 1
            edge = margin * step * is_padded
            lines.append((centres > edge) & (centres < 1 - edge))
        return np.outer(lines[1], lines[0])


def _turn(source: Array, target: Array) -> str | None:
    """Return the flip or rotation in `TURNS` that fits best; None if the picture is not found."""
    scores = {}
    for words, turned in TURNS.items():
        scores[words] = likeness(turned(source), target)
        if scores[""] > _UPRIGHT:
            break
    best = max(scores, key=scores.__getitem__)
    if 1 - scores[best] > (1 - scores[""]) / 2:
        best = ""
    return best if scores[best] > _RECOGNISED else None


def _layouts_near(box: Box, source: Size, target: Size) -> tuple[list[Layout], set[Layout]]:
    """Return the layouts around a box that resize first, and those that cut first."""
    resized, cut = [], []
    for axis in (0, 1):
        extent, middle = box[2 + axis] - box[axis], (box[2 + axis] + box[axis]) / 2
        nearest = round(target[axis] / extent)
        sizes = [nearest, nearest - 1, nearest + 1]
        resized.append([(size, round(middle * size - target[axis] / 2)) for size in sizes])
        cut.append(list(_cuts(middle * source[axis], extent * source[axis], source, axis)))
    whole = (0, 0, *source)
    return (
        [Layout(whole, (w, h), (x, y)) for (w, x), (h, y) in product(*resized)],
        {Layout((x, y, w, h), target, (0, 0)) for (x, w), (y, h) in product(*cut)},
    )


def _cuts(middle: float, extent: float, source: Size, axis: int) -> Iterator[tuple[int, int]]:
    """Yield starts and lengths in whole pixels. A square's side is likely one of the picture's."""
    length = next((each for each in source if abs(each / extent - 1) < 0.01), round(extent))
    start = middle - length / 2
    yield from {(int(np.floor(start)), length), (int(np.ceil(start)), length)}
    if abs(middle / source[axis] - 0.5) < 0.01:
        yield (source[axis] - length) // 2, length


def _cut(plane: Array, left: int, top: int, width: int, height: int) -> Array:
    """Return a rectangle of a plane, whose edges repeat where it reaches past them."""
    rows, columns = plane.shape
    if min(left, top) >= 0 and top + height <= rows and left + width <= columns:
        return plane[top : top + height, left : left + width]
    tall = plane.take(np.arange(top, top + height), 0, mode="clip")
    return tall.take(np.arange(left, left + width), 1, mode="clip")


def _best(errors: dict[Filter, float]) -> Filter:
    """Return the filter with the least error; of several that fit alike, the commonest."""
    least = min(errors.values())
    return next(each for each, error in errors.items() if error <= least + 0.01)


def _grey(planes: Array, target: Array) -> Array:
    if len(planes) < 3:
        return np.asarray(planes[0])
    if len(target) > 1:
        return np.asarray(planes[1])
    luma = np.tensordot(_LUMA, planes[:3], 1)
    return np.asarray(np.rint(luma).astype(np.uint8) if planes.dtype == np.uint8 else luma)


def _size_of(planes: Array) -> Size:
    return planes.shape[2], planes.shape[1]


def _agreement(made: Array, wanted: Array) -> float:
    return sum(abs(correlation(*each)) for each in zip(made, wanted, strict=True))
