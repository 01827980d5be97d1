"""The public ONNX sides, and what they resolve to when a comparison starts."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from divergence.errors import DivergenceError
from divergence.graph.load import load_model
from divergence.graph.model import Model
from divergence.report.data import PathLike
from divergence.runtime import providers
from divergence.runtime.backend import Backend, Ort, Reference
from divergence.runtime.settings import (
    Settings,
    check_settings,
    level_name,
    option_text,
    pop_disabled,
    read_options,
)


@dataclass(frozen=True)
class Graph:
    """A model on a backend. `session` is the user's own InferenceSession, if they gave one."""

    model: Model
    backend: Backend
    session: Any = None


@dataclass(frozen=True, eq=False)
class OnnxRuntime:
    """An ONNX model on one of ONNX Runtime's providers.

    Args:
        model: A path, bytes, a ModelProto or an ONNXProgram.
        provider: A short name such as "cuda" or "webgpu", or the runtime's full name.
        optimize: True, False, a GraphOptimizationLevel, or "basic", "extended" or "all".
        provider_options: The provider's own options.
        session_options: A SessionOptions, or a mapping of its attributes and config entries.
        disabled_optimizers: Graph optimisers to switch off.
        custom_op_libraries: Paths of shared libraries that hold custom ops.
    """

    model: Any = field(repr=False)
    provider: str = "cpu"
    optimize: Any = field(default=True, kw_only=True)
    provider_options: Mapping[str, Any] | None = field(default=None, kw_only=True)
    session_options: Any = field(default=None, kw_only=True)
    disabled_optimizers: Iterable[str] = field(default=(), kw_only=True)
    custom_op_libraries: Iterable[PathLike] = field(default=(), kw_only=True)


@dataclass(frozen=True, eq=False)
class OnnxReference:
    """An ONNX model on `onnx.reference`: a slow third opinion."""

    model: Any = field(repr=False)


def is_session(side: object) -> bool:
    ort = sys.modules.get("onnxruntime")
    return ort is not None and isinstance(side, ort.InferenceSession)


def resolve(side: Any) -> Graph:
    """Load the model and check the settings of an ONNX side, a session or a bare model."""
    if is_session(side):
        return _from_session(side)
    if isinstance(side, OnnxReference):
        return Graph(load_model(side.model), Reference())
    side = side if isinstance(side, OnnxRuntime) else OnnxRuntime(side)
    model = load_model(side.model)
    name = providers.resolve(side.provider)
    chain = [
        (name, {key: option_text(value) for key, value in (side.provider_options or {}).items()})
    ]
    if name == providers.TENSORRT:
        chain.append((providers.CUDA, {}))  # as its docs advise, for the nodes that it declines
    options = read_options(side.session_options)
    level = options.pop("graph_optimization_level", True)
    disabled = pop_disabled(options)
    settings = Settings(
        tuple(chain),
        level_name(level if side.optimize is True else side.optimize),
        options,
        disabled + _strings(side.disabled_optimizers),
        _strings(side.custom_op_libraries),
    )
    check_settings(settings)
    return Graph(model, Ort(settings))


def _from_session(session: Any) -> Graph:
    source = getattr(session, "_model_path", None) or getattr(session, "_model_bytes", None)
    if source is None:
        raise DivergenceError(
            "This InferenceSession does not hold its model. Pass OnnxRuntime(path, provider)."
        )
    options = read_options(session.get_session_options())
    level = level_name(options.pop("graph_optimization_level"))
    given = session.get_provider_options()
    names = [name for name in session.get_providers() if name != providers.CPU] or [providers.CPU]
    chain = tuple((name, dict(given.get(name, {}))) for name in names)
    return Graph(
        load_model(source), Ort(Settings(chain, level, options, pop_disabled(options))), session
    )


def _strings(given: Any) -> tuple[str, ...]:
    return tuple(map(str, [given] if isinstance(given, str | os.PathLike) else given or ()))
