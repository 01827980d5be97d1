"""The workers of one call: started with it, replaced when they die, ended with it."""

import math
import os
import re
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakMethod

from divergence.backends.ort import failures, providers
from divergence.backends.ort.providers import CUDA, NVIDIA, TENSORRT, WEBGPU, short_name
from divergence.backends.ort.worker.host import Host, search_path
from divergence.backends.ort.worker.process import EndedError, Process, RefusedError
from divergence.errors import (
    CrashError,
    DivergenceError,
    HangError,
    MachineError,
    RunError,
    exit_reason,
)
from divergence.graph.one_node import one_node
from divergence.progress import log

TIMEOUT_VARIABLE = "DIVERGENCE_RUN_TIMEOUT"
# A first run compiles kernels and times cuDNN's algorithms; TensorRT may build its engine in it.
_PATIENCE_SECONDS, _BUILDING_SECONDS = 60.0, 3600.0
_SLOWER = 100  # times the CPU's run time is allowed; a software GPU can be nearly that slow
_IMPATIENCE = 6  # after a hang, this divides the wait for the runs that only narrow it down
_KILLED = -getattr(signal, "SIGKILL", 9)
_BY_SIGNAL, _SIGNALS = 128, 64  # a shell exits with the first plus the signal's number

_FAULT_HANDLER = re.compile("Fatal Python error|Windows fatal exception")
_T = TypeVar("_T")
_NVIDIA_LIBRARY = re.compile(
    r"/.*/lib(?:cudart|cublas|cudnn|cufft|curand|nvrtc|nvJitLink|nvinfer|nvonnxparser)[^/]*\.so[.\d]*$",
    re.MULTILINE,
)


class Pool:
    """The worker processes of one public call, one for each host.

    `notes` are for the report. `anchors` are tiny sessions that keep a device initialised.
    """

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.anchors: dict[Host, Any] = {}
        self.cpu_seconds = 0.0  # the longest that a whole model has taken in this process
        self._processes: dict[Host, Process] = {}
        self._hosted: dict[Host, bool] = {}
        self._has_hung = False
        self._closing = ExitStack()

    def process(self, host: Host, **more_setup: Any) -> Process:
        """Return the worker on a host, and start it if it is not running."""
        if host in self._processes and self._processes[host].was_stopped:
            self._end(host)
        if host not in self._processes:
            log.debug("starting a worker for %s", host.name)
            self._processes[host] = Process(host, _setup(host) | more_setup)
        return self._processes[host]

    def start_early(self, host: Host, config: dict[str, Any]) -> None:
        """Let a worker load its libraries, and start CUDA, while this process does other work."""
        model = one_node("Neg", [1]).skeleton.SerializeToString().hex()
        warm_up = {"model": model, "config": config} if host.name == CUDA else None
        with suppress(OSError):  # can_host() gives the reason
            self.process(host, warm_up=warm_up)

    def greeting(self, host: Host) -> dict[str, Any]:
        """Return a worker's runtime version and providers, or raise MachineError quoting it."""
        try:
            process = self.process(host)
            return process.greeting()
        except OSError as error:
            said = str(error)
        except RefusedError as refusal:
            said = failures.plain_message(str(refusal))
        except EndedError as ended:
            said = _last_words(process, ended.code)
        self._end(host)
        raise failures.cannot_start(host, said)

    def can_host(self, host: Host, needed: Iterable[str] = ()) -> bool:
        """Tell whether a worker has this runtime and these providers. If not, say so in a note."""
        if host not in self._hosted and not host.python:
            obstacle = self._obstacle(host, needed)
            self._hosted[host] = not obstacle
            if obstacle:
                self._end(host)
                self.ran_here(short_name(host.name), obstacle)
        return self._hosted.get(host, True)

    def ran_here(self, name: str, reason: str) -> None:
        self.notes.append(
            f"{name} ran in this process, where a crash would end it, because {reason}."
        )

    def time_limit(self, host: Host, *, narrowing: bool) -> float:
        """Return the seconds after which a run counts as hung."""
        may_build = host.name == TENSORRT or host.loader
        patience = _BUILDING_SECONDS if may_build else _PATIENCE_SECONDS
        patience /= _IMPATIENCE if narrowing and self._has_hung else 1
        return _given_timeout() or patience + _SLOWER * self.cpu_seconds

    def attempt(
        self,
        host: Host,
        action: Callable[[Process], _T],
        limit: float = 0,
        doubts: type[RunError] = CrashError,
    ) -> _T:
        """Run `action` in the host's worker. Raise RunError, or MachineError for a machine fault.

        An earlier run may have damaged the worker. So an error of the type `doubts` counts only in
        a fresh worker: after one in a used or killed worker, the action is tried again.
        """
        is_used = self.process(host).runs > 0
        try:
            return self._once(host, action, limit, may_be_killed=True)
        except HangError:
            raise
        except doubts as error:
            if not is_used and not isinstance(error, _KilledError):
                raise
            first = str(error)
        self._end(host)
        result = self._once(host, action, limit, may_be_killed=False)
        self.notes.append(
            f"One {short_name(host.name)} run failed ({first}), and worked when it was "
            "repeated in a fresh process."
        )
        return result

    def flush(self) -> None:
        """Make every worker free the sessions and tensors that are no longer referenced here."""
        for process in self._processes.values():
            process.flush()

    def on_close(self, action: Callable[[], None]) -> None:
        """Call a bound method after the workers have ended, if its object still exists."""
        method = WeakMethod(action)
        self._closing.callback(lambda: (alive := method()) and alive())

    def close(self) -> None:
        with self._closing as stack:  # a second Ctrl-C must not leave other workers running
            while self._processes:
                stack.callback(self._processes.popitem()[1].close)

    def _once(
        self, host: Host, action: Callable[[Process], _T], limit: float, may_be_killed: bool
    ) -> _T:
        self.greeting(host)
        process = self.process(host)
        try:
            return action(process)
        except RefusedError as refusal:
            error = failures.run_error(host.name, str(refusal))
        except EndedError as ended:
            failures.check_machine(host.name, process.printed())
            code = _crash_code(host, process, ended.code) if host.python else ended.code
            if code == _KILLED and not may_be_killed:
                raise failures.killed() from None
            error = self._ending(code, limit)
        if isinstance(error, CrashError):
            self._end(host)
        raise error

    def _ending(self, code: int | None, limit: float) -> RunError:
        if code is None:
            self._has_hung = True
            return HangError(
                f"no result after {limit:.0f} s (if it is only slow, set {TIMEOUT_VARIABLE} to "
                "more seconds)"
            )
        kind = _KilledError if code == _KILLED else CrashError
        return kind(f"the process crashed with {exit_reason(code)}")

    def _obstacle(self, host: Host, needed: Iterable[str]) -> str:
        try:
            greeting = self.greeting(host)
        except MachineError as error:
            return str(error)
        if not host.loader and greeting["version"] != providers.runtime().__version__:
            return f"a new process gets ONNX Runtime {greeting['version']}"
        is_there = all(name in greeting["providers"] for name in needed)
        return "" if is_there else "a worker process lacks the plugin that you registered"

    def _end(self, host: Host) -> None:
        self.anchors.pop(host, None)
        if process := self._processes.pop(host, None):
            process.close()


class _KilledError(CrashError):
    """Something outside stopped the worker. No kernel does that, so it is tried again."""


def _crash_code(host: Host, process: Process, code: int | None) -> int | None:
    """Return a remote worker's exit code (negative for a signal), or None if it hung.

    If there is no sign of a crash, the link was lost: raise MachineError, so that no node is
    blamed.
    """
    if code is None or code < 0:
        return code
    if _BY_SIGNAL < code <= _BY_SIGNAL + _SIGNALS:
        return _BY_SIGNAL - code
    if _FAULT_HANDLER.search(process.printed()):
        return code
    raise failures.link_lost(host, _last_words(process, code))


def _last_words(process: Process, code: int | None) -> str:
    printed = re.sub(r">>> |^Python \d.*|^Type \"help.*", "", process.printed(), flags=re.MULTILINE)
    lines = printed.strip().splitlines()
    silent = "it did not answer" if code is None else f"it ended with {exit_reason(code)}"
    return lines[-1].strip() if lines else silent


def _given_timeout() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE, "")
    with suppress(ValueError):
        if not text or 0 < float(text) < math.inf:
            return min(float(text or 0), 1e6)  # a timer overflows on more
    raise DivergenceError(f"{TIMEOUT_VARIABLE}={text!r} is not usable. Give a number of seconds.")


_current: ContextVar[Pool] = ContextVar("pool")


def pool() -> Pool:
    """Return the pool of the call that is running."""
    return _current.get()


@contextmanager
def workers() -> Iterator[Pool]:
    """Device sessions can be opened inside this. No worker outlives it."""
    current = Pool()
    token = _current.set(current)
    try:
        yield current
    finally:
        _current.reset(token)
        current.close()


def _setup(host: Host) -> dict[str, Any]:
    """Return what a worker must load to be the runtime that was asked for."""
    if host.loader:
        return {}
    is_here, plugins = not host.python, {}
    if host.name == WEBGPU and (not is_here or providers.webgpu_library()):
        plugins["webgpu"] = providers.webgpu_library() if is_here else ""
    return {
        "path": search_path() if is_here else [],
        "libraries": _loaded_libraries() if host.name in NVIDIA and is_here else [],
        "preload": host.name in NVIDIA,
        "plugins": plugins,
        "environment": dict(host.environment),  # ssh does not pass it on
    }


def _loaded_libraries() -> list[str]:
    """Return the NVIDIA libraries that torch, tensorrt or the user have loaded, from anywhere.

    Only Linux lists them. On Windows `preload_dlls` finds torch's own.
    """
    try:
        mapped = Path("/proc/self/maps").read_text(errors="surrogateescape")
    except OSError:
        return []
    return list(dict.fromkeys(_NVIDIA_LIBRARY.findall(mapped)))
