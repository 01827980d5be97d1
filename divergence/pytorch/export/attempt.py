"""One attempt to export a module, or the start of its forward pass."""

from __future__ import annotations

import functools
import inspect
import io
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from divergence.errors import first_line
from divergence.graph.load import load_model
from divergence.pytorch import tree
from divergence.pytorch.module import Module
from divergence.pytorch.signature import Arguments
from divergence.safety import ignoring_warnings


@dataclass(frozen=True)
class Attempt:
    """The result of one export.

    `reason` is empty if the export worked. `graph` is the result without its weights.
    """

    reason: str = ""
    details: str = ""
    graph: bytes = b""

    def fails_like(self, other: Attempt) -> bool:
        a, b = (re.sub(r"\d+", "", each.reason)[:60] for each in (self, other))
        return a == b


class Stop(NamedTuple):
    """Export only what is computed before event number `event`.

    The pass ends there, or with `run_on` it finishes and the exporter drops the rest as unused.
    """

    event: int
    run_on: bool


class _Stop(BaseException):
    """Ends a forward pass early. No `except Exception` in the model swallows it."""


@contextmanager
def events(root: torch.nn.Module, happened: Callable[[str, bool, Any], None]) -> Iterator[None]:
    """Report each entry into and exit from a submodule, with the values that pass."""
    with ExitStack() as stack:
        for name, each in root.named_modules():
            if name and not isinstance(each, torch.jit.ScriptModule):
                enter = lambda _, *given, name=name: happened(name, True, given)  # noqa: E731
                leave = lambda _, args, result, name=name: happened(name, False, result)  # noqa: E731
                stack.enter_context(each.register_forward_pre_hook(enter, with_kwargs=True))
                stack.enter_context(each.register_forward_hook(leave))
        yield


def uses_dynamo(options: Mapping[str, Any]) -> bool:
    """Tell whether these options select the dynamo exporter, the default from torch 2.9 on."""
    default = inspect.signature(torch.onnx.export).parameters["dynamo"].default
    return bool(options.get("dynamo", default))


def export(
    module: Module, call: Arguments, options: Mapping[str, Any], stop: Stop | None
) -> Attempt:
    """Export the module in this process, or only its forward pass up to `stop`."""
    options, target = dict(options), module.target
    file = options.pop("f")  # the old exporter needs a path to write over 2 GiB
    file = None if uses_dynamo(options) else file
    with ExitStack() as stack:
        fresh, _ = stack.enter_context(module.running(call))
        for guard in (
            torch.enable_grad(),
            ignoring_warnings(),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            stack.enter_context(guard)
        if stop is not None:
            _cut_short(module, stop, options)
        try:
            program = torch.onnx.export(
                target, fresh.args, file, kwargs=fresh.kwargs or None, **options
            )
        except Exception as error:
            return _failure(error)
    if stop is None:
        return Attempt()
    return Attempt(graph=load_model(program or file).skeleton.SerializeToString())


def _cut_short(module: Module, stop: Stop, options: dict[str, Any]) -> None:
    """Replace `forward` by one that ends at `stop`.

    It returns every tensor that has entered or left a submodule so far, so that the exporter drops
    none of them.
    """
    forward = module.target.forward

    @functools.wraps(forward)
    def shortened(*args: Any, **kwargs: Any) -> Any:
        passed: list[list[torch.Tensor]] = []

        def happened(name: str, entering: bool, values: Any) -> None:
            if len(passed) <= stop.event:
                passed.append([v for _, v in tree.leaves(values) if isinstance(v, torch.Tensor)])
            if len(passed) > stop.event and not stop.run_on:
                raise _Stop

        with suppress(_Stop), events(module.root, happened):
            forward(*args, **kwargs)
        return tuple({id(tensor): tensor for each in reversed(passed) for tensor in each}.values())

    module.target.forward = shortened
    outputs = options.pop("output_names", None) or ()
    if axes := options.get("dynamic_axes"):
        options["dynamic_axes"] = {name: each for name, each in axes.items() if name not in outputs}


def _failure(error: BaseException) -> Attempt:
    while error.__cause__:  # the dynamo exporter wraps its reason in general advice
        error = error.__cause__
    details = "".join(traceback.format_exception(error, chain=False))
    reason = re.sub(r"\x1b\[[\d;]*m|\s*\[Caused by.*", "", first_line(error))
    return Attempt(f"{type(error).__name__}: {reason}", details)
