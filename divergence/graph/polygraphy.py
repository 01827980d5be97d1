"""Reads the JSON that Polygraphy saves: one file, or a folder with a file for each iteration."""

import base64
import io
import json
from pathlib import Path
from typing import Any

import numpy as np

from divergence.dialect import option
from divergence.errors import DivergenceError
from divergence.graph.tensor_files import numbered, reading
from divergence.numerics.dtypes import Array

Iteration = dict[str, Any]  # each value by name, for `decoded`


def is_polygraphy(path: Path) -> bool:
    if path.is_dir():
        return any(map(is_polygraphy, _files(path)[:1]))
    is_json = path.suffix.lower() == ".json" and path.is_file()
    return is_json and b'"polygraphy_class"' in path.read_bytes()


def iterations(path: Path, runner: str | None = None) -> tuple[list[Iteration], str]:
    """Return what `--save-inputs` or `--save-outputs` wrote, and the runner that gave it."""
    runners: dict[str, list[Iteration]] = {}
    for file in _files(path) if path.is_dir() else [path]:
        with reading(file):
            for name, runs in _runs(file):
                runners.setdefault(name, []).extend(runs)
    if runner not in runners and (runner or len(runners) != 1):
        raise DivergenceError(
            f"{path} holds the runners {list(runners)}. Choose one with {option('runner')}."
        )
    runner = runner or next(iter(runners))
    return runners[runner], runner


def decoded(form: dict[str, Any], path: Path) -> Array:
    if "array" not in (form := form.get("values", form)):
        raise DivergenceError(
            f"{path} holds torch tensors, which are not loaded because that can run code. Save "
            "numpy arrays."
        )
    return np.asarray(np.load(io.BytesIO(base64.b64decode(form["array"])), allow_pickle=False))


def _files(folder: Path) -> list[Path]:
    return [each for each in numbered(folder, "*.json") if each.stem.isdigit()]


def _runs(file: Path) -> list[tuple[str, list[Iteration]]]:
    """Return each runner's iterations. Inputs have no runner."""
    if not is_polygraphy(file):
        raise DivergenceError(
            f"{file} is not Polygraphy's. Pass what its --save-inputs or --save-outputs wrote."
        )
    data = json.loads(file.read_bytes())
    if isinstance(data, list):
        return [("", data)]
    if data.get("polygraphy_class") != "RunResults":
        return [("", [data])]
    return [(name, [each["outputs"] for each in runs]) for name, runs in data["lst"]]
