"""Says what was compared, so that a report can be read on its own."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from divergence.comparison.variants import Variant
from divergence.report.text import counted


def model_names(variants: Sequence[Variant]) -> tuple[str, ...]:
    """Return each side's class or file. A folder is shown only to tell two files apart."""
    paths = {each.model.path for each in variants if each.is_graph and each.model.path}
    are_namesakes = len(paths) > len({path.name for path in paths})
    shared = os.path.commonpath(paths) if are_namesakes else None
    names = []
    for each in variants:
        if not each.is_graph:
            names.append(each.module.class_name)
        elif path := each.model.path:
            names.append(path.relative_to(shared).as_posix() if shared else path.name)
        else:
            names.append("an ONNX model in memory")
    return tuple(names)


def input_forms(sample: Any) -> dict[str, str]:
    """Return each input's type and shape by its path, such as `{"x": "float32[1, 3]"}`."""
    return dict(_forms(sample, ""))


def _forms(value: Any, path: str) -> Iterator[tuple[str, str]]:
    is_nest = isinstance(value, list | tuple) and any(map(_is_array_or_nest, value))
    is_spread = isinstance(value, tuple) and not path  # a program's arguments
    if isinstance(value, Mapping) or is_nest or is_spread:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _forms(item, f"{path}.{key}" if path else str(key))
    elif value is not None:
        yield path, _form(value)


def _is_array_or_nest(value: Any) -> bool:
    return hasattr(value, "shape") or isinstance(value, Mapping | list | tuple)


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
    if isinstance(value, list | tuple | bytes):
        return f"{type(value).__name__}[{len(value)}]"
    if hasattr(value, "getbands"):  # a Pillow image
        return f"{value.mode} image of {value.width}x{value.height}"
    return type(value).__name__
