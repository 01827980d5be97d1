"""Finds the module that an exporter fails on, by exporting ever shorter parts of the forward pass.

The parts keep their context: a module that exports well alone can fail after another op has lost
a shape that it needs.
"""

import inspect
import linecache
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import cache
from typing import Any

import onnx
import torch

from divergence.errors import DivergenceError
from divergence.graph.lost_shape import where_lost
from divergence.graph.provenance import place_of
from divergence.program.program import Source
from divergence.progress import tracker
from divergence.pytorch.export.attempt import Attempt, Stop, events, uses_dynamo
from divergence.pytorch.export.isolation import Exporter
from divergence.pytorch.module import Module
from divergence.pytorch.signature import Arguments
from divergence.pytorch.tracing.trace import trace
from divergence.report.report import ExportDiagnosis

_ABOUT_SHAPES = re.compile(r"\b(shape|size|rank|dim\w*|unknown)\b", re.IGNORECASE)


def diagnose(side: Any, inputs: Any, options: dict[str, Any]) -> ExportDiagnosis:
    module = Module(side)
    options.pop("f", None)  # no file of the user's is written
    call = _arguments(module, inputs, options)
    with closing(Exporter(module, call)) as exporter:
        found = _diagnose(exporter, module, call, options)
    return replace(found, explanation=f"{found.explanation} {exporter.caveat}".strip())


def _diagnose(
    exporter: Exporter, module: Module, call: Arguments, options: dict[str, Any]
) -> ExportDiagnosis:
    timeline, outputs = _timeline(module, call)
    tracker().begin("Exporting")
    whole = exporter.attempt(options)
    if not whole.reason:
        return ExportDiagnosis(None, "The export works with these options.")
    tracker().begin("Exporting parts of the forward pass")
    until = _part_exporter(exporter, options, len(timeline), whole)
    first = bisect_left(range(len(timeline)), True, key=lambda stop: until(stop).fails_like(whole))
    name = _running_at(timeline, first)
    kind = type(dict(module.root.named_modules())[name]).__name__
    source = _source(module, call, outputs, name, whole)
    shown, line = repr(name) if name else "The top module", f", at {source}" if source else ""
    words = [
        f"{shown} ({kind}) cannot be exported{line}.",
        f"The reason: {whole.reason.rstrip('.')}.",
    ]
    if first and _ABOUT_SHAPES.search(whole.reason) and until(first - 1).graph:
        words.append(_lost_shape(until(first - 1).graph))
    tracker().begin("Trying other options")
    changes = list(_alternatives(options))
    failed = [each for each in changes if exporter.attempt(_merged(options, each)).reason]
    worked = [each for each in changes if each not in failed]
    words += [_tried("It exports", worked), _tried("It also fails", failed)]
    return ExportDiagnosis(name, " ".join(filter(None, words)), source, tuple(worked))


def _part_exporter(
    exporter: Exporter, options: dict[str, Any], count: int, whole: Attempt
) -> Callable[[int], Attempt]:
    """Return a function that exports the pass up to one of its `count` events."""
    part = cache(lambda stop: exporter.attempt(options, stop))
    # torch.export cannot finish a pass that ends early, so that finds only failures during tracing.
    run_on = bool(count) and not part(Stop(count - 1, False)).fails_like(whole)
    return lambda event: part(Stop(event, run_on and uses_dynamo(options)))


def _tried(outcome: str, changes: list[dict[str, Any]]) -> str:
    listed = [", ".join(f"{key}={value}" for key, value in each.items()) for each in changes]
    return f"{outcome} with {'; with '.join(listed)}." if listed else ""


def _arguments(module: Module, inputs: Any, options: dict[str, Any]) -> Arguments:
    known = inspect.signature(torch.onnx.export).parameters
    if unknown := [key for key in options if key not in known or key in ("model", "args")]:
        raise DivergenceError(
            f"options= has {unknown}, which torch.onnx.export does not take. Remove them."
        )
    if keywords := options.pop("kwargs", None):
        inputs = (*(inputs if isinstance(inputs, tuple) else (inputs,)), dict(keywords))
    return module.bind(inputs, [])


def _timeline(module: Module, call: Arguments) -> tuple[list[tuple[str, bool]], list[str]]:
    timeline: list[tuple[str, bool]] = []
    with events(module.root, lambda name, entering, _: timeline.append((name, entering))):
        return timeline, list(module.run(call))


def _running_at(timeline: list[tuple[str, bool]], event: int) -> str:
    """Return the innermost module whose own code ran just before an event."""
    stack = [""]
    for name, entering in timeline[:event]:
        stack = [*stack, name] if entering else stack[:-1]
    return stack[-1]


def _source(
    module: Module, call: Arguments, outputs: list[str], name: str, failure: Attempt
) -> Source | None:
    """Return the module's line that the exporter's message points to, if it points to one."""
    ops = [
        op for op in trace(module, call, outputs).ops if op.place.module == name and op.place.source
    ]
    words = [
        word.strip("_") for word in re.findall(r"(?:::|aten\.|export of )(\w+)", failure.reason)
    ]
    named = {
        op.place.source
        for op in ops
        if any(word in op.op_type or (op.call and word in op.call.name) for word in words)
    }
    for file, line in reversed(re.findall(r'File "([^"]+)", line (\d+)', failure.details)):
        if any(op.place.source and op.place.source.file == file for op in ops):
            return Source(file, int(line), linecache.getline(file, int(line)).strip())
    found = named or {op.place.source for op in ops}
    return found.pop() if len(found) == 1 else None


def _lost_shape(graph: bytes) -> str:
    found = where_lost(onnx.load_from_string(graph))
    if found is None:
        return ""
    node, before, after = found
    module = place_of(node).module
    inside = f" in {module!r}" if module else ""
    return (
        f"The shape of its input was lost at {node.op_type} {node.name!r}{inside}, where {before} "
        f"becomes {after}."
    )


def _alternatives(options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    dynamo, opset = uses_dynamo(options), options.get("opset_version")
    too_old = not dynamo and (opset or 18) < 18  # for the dynamo exporter
    yield {"dynamo": True, "opset_version": 18} if too_old else {"dynamo": not dynamo}
    newer, older = (23, 18) if dynamo else (20, 17)
    yield {"opset_version": newer if (opset or 20) < newer else older}


def _merged(options: dict[str, Any], change: dict[str, Any]) -> dict[str, Any]:
    merged = options | change
    if not uses_dynamo(merged):
        merged.pop("dynamic_shapes", None)
    return merged
