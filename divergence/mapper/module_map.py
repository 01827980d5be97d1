"""Which module each ONNX node came from."""

from collections.abc import Iterable
from typing import Any

from divergence.errors import DivergenceError
from divergence.program.program import Op
from divergence.report.text import module_name, table
from divergence.search.locations import absorbers, owners
from divergence.search.state import Search


class ModuleMap:
    """The result of `map_modules()`. It prints as a table of the nodes and their modules."""

    def __init__(self, search: Search, modules: Iterable[tuple[str, Any]]) -> None:
        self._names = {id(module): name for name, module in modules}
        self._owners = owners(search)
        self._absorbers = absorbers(search)
        self._proofs = _proofs(search)
        self._by_key: dict[int | str, str | None] = {}
        for node, owner in self._owners.items():
            self._by_key.setdefault(node.label, owner)  # of nodes with one name, the first wins
            self._by_key.setdefault(node.path[0], owner)

    def module_of(self, node: Any) -> str | None:
        """Find the module that a node came from.

        Args:
            node: A node, its name, or its position in the file.

        Returns:
            The innermost module's name as in `named_modules()`, or None if it has none.

        Raises:
            DivergenceError: The graph has no such node.
        """
        key = getattr(node, "name", node)
        if key not in self._by_key:
            raise DivergenceError(f"The graph has no node {key!r}. Print this map to see them all.")
        return self._by_key[key]

    def nodes_of(self, module: Any) -> tuple[str, ...]:
        """Find the nodes that a module became.

        Args:
            module: A submodule, or its name in `named_modules()`.

        Returns:
            The names of its nodes and its children's, with any node that absorbed one of its ops.

        Raises:
            DivergenceError: There is no such module.
        """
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
            (node.label, node.op_type, module_name(owner), self._proofs.get(node, "group"))
            for node, owner in self._owners.items()
        ]
        return "\n".join(table(("node", "op", "module", "proved by"), rows))

    __repr__ = __str__


def _proofs(search: Search) -> dict[Op, str]:
    """Return, for each node that was judged, the word for the "proved by" column."""
    proofs = dict.fromkeys(search.local_errors, "value")
    proofs.update(dict.fromkeys(search.unchecked, "unchecked"))
    for finding in search.findings:
        proofs.update(dict.fromkeys(finding.region.nodes, "differs"))
    return proofs
