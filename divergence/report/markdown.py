"""A report as Markdown, to paste into a bug tracker.

Every text that may hold a name from a model is written as code. A tracker makes links of bare
addresses, `@user` and `#12` even where Markdown's own marks are escaped, but never inside code.
"""

import re
from collections.abc import Iterable, Iterator

from divergence.report import text
from divergence.report.data import ReportData

_LISTED = 50


def render(report: ReportData) -> str:
    heading = f"### {_inline(text.title(report))}: {report.verdict}"
    if report.first and report.verdict == "diverged":
        heading += f" at {_inline(report.first.op_type)}"
    parts = [heading, _block(text.findings(report, points_to_more=False))]
    if report.first:
        parts.append(" ".join(_legend(report)))
    parts += ["**What was compared**", _block(_aligned(text.compared(report)))]
    parts += ["**Versions**", _block(_aligned(text.versions(report).items()))]
    return "\n\n".join(parts) + "\n"


def _legend(report: ReportData) -> Iterator[str]:
    """Explain the terms that this report uses. Its reader may never have used this library."""
    yield "Written by `divergence`, which runs each op of two sides on the same inputs."
    if "eager" in f"{report.reference} {report.candidate}":
        yield '"eager" is PyTorch.'
    if len(report.steps) > 1:
        yield "Each step changes one thing on the way from the reference to the candidate."
    if any(each.fix for each in report.suspects):
        yield "A checked fix was run on the whole model."
    yield '"impact" is an op\'s share of the output error.'


def _aligned(items: Iterable[tuple[str, str]]) -> list[str]:
    rows = [(text.safe(name), text.safe(value)) for name, value in items]
    width = max((len(name) for name, _ in rows), default=0)
    lines = [f"{name.ljust(width)}  {value}" for name, value in rows[:_LISTED]]
    return lines + [f"... and {len(rows) - _LISTED} more"] * (len(rows) > _LISTED)


def _block(lines: list[str]) -> str:
    body = "\n".join(lines).strip("\n")
    fence = _fence(body, 3)
    return f"{fence}text\n{body}\n{fence}"


def _inline(words: str) -> str:
    fence = _fence(words, 1)
    return f"{fence} {text.safe(words)} {fence}" if "`" in words else f"`{text.safe(words)}`"


def _fence(body: str, least: int) -> str:
    """Return more backticks than the body holds in a row."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", body))])
