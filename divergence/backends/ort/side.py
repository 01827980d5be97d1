"""The public ONNX Runtime side, and an InferenceSession as one."""

import os
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from divergence.backends.ort import provider_options, providers, settings
from divergence.backends.ort.backend import OrtBackend
from divergence.backends.ort.given import OrtSide
from divergence.backends.ort.options_object import read_options, refuse_providers
from divergence.backends.ort.provider_options import spelled
from divergence.backends.ort.worker.pool import pool
from divergence.backends.side import OnnxSide
from divergence.dialect import either, option_with
from divergence.errors import DivergenceError, MachineError
from divergence.graph.load import load_model
from divergence.report.data import PathLike


@dataclass(frozen=True, eq=False)
class OnnxRuntime(OnnxSide):
    """An ONNX model on one of ONNX Runtime's providers.

    Nothing is loaded or checked until it is compared; a bad argument raises DivergenceError then.

    Args:
        model: A path, bytes, a ModelProto or an ONNXProgram.
        provider: A short name such as "cuda" or "webgpu", or the runtime's full name.
        optimize: True, False, a GraphOptimizationLevel, or "basic", "extended" or "all".
        provider_options: The provider's own options.
        session_options: A SessionOptions, or a mapping of its attributes and config entries.
        disabled_optimizers: Graph optimisers to switch off.
        custom_op_libraries: Paths of shared libraries that hold custom ops.
        python: Another interpreter to run it in, with its own runtime: a path, or a command such
            as `["ssh", "gpu-box", "python3"]`. That side needs only numpy and ONNX Runtime.

    Example:
        >>> plain = OnnxRuntime("healthy.onnx", optimize=False)
        >>> find_first_divergence(plain, OnnxRuntime("healthy.onnx", "cpu"), x).verdict
        'match'
    """

    model: Any = field(repr=False)
    provider: str = "cpu"
    optimize: Any = field(default=True, kw_only=True)
    provider_options: Mapping[str, Any] | None = field(default=None, kw_only=True)
    session_options: Any = field(default=None, kw_only=True)
    disabled_optimizers: Iterable[str] = field(default=(), kw_only=True)
    custom_op_libraries: Iterable[PathLike] = field(default=(), kw_only=True)
    python: PathLike | Sequence[PathLike] | None = field(default=None, kw_only=True)

    def _resolve(self) -> OrtSide:
        model, python = load_model(self.model), _command(self.python)
        name = (providers.name_elsewhere if python else providers.resolve)(self.provider)
        given = self.provider_options or {}
        if not isinstance(given, Mapping):
            raise DivergenceError("provider_options takes a mapping, such as {'device_id': 1}.")
        chain = [(name, spelled(name, given))]
        if name == providers.TENSORRT:
            chain.append((providers.CUDA, {}))  # as its docs advise, for the nodes that it declines
        options = read_options(self.session_options)
        refuse_providers(self.session_options)
        level = options.pop("graph_optimization_level", True)
        level = settings.level_name(level if self.optimize is True else self.optimize)
        disabled = settings.pop_disabled(options) + _strings(self.disabled_optimizers)
        chosen = settings.Settings(
            tuple(chain), level, options, disabled, _strings(self.custom_op_libraries)
        )
        settings.check_settings(replace(chosen, libraries=()) if python else chosen)
        notes = list(_not_kept(given))
        chosen = _elsewhere(replace(chosen, python=python), notes) if python else chosen
        is_object = not isinstance(self.session_options, Mapping | None)
        options_object = self.session_options if is_object else None
        return OrtSide(model, OrtBackend(chosen), notes=tuple(notes), options_object=options_object)


def _command(python: Any) -> tuple[str, ...]:
    if python is None:
        return ()
    words = [os.path.expanduser(python)] if isinstance(python, str | os.PathLike) else python
    is_list = isinstance(words, list | tuple) and all(
        isinstance(w, str | os.PathLike) for w in words
    )
    if not (is_list and words and words[0]):
        raise DivergenceError(
            f"{option_with('python', python)} is not usable. Give an interpreter's path, or a "
            f"command {either('as a list', 'in quotes')}."
        )
    return tuple(map(os.fspath, words))


def _elsewhere(chosen: settings.Settings, notes: list[str]) -> settings.Settings:
    """Start the other interpreter, and return the settings with the version that it has."""
    greeting, command = pool().greeting(chosen.host), shlex.join(chosen.python)
    version, there = greeting["version"], greeting["providers"]
    if chosen.provider not in there:
        raise MachineError(
            f"ONNX Runtime {version} in `{command}` has no {chosen.provider}, only "
            f"{', '.join(there)}. Install a build with it there, or choose one of those."
        )
    notes.append(
        f"`{command}` has ONNX Runtime {version} ({greeting['machine']}); this process has "
        f"{providers.runtime().__version__}."
    )
    return replace(chosen, version=version)


def is_session(side: object) -> bool:
    ort = sys.modules.get("onnxruntime")
    return ort is not None and isinstance(side, ort.InferenceSession)


def session_side(session: Any) -> OrtSide:
    """Read the model and the settings out of the user's own session."""
    source = getattr(session, "_model_path", None) or getattr(session, "_model_bytes", None)
    if source is None:
        raise DivergenceError(
            "This InferenceSession does not hold its model. Pass OnnxRuntime(path, provider)."
        )
    options = read_options(session.get_session_options())
    level = settings.level_name(options.pop("graph_optimization_level"))
    given = session.get_provider_options()
    names = _working_providers(session)
    chain = tuple((name, provider_options.spelled(name, given.get(name, {}))) for name in names)
    backend = OrtBackend(settings.Settings(chain, level, options, settings.pop_disabled(options)))
    first = given.get(names[0], {})
    # TensorRT would capture its graph on our buffers, and replay that for the session's owner.
    is_runnable = provider_options.graph_capture(first) != "trt_cuda_graph_enable"
    return OrtSide(
        load_model(source), backend, session if is_runnable else None, tuple(_not_kept(first))
    )


def _working_providers(session: Any) -> list[str]:
    """Return the providers that a session offers its nodes to before the CPU, or else the CPU."""
    names = [name for name in session.get_providers() if name != providers.AZURE]
    if names[0] == providers.CPU and len(names) > 1:
        raise DivergenceError(
            f"The session lists the CPU first, which leaves {names[1]} no node. Put that one first."
        )
    return [name for name in names if name != providers.CPU] or [providers.CPU]


def _not_kept(options: Mapping[str, Any]) -> Iterator[str]:
    if pointers := provider_options.pointers(options):
        yield (
            f"The sessions built here leave out {', '.join(pointers)}: a pointer means nothing in "
            "another process."
        )
    if capture := provider_options.graph_capture(options):
        yield (
            f"{capture} is on. The same kernels ran without capture, so a fault in the replay or "
            "in your IO binding would not show here."
        )


def _strings(given: Any) -> tuple[str, ...]:
    return tuple(map(str, [given] if isinstance(given, str | os.PathLike) else given or ()))
