"""Runs a user's module on a sample, and leaves no mark on either."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Literal

import numpy as np
import torch

from divergence.dialect import either
from divergence.errors import DivergenceError, first_line
from divergence.numerics.compare import agree
from divergence.numerics.dtypes import Array
from divergence.numerics.fingerprint import Fingerprint
from divergence.numerics.handle import on_host
from divergence.pytorch import tf32, tree
from divergence.pytorch.handles import held
from divergence.pytorch.private import has_compiled_parts, uncompiled
from divergence.pytorch.side import Eager
from divergence.pytorch.signature import Arguments, Signature
from divergence.pytorch.snapshot import Snapshot
from divergence.pytorch.state import Keeper, evaluating
from divergence.pytorch.tensors import as_exported, out_of_memory, to_own_array, to_torch
from divergence.random_state import same_random_state
from divergence.safety import undo_at_end, undoing, users_code

# What a norm in training mode changes, and does not read.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_HALVES = (torch.float16, torch.bfloat16)


class Module:
    """A PyTorch side: the user's module, with the device and types to run it in.

    `root` names the submodules; `target` is what gets called.
    """

    is_graph: Literal[False] = False
    on_device = False  # PyTorch manages its own GPU, and needs no worker

    def __init__(self, side: Any) -> None:
        # Ctrl-C can land between any `no_grad()` taking effect and its block starting.
        undo_at_end(partial(torch.set_grad_enabled, torch.is_grad_enabled()))
        side = side if isinstance(side, Eager) else Eager(side)
        exported = isinstance(side.module, torch.export.ExportedProgram)
        self.root = _converted(side.module.module() if exported else side.module, side)
        # DataParallel would run copies in other threads, where they cannot be traced.
        self.target = (
            self.root.module if isinstance(self.root, torch.nn.DataParallel) else self.root
        )
        tensors = [*self.root.parameters(), *self.root.buffers()]
        if any(map(torch.nn.parameter.is_lazy, tensors)):
            raise DivergenceError("The module has lazy parameters. Run it once before comparing.")
        self.device = tensors[0].device if tensors else side.device and torch.device(side.device)
        if self.device and self.device.type == "meta":
            raise DivergenceError("The module is on the meta device, which has no values. Load it.")
        self.dtype = _dtype(side.dtype)
        self.autocast = _autocast_type(side.autocast)
        self._floats = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
        self.has_16bit_floats = not {self.dtype, self.autocast, *self._floats}.isdisjoint(_HALVES)
        self.is_training = any(getattr(each, "training", False) for each in self.root.modules())
        self.is_compiled = has_compiled_parts(self.root)
        self._keeper = Keeper(self.root, is_compiled=self.is_compiled)
        self.state: list[str] | None = None  # what a run changes that the next one reads
        self.threads = torch.get_num_threads()
        self.signature = Signature(self.target)
        self.arithmetic: Callable[[], AbstractContextManager[None]] = nullcontext  # around each run

    @property
    def tf32_switch(self) -> str:
        return "set " + " and ".join(tf32.switches())

    def without_tf32(self) -> Module | None:
        """Return this side with TF32 off, or None if it does not use it."""
        is_float32 = torch.float32 in (
            {self.dtype} if self.dtype else self._floats or {torch.float32}
        )
        if not (is_float32 and tf32.device_has_tf32(self.device) and tf32.switches()):
            return None
        exact = copy.copy(self)
        exact.arithmetic = tf32.disabled
        return exact

    @property
    def class_name(self) -> str:
        """The name of the user's class, also behind `torch.compile` or TorchScript."""
        inner = uncompiled(self.target)
        return str(getattr(inner, "original_name", type(inner).__name__))

    @property
    def label(self) -> str:
        device = self.device if self.device and self.device.type != "cpu" else None
        details = [str(part).removeprefix("torch.") for part in (device, self.dtype) if part]
        if self.is_compiled:
            details.insert(0, "compiled")
        if self.autocast:
            details.append(f"autocast to {self.autocast}".replace("torch.", ""))
        name = "PyTorch" if self.is_compiled else "eager"
        return f"{name} ({', '.join(details)})" if details else name

    def bind(self, inputs: Any, notes: list[str]) -> Arguments:
        """Return a sample as arguments of `forward`, with its harmless mistakes fixed."""
        call = self.signature.bind(inputs)

        def tidy(value: Any) -> Any:
            if isinstance(value, np.ndarray) and value.dtype.kind in "OUS":
                return value
            tensor = to_torch(value) if isinstance(value, np.ndarray) else value.detach()
            if tensor.is_meta:
                raise DivergenceError("An input is on the meta device, which has no values.")
            if tensor.dtype == torch.float64 and not self.dtype and self._floats == {torch.float32}:
                notes.append("A float64 input was converted to float32, the module's type.")
                return tensor.float()
            return tensor

        if any(getattr(leaf, "requires_grad", False) for leaf in call.leaves().values()):
            notes.append("An input requires grad; a detached copy was used.")
        return call.rebuilt(tidy)

    @contextmanager
    def running(
        self, call: Arguments, again: Callable[[], object] | None = None
    ) -> Iterator[tuple[Arguments, Snapshot]]:
        """Give fresh copies of the arguments, and afterwards undo all that the module did.

        `again` repeats the block, to tell the module's changes from those of other threads.
        """
        try:
            with (
                torch.inference_mode(False),
                torch.no_grad(),
                self.arithmetic(),
                self._autocasting(),
                self._keeper.preserving(again) as snapshot,
            ):
                yield call.rebuilt(self._fresh), snapshot
        except torch.OutOfMemoryError as error:
            raise out_of_memory(error) from error

    def _autocasting(self) -> AbstractContextManager[Any]:
        """Return the autocast context for a forward pass, or an empty one.

        A trace records the casts as ops, so recorded ops are replayed without autocast.
        """
        if self.autocast is None:
            return nullcontext()
        kind = self.device.type if self.device else "cpu"
        return torch.autocast(kind, self.autocast, cache_enabled=False)

    def run(self, call: Arguments) -> dict[str, Any]:
        """Run the module untouched; return its outputs by path."""
        looks_for_state = self.state is None
        return self._run(call, looks_for_state)

    def _run(self, call: Arguments, looks_for_state: bool) -> dict[str, Any]:
        with self.running(call, partial(self._run, call, looks_for_state)) as (fresh, snapshot):
            outputs = self._forward(fresh, snapshot)
            if looks_for_state:
                self.state = self._find_state(call, snapshot, outputs)
            return outputs

    def _find_state(
        self, call: Arguments, snapshot: Snapshot, outputs: dict[str, Any]
    ) -> list[str]:
        """Return what the first run changed, if a second one from there gives other outputs."""
        names = [name for name in snapshot.changed_attributes() if not name.endswith(_STATISTICS)]
        if not names:
            return []
        try:
            with same_random_state():
                snapshot.rewind_random_state()
                again = self._forward(call.rebuilt(self._fresh), snapshot)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # such as a cache that is full
            return names
        compared = [path for path in outputs if isinstance(outputs[path], np.ndarray)]
        return [] if all(agree(outputs[path], again.get(path)) for path in compared) else names

    def _fresh(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value.copy()
        dtype = self.dtype if value.is_floating_point() else None
        return value.to(device=self.device, dtype=dtype, copy=True)

    def _forward(self, call: Arguments, snapshot: Snapshot) -> dict[str, Any]:
        try:
            with users_code(), snapshot.backup if snapshot.backup.guarded else nullcontext():
                result = self.target(*call.args, **call.kwargs)
        except (TypeError, AttributeError, RuntimeError) as error:
            if mistake := self._mistake(call, error):
                raise DivergenceError(mistake) from error
            raise
        kind = type(result).__name__
        # An output may be a buffer that is about to be restored. New handles, with the old ones
        # dropped, show which outputs are held elsewhere too.
        leaves = {
            n: as_exported(v.detach()) if torch.is_tensor(v) else v
            for n, v in tree.output_leaves(result)
        }
        del result
        if not any(map(tree.is_numeric, leaves.values())):
            raise DivergenceError(
                f"forward returned {kind}, in which there is no tensor. "
                "Return tensors, or tuples, lists or dicts of them."
            )
        # A value of an unknown type stays as it is, to be refused if it is to be compared.
        known = [n for n, leaf in leaves.items() if tree.is_numeric(leaf) or isinstance(leaf, str)]
        return leaves | {name: to_own_array(leaves[name]) for name in known}

    def _mistake(self, call: Arguments, error: Exception) -> str | None:
        """Say what was wrong with the inputs, if they are why `forward` raised."""
        if isinstance(error, RuntimeError):
            return self._type_mistake(call, error)
        is_dict = len(call.args) == 1 and isinstance(call.args[0], Mapping)
        if not is_dict or type(call.args[0]).__name__ not in str(error):
            return None
        return (
            f"The keys {list(call.args[0])} are not among forward's parameters "
            f"{self.signature.names}, and it raised when given them as one dict. Rename them, or "
            f"{either('pass a tuple', 'give one .npy file for each, in order')}."
        )

    def _type_mistake(self, call: Arguments, error: RuntimeError) -> str | None:
        if "type" not in str(error) or not self._floats:
            return None
        tensors = {name: leaf for name, leaf in call.leaves().items() if torch.is_tensor(leaf)}
        for name, leaf in tensors.items():
            if leaf.is_floating_point() and leaf.dtype not in self._floats:
                other = either("use Eager(dtype=...)", "the module")
                return (
                    f"The argument {name!r} of forward is {leaf.dtype}, which none of the module's "
                    f"weights are, and it raised: {first_line(error)}. Convert it, or {other}."
                )
        return None

    def has_weight(self, value: Array) -> bool:
        """Tell whether any parameter has these values, perhaps transposed."""
        fitting = (held(each) for each in self.root.parameters() if each.numel() == value.size > 1)
        return any(_are_equal(each, form) for each in fitting for form in (value, value.T))

    def evaluating(self) -> AbstractContextManager[None]:
        return evaluating(self.root)

    @contextmanager
    def unfused(self) -> Iterator[None]:
        """Keep attention layers off their inference-only fast path for an experiment."""
        attention = torch.backends.mha
        with undoing(partial(attention.set_fastpath_enabled, attention.get_fastpath_enabled())):
            attention.set_fastpath_enabled(False)
            yield


def _are_equal(weight: Any, value: Array) -> bool:
    """Tell whether a weight equals an array. Fingerprints rule most out without a full read."""
    ours, theirs = Fingerprint.of(weight), Fingerprint.of(value)
    may_be = ours and theirs and np.array_equal(ours.sample, theirs.sample)
    return bool(may_be) and np.array_equal(on_host(weight), value)


def _dtype(given: Any) -> torch.dtype | None:
    dtype = getattr(torch, given, given) if isinstance(given, str) else given
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise DivergenceError(f"dtype={given!r} is not a float type. Try torch.float16.")
    return dtype


def _autocast_type(given: Any) -> torch.dtype | None:
    dtype = getattr(torch, given, given) if isinstance(given, str) else given
    if dtype is not None and dtype not in _HALVES:
        raise DivergenceError(
            f"autocast={given!r} is not usable. Give torch.bfloat16 or torch.float16."
        )
    return dtype


def _converted(module: torch.nn.Module, side: Eager) -> torch.nn.Module:
    dtype = _dtype(side.dtype)
    try:
        device = side.device and torch.empty(0, device=side.device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise DivergenceError(
            f"PyTorch cannot use device {side.device!r}: {first_line(error)}. Check the name, the "
            "driver, and that this build of torch supports it."
        ) from error
    if all(
        device in (None, tensor.device)
        and (dtype in (None, tensor.dtype) or not tensor.is_floating_point())
        for tensor in [*module.parameters(), *module.buffers()]
    ):
        return module
    try:
        return copy.deepcopy(module).to(device=device, dtype=dtype)
    except torch.OutOfMemoryError as error:
        raise out_of_memory(error) from error
    except Exception as error:
        raise DivergenceError(
            f"The module could not be copied and converted ({first_line(error)}). "
            "Build a second one, convert it yourself and pass that."
        ) from error
