"""Tries the settings that are known to cure a whole step, and notes what each did."""

from __future__ import annotations

from divergence.bisector.outcome import Outcome
from divergence.bisector.rungs import GraphRung
from divergence.runtime.backend import Backend, Ort

_NO_MEMORY_REUSE = {"enable_mem_reuse": False, "enable_mem_pattern": False}


def try_without_tf32(outcome: Outcome, plain: GraphRung, tested: GraphRung) -> Backend:
    """Return the backend to search on: without TF32, unless TF32 is the whole difference."""
    exact, before, stride = tested.backend.without_tf32(), outcome.agreement, outcome.stride
    if exact == tested.backend or before.agrees:
        return tested.backend
    baseline = plain.outputs
    if stride.stage == "optimizer":
        baseline = plain.varied(backend=plain.backend.without_tf32()).control()
    after = stride.agreement(baseline, tested.varied(backend=exact).control(), outcome.tolerance)
    if after.agrees or (after.is_grey() and after.error < before.error / 10):
        outcome.cure = "provider_options={'use_tf32': '0'}"
        outcome.notes.append(
            f"TF32 explains the {stride.stage} step: with {outcome.cure} its error falls from "
            f"{before.error:.1e} to {after.error:.1e}."
        )
        return tested.backend
    outcome.notes.append(f"Turning TF32 off does not cure the {stride.stage} step.")
    return exact if stride.stage == "provider" else tested.backend


def try_without_memory_reuse(outcome: Outcome, tested: GraphRung) -> None:
    if isinstance(tested.backend, Ort):
        rung = tested.varied(backend=tested.backend.with_session_options(_NO_MEMORY_REUSE))
        cured = outcome.against_plain(rung.control()).is_grey(outcome.allowed)
        setting = f"session_options={_NO_MEMORY_REUSE}"
        outcome.cure = setting if cured else outcome.cure
        outcome.notes.append(f"{setting} {'cures it' if cured else 'does not cure it'}.")
