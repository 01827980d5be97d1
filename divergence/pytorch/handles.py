"""Keeps a tensor that is not on the CPU where it is, as a handle."""

import math
from typing import Any

import numpy as np
import torch

from divergence.numerics.blocks import converted
from divergence.numerics.dtypes import Array
from divergence.numerics.gaps import Gaps
from divergence.numerics.handle import Handle
from divergence.progress import log
from divergence.pytorch.device_gaps import measure
from divergence.pytorch.tensors import is_plain, numpy_type, to_numpy, to_torch, torch_type


class TensorHandle(Handle):
    def __init__(
        self, tensor: torch.Tensor, dtype: np.dtype[Any], base: Handle | None = None
    ) -> None:
        """`base` is the handle that this one is a reshape of. The two share one host copy."""
        self.tensor, self.shape, self.dtype = tensor, tuple(tensor.shape), dtype
        self._base = base

    def download(self) -> Array:
        if self._base:
            return self._base.numpy().reshape(self.shape)
        return np.asarray(to_numpy(self.tensor))

    def take(self, positions: Array) -> Array:
        index = torch.from_numpy(positions).to(self.tensor.device)
        return np.asarray(to_numpy(self.tensor.reshape(-1)[index]))

    def min(self) -> float:
        return self.tensor.min().item()

    def max(self) -> float:
        return self.tensor.max().item()

    def reshape(self, shape: tuple[int, ...]) -> Handle:
        return (
            self
            if shape == self.shape
            else TensorHandle(self.tensor.reshape(shape), self.dtype, self)
        )

    def astype(self, dtype: np.dtype[Any]) -> Handle | Array:
        if dtype == self.dtype:
            return self
        if (wanted := torch_type(dtype)) in (None, torch.float64):  # not every device has it
            return converted(self.numpy(), dtype)
        return TensorHandle(self.tensor.to(wanted), dtype)

    def perturbed(self, signs: Array, share: float, amount: float) -> Handle:
        value = self.tensor
        wide = value.to(torch.promote_types(value.dtype, torch.float32))
        ways = torch.from_numpy(signs).to(wide).repeat(math.ceil(self.size / len(signs)))
        ways = ways[: self.size].reshape(self.shape)
        moved = (wide * (1 + ways * share) + ways * amount).to(value.dtype)
        return TensorHandle(
            moved.where(moved.isfinite() & (wide != wide.round()), value), self.dtype
        )

    def measure(
        self, expected: Handle | Array, actual: Handle | Array, tolerance: float, *, by_parts: bool
    ) -> list[Gaps] | None:
        if torch_type(expected.dtype) is None or torch_type(actual.dtype) is None:
            return None
        try:
            left, right = (as_tensor(each).to(self.tensor.device) for each in (expected, actual))
            return measure(left, right, tolerance, by_parts=by_parts)
        except (RuntimeError, TypeError):  # it is out of memory, or lacks a type or an op
            log.debug("the device could not compare two values", exc_info=True)
            return None


def held(tensor: Any) -> Any:
    """Return a tensor as a program holds it: an array on the CPU, and elsewhere a handle."""
    is_on_device = isinstance(tensor, torch.Tensor) and is_plain(tensor) and not tensor.is_cpu
    if is_on_device and (dtype := numpy_type(tensor.dtype)) is not None:
        return TensorHandle(tensor.detach(), dtype)
    return to_numpy(tensor)


def as_tensor(value: Handle | Array) -> torch.Tensor:
    """Return an array or a handle as a tensor, without moving it."""
    if isinstance(value, TensorHandle):
        return value.tensor
    return to_torch(value.numpy() if isinstance(value, Handle) else value)
