"""Says how two sides prepared one input differently, whatever kind of input it is."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from divergence.numerics.compare import agree, is_close
from divergence.numerics.dtypes import Array, as_wide, family, is_float
from divergence.numerics.picture import as_planes, is_image
from divergence.processing.scaling import exact_scaling
from divergence.processing.slips import slipped
from divergence.processing.sound import LIKE_A_GAIN, explain_signal, gain, is_waveform
from divergence.processing.tokens import explain_mask, explain_tokens, is_binary
from divergence.processing.words import Named, Sides, numbers, sentence

_CHECK_IDS = "Check how these ids, positions or flags are made and padded."
_FEWEST_BINS = 12  # of a spectrogram
_LEFT = 0.5  # each mistake that is named may leave at most this share of the difference


@dataclass(frozen=True)
class Inputs:
    """Both sides' inputs of one call, by the same names. `sample` is what they were made from."""

    ours: Mapping[str, Array]
    theirs: Mapping[str, Array]
    sample: Any = None
    sides: Sides = field(default_factory=Sides)


def explain_input(name: str, inputs: Inputs) -> Named:
    """Return the first explanation that fits. If none does, its kind is empty."""
    ours, theirs = inputs.ours[name], inputs.theirs[name]
    found = next(filter(None, _explanations(name, inputs)), None)
    return found or Named("", f"No usual mistake explains it. {_what_to_check(ours, theirs)}")


def explain_state(name: str, inputs: Inputs) -> Named:
    """Explain a cache or a state, which is no picture or sound whatever its shape."""
    ours, theirs = inputs.ours[name], inputs.theirs[name]
    found = _mixed_up(name, inputs) or _window(ours, theirs, inputs.sides)
    return found or _scaled(ours, theirs, inputs.sides) or Named("", "")


def _window(ours: Array, theirs: Array, sides: Sides) -> Named | None:
    """Recognise a cache or a state of which the candidate keeps only the first or last part."""
    axes = [at for at in range(ours.ndim) if ours.shape[at : at + 1] != theirs.shape[at : at + 1]]
    if ours.ndim != theirs.ndim or len(axes) != 1 or theirs.size > ours.size:
        return None
    kept, whole = theirs.shape[axes[0]], ours.shape[axes[0]]
    for end, start in (("last", whole - kept), ("first", 0)):
        if agree(ours.take(range(start, start + kept), axes[0]), theirs):
            words = f"{sides.theirs} passes on only the {end} {kept} of its {whole} positions"
            return Named("window", sentence(words))
    return None


def _explanations(name: str, inputs: Inputs) -> Iterator[Named | None]:
    ours, theirs, sides = inputs.ours[name], inputs.theirs[name], inputs.sides
    yield _mixed_up(name, inputs)
    if "text" in (family(ours.dtype), family(theirs.dtype)):
        return
    yield _same_numbers(ours, theirs, sides)
    yield _fewer_rows(ours, theirs, sides) if is_float(ours) else None
    if is_image(ours) and is_image(theirs):
        from divergence.processing.pictures.explain import between_pictures, from_sample

        yield from_sample(ours, theirs, inputs.sample, sides)
        yield _exact_slips(ours, theirs, sides)
        yield _scaled(ours, theirs, sides)
        yield between_pictures(ours, theirs, sides)
        yield explain_signal(ours, theirs, sides) if _may_be_features(ours) else None
        yield _nearest_slips(ours, theirs, sides)
    elif "float" in (family(ours.dtype), family(theirs.dtype)):
        yield explain_mask(ours, theirs, sides)
        yield None if is_waveform(ours) else _exact_slips(ours, theirs, sides)
        yield _scaled(ours, theirs, sides)
        yield explain_signal(ours, theirs, sides)
        yield _nearest_slips(ours, theirs, sides)
    elif is_binary(ours) and is_binary(theirs):
        yield (_segments if "type" in name else explain_mask)(ours, theirs, sides)
    else:
        masks = _mask_of(name, inputs.ours), _mask_of(name, inputs.theirs)
        if scaled := _scaled(ours, theirs, sides):
            yield Named(scaled.kind, f"{scaled.words} {_CHECK_IDS}")
        yield explain_tokens(ours, theirs, masks, sides)


def _mixed_up(name: str, inputs: Inputs) -> Named | None:
    for other, ours in inputs.ours.items():
        is_swapped = other != name and agree(ours, inputs.theirs[name])
        if is_swapped and agree(inputs.ours[name], inputs.theirs.get(other)):
            return Named("swapped", sentence(f"{inputs.sides.theirs} swaps it with {other!r}"))
    return None


def _same_numbers(ours: Array, theirs: Array, sides: Sides) -> Named | None:
    if ours.size != theirs.size or (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype):
        return None
    wide = theirs.astype(np.float64)
    if agree(ours.astype(np.float64).reshape(theirs.shape), wide):
        what = "the same numbers"
    elif ours.ndim > 2 and agree(np.moveaxis(ours, -3, -1).astype(np.float64), wide):
        what = "the same numbers with the channels last"
    else:
        return None
    words = (
        f"{sides.theirs} has {what}, as {theirs.dtype}{list(theirs.shape)}, where {sides.ours} "
        f"has {ours.dtype}{list(ours.shape)}"
    )
    return Named("form", sentence(words))


def _exact_slips(ours: Array, theirs: Array, sides: Sides) -> Named | None:
    if ours.shape != theirs.shape:
        return None
    slips = next((words for words, made in slipped(ours) if is_close(theirs, made)), ())
    return by_slips(slips, sides) if slips else None


def by_slips(slips: tuple[str, ...], sides: Sides) -> Named:
    return Named("slips", f"In {sides.theirs}, {'; and '.join(slips)}.")


def _nearest_slips(ours: Array, theirs: Array, sides: Sides) -> Named | None:
    """Name the usual mistakes that explain most of the difference.

    An application seldom resizes exactly as Python did, so they may not explain all of it.
    """
    if ours.shape != theirs.shape or not ours.size:
        return None

    def gap(value: Array) -> float:
        return float(np.sqrt(np.mean(np.square(as_wide(value) - as_wide(theirs)))))

    before = gap(ours)
    best: tuple[str, ...] = ()
    least = min(before, float(as_wide(theirs).std()))  # so an unrelated picture fits no mistake
    for words, made in slipped(ours):
        if (left := gap(made)) < (_LEFT * least if len(words) > len(best) else least):
            best, least = words, left
    if not best:
        return None
    return Named(
        "slips",
        f"{1 - least / before:.0%} of that difference (in rms) is as if, in {sides.theirs}, "
        f"{'; and '.join(best)}. No usual mistake explains the rest. "
        + _what_to_check(ours, theirs),
    )


def _scaled(ours: Array, theirs: Array, sides: Sides) -> Named | None:
    found = exact_scaling(ours, theirs)
    if found is None:
        return None
    scaling, axis = found
    if is_waveform(ours) and axis is None and scaling.has_scale:
        return Named("gain", sentence(gain(scaling, sides)))
    along = "" if axis is None else f", one for each channel along axis {axis}"
    words = sentence(f"{sides.theirs} has the values of {sides.ours} with {scaling}{along}")
    if _may_be_features(ours) and axis is None and not scaling.has_scale:
        words += f" {LIKE_A_GAIN}"
    return Named("scale", words)


def _may_be_features(value: Array) -> bool:
    """Tell whether a value may be a spectrogram, with or without an axis for one channel."""
    has_colours = is_image(value) and as_planes(value).shape[1] > 1
    return value.ndim > 1 and min(value.shape[-2:]) >= _FEWEST_BINS and not has_colours


def _segments(ours: Array, theirs: Array, sides: Sides) -> Named | None:
    if ours.shape != theirs.shape or (ours.any() and theirs.any()):
        return None
    names = sides if ours.any() else sides.swapped()
    words = f"{names.theirs} passes only zeros, where {names.ours} marks the second text with ones"
    return Named("segments", sentence(words))


def _fewer_rows(ours: Array, theirs: Array, sides: Sides) -> Named | None:
    if ours.ndim < 2 or ours.shape[1:] != theirs.shape[1:] or len(ours) == len(theirs):
        return None
    count = min(len(ours), len(theirs))
    if not agree(ours[:count], theirs[:count]):
        return None
    words = (
        f"the first rows agree, but {sides.theirs} has {len(theirs)} and {sides.ours} {len(ours)}"
    )
    return Named("rows", sentence(words))


def _mask_of(name: str, inputs: Mapping[str, Array]) -> Array | None:
    for other, value in inputs.items():
        if "mask" in other.lower() and value.shape == inputs[name].shape and is_binary(value):
            return value
    return None


def _what_to_check(ours: Array, theirs: Array) -> str:
    """Return advice that suits the kind of input."""
    if is_image(ours):
        return "Check how it is decoded, resized and cropped."
    if family(ours.dtype) == "float":
        return "Check how it is computed and scaled."
    if family(ours.dtype) == "text":
        return "Check how the text is read and cleaned."
    count = min(ours.size, theirs.size)
    start = int(np.argmax(np.append(ours.ravel()[:count] != theirs.ravel()[:count], True)))
    return (
        f"From position {start} on it has {numbers(theirs.ravel()[start:])} for "
        f"{numbers(ours.ravel()[start:])}. {_CHECK_IDS}"
    )
