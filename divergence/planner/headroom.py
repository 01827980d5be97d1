"""Finds the layers that only just fit in float16, and so would overflow on another sample."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from divergence.comparison.variants import GraphVariant
from divergence.numerics.values import peak
from divergence.program.evaluator import Evaluator
from divergence.progress import tracker
from divergence.rewriter.mixed.layers import Layer, Layers

_LARGEST = float(np.finfo(np.float16).max)
_NEAR = 0.8  # of that: keep 20% headroom for unseen samples


def near_overflow(layers: Layers, runs: Sequence[GraphVariant]) -> list[Layer]:
    """Return the layers that make or read a float16 value near the type's limit.

    `runs` are those of the float model.
    """
    peaks = {n: 0.0 for n, link in layers.links.items() if link.half == TensorProto.FLOAT16}
    if not peaks:
        return []

    def watch(name: str, value: Any) -> Any:
        if name in peaks:
            peaks[name] = max(peaks[name], peak(value))
        return value

    program = runs[0].bare_program()
    for run in runs:
        tracker().check_time()
        program.feeds = run.given
        Evaluator(program, keep=0, observe=watch).many(program.outputs)
    # A value of exactly the largest size is a mask's constant, and cannot grow.
    near = {name for name, size in peaks.items() if _NEAR * _LARGEST < size < _LARGEST}
    return [each for each in layers.choices if not near.isdisjoint(each.inputs + each.outputs)]
