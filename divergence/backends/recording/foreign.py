"""Reads the values that other programs save."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import onnx

from divergence.backends.feeds import as_array
from divergence.backends.recording import archive
from divergence.backends.recording.open_file import OpenFile
from divergence.backends.recording.values import Recorded
from divergence.errors import DivergenceError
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
from divergence.numerics.dtypes import Array

_FORMS = (
    "A recording is what `record` wrote, named arrays (as in an .npz or a .safetensors), what "
    "Polygraphy saved, a test_data_set folder, or a folder of <name>.bin or <name>.npy files."
)
_RAW = (".bin", ".raw")


def from_mapping(values: Mapping[Any, Any]) -> Recorded:
    return Recorded({str(name): partial(as_array, name, v, []) for name, v in values.items()})


def from_path(path: Path, model: Model, runner: str | None) -> Recorded:
    if not path.exists():
        raise DivergenceError(f"{path} does not exist. {_FORMS}")
    with reading(path):
        if path.is_dir() and not polygraphy.is_polygraphy(path):
            return _folder(path, model)
        if path.is_file() and archive.is_archive(path):
            return archive.read(path, model)
        recorded = _polygraphy(path, runner) if path.is_dir() else _file(path, runner)
    return replace(recorded, files=dict.fromkeys(recorded.readers, path))


def _file(path: Path, runner: str | None) -> Recorded:
    refuse_unusable(path)
    suffix = path.suffix.lower()
    if suffix == ".json":
        return _polygraphy(path, runner)
    if suffix == ".safetensors":
        return Recorded({n: _lazily(path, read) for n, read in safetensors_readers(path).items()})
    if suffix == ".npz":
        return _npz(path)
    raise DivergenceError(f"{path} is no recording. {_FORMS}")


def _lazily(path: Path, read: Callable[..., Array], *arguments: Any) -> Callable[[], Array]:
    def reader() -> Array:
        with reading(path):
            return read(*arguments)

    return reader


def _npz(path: Path) -> Recorded:
    file = OpenFile(path, partial(np.load, allow_pickle=False))

    def read(name: str) -> Array:
        return np.asarray(file.get()[name])

    return Recorded({name: _lazily(path, read, name) for name in file.get().files})


def _polygraphy(path: Path, runner: str | None) -> Recorded:
    runs, runner = polygraphy.iterations(path, runner)
    readers = {n: _lazily(path, polygraphy.decoded, form, path) for n, form in runs[0].items()}
    note = f"{path.name} holds {len(runs)} iterations; the first was used."
    return Recorded(readers, origin=runner, notes=(note,) if len(runs) > 1 else ())


def _folder(folder: Path, model: Model) -> Recorded:
    """Read a folder that has a file for each value."""
    if len(sets := numbered(folder, "test_data_set_*")) > 1:
        raise DivergenceError(
            f"{folder} holds {len(sets)} test_data_set folders. Pass one of them."
        )
    folder = sets[0] if sets else folder
    files: dict[str, Path] = {}
    for name, file in [*_test_data(folder, model), *_named_files(folder, model)]:
        if name in files:
            raise DivergenceError(
                f"Both {files[name]} and {file} stand for the value {name!r}. Remove the one that "
                "is not of this run."
            )
        files[name] = file
    if not files:
        raise DivergenceError(f"{folder} holds no .pb, .bin or .npy file. {_FORMS}")
    readers = {name: _lazily(file, _read_value, file) for name, file in files.items()}
    raw = {name for name, file in files.items() if file.suffix.lower() in _RAW}
    return Recorded(readers, files=files, raw=raw)


def _read_value(file: Path) -> Array:
    suffix = file.suffix.lower()
    if suffix == ".pb":
        return tensor_to_array(onnx.load_tensor(file), file.parent)
    refuse_unusable(file)
    return np.fromfile(file, np.uint8) if suffix in _RAW else np.asarray(np.load(file))


def _test_data(folder: Path, model: Model) -> Iterator[tuple[str, Path]]:
    for kind, names in (("input", [each.name for each in model.inputs]), ("output", model.outputs)):
        for file in numbered(folder, f"{kind}_*.pb"):
            at = int(re.sub(r"\D", "", file.stem) or 0)
            in_order = names[at] if at < len(names) else file.stem
            yield onnx.load_tensor(file).name or in_order, file


def _named_files(folder: Path, model: Model) -> Iterator[tuple[str, Path]]:
    names = _by_file_name(model)
    for file in visible_files(folder.rglob("*"), (*_RAW, ".npy")):
        stem = unquote(file.relative_to(folder).with_suffix("").as_posix())
        yield names.get(stem) or names.get(_as_file_name(stem), stem), file


def _by_file_name(model: Model) -> dict[str, str]:
    """Map possible file names to the model's value names.

    Other programs replace the slashes and colons in a value's name when they save it.
    """
    names = [*(each.name for each in model.inputs), *(n for op in model.nodes for n in op.outputs)]
    counts = Counter(map(_as_file_name, names))
    plain = {_as_file_name(name): name for name in names if counts[_as_file_name(name)] == 1}
    return plain | {name: name for name in names}


def _as_file_name(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name).strip("_")
