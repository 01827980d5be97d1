"""A report as one screen of plain text, with the answer first."""

import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby, takewhile
from operator import attrgetter

import numpy as np

from divergence.dialect import either, option_with
from divergence.numerics.compare import brief
from divergence.report.data import (
    BY_TARGET,
    OUTSIDE_MODELS,
    CallPair,
    ReportData,
    Suspect,
    by_where,
)

WIDTH = 100
CALL_HEADER = "call", "outcome", "reference", "candidate", "made at"
_FIRST_MARK = "<- first"
_ROWS, _DETAILED = 6, 3
_CELL, _MODULE_CELL, _LONGEST = 36, 32, 200
_BETWEEN_MODELS = ("model", "export", "post-export")
# These are to be pasted, so they stay on one line.
_SETTING = re.compile(
    r"session_options=\{.*?\}|--disable-optimizers( \w+)+"
    r"|--(session-option|provider-option|where|where-not) ('.*?'|\S+)"
)
_MAIN_LIBRARIES = "divergence", "onnxruntime", "torch", "onnx"
_LIBRARIES = *_MAIN_LIBRARIES, "onnxruntime-ep-webgpu", "numpy", "python", "platform"
_NAMED_INPUTS = 4
_METRICS = {
    "rms": "relative rms error",
    "cosine": "cosine distance",
    "kl": "KL divergence",
    "top1": "top-1 disagreement",
}


def metric_label(name: str | None) -> str:
    return _METRICS.get(name or "", name or "")


def safe(text: str) -> str:
    """Spell out control characters: a name from a model must not steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def paragraph(text: str, indent: str = "") -> str:
    hanging = indent + "  " if indent else ""
    wrapper = textwrap.TextWrapper(
        WIDTH, indent, hanging, break_long_words=False, break_on_hyphens=False
    )
    # `safe` leaves no NUL in the text, so one can stand for a space at which no line may end.
    joined = _SETTING.sub(lambda found: found[0].replace(" ", "\0"), safe(text))
    return wrapper.fill(joined).replace("\0", " ")


def shorten(text: str, limit: int) -> str:
    """Keep the end of a name that stands alone."""
    return text if len(text) <= limit else "..." + text[3 - limit :]


def shortened(names: Sequence[str], limit: int) -> list[str]:
    """Fit names that are shown together, by leaving out only whole parts that they all share."""
    parts = [re.findall(r"[^/._]*[/._]?", name)[:-1] for name in names]
    long = {tuple(each) for each, name in zip(parts, names, strict=True) if len(name) > limit}
    if len(long) < 2:  # they are told apart by their ends, or else left whole
        found = [_end_of(each, limit) for each in parts]
    else:
        start = len(list(takewhile(lambda each: len(set(each)) == 1, zip(*long, strict=False))))
        found = [
            "..." + "".join(each[start:]) if tuple(each) in long and start > 1 else "".join(each)
            for each in parts
        ]
    is_distinct = len(set(found)) == len(set(names))
    return [shorten(each, _LONGEST) for each in (found if is_distinct else names)]


def _end_of(parts: Sequence[str], limit: int) -> str:
    if len(name := "".join(parts)) <= limit:
        return name
    ends = ("..." + "".join(parts[start:]) for start in range(1, len(parts)))
    return next((end for end in ends if len(end) <= limit), name)


def percent(share: float) -> str:
    return np.format_float_positional(100 * share, 2, False, False, "-") + "%"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def listed(names: Sequence[str], limit: int) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[safe(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [" " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def render(report: ReportData) -> str:
    return "\n".join([*findings(report), *map(paragraph, background(report))])


def findings(report: ReportData, *, points_to_more: bool = True) -> list[str]:
    """Return the lines that say what was found.

    With `points_to_more`, they say how to get the patch and the rest, which only the caller can.
    """
    lines = [paragraph(f"{report.verdict.upper()}  {headline(report)}")]
    lines += map(paragraph, subheads(report))
    if len(report.steps) > 1 and report.verdict != "match":
        lines.append("Steps: " + ", ".join(f"{name} {verdict}" for name, verdict in steps(report)))
    if first := report.first:
        how = either("report.first.fix.save(path)", "--save-fix") if points_to_more else ""
        lines += ["", *_detail(_lead(report, first), first, how)]
        if others := sum(_fault(each) == _fault(first) for each in report.suspects) - 1:
            lines.append(f"  The same fault is in {counted(others, 'more place')}.")
    for at, other in _other_faults(report):
        how = either(f"report.suspects[{at}].fix.save(path)", "") if points_to_more else ""
        lines += ["", *_detail("Another suspect", other, how)]
    is_all_said = report.calls and len(report.suspects) == 1  # the table of calls says the rest
    if report.suspects and not is_all_said:
        lines += ["", *_ranking(report.suspects, first, points_to_more=points_to_more)]
    if report.calls:
        lines += ["", *_calls(report.calls, points_to_more=points_to_more)]
    return [*lines, "", *map(paragraph, footnotes(report))]


def _lead(report: ReportData, first: Suspect) -> str:
    only_rounds = first.cause == "precision" and first.stage in _BETWEEN_MODELS
    if only_rounds and len(report.suspects) > 1:
        return "Largest share"
    return "First divergence" if report.verdict == "diverged" else "First suspect"


def title(report: ReportData) -> str:
    """Name the models, or the sides where an older report does not hold those."""
    return " vs ".join(report.models or (report.reference, report.candidate))


def compared(report: ReportData) -> Iterator[tuple[str, str]]:
    """Yield each side with its model and all its settings, and then each input."""
    labels = {"reference": report.reference, "candidate": report.candidate}
    for at, (role, label) in enumerate(labels.items()):
        parts = [*report.models[at : at + 1], label]
        yield role, ", ".join(dict.fromkeys(parts))
        if (settings := report.environment.get(role, label)) not in label:
            yield f"{role}'s settings", settings
        if origin := report.environment.get(f"{role}_graph"):
            yield f"{role}'s graph", origin
    for name, form in report.input_shapes.items():
        yield f"input {name!r}" if name else "input", form


def versions(report: ReportData) -> dict[str, str]:
    return {name: report.environment[name] for name in _LIBRARIES if name in report.environment}


def background(report: ReportData) -> Iterator[str]:
    """Yield the models, the inputs and the main versions, in brief."""
    if report.models:
        yield f"Models: {title(report)}"
    if report.input_shapes:
        inputs = [f"{name} {form}".strip() for name, form in report.input_shapes.items()]
        yield f"Inputs: {listed(inputs, _NAMED_INPUTS)}"
    main = [f"{name} {it}" for name, it in versions(report).items() if name in _MAIN_LIBRARIES]
    if main:
        yield f"Versions: {', '.join(main)}"


def headline(report: ReportData) -> str:
    """Name the sides, and say how far apart they are."""
    return f"{report.reference} vs {report.candidate}: {_by_target(report) or _by_outputs(report)}"


def _by_target(report: ReportData) -> str:
    if report.score is None or report.target is None or report.score == math.inf:
        return ""
    mean = " (the samples' mean)" if report.samples > 1 else ""
    mean = " (on your own samples)" if report.explored else mean
    start = f"{metric_label(report.metric)} is {report.score:.3g}{mean}"
    if report.score > report.target:
        return f"{start}, over your target of {report.target:.3g}"
    rest = [each for each in report.caveats if each != BY_TARGET]
    return f"{start}, within your target of {report.target:.3g}{_but(rest)}"


def _by_outputs(report: ReportData) -> str:
    name, worst = max(report.outputs.items(), key=lambda item: (not item[1].agrees, item[1].error))
    none_differs = report.verdict == "inconclusive" and not report.samples_diverged
    if report.verdict == "match" or (none_differs and report.caveats):
        largest = max(output.worst for output in report.outputs.values())
        gap = f"(largest gap {largest:.2g})" if worst.error else "exactly"
        return f"the outputs agree {gap}{_but(report.caveats)}"
    if re.match("the (reference|candidate) ", worst.summary):  # it raised, hung or did not load
        return textwrap.shorten(worst.summary, _LONGEST, placeholder=" ...")
    others = sum(not output.agrees for output in report.outputs.values()) - 1
    verb = "differs" if others == 1 else "differ"
    more = f", and {others} more {verb}" if others > 0 else ""
    are_ids = report.calls and worst.error == 1  # how far two tokens are apart means nothing
    if 0 < worst.worst < math.inf and not are_ids:
        return f"output {name!r} is off by up to {brief(worst.worst)}{more}"
    if are_ids and more:  # the summary has counted values
        more = f"; {counted(others, 'other output')} {verb} too"
    return f"in output {name!r}, {worst.summary}{more}"


def _but(caveats: Sequence[str]) -> str:
    said = [f"{each} as you asked" if each == by_where() else each for each in caveats]
    return f", but {' and '.join(said)}" if said else ""


def steps(report: ReportData) -> Iterator[tuple[str, str]]:
    """Yield each step's name and verdict. Both sides can have an optimiser and a provider."""
    stages = [step.stage for step in report.steps]
    was_edited = any(each.stage == "post-export" for each in report.suspects)
    for at, step in enumerate(report.steps):
        name: str = (
            "export with later edits" if step.stage == "export" and was_edited else step.stage
        )
        if stages.count(step.stage) > 1:
            name = f"{'reference' if stages.index(step.stage) == at else 'candidate'}'s {name}"
        yield name, step.verdict


def subheads(report: ReportData) -> Iterator[str]:
    """Yield what exploring found, and the figures that quantised models are judged by."""
    if report.explored:
        yield report.explored
    if report.score is not None and report.target is None:
        yield f"{metric_label(report.metric)}: {report.score:.3g}"
    figures = [(o.snr, o.cosine, name) for name, o in report.outputs.items() if o.snr is not None]
    if figures and min(figures)[0] < float("inf"):
        snr, cosine, name = min(figures)
        snr = round(snr, 1) or 0.0  # and not -0.0
        yield f"Output {name!r}: cosine similarity {cosine:.6f}, signal-to-noise {snr:.1f} dB"


def where(suspect: Suspect) -> str:
    module = "the top module" if suspect.module == "" else suspect.module
    if suspect.module:
        module = f"module {suspect.module}"
    return ", ".join(str(part) for part in (module, suspect.source, suspect.context) if part)


def module_name(module: str | None) -> str:
    return "-" if module is None else module or "(top)"


def impact(suspect: Suspect) -> str:
    share = "<1%" if 0 < suspect.impact < 0.005 else f"{suspect.impact:.0%}"
    return f"~{share}" if suspect.estimated else share


def impact_legend(shown: Sequence[Suspect]) -> str:
    mark = "; ~ marks an estimate" if any(each.estimated for each in shown) else ""
    return f"rows go by impact, which is each one's share of the error in the outputs{mark}"


def _detail(lead: str, suspect: Suspect, how_to_save: str) -> Iterator[str]:
    name = f" {shorten(suspect.label, 200)!r}" if suspect.node is not None else ""
    heading = safe(f"{lead}: {suspect.op_type}{name}")
    yield f"{heading.ljust(WIDTH - 22)}  stage: {suspect.stage}"
    if place := where(suspect):
        yield paragraph(f"in {place}", "  ")
    if suspect.source and suspect.source.text:
        yield "      " + safe(suspect.source.text)[: WIDTH - 6]
    yield paragraph(suspect.observation, "  ")
    yield paragraph(f"Cause ({suspect.cause}): {suspect.explanation}", "  ")
    if suspect.fix:
        more = (
            f" {how_to_save} writes the patched model."
            if how_to_save and suspect.fix.is_patch
            else ""
        )
        yield paragraph(f"Fix (checked): {suspect.fix.description}{more}", "  ")


def _other_faults(report: ReportData) -> list[tuple[int, Suspect]]:
    """Return the leading suspects of two programs that are in another place than the first."""
    found: dict[object, tuple[int, Suspect]] = {}
    for at, each in [(-1, report.first), *enumerate(report.suspects)]:
        if each and report.calls:
            place = each.op_type if each.stage in OUTSIDE_MODELS else ""
            found.setdefault((each.call, place), (at, each))
    return list(found.values())[1:_DETAILED]


def call_rows(calls: Sequence[CallPair]) -> list[tuple[str, ...]]:
    """Return a row for each stretch of calls that agree, or that differ in the same way."""
    stretches = [
        list(group) for _, group in groupby(calls, attrgetter("summary", "reference", "candidate"))
    ]
    if len(stretches) > _ROWS:
        stretches = [list(group) for _, group in groupby(calls, attrgetter("summary"))]
    rows: list[tuple[str, ...]] = []
    start = 0
    for pairs in stretches:
        end = start + len(pairs)
        ours = listed(list(dict.fromkeys(each.reference for each in pairs)), 1)
        theirs = listed(list(dict.fromkeys(each.candidate for each in pairs)), 1)
        span = str(start) if len(pairs) == 1 else f"{start}-{end - 1}"
        rows.append((span, pairs[0].summary, ours, theirs, str(pairs[0].source or "-")))
        start = end
    return rows


def _calls(calls: Sequence[CallPair], *, points_to_more: bool) -> list[str]:
    rows = call_rows(calls)
    shown = [[*row[:2], *(shorten(cell, _CELL) for cell in row[2:])] for row in rows[:_ROWS]]
    lines = table(CALL_HEADER, shown)
    if rows[_ROWS:]:
        lines.append(f" ... and the rest of {len(calls)}{_whereabouts('calls') * points_to_more}")
    return lines


def _whereabouts(field: str) -> str:
    return either(f" in report.{field}", ", which --save report.json lists")


def _fault(suspect: Suspect) -> object:
    """Return what the places of one fault have in common. Rounding is each layer's own."""
    is_one = suspect.remedy and suspect.cause not in ("precision", "non-finite", "unknown")
    if not is_one:
        return id(suspect)
    return suspect.op_type, suspect.stage, suspect.cause, suspect.remedy, suspect.sample


def _ranking(
    suspects: Sequence[Suspect], first: Suspect | None, *, points_to_more: bool
) -> list[str]:
    """Return the table of the leading faults. The first suspect's row is always there, marked."""
    places: dict[object, list[Suspect]] = {}
    for suspect in suspects:
        places.setdefault(_fault(suspect), []).append(suspect)
    shown: dict[int, list[Suspect]] = {}  # each fault's places, by its rank
    for rank, fault in enumerate(sorted(places.values(), key=_rank_of_fault), 1):
        if rank <= _ROWS or any(each is first for each in fault):
            shown[rank] = sorted(fault, key=lambda each: (each is not first, each.path[:1]))
    leaders = [fault[0] for fault in shown.values()]
    nodes = shortened([each.label for each in leaders], _CELL)
    modules = shortened([module_name(each.module) for each in leaders], _MODULE_CELL)
    has_several_stages = len({suspect.stage for suspect in suspects}) > 1
    rows = []
    for (rank, fault), node, module in zip(shown.items(), nodes, modules, strict=True):
        leader = fault[0]
        cause = f"{leader.cause} ({leader.stage})" if has_several_stages else leader.cause
        if leader.sample is not None:
            cause += f", in sample {leader.sample}"
        mark = _FIRST_MARK if leader is first and len(shown) > 1 else ""
        place = _places(node, fault), leader.op_type, module
        rows.append((str(rank), *place, _total_impact(fault), cause, mark))
    lines = table(("#", "node", "op", "module", "impact", "cause", ""), rows)
    in_table = list(chain.from_iterable(shown.values()))
    if rest := len(suspects) - len(in_table):
        lines.append(f" ... and {rest} more{_whereabouts('suspects') * points_to_more}")
    return [*lines, f" ({impact_legend(in_table)})"] if len(rows) > 1 else lines


def _rank_of_fault(places: list[Suspect]) -> tuple[bool, float]:
    """Sort by impact, with the faults of the report's own sample first."""
    return places[0].sample is not None, -sum(each.impact for each in places)


def _places(name: str, places: list[Suspect]) -> str:
    if places[0].node is None:
        return f"{len(places)} calls" if len(places) > 1 else "-"
    return f"{name} and {len(places) - 1} more" if len(places) > 1 else name


def _total_impact(places: list[Suspect]) -> str:
    total, estimated = sum(each.impact for each in places), any(each.estimated for each in places)
    return impact(replace(places[0], impact=total, estimated=estimated))


def _samples(report: ReportData) -> str:
    count, worst = f"{report.samples_diverged} of {report.samples}", report.sample
    if not report.samples_diverged:
        return (
            f"None of the {report.samples} samples diverged; the gap is largest at index {worst}."
        )
    only_some = 1 < len(report.diverged_at) < report.samples
    which = f" (indices {listed(list(map(str, report.diverged_at)), 8)})" if only_some else ""
    verb = "diverged" if report.verdict == "diverged" else "differ"
    return f"{count} samples {verb}{which}; this report is for the worst, at index {worst}."


def _why_unchecked(report: ReportData, count: int) -> str:
    if not report.unchecked:
        return ""
    first = report.unchecked[0]
    if count > 1 and all(each.reason == first.reason for each in report.unchecked):
        return f" {count} were not checked, such as {first.node!r}: {first.reason}."
    which = f", one of {count}," if count > 1 else ""
    return f" Node {first.node!r}{which} was not checked: {first.reason}."


def footnotes(report: ReportData) -> Iterator[str]:
    """Yield what was and was not checked."""
    if report.samples > 1 and not report.explored:
        yield _samples(report)
    if report.figures:
        nodes = {(row.node, row.path) for row in report.figures}
        unchecked = {each.node for each in report.unchecked}
        total, skipped = len(nodes), sum(name in unchecked for name, _ in nodes)
        yield f"Checked {total - skipped} of {total} nodes.{_why_unchecked(report, skipped)}"
    elif report.verdict == "match" and not (report.calls and report.suspects):
        yield f"Only the outputs were compared; {option_with('thorough', True)} checks every node."
    if report.fallback:
        names = listed(shortened(report.fallback, _CELL), 3)
        yield f"{counted(len(report.fallback), 'node')} fell back to the CPU: {names}"
    yield from (f"Note: {note}" for note in report.notes)
