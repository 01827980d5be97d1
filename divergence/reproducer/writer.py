"""Writes a bug report's folder: a small graph, its data, and a script that shows the fault."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from divergence.backends.backend import Backend, run_model, try_loading
from divergence.backends.ort.worker.program import is_packed
from divergence.dialect import without_reproducer
from divergence.errors import DivergenceError, LoadError, first_line
from divergence.files import atomically
from divergence.graph.arrays import tensor_of
from divergence.graph.load import load_model
from divergence.graph.model import Model
from divergence.numerics.compare import compare
from divergence.numerics.dtypes import Array, as_wide, family, is_float
from divergence.numerics.values import scale_of
from divergence.program.program import Feeds
from divergence.rewriter.standalone import standalone

FORMAT = 1
_SHOWN = "FAULT SHOWN"


@dataclass(frozen=True)
class Example:
    model: Model
    feeds: Feeds
    expected: Any
    tolerance: float


def write_reproducer(
    example: Example,
    backend: Backend,
    passes: Sequence[str],
    folder: Path,
    versions: Mapping[str, str],
) -> Path:
    """Write the folder, run its script in a fresh process, and keep it only if the fault shows."""
    if (settings := backend.script_config()) is None:
        raise DivergenceError(
            f"A reproducer cannot run on {backend.label}. "
            "Use values(), or compare against OnnxRuntime or CustomRuntime."
        )
    values = [*example.feeds.values(), example.expected]
    if not all(isinstance(value, np.ndarray) for value in values):
        raise DivergenceError(
            f"This suspect works on sequences, which .npz cannot hold. {without_reproducer()}"
        )
    if os.path.exists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise DivergenceError(f"{folder} exists and is not empty. Give a new folder.")
    config = {
        "format": FORMAT,
        "inputs": list(example.feeds),
        **settings,
        "cured_by_disabling": list(passes),
        "allowed_error": example.tolerance,
        "scale": scale_of(as_wide(example.expected)) if is_float(example.expected) else 0.0,
        "versions": dict(versions),
    }
    with suppress(OSError):  # writing gives the reason
        folder.parent.mkdir(parents=True, exist_ok=True)
    with atomically(folder) as draft:
        _write_and_run(example, config, draft, backend)
    return folder


def _write_and_run(
    example: Example, config: dict[str, Any], folder: Path, backend: Backend
) -> None:
    _write_data(example, folder)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    script = folder / "reproduce.py"
    shutil.copyfile(Path(__file__).with_name("script.py"), script)
    for tidy in (True, False):  # graphsurgeon cannot carry every graph unchanged
        model = standalone(example.model, example.feeds, example.expected, tidy=tidy)
        onnx.save(model, folder / "model.onnx")
        printed = _run_on(backend, example, folder) if backend.is_elsewhere else _run(script)
        if _SHOWN in printed:
            return
    said = first_line(printed.strip().rpartition("\n")[2])
    raise DivergenceError(
        f"The reproducer did not show the fault in a fresh process ({said}). {without_reproducer()}"
    )


def _run(script: Path) -> str:
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    return done.stdout + done.stderr


def _run_on(backend: Backend, example: Example, folder: Path) -> str:
    """Do the script's check from this process, for a remote runtime that it cannot reach."""
    model = load_model(folder / "model.onnx")
    feeds = {name: _storable(value) for name, value in example.feeds.items()}
    (actual,) = run_model(model, try_loading(model, backend, part=True), feeds).values()
    seen = compare(_storable(example.expected), actual)
    is_refused = seen.failure is not None and seen.failure.error is LoadError
    return _SHOWN if seen.error > example.tolerance and not is_refused else seen.describe()


def _write_data(example: Example, folder: Path) -> None:
    # Keys are positions: a name from the model must never become a path.
    named = {f"input_{at}": item for at, item in enumerate(example.feeds.items())}
    named["output_0"] = example.model.outputs[0], example.expected
    data = folder / "test_data_set_0"
    data.mkdir(parents=True)
    archive: dict[str, Any] = {}
    for key, (name, value) in named.items():
        array = _storable(value)
        onnx.save_tensor(tensor_of(array, name), data / f"{key}.pb")
        archive[key] = array.astype(str) if array.dtype == object else array
    np.savez(folder / "data.npz", **archive)


def _storable(value: Array) -> Array:
    """Widen a type that numpy alone cannot hold. The graph casts it back."""
    if not is_packed(value.dtype.name):
        return value
    return value.astype(np.float32 if family(value.dtype) == "float" else np.int32)
