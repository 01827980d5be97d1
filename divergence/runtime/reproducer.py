"""Writes a bug report's folder: a small graph, its data, and a script that shows the fault."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from divergence.errors import DivergenceError, cannot_write, first_line
from divergence.graph.model import Model
from divergence.graph.standalone import standalone
from divergence.numerics.dtypes import Array, family, is_float, widen
from divergence.numerics.values import scale_of
from divergence.runtime.backend import Backend, Ort
from divergence.runtime.values import is_exotic

FORMAT = 1
_SHOWN = "FAULT SHOWN"


@dataclass(frozen=True)
class Example:
    model: Model
    feeds: Mapping[str, Any]
    expected: Any
    allowed: float
    optimizers: tuple[str, ...]


def write_reproducer(
    example: Example, backend: Backend, folder: Path, versions: Mapping[str, str]
) -> Path:
    """Write the folder, run its script in a fresh process, and keep it only if the fault shows."""
    if not isinstance(backend, Ort):
        raise DivergenceError(
            "A reproducer runs on ONNX Runtime. Compare against OnnxRuntime(model)."
        )
    values = [*example.feeds.values(), example.expected]
    if not all(isinstance(value, np.ndarray) for value in values):
        raise DivergenceError(
            "This suspect works on sequences, which .npz cannot hold. Use values()."
        )
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise DivergenceError(f"{folder} exists and is not empty. Give a new folder.")
    existed = folder.exists()
    try:
        _write_and_run(example, backend, folder, versions)
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)
        if existed:
            folder.mkdir(exist_ok=True)
        if isinstance(error, OSError):
            raise cannot_write(folder, error) from error
        raise
    return folder


def _write_and_run(
    example: Example, backend: Ort, folder: Path, versions: Mapping[str, str]
) -> None:
    _write_data(example, folder)
    (folder / "config.json").write_text(json.dumps(_config(example, backend, versions), indent=2))
    script = folder / "reproduce.py"
    shutil.copyfile(Path(__file__).with_name("reproducer_script.py"), script)
    for tidy in (True, False):  # graphsurgeon cannot carry every graph unchanged
        model = standalone(example.model, example.feeds, example.expected, tidy=tidy)
        onnx.save(model, folder / "model.onnx")
        done = subprocess.run([sys.executable, script], capture_output=True, text=True)
        if _SHOWN in done.stdout:
            return
    said = first_line((done.stdout + done.stderr).strip().rpartition("\n")[2])
    raise DivergenceError(
        f"The reproducer did not show the fault in a fresh process ({said}). Use values()."
    )


def _write_data(example: Example, folder: Path) -> None:
    # Keys are positions: a name from the model must never become a path.
    named = {f"input_{at}": item for at, item in enumerate(example.feeds.items())}
    named["output_0"] = example.model.outputs[0], example.expected
    data = folder / "test_data_set_0"
    data.mkdir(parents=True)
    archive: dict[str, Any] = {}
    for key, (name, value) in named.items():
        array = _storable(value)
        onnx.save_tensor(numpy_helper.from_array(array, name), data / f"{key}.pb")
        archive[key] = array.astype(str) if array.dtype == object else array
    np.savez(folder / "data.npz", **archive)


def _storable(value: Array) -> Array:
    """Types that numpy alone cannot hold are stored wider, and cast inside the graph."""
    if not is_exotic(value.dtype.name):
        return value
    return value.astype(np.float32 if family(value.dtype) == "float" else np.int32)


def _config(example: Example, backend: Ort, versions: Mapping[str, str]) -> dict[str, Any]:
    settings = backend.settings
    return {
        "format": FORMAT,
        "inputs": list(example.feeds),
        "providers": [[name, dict(options)] for name, options in settings.providers],
        "optimization_level": settings.level,
        "session_options": {k: getattr(v, "name", v) for k, v in settings.options.items()},
        "disabled_optimizers": list(settings.disabled),
        "custom_op_libraries": list(settings.libraries),
        "cured_by_disabling": list(example.optimizers),
        "allowed_error": example.allowed,
        "scale": scale_of(widen(example.expected)) if is_float(example.expected) else 0.0,
        "versions": dict(versions),
    }
