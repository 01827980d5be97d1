"""The public side for any runtime."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from divergence.backends.backend import Backend, Runner, failing
from divergence.backends.custom.results import as_declared
from divergence.backends.custom.session import CustomSession
from divergence.backends.ort.worker.host import Host
from divergence.backends.ort.worker.pool import pool
from divergence.backends.side import GraphSide, Loaded, OnnxSide
from divergence.errors import CrashError, DivergenceError, LoadError, first_line
from divergence.graph.load import load_model
from divergence.graph.model import Model
from divergence.numerics.arithmetic import Precision, read_precision
from divergence.progress import tracker


@dataclass(frozen=True, eq=False)
class CustomRuntime(OnnxSide):
    """An ONNX model on any runtime, such as TensorRT or OpenVINO.

    Args:
        model: A path, bytes, a ModelProto or an ONNXProgram.
        load: Takes the path of an ONNX file, and returns `run`. That takes a dict of arrays by
            input name, and returns a list of the outputs in order, or a dict by their names. It
            is also given parts of the model, and runs in a child process if it can be pickled.
        name: What the report calls the runtime.
        precision: "tf32", "float16" or "bfloat16", if it computes float32 tensors in that.

    Example:
        >>> def load(path):
        ...     import onnxruntime
        ...     session = onnxruntime.InferenceSession(path)
        ...     return lambda feeds: session.run(None, feeds)
        >>> mine = CustomRuntime("healthy.onnx", load, name="mine")
        >>> find_first_divergence("healthy.onnx", mine, x).verdict
        'match'
    """

    model: Any = field(repr=False)
    load: Callable[[str], Callable[[dict[str, Any]], Any]]
    name: str = field(default="custom runtime", kw_only=True)
    precision: Precision | None = field(default=None, kw_only=True)

    def _resolve(self) -> GraphSide:
        if not callable(self.load):
            raise DivergenceError(
                f"load is a {type(self.load).__name__}. Pass a function that takes an ONNX file's "
                "path, and returns a function of the feeds."
            )
        model, precision = load_model(self.model), read_precision(self.precision)
        return _CustomSide(
            model, CustomBackend(self.load, _host(str(self.name), self.load), precision)
        )


def _host(name: str, load: Any) -> Host:
    try:
        return Host(name, loader=cloudpickle.dumps(load))
    except Exception as error:
        pool().ran_here(name, f"load cannot be sent to another ({first_line(error)})")
        return Host(name)


class _CustomSide(GraphSide):
    def load(self) -> Loaded:
        try:
            return Loaded(self.backend.load(self.model))
        except CrashError as error:
            return Loaded(failing(error))
        except LoadError as error:  # it may refuse valid parts too, so a search cannot tell why
            raise DivergenceError(
                f"{self.backend.label} cannot load the model: {str(error).rstrip('.')}. Check that "
                "load(path) works on this file by itself."
            ) from error


@dataclass
class CustomBackend(Backend):
    """The user's own runtime as a backend.

    If no `precision` was given, results in a 16-bit type set it.
    """

    function: Callable[[str], Any]
    host: Host
    precision: Precision | None = None

    on_device = compiles = may_narrow = True

    @property
    def label(self) -> str:
        return self.host.name

    @property
    def is_elsewhere(self) -> bool:
        return True

    def load(self, model: Model, *, part: bool = False, small: bool = False) -> Runner:
        tracker().count_session(self.label, model.skeleton.graph.node, part=part)
        is_hosted = self.host.loader and pool().can_host(self.host)
        session = CustomSession(model, self.function, self.host if is_hosted else Host(self.label))
        return as_declared(model, session, self._note_narrow)

    def _note_narrow(self, precision: Precision) -> None:
        if self.precision in (None, "tf32"):
            self.precision = precision
            pool().notes.append(f"{self.label} gives {precision}, so it is judged by that type.")

    def describe(self) -> str:
        return f"{self.label}, computing in {self.precision}" if self.precision else self.label

    def script_config(self) -> dict[str, Any]:
        return {"runtime": self.label}
