"""Each node's figures, and the nodes that were not compared."""

from collections.abc import Iterator

from divergence.assemble.suspects import unmapped_nodes
from divergence.causes.registry import Diagnoses
from divergence.program.program import Op, in_order
from divergence.progress import tracker
from divergence.report.data import Row, Unchecked
from divergence.search.locations import owners
from divergence.search.stage_result import Account, StageResult
from divergence.search.state import Search

_UNMAPPED = "the fault is in its group of nodes, which could not be checked one by one"


def rows(results: list[StageResult]) -> Iterator[Row]:
    count = 0
    for step, result in enumerate(results):
        search = _search_of_nodes(result)
        if search is None:
            continue
        program, modules = search.subject, owners(search)
        ops = [op for op in program.ops if op.op_type != "Constant"]
        numbers = {op: count + at for at, op in enumerate(ops)}
        count += len(ops)
        for op in ops:
            feeding = (numbers.get(program.producer[n]) for n in op.inputs if n in program.producer)
            node = op.label, op.op_type, op.path, modules[op]
            errors = search.local_errors.get(op), search.accumulated.get(op)
            inputs = tuple(row for row in feeding if row is not None)
            yield Row(step, result.stage.kind, *node, *errors, inputs)


def unchecked_nodes(results: list[StageResult], diagnoses: Diagnoses) -> tuple[Unchecked, ...]:
    """Return every node that a search did not compare. None counts as checked by default."""
    found = []
    for result in results:
        search = _search_of_nodes(result)
        if search is None:
            continue
        wanted = [op for op in search.subject.live if op.path[:1] not in result.left_out]
        unreached = [op for op in wanted if op not in search.compared]
        reasons = dict.fromkeys(unreached, f"the {result.stage.kind} step did not get to it")
        reasons |= _skipped(search)
        reasons |= dict.fromkeys(unmapped_nodes(search, diagnoses), _UNMAPPED)
        for op in in_order(reasons):
            if op.op_type != "Constant":
                found.append(Unchecked(op.label, reasons[op]))
    return tuple(dict.fromkeys(found))


def _skipped(search: Search) -> dict[Op, str]:
    """Return the nodes that a search passed over, less those compared before it unrolled a body."""
    live = set(search.subject.live)
    before = {op.path for op in search.outer.compared} if search.outer else set()
    return {op: why for op, why in search.unchecked.items() if op in live or op.path not in before}


def _search_of_nodes(result: StageResult) -> Search | None:
    """Return a stage's search, unless it was settled without looking at any node."""
    search = result.search
    is_settled = result.account in (Account.AGREES, Account.ROUNDING) and not tracker().not_reached
    if search is None or (is_settled and not (search.compared or search.unchecked)):
        return None
    return search
