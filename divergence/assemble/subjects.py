"""Says what was compared, so that a report can be read on its own."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from divergence.comparison.variants import Variant
from divergence.report.text import counted
from divergence.safety import attempt

_NESTS = Mapping, list, tuple
_DEEPEST, _WIDEST = 3, 32  # a larger nest is described by its length alone


def model_names(variants: Sequence[Variant]) -> tuple[str, ...]:
    """Return each side's class or file. A folder is shown only to tell two files apart."""
    paths = {each.model.path for each in variants if each.is_graph and each.model.path}
    shown = 1  # how many of a path's last parts
    while len({path.parts[-shown:] for path in paths}) < len(paths):
        shown += 1
    names = []
    for each in variants:
        if not each.is_graph:
            names.append(each.module.class_name)
        elif path := each.model.path:
            names.append(Path(*path.parts[-shown:]).as_posix())
        else:
            names.append("an ONNX model in memory")
    return tuple(names)


def input_forms(sample: Any) -> dict[str, str]:
    """Return each input's type and shape by its path, such as `{"x": "float32[1, 3]"}`."""
    return dict(_forms(sample, ()))


def _forms(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Walk a sample. A program's may be any object, so one that fails to answer gets its type."""
    if items := attempt(lambda: _items(value, len(path))):
        for key, item in items:
            yield from _forms(item, (*path, str(key)))
    elif value is not None:
        yield ".".join(path), attempt(lambda: _form(value)) or type(value).__name__


def _items(value: Any, depth: int) -> list[tuple[Any, Any]]:
    """Return what a nest holds, or nothing if it is better described as a whole."""
    if not isinstance(value, _NESTS) or depth >= _DEEPEST or (depth and len(value) > _WIDEST):
        return []
    if isinstance(value, Mapping):
        return list(value.items())
    are_arguments = isinstance(value, tuple) and not depth
    holds_arrays = any(isinstance(each, _NESTS) or hasattr(each, "dtype") for each in value)
    return (
        list(enumerate(value)) if are_arguments or (holds_arrays and len(value) <= _WIDEST) else []
    )


def _form(value: Any) -> str:
    """Describe one value. Text is only counted, since a prompt may be private."""
    if hasattr(value, "dtype") and isinstance(getattr(value, "shape", None), tuple):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if isinstance(value, os.PathLike) or (isinstance(value, str) and os.path.isfile(value)):
        return Path(value).name
    if isinstance(value, str):
        return f"a text of {counted(len(value), 'character')}"
    if isinstance(value, bool | int | float):
        return repr(value)
    if isinstance(value, (*_NESTS, bytes)):
        return f"{type(value).__name__}[{len(value)}]"
    if hasattr(value, "getbands"):  # a Pillow image
        return f"{value.mode} image of {value.width}x{value.height}"
    return type(value).__name__
