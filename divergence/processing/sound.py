"""Names how two signals differ: in gain, in rate, or by a shift in time.

A signal is a waveform, or features such as a spectrogram, whose time is one of the last two axes.
"""

from collections.abc import Iterator
from itertools import permutations

import numpy as np

from divergence.numerics.dtypes import Array, as_wide
from divergence.processing.scaling import Scaling, fit
from divergence.processing.words import Named, Sides, number, sentence

LIKE_A_GAIN = "In a log spectrogram, that is what another gain does."
_SHORTEST_WAVE, _FEWEST_FRAMES = 128, 24
_RATES = (16000, 48000, 44100, 22050, 8000, 24000, 32000, 11025)  # the commonest first
_SAME, _ALIKE = 0.999, 0.9  # correlations: of a copy, and of what was resampled or framed anew
_SHIFTED = 0.97  # likewise, for a shift by what may be no whole number of steps
_SMOOTHING = 8  # samples; resamplers differ in what they leave of higher frequencies


def is_waveform(value: Array) -> bool:
    is_long = value.ndim in (1, 2, 3) and value.shape[-1] >= _SHORTEST_WAVE
    return is_long and value.size <= 2 * value.shape[-1] * (len(value) if value.ndim > 1 else 1)


def gain(scaling: Scaling, sides: Sides) -> str:
    """Describe a waveform's scaling."""
    factor = float(np.abs(scaling.scale).mean())
    decibels = 20 * np.log10(factor)
    words = f"{sides.theirs} has a scale of {number(factor)} (a gain of {decibels:+.1f} dB)"
    if (scaling.scale < 0).all():
        words += ", with the sign inverted"
    if abs(abs(np.log2(factor)) - 15) < 1e-3:
        words += ", as when one side does not divide 16-bit samples by 32768"
    return words + (f", and an offset of {number(scaling.offset[0])}" if scaling.has_offset else "")


def explain_signal(ours: Array, theirs: Array, sides: Sides) -> Named | None:
    """Look for a shift, another length and another rate, with any gain besides."""
    is_wave = is_waveform(ours) and is_waveform(theirs)
    if not is_wave and (found := _level(ours, theirs, sides)):
        return found
    for axis, one, other in _over_time(ours, theirs, is_wave):
        found = _shift(one, other, axis, sides, is_wave) or _rate(one, other, sides, is_wave)
        if found:
            return found
    return None


def _level(ours: Array, theirs: Array, sides: Sides) -> Named | None:
    """Recognise a constant offset in features, apart from those clamped at a floor."""
    if ours.shape != theirs.shape or ours.ndim < 2 or not ours.size:
        return None
    one, other = as_wide(ours).real, as_wide(theirs).real
    gaps = (other - one)[(one > one.min()) & (other > other.min())]
    if gaps.size < _SHORTEST_WAVE:
        return None
    offset = np.median(gaps)
    if np.mean(np.abs(gaps - offset) < 0.01 * abs(offset)) < _ALIKE:
        return None
    words = f"above their floor, the values of {sides.theirs} have an offset of {number(offset)}"
    return Named("gain", f"{sentence(words)} {LIKE_A_GAIN}")


def _over_time(ours: Array, theirs: Array, is_wave: bool) -> Iterator[tuple[int, Array, Array]]:
    """Yield each axis that may be time, with both as matrices that end in it."""
    if ours.ndim != theirs.ndim and not is_wave:
        return
    if not (ours.size and theirs.size and (is_wave or ours.ndim > 1)):
        return
    for axis in (-1,) if is_wave else (-1, -2):
        pair = [np.moveaxis(as_wide(each).real, axis, -1) for each in (ours, theirs)]
        one, other = (each.reshape(-1, each.shape[-1]).astype(np.float64) for each in pair)
        is_long = min(one.shape[1], other.shape[1]) >= _FEWEST_FRAMES
        if len(one) == len(other) and is_long and np.isfinite(one).all() & np.isfinite(other).all():
            yield ours.ndim + axis, one, other


def _shift(ours: Array, theirs: Array, axis: int, sides: Sides, is_wave: bool) -> Named | None:
    unit = "samples" if is_wave else f"steps along axis {axis}"
    unshifted = _correlation(*_overlap(ours, theirs, 0))
    lag = 0 if unshifted > 1 - 1e-6 else _best_lag(ours, theirs)
    one, other = _overlap(ours, theirs, lag)
    likeness = _correlation(one, other)
    is_most = 2 * one.shape[1] >= min(ours.shape[1], theirs.shape[1])
    if lag and is_most and likeness > _SHIFTED and 1 - likeness < (1 - unshifted) / 4:
        words = (
            f"the signal of {sides.theirs} is shifted: it is {abs(lag)} {unit} "
            f"{'later' if lag > 0 else 'earlier'} than that of {sides.ours}"
        )
        return Named("shift", sentence(words + _with_gain(one, other, sides, is_wave)))
    lengths = _active_length(ours), _active_length(theirs)
    one, other = ours[:, : min(lengths)], theirs[:, : min(lengths)]
    if _correlation(one, other) < _SAME:
        return None
    if lengths[0] == lengths[1]:
        lengths = ours.shape[1], theirs.shape[1]
    if lengths[0] == lengths[1]:
        return None
    words = (
        f"both start alike, but {sides.theirs} has {lengths[1]} {unit} and {sides.ours} "
        f"{lengths[0]}: one was truncated or padded"
    )
    return Named("length", sentence(words + _with_gain(one, other, sides, is_wave)))


def _rate(ours: Array, theirs: Array, sides: Sides, is_wave: bool) -> Named | None:
    one, other = (_outline(each, is_wave) for each in (ours, theirs))
    usual = {b / a: f", as {b} Hz for {a} Hz" for a, b in list(permutations(_RATES, 2))[::-1]}
    ratios = [*usual, len(other) / len(one)] if is_wave else list(usual)
    likeness = {ratio: _correlation(*_at_one_rate(one, other, ratio)) for ratio in ratios}
    ratio = max(likeness, key=lambda each: round(likeness[each], 2))
    unchanged = _correlation(*_at_one_rate(one, other, 1.0))
    if likeness[ratio] < _ALIKE or 1 - likeness[ratio] > (1 - unchanged) / 4:
        return None
    if not is_wave and abs(np.log(_active_length(theirs) / _active_length(ours) / ratio)) > 0.1:
        return None  # a few frames' outline can fit by chance
    words = (
        f"{sides.theirs} has another sample rate: {number(ratio)} times as many "
        f"{'samples' if is_wave else 'frames'} for the same sound{usual.get(ratio, '')}"
    )
    first, second = _at_one_rate(one, other, ratio)
    factor = second.std() / first.std()
    if is_wave and abs(np.log(factor)) > 0.2:
        words += f"; and a gain of about {factor:.2g}"
    return Named("rate", f"{sentence(words)} Check how it is resampled.")


def _outline(signal: Array, is_wave: bool) -> Array:
    """Return a waveform's first channel, or each frame's largest feature.

    The largest is used because another sample rate moves energy between bins.
    """
    return np.asarray(signal[0] if is_wave else signal.max(0))


def _at_one_rate(ours: Array, theirs: Array, ratio: float) -> tuple[Array, Array]:
    """Return both at the lower rate, for as long as both last."""
    steps = (1, ratio) if ratio > 1 else (1 / ratio, 1)
    count = min(int(min(len(ours) / steps[0], len(theirs) / steps[1])), 1 << 15)
    width = _SMOOTHING if count > 64 * _SMOOTHING else 1
    found = []
    for signal, step in zip((ours, theirs), steps, strict=True):
        sums = np.concatenate([[0], np.cumsum(signal[: int((count + 1) * step) + 1])])
        edges = np.interp(np.arange(count + 1) * step, np.arange(len(sums)), sums)
        found.append((edges[width:] - edges[:-width])[None] / (width * step))
    return found[0], found[1]


def _with_gain(ours: Array, theirs: Array, sides: Sides, is_wave: bool) -> str:
    scaling = fit(ours.reshape(1, -1), theirs.reshape(1, -1))
    is_clear = np.abs(scaling.scale - 1).max() * ours.std() > 4 * scaling.residual.max()
    if not (scaling.has_scale and is_clear):
        return ""
    return f"; and {gain(scaling, sides)}" if is_wave else f"; and it has {scaling}"


def _active_length(signal: Array) -> int:
    """Return the length without any constant padding at the end."""
    moving = np.flatnonzero((signal != signal[:, -1:]).any(0))
    is_padded = len(moving) and moving[-1] + 4 < signal.shape[1]
    return int(moving[-1]) + 1 if is_padded else signal.shape[1]


def _best_lag(ours: Array, theirs: Array) -> int:
    """Return the lag with the highest correlation, of those that leave half in common."""
    ours, theirs = (each - each.mean(1, keepdims=True) for each in (ours, theirs))
    lengths = ours.shape[1], theirs.shape[1]
    size, half = 1 << sum(lengths).bit_length(), min(lengths) // 2
    spectrum = (np.fft.rfft(theirs, size) * np.fft.rfft(ours, size).conj()).sum(0)
    lags = np.arange(half - lengths[0], lengths[1] - half)
    starts = np.maximum(-lags, 0), np.maximum(lags, 0)
    counts = np.minimum(lengths[0] - starts[0], lengths[1] - starts[1])
    energy = np.ones(len(lags))
    for signal, start in zip((ours, theirs), starts, strict=True):
        sums = np.concatenate([[0], np.cumsum(np.square(signal).sum(0))])
        energy *= sums[start + counts] - sums[start] + 1e-9 * sums[-1] + 1e-150
    scores = np.abs(np.fft.irfft(spectrum, size)[lags]) / np.sqrt(energy)
    near_best = lags[scores >= scores.max() - 1e-6]  # a pure tone fits at many
    return int(near_best[np.abs(near_best).argmin()])


def _overlap(ours: Array, theirs: Array, lag: int) -> tuple[Array, Array]:
    ours, theirs = ours[:, max(-lag, 0) :], theirs[:, max(lag, 0) :]
    count = min(ours.shape[1], theirs.shape[1])
    return ours[:, :count], theirs[:, :count]


def _correlation(ours: Array, theirs: Array) -> float:
    if ours.shape[1] < _FEWEST_FRAMES:
        return 0.0
    one, other = ours - ours.mean(1, keepdims=True), theirs - theirs.mean(1, keepdims=True)
    norm = np.sqrt(np.vdot(one, one) * np.vdot(other, other))
    return float(abs(np.vdot(one, other)) / norm) if norm else 0.0
