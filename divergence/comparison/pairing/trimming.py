"""Finds an argument that only trims a module's output, as `logits_to_keep` does.

A graph that lacks such an argument gives the whole output, which is no fault.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from divergence import budgets
from divergence.comparison.pairing.binding import Pairing
from divergence.comparison.variants import GraphVariant, ModuleVariant
from divergence.numerics.compare import is_close
from divergence.numerics.dtypes import Array, family
from divergence.safety import attempt


def without_trimming(
    module: ModuleVariant, graph: GraphVariant, pairing: Pairing
) -> tuple[str, ModuleVariant] | None:
    """Return the trimming argument's name and the module's run without it, or else None.

    Without the argument, each output must have the graph's shape, and contain the trimmed output.
    """
    shapes = [_shape(each) for each in graph.outputs]
    is_shorter = any(map(_is_cut_from, map(_shape, module.outputs), shapes))
    if not is_shorter:
        return None
    paired = {partner.source.split(".")[0] for partner in pairing.values()}
    arguments = module.given.by_parameter()
    names = [name for name in arguments if name not in paired and arguments[name] is not None]
    names.sort(key=lambda name: type(arguments[name]) is not int)
    for name in names[: 2 * budgets.MODULE_RERUNS]:
        whole = _without(module, name)
        if whole is None or [_shape(each) for each in whole.outputs] != shapes:
            continue
        outputs = zip(module.outputs, whole.outputs, strict=True)
        if all(_is_part_of(part, full, arguments[name]) for part, full in outputs):
            return name, whole
    return None


def _without(variant: ModuleVariant, name: str) -> ModuleVariant | None:
    call = variant.module.signature.without(variant.given, name)
    return attempt(lambda: variant.on(call)) if call else None  # the module may need it


def _shape(value: Any) -> tuple[int, ...]:
    return getattr(value, "shape", ())


def _is_cut_from(part: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    """Tell whether one shape is another, but shorter along one axis."""
    if len(part) != len(whole):
        return False
    others = [(a, b) for a, b in zip(part, whole, strict=True) if a != b]
    return len(others) == 1 and others[0][0] < others[0][1]


def _is_part_of(part: Array, whole: Array, argument: Any) -> bool:
    if _shape(part) == _shape(whole):
        return is_close(whole, part)
    if not _is_cut_from(part.shape, whole.shape):
        return False
    axis = next(at for at, size in enumerate(part.shape) if size != whole.shape[at])
    kept = _kept_positions(part.shape[axis], whole.shape[axis], argument)
    return any(is_close(whole.take(positions, axis, mode="wrap"), part) for positions in kept)


def _kept_positions(count: int, size: int, argument: Any) -> Iterator[Array]:
    """Yield the last positions, the first, and those that the argument itself lists."""
    yield np.arange(size - count, size)
    yield np.arange(count)
    if hasattr(argument, "tolist"):
        listed = np.asarray(argument.tolist())
        if listed.shape == (count,) and family(listed.dtype) == "int":
            yield listed
