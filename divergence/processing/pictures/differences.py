"""Describes how two picture recipes differ, and the steps that each side took."""

from collections.abc import Iterator

import numpy as np

from divergence.numerics.dtypes import Array
from divergence.processing.pictures.filters import Filter, Size
from divergence.processing.pictures.recipe import REPRODUCED, Recipe
from divergence.processing.words import Named, Sides, one_or_each

_SAME_SHAPE = 0.02  # by which two aspect ratios may differ, from rounding to whole pixels
_SAME_PLACE = 0.2  # pixels of the input
_STATISTICS = {
    "ImageNet's": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "CLIP's": ((0.4815, 0.4578, 0.4082), (0.2686, 0.2613, 0.2758)),
}


def differences(ours: Recipe, theirs: Recipe, has_other_filter: bool, sides: Sides) -> list[Named]:
    found = list(_geometry(ours, theirs, sides))
    if has_other_filter:
        found.append(_filter(ours.filter, theirs.filter, sides))
    if ours.is_reversed != theirs.is_reversed:
        words = f"{sides.theirs} has the channels in the reverse order, as BGR for RGB"
        found.append(Named("channels", words))
    if _has_other_scaling(ours, theirs):
        words = f"{sides.theirs} {_scales(theirs)}, where {sides.ours} {_scales(ours)}"
        found.append(Named("scale", words))
    elif ours.fill is not None and theirs.fill is not None:
        fills = [one_or_each(np.round(each, 1) + 0.0) for each in (theirs.fill, ours.fill)]
        if np.abs(ours.fill - theirs.fill).max() > REPRODUCED:
            words = f"{sides.theirs} pads with {fills[0]}, and {sides.ours} with {fills[1]}"
            found.append(Named("fill", words))
    return found


def steps(recipe: Recipe) -> str:
    """Return what a side did to the picture's pixels, in order."""
    layout, done = recipe.layout, [recipe.turn] if recipe.turn else []
    left, top, *cut = layout.first
    if tuple(cut) != recipe.source:
        done.append(_cutting((cut[0], cut[1]), (left, top), recipe.source))
    if tuple(cut) != layout.size:
        done.append(
            f"resizes {_size((cut[0], cut[1]))} to {_size(layout.size)} ({_named(recipe.filter)})"
        )
    if layout.size != recipe.target or any(layout.corner):
        done.append(_cutting(recipe.target, layout.corner, layout.size))
    return ", then ".join(done) or "takes it whole"


def _geometry(ours: Recipe, theirs: Recipe, sides: Sides) -> Iterator[Named]:
    if ours.turn != theirs.turn:
        who, turn = (sides.theirs, theirs.turn) if theirs.turn else (sides.ours, ours.turn)
        hint = ", as an EXIF orientation that only one side applies does" if "rot" in turn else ""
        yield Named("orientation", f"{who} {turn}{hint}")
        return
    if ours.target != theirs.target:
        words = f"{sides.theirs} makes it {_size(theirs.target)}, and {sides.ours} "
        yield Named("size", words + _size(ours.target))
    moved = np.subtract(theirs.box, ours.box) / ((ours.box.width, ours.box.height) * 2)
    moved *= ours.target * 2
    if np.abs(moved).max() < (_SAME_PLACE if ours.target == theirs.target else 1):
        return
    if _framing(ours) != _framing(theirs):
        words = f"{sides.theirs} {_framing(theirs)}, where {sides.ours} {_framing(ours)}"
        yield Named("framing", words)
    elif np.abs(moved[2:] - moved[:2]).max() < 1 + _SAME_PLACE:
        # A crop moves over the picture, and a letterboxed picture moves within its bars.
        what, sign = ("crop", 1) if theirs.fill is None else ("letterboxed picture", -1)
        x, y = (f"{round(sign * each, 1) + 0.0:g}" for each in (moved[2:] + moved[:2]) / 2)
        words = f"the {what} of {sides.theirs} is shifted, by {x} across and {y} down, in pixels"
        yield Named("framing", words)
    else:
        words = f"{sides.theirs} crops it to {_share(theirs)}, and {sides.ours} to {_share(ours)}"
        yield Named("framing", words)


def _framing(recipe: Recipe) -> str:
    box, source, target = recipe.box, recipe.source, recipe.target
    squeeze = (box.width * source[0] / target[0]) / (box.height * source[1] / target[1])
    if recipe.fill is not None:
        return "letterboxes the picture"
    if abs(np.log(squeeze)) > max(_SAME_SHAPE, 1 / min(recipe.layout.size)):
        return "stretches the picture"
    is_whole = min(box.width, box.height) > 1 - 0.5 / max(target)
    return "takes the whole picture" if is_whole else "crops the picture and keeps its proportions"


def _share(recipe: Recipe) -> str:
    box = recipe.box
    return f"{min(box.width, 1):.1%} of its width and {min(box.height, 1):.1%} of its height"


def _filter(ours: Filter, theirs: Filter, sides: Sides) -> Named:
    if ours.name == theirs.name and ours.is_antialiased != theirs.is_antialiased:
        names = sides.swapped() if theirs.is_antialiased else sides
        return Named(
            "filter", f"{names.theirs} resizes without antialiasing, and {names.ours} with it"
        )
    if ours.name == theirs.name:
        words = f"{sides.theirs} samples other pixels ({theirs.used_by}) than {sides.ours} "
        return Named("filter", f"{words}({ours.used_by})")
    words = f"{sides.theirs} resizes with the {theirs.name} filter{_unsmoothed(theirs)}"
    return Named("filter", f"{words}, and {sides.ours} with the {ours.name} one{_unsmoothed(ours)}")


def _unsmoothed(resampling: Filter) -> str:
    is_implied = resampling.is_antialiased or resampling.name == "nearest"
    return "" if is_implied else " without antialiasing"


def _named(resampling: Filter) -> str:
    return f"{resampling.name}{_unsmoothed(resampling)}, {resampling.used_by}"


def _has_other_scaling(ours: Recipe, theirs: Recipe) -> bool:
    """Compare what each makes of black and of white, allowing for the error of the fits."""
    one, other = ours.scaling, theirs.scaling
    if one.scale.shape != other.scale.shape:
        return True
    white = ours.white
    gaps = one.offset - other.offset, (one.scale - other.scale) * white + one.offset - other.offset
    noise = 2 * max(ours.error, theirs.error, 0.005) * white / 255
    return bool((np.abs(gaps) > noise * np.abs(one.scale)).any())


def _scales(recipe: Recipe) -> str:
    """Describe the fitted scaling, and the usual step that it amounts to."""
    scale, offset, digits = (
        recipe.scaling.scale,
        recipe.scaling.offset,
        4 if recipe.error < 0.1 else 3,
    )
    fitted = f"scale {_shown(scale, digits)}, offset {_shown(offset, digits)}"
    if recipe.white != 255:
        return f"applies {fitted}"
    mean, deviation = -offset / (255 * scale), 1 / (255 * scale)
    if np.allclose(mean, 0, atol=2e-3) and np.allclose(scale, 1, atol=5e-3):
        return f"leaves the pixels from 0 to 255 ({fitted})"
    if np.allclose(mean, 0, atol=2e-3) and np.allclose(deviation, 1, atol=5e-3):
        return f"only divides by 255, with no normalisation ({fitted})"
    for name, statistics in _STATISTICS.items():
        if len(mean) == 3 and np.allclose((mean, deviation), statistics, atol=2e-3):
            return f"normalises by {name} mean and deviation ({fitted})"
        if len(mean) == 3 and np.allclose(255 * deviation, statistics[1], atol=2e-3):
            return f"normalises by {name} deviation without dividing by 255 first ({fitted})"
    return f"normalises by mean {_shown(mean, 3)} and deviation {_shown(deviation, 3)} ({fitted})"


def _shown(values: Array, digits: int) -> str:
    return one_or_each(float(f"{each:.{digits}g}") for each in values)


def _cutting(size: Size, corner: tuple[int, int], whole: Size) -> str:
    if min(corner) < 0 or size[0] + corner[0] > whole[0] or size[1] + corner[1] > whole[1]:
        return f"pads it to {_size(size)} with the picture at ({-corner[0]}, {-corner[1]})"
    return f"cuts out {_size(size)} at ({corner[0]}, {corner[1]})"


def _size(size: Size) -> str:
    return f"{size[0]}x{size[1]}"
