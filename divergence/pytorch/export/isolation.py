"""Runs attempts to export in another process, since an exporter can crash.

A fork is quickest and takes any module, but cannot use a GPU that its parent has used. So a module
on a GPU, and any module where there is no fork, is sent to a new interpreter instead.
"""

import importlib
import io
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, cast

import cloudpickle
import torch

from divergence.backends.ort.worker.program import GREETING, connect, read_message, write_message
from divergence.errors import CrashError, MachineError, exit_reason, first_line
from divergence.files import temporary_folder
from divergence.pytorch.export.attempt import Attempt, Stop, export, uses_dynamo
from divergence.pytorch.fork import can_fork, in_fork
from divergence.pytorch.module import Module
from divergence.pytorch.private import DYNAMO_MODULES
from divergence.pytorch.side import Eager
from divergence.pytorch.signature import Arguments
from divergence.safety import ignoring_warnings, module_command

_FORK_USED_CUDA = "Cannot re-initialize CUDA"
_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}


class Exporter:
    """Exports one module on one sample, in another process if possible.

    `caveat` is a warning for the user if the export had to run in this process.
    """

    def __init__(self, module: Module, call: Arguments) -> None:
        self._module, self._call = module, call
        tensors = [*module.root.parameters(), *module.root.buffers(), *call.leaves().values()]
        devices = {module.device, *(each.device for each in tensors if torch.is_tensor(each))}
        self._forks = can_fork() and devices <= {None, torch.device("cpu")}
        self._child: Any = None
        self.caveat = ""

    def attempt(self, options: Mapping[str, Any], stop: Stop | None = None) -> Attempt:
        """Export the module, or only its forward pass up to `stop`."""
        with temporary_folder() as folder:
            return self._attempt({**options, "f": os.path.join(folder, "model.onnx")}, stop)

    def _attempt(self, options: Mapping[str, Any], stop: Stop | None) -> Attempt:
        if self._forks:
            result = _in_fork(self._module, self._call, options, stop)
            self._forks = _FORK_USED_CUDA not in result.reason  # `forward` itself goes to the GPU
        if not self._forks:
            result = self._in_interpreter(options, stop) or export(
                self._module, self._call, options, stop
            )
        if result.reason.startswith("OutOfMemoryError"):
            raise MachineError(
                f"The export ran out of memory ({result.reason}). It needs room for a second copy "
                "of the module: free the device, or pass the module on the CPU."
            )
        return result

    def close(self) -> None:
        if child := self._child:
            self._child = None
            child.kill()
            with suppress(OSError):
                child.communicate()

    def _in_interpreter(self, options: Mapping[str, Any], stop: Stop | None) -> Attempt | None:
        """Export in a new interpreter. Return None if the module cannot be sent there."""
        if self.caveat:
            return None
        try:
            request = _pickled((dict(options), stop))
            problem = self._start() if self._child is None else ""
        except Exception as error:
            problem = first_line(error, 120)
        if problem:
            self.close()
            if problem.startswith("OutOfMemoryError"):
                return Attempt(problem)
            self.caveat = (
                f"It could not be sent to another process ({problem}), so it was exported in this "
                "one, where a crash would end it."
            )
            return None
        return self._ask(request)

    def _start(self) -> str:
        """Start an interpreter that holds the module; return what went wrong, if anything."""
        module = self._module
        side = Eager(module.root, device=module.device, dtype=module.dtype)
        data = _pickled((side, self._call))
        path = os.pathsep.join(os.path.abspath(each) for each in sys.path)
        self._child = subprocess.Popen(
            module_command(__name__),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # a failing exporter prints its whole graph
            env={**os.environ, "PYTHONPATH": path},
        )
        if GREETING not in iter(self._child.stdout.readline, b""):
            return "a new interpreter did not start"
        return self._ask(data).reason

    def _ask(self, request: bytes) -> Attempt:
        try:
            write_message(self._child.stdin, {}, [request])
            result: Attempt = pickle.loads(read_message(self._child.stdout)[1][0])
        except (EOFError, OSError):
            result = _crashed(exit_reason(self._child.wait()))
            self.close()
        return result


def _crashed(reason: str) -> Attempt:
    return Attempt(f"the exporter crashed its process ({reason})")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also pickles locks and scripted modules, the commonest unpicklable things in a module."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) in _LOCKS:
            return _new_lock, (_LOCKS[type(value)] is threading.RLock,)
        if isinstance(value, torch.jit.ScriptModule):
            saved = io.BytesIO()
            with ignoring_warnings():
                torch.jit.save(value, saved)
            return torch.jit.load, (io.BytesIO(saved.getvalue()),)
        return super().reducer_override(value)


def _new_lock(is_reentrant: bool) -> Any:
    return threading.RLock() if is_reentrant else threading.Lock()


def _pickled(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


def _serve() -> None:
    """Serve export requests; this is the new interpreter's main function.

    The first request is the module, and each later one is an attempt.
    """
    requests: queue.Queue[Any]
    requests, replies = connect()
    try:
        side, call = pickle.loads(requests.get()[1][0])
        module, result = Module(side), Attempt()
    except Exception as error:
        result = Attempt(f"{type(error).__name__}: {first_line(error, 120)}")
    while True:
        write_message(replies, {}, [pickle.dumps(result)])
        result = export(module, call, *pickle.loads(requests.get()[1][0]))


def _in_fork(
    module: Module, call: Arguments, options: Mapping[str, Any], stop: Stop | None
) -> Attempt:
    if uses_dynamo(options):  # once here, rather than for seconds in every child
        for name in DYNAMO_MODULES:
            with suppress(ImportError):
                importlib.import_module(name)
    try:
        return cast("Attempt", in_fork(partial(export, module, call, options, stop)))
    except CrashError as crash:
        return _crashed(str(crash))


if __name__ == "__main__":
    _serve()
