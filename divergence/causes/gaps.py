"""Finds the nodes on either side of a gap, where the subject lacks some of the baseline's ops."""

from divergence.causes.case import Case
from divergence.program.op_types import LAYOUT
from divergence.program.program import Op, boundary


def before_region(case: Case) -> tuple[Op, ...]:
    """Return the nodes that only pass values on to faulty regions.

    The gap could be before or after any of them.
    """
    program, names, found = case.subject, boundary(case.region.nodes), dict[Op, None]()
    faulty = case.search.faulty_nodes
    for name in names:
        op = program.producer.get(name)
        if op and program.depends_on_input(op) and op not in found and _adds_nothing(case, op):
            readers = (each for value in op.outputs for each in program.consumers[value])
            if all(each in faulty or each in found for each in program.working(readers)):
                found[op] = None
                names.append(op.inputs[0])
    return (*found, *filter(program.depends_on_input, filter(program.is_alias, case.region.nodes)))


def _adds_nothing(case: Case, op: Op) -> bool:
    """Tell whether a node only moves a value, or gives one that the subject had before it."""
    if op.op_type in LAYOUT:
        return True
    prints = case.subject.fingerprints
    if (found := prints.get(op.outputs[0])) is None:
        return False
    earlier = (prints.get(name) for each in case.subject.ops[: op.index] for name in each.outputs)
    return any(each and not found.distance(each) for each in earlier)


def after_region(case: Case) -> tuple[Op, ...]:
    """Return the nodes that read a region's result, up to the first that do more than reshape."""
    program, names, found = case.subject, [case.region.value], list[Op]()
    for name in names:
        for op in filter(program.depends_on_input, program.consumers[name]):
            found.append(op)
            names += op.outputs if program.is_alias(op) else ()
    return tuple(found)
