"""Evidence as data, and the one place where it becomes a sentence."""

import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from divergence.comparison.stages import Stage
from divergence.errors import LoadError
from divergence.numerics.compare import brief
from divergence.program.program import Op
from divergence.report.text import listed, percent
from divergence.search.finding import Finding, Kind

_CLEARLY_PAST = 1.05  # times the tolerance; less would be printed as "1.0 times"


class Evidence:
    """What an experiment showed: its facts, and a template in the manner of `str.format`.

    A template may also use `{baseline}` and `{subject}` for the two sides, also with a capital.
    `{fact:show}` formats numbers and arrays, and `{fact:join}` a list of names. A fact that is
    itself Evidence is a clause, and one that is None is left out.
    """

    def __init__(self, template: str, /, **facts: Any) -> None:
        self.template, self.facts = template, facts


class Wording(string.Formatter):
    """Makes sentences about one stage, with its two sides under the names that the user knows."""

    def __init__(self, stage: Stage) -> None:
        self.baseline, self.subject = _side_names(stage)

    def render(self, evidence: Evidence) -> str:
        sides = {"baseline": self.baseline, "subject": self.subject}
        facts = (
            sides | {name.title(): sentence(side) for name, side in sides.items()} | evidence.facts
        )
        return self.vformat(evidence.template, (), facts)

    def format_field(self, value: Any, format_spec: str) -> str:
        if format_spec in ("show", "join"):
            return show(value) if format_spec == "show" else ", ".join(dict.fromkeys(value))
        if isinstance(value, Evidence):
            return self.render(value)
        return "" if value is None else format(value, format_spec)


def _side_names(stage: Stage) -> list[str]:
    if stage.kind == "export":
        return ["PyTorch", "the graph"]
    if stage.kind == "model":
        roles = ["the reference", "the candidate"]
        return roles[::-1] if stage.flipped else roles
    # "ONNX Runtime (CPU, unoptimised)" is just "CPU", if that still tells the sides apart.
    labels = [stage.baseline.label, stage.subject.label]
    short = [label.removeprefix("ONNX Runtime (").split(",")[0].rstrip(")") for label in labels]
    return short if short[0] != short[1] else labels


def observation(finding: Finding, group: Sequence[Op], doubt: str) -> str:
    """Say what was seen. Of a `group`, only its inputs are known to agree, not each node's.

    `doubt` is what to say instead, where not even that is known.
    """
    seen, tolerance = finding.local.difference, finding.local.tolerance
    start = (
        "Its inputs agree up to rounding"
        if finding.local.kind is Kind.AMPLIFIES
        else "Its inputs agree"
    )
    if group:
        ops = listed(list(map(op_name, group)), 5)
        start = start.replace("Its inputs", f"It was checked in a group ({ops}) whose inputs")
    start = doubt or start
    if gain := finding.local.gain:
        return f"It is right on identical inputs, and multiplies their rounding by {gain:.2g}."
    if finding.local.kind is Kind.VARIES:
        return f"Between two runs on the same inputs, {seen.describe()}."
    if seen.failure and seen.failure.error is LoadError:
        return f"{sentence(seen.describe().rstrip('.'))}."
    if seen.kind != "values" or not tolerance or finding.amplifier:
        return f"{start}, and {seen.describe()}".removesuffix(".") + "."
    # A quantised op's scales decide how it rounds, and not its type.
    if finding.local.kind is Kind.ROUNDS or finding.region.is_quantised:
        gap = f"by up to {brief(seen.worst)}, and by {percent(seen.relative_rms)} in rms"
        return f"{start}, and its values differ {gap}."
    return f"{start}, and {seen.describe()}{_against_rounding(seen.error / tolerance)}."


def _against_rounding(ratio: float) -> str:
    if ratio < _CLEARLY_PAST:
        return ""
    rounded = float(f"{ratio:.2g}")
    times = f"{rounded:,.{int(rounded < 10)}f}" if rounded < 1e6 else "over a million"
    return f". That is {times} times the tolerance for rounding"


def call_name(op: Op) -> str:
    """Return the torch function that the user called, or else the op's own name."""
    name = (op.call and op.call.name) or op.op_type
    name = name.removesuffix(".default")  # the overload of a custom op
    return name.strip("_") if name.startswith("__") else name


def op_name(op: Op) -> str:
    """Return an op's type. One that only our tracer has goes by the call that the user wrote."""
    return call_name(op) if op.op_type == "write_through_view" else op.op_type


def show(value: Any) -> str:
    """Format a number or a short list."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, bytes):
        return repr(value.decode(errors="replace"))
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(show, value[:6])) + (", ...]" if len(value) > 6 else "]")
    return f"{value:.7g}" if isinstance(value, float) else repr(value)


def everywhere(places: int) -> str:
    """Return what to add to a remedy that is made in several places."""
    if places < 2:
        return ""
    return ", in both places" if places == 2 else f", in all {places} places"


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]
