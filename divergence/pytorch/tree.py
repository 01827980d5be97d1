"""Flattens the nested arguments and results of a forward pass, as the exporters do."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from typing import Any

import numpy as np
import torch

from divergence.errors import DivergenceError

MAX_DEPTH = 64
_NO_DATA = sys.stdlib_module_names - {"__main__", "types", "argparse"}
_SCALARS = (bool, int, float, complex, np.generic)


def leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield each tensor, array and number under its dotted path. None and strings are skipped."""
    _check_depth(len(path))
    if is_numeric(value):
        yield ".".join(path), value
    else:
        for key, child in _children(value) or ():
            yield from leaves(child, (*path, str(key)))


def is_numeric(value: Any) -> bool:
    return isinstance(value, (torch.Tensor, np.ndarray, *_SCALARS))


def output_leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield every part of a result but None, so that nothing is passed over.

    Any object gives the tensors that it holds. One that holds none is yielded as it is.
    """
    _check_depth(len(path))
    children = _children(value)
    if children is not None:
        for key, child in children:
            yield from output_leaves(child, (*path, str(key)))
    elif held := _tensors_in(value, path):
        yield from held
    elif isinstance(value, Enum | torch.dtype | torch.device):
        yield ".".join(path), str(value)
    elif value is not None:
        yield ".".join(path), value


def _tensors_in(value: Any, path: tuple[str, ...]) -> list[tuple[str, Any]]:
    if is_numeric(value) or not is_plain_object(value):
        return []
    found = leaves(vars(value), path)
    return [(name, leaf) for name, leaf in found if isinstance(leaf, torch.Tensor | np.ndarray)]


def is_plain_object(value: Any) -> bool:
    """Tell whether a value is an object of the user's that may hold data, such as a cache."""
    is_standard = type(value).__module__.partition(".")[0] in _NO_DATA
    return hasattr(value, "__dict__") and not (
        callable(value) or is_standard or isinstance(value, Enum)
    )


def _children(value: Any) -> Any:
    """Return a container's items with their keys, or None if the value is no container."""
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple):
        return zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    # Hugging Face caches are plain objects that hold a key and a value for each layer.
    if hasattr(value, "self_attention_cache"):
        return [("self", value.self_attention_cache), ("cross", value.cross_attention_cache)]
    if isinstance(getattr(value, "layers", None), list) and hasattr(value, "get_seq_length"):
        return enumerate(map(_cache_layer, value.layers))
    return None


def _cache_layer(layer: Any) -> dict[str, Any]:
    """Return a layer's keys and values. Before its first step it may hold shapeless stand-ins."""
    held = {"key": layer.keys, "value": layer.values}
    return {name: each for name, each in held.items() if each is not None and each.ndim > 1}


def rebuild(value: Any, convert: Callable[[Any], Any], depth: int = 0) -> Any:
    """Copy a structure with each tensor and array converted, so that a run cannot change it."""
    _check_depth(depth)
    if isinstance(value, torch.Tensor | np.ndarray):
        return convert(value)
    if isinstance(value, list | tuple):
        items = [rebuild(item, convert, depth + 1) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if type(value) is dict:
        return {key: rebuild(item, convert, depth + 1) for key, item in value.items()}
    inner = [leaf for _, leaf in leaves(value) if isinstance(leaf, torch.Tensor | np.ndarray)]
    if inner:
        return copy.deepcopy(value, {id(leaf): convert(leaf) for leaf in inner})
    # What holds no tensor yet, such as a new cache or a generator, can be changed all the same.
    if is_plain_object(value) or isinstance(
        value, dict | set | torch.Generator | np.random.Generator
    ):
        with suppress(Exception):  # such as a handle to a file, which a run cannot share otherwise
            return copy.deepcopy(value)
    return value


def with_leaves(value: Any, convert: Callable[[Any], Any], identities: Collection[int]) -> Any:
    """Convert the tensors that have these identities. Only what holds one is copied."""
    held = {id(leaf): leaf for _, leaf in output_leaves(value)}
    if held.keys().isdisjoint(identities):
        return value
    if isinstance(value, torch.Tensor | np.ndarray):
        return convert(value)
    if isinstance(value, list | tuple):
        items = [with_leaves(item, convert, identities) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        changed = copy.copy(value)
        for key, item in value.items():
            changed[key] = with_leaves(item, convert, identities)
        return changed
    return copy.deepcopy(value, {key: convert(leaf) for key, leaf in held.items()})


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise DivergenceError(f"Inputs or outputs nest over {MAX_DEPTH} deep. Flatten them.")
