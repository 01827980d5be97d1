"""The worker: opens and runs ONNX Runtime sessions for a caller in another process.

This file is sent to an interpreter as text. So it imports only numpy and the runtime, and keeps to
Python 3.8. The caller imports it too, for the format and for sessions in its own process.

The format, version 1. The worker first writes GREETING on a line of its own; whatever came before
that is ignored. Then each request gets one reply. A message is four bytes of length, a JSON header
of that length, and the raw blobs whose `sizes` the header lists. If the header says `shared`, the
blobs lie end to end in the shared memory instead. The worker keeps sessions, weights and tensors
under numbers that the caller chooses, until a request's `drop` lists them.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import importlib
import itertools
import json
import mmap
import os
import platform
import queue
import re
import signal
import struct
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

GREETING = b"divergence-worker 1\n"

TOO_OLD = "This release of ONNX Runtime is too old"
SHARED_VARIABLE = "DIVERGENCE_SHARED_MEMORY"  # the descriptor, for a worker on this machine
_KEPT_SHARED_BYTES = 512 << 20  # after a larger message, the memory shrinks again
_LENGTH = struct.Struct("<I")
_PACKED_TYPES = ("bfloat16", "float8", "float4", "int4", "int2")
_PR_SET_PDEATHSIG = 1
_VERBOSE = 0


class Packed(NamedTuple):
    """A tensor of a type that numpy lacks, as ONNX stores it."""

    element_type: int
    shape: list[int]
    data: bytes


def is_packed(type_name: str) -> bool:
    return any(part in type_name for part in _PACKED_TYPES)


# The format


class SharedMemory:
    """Memory that holds one message's blobs. Each end uses it only while the other one waits.

    It has a descriptor and no name, so it goes with the last process that holds it.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._mapped = memoryview(b"")

    def write(self, blobs: list[Any]) -> bool:
        """Store the blobs. Return False if the memory is not available; the pipe is then used."""
        size, has = sum(map(len, blobs)), os.fstat(self.descriptor).st_size
        try:
            if not size <= has <= max(size, _KEPT_SHARED_BYTES):
                os.ftruncate(self.descriptor, size)
            memory = self._memory()
        except OSError:
            return False
        for blob in blobs:
            memory[: len(blob)], memory = blob, memory[len(blob) :]
        return True

    def read(self, sizes: list[int]) -> list[Any]:
        import numpy as np

        ends = list(itertools.accumulate(sizes))
        memory = np.frombuffer(self._memory(), np.uint8)
        return [memory[end - size : end].copy() for size, end in zip(sizes, ends)]

    def close(self) -> None:
        self._mapped = memoryview(b"")
        os.close(self.descriptor)

    def _memory(self) -> memoryview:
        size = os.fstat(self.descriptor).st_size
        if len(self._mapped) != size:
            self._mapped = memoryview(mmap.mmap(self.descriptor, size))
        return self._mapped


def write_message(
    stream: IO[bytes], header: dict[str, Any], blobs: list[Any], shared: SharedMemory | None = None
) -> int:
    """Return how many bytes went into the stream."""
    header = {**header, "sizes": [len(blob) for blob in blobs]}
    if shared and any(header["sizes"]) and shared.write(blobs):
        header["shared"], blobs = True, []
    text = json.dumps(header).encode()
    written = sum(stream.write(part) for part in (_LENGTH.pack(len(text)), text, *blobs))
    stream.flush()
    return written


def read_message(
    stream: IO[bytes], shared: SharedMemory | None = None
) -> tuple[dict[str, Any], list[Any]]:
    """Return the next message's header and blobs. Raise EOFError if the other end is gone."""
    (length,) = _LENGTH.unpack(_read(stream, _LENGTH.size))
    header = json.loads(_read(stream, length))
    sizes = header.pop("sizes")
    if header.pop("shared", False) and shared:
        return header, shared.read(sizes)
    return header, [_read(stream, size) for size in sizes]


def _read(stream: Any, size: int) -> bytearray:
    data = bytearray(size)
    if stream.readinto(data) != size:
        raise EOFError
    return data


def encode(value: Any, blobs: list[Any]) -> Any:
    """Describe a value in JSON's types, and append its bytes to `blobs`."""
    import numpy as np

    if value is None:
        return None
    if isinstance(value, Packed):
        blobs.append(value.data)
        return {"element_type": value.element_type, "shape": value.shape, "blob": len(blobs) - 1}
    if isinstance(value, list):
        return {"items": [encode(item, blobs) for item in value]}
    if isinstance(value, dict):
        return {"pairs": [[np.asarray(each).item() for each in pair] for pair in value.items()]}
    if value.dtype.kind in "OUS":
        return {"texts": list(map(str, value.flat)), "shape": value.shape}
    blobs.append(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    return {"dtype": value.dtype.str, "shape": value.shape, "blob": len(blobs) - 1}


def decode(form: Any, blobs: list[Any]) -> Any:
    import numpy as np

    if form is None:
        return None
    if "element_type" in form:
        return Packed(form["element_type"], form["shape"], bytes(blobs[form["blob"]]))
    if "items" in form:
        return [decode(item, blobs) for item in form["items"]]
    if "pairs" in form:
        return dict(form["pairs"])
    if "texts" in form:
        return np.array(form["texts"], object).reshape(form["shape"])
    return np.frombuffer(blobs[form["blob"]], form["dtype"]).reshape(form["shape"])


# Sessions


def session_options(config: dict[str, Any]) -> Any:
    import onnxruntime as ort

    built = ort.SessionOptions()
    for key, value in config["options"].items():
        if "." in key:
            built.add_session_config_entry(key, value)
        else:
            members = getattr(type(getattr(built, key)), "__members__", {})
            setattr(built, key, members.get(value, value))
    built.graph_optimization_level = getattr(ort.GraphOptimizationLevel, config["level"])
    for library in config["libraries"]:
        built.register_custom_ops_library(library)
    return built


def create_session(source: Any, config: dict[str, Any], weights: Any = None) -> Any:
    """Create an InferenceSession from a path or bytes, with the settings in `config`.

    `weights` are the arrays of a model that is too large for protobuf, by name.
    """
    import onnxruntime as ort

    options = session_options(config)
    if weights:
        values = list(map(ort.OrtValue.ortvalue_from_numpy, weights.values()))
        options.add_external_initializers(list(weights), values)
    providers = [tuple(each) for each in config["providers"]]
    return without_fallback(
        source, options, providers=providers, disabled_optimizers=config["disabled"]
    )


def without_fallback(source: Any, options: Any, **arguments: Any) -> Any:
    """Make a session that never turns to the CPU. Before 1.23, `enable_fallback` is ignored."""
    import onnxruntime as ort

    class Session(ort.InferenceSession):  # type: ignore[misc]
        _enable_fallback = property(lambda _: False, lambda _, __: None)

    return Session(source, options, enable_fallback=0, **arguments)


def placement(session: Any) -> list[tuple[str, str, str]] | None:
    """Return each node's provider, op type and name, if this release can tell."""
    if not hasattr(session, "get_provider_graph_assignment_info"):
        return None
    groups = session.get_provider_graph_assignment_info()
    return [(g.ep_name, node.op_type, node.name) for g in groups for node in g.get_nodes()]


def placement_in(log: str) -> list[tuple[str, str, str]] | None:
    """Parse each node's provider, op type and name from a verbose log.

    The log names no node if one provider has them all.
    """
    found, provider = [], ""
    for line in log.splitlines():
        said = line.partition("VerifyEachNodeIsAssignedToAnEp] ")[2]
        heading = re.match(r" (All nodes|Node\(s\)) placed on \[(\w+)\]", said)
        node = re.match(r"  (\S+) \((.*)\)", said)
        if heading:
            provider = heading[2]
            found += [(provider, "", "")] if heading[1] == "All nodes" else []
        elif node:
            found.append((provider, node[1], node[2]))
    return found or None


def run_session(session: Any, feeds: dict[str, Any], options: Any = None) -> list[Any]:
    """Return every output. `run()` alone cannot give the packed types."""
    import onnxruntime as ort

    if len(session.get_providers()) > 1:
        # A captured graph replays on the buffers of its first run, and returns no outputs.
        options = options or ort.RunOptions()
        options.add_run_config_entry("gpu_graph_id", "-1")
    if not hasattr(ort.OrtValue, "tensor_size_in_bytes"):
        _refuse_packed(session)
    feeds = {name: _wrapped(v) if isinstance(v, Packed) else v for name, v in feeds.items()}
    outputs = session.get_outputs()
    packed = [each.name for each in outputs if is_packed(each.type)]
    if not packed:
        return list(session.run(None, feeds, options))
    wrap = ort.OrtValue.ortvalue_from_numpy
    wrapped = {name: wrap(v) if hasattr(v, "dtype") else v for name, v in feeds.items()}
    results = dict(zip(packed, map(_packed, session.run_with_ort_values(packed, wrapped, options))))
    plain = [each.name for each in outputs if each.name not in results]
    if plain:  # sequences and optionals come out of `run()` alone
        results.update(zip(plain, session.run(plain, feeds, options)))
    return [results[each.name] for each in outputs]


def _refuse_packed(session: Any) -> None:
    import onnxruntime as ort

    for each in (*session.get_inputs(), *session.get_outputs()):
        if is_packed(each.type):
            raise RuntimeError(f"{TOO_OLD}: {ort.__version__} has no way to pass a {each.type}")


def _wrapped(value: Packed) -> Any:
    """Return a packed tensor as an OrtValue, by copying its bytes in.

    The runtime's own conversion misreads int4 and strided arrays.
    """
    import onnxruntime as ort

    wrapped = ort.OrtValue.ortvalue_from_shape_and_type(value.shape, value.element_type)
    if value.data:
        ctypes.memmove(wrapped.data_ptr(), value.data, len(value.data))
    return wrapped


def _packed(value: Any) -> Packed:
    is_empty = 0 in value.shape()
    data = b"" if is_empty else ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return Packed(value.element_type(), value.shape(), data)


# Serving


class Server:
    """Each public method is a request. It takes the header's other fields, and gives the reply."""

    def __init__(self) -> None:
        self._kept: dict[int, Any] = {}
        self._received: list[Any] = []
        self._to_send: list[Any] = []

    def answer(self, header: dict[str, Any], blobs: list[Any]) -> tuple[dict[str, Any], list[Any]]:
        for number in header.pop("drop"):
            self._kept.pop(number, None)
        self._received, self._to_send = blobs, []
        try:
            return getattr(self, header.pop("do"))(**header), self._to_send
        except Exception as error:
            return {"error": str(error) or type(error).__name__}, []
        finally:
            self._received, self._to_send = [], []

    def wait(self) -> dict[str, Any]:
        return {}

    def start(
        self,
        path: list[str],
        libraries: list[str],
        preload: bool,
        plugins: dict[str, str],
        environment: dict[str, str],
        warm_up: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Load the libraries, ONNX Runtime and its plugins; reply with its version and providers.

        A plugin is a library's path, or "" for the one in its installed package. `warm_up` is a
        tiny model in hexadecimal, with a config. Loading it sets the device up.
        """
        sys.path[:] = path or sys.path
        os.environ.update(environment)
        _load_libraries(libraries)
        ort = importlib.import_module("onnxruntime")
        if preload and hasattr(ort, "preload_dlls"):
            ort.preload_dlls()
        for name, library in plugins.items():
            found = library or importlib.import_module(f"onnxruntime_ep_{name}").get_library_path()
            ort.register_execution_provider_library(name, found)
        if warm_up:
            with contextlib.suppress(Exception):  # the first real session says what is wrong
                create_session(bytes.fromhex(warm_up["model"]), warm_up["config"])
        machine = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
        providers = ort.get_available_providers()
        return {"version": ort.__version__, "providers": providers, "machine": machine}

    def open(
        self, number: int, model: Any, config: dict[str, Any], placed: bool, weights: dict[str, Any]
    ) -> dict[str, Any]:
        """Create session `number`. `model` is a path, or the pieces of a serialised model."""
        source = model if isinstance(model, str) else b"".join(map(self._value, model))
        arrays = {
            name: self._value(data).view(dtype).reshape(shape)
            for name, (data, dtype, shape) in weights.items()
        }
        import onnxruntime as ort

        if placed and not hasattr(ort.InferenceSession, "get_provider_graph_assignment_info"):
            config["options"]["log_severity_level"] = _VERBOSE
            with _logging() as log:
                session = create_session(source, config, arrays)
            nodes = placement_in(log[0])
        else:
            session = create_session(source, config, arrays)
            nodes = placement(session) if placed else None
        session.weights = arrays  # it may go on using their memory
        self._kept[number] = session
        return {"providers": session.get_providers(), "placement": nodes}

    def log_of(self, model: Any, config: dict[str, Any]) -> dict[str, Any]:
        """Give what the runtime logs while it loads a model. Only that names its passes."""
        with _logging() as log:
            create_session(self._value(model).tobytes(), config)
        return {"log": log[0]}

    def run(self, session: int, feeds: dict[str, Any], keep: list[int]) -> dict[str, Any]:
        """Run a session, and reply with its outputs.

        `keep` numbers the outputs, so that they can be fed later without being sent back.
        """
        values = {name: self._value(each) for name, each in feeds.items()}
        results = run_session(self._kept[session], values)
        self._kept.update(zip(keep, results))
        return {"results": [encode(each, self._to_send) for each in results]}

    def _value(self, reference: dict[str, Any]) -> Any:
        """Return the value that a reference in a request stands for.

        A reference holds a value, or the number of a kept value. With both, the value is kept under
        that number.
        """
        if "value" not in reference:
            return self._kept[reference["number"]]
        value = decode(reference["value"], self._received)
        if "number" in reference:
            self._kept[reference["number"]] = value
        return value


@contextlib.contextmanager
def _logging() -> Iterator[list[str]]:
    """Capture the runtime's log; the yielded list holds it once the block ends.

    All but its verbose and info lines are then printed to stderr too.
    """
    texts: list[str] = []
    with tempfile.TemporaryFile() as log:
        saved = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield texts
        finally:
            os.dup2(saved, 2)
            os.close(saved)
            log.seek(0)
            texts.append(log.read().replace(b"\0", b"").decode(errors="replace"))  # or UTF-16
            print(re.sub(r".*\[[VI]:onnxruntime.*\n", "", texts[0]), file=sys.stderr, flush=True)


def _load_libraries(paths: list[str]) -> None:
    """Load shared libraries, retrying until no more load: one may need a later one in the list."""
    while paths:
        failed = []
        for path in paths:
            try:
                ctypes.CDLL(path)
            except OSError:
                failed.append(path)
        paths = failed if len(failed) < len(paths) else []


def _listen(stream: IO[bytes], shared: SharedMemory | None, requests: queue.Queue[Any]) -> None:
    """Queue incoming requests, and exit the process when the caller closes the stream.

    This runs in a thread, so that the worker ends with its caller even while a kernel hangs.
    """
    try:
        while True:
            requests.put(read_message(stream, shared))
    finally:
        os._exit(0)


def connect(shared: SharedMemory | None = None) -> tuple[queue.Queue[Any], IO[bytes]]:
    """Tie this process to its caller; return the requests as they come, and where replies go."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    faulthandler.enable(os.dup(2))  # through ssh, only this tells a crash from a dropped link
    if sys.platform == "linux":  # also where a fork of the caller still holds the pipe open
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # Replies get a descriptor of their own. All that a library prints goes to stderr.
    sys.stdout.flush()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    # Requests get their own too: on Windows, loading a library waits for any read of stdin.
    stream = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    replies.write(b"\n" + GREETING)
    replies.flush()
    requests: queue.Queue[Any] = queue.Queue()
    threading.Thread(target=_listen, args=(stream, shared, requests), daemon=True).start()
    return requests, replies


def serve(server: Server) -> None:
    descriptor = os.environ.pop(SHARED_VARIABLE, "")
    shared = SharedMemory(int(descriptor)) if descriptor else None
    requests, replies = connect(shared)
    warnings.simplefilter("ignore")
    while True:
        write_message(replies, *server.answer(*requests.get()), shared)


if __name__ == "__main__":
    serve(Server())
