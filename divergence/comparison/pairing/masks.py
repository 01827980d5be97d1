"""`where=`: the elements of the outputs that count."""

import shlex
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from divergence.backends.feeds import as_array
from divergence.comparison.agreement import Agreement
from divergence.comparison.pairing.output_pairing import Pairs, select_pair
from divergence.comparison.sample_run import SampleRun
from divergence.comparison.variants import Variant
from divergence.dialect import either, option
from divergence.errors import DivergenceError
from divergence.numerics.compare import Failure
from divergence.numerics.dtypes import Array, family
from divergence.numerics.structure import fits_mask
from divergence.numerics.tolerances import RESOLVED
from divergence.safety import users_code

Where = Mapping[str, Any] | Callable[[Any], Mapping[str, Any]] | None


def read_where(where: Where, sample: Any) -> dict[str, Array]:
    """Return a sample's masks by output name, as copies: a loader may refill its buffer."""
    with users_code():
        given = where(sample) if callable(where) else {} if where is None else where
    if not isinstance(given, Mapping):
        raise DivergenceError(
            f"where= gave {type(given).__name__}. It takes a mapping from output names to boolean "
            "arrays, or a function of the sample that returns one."
        )
    masks = {str(name): as_array(f"where[{name!r}]", mask, []) for name, mask in given.items()}
    for name, mask in masks.items():
        if family(mask.dtype) == "text" or not np.isin(mask, (0, 1)).all():
            raise DivergenceError(f"where[{name!r}] is no mask. Give booleans, or zeros and ones.")
    return {name: mask != 0 for name, mask in masks.items()}


def by_position(
    masks: Mapping[str, Array], reference: Variant, candidate: Variant
) -> dict[int, Array]:
    pairs = list(zip(reference.names, candidate.names, strict=True))
    return masks_by_position(masks, pairs, reference.outputs, candidate.outputs)


def masks_by_position(
    masks: Mapping[str, Array], pairs: Pairs, expected: list[Any], actual: list[Any]
) -> dict[int, Array]:
    """Check each mask against its output, which either side's name may give."""
    found = {}
    for name, mask in masks.items():
        at = pairs.index(select_pair(name, pairs, option("where")))
        values = [each for each in (expected[at], actual[at]) if not isinstance(each, Failure)]
        fitted = _fitted(name, mask, values)
        if not fitted.all():
            found[at] = fitted
    return found


def _fitted(name: str, mask: Array, values: list[Any]) -> Array:
    """Return a mask in the shape of either side's output, or refuse it."""
    if not values or any(fits_mask(value, mask) for value in values):
        return mask
    if (reshaped := _over(mask, values[0])) is not None:
        return reshaped
    shape = [len(values[0])] if isinstance(values[0], list | dict) else np.shape(values[0])
    raise DivergenceError(
        f"{either(f'where[{name!r}]', f'The mask for {name!r}')} has shape {list(mask.shape)}, but "
        f"that output has {list(shape)}. Give a mask over its leading axes."
    )


def masked_input_note(run: SampleRun) -> str:
    """Return a note if the sides differ only at positions that an input masks, or else ""."""
    if run.agreement.is_within_rounding() or run.acceptance.masks:
        return ""
    for name, value in run.reference.inputs.items():
        if not _is_mask(value):
            continue
        kept = np.asarray(value == value.max())  # of 0 and 1, or of a huge negative value and 0
        # Few positions may agree by chance, so the opposite mask must keep at least half.
        for mask in [kept, ~kept] if kept.mean() <= 0.5 else [kept]:
            if cured := _outputs_cured_by(run, mask):
                how = _how_to_mask(cured, name, keeps_zeros=not value[mask].any())
                return (
                    f"The sides differ only at positions that input {name!r} masks. If nothing "
                    f"reads those, pass {how}."
                )
    return ""


def _how_to_mask(outputs: list[str], name: str, *, keeps_zeros: bool) -> str:
    flag, test = ("--where-not", "==") if keeps_zeros else ("--where", "!=")
    masks = ", ".join(f"{output!r}: {name} {test} 0" for output in outputs)
    flags = [f"{flag} {shlex.quote(f'{output}={name}')}" for output in outputs]
    return either(f"where={{{masks}}}", " ".join(flags))


def _outputs_cured_by(run: SampleRun, mask: Array) -> list[str]:
    """Return the outputs that differ, if they all agree under this mask."""
    expected, actual, masks = run.reference.outputs, run.candidate.outputs, {}
    for at, accepted in enumerate(run.agreement.accepted):
        shaped = None if accepted else _over(mask, expected[at])
        if shaped is not None:
            masks[at] = shaped
    after = Agreement(expected, actual, replace(run.acceptance, masks=masks))

    def is_cured(at: int) -> bool:
        left, before = after.differences[at].error, run.agreement.differences[at].error
        return after.accepted[at] or left < before / RESOLVED

    if not (after.is_within_rounding() and all(map(is_cured, masks))):
        return []
    return [run.output_names[at] for at in masks]


def _is_mask(value: Any) -> bool:
    if not isinstance(value, np.ndarray) or value.size < 2 or value.dtype.kind not in "biuf":
        return False
    low, high = value.min(), value.max()
    return bool(low != high and 0 in (low, high) and ((value == low) | (value == high)).all())


def _over(mask: Array, output: Any) -> Array | None:
    """Reshape a mask to an output's leading axes, if they differ only in axes of length one."""
    shape = getattr(output, "shape", ())
    for leading in (shape[:count] for count in range(1, len(shape) + 1)):
        if [n for n in leading if n != 1] == [n for n in mask.shape if n != 1]:
            return mask.reshape(leading)
    return None
