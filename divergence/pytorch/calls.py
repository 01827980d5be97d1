"""A module's call as a watcher sees it, and as it is saved to be made again."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from divergence.numerics.dtypes import Array
from divergence.pytorch import tree
from divergence.pytorch.module import Module
from divergence.pytorch.private import uncompiled
from divergence.pytorch.side import Eager
from divergence.pytorch.signature import Arguments, Signature
from divergence.pytorch.tensors import is_plain, to_numpy, to_torch
from divergence.watching.call import Arrays, Donor, LiveCall


class ModuleCall(LiveCall):
    def __init__(
        self,
        module: torch.nn.Module,
        proceed: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self.model, self._proceed, self._args, self._kwargs = module, proceed, args, kwargs

    @cached_property
    def arguments(self) -> Arguments:
        return Signature(self.model).named(self._args, self._kwargs)

    @cached_property
    def _leaves(self) -> dict[str, Any]:
        return self.arguments.leaves()

    def inputs(self) -> dict[str, Array]:
        return _arrays(self._leaves)

    def unread(self) -> tuple[str, ...]:
        return tuple(path for path, leaf in self._leaves.items() if not _has_array(leaf))

    def run(self, changed: Arrays | None = None, donor: Donor | None = None) -> Any:
        if not changed:
            return self._proceed(*self._args, **self._kwargs)
        call = _with_inputs(self.arguments, changed, donor)
        return self._proceed(*call.args, **call.kwargs)

    def outputs(self, result: Any) -> dict[str, Array]:
        return _arrays(_tensors_of(result))

    def with_outputs(self, result: Any, changed: Arrays) -> Any:
        """Return `result` with some outputs replaced.

        It is rebuilt, not written to, since an output may be the module's own buffer.
        """
        leaves = _tensors_of(result)
        return _replaced(result, {id(leaves[path]): value for path, value in changed.items()})

    def saved_arguments(self) -> "SavedCall":
        return SavedCall(self.model, self.arguments, self._leaves)


class SavedCall:
    """A module's call, saved without its data: each tensor is replaced by a meta tensor."""

    def __init__(self, module: torch.nn.Module, call: Arguments, leaves: dict[str, Any]) -> None:
        self._module = module
        self._places: dict[int, tuple[str, torch.device | None]] = {}
        self._stand_ins: list[Any] = []  # which keeps their identities from being reused
        paths = {id(leaf): path for path, leaf in leaves.items()}
        self._call = call.rebuilt(lambda leaf: self._stand_in(leaf, paths[id(leaf)]))
        held = (leaf for _, leaf in tree.output_leaves(self._call.by_parameter()))
        copies = [each for each in held if id(each) not in self._places and _has_array(each)]
        self.nbytes: int = sum(getattr(each, "nbytes", 0) for each in copies)
        devices = [leaf.device.type for leaf in leaves.values() if torch.is_tensor(leaf)]
        kind = devices[0] if devices else "cpu"
        is_autocast = kind != "meta" and torch.is_autocast_enabled(kind)
        self._autocast = torch.get_autocast_dtype(kind) if is_autocast else None

    def side(self) -> Eager:
        return Eager(self._module, autocast=self._autocast)

    def sample(self, values: Arrays, keywords: Arrays | None = None) -> Any:
        call = self.restored(values)
        more = {name: np.array(value) for name, value in (keywords or {}).items()}
        return replace(call, kwargs=call.kwargs | more).as_sample()

    def changed(self, values: Arrays, changed: Arrays, donor: Donor | None) -> Any:
        return _with_inputs(self.restored(values), changed, donor).as_sample()

    def run(self, sample: Any) -> dict[str, Array]:
        module = Module(self.side())
        module.state = []  # so that it runs once: the caller compares this run with the program's
        results = module.run(module.bind(sample, []))
        return {path: value for path, value in results.items() if isinstance(value, np.ndarray)}

    def restored(self, values: Arrays) -> Arguments:
        def restore(leaf: Any) -> Any:
            if id(leaf) not in self._places:
                return leaf
            path, device = self._places[id(leaf)]
            return np.array(values[path]) if device is None else _tensor(values[path], leaf, device)

        return self._call.rebuilt(restore)

    def _stand_in(self, leaf: Any, path: str) -> Any:
        if not _has_array(leaf):
            return leaf
        is_tensor = torch.is_tensor(leaf)
        stand_in = torch.empty(leaf.shape, dtype=leaf.dtype if is_tensor else None, device="meta")
        self._places[id(stand_in)] = path, leaf.device if is_tensor else None
        self._stand_ins.append(stand_in)
        return stand_in


def label_of(module: torch.nn.Module) -> str:
    inner = uncompiled(module)
    return str(getattr(inner, "original_name", type(inner).__name__))


def has_weights(module: torch.nn.Module) -> bool:
    """Tell a model from a transform such as `Normalize`. Quantised weights are no parameters."""
    if next(module.parameters(), None) is not None:
        return True
    is_frozen = isinstance(module, torch.jit.ScriptModule) and not hasattr(module, "training")
    return is_frozen or any("quantized" in type(each).__module__ for each in module.modules())


def has_one_part(module: torch.nn.Module) -> bool:
    """Tell whether all of a module's weights are in one child, which it may only wrap."""
    return sum(map(has_weights, module.children())) == 1


def is_on_cuda(module: torch.nn.Module) -> bool:
    return next((each.is_cuda for each in module.parameters()), False)


def is_training(module: torch.nn.Module) -> bool:
    return any(getattr(each, "training", False) for each in module.modules())


def keep_statistics(module: torch.nn.Module, undo: list[Callable[[], object]]) -> None:
    """Note how to put back the running statistics that a call in training mode changes."""
    for each in module.modules():
        if getattr(each, "training", False) and getattr(each, "track_running_stats", False):
            for buffer in each.buffers(recurse=False):
                undo.append(partial(_put_back, buffer, buffer.clone()))


def _put_back(buffer: torch.Tensor, content: torch.Tensor) -> None:
    with torch.inference_mode():
        buffer.copy_(content)


def _has_array(leaf: Any) -> bool:
    return not torch.is_tensor(leaf) or (is_plain(leaf) and not leaf.is_complex())


def _arrays(leaves: Mapping[str, Any]) -> dict[str, Array]:
    return {path: np.asarray(to_numpy(leaf)) for path, leaf in leaves.items() if _has_array(leaf)}


def _tensors_of(result: Any) -> dict[str, Any]:
    leaves = tree.output_leaves(result)
    return {path: leaf for path, leaf in leaves if isinstance(leaf, torch.Tensor | np.ndarray)}


def _tensor(array: Array, like: torch.Tensor, device: torch.device) -> torch.Tensor:
    return to_torch(np.array(array, order="C")).to(device, like.dtype)


def _replaced(value: Any, arrays: Mapping[int, Array]) -> Any:
    """Return a structure with other values for the tensors that have these identities."""

    def convert(leaf: Any) -> Any:
        if id(leaf) not in arrays:
            return leaf
        array = arrays[id(leaf)]
        return _tensor(array, leaf, leaf.device) if torch.is_tensor(leaf) else np.array(array)

    return tree.with_leaves(value, convert, arrays.keys())


def _with_inputs(call: Arguments, changed: Arrays, donor: Donor | None) -> Arguments:
    """Return a call with some inputs replaced.

    Only the arguments that hold those inputs are copied, since a program may read its cache
    afterwards. An input that is not a tensor of this call is taken from `donor`, along with the
    whole argument that holds it.
    """
    leaves, own = call.leaves(), call.by_parameter()
    tensors = {path for path in changed if hasattr(leaves.get(path), "shape")}
    arrays = {id(leaves[path]): changed[path] for path in tensors}
    for name, value in own.items():
        call = call.with_parameter(name, _replaced(value, arrays))
    if donor and (others := changed.keys() - tensors):
        saved, values = donor
        assert isinstance(saved, SavedCall)
        for name, value in saved.restored(values).by_parameter().items():
            if any(path == name or path.startswith(f"{name}.") for path in others):
                call = call.with_parameter(name, value)
    return call
