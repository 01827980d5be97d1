"""Runs a side, and saves its values as a recording."""

import platform
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from divergence.backends.backend import run_model, try_loading
from divergence.backends.program import OnnxProgram
from divergence.backends.recording import archive
from divergence.backends.side import GraphSide
from divergence.comparison.pairing.binder import TwoGraphs
from divergence.errors import DivergenceError
from divergence.files import refuse_folder, refuse_same
from divergence.numerics.compare import Failure
from divergence.numerics.dtypes import Array
from divergence.report.text import listed
from divergence.rewriter.promote import promote


def record_side(
    side: GraphSide, sample: Any, path: Path, names: Iterable[str] | None, notes: list[str]
) -> None:
    """Run a side on one sample, and save its inputs, inner values and outputs to `path`.

    Exposing a value blocks its fusion, so the outputs are also saved from an unmodified run.
    """
    refuse_same(path, side.model.files)
    _refuse_other_file(path)
    feeds = TwoGraphs(side.model, side.model).bind(sample, notes).given[0]
    side.prepare(None)
    side.check_on(feeds)
    untouched = run_model(side, side.load().runner, feeds)
    if failure := next((each for each in untouched.values() if isinstance(each, Failure)), None):
        raise DivergenceError(
            f"{side.backend.label} raised, so there is nothing to record: {failure.message}"
        )
    untouched = {name: np.array(value) for name, value in _tensors(untouched, notes).items()}
    inner = _inner_values(side, feeds, names, notes)
    values = _tensors({**feeds, **untouched, **inner}, notes)
    precision = side.backend.precision or ("tf32" if side.without_tf32() else None)
    origin = f"{side.backend.label}, {_machine(side)}"
    parts = {"values": values, "untouched": untouched}
    archive.write(path, side.model, parts, precision=precision, origin=origin, notes=notes)


def _refuse_other_file(path: Path) -> None:
    """Raise unless a path is free, or holds an earlier recording or an empty file."""
    refuse_folder(path)
    if path.is_file() and path.stat().st_size and not archive.is_archive(path):
        raise DivergenceError(
            f"{path} exists and is no recording, so it will not be overwritten. Use a new name."
        )


def _inner_values(
    side: GraphSide, feeds: dict[str, Any], names: Iterable[str] | None, notes: list[str]
) -> dict[str, Any]:
    if names is None:
        program = OnnxProgram(side.model, side.backend, feeds, side.model.outputs)
        names = [name for node in program.without_constants(program.live) for name in node.outputs]
    exposed = promote(side.model, names)
    results = run_model(exposed, try_loading(exposed, side.backend, part=True), feeds)
    if isinstance(failure := results[exposed.outputs[0]], Failure):
        notes.append(f"It failed with its inner values exposed, so it has none: {failure.message}")
        return {}
    return results


def _tensors(values: dict[str, Any], notes: list[str]) -> dict[str, Array]:
    if others := [repr(name) for name, v in values.items() if not isinstance(v, np.ndarray)]:
        notes.append(f"Only tensors are recorded, which leaves out {listed(others, 4)}.")
    return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}


def _machine(side: GraphSide) -> str:
    runtime = None if side.backend.is_elsewhere else sys.modules.get("onnxruntime")
    version = f"version {runtime.__version__} " if runtime else ""
    return f"{version}recorded from {platform.system()} {platform.machine()}"
