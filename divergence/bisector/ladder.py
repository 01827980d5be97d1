"""Puts rungs between the two sides that differ in one thing each.

eager --export--> CPU, unoptimised --provider--> CUDA, unoptimised --optimizer--> CUDA
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

from divergence.bisector.agreement import Agreement, Tolerance
from divergence.bisector.rungs import GraphRung, ModuleRung, Rung
from divergence.bisector.trial import Trial
from divergence.graph import kinds
from divergence.runtime.backend import Ort
from divergence.runtime.providers import CPU


@dataclass(frozen=True)
class Stride:
    """One step. `plain` is the rung to trust more; `flipped` if it is on the candidate's side."""

    stage: str
    plain: Rung
    tested: Rung
    flipped: bool

    def agreement(
        self, plain: Sequence[Any], tested: Sequence[Any], tolerance: Tolerance
    ) -> Agreement:
        """Compare two rungs' outputs, with the user's reference as the reference."""
        return Agreement(*((tested, plain) if self.flipped else (plain, tested)), tolerance)


def ladder(trial: Trial, *, probe: bool) -> list[Stride]:
    """Return the steps from the reference to the candidate. Only with `probe` is anything run."""
    first, last = trial.reference, trial.candidate
    graphs = [rung for rung in (first, last) if isinstance(rung, GraphRung)]
    same = len(graphs) == 2 and graphs[0].model is graphs[1].model
    down, up = (_descent(rung, to_cpu=not same, probe=probe) for rung in (first, last))
    meet = same and graphs[0].backend.unoptimised() == graphs[1].backend.unoptimised()
    if meet and len(down) + len(up) > 2:
        (down if len(down) > 1 else up).pop()
    return [_stride(a, b) for a, b in pairwise([*down, *reversed(up)])]


def _descent(rung: Rung, *, to_cpu: bool, probe: bool) -> list[Rung]:
    """Strip a side of its optimiser and then of its provider."""
    if not isinstance(rung, GraphRung):
        return [rung]
    rungs = [rung]
    if (plain := rung.backend.unoptimised()) != rung.backend:
        rungs.append(rung.varied(backend=plain))
    needs_cpu = plain.provider != CPU if isinstance(plain, Ort) else _can_stand_in(rung)
    if to_cpu and needs_cpu:
        cpu = rung.varied(backend=(plain if isinstance(plain, Ort) else Ort()).on_cpu())
        # Some models, such as bfloat16 ones, have kernels only on the other provider.
        if not probe or not cpu.raised or rungs[-1].raised:
            rungs.append(cpu)
    return [*rungs]


def _can_stand_in(rung: GraphRung) -> bool:
    """The CPU runs float16 chains in float32, which would hide what onnx.reference shows."""
    return find_spec("onnxruntime") is not None and not rung.has_halves


def _stride(a: Rung, b: Rung) -> Stride:
    if not (isinstance(a, GraphRung) and isinstance(b, GraphRung)):
        both = isinstance(a, ModuleRung) and isinstance(b, ModuleRung)
        stage = "model" if both else "export"
        flipped = a.has_halves > b.has_halves if both else isinstance(a, GraphRung)
    elif a.model is not b.model:
        stage, flipped = "model", _narrowness(a) > _narrowness(b)
    elif a.backend != b.backend and a.backend.unoptimised() == b.backend.unoptimised():
        stage, flipped = "optimizer", b.backend == b.backend.unoptimised()
    else:
        stage, flipped = "provider", _trust(b) > _trust(a)
    return Stride(stage, b, a, True) if flipped else Stride(stage, a, b, False)


def _trust(rung: GraphRung) -> int:
    return 2 if not isinstance(rung.backend, Ort) else int(rung.backend.provider == CPU)


def _narrowness(rung: GraphRung) -> tuple[bool, bool]:
    return any(kinds.quantises(node.kind) for node in rung.model.nodes), rung.model.has_halves
