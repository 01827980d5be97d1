"""Plans the stages between the two sides: pairs of variants that differ in one thing.

eager --export--> CPU, unoptimised --provider--> CUDA, unoptimised --optimizer--> CUDA

Each side gives a chain of ever simpler variants: without TF32, without its optimiser, on the CPU.
"""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import pairwise
from typing import Any, cast

from divergence.backends.backend import Backend
from divergence.backends.ort.backend import PLAIN_CPU
from divergence.comparison.agreement import Acceptance, Agreement
from divergence.comparison.float64 import float32_entries
from divergence.comparison.sample_run import SampleRun
from divergence.comparison.variants import GraphVariant, ModuleVariant, Variant
from divergence.dialect import either
from divergence.program.op_types import quantises
from divergence.progress import within_time
from divergence.report.data import StageName


@dataclass(frozen=True)
class Stage:
    """Two variants that differ in one thing. `baseline` is the one to trust more."""

    kind: StageName
    baseline: Variant
    subject: Variant
    flipped: bool  # the baseline is the one nearer the user's candidate

    def __str__(self) -> str:
        return f"{self.kind} ({self.baseline.label} -> {self.subject.label})"

    @property
    def adds_tf32(self) -> bool:
        """Whether the subject is the baseline with TF32 on."""
        return self.subject.without_tf32 is self.baseline

    @property
    def is_one_graph(self) -> bool:
        return self.kind in ("provider", "optimizer")

    @property
    def graphs(self) -> tuple[GraphVariant, GraphVariant]:
        """The baseline and the subject, for the stages in which both are graphs."""
        return cast("tuple[GraphVariant, GraphVariant]", (self.baseline, self.subject))

    @property
    def modules(self) -> list[ModuleVariant]:
        return [each for each in (self.baseline, self.subject) if not each.is_graph]

    @property
    def narrows(self) -> bool:
        """Tell whether the subject has narrower floats, whose rounding the user wants ranked."""
        is_narrower = self.subject.has_16bit_floats > self.baseline.has_16bit_floats
        return self.kind == "model" and is_narrower

    def agreement(
        self, baseline: Sequence[Any], subject: Sequence[Any], acceptance: Acceptance
    ) -> Agreement:
        """Compare two variants' outputs, with the user's reference as the reference."""
        ends = (subject, baseline) if self.flipped else (baseline, subject)
        return Agreement(*ends, acceptance)


@dataclass(frozen=True)
class Plan:
    """The stages from the reference to the candidate, and how far to search them."""

    run: SampleRun
    inner_run: SampleRun  # the two ends of the stages that do not add TF32
    stages: list[Stage]
    searches: bool = False
    thorough: bool = False
    obstacle: str = ""  # why no search could tell anything
    ranks_rounding: bool = True  # a narrower type's layers are ranked even where they do no harm


def plan_stages(run: SampleRun, *, thorough: bool, obstacle: str = "") -> Plan:
    """Plan one sample's stages. With an `obstacle`, or if nothing differs, none is searched."""
    inner = run.exact
    if run.agreement.agrees:
        # The sides were accepted with TF32 on, and the run without it cannot overrule that.
        inner = replace(inner, agreement=run.agreement)
    obstacle = obstacle or _find_obstacle(run)
    if obstacle:
        return Plan(run, run, _stages(run, probe=False), obstacle=obstacle)
    searches = thorough or not inner.agreement.agrees
    with within_time("planning the stages"):
        return Plan(run, inner, _stages(run, probe=searches), searches, thorough)
    return Plan(run, inner, _stages(run, probe=False), searches, thorough)


def _find_obstacle(run: SampleRun) -> str:
    if run.agreement.agrees:
        return ""
    for variant in run.variants:
        exact = variant.without_tf32
        if exact and exact.failure and not variant.raised:
            return (
                f"{exact.label} fails with TF32 off ({exact.failure.message}), so a fault cannot "
                "be told from TF32's rounding."
            )
    if crossed := run.exact.crossed_outputs():
        order, all_agree = crossed
        return crossed_outputs_note(order, all_agree=all_agree)
    return ""


def crossed_outputs_note(order: dict[str, str], *, all_agree: bool) -> str:
    seen = (
        f"The outputs hold nearly the same values in another order, {order}, so no op was searched."
        if all_agree
        else f"The outputs seem to be in another order, {order}, and differ even so."
    )
    pairs = shlex.join(f"{ours or 0}={theirs}" for ours, theirs in order.items())
    how = either("that mapping as outputs=", f"--outputs {pairs}")
    return (
        f"{seen} Correct the order or output_names, or pass {how}. If the order is right, the "
        "layers that make them have been swapped."
    )


def _stages(run: SampleRun, *, probe: bool) -> list[Stage]:
    """Return the stages from the reference down to the simplest variants, up to the candidate.

    With `probe`, each CPU variant is run, and left out if only it raises.
    """
    first, last = run.variants
    same = first.is_graph and first.model is last.model
    to_cpu = not same or not (first.exposes_values or last.exposes_values)
    down, up = (_simpler_variants(each, to_cpu=to_cpu, probe=probe) for each in (first, last))
    ends = [each.backend for each in (down[-1], up[-1]) if each.is_graph]
    if same and ends[0] == ends[1]:  # the chains meet: drop one copy, but never a user's side
        if down[-1] is not run.exact.reference:
            down.pop()
        elif up[-1] is not run.exact.candidate:
            up.pop()
    variants, is_slight = [*down, *reversed(up)], run.agreement.exceeds_float64
    return [_stage_between(a, b, is_slight) for a, b in pairwise(variants)]


def _simpler_variants(variant: Variant, *, to_cpu: bool, probe: bool) -> list[Variant]:
    """Strip a side of TF32, then of its optimiser, and then of its provider."""
    variants = [variant]
    if variant.without_tf32:
        variant = variant.without_tf32
        variants.append(variant)
    if not variant.is_graph:
        return variants
    if (plain := _unoptimised(variant)) != variant.backend:
        variants.append(variant.varied(backend=plain))
    cpu = plain.switched("plain cpu") or (PLAIN_CPU if _cpu_can_stand_in(variant) else plain)
    if to_cpu and cpu != plain:
        on_cpu = variant.varied(backend=cpu)
        # Some models, such as bfloat16 ones, have kernels only on the other provider.
        if not probe or not on_cpu.raised or variants[-1].raised:
            variants.append(on_cpu)
    return variants


def _unoptimised(variant: GraphVariant) -> Backend:
    return variant.backend.switched("unoptimised") or variant.backend


def _cpu_can_stand_in(variant: GraphVariant) -> bool:
    """Tell whether ONNX Runtime's CPU provider can be the baseline for another runtime.

    The CPU runs float16 chains in float32, which would hide what the other runtime shows.
    """
    return find_spec("onnxruntime") is not None and not (
        variant.has_16bit_floats and variant.exposes_values
    )


def _stage_between(a: Variant, b: Variant, is_slight: bool) -> Stage:
    """Return the stage between two neighbouring variants, with the more trusted as baseline.

    `is_slight` says that float64 outputs agree only to float32's precision, so casts may be why.
    """
    kind: StageName
    if a.without_tf32 is b or b.without_tf32 is a:
        kind, flipped = "provider", a.without_tf32 is b
    elif a.is_graph != b.is_graph:
        kind, flipped = "export", bool(a.is_graph)
    elif not (a.is_graph and b.is_graph and a.model is b.model):
        kind, flipped = "model", narrowness(a) > narrowness(b)
        flipped |= is_slight and float32_entries(a) > float32_entries(b)
    elif a.backend != b.backend and _unoptimised(a) == _unoptimised(b):
        kind, flipped = "optimizer", b.backend == _unoptimised(b)
    else:
        kind, flipped = "provider", b.backend.trust > a.backend.trust
    return Stage(kind, b, a, True) if flipped else Stage(kind, a, b, False)


def narrowness(variant: Variant) -> tuple[bool, bool]:
    """Tell whether a variant is quantised, and whether it has 16-bit floats."""
    nodes = variant.model.nodes if variant.model else []
    return any(quantises(node.op_type) for node in nodes), variant.has_16bit_floats
