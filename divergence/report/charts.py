"""The report's plots, as inline SVG."""

import html
import math
from collections.abc import Iterable, Sequence

from divergence.numerics.picture import DECADES, Picture
from divergence.report.data import Row, Suspect
from divergence.report.text import safe

_LOW, _HIGH = -8, 1  # powers of ten
_LEFT, _WIDTH, _TOP, _HEIGHT = 48, 860, 26, 180
_MARKED = 50
_SHRINKS_TO = 0.75  # of a plot's width, below which it scrolls instead


def escape(text: object) -> str:
    return html.escape(safe(str(text)))


def svg(width: float, height: float, title: str, parts: Iterable[str]) -> str:
    size = f'width="{width:.0f}" height="{height:.0f}" viewBox="0 0 {width:.0f} {height:.0f}"'
    size += f' style="min-width:{_SHRINKS_TO * width:.0f}px"'
    return scrolling(f'<svg {size} role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>')


def scrolling(content: str) -> str:
    """On a narrow screen, what is wide scrolls rather than shrinking until it cannot be read."""
    return f"<div class=dv-wide>{content}</div>"


def label(x: float, y: float, text: object, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(text)}</text>'


def level(error: float) -> float:
    """Place an error between 0 and 1 on the log scale. Zero and infinity sit on its ends."""
    power = math.log10(error) if error > 0 else _LOW
    return (min(max(power, _LOW), _HIGH) - _LOW) / (_HIGH - _LOW)


def errors_along(rows: Sequence[Row], suspects: Sequence[Suspect]) -> str:
    """Plot own and accumulated error. Each pixel column shows the worst of its nodes."""

    def x(at: int) -> int:
        return _LEFT + 6 + round(at * (_WIDTH - 12) / max(len(rows) - 1, 1))

    def y(error: float) -> int:
        return round(_TOP + _HEIGHT * (1 - level(error)))

    def columns(values: Iterable[float | None]) -> list[str]:
        worst: dict[int, float] = {}
        for at, value in enumerate(values):
            if value is not None:
                worst[x(at)] = max(value, worst.get(x(at), 0))
        return [f"{column} {y(value)}" for column, value in worst.items()]

    parts = []
    for power in range(_LOW, _HIGH + 1, 2):
        parts.append(f'<path class="dv-grid" d="M{_LEFT} {y(10**power)}h{_WIDTH}"/>')
        parts.append(label(_LEFT - 6, y(10**power) + 4, f"1e{power}", "end"))
    if line := columns(row.accumulated for row in rows):
        parts.append(f'<path class="dv-sum" d="M{"L".join(line)}"/>')
    parts.append(
        f'<path class="dv-own" d="{"".join(f"M{p}h0" for p in columns(r.error for r in rows))}"/>'
    )
    for suspect in suspects[:_MARKED]:
        if (at := find_row(rows, suspect)) is not None:
            tip = f"<title>{escape(suspect.label)}</title>"
            parts.append(
                f'<circle class="dv-mark" cx="{x(at)}" cy="{y(suspect.error)}" r="6">{tip}</circle>'
            )
    bottom = _TOP + _HEIGHT + 18
    parts += [
        f'<path class="dv-own" d="M{_LEFT + 4} 10h0"/>{label(_LEFT + 14, 14, "own error")}',
        f'<path class="dv-sum" d="M140 10h18"/>{label(164, 14, "accumulated error")}',
        f'<circle class="dv-mark" cx="296" cy="10" r="5"/>{label(308, 14, "suspect")}',
        label(_LEFT, bottom, "first node"),
        label(_LEFT + _WIDTH, bottom, f"node {len(rows)}", "end"),
    ]
    return svg(_LEFT + _WIDTH + 8, bottom + 6, "Own and accumulated error of each node", parts)


def find_row(rows: Sequence[Row], suspect: Suspect) -> int | None:
    """A node in a loop has a row for each iteration; take the first that is as far off."""
    place = suspect.stage.removeprefix("post-"), suspect.path
    here = [at for at, row in enumerate(rows) if (row.stage, row.path) == place]
    found = [at for at in here if suspect.path or rows[at].module == suspect.module]
    return next((at for at in found if rows[at].error == suspect.error), next(iter(found), None))


def histogram(picture: Picture) -> str:
    tallest = math.log1p(max(picture.histogram))
    sampled = ", sampled" if picture.sampled else ""
    parts = [label(0, 12, f"Elements by error (log scale){sampled}")]
    for at, count in enumerate(picture.histogram):
        height = 110 * math.log1p(count) / tallest
        parts.append(
            f'<rect class="dv-bar" x="{at * 40 + 2}" y="{146 - height:.0f}" width="36" '
            f'height="{height:.0f}"/>'
        )
        if count:
            shown = count if count < 1e5 else f"{count:.0e}"
            parts.append(label(at * 40 + 20, 142 - height, shown, "middle"))
    parts += [label(at * 40, 161, f"1e{power}", "middle") for at, power in enumerate(DECADES, 1)]
    return svg(
        404, 168, "Histogram of the error", [*parts, '<path class="dv-grid" d="M0 146h400"/>']
    )


def heat_map(picture: Picture) -> str:
    """Shade each cell by its worst error, over the two decades below the largest."""
    rows, columns = len(picture.heat), len(picture.heat[0])
    width, height = min(320 // columns, 32), min(128 // rows, 32)
    top = level(max(map(max, picture.heat)))
    cells: dict[int, str] = {}
    for y, row in enumerate(picture.heat):
        for x, error in enumerate(row):
            shade = round(8 * (1 - (top - level(error)) * (_HIGH - _LOW) / 2)) if error else 0
            if shade > 0:
                cells[shade] = (
                    cells.get(shade, "")
                    + f"M{1 + x * width} {20 + y * height}h{width}v{height}h-{width}z"
                )
    parts = [
        f'<path class="dv-hot" opacity="{shade / 8}" d="{path}"/>' for shade, path in cells.items()
    ]
    parts.append(
        f'<rect class="dv-grid" x="1" y="20" width="{columns * width}" height="{rows * height}"/>'
    )
    parts += [
        label(0, 12, f"Where in {list(picture.shape)} it differs"),
        label(0, 36 + rows * height, "last two axes; stronger colour is worse"),
    ]
    return svg(324, 168, "Heat map of the error", parts)


def trade_off(points: Sequence[tuple[int, float, str]], metric: str, target: float) -> str:
    """Plot the score against the number of float nodes. Each point also has its model's size."""
    finite = [score for _, score, _ in points if score < math.inf]
    low, high = min(0.0, *finite), 1.1 * max([target, *finite]) or 1.0

    def x(count: int) -> float:
        return _LEFT + 40 + count * (_WIDTH - 80) / points[-1][0]

    def y(score: float) -> float:
        return _TOP + _HEIGHT * (high - min(score, high)) / (high - low)

    bottom = _TOP + _HEIGHT
    line = "L".join(f"{x(count):.0f} {y(score):.0f}" for count, score, _ in points)
    parts = [
        f'<path class="dv-grid" d="M{_LEFT} {_TOP}V{bottom}h{_WIDTH}"/>',
        f'<path class="dv-target" d="M{_LEFT} {y(target):.0f}h{_WIDTH}"/>',
        f'<path class="dv-sum" d="M{line}"/>',
        label(_LEFT + 4, y(target) - 5, f"target {target:.3g}"),
        label(_LEFT, _TOP - 10, metric),
        label(_LEFT - 6, bottom + 4, f"{low:.2g}", "end"),
        label(_LEFT + _WIDTH / 2, bottom + 46, "nodes in float, and the model's size", "middle"),
    ]
    for count, score, size in points:
        parts.append(f'<path class="dv-own" d="M{x(count):.0f} {y(score):.0f}h0"/>')
        parts.append(label(x(count) + 5, y(score) - 6, f"{score:.3g}"))
        parts.append(label(x(count), bottom + 15, count, "middle"))
        parts.append(label(x(count), bottom + 29, size, "middle"))
    return svg(_LEFT + _WIDTH + 8, bottom + 52, f"{metric} against the nodes in float", parts)
