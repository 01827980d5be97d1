"""Runs a function in a fork of this process, which is free to crash."""

import faulthandler
import gc
import os
import pickle
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import Any, NoReturn

import torch

from divergence.errors import CrashError, exit_reason
from divergence.interrupts import deferring_signals
from divergence.progress import tracker
from divergence.safety import ignoring_warnings

_POLL_SECONDS = 0.1


def can_fork() -> bool:
    """Tell whether forking is available and safe.

    On macOS, system libraries that the parent has used may crash in a fork.
    """
    return hasattr(os, "fork") and sys.platform != "darwin"


def in_fork(function: Callable[[], Any], seconds: int = 0) -> Any:
    """Return the function's result, or raise CrashError with what ended the fork.

    It is ended after `seconds`, if those are given: a lock that another thread held stays locked.
    """
    reader, writer = os.pipe()
    child = 0
    try:
        with os.fdopen(reader, "rb") as pipe:
            # An interrupt would land in a fork hook, and leave the lock that it holds locked.
            with deferring_signals(), ignoring_warnings():
                child = os.fork()
                if not child:
                    _run_as_fork(function, reader, writer, seconds)
                os.close(writer)
            while not wait([reader], _POLL_SECONDS):
                tracker().check_time()
            data = pipe.read()
    except BaseException:
        if child:
            os.kill(child, signal.SIGKILL)
        raise
    finally:
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if child else 0
    if code or not data:
        raise CrashError(exit_reason(code))
    return pickle.loads(data)


def _run_as_fork(function: Callable[[], Any], reader: int, writer: int, seconds: int) -> NoReturn:
    try:
        _become_fork(reader, seconds)
        with os.fdopen(writer, "wb") as pipe:
            pipe.write(pickle.dumps(function()))
    finally:
        os._exit(0)


def _become_fork(reader: int, seconds: int) -> None:
    # Freeing one of the parent's dead sessions would wait for threads that a fork does not have.
    gc.freeze()
    os.close(reader)
    faulthandler.disable()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(seconds)
    torch.set_num_threads(1)  # the parent's thread pool does not survive a fork
    # The dynamo exporter saves the random state of any GPU that it sees, and a fork may not.
    for kind in (torch.cuda, torch.xpu, torch.accelerator):
        vars(kind)["is_available"] = lambda: False
    silent = os.open(os.devnull, os.O_WRONLY)
    for stream in (1, 2):  # a failing exporter prints its whole graph
        os.dup2(silent, stream)
