"""A report as HTML. It has no scripts and fetches nothing, so it works anywhere."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from divergence.numerics.picture import Picture
from divergence.report import charts, text
from divergence.report.charts import escape
from divergence.report.data import OUTSIDE_MODELS, ReportData, Row, Suspect
from divergence.report.modules import by_module
from divergence.report.neighbourhood import neighbourhood

_SHOWN = 6
_DETAILED = 50
_LISTED = 200
_OWN_ERROR = (
    "A node's own error is how far its result is off on identical inputs, relative to the size of "
    "its values. The accumulated error also holds what it inherits. In a provider step, each "
    "suspect's result is corrected on the way, so it starts again after a suspect."
)
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def page(report: ReportData) -> str:
    return as_page(f"{text.title(report)}: {report.verdict}", fragment(report))


def as_page(title: str, body: str) -> str:
    return (
        f'<!doctype html><html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)} - divergence</title>"
        "<style>:root{color-scheme:light dark}body{margin:24px auto;padding:0 "
        "16px;max-width:960px}</style>"
        f"</head><body>{body}</body></html>"
    )


def fragment(report: ReportData) -> str:
    return styled(_sections(report))


def styled(sections: Iterable[str]) -> str:
    style = Path(__file__).with_name("style.css").read_text(encoding="utf-8")
    return f'<div class="dv"><style>{style}</style>{"".join(sections)}</div>'


def _sections(report: ReportData) -> Iterator[str]:
    yield f"<p class=dv-head>{_badge(report.verdict)} {escape(text.headline(report))}</p>"
    yield f"<p class=dv-note>{'<br>'.join(map(escape, text.background(report)))}</p>"
    yield from (f"<p>{escape(line)}</p>" for line in text.subheads(report))
    if len(report.steps) > 1 and report.figures:
        steps = (f"{escape(name)} {_badge(verdict)}" for name, verdict in text.steps(report))
        yield f"<p>{' &rarr; '.join(steps)}</p>"
    ranked = list(enumerate(report.suspects, 1))
    yield from _suspects(
        [each for each in ranked if each[0] <= _SHOWN or each[1] is report.first], report.first
    )
    if rest := [each for each in ranked[_SHOWN:_DETAILED] if each[1] is not report.first]:
        title = f"The next {len(rest)} of {len(ranked)} suspects"
        yield f"<details><summary>{title}</summary>{''.join(_suspects(rest, None))}</details>"
    if report.calls:
        yield "<h4>Model calls</h4>" + table(
            text.CALL_HEADER, text.call_rows(report.calls)[:_LISTED]
        )
    if report.first and (drawing := neighbourhood(report, report.first)):
        yield f"<h4>Around the first suspect</h4>{drawing}"
    names = [name for name, _ in text.steps(report)]
    for step in sorted({row.step for row in report.figures}):
        rows = [row for row in report.figures if row.step == step]
        suspects = [each for each in report.suspects if _is_in(each, rows[0])]
        yield f"<h4>Error along the graph: {escape(names[step])}</h4>"
        yield charts.errors_along(rows, suspects)
        if tree := by_module(rows, suspects):
            yield f"<h4>Error by module: {escape(names[step])}</h4>{tree}"
    if report.figures:
        yield f"<p class=dv-note>{_OWN_ERROR}</p>"
    yield from (f"<p class=dv-note>{escape(note)}</p>" for note in text.footnotes(report))
    yield from _appendices(report)


def _is_in(suspect: Suspect, row: Row) -> bool:
    return suspect.stage.removeprefix("post-") == row.stage


def _suspects(ranked: list[tuple[int, Suspect]], first: Suspect | None) -> Iterator[str]:
    if ranked:
        header = "#", "impact", "cause", "op", "node", "module", "stage"  # long names scroll away
        rows = []
        for rank, each in ranked:
            mark = " (first)" if each is first and len(ranked) > 1 else ""
            place = each.op_type, each.label, text.module_name(each.module), each.stage
            rows.append((f"{rank}{mark}", text.impact(each), each.cause, *place))
        yield table(header, rows)
    if len(ranked) > 1:
        legend = text.impact_legend([each for _, each in ranked])
        yield f"<p class=dv-note>{escape(legend.capitalize())}.</p>"
    for _, each in sorted(ranked, key=lambda item: item[1] is not first):
        yield _suspect(each, each is first)


def _appendices(report: ReportData) -> Iterator[str]:
    outputs = [
        (name, "yes" if o.agrees else "no", f"{o.error:.1e}", f"{o.worst:.2g}", str(list(o.index)))
        for name, o in report.outputs.items()
    ]
    unchecked = [(each.node, each.reason) for each in report.unchecked]
    environment = [*text.compared(report), *text.versions(report).items()]
    environment.append(("whole models loaded", str(report.sessions)))
    for title, header, rows in (
        ("Outputs", ("output", "agrees", "error", "largest gap", "worst at"), outputs),
        ("Unchecked nodes", ("node", "reason"), unchecked),
        ("Nodes on the CPU", ("node",), [(name,) for name in report.fallback]),
        ("Settings and versions", ("", ""), environment),
    ):
        if rows:
            cut = f" (first {_LISTED} of {len(rows)})" if len(rows) > _LISTED else ""
            yield (
                f"<details><summary>{title}{cut}</summary>{table(header, rows[:_LISTED])}</details>"
            )


def _badge(verdict: str) -> str:
    kind = verdict if verdict in ("match", "diverged") else "inconclusive"
    return f'<b class="dv-badge dv-{kind}">{escape(verdict)}</b>'


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    head = "".join(f"<th>{escape(cell)}</th>" for cell in header)
    body = "".join(
        "<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>" for row in rows
    )
    return charts.scrolling(f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>")


def _pictures(picture: Picture, *, is_of_node: bool) -> str:
    """Show two images as they are. A node's result also gets the plots, for what is too faint."""
    parts = [_images(picture.images)] if picture.images else []
    if picture.heat and (is_of_node or not picture.images):
        plots = charts.histogram(picture) + charts.heat_map(picture)
        parts.append(f"<div class=dv-pictures>{plots}</div>")
    return "".join(parts)


def _images(images: tuple[str, ...]) -> str:
    figures = []
    for side, image in zip(("reference", "candidate"), images, strict=True):
        source = f"data:image/png;base64,{escape(image)}"
        caption = f"<figcaption>{side}</figcaption>"
        figures.append(f'<figure><img src="{source}" alt="The {side} image">{caption}</figure>')
    note = "<p class=dv-note>Each channel is shown over its own range.</p>"
    return f"<div class=dv-pictures>{''.join(figures)}</div>{note}"


def _suspect(suspect: Suspect, is_first: bool) -> str:
    name = " ".join(dict.fromkeys([suspect.op_type, suspect.label]))
    title = f"{'First: ' if is_first else ''}{name}"
    parts = [f"<p>in {escape(place)}</p>"] if (place := text.where(suspect)) else []
    if suspect.source and suspect.source.text:
        parts.append(f"<pre>{escape(suspect.source.text)}</pre>")
    parts.append(f"<p>{escape(suspect.observation)}</p>")
    parts.append(f"<p><b>Cause ({escape(suspect.cause)}):</b> {escape(suspect.explanation)}</p>")
    if suspect.fix:
        parts.append(f"<p class=dv-fix><b>Fix (checked):</b> {escape(suspect.fix.description)}</p>")
    if len(suspect.nodes) > 1:
        parts.append(f"<p class=dv-note>Group: {escape(', '.join(suspect.nodes[:_DETAILED]))}</p>")
    if suspect.picture:
        parts.append(_pictures(suspect.picture, is_of_node=suspect.stage not in OUTSIDE_MODELS))
    return (
        f"<details class=dv-suspect{' open' if is_first else ''}>"
        f"<summary>{escape(title)}</summary>{''.join(parts)}</details>"
    )
