"""Which module each ONNX node came from."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from divergence.bisector.places import absorbers, owners
from divergence.bisector.search import Search
from divergence.errors import DivergenceError
from divergence.graph.program import Op
from divergence.report.text import module_name, table


class ModuleMap:
    """The result of `map_modules()`. A node is given by its name or by its position in the file."""

    def __init__(self, search: Search, modules: Iterable[tuple[str, Any]]) -> None:
        self._names = {id(module): name for name, module in modules}
        self._owners = owners(search)
        self._absorbers = absorbers(search)
        self._proofs = _proofs(search)
        self._by_key = {
            key: owner
            for node, owner in reversed(self._owners.items())
            for key in (node.label, node.path[0])
        }

    def module_of(self, node: Any) -> str | None:
        """Return the innermost module's name as in `named_modules()`, or None if it has none."""
        key = getattr(node, "name", node)
        if key not in self._by_key:
            raise DivergenceError(f"The graph has no node {key!r}. Print this map to see them all.")
        return self._by_key[key]

    def nodes_of(self, module: Any) -> tuple[str, ...]:
        """Return the nodes of a module and its children, with any that absorbed one of its ops."""
        name = module if isinstance(module, str) else self._names.get(id(module))
        if name not in self._names.values():
            raise DivergenceError(
                f"There is no module {module!r}. Use a name from named_modules()."
            )

        def inside(owner: str | None) -> bool:
            return owner is not None and (not name or owner == name or owner.startswith(f"{name}."))

        absorbing = set().union(*(ops for owner, ops in self._absorbers.items() if inside(owner)))
        return tuple(
            node.label for node, owner in self._owners.items() if inside(owner) or node in absorbing
        )

    def __str__(self) -> str:
        rows = [
            (node.label, node.kind, module_name(owner), self._proofs.get(node, "group"))
            for node, owner in self._owners.items()
        ]
        return "\n".join(table(("node", "op", "module", "proved by"), rows))

    __repr__ = __str__


def _proofs(search: Search) -> dict[Op, str]:
    proofs = dict.fromkeys(search.own, "value") | dict.fromkeys(search.unchecked, "unchecked")
    return proofs | {node: "differs" for finding in search.findings for node in finding.nodes}
