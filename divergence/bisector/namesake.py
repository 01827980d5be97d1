"""Between two files, pairs a value that matches nothing with the one of the same name."""

from __future__ import annotations

from divergence.bisector.search import Search
from divergence.graph.program import Op, products
from divergence.numerics.fingerprint import Fingerprint


def namesake(search: Search, op: Op, name: str, found: Fingerprint, depth: int) -> str | None:
    """Return the reference value that this one plainly is, gone wrong.

    `depth` is the number of ops since paired values.
    """
    reference = search.reference
    maker = reference.producer[name]
    if search.lossy:
        return _rounded(search, op, name, found)
    same_node = (maker.kind, maker.inputs) == (op.kind, op.inputs) and depth == 1
    same_shape = reference.prints[name].shape == found.shape
    return name if same_node and same_shape and name not in search.matched else None


def _rounded(search: Search, op: Op, name: str, found: Fingerprint) -> str | None:
    reference, prints = search.reference, search.reference.prints
    maker = reference.producer[name]
    if products(each for each in search.region(name, name).ops if each is not maker):
        return None

    def fits(other: str) -> bool:
        is_open = other in prints and other in reference.dynamic and other not in search.matched
        return is_open and (prints[other].group, prints[other].shape) == (found.group, found.shape)

    if not fits(name):
        return None
    # A node that absorbed its neighbour may bear either one's name.
    after = [each for reader in reference.consumers[name] for each in reader.outputs]
    options = filter(fits, (name, *maker.inputs, *after))
    best = min(options, key=lambda each: prints[each].gap(found) * (1 if each == name else 2))
    if prints[best].likeness(found) > 0.5:
        return best
    return name if maker.kind == op.kind else None
