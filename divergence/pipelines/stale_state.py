"""Finds sessions that start from a stale state, such as the last request's, not from zeros."""

from collections.abc import Hashable, Iterable
from functools import partial

import numpy as np

from divergence.numerics.dtypes import is_float
from divergence.pipelines.pair import Pair
from divergence.safety import attempt
from divergence.watching.sessions import run_session


def stale_states(pairs: Iterable[Pair]) -> dict[Hashable, list[str]]:
    """Return, by their two models, the inputs of first calls that should be zero and are not.

    The reference has no such input to compare with. So it counts only if the session, given zeros
    there, has the reference's outputs.
    """
    found: dict[Hashable, list[str]] = {}
    for pair in pairs:
        call = pair.candidate
        if pair.previous or not call.model.is_session or pair.gap.may_be_rounding:
            continue
        shapes = {each.shape for each in call.outputs.values()}
        zeros = {}
        for name, value in call.inputs.items():
            may_be_a_state = is_float(value) and value.shape in shapes
            if may_be_a_state and name not in pair.input_links and value.any():
                zeros[name] = np.zeros_like(value)
        if not zeros:
            continue
        outputs = attempt(partial(run_session, call.model.target, {**call.inputs, **zeros}))
        if outputs and pair.gap_to(pair.reference_outputs(), outputs).may_be_rounding:
            found[pair.models] = list(zeros)
    return found
