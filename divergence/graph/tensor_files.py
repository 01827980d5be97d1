"""What every reader of saved tensors needs. None of them unpickles or evaluates anything."""

import json
import re
import zipfile
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from safetensors import safe_open

from divergence.errors import DivergenceError, first_line
from divergence.graph.arrays import array_of
from divergence.graph.load import LFS_POINTER
from divergence.numerics.dtypes import Array

MAX_BYTES = 16 << 30
_KINDS = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "C": "complex", "BOOL": "bool"}
_IRREGULAR = {"F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn any error from reading `path` into a DivergenceError; each parser has its own types."""
    try:
        yield
    except DivergenceError:
        raise
    except Exception as error:
        if "pickle" in str(error).lower() or "weights_only" in str(error):
            raise DivergenceError(
                f"{path} is damaged or holds Python objects, which are not loaded because that "
                "can run code. "
                "Save plain arrays or tensors, alone or in a tuple or dict."
            ) from error
        raise DivergenceError(f"Cannot read {path}: {first_line(error)}. Save it again.") from error


def refuse_unusable(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(64).startswith(LFS_POINTER):
            raise DivergenceError(f"{path} is a Git LFS pointer. Run `git lfs pull`.")
    size = path.stat().st_size
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
    if size > MAX_BYTES:
        raise DivergenceError(f"{path} holds over 16 GiB. Use a smaller sample.")


def numbered(folder: Path, pattern: str) -> list[Path]:
    found = folder.glob(pattern) if folder.is_dir() else ()
    return sorted(found, key=lambda path: (int(re.sub(r"\D", "", path.name) or 0), path.name))


def visible_files(paths: Iterable[Path], suffixes: Container[str]) -> list[Path]:
    """Return the files with some suffixes, without the `._` ones that macOS adds."""
    files = (each for each in sorted(paths) if each.suffix.lower() in suffixes and each.is_file())
    return [each for each in files if not each.name.startswith("._")]


def safetensors_readers(path: Path) -> dict[str, Callable[[], Array]]:
    """Return a function for each tensor. The library checks the file, but gives numpy no float8."""
    with safe_open(path, "numpy"), path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()

    def read(entry: dict[str, Any]) -> Array:
        first, last = entry["data_offsets"]
        data = np.fromfile(path, np.uint8, last - first, offset=start + first)
        return data.view(_safetensors_type(entry["dtype"])).reshape(entry["shape"])

    return {name: partial(read, each) for name, each in header.items() if name != "__metadata__"}


def _safetensors_type(code: str) -> np.dtype[Any]:
    """Turn a code such as "F32", "BF16" or "F8_E5M2" into the type."""
    kind, bits = re.split(r"(?=\d)|$", code, maxsplit=1)
    return np.dtype(_IRREGULAR.get(code) or _KINDS[kind] + bits.lower())


def tensor_to_array(tensor: onnx.TensorProto, where: Path) -> Array:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise DivergenceError(f"A tensor in {where} points to external data. Save it whole.")
    return array_of(tensor)
