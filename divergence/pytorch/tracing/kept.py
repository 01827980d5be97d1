"""Keeps some results of a traced run, so that the search need not compute them again."""

from collections import defaultdict
from typing import Any

import torch

from divergence import budgets
from divergence.program.op_types import MATMUL_LIKE
from divergence.pytorch.handles import held
from divergence.pytorch.private import storage_key
from divergence.pytorch.tensors import as_compared

_SMALL = 64 << 10  # bytes; starting such an op again takes longer than the op itself


class KeptResults:
    """Keeps the results of matrix products, and small results, within a memory budget.

    Running any other op again takes about as long as allocating fresh memory for its result.
    """

    def __init__(self) -> None:
        self._tensors: dict[str, torch.Tensor] = {}
        self._in_storage: dict[int, list[str]] = defaultdict(list)
        self._room = budgets.KEPT_TRACE_BYTES

    def offer(self, op_type: str, name: str, tensor: torch.Tensor) -> None:
        """Keep a result that has memory of its own, if that is worth its room."""
        size = tensor.untyped_storage().nbytes()
        if size <= self._room and (op_type in MATMUL_LIKE or size <= _SMALL):
            self._room -= size
            self._tensors[name] = tensor.detach()
            self._in_storage[storage_key(tensor)].append(name)

    def before_write(self, tensor: torch.Tensor) -> None:
        for name in self._in_storage.pop(storage_key(tensor), ()):
            self._tensors[name] = self._tensors[name].clone()

    def handles(self) -> dict[str, Any]:
        return {name: held(as_compared(tensor)) for name, tensor in self._tensors.items()}
