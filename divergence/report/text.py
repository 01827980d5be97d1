"""A report as one screen of plain text, with the answer first."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence

from divergence.numerics.compare import brief
from divergence.report.data import Report, Suspect

WIDTH = 100
_ROWS = 6
_CELL = 36


def safe(text: str) -> str:
    """Spell out control characters: a name from a model must not steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def paragraph(text: str, indent: str = "") -> str:
    hanging = indent + "  " * bool(indent)
    return textwrap.fill(
        safe(text),
        WIDTH,
        initial_indent=indent,
        subsequent_indent=hanging,
        break_long_words=False,
        break_on_hyphens=False,
    )


def shorten(text: str, limit: int) -> str:
    """Keep the end of a name, which is the part that tells it from its neighbours."""
    return text if len(text) <= limit else "..." + text[3 - limit :]


def listed(names: Sequence[str], limit: int) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[safe(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [" " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def render(report: Report) -> str:
    lines = [paragraph(f"{report.verdict.upper()}  {headline(report)}")]
    if len(report.steps) > 1 and report.verdict != "match":
        lines.append("Steps: " + ", ".join(f"{step.stage} {step.verdict}" for step in report.steps))
    first = report.first
    rounds = first and first.cause == "precision" and first.stage in ("model", "export")
    if rounds and len(report.suspects) > 1:
        # Rounding starts at the first node; what the reader needs is where it hurts.
        lines += ["", *_detail("Largest share", report.suspects[0], "report.suspects[0]")]
    elif first:
        lead = "First divergence" if report.verdict == "diverged" else "First suspect"
        lines += ["", *_detail(lead, first, "report.first")]
    if report.suspects:
        lines += ["", *_ranking(report.suspects)]
    return "\n".join([*lines, "", *map(paragraph, footnotes(report))])


def headline(report: Report) -> str:
    name, worst = max(report.outputs.items(), key=lambda item: (not item[1].agrees, item[1].error))
    sides = f"{report.reference} vs {report.candidate}"
    if report.verdict == "match":
        gap = f"up to rounding (largest gap {worst.worst:.2g})" if worst.error else "exactly"
        return f"{sides}: the outputs agree {gap}"
    others = sum(not output.agrees for output in report.outputs.values()) - 1
    more = f", and {others} more differ{'s' * (others == 1)}" if others > 0 else ""
    if 0 < worst.worst < float("inf"):
        return f"{sides}: output {name!r} is off by up to {brief(worst.worst)}{more}"
    if worst.summary.startswith("it raised"):
        return f"{sides}: one side raised instead of giving output {name!r}"
    return f"{sides}: in output {name!r}, {worst.summary}{more}"


def where(suspect: Suspect) -> str:
    module = "the top module" if suspect.module == "" else suspect.module
    return ", ".join(str(part) for part in (module, suspect.source, suspect.context) if part)


def module_name(module: str | None) -> str:
    return "-" if module is None else module or "(top)"


def impact(suspect: Suspect) -> str:
    share = "<1%" if 0 < suspect.impact < 0.005 else f"{suspect.impact:.0%}"
    return "~" * suspect.estimated + share


def _detail(lead: str, suspect: Suspect, handle: str) -> Iterator[str]:
    name = f" {shorten(suspect.label, 200)!r}" if suspect.node is not None else ""
    title, stage = safe(f"{lead}: {suspect.op_type}{name}"), f"stage: {suspect.stage}"
    yield f"{title.ljust(WIDTH - 22)}  {stage}"
    if place := where(suspect):
        yield paragraph(f"in {place}", "  ")
    if suspect.source and suspect.source.text:
        yield "      " + safe(suspect.source.text)[: WIDTH - 6]
    yield paragraph(suspect.observation, "  ")
    yield paragraph(f"Cause ({suspect.cause}): {suspect.explanation}", "  ")
    if suspect.fix:
        more = f" See {handle}.fix." if suspect.fix.is_patch else ""
        yield paragraph(f"Fix (checked): {suspect.fix.description}{more}", "  ")


def _ranking(suspects: Sequence[Suspect]) -> list[str]:
    staged = len({suspect.stage for suspect in suspects}) > 1
    rows = [
        (
            str(rank),
            shorten(s.label if s.node is not None else "-", _CELL),
            shorten(s.op_type, 20),
            shorten(module_name(s.module), 24),
            f"{s.error:.1e}",
            impact(s),
            s.cause + f" ({s.stage})" * staged,
        )
        for rank, s in enumerate(suspects[:_ROWS], 1)
    ]
    lines = table(("#", "node", "op", "module", "own error", "impact", "cause"), rows)
    if len(suspects) > _ROWS:
        lines.append(f" ... and {len(suspects) - _ROWS} more in report.suspects")
    return lines


def footnotes(report: Report) -> Iterator[str]:
    """Yield what was and was not checked."""
    if report.samples > 1:
        yield (
            f"{report.samples_diverged} of {report.samples} samples diverged; this is sample "
            f"{report.sample}, the worst."
        )
    if report.figures:
        total = len({(row.node, row.path) for row in report.figures})
        skipped = len({each.node for each in report.unchecked})
        why = (
            f" Unchecked, such as {report.unchecked[0].node!r}: {report.unchecked[0].reason}."
            if skipped
            else ""
        )
        yield f"Checked {total - skipped} of {total} nodes.{why}"
    elif report.verdict == "match":
        yield "Only the outputs were compared; thorough=True checks every node."
    if report.fallback:
        names = listed([shorten(name, _CELL) for name in report.fallback], 3)
        yield f"{len(report.fallback)} node(s) fell back to the CPU: {names}"
    yield from (f"Note: {note}" for note in report.notes)
