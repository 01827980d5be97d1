"""The result of `plan_precision`, as data, as text and as a page."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

import onnx

from divergence.dialect import either
from divergence.errors import DivergenceError
from divergence.files import atomically
from divergence.report import charts, html, text
from divergence.report.data import ModelHandle, PathLike


@dataclass(frozen=True)
class PlanStep:
    """One step of the trade-off between size and accuracy.

    Attributes:
        nodes: The nodes that it keeps in float, beside those of the steps before it.
        score: The metric's mean over the samples then.
        size: The model's bytes then.
    """

    nodes: tuple[str, ...]
    score: float
    size: int


@dataclass(frozen=True, repr=False)
class PrecisionPlan:
    """The result of `plan_precision()`. Print it, or let a notebook display it.

    Attributes:
        nodes: The float model's nodes to keep, as `nodes_to_exclude` or `node_block_list` takes
            them, the most needed first.
        metric: The metric's name.
        target: The score that you accept.
        score: The mixed model's own, as a mean over all the samples.
        held_out_score: Its mean over those that the search never saw; None with under 8 samples.
        samples: How many there were.
        held_out: How many of them the search never saw.
        size: The mixed model's bytes.
        float_size: The float model's.
        quantised: Whether the other layers are quantised, rather than 16-bit.
        total: How many nodes could have been kept.
        steps: The trade-off, from the model as it was to the mixed one.
        notes: What else you should know.
        left_out: Which of your samples were not used, and why; empty if all were.

    Example:
        >>> plan = plan_precision("float.onnx", "int8.onnx", x, target=0.02)
        >>> plan.meets_target
        True
        >>> plan.save("mixed.onnx")
    """

    nodes: tuple[str, ...]
    metric: str
    target: float
    score: float
    held_out_score: float | None
    samples: int
    held_out: int
    size: int
    float_size: int
    quantised: bool
    total: int
    steps: tuple[PlanStep, ...]
    notes: tuple[str, ...]
    left_out: str
    _model: ModelHandle = field(compare=False)

    @property
    def meets_target(self) -> bool:
        """Whether `score` is at most `target`, with no sample left out."""
        return self.score <= self.target and not self.left_out

    @property
    def model(self) -> onnx.ModelProto:
        """The mixed model, built on demand."""
        return self._model.proto()

    def save(self, path: PathLike) -> None:
        """Write the mixed model, or the plan as a page with its table and picture.

        Args:
            path: A new `.onnx` file, or an `.html` one. Past 2 GB, weights go to `<path>.data`.

        Raises:
            DivergenceError: The suffix is another, or the file cannot be written or is a model
                that exists already.
        """
        suffix = Path(path).suffix.lower()
        if suffix == ".onnx":
            self._model.save(Path(path))
        elif suffix in (".html", ".htm"):
            with atomically(Path(path)) as draft:
                draft.write_text(
                    html.as_page(f"Precision plan: {_verdict(self)}", self._repr_html_()),
                    encoding="utf-8",
                )
        else:
            raise DivergenceError(
                f"Cannot tell a format from {str(path)!r}. End it in .onnx or .html."
            )

    def __str__(self) -> str:
        lines = [text.paragraph(f"{_verdict(self).upper()}  {_headline(self)}")]
        lines += map(text.paragraph, _figures(self))
        if self.nodes:
            lines += ["", *text.table(_header(self), list(_rows(self)))]
            lines += ["", _how_to(self), "  " + text.safe(_argument(self))]
        if self.notes:
            lines += ["", *(text.paragraph(f"Note: {note}") for note in self.notes)]
        return "\n".join(lines)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return html.styled(_sections(self))


def _verdict(plan: PrecisionPlan) -> str:
    if plan.left_out and plan.score <= plan.target:
        return "inconclusive"
    return "target met" if plan.meets_target else "target not met"


def _headline(plan: PrecisionPlan) -> str:
    kept = f"with {len(plan.nodes)} of {plan.total} low-precision nodes back in float"
    how = kept if plan.nodes else "as it is"
    metric = text.metric_label(plan.metric)
    but = f", but {plan.left_out}" if plan.left_out else ""
    return f"{how}, {metric} is {plan.score:.3g}; the target is {plan.target:.3g}{but}"


def _figures(plan: PrecisionPlan) -> Iterator[str]:
    if plan.held_out_score is None:
        yield (
            f"That is for the {text.counted(plan.samples, 'sample')} that the search "
            "used; others may score worse."
        )
    else:
        over = ", which is over the target" if plan.held_out_score > plan.target else ""
        yield (
            f"That is the mean of {plan.samples} samples. On the {plan.held_out} that the search "
            f"never saw, it is {plan.held_out_score:.3g}{over}."
        )
    yield f"Size: {_bytes(plan.size)}, against {_bytes(plan.float_size)} in float."


def _bytes(size: int) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"


def _header(plan: PrecisionPlan) -> tuple[str, ...]:
    return "in float", "adding", text.metric_label(plan.metric), "size"


def _counts(plan: PrecisionPlan) -> list[int]:
    return list(accumulate(len(step.nodes) for step in plan.steps))


def _rows(plan: PrecisionPlan) -> Iterator[tuple[str, ...]]:
    short = dict(zip(plan.nodes, text.shortened(plan.nodes, 48), strict=True))
    for count, step in zip(_counts(plan), plan.steps, strict=True):
        added = text.listed([short[name] for name in step.nodes], 1) or "-"
        score = f"{step.score:.3g}" if step.score < math.inf else "not finite"
        yield str(count), added, score, _bytes(step.size)


def _how_to(plan: PrecisionPlan) -> str:
    saving = either("plan.save(path)", "the model that --save writes")
    return f"Use {saving}, or {'quantise' if plan.quantised else 'convert'} again with"


def _argument(plan: PrecisionPlan) -> str:
    if plan.quantised:
        return f"nodes_to_exclude={list(plan.nodes)}"
    # Of the converters, only this one removes every cast between two nodes that are kept.
    return f"OnnxModel(model).convert_float_to_float16(node_block_list={list(plan.nodes)})"


def _sections(plan: PrecisionPlan) -> Iterator[str]:
    colour = "match" if plan.meets_target else "diverged"
    badge = f'<b class="dv-badge dv-{colour}">{_verdict(plan)}</b>'
    yield f"<p class=dv-head>{badge} {charts.escape(_headline(plan))}</p>"
    yield from (f"<p>{charts.escape(line)}</p>" for line in _figures(plan))
    if plan.nodes:
        points = [
            (n, s.score, _bytes(s.size)) for n, s in zip(_counts(plan), plan.steps, strict=True)
        ]
        yield charts.trade_off(points, text.metric_label(plan.metric), plan.target)
        yield html.table(_header(plan), _rows(plan))
        yield f"<p>{_how_to(plan)}</p><pre>{charts.escape(_argument(plan))}</pre>"
    yield from (f"<p class=dv-note>{charts.escape(note)}</p>" for note in plan.notes)
