"""A recorded forward pass, as a program whose ops can be run again on other values."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from divergence.errors import RunError
from divergence.numerics.dtypes import is_float
from divergence.numerics.fingerprint import Fingerprint
from divergence.program.program import Feeds, Op, Place, Program
from divergence.pytorch.handles import held
from divergence.pytorch.tensors import to_numpy
from divergence.pytorch.tracing.ops import EagerOp, Slot, flat, mapped
from divergence.pytorch.tracing.rerun import run_op
from divergence.random_state import gpu_kinds_in_use


class EagerProgram(Program):
    """A recorded forward pass.

    `returned` holds the recorded run's outputs; `labels` names the weights.
    """

    ops: Sequence[EagerOp]
    has_calls = takes_handles = True

    def __init__(
        self,
        ops: Sequence[EagerOp],
        feeds: Feeds,
        outputs: Sequence[str],
        constants: Mapping[str, torch.Tensor],
        fingerprints: dict[str, Fingerprint],
    ) -> None:
        super().__init__(ops, feeds, outputs)
        self.returned: dict[str, Any] = {}
        self.fingerprints = fingerprints
        self.labels: dict[str, str] = {}
        self.opaque: set[str] = set()  # scripted and exported modules
        self.arithmetic: Callable[[], AbstractContextManager[None]] = nullcontext  # as recorded
        self._constants = constants

    def stored(self, name: str) -> Any:
        return to_numpy(self._constants[name])

    def handle(self, name: str) -> Any:
        return self.feeds[name] if name in self.feeds else held(self._constants[name])

    def release(self) -> None:
        self.kept = {}
        for kind in gpu_kinds_in_use():  # a worker cannot use what torch's allocator holds on to
            kind.empty_cache()

    def raw(self, name: str, value: Any) -> Any:
        slots = (
            slot for op in self.consumers[name] for slot in flat(self.ops[op.index].template, Slot)
        )
        geometry = next((slot.geometry for slot in slots if slot.name == name), None)
        is_pairs = (
            geometry and geometry.dtype.is_complex and is_float(value) and value.dtype.kind != "c"
        )
        return value[..., 0] + 1j * value[..., 1] if is_pairs else value

    def weight_name(self, name: str) -> str:
        return self.labels.get(name, "")

    def place(self, op: EagerOp) -> Place:
        return op.place

    def is_opaque(self, op: Op) -> bool:
        return self.ops[op.index].place.module in self.opaque

    def is_alias(self, op: Op) -> bool:
        before, after = (
            self.fingerprints.get(names[0]) if names else None for names in (op.inputs, op.outputs)
        )
        retyped = before is not None and after is not None and before.dtype != after.dtype
        return super().is_alias(op) and not retyped

    def widened(self, op: EagerOp) -> Op:
        wider = {torch.float16: torch.float32, torch.bfloat16: torch.float32}
        template = mapped(op.template, torch.dtype, lambda dtype: wider.get(dtype, dtype))
        return replace(op, template=template)

    def with_tf32(self) -> EagerProgram:
        """Return the same ops, to be run under the user's own TF32 settings."""
        other = copy.copy(self)
        other.arithmetic, other.known, other.kept = nullcontext, {}, {}
        return other

    def execute(self, op: EagerOp, inputs: Sequence[Any]) -> list[Any]:
        with self.arithmetic():
            results = run_op(op, dict(zip(op.inputs, inputs, strict=True)), self.fingerprints)
        if len(results) != len(op.outputs):
            raise RunError(f"{op.op_type} gave {len(results)} results, not {len(op.outputs)}")
        return results
