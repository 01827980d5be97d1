"""Opens and runs a whole model, as the user would."""

from __future__ import annotations

from typing import Any

import numpy as np

from divergence.errors import DivergenceError, RunError
from divergence.graph.model import Model
from divergence.numerics.compare import Failure
from divergence.runtime.backend import Ort, Runner
from divergence.runtime.providers import CPU, unusable
from divergence.runtime.session import Session
from divergence.runtime.sides import Graph


def run_model(model: Model, runner: Runner, feeds: dict[str, Any]) -> dict[str, Any]:
    """Return every output by name. A run that raises gives a Failure for each."""
    try:
        return dict(zip(model.outputs, runner(feeds), strict=True))
    except RunError as error:
        return dict.fromkeys(model.outputs, Failure(-1, str(error)))


def detached(results: dict[str, Any]) -> dict[str, Any]:
    """Copy results that are kept: an array from the runtime holds its session's whole arena."""
    return {name: v.copy() if isinstance(v, np.ndarray) else v for name, v in results.items()}


def open_side(graph: Graph) -> tuple[Runner, tuple[str, ...]]:
    """Open a side; also return the nodes that fell back to the CPU."""
    backend = graph.backend
    if not isinstance(backend, Ort):
        return backend.open(graph.model), ()
    own = graph.session and Session(
        graph.model, backend.settings, part=False, small=False, existing=graph.session
    )
    if backend.provider == CPU:
        return own or _open(graph.model, backend), ()
    session = _open(graph.model, backend)  # the user's own has not recorded where nodes went
    taken, left = session.placement()
    if not taken:
        raise DivergenceError(
            f"{backend.provider} took none of the model's nodes, so this would compare the CPU "
            "with itself. Check its options and the ops and types that it supports."
        )
    return own or session, left


def _open(model: Model, backend: Ort) -> Session:
    try:
        return backend.open(model)
    except RunError as error:
        if backend.provider != CPU:
            raise unusable(backend.provider, f"could not load the model: {error}") from error
        options = backend.settings.options
        raise DivergenceError(
            f"ONNX Runtime cannot load the model: {error} Check it with onnx.checker; it may need "
            "a newer runtime, another provider or custom_op_libraries."
            + (f" Try it without session_options={dict(options)} too." if options else "")
        ) from error
