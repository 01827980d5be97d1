"""Reads inputs as people save them. Nothing here unpickles code."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from divergence.errors import DivergenceError
from divergence.graph.model import Model
from divergence.graph.tensor_files import numbered, reading, refuse_unusable, tensor_to_array


def load(paths: Sequence[str], model: Model, notes: list[str]) -> list[Any]:
    """Return samples. `.npy` files together make one; any other file or folder is one each."""
    named = [path.partition("=") for path in paths if "=" in path and not Path(path).exists()]
    if named:
        if len(named) < len(paths):
            raise DivergenceError("Some --inputs are NAME=FILE and some are not. Name all or none.")
        return _named_samples(named, model, notes)
    files = [each for path in paths for each in _expand(Path(path).expanduser())]
    values = [_read(file, model, notes) for file in files]
    if len(files) > 1 and len(model.inputs) > 1 and all(isinstance(v, np.ndarray) for v in values):
        stems = [file.stem for file in files]
        by_stem = set(stems) == {value.name for value in model.inputs}
        return [dict(zip(stems, values, strict=True)) if by_stem else tuple(values)]
    return values


def _named_samples(
    named: Sequence[tuple[str, str, str]], model: Model, notes: list[str]
) -> list[dict[str, Any]]:
    """Return the samples that NAME=FILE arguments make: one for each time that the names occur."""
    files: dict[str, list[Path]] = {}
    for name, _, file in named:
        files.setdefault(name, []).append(Path(file).expanduser())
    counts = {name: len(paths) for name, paths in files.items()}
    if len(set(counts.values())) > 1:
        raise DivergenceError(
            f"--inputs names some inputs more often than others: {counts}. Give each input one "
            "file for every sample."
        )
    samples = []
    for paths in zip(*files.values(), strict=True):
        samples.append({n: _read(path, model, notes) for n, path in zip(files, paths, strict=True)})
    return samples


def _expand(path: Path) -> list[Path]:
    return numbered(path, "test_data_set_*") or [path]


def _read(path: Path, model: Model, notes: list[str]) -> Any:
    if not path.exists():
        raise DivergenceError(f"{path} does not exist. Check the path given to --inputs.")
    readers = dict.fromkeys((".npy", ".npz"), _numpy) | dict.fromkeys((".pt", ".pth"), _torch)
    readers[".safetensors"] = _safetensors
    if not path.is_dir() and path.suffix.lower() not in readers:
        raise DivergenceError(
            f"Cannot read {path.name}. Use {', '.join(readers)} or a test_data_set folder."
        )
    with reading(path):
        if path.is_dir():
            return _test_data(path, model)
        refuse_unusable(path)
        return _in_order(readers[path.suffix.lower()](path), model, notes)


def _in_order(value: Any, model: Model, notes: list[str]) -> Any:
    if isinstance(value, Mapping) and value.keys().isdisjoint(each.name for each in model.inputs):
        for prefix in ("arr_", "input_"):
            keys = [f"{prefix}{at}" for at in range(len(model.inputs))]
            if set(value) - {"output_0"} == set(keys):
                notes.append("The arrays were saved without names, so they were taken in order.")
                return tuple(value[key] for key in keys)
    return value


def _numpy(path: Path) -> Any:
    loaded = np.load(path, allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        return loaded
    with loaded:
        return dict(loaded)


def _torch(path: Path) -> Any:
    try:
        from divergence.pytorch.tensors import load_tensors
    except ImportError as error:
        raise DivergenceError(
            f"Reading {path.name} needs torch. Install it, or save an .npz."
        ) from error
    return load_tensors(path)


def _safetensors(path: Path) -> Any:
    from safetensors.numpy import load_file

    return load_file(path)


def _test_data(folder: Path, model: Model) -> Any:
    files = numbered(folder, "input_*.pb")
    if not files:
        raise DivergenceError(f"{folder} has no input_0.pb. Pass a test_data_set folder or a file.")
    tensors = [onnx.load_tensor(file) for file in files]
    arrays = [tensor_to_array(tensor, folder) for tensor in tensors]
    names = [tensor.name for tensor in tensors]
    is_named = set(names) == {value.name for value in model.inputs}
    return dict(zip(names, arrays, strict=True)) if is_named else tuple(arrays)
