"""`translation`: only one side applies a node's scale factor to one of its weights."""

from functools import partial

import numpy as np

from divergence.causes.case import Case
from divergence.causes.cause import (
    A_GRAPH,
    A_RESULT,
    NOTHING_MISSING,
    TWO_PROGRAMS,
    Diagnosis,
    Proposals,
    Remedy,
    proposes,
)
from divergence.causes.messages import Evidence
from divergence.causes.runner import Edit
from divergence.causes.stored.patch import first_reader, weight_patch
from divergence.numerics.dtypes import Array, family


@proposes(TWO_PROGRAMS, A_GRAPH, A_RESULT, NOTHING_MISSING)
def misapplied_factor(case: Case) -> Proposals:
    """Try dividing or multiplying each of a node's weights by each of its float attributes."""
    for node in case.nodes:
        weights = [name for name in node.inputs if np.size(case.constants.get(name, 0)) > 1]
        for attribute, factor in node.attributes.items():
            if not isinstance(factor, float) or factor in (0, 1):
                continue
            for name in weights:
                for verb, scale in (("divided", 1 / factor), ("multiplied", factor)):
                    value = _scaled(case.constants[name], scale)
                    how = f"{name!r} is {verb} by its {attribute}, {factor:.7g}"
                    yield Edit(partial(_diagnosis, case, name, value, how), values={name: value})


def _scaled(value: Array, scale: float) -> Array:
    scaled = value * np.float64(scale)
    return np.asarray(scaled if family(value.dtype) == "float" else np.rint(scaled)).astype(
        value.dtype
    )


def _diagnosis(case: Case, name: str, value: Array, how: str) -> Diagnosis:
    words = Evidence(
        "It agrees once {how}, as if only one of the two sides applied that factor to it.", how=how
    )
    patch = weight_patch(case, {name: value}, private=True)
    remedies = (Remedy(f"rescale {name!r}", patch, gist="rescale it"),) if patch else ()
    return Diagnosis("translation", words, remedies, node=first_reader(case, name))
