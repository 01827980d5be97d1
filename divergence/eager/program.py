"""A recorded forward pass, as a program whose ops can be run again on other values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from divergence.eager.ops import EagerOp
from divergence.eager.rerun import run_op
from divergence.eager.tensors import to_numpy
from divergence.errors import RunError
from divergence.graph import kinds
from divergence.graph.program import Op, Place, Program
from divergence.numerics.fingerprint import Fingerprint
from divergence.numerics.rounding import TF32_BUDGET


class EagerProgram(Program):
    """`returned` holds the recorded run's outputs; `labels` names the weights."""

    ops: Sequence[EagerOp]

    def __init__(
        self,
        ops: Sequence[EagerOp],
        feeds: Mapping[str, Any],
        outputs: Sequence[str],
        constants: Mapping[str, torch.Tensor],
        prints: dict[str, Fingerprint],
    ) -> None:
        super().__init__(ops, feeds, outputs)
        self.returned: dict[str, Any] = {}
        self.prints = prints
        self.labels: dict[str, str] = {}
        self.opaque: set[str] = set()  # scripted and exported modules
        self._constants = constants

    def stored(self, name: str) -> Any:
        return to_numpy(self._constants[name])

    def weight_name(self, name: str) -> str:
        return self.labels.get(name, "")

    def place(self, op: EagerOp) -> Place:
        return op.place

    def is_opaque(self, op: Op) -> bool:
        return self.ops[op.index].place.module in self.opaque

    def is_alias(self, op: Op) -> bool:
        before, after = (
            self.prints.get(names[0]) if names else None for names in (op.inputs, op.outputs)
        )
        retyped = before is not None and after is not None and before.dtype != after.dtype
        return super().is_alias(op) and not retyped

    def rounding(self, op: Op) -> float:
        if op.kind not in kinds.PRODUCT or not self.ops[op.index].on_cuda:
            return 0.0
        cudnn = "conv" in op.kind or "rnn" in op.kind
        flags: Any = torch.backends.cudnn.conv if cudnn else torch.backends.cuda.matmul  # type: ignore[attr-defined]
        return TF32_BUDGET if flags.fp32_precision == "tf32" else 0.0

    def execute(self, op: EagerOp, inputs: Sequence[Any]) -> list[Any]:
        results = run_op(op, dict(zip(op.inputs, inputs, strict=True)))
        if len(results) != len(op.outputs):
            raise RunError(f"{op.kind} gave {len(results)} results, not {len(op.outputs)}")
        return results
