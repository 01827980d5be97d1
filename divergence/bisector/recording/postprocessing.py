"""Finds out whether a recorded output is the model's output after some usual postprocessing."""

import numpy as np

from divergence.backends.recording.values import Recorded
from divergence.bisector.recording.mismatch import SIDES, Mismatch
from divergence.comparison.variants import GraphVariant
from divergence.numerics.compare import is_close
from divergence.numerics.dtypes import Array, as_wide
from divergence.processing.results import ACTIVATION, ORDER, SCALE, Results, explain_result
from divergence.processing.thresholds import THRESHOLD
from divergence.processing.words import Named, Sides, describe_gap

_UNITS = (100, 255, 1 / 100, 1 / 255)
_NOT_BY_A_KERNEL = ("a softmax that", "a sigmoid that", "a log-softmax that", "normalisation that")


def changed_output(
    variant: GraphVariant, recorded: Recorded, own: list[Array], differing: list[int]
) -> Mismatch | None:
    """Return the first output that differs, if a usual step explains every one that does.

    `own` are the model's outputs here. A wrong last kernel can also scale or reorder them, so where
    inner values could show that, only the steps that no kernel makes by mistake count.
    """
    has_inner = any(name not in (*variant.names, *variant.given) for name in recorded.readers)
    has_inner |= len(variant.model.skeleton.graph.node) <= len(own)  # so each can be replayed
    values = [*own, *variant.outputs]
    if not all(isinstance(each, np.ndarray) for each in values):
        return None
    ours = dict(zip(variant.names, own, strict=True))
    theirs = dict(zip(variant.names, variant.outputs, strict=True))
    results, found = Results(ours, theirs, ours, Sides("the model", SIDES.theirs)), []
    for name in (variant.names[at] for at in differing):
        named = explain_result(name, results)
        if named is None or not _is_telling(named, ours[name], theirs[name], has_inner):
            return None
        found.append((name, named))
    name, named = found[0]
    return Mismatch(
        "outputs",
        name,
        ours[name],
        theirs[name],
        f"The recorded output is not the model's own: {describe_gap(ours[name], theirs[name])}.",
        f"{named.words} That step, made on the model's output here, gives the recorded one. If the "
        "application has no such step, that run's model ends differently from this file.",
    )


def _is_telling(named: Named, ours: Array, theirs: Array, has_inner: bool) -> bool:
    """Tell whether a step is evidence of postprocessing, rather than of a wrong last kernel."""
    if named.kind == SCALE:
        ours, theirs = as_wide(ours), as_wide(theirs)
        is_unit = any(is_close(ours * factor, theirs) for factor in _UNITS)
        return is_unit or not (
            has_inner or np.allclose(theirs, ours, 0.2, 0.2 * np.abs(ours).max())
        )
    if named.kind == ACTIVATION and any(words in named.words for words in _NOT_BY_A_KERNEL):
        return named.words.lower().startswith(SIDES.theirs) or not has_inner
    return named.kind in (ACTIVATION, ORDER, THRESHOLD) and not has_inner
