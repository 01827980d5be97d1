"""One ONNX Runtime session, in this process or in a worker, with no silent fallback."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from divergence.backends.backend import Runner
from divergence.backends.ort import failures
from divergence.backends.ort.providers import CPU, WEBGPU, is_before, runtime, unusable
from divergence.backends.ort.settings import UNOPTIMISED, Settings
from divergence.backends.ort.worker import program
from divergence.backends.ort.worker.pool import pool
from divergence.backends.ort.worker.process import Process
from divergence.backends.ort.worker.program import Packed, is_packed
from divergence.errors import CrashError, DivergenceError, LoadError, RunError
from divergence.files import temporary_folder
from divergence.graph.arrays import array_of, dtype_of, tensor_of
from divergence.graph.model import Model, Piece
from divergence.graph.one_node import one_node
from divergence.graph.weights import Weight
from divergence.progress import tracker
from divergence.safety import ignoring_warnings

RECORDS_PLACEMENT = "session.record_ep_graph_assignment_info"
_POLL_SECONDS = 0.1
_WORTH_KEEPING = 4096  # bytes; a smaller tensor is cheaper to send again than to keep track of


class Session(ABC):
    """Call it with feeds to get every output, in order.

    `placement` has each node's provider, op type and name, for a whole model on a device,
    if its release can tell.
    """

    placement: Sequence[Sequence[str]] | None = None

    @abstractmethod
    def __call__(self, feeds: Mapping[str, Any]) -> list[Any]: ...


def open_session(model: Model, settings: Settings, *, part: bool, small: bool = False) -> Session:
    """Load a model with these settings. Raise LoadError if the runtime refuses it.

    A `part` is a few nodes, cut out and short-lived. A `small` one needs no threads.
    """
    try:
        return _open(model, settings, part, small)
    except CrashError:
        raise
    except RunError as error:
        raise LoadError(str(error)) from error


def open_with_options(model: Model, options: Any) -> Runner:
    """Load a model on the CPU with the user's own SessionOptions."""
    with ExitStack() as stack:
        source: Any = model.origin
        if not source or model.repeats_names:
            folder = Path(stack.enter_context(temporary_folder()))
            source, _ = model.for_runtime(lambda: folder, point=False)
            source = source if isinstance(source, Path) else _joined(source)
        try:
            with ignoring_warnings():
                created = program.without_fallback(source, options, providers=[CPU])
        except Exception as error:
            raise LoadError(failures.plain_message(str(error))) from error
    return LocalSession(created, CPU, may_not_end=model.has_loops)


def _open(model: Model, settings: Settings, part: bool, small: bool) -> Session:
    config = settings.config(_defaults(model, settings, part, small))
    if settings.is_isolated:
        return WorkerSession(model, settings, config, part)
    if settings.provider == CPU and not settings.python:
        return _create_here(model, settings, config, part)
    is_hosted = pool().can_host(settings.host, dict(settings.providers))
    create = WorkerSession if is_hosted else _create_here
    session = create(model, settings, config, part)
    if settings.provider == WEBGPU and settings.host not in pool().anchors:
        # With no session alive it gives up its device, and setting that up again takes 0.1 s.
        pool().anchors[settings.host] = create(one_node("Neg", [1]), settings, config, True)
    return session


class LocalSession(Session):
    def __init__(self, session: Any, provider: str, *, may_not_end: bool) -> None:
        self._session, self._provider = session, provider
        self._run = _run_interruptibly if may_not_end else program.run_session

    def __call__(self, feeds: Mapping[str, Any]) -> list[Any]:
        given = {name: to_runtime(value) for name, value in feeds.items() if value is not None}
        try:
            return list(map(from_runtime, self._run(self._session, given)))
        except Exception as error:
            raise failures.run_error(self._provider, str(error)) from error


def _run_interruptibly(session: Any, feeds: dict[str, Any]) -> list[Any]:
    """Run a session in another thread, so that Ctrl-C and the time limit can stop it.

    Python handles no signal while its main thread is inside the runtime.
    """
    options = runtime().RunOptions()
    with ThreadPoolExecutor(1) as threads:
        try:
            running = threads.submit(program.run_session, session, feeds, options)
            while not wait([running], _POLL_SECONDS).done:
                tracker().check_time()
        finally:
            options.terminate = True
    return running.result()


class WorkerSession(Session):
    """A session in a worker process. If that worker is replaced, it reopens in the new one."""

    def __init__(
        self, model: Model, settings: Settings, config: dict[str, Any], part: bool
    ) -> None:
        self._model, self._settings, self._config, self._part = model, settings, config, part
        self._has_run = False
        pool().attempt(settings.host, self._open)

    def __call__(self, feeds: Mapping[str, Any]) -> list[Any]:
        # A lone node is about to be blamed, so it gets all the time that the model had.
        working = sum(node.op_type != "Constant" for node in self._model.skeleton.graph.node)
        limit = pool().time_limit(self._settings.host, narrowing=working > 1)
        host, is_first = self._settings.host, not self._has_run
        self._has_run = True
        # An anchor session keeps the device as earlier sessions left it, while the user would start
        # with a fresh device. So any error in a whole model's first run may be inherited.
        may_inherit = is_first and not self._part and host in pool().anchors
        run = partial(self._run, feeds, limit)
        return pool().attempt(host, run, limit, doubts=RunError if may_inherit else CrashError)

    def _open(self, process: Process) -> int:
        if (number := process.number_of(self)) is not None:
            return number
        pool().flush()
        number, blobs = process.new_number(), list[Any]()
        is_placed = _records_placement(self._settings, self._config)
        with ExitStack() as stack:
            apart: dict[str, Weight] = {}
            if self._settings.python:  # which shares no file with us
                (source, apart), config = self._model.for_elsewhere(), self._config
            else:
                source, config = stack.enter_context(
                    _source(self._model, self._config, in_pieces=True)
                )
            model = (
                str(source)
                if isinstance(source, Path)
                else [_refer_to_piece(process, piece, blobs) for piece in source]
            )
            weights = {n: self._refer_to_weight(process, n, w, blobs) for n, w in apart.items()}
            header = {"number": number, "model": model, "config": config, "weights": weights}
            reply, _ = process.request({"do": "open", "placed": is_placed, **header}, blobs)
        process.keep(number, self)
        _check_started(
            self._model, self._settings, reply["providers"], self._part, process.printed()
        )
        self.placement = reply["placement"]
        return number

    def _run(self, feeds: Mapping[str, Any], limit: float, process: Process) -> list[Any]:
        session, blobs = self._open(process), list[Any]()
        given = {n: self._refer(process, v, blobs) for n, v in feeds.items() if v is not None}
        numbers = [process.new_number() for _ in self._model.outputs] if self._part else []
        process.runs += 1
        header = {"do": "run", "session": session, "feeds": given, "keep": numbers}
        reply, blobs = process.request(header, blobs, limit)
        results = [from_runtime(program.decode(form, blobs)) for form in reply["results"]]
        for number, result in zip(numbers, results, strict=False):
            if self._is_worth_keeping(result):
                process.keep(number, result)
            else:
                process.drop(number)
        return results

    def _refer_to_weight(
        self, process: Process, name: str, weight: Weight, blobs: list[Any]
    ) -> Any:
        tensor = self._model.initializers[name]
        dtype = dtype_of(tensor.data_type)
        return _refer_to_piece(process, weight, blobs), dtype.str, list(tensor.dims)

    def _refer(self, process: Process, value: Any, blobs: list[Any]) -> dict[str, Any]:
        if self._is_worth_keeping(value):
            return process.refer(value, partial(to_runtime, value), blobs)
        return {"value": program.encode(to_runtime(value), blobs)}

    def _is_worth_keeping(self, value: Any) -> bool:
        """Tell whether the worker should keep a tensor, so that it is not sent again.

        Parts feed each other, so their large tensors are kept. A whole model's inputs are not: they
        may be a buffer that a data loader refills.
        """
        return self._part and isinstance(value, np.ndarray) and value.nbytes > _WORTH_KEEPING


def _refer_to_piece(process: Process, piece: Piece, blobs: list[Any]) -> dict[str, Any]:
    if isinstance(piece, bytes):
        return {"value": program.encode(np.frombuffer(piece, np.uint8), blobs)}
    return process.refer(piece, piece.read, blobs)


def _create_here(model: Model, settings: Settings, config: dict[str, Any], part: bool) -> Session:
    with _source(model, config, in_pieces=False) as (source, config):
        try:
            with ignoring_warnings():
                created = program.create_session(source, config)
        except DivergenceError:
            raise
        except Exception as error:
            raise failures.run_error(settings.provider, str(error)) from error
    _check_started(model, settings, created.get_providers(), part)
    session = LocalSession(created, settings.provider, may_not_end=model.has_loops)
    if _records_placement(settings, config):
        session.placement = program.placement(created)
    return session


def _records_placement(settings: Settings, config: dict[str, Any]) -> bool:
    return settings.provider != CPU and config["options"].get(RECORDS_PLACEMENT) == "1"


def _check_started(
    model: Model, settings: Settings, started: list[str], part: bool, printed: str = ""
) -> None:
    """Count the session, and refuse it if it fell back. Only the runtime's log says why it did."""
    tracker().count_session(settings.label, model.skeleton.graph.node, part=part)
    if settings.provider not in started:
        failures.check_machine(settings.provider, printed)
        raise unusable(settings.provider, "did not start, and the session fell back to the CPU")


def _defaults(model: Model, settings: Settings, part: bool, small: bool) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    if part:
        # Many parts are alive at once: none may hoard memory or keep a core spinning.
        defaults = {"enable_cpu_mem_arena": False, "session.intra_op.allow_spinning": "0"}
        # Without packed weights MatMulNBits takes another kernel, and ignores its accuracy_level.
        needs_packing = any(node.op_type == "MatMulNBits" for node in model.skeleton.graph.node)
        if settings.level == UNOPTIMISED and not needs_packing:
            defaults["session.disable_prepacking"] = "1"
    elif settings.provider != CPU:
        defaults[RECORDS_PLACEMENT] = "1"
    if small:
        defaults["intra_op_num_threads"] = 1
    return defaults


@contextmanager
def _source(
    model: Model, config: dict[str, Any], *, in_pieces: bool
) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Give a model as a path, bytes or pieces, with a config that finds its external data."""
    is_usable = isinstance(model.origin, Path if in_pieces else Path | bytes)
    if is_usable and not model.repeats_names:
        yield model.origin, config
        return
    with ExitStack() as stack:

        def scratch() -> Path:
            return Path(stack.enter_context(temporary_folder()))

        # An old release looks for external data only beside a model's file.
        pieces, folder = model.for_runtime(scratch, point=not is_before(1, 21))
        if folder:
            entry = {"session.model_external_initializers_file_folder_path": str(folder)}
            config = {**config, "options": entry | config["options"]}
        if in_pieces or isinstance(pieces, Path):
            yield pieces, config
        else:
            yield _joined(pieces), config


def _joined(pieces: list[Piece]) -> bytes:
    return b"".join(each if isinstance(each, bytes) else each.read().data for each in pieces)


def to_runtime(value: Any) -> Any:
    """Pack the arrays of ml_dtypes' types, which ONNX Runtime takes and gives only as bytes."""
    if isinstance(value, list):
        return [np.asarray(item, order="C") for item in value]
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.isbuiltin == 1 or not is_packed(value.dtype.name):
        return np.asarray(value, order="C")
    tensor = tensor_of(value)
    return Packed(tensor.data_type, list(value.shape), tensor.raw_data)


def from_runtime(value: Any) -> Any:
    if not isinstance(value, Packed):
        return value
    if 0 in value.shape:
        return np.empty(value.shape, dtype_of(value.element_type))
    tensor = onnx.TensorProto(dims=value.shape, data_type=value.element_type, raw_data=value.data)
    return array_of(tensor)
