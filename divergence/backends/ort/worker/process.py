"""The caller's end of one worker process."""

import ctypes
import itertools
import math
import os
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, cast

from divergence.backends.ort.worker import program
from divergence.backends.ort.worker.host import Host
from divergence.errors import OutOfTime, cannot_write
from divergence.progress import log, tracker

_LOG_BYTES = 4000
_EXIT_SECONDS = 5
_CLOSE_ON_EXEC = 1
_GREETING_SECONDS = 120  # for another machine, whose ssh may ask for a password first

Reply = tuple[dict[str, Any], list[Any]]


class EndedError(Exception):
    """The worker is gone. `code` is its exit code, or None if it was stopped for hanging."""

    def __init__(self, code: int | None) -> None:
        self.code = code


class RefusedError(Exception):
    """The worker answered with an error."""


class Process:
    """One worker process. It initialises in the background; `greeting()` waits for that."""

    def __init__(self, host: Host, setup: dict[str, Any]) -> None:
        try:
            self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed in close()
        except OSError as error:
            raise cannot_write("a temporary file", error) from error
        self._shared = None if host.python else shared_memory()
        descriptors = [self._shared.descriptor] if self._shared else []
        try:
            self._child = subprocess.Popen(
                host.command(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=host.variables() | {program.SHARED_VARIABLE: str(*descriptors)},
                pass_fds=descriptors,
            )
        except BaseException:
            self._close_shared()
            raise
        self._requests = cast("IO[bytes]", self._child.stdin)
        self._replies = cast("IO[bytes]", self._child.stdout)
        self._numbers = itertools.count()
        self._kept: dict[int, tuple[int, weakref.ref[Any]]] = {}
        self._dropped: list[int] = []
        self._greeting: dict[str, Any] | None = None
        self._log_start = 0
        self.was_stopped = False
        self.runs = self.bytes_sent = 0
        self._start: dict[str, Any] | None = {"do": "start", "drop": [], **setup}
        self._loader = [host.loader] if host.loader else []
        with suppress(OSError):  # greeting() reports a worker that died early
            self._requests.write(host.first_line())
            self._requests.flush()
        # An interactive interpreter reads ahead, and would take the start request for more code.
        if not host.python and not host.loader:
            self._send_start()

    def greeting(self) -> dict[str, Any]:
        """Return the runtime's version and providers."""
        if self._greeting is None:
            with self._within(_GREETING_SECONDS):
                if program.GREETING not in iter(self._replies.readline, b""):
                    raise self._ended()
            self._send_start()
            with self._within(math.inf):  # it loads its libraries, or the user's function
                self._greeting = self._reply()[0]
        return self._greeting

    def request(self, header: dict[str, Any], blobs: list[Any], limit: float = math.inf) -> Reply:
        """Send a request and wait for its reply, for at most `limit` seconds."""
        tracker().check_time()
        self.greeting()
        self._log_start = os.fstat(self._log.fileno()).st_size
        dropped = [self._dropped.pop() for _ in range(len(self._dropped))]
        with self._within(math.inf), suppress(OSError):  # reading the reply tells why
            header = {**header, "drop": dropped}
            self.bytes_sent += program.write_message(self._requests, header, blobs, self._shared)
        with self._within(limit):
            return self._reply()

    def flush(self) -> None:
        """Have the worker free, now, what the caller has let go of."""
        if self._dropped and not self.was_stopped:
            with suppress(EndedError):
                self.request({"do": "wait"}, [])

    def new_number(self) -> int:
        return next(self._numbers)

    def number_of(self, owner: object) -> int | None:
        """Return the number under which the worker keeps an object's counterpart, if it does."""
        return self._kept[id(owner)][0] if id(owner) in self._kept else None

    def keep(self, number: int, owner: object) -> None:
        """Leave something in the worker for as long as `owner` lives here."""
        key = id(owner)

        def forget(_: object) -> None:
            self._kept.pop(key, None)
            self.drop(number)

        self._kept[key] = number, weakref.ref(owner, forget)

    def drop(self, number: int) -> None:
        self._dropped.append(number)

    def refer(self, owner: object, value: Callable[[], Any], blobs: list[Any]) -> dict[str, Any]:
        """Return a reference to a value that is sent only the first time."""
        if (number := self.number_of(owner)) is not None:
            return {"number": number}
        reference = {"number": self.new_number(), "value": program.encode(value(), blobs)}
        self.keep(reference["number"], owner)
        return reference

    def printed(self) -> str:
        """Return the end of what the worker has printed since its last request."""
        size = os.fstat(self._log.fileno()).st_size
        self._log.seek(max(self._log_start, size - _LOG_BYTES))
        return self._log.read().replace(b"\0", b"").decode(errors="replace")  # UTF-16 on Windows

    def close(self) -> None:
        log.debug("worker ends; %d bytes were sent through its pipe", self.bytes_sent)
        self._child.kill()
        self._child.wait()
        self._kept.clear()
        for stream in (self._requests, self._replies, self._log):
            with suppress(OSError):
                stream.close()
        self._close_shared()

    def _close_shared(self) -> None:
        shared, self._shared = self._shared, None
        if shared:
            shared.close()

    def _send_start(self) -> None:
        if start := self._start:
            self._start = None
            with suppress(OSError):
                program.write_message(self._requests, start, self._loader)

    @contextmanager
    def _within(self, limit: float) -> Iterator[None]:
        """Stop the worker after `limit` seconds. Raise OutOfTime if `time_limit` passes first."""
        seconds = min(limit, tracker().seconds_left)
        timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), self._stop)
        timer.daemon = True
        try:
            if seconds < math.inf:
                timer.start()
            yield
        except EndedError:
            if self.was_stopped and seconds < limit:
                raise OutOfTime from None
            raise
        finally:
            timer.cancel()

    def _reply(self) -> Reply:
        try:
            header, blobs = program.read_message(self._replies, self._shared)
        except (EOFError, OSError):
            raise self._ended() from None
        if "error" in header:
            raise RefusedError(header["error"])
        return header, blobs

    def _stop(self) -> None:
        self.was_stopped = True
        self._child.kill()

    def _ended(self) -> EndedError:
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(_EXIT_SECONDS)
        return EndedError(None if self.was_stopped else self._child.returncode or 0)


def shared_memory() -> program.SharedMemory | None:
    """Return memory without a name, which needs no cleaning up after a kill. Only Linux has it.

    conda's Python is built without `os.memfd_create`, so the C library is asked.
    """
    create = getattr(ctypes.CDLL(None), "memfd_create", None) if sys.platform == "linux" else None
    descriptor = create(b"divergence", _CLOSE_ON_EXEC) if create else -1
    return program.SharedMemory(descriptor) if descriptor >= 0 else None
