"""Runs a user's module on a sample, and leaves no mark on either."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from divergence.eager import tree
from divergence.eager.side import Eager
from divergence.eager.signature import Arguments, Signature
from divergence.eager.state import Backup, preserved
from divergence.eager.tensors import to_own_array, to_torch
from divergence.errors import DivergenceError, first_line


class Module:
    """`root` names the submodules; `target` is what gets called."""

    def __init__(self, side: Any) -> None:
        side = side if isinstance(side, Eager) else Eager(side)
        exported = isinstance(side.module, torch.export.ExportedProgram)
        self.root = _converted(side.module.module() if exported else side.module, side)
        # DataParallel would run copies in other threads, where nothing can watch them.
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
        self._floats = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
        self.has_halves = not {self.dtype, *self._floats}.isdisjoint((torch.half, torch.bfloat16))
        self.is_training = any(getattr(each, "training", False) for each in self.root.modules())
        self.signature = Signature(self.target)

    @property
    def label(self) -> str:
        device = self.device if self.device and self.device.type != "cpu" else None
        details = [str(part).removeprefix("torch.") for part in (device, self.dtype) if part]
        return f"eager ({', '.join(details)})" if details else "eager"

    def bind(self, inputs: Any, notes: list[str]) -> Arguments:
        """Return a sample as arguments of `forward`, with its harmless slips mended."""
        call = self.signature.bind(inputs)

        def tidy(value: Any) -> Any:
            if isinstance(value, np.ndarray) and value.dtype.kind in "OUS":
                return value
            tensor = to_torch(value) if isinstance(value, np.ndarray) else value.detach()
            if tensor.dtype == torch.float64 and not self.dtype and self._floats == {torch.float32}:
                notes.append("A float64 input was converted to float32, the module's type.")
                return tensor.float()
            return tensor

        if any(getattr(leaf, "requires_grad", False) for leaf in call.leaves().values()):
            notes.append("An input requires grad; a detached copy was used.")
        return call.rebuilt(tidy)

    @contextmanager
    def running(self, call: Arguments) -> Iterator[tuple[Arguments, Backup]]:
        """Give fresh copies of the arguments, and afterwards undo all that the module did."""

        def fresh(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value.copy()
            dtype = self.dtype if value.is_floating_point() else None
            return value.to(device=self.device, dtype=dtype, copy=True)

        with torch.inference_mode(False), torch.no_grad(), preserved(self.root) as backup:
            yield call.rebuilt(fresh), backup

    def run(self, call: Arguments) -> dict[str, Any]:
        """Run the module untouched; return its outputs by path."""
        compiled = any(hasattr(each, "_orig_mod") for each in self.root.modules())
        with self.running(call) as (fresh, backup):
            try:
                with backup if backup.watched and not compiled else nullcontext():
                    result = self.target(*fresh.args, **fresh.kwargs)
            except (TypeError, AttributeError, RuntimeError) as error:
                slip = (
                    self._type_slip(fresh, error)
                    if isinstance(error, RuntimeError)
                    else self._dict_slip(fresh)
                )
                if slip:
                    raise DivergenceError(slip) from error
                raise
            kind = type(result).__name__
            # An output may be a buffer that is about to be restored. New handles, with the old ones
            # dropped, show which outputs are held elsewhere too.
            leaves = {n: v.detach() if torch.is_tensor(v) else v for n, v in tree.leaves(result)}
            del result
            outputs = {name: to_own_array(leaf) for name, leaf in leaves.items()}
        if not outputs:
            raise DivergenceError(
                f"forward returned {kind}, in which there is no tensor. "
                "Return tensors, or tuples, lists or dicts of them."
            )
        return outputs

    def _dict_slip(self, call: Arguments) -> str | None:
        if len(call.args) != 1 or not isinstance(call.args[0], Mapping):
            return None
        return (
            f"The keys {list(call.args[0])} are not among forward's parameters "
            f"{self.signature.names}, and it raised when given them as one dict. Rename them, or "
            "pass a tuple."
        )

    def _type_slip(self, call: Arguments, error: RuntimeError) -> str | None:
        tensors = {name: leaf for name, leaf in call.leaves().items() if torch.is_tensor(leaf)}
        for name, leaf in tensors.items() if "type" in str(error) and self._floats else ():
            if leaf.is_floating_point() and leaf.dtype not in self._floats:
                return (
                    f"Input {name!r} is {leaf.dtype}, which none of the module's weights are, and "
                    f"it raised: {first_line(error)}. Convert the input, or use Eager(dtype=...)."
                )
        return None

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Switch to eval mode for an experiment, without calling the user's own `train()`."""
        training = [each for each in self.root.modules() if getattr(each, "training", False)]
        try:
            for each in training:
                each.training = False
            yield
        finally:
            for each in training:
                each.training = True

    @contextmanager
    def unfused(self) -> Iterator[None]:
        """Keep attention layers off their inference-only fast path for an experiment."""
        before = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            yield
        finally:
            torch.backends.mha.set_fastpath_enabled(before)


def _dtype(given: Any) -> torch.dtype | None:
    dtype = getattr(torch, given, given) if isinstance(given, str) else given
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise DivergenceError(f"dtype={given!r} is not a float type. Try torch.float16.")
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
    except Exception as error:
        raise DivergenceError(
            f"The module could not be copied and converted ({first_line(error)}). "
            "Build a second one, convert it yourself and pass that."
        ) from error
