"""Between two files, pairs a value that matches nothing with the one of the same name."""

from collections.abc import Container

from divergence.numerics.fingerprint import RELATED, Fingerprint
from divergence.program.op_types import kind_of
from divergence.program.program import Op, products, results_of
from divergence.search.finding import Pair
from divergence.search.state import Search


def match_by_name(
    search: Search, op: Op, name: str, found: Fingerprint, depth: int, live: Container[Op]
) -> Pair | None:
    """Pair a value with the baseline's of the same name, if it is a wrong or rounded version of it.

    At full precision the same kind of node must make both, from the same paired inputs. `depth` is
    the number of ops since paired values.
    """
    baseline, value = search.baseline, name
    if name not in baseline.producer:
        name = name.removesuffix("_quantized")
    if name not in baseline.fingerprints or baseline.producer.get(name) not in live:
        return None
    maker, shape = baseline.producer[name], baseline.fingerprints[name].shape
    same_node = (maker.op_type, maker.inputs) == (op.op_type, op.inputs) and depth == 1
    is_counterpart = same_node and name not in search.matched
    if not search.reduced_precision:
        return Pair.like(name, found) if is_counterpart and shape == found.shape else None
    if is_counterpart and shape != found.shape:  # else a later value would pair, and hide it
        return Pair(name, shape, found.dtype)
    target = _rounded(search, op, value, name, found)
    return Pair.like(target, found) if target else None


def _rounded(search: Search, op: Op, value: str, name: str, found: Fingerprint) -> str | None:
    """Return the baseline value, `name` or a neighbour, of which `value` is a rounded copy."""
    baseline, fingerprints = search.baseline, search.baseline.fingerprints
    maker = baseline.producer[name]
    if products(each for each in search.region(value, name).ops if each is not maker):
        return None

    def fits(other: str) -> bool:
        if other not in baseline.input_dependent or other in search.matched:
            return False
        theirs = fingerprints.get(other)
        return theirs is not None and (theirs.group, theirs.shape) == (found.group, found.shape)

    def weighted_gap(other: str) -> float:
        gap = fingerprints[other].gap(found)
        return gap if other == name else 2 * gap  # a neighbour must be twice as near

    if not fits(name):
        return None
    # A node that absorbed its neighbour may bear either one's name.
    after = results_of(baseline.consumers[name])
    options = filter(fits, (name, *maker.inputs, *after))
    best = min(options, key=weighted_gap)
    if fingerprints[best].likeness(found) > RELATED:
        return best
    return name if kind_of(maker.op_type) == kind_of(op.op_type) else None
