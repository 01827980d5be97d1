"""Turns what the user passed into two sides and their samples, or says what is wrong with it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from divergence.backends.draw import draw
from divergence.backends.ort.side import OnnxRuntime, is_session, session_side
from divergence.backends.side import OnnxSide
from divergence.comparison.capture import Calls
from divergence.comparison.side_runs import Side
from divergence.dialect import either
from divergence.errors import DivergenceError
from divergence.graph.load import is_model
from divergence.pytorch.side import Eager, is_module
from divergence.rewriter.promote import promote


def resolve_sides(reference: Any, candidate: Any) -> tuple[Side, Side]:
    """Load both sides. Equal models become one shared object, so later code can test with `is`."""
    first, second = resolve_side(reference), resolve_side(candidate)
    if first.is_graph and second.is_graph and first.model.same_as(second.model):
        # A recording may have none of the outputs, and only inner values to compare.
        inner = [
            name
            for side in (first, second)
            for name in side.outputs
            if name not in first.model.outputs
        ]
        shared = promote(first.model, inner) if inner else first.model
        shared.data_files |= first.model.files | second.model.files
        first, second = replace(first, model=shared), replace(second, model=shared)
    return first, second


def resolve_side(side: Any) -> Side:
    if isinstance(side, Eager) or is_module(side):
        if isinstance(side, Eager) and not is_module(side.module):
            raise DivergenceError(f"Eager takes an nn.Module, not {type(side.module).__name__}.")
        from divergence.pytorch.module import Module

        return Module(side)
    if is_session(side):
        return session_side(side)
    if isinstance(side, OnnxSide) or is_model(side):
        return (side if isinstance(side, OnnxSide) else OnnxRuntime(side))._resolve()
    raise DivergenceError(
        f"An object of type {type(side).__name__} is not a side. Pass an nn.Module, an ONNX model "
        "(path, bytes or ModelProto), an InferenceSession, or one of Eager, OnnxRuntime, "
        "OnnxReference, CustomRuntime and Recording."
    )


def check_samples(inputs: Any, samples: Any, *, takes_paths: bool = False) -> None:
    if samples is not None and inputs is not None:
        raise DivergenceError("Both inputs and samples= were given. Pass one of them.")
    is_iterable = hasattr(samples, "__iter__") or hasattr(samples, "__getitem__")
    is_one = isinstance(samples, Mapping | str) or hasattr(samples, "shape") or not is_iterable
    if samples is not None and is_one:
        raise DivergenceError("samples= takes an iterable of samples. Pass a single one as inputs.")
    is_path = isinstance(inputs, os.PathLike) or (
        isinstance(inputs, str) and os.path.isfile(inputs)
    )
    if is_path and not takes_paths:
        raise DivergenceError(f"inputs is the path {str(inputs)!r}. Load it, and pass the arrays.")


def samples_for(
    sides: Sequence[Side], inputs: Any, samples: Iterable[Any] | None, notes: list[str]
) -> Iterable[Any]:
    """Return the samples to run, from whichever of the two arguments the user gave."""
    if samples is None:
        return one_sample(sides, inputs, notes)
    if any(side.is_graph and side.backend.recorded for side in sides):
        how = either("Pass that one as inputs, not samples=", "Give --inputs only that sample")
        raise DivergenceError(f"A recording is of one run. {how}.")
    if isinstance(samples, Calls) and samples.left_out:
        notes.append(
            f"The last {samples.left_out} calls were not captured: {samples._why_left_out}. Pass "
            "samples=list(calls) to judge only those that were."
        )
    return samples


def one_sample(sides: Sequence[Side], inputs: Any, notes: list[str]) -> list[Any]:
    """Return the user's inputs as the only sample, or else a recording's, or seeded ones."""
    if inputs is not None:
        return [inputs]
    for side in sides:
        if side.is_graph and (own := side.own_inputs()) is not None:
            return [own]
    if not (models := [side.model for side in sides if side.is_graph]):
        raise DivergenceError("Two modules have no signature to draw inputs from. Pass inputs.")
    notes.append("No inputs were given, so seeded random ones were drawn. Real data may differ.")
    return [draw(models[0], {})]
