"""Reads inputs as people save them, and saves one. Nothing here unpickles code."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from divergence.backends.feeds import as_array
from divergence.errors import DivergenceError
from divergence.files import atomically
from divergence.graph import polygraphy
from divergence.graph.model import Model
from divergence.graph.tensor_files import (
    numbered,
    reading,
    refuse_unusable,
    safetensors_readers,
    tensor_to_array,
    visible_files,
)


def load(paths: Sequence[str], model: Model, notes: list[str]) -> list[Any]:
    """Return samples. `.npy` files together make one; any other file or folder is one each."""
    named = [path.partition("=") for path in paths if "=" in path and not Path(path).exists()]
    if named:
        if len(named) < len(paths):
            raise DivergenceError("Some --inputs are NAME=FILE and some are not. Name all or none.")
        return _named_samples(named, model, notes)
    files = [each for path in paths for each in _expand(Path(path).expanduser())]
    if any(map(polygraphy.is_polygraphy, files)):
        return [sample for file in files for sample in _polygraphy(file)]
    values = [_read(file, model, notes) for file in files]
    if len(files) > 1 and len(model.inputs) > 1 and all(isinstance(v, np.ndarray) for v in values):
        stems = [file.stem for file in files]
        by_stem = set(stems) == {value.name for value in model.inputs}
        return [dict(zip(stems, values, strict=True)) if by_stem else tuple(values)]
    return values


def save(sample: Any, path: Path) -> None:
    """Write a sample so that `load` gives it back."""
    if not isinstance(sample, Mapping):
        values = sample if isinstance(sample, tuple) else (sample,)
        sample = {f"arr_{at}": value for at, value in enumerate(values)}
    arrays: dict[str, Any] = {}
    for name, value in sample.items():
        array = as_array(name, value, []) if hasattr(value, "shape") else None
        if array is None or array.dtype.kind not in "biufc":
            raise DivergenceError(
                f"An .npz cannot hold input {name!r}, so --save-inputs wrote nothing. Only the "
                "Python API can give you that sample."
            )
        arrays[name] = array
    with atomically(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in arrays.items():  # `np.savez` takes the name "file" for its own argument
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def read_array(path: Path) -> Any:
    with reading(path):
        refuse_unusable(path)
        return _numpy(path)


def for_programs(arguments: Sequence[str]) -> list[Any]:
    """Return one sample for each argument: a file's arrays, or else the text as it was typed."""
    samples = []
    for argument in arguments:
        path = Path(argument)
        if path.suffix.lower() not in _READERS:
            samples.append(argument)
            continue
        with reading(path):
            refuse_unusable(path)
            samples.append(_READERS[path.suffix.lower()](path))
    return samples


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
    """Return the samples in a folder of them, or else the path itself."""
    if not path.is_dir() or any(path.glob("input_*.pb")):
        return [path]
    saved = visible_files(path.iterdir(), _READERS)
    return (
        numbered(path, "test_data_set_*")
        or [e for e in numbered(path, "*") if e in saved]
        or [path]
    )


def _polygraphy(path: Path) -> list[dict[str, Any]]:
    samples = []
    with reading(path):
        for each in polygraphy.iterations(path)[0]:
            samples.append({name: polygraphy.decoded(form, path) for name, form in each.items()})
    return samples


def _read(path: Path, model: Model, notes: list[str]) -> Any:
    if not path.exists():
        raise DivergenceError(f"{path} does not exist. Check the path given to --inputs.")
    if not path.is_dir() and path.suffix.lower() not in _READERS:
        raise DivergenceError(f"Cannot read {path.name}. {_FORMS}")
    with reading(path):
        if path.is_dir():
            return _test_data(path, model)
        refuse_unusable(path)
        return _in_order(_READERS[path.suffix.lower()](path), model, notes)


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
    return {name: read() for name, read in safetensors_readers(path).items()}


_READERS = {
    ".npy": _numpy,
    ".npz": _numpy,
    ".pt": _torch,
    ".pth": _torch,
    ".safetensors": _safetensors,
}
_FORMS = f"Use {', '.join(_READERS)}, Polygraphy's inputs, a test_data_set, or a folder of those."


def _test_data(folder: Path, model: Model) -> Any:
    files = numbered(folder, "input_*.pb")
    if not files:
        raise DivergenceError(f"{folder} holds no sample. {_FORMS}")
    tensors = [onnx.load_tensor(file) for file in files]
    arrays = [tensor_to_array(tensor, folder) for tensor in tensors]
    names = [tensor.name for tensor in tensors]
    is_named = set(names) == {value.name for value in model.inputs}
    return dict(zip(names, arrays, strict=True)) if is_named else tuple(arrays)
