"""Draws a suspect among its neighbours in the graph."""

from collections import defaultdict
from collections.abc import Sequence

from divergence.report.charts import escape, find_row, label, svg
from divergence.report.data import ReportData, Row, Suspect
from divergence.report.text import percent, shortened

_STEPS, _MOST = 2, 14
_BOX_HEIGHT, _GAP = 40, 22
_NAME, _LETTER = 30, 6.4  # characters that a box is made for, and the pixels of one


def neighbourhood(report: ReportData, suspect: Suspect) -> str:
    """Draw the few nodes around a suspect."""
    rows, centre = report.figures, find_row(report.figures, suspect)
    if centre is None:
        return ""
    shown = _around(rows, centre)
    depth: dict[int, int] = {}
    for at in shown:
        depth[at] = max((depth[each] + 1 for each in rows[at].inputs if each in depth), default=0)
    layers: dict[int, list[int]] = defaultdict(list)
    for at in shown:
        layers[depth[at]].append(at)
    names = dict(zip(shown, shortened([rows[at].node for at in shown], _NAME), strict=True))
    titles = {at: rows[at].op_type for at in shown}
    if 0 < suspect.error < 1:  # its group's, since the node alone may be right
        titles[centre] += f", off by {percent(suspect.error)}"
    box = round(_LETTER * max(_NAME, *map(len, [*names.values(), *titles.values()]))) + 16
    width = max(map(len, layers.values())) * (box + _GAP) + 2 * _GAP
    across, down = box + _GAP, _BOX_HEIGHT + _GAP
    places = {
        at: (width / 2 + (n - (len(layer) - 1) / 2) * across, 2 + level * down)
        for level, layer in layers.items()
        for n, at in enumerate(layer)
    }
    edges = [(source, at) for at in shown for source in rows[at].inputs if source in places]
    parts = [_edge(places[source], places[at], box) for source, at in edges]
    for at in shown:
        blamed = at == centre or (rows[at].node in suspect.nodes and bool(suspect.node))
        parts.append(_box(rows[at], (titles[at], names[at]), places[at], box, blamed))
    return svg(width, len(layers) * down - _GAP + 4, "The graph around the first suspect", parts)


def _around(rows: Sequence[Row], centre: int) -> list[int]:
    readers: dict[int, list[int]] = defaultdict(list)
    for at, row in enumerate(rows):
        for source in row.inputs:
            readers[source].append(at)
    found, before, after = [centre], [centre], [centre]
    for _ in range(_STEPS):
        before = [source for at in before for source in rows[at].inputs][:4]
        after = [reader for at in after for reader in readers[at]][:4]
        found += before + after
    return sorted(list(dict.fromkeys(found))[:_MOST])


def _edge(start: tuple[float, float], end: tuple[float, float], box: int) -> str:
    (x1, y1), (x2, y2) = (start[0], start[1] + _BOX_HEIGHT), end
    # An edge that skips a layer swings out, so as not to cross the box between.
    swing = box * 0.8 if y2 - y1 > _GAP and abs(x1 - x2) < box / 2 else 0
    curve = f"M{x1:.0f} {y1}C{x1 + swing:.0f} {y1 + 12} {x2 + swing:.0f} {y2 - 12} {x2:.0f} {y2}"
    return f'<path class="dv-edge" d="{curve}m-4 -6l4 6l4 -6"/>'


def _box(row: Row, lines: tuple[str, str], at: tuple[float, float], box: int, blamed: bool) -> str:
    x, y = at
    return (
        f'<g><title>{escape(row.node)}</title><rect class="dv-{"blamed" if blamed else "node"}" '
        f'x="{x - box / 2:.0f}" y="{y}" width="{box}" height="{_BOX_HEIGHT}" rx="6"/>'
        f"{label(x, y + 16, lines[0], 'middle')}{label(x, y + 32, lines[1], 'middle')}</g>"
    )
