"""The nodes' errors grouped by module, as a tree that opens at the suspects."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from divergence.report.charts import escape, level
from divergence.report.data import Row, Suspect
from divergence.report.text import counted, percent

_LINES = 150  # in all, so that the page stays small
_CHILDREN = 40  # of one module; the worst are shown
_LEADING = 3  # suspects whose modules are opened


@dataclass(eq=False)
class _Module:
    nodes: int = 0
    worst: float = 0.0
    suspects: int = 0
    is_open: bool = False
    children: dict[str, _Module] = field(default_factory=dict)

    def down_to(self, name: str | None) -> list[_Module]:
        path = [self]
        for part in filter(None, (name or "").split(".")):
            path.append(path[-1].children.setdefault(part, _Module()))
        return path


def by_module(rows: Sequence[Row], suspects: Sequence[Suspect]) -> str:
    """Return nothing if no node's module is known."""
    root = _Module()
    for row in rows:
        for module in root.down_to(row.module):
            module.nodes, module.worst = module.nodes + 1, max(module.worst, row.error or 0.0)
    if not root.children:
        return ""
    for rank, suspect in enumerate(suspects):
        for module in root.down_to(suspect.module):
            module.suspects += 1
            if not module.nodes:  # it was folded into another module's node
                module.worst = max(module.worst, suspect.error)
            module.is_open |= rank < _LEADING
    header = _line("module", "nodes", "largest own error")
    return f"<div class=dv-tree><b>{header}</b>{_children(root, _expanded(root))}</div>"


def _expanded(root: _Module) -> set[_Module]:
    """Choose the modules whose children are listed: the open ones, and then level by level."""
    found, pending, lines = set(), [root], 0
    while pending and (lines < _LINES or pending[0].is_open):
        found.add(module := pending.pop(0))
        children = _shown(module).values()
        if len(children) > 1:
            lines += len(children)
        pending = sorted([*pending, *children], key=lambda each: not each.is_open)
    return found


def _shown(module: _Module) -> dict[str, _Module]:
    worst = sorted(module.children.values(), key=lambda each: (-each.suspects, -each.worst))
    chosen = set(worst[:_CHILDREN])
    return {name: child for name, child in module.children.items() if child in chosen}


def _children(module: _Module, expanded: set[_Module]) -> str:
    shown = _shown(module)
    lines = [_branch(name, child, expanded) for name, child in shown.items()]
    if rest := len(module.children) - len(shown):
        lines.append(f"<p class=dv-note>and {rest} more, with less error</p>")
    return "".join(lines)


def _branch(name: str, module: _Module, expanded: set[_Module]) -> str:
    while len(module.children) == 1:  # a wrapper with no nodes of its own needs no line
        ((inner, child),) = module.children.items()
        if child.nodes < module.nodes:
            break
        name, module = f"{name}.{inner}", child
    kind = "dv-faulty" if module.suspects else "dv-fine"
    bar = f'<i class={kind} style="width:{round(80 * level(module.worst))}px"></i>'
    line = _line(escape(name), str(module.nodes), bar + _figure(module))
    if not (module.children and module in expanded):
        return f"<div class=dv-leaf>{line}</div>"
    inner = _children(module, expanded)
    state = " open" if module.is_open else ""
    return f"<details{state}><summary>{line}</summary>{inner}</details>"


def _figure(module: _Module) -> str:
    if module.worst == math.inf:
        return "wrong shape, or NaN"
    figure = "under 0.001%" if 0 < module.worst < 1e-5 else percent(module.worst)
    figure = "differs" if module.worst == 1 else figure  # any wrong integer counts as 1
    return f"{figure}, {counted(module.suspects, 'suspect')}" if module.suspects else figure


def _line(*cells: str) -> str:
    return f"<span class=dv-line>{''.join(f'<span>{cell}</span>' for cell in cells)}</span>"
